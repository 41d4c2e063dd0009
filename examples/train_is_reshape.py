"""Off-policy learning with reshaped importance weights: `(π / μ)^γ · φ(reward) · ∇ log π`.

python examples/train_is_reshape.py   # online, from a replay buffer, on generated additions
python examples/train_is_reshape.py --dataset_name scored.jsonl   # prompt, completion, reward
"""

import itertools
import json
import random
import sys
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer, set_seed

import data
import fastalign as fa
import toy_data
from fastalign.integrations import hf


@dataclass
class Flags(toy_data.RewardFlags):
    online: bool = False  # the data has questions to sample on, as without --dataset_name
    replay_size: int = 256  # the completions that each process keeps
    gamma: float | None = None  # adaptive by default; 0 is reward-weighted SFT
    min_ess: float = 0.3  # the share of the samples that an adaptive γ keeps effective
    max_weight: float | None = None  # clips π / μ
    level: str = "sequence"  # or token
    transform: str = "exp"  # φ: linear, exp, clipped_exp, power or threshold
    reward_beta: float = 0.25  # the temperature of exp


def phi(flags: Any, rewards: Tensor) -> list[float]:
    """For one prompt's completions, with a mean of 1."""
    beta = flags.reward_beta if "exp" in flags.transform else 1.0
    transform = partial(fa.signals.transform_rewards, rewards[None], flags.transform, beta=beta)
    return (transform()[0] * len(rewards)).tolist() if len(rewards) > 1 else [1.0]


class Reshaping(Trainer):
    """A batch is a list of rows, each with its ids, its φ as `weight`, and μ's log-probs."""

    loss_is_scaled_for_ga = True

    def compute_loss(self, model: Any, rows: Any, **_: Any) -> Tensor:
        flags, (logprobs, labels) = self.flags, self.score(model, rows)
        old = logprobs.new_tensor([x for row in rows for x in row["sampler_logprobs"]])
        old = torch.zeros_like(logprobs).masked_scatter(labels != -100, old)
        given = logprobs, labels, old.new_tensor([row["weight"] for row in rows])
        options = {"level": flags.level, "min_ess": flags.min_ess, "max_weight": flags.max_weight}
        loss_of = partial(fa.is_reshape_loss, *given, old_logprobs=old, **options)
        if not self.model.training:  # the reward-weighted cross-entropy
            return loss_of(gamma=0.0, aggregation="sequence_mean").loss
        gamma, logs = "adaptive" if flags.gamma is None else flags.gamma, self.log_weights
        step = {"batch_log_weights": logs, "normalizer": len(logs) / self.args.world_size}
        loss, metrics = loss_of(gamma=gamma, self_normalize=True, **step)
        toy_data.log(self, metrics)
        return loss

    def get_batch_samples(self, *given: Any) -> tuple[list[Any], None]:
        """γ and the weights' mean belong to the whole step, so its rows are scored first."""
        batches = self.draw(super().get_batch_samples(*given)[0])
        rows, logs = [row for batch in batches for row in batch], list[float]()
        for row, now in zip(rows, self.logprobs(rows), strict=True):
            ratios = [a - b for a, b in zip(now, row["sampler_logprobs"], strict=True)]
            logs += [sum(ratios)] if ratios and self.flags.level == "sequence" else ratios
        self.log_weights = torch.tensor(gather_object(logs), device=self.args.device)
        return batches, None

    def score(self, model: Any, rows: list[data.Row]) -> tuple[Tensor, Tensor]:
        batch = toy_data.collate(rows, self.model.device)
        temperature = getattr(self.args, "temperature", 1.0)
        with self.accelerator.autocast():
            return hf.token_logprobs(model, **batch, temperature=temperature), batch["labels"]

    @torch.no_grad()
    def logprobs(self, rows: list[data.Row]) -> list[list[float]]:
        size = self.args.per_device_train_batch_size
        parts = (self.score(self.model, rows[i : i + size]) for i in range(0, len(rows), size))
        return [x[y != -100].tolist() for part in parts for x, y in zip(*part, strict=True)]

    def fill(self, rows: list[data.Row]) -> list[data.Row]:
        """Where a row has no log-probs of its sampler, the model as it is now stands in."""
        new = [row for row in rows if not row.get("sampler_logprobs")]
        for row, logprobs in zip(new, self.logprobs(new), strict=True):
            row["sampler_logprobs"] = logprobs
        return rows


