"""The optimization loop: batches, accumulation, several processes, logging and resuming."""

import contextlib
import ctypes
import math
import re
import sys
import zlib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor
from tqdm import tqdm
from transformers import get_linear_schedule_with_warmup

import fastalign as fa

from . import processes
from .checkpoints import Checkpoints, Stateful, deferred_interrupt
from .data import Item, note, samples_of
from .models import Model
from .run import HELD_OUT, Run

Result = TypeVar("Result")
Metrics = Mapping[str, Tensor | float]
#: `objective(items, normalizer=..., **tensors)` returns a loss and its metrics.
Objective = Callable[..., tuple[Tensor, Metrics]]


class Trainer:
    """Trains `model`. An objective calls it as `trainer.model`.

    Args:
        shown: The metrics for the progress bar and for the held-out report.
        keep: More state for checkpoints to hold, one copy for each process.
    """

    def __init__(
        self, args: Namespace, model: Model, shown: tuple[str, ...], keep: Stateful | None = None
    ) -> None:
        self.accelerator = accelerator = model.accelerator
        self.rank, self.processes = accelerator.process_index, accelerator.num_processes
        if args.batch_size % self.processes:
            raise SystemExit(
                f"--batch-size {args.batch_size} cannot be shared by {self.processes} processes"
            )
        self.args, self.shown = args, shown
        self.device, self.run = accelerator.device, Run(args)
        self.unwrapped, self.sharded = model.placed(), accelerator.is_fsdp2
        self.wrapped = model if self.sharded else accelerator.prepare(model)
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, args.lr, weight_decay=0.0, fused=True)
        self.checkpoints = Checkpoints(self.run, model, self.optimizer, keep)
        self._logged: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._loss = 0.0
        self.untrained = True
        if self.device.type == "cpu":
            _keep_freed_memory()

    @property
    def model(self) -> torch.nn.Module:
        """DDP's wrapper is left out of evaluation, where the processes take unequal shares."""
        return self.wrapped if torch.is_grad_enabled() else self.unwrapped

    @property
    def process_group(self) -> Any:
        """For a collective that follows at once."""
        processes.meet()
        return torch.distributed.group.WORLD if self.processes > 1 else None

    def steps(
        self, train: list[Item], held_out: list[Item], evaluate: Callable[[list[Item]], None]
    ) -> Iterator[list[Item]]:
        """Yield this process's share of each step's batch. After the last one, save the model.

        `evaluate` gets this process's share of `held_out`, and reports through `log` or `measure`.
        """
        args = self.args
        total = args.steps or math.ceil(args.epochs * len(train) / args.batch_size)
        layout = f"{self.processes} {'shards' if self.sharded else 'processes'}, "
        where = f"{layout if self.processes > 1 else ''}{self.device}, {args.precision}"
        note(f"{len(train)} to train on, {len(held_out)} held out; {where}")
        done = self.checkpoints.start(train, held_out)
        # Its step 0 has a rate of 0, and so has its last: ours are those in between.
        self.optimizer.param_groups[0]["initial_lr"] = args.lr
        warmup = math.ceil(total / 10)
        schedule = get_linear_schedule_with_warmup(self.optimizer, warmup, total + 1, done)
        if not done:
            self._evaluate(0, held_out, evaluate)
        self.untrained = False
        bar = tqdm(total=total, initial=done, unit="step", disable=self.rank > 0)
        with bar, deferred_interrupt() as interrupts:
            for step in range(done + 1, total + 1):
                # Everything random follows from the step's number, so resuming needs no RNG state.
                torch.manual_seed(zlib.crc32(f"{args.seed} {step} {self.rank}".encode()))
                yield self._batch(train, step)[self.rank :: self.processes]
                self.log({"lr": schedule.get_last_lr()[0]})
                schedule.step()
                bar.set_postfix_str(self._summary(self._flush(step)), refresh=False)
                bar.update()
                if step == total or (args.eval_every and step % args.eval_every == 0):
                    self._evaluate(step, held_out, evaluate)
                stop = self.gather(interrupts)
                if step < total and (stop or step % args.save_every == 0):
                    self.checkpoints.save(step)
                    if stop:
                        if self.rank == 0:
                            note(f"\nstopped after step {step}; --resume {self.run.path} goes on")
                        raise SystemExit(130)
        self._finish()

    def update(
        self,
        objective: Objective,
        items: list[Item],
        count: Callable[[list[Item]], float] = len,
        **tensors: Tensor | None,
    ) -> None:
        """Accumulate the gradient of `objective` over `items`, clip it and take one step."""
        self.accumulate(objective, items, count, last=True, **tensors)
        norm = self.accelerator.clip_grad_norm_(self.parameters, self.args.max_grad_norm)
        if not norm.isfinite():
            raise SystemExit(f"the gradient's norm is {norm.item()}: try a lower --lr")
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.log({"loss": self._loss, "grad_norm": norm})
        if getattr(self.args, "grad_noise", 0):
            self.log({"kept_share": fa.kept_share() or 0.0})
        self._loss = 0.0

    def accumulate(
        self,
        objective: Objective,
        items: list[Item],
        count: Callable[[list[Item]], float] = len,
        last: bool = False,
        **tensors: Tensor | None,
    ) -> None:
        """Add to the gradient, one micro-batch at a time.

        Args:
            count: What the loss is a mean over. Each micro-batch is divided by the whole batch's
                count, so the gradient is the same however the batch is cut up.
            tensors: `[items]` or `[items, C]`; the objective gets its micro-batch's part of each.
        """
        normalizer = self.share(count(items))
        pieces = list(self._micro_batches(items, tensors))
        # Every backward of a sharded model needs all processes, so those with fewer repeat one.
        rounds = max(self.gather([len(pieces)])) if self.sharded else len(pieces)
        for number in range(rounds):
            piece, parts = pieces[number % len(pieces)]
            weight = float(number < len(pieces))
            # Without a sync, FSDP would keep whole gradients.
            sync = self.sharded or (last and number == rounds - 1)
            with contextlib.nullcontext() if sync else self.accelerator.no_sync(self.wrapped):
                loss, metrics = objective(piece, normalizer=normalizer, **parts)
                processes.meet()
                self.accelerator.backward(weight * loss)
            self._loss += weight * loss.item()
            self.log(metrics, weight * count(piece))

    def measure(
        self, objective: Objective, items: list[Item], count: Callable[[list[Item]], float] = len
    ) -> None:
        """Log the loss and the metrics of `objective` on `items`."""
        for piece, _ in self._micro_batches(items, {}):
            loss, metrics = objective(piece, normalizer=count(piece))
            self.log({"loss": loss, **metrics}, count(piece))

    def log(self, metrics: Metrics, weight: float = 1.0) -> None:
        """A step reports the weighted mean of what was logged during it, over all processes."""
        for name, value in metrics.items():
            if name != "num_tokens":  # one micro-batch's count, which is not to be averaged
                number = value.item() if isinstance(value, Tensor) else value
                self._logged[name].append((number, weight))

    def share(self, count: float) -> float:
        """The normalizer for a mean over all processes' counts. DDP averages their gradients."""
        return float(sum(self.gather([count])) / self.processes)

    def gather(self, values: list[Any]) -> list[Any]:
        """Every process's `values`, joined in the order of the ranks."""
        processes.meet()
        return list(gather_object(values))

    def map(
        self, function: Callable[[list[Item]], list[Result]], items: list[Item]
    ) -> list[Result]:
        """One result for each of `items`, with the work shared among the processes."""
        results: list[tuple[int, Result]] = []
        mine = range(self.rank, len(items), self.processes)
        size = 4 * self.args.micro_batch_size
        for start in tqdm(range(0, len(mine), size), "scoring", leave=False, disable=self.rank > 0):
            index = mine[start : start + size]
            results += zip(index, function([items[i] for i in index]), strict=True)
        return [value for _, value in sorted(self.gather(results))]

    def _batch(self, train: list[Item], step: int) -> list[Item]:
        """A window on an endless run of shuffled epochs, so every batch is full."""
        size = self.args.batch_size
        epoch, start = divmod((step - 1) * size, len(train))
        batch: list[Item] = []
        while len(batch) < size:
            order = torch.Generator().manual_seed(zlib.crc32(f"{self.args.seed} {epoch}".encode()))
            index = torch.randperm(len(train), generator=order)[start : start + size - len(batch)]
            batch += [train[i] for i in index.tolist()]
            epoch, start = epoch + 1, 0
        return batch

    def _micro_batches(
        self, items: list[Item], tensors: dict[str, Tensor | None]
    ) -> Iterator[tuple[list[Item], dict[str, Tensor | None]]]:
        """Items of like length go together, which saves padding."""
        groups = [samples_of(item) for item in items]
        order = sorted(range(len(items)), key=lambda i: max(s.length for s in groups[i]))
        size = max(1, self.args.micro_batch_size // max(map(len, groups), default=1))
        for start in range(0, len(items), size):
            index = order[start : start + size]
            width = max(len(sample.completion_ids) for i in index for sample in groups[i])
            parts = {
                name: t if t is None else t[index, :width] if t.ndim == 2 else t[index]
                for name, t in tensors.items()
            }
            yield [items[i] for i in index], parts

    def _flush(self, step: int, prefix: str = "") -> dict[str, float]:
        merged: dict[str, list[tuple[float, float]]] = defaultdict(list)
        for name, entries in self.gather(list(self._logged.items())):
            merged[name] += entries
        self._logged.clear()
        metrics = {}
        for name, entries in merged.items():
            if extreme := re.search(r"(?<![a-z])(min|max)(?![a-z])", name):
                metrics[name] = (min if extreme[0] == "min" else max)(v for v, _ in entries)
            elif total := sum(weight for _, weight in entries):
                metrics[name] = sum(value * weight for value, weight in entries) / total
        if self.rank == 0:
            self.run.record(step, {prefix + name: value for name, value in metrics.items()})
        return metrics

    def _summary(self, metrics: dict[str, float]) -> str:
        return ", ".join(f"{name} {metrics[name]:.3g}" for name in self.shown if name in metrics)

    def _evaluate(
        self, step: int, held_out: list[Item], evaluate: Callable[[list[Item]], None]
    ) -> None:
        if not held_out:
            return
        if mine := held_out[self.rank :: self.processes]:
            with torch.no_grad():
                evaluate(mine)
        metrics = self._flush(step, HELD_OUT)
        if self.rank == 0:
            tqdm.write(f"held out, step {step}: {self._summary(metrics)}")
            sys.stdout.flush()

    def _finish(self) -> None:
        partial = self.run.path / "model.partial" if self.rank == 0 else Path()
        self.optimizer.state.clear()  # room for saving
        self.unwrapped.save(partial)
        if self.rank == 0:
            self.run.plot()
            partial.rename(self.run.path / "model")
            self.checkpoints.remove()
            print(f"Saved model/, metrics.jsonl and curves.png in {self.run.path}")
        self.accelerator.end_training()


def _keep_freed_memory() -> None:
    """glibc would return each step's activations and gradients to the system, and fault them in."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
        mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its highest
