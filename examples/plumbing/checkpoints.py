"""Saving an unfinished run, and resuming it only if it would go on as it began."""

import contextlib
import json
import os
import shutil
import signal
import zlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from accelerate.utils import gather_object
from torch.distributed.checkpoint import CheckpointException

from .data import digest, flatten, note, samples_of
from .models import Model
from .run import FORMAT, MODELS, Run


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Checkpoints:
    """accelerate writes the weights and the optimizer to `state-STEP/`.

    `checkpoint.pt` names that step, and is replaced last: a kill at any time leaves a whole pair.
    """

    def __init__(
        self, run: Run, model: Model, optimizer: torch.optim.Optimizer, keep: Stateful | None
    ) -> None:
        self.run, self.model, self.optimizer, self.keep = run, model, optimizer, keep
        self.accelerator = model.accelerator
        self.accelerator.prepare_optimizer(optimizer)
        self.accelerator.register_save_state_pre_hook(_drop_frozen)

    def start(self, train: list[Any], held_out: list[Any]) -> int:
        """The number of steps that are done, after loading them if the run resumes."""
        self.setup = {
            "number of processes": self.accelerator.num_processes,
            "choice between DDP and FSDP": self.accelerator.is_fsdp2,
            **_checksums(self.run.args, train, held_out),
        }
        if not self.run.args.resume:
            return 0
        path = self.run.path / "checkpoint.pt"
        if path.exists():
            try:
                state = self._load(path)
            except (Exception, CheckpointException) as error:
                raise SystemExit(
                    f"cannot resume {self.run.path}: its checkpoint is damaged or incomplete "
                    f"({error!r:.200}). Restore it, or delete {path} to resume from step 0."
                ) from None
        else:
            note(f"{self.run.path} has no checkpoint.pt yet, so it starts again from step 0")
            state = {"step": 0, "history": []}
        if self.accelerator.is_main_process:
            self.run.rewind(state["history"])
        return int(state["step"])

    def save(self, step: int) -> None:
        first = self.accelerator.is_main_process
        (folder,) = gather_object([self.run.path] if first else [])
        self.accelerator.save_state(folder / f"state-{step}")
        kept = gather_object([self.keep.state_dict() if self.keep else None])
        if first:
            state = {"format": FORMAT, "step": step, "setup": self.setup, "kept": kept}
            torch.save({**state, "history": self.run.history}, folder / "checkpoint.partial")
            (folder / "checkpoint.partial").replace(folder / "checkpoint.pt")
            self.remove(but=step)
            self.run.plot()
        self.accelerator.wait_for_everyone()

    def remove(self, but: int | None = None) -> None:
        for name in () if but else ("checkpoint.pt", "checkpoint.partial"):
            (self.run.path / name).unlink(missing_ok=True)
        for folder in self.run.path.glob("state-*"):
            if folder.name != f"state-{but}":
                shutil.rmtree(folder)

    def _load(self, path: Path) -> dict[str, Any]:
        state: dict[str, Any] = torch.load(path, map_location="cpu")
        old = "format" not in state
        for name, value in ({"choice between DDP and FSDP": False} | state["setup"]).items():
            if name == "data" and old and value != self.setup[name]:
                note(
                    f"warning: the data's tokens are not those that {path.parent} began with. An "
                    "earlier release started it, and read some rows otherwise (long prompts, ties, "
                    "tool turns). If you changed --data yourself, start a new run."
                )
            elif value != self.setup.get(name, value):
                raise SystemExit(
                    f"cannot resume {path.parent}: the {name} has changed. Put it back as it was, "
                    "or start a new run."
                )
        if old:  # one file held it all
            for name, parameter in self.model.named_parameters():
                if parameter.requires_grad:
                    parameter.data.copy_(state["weights"][name])
            self.optimizer.load_state_dict(state["optimizer"])
        else:
            self.accelerator.load_state(path.with_name(f"state-{state['step']}"), strict=False)
        if self.keep:
            self.keep.load_state_dict(state["kept"][self.accelerator.process_index])
        return state


@contextlib.contextmanager
def deferred_interrupt() -> Iterator[list[int]]:
    """A list that Ctrl-C adds to, so that the step can end and be saved. A second one stops."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if received:
            raise SystemExit("stopped; --resume goes on from the last checkpoint")
        received.append(number)
        note("\nstopping after this step, with a checkpoint; Ctrl-C again stops at once")

    signal.signal(signal.SIGINT, handle)
    try:
        yield received
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _drop_frozen(models: list[torch.nn.Module], weights: list[dict[str, Any]], _: Any) -> None:
    """They are loaded from `--model` again. (Under FSDP there are no `weights` to filter.)"""
    for model, state in zip(models, weights, strict=False):
        for name in set(state) - {n for n, p in model.named_parameters() if p.requires_grad}:
            del state[name]


def _checksums(args: Namespace, train: list[Any], held_out: list[Any]) -> dict[str, int]:
    """Of all that the steps to come depend on, beside the options."""
    samples, held = (flatten(list(map(samples_of, items))) for items in (train, held_out))
    # What a model computed may round otherwise on resuming. That model has its own checksum.
    made = {"score": "reward_model", "safety": "safety_model", "reference": "precompute_reference"}
    fields = ["answer", "learned", "sampler_logprobs"]
    fields += [field for field, option in made.items() if not getattr(args, option, None)]
    if getattr(args, "reward", None):
        fields.append("row")  # a user's reward function may read any column
    beside = [
        [*(getattr(s, field) for field in fields), *map(digest, s.images)] for s in samples + held
    ]
    parts = {
        "data": repr([(s.prompt_ids, s.completion_ids) for s in samples]),
        "content of --data (its scores, answers or images)": json.dumps(beside, default=str),
    }
    sums = {name: zlib.crc32(text.encode()) for name, text in parts.items()}
    for option in sorted(MODELS):
        if os.path.isdir(folder := getattr(args, option, None) or ""):
            files = sorted(Path(folder).glob("*.safetensors"))
            sums[f"model in --{option.replace('_', '-')}"] = _tail_checksum(files)
    if stored := getattr(args, "stored", None):
        sums["file of --stored"] = _tail_checksum([Path(stored)])
    return sums


def _tail_checksum(files: list[Path]) -> int:
    """Of the last megabytes of each file, which any training changes."""
    checksum = 0
    for path in files:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 2**24))
            checksum = zlib.crc32(file.read(), checksum)
    return checksum