class Offline(Reshaping, trl.SFTTrainer):
    draw: Any = staticmethod(list)  # the data's own batches


class Online(Reshaping, toy_data.Sampler):
    def draw(self, batches: list[Any]) -> list[Any]:
        self.model.train()  # Trainer restores this, and a resumed run's seed, only after the draw.
        set_seed(self.args.seed + (step := self.state.global_step) * 1009 + self.args.process_index)
        if step % self.num_iterations == 0:
            self.replay: Any = (self.replay + self.sample(batches[0]))[-self.flags.replay_size :]
        return [random.sample(self.replay, self.args.per_device_train_batch_size) for _ in batches]

    def sample(self, prompts: list[data.Row]) -> list[data.Row]:
        out, count = self._generate_and_score_completions(prompts), len(prompts)
        groups = self.rewards.split(self.num_generations if self.model.training else 1)
        weights = [x for group in groups for x in phi(self.flags, group)]
        rows = [{"weight": x} for x in weights[self.args.process_index * count :][:count]]
        for (i, row), part in itertools.product(enumerate(rows), ("prompt", "completion")):
            row[f"{part}_ids"] = out[f"{part}_ids"][i][out[f"{part}_mask"][i] > 0].tolist()
        return self.fill(rows)

    def _prepare_inputs(self, rows: Any) -> Any:
        return rows if self.model.training else self.sample(rows)

    def _save_optimizer_and_scheduler(self, folder: str) -> None:
        super()._save_optimizer_and_scheduler(folder)
        self.accelerator.save(gather_object([self.replay]), Path(folder, "replay.pt"))


def scored(flags: Flags, row: data.Row, new: data.Row) -> None:
    """A reward, and the sampler's log-prob of each token. A sum stands at the first."""
    names = ["completion_ids"], ["sampler_logprobs", "logprobs", "old_logprobs"], ["reward"]
    cells = (data.take(row, *spellings) for spellings in names)  # In a CSV file they are text.
    ids, given, reward = (json.loads(x) if isinstance(x, str) else x for x in cells)
    ids = ids or new["completion_ids"]
    if isinstance(given, int | float) and flags.level == "sequence":
        given = [given] + [0.0] * (len(ids) - 1)
    if given is not None and not (isinstance(given, list) and len(given) == len(ids)):
        raise ValueError(f"it needs a log-prob for each of {len(ids)} tokens, or completion_ids")
    if reward is None or not torch.tensor([reward, *(given or [])]).isfinite().all():
        raise ValueError("it has no reward, or a number that is not finite")
    new |= {"completion_ids": ids, "sampler_logprobs": given or [], "reward": float(reward)}


def main(argv: list[str]) -> None:
    defaults: data.Row = {"learning_rate": 1e-5, "per_device_train_batch_size": 32}
    defaults["unused"] = "beta epsilon entropy_coef loss_type label_smoothing_factor packing"
    mode, _ = trl.TrlParser(Flags, add_help=False).parse_args_and_config(argv, True)
    if mode.online or not mode.dataset_name:
        flags, config = toy_data.parse(Flags, trl.GRPOConfig, argv, steps=24, **defaults)
        trainer = Online(args=config, **toy_data.task(flags, config), **data.load_model(flags))
        path = config.resume_from_checkpoint and Path(config.resume_from_checkpoint, "replay.pt")
        trainer.replay = torch.load(path)[config.process_index] if path else []
        trainer.flags = flags
        return toy_data.train(trainer, "reward", "accuracy", "is/gamma")
    defaults["dataset_kwargs"] = {"skip_prepare_dataset": True}
    flags, config = toy_data.parse(Flags, trl.SFTConfig, argv, steps=24, **defaults)
    sets = data.read(flags, config, data.REPLY, [], partial(scored, flags))
    trainer = Offline(args=config, data_collator=list, **sets, **data.load_model(flags))
    for name in filter(sets.get, ("train_dataset", "eval_dataset")):
        rows = trainer.fill(sorted(sets[name], key=(prompt := itemgetter("prompt_ids"))))
        groups = ([x["reward"] for x in group] for _, group in itertools.groupby(rows, prompt))
        weights = (x for rewards in groups for x in phi(flags, torch.tensor(rewards)))
        setattr(trainer, name, [row | {"weight": x} for row, x in zip(rows, weights, strict=True)])
    trainer.flags = flags
    toy_data.train(trainer, "loss", "is/gamma")


if __name__ == "__main__":
    main(sys.argv[1:])
