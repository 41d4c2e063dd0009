"""What the trainers that sample have in common: score completions, log them, cut them up."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fastalign import signals

from .models import Policy, RewardModel
from .options import Options, count, positive, weight
from .samples import Sample
from .sampling import sample
from .trainer import Trainer
from .verifiers import is_right, is_well_formed

#: `[B]` rewards by name. "reward" is trained on; the others are its parts, for the log.
Judge = Callable[[list[Sample]], dict[str, Tensor]]
T = TypeVar("T")


def add_options(options: Options, *, minibatches: int | None = None) -> None:
    options.generated_completion_tokens = 20
    add = options.add_argument_group("sampling").add_argument
    add("--temperature", type=positive, default=1.0, help="of sampling, and of every log-prob")
    add("--sample-batch-size", type=count, default=64, help="completions generated at once")
    add("--format-weight", type=weight, default=0.2, help="beside 1 for the right answer")
    if minibatches:
        add("--passes", type=count, default=1, help="over each step's completions")
        add("--minibatches", type=count, default=minibatches, help="updates in each pass")


def verify(args: Namespace, samples: list[Sample]) -> dict[str, Tensor]:
    parts = {
        "accuracy": torch.tensor(
            [float(is_right(str(s.completion), s.answer or "")) for s in samples]
        ),
        "format": torch.tensor([float(is_well_formed(s)) for s in samples]),
    }
    weights = {"accuracy": 1.0, "format": args.format_weight}
    return {"reward": signals.combine_rewards(parts, weights), **parts}


def rate(model: RewardModel, samples: list[Sample]) -> dict[str, Tensor]:
    return {"reward": torch.tensor(model.rewards(samples))}


def collect(
    trainer: Trainer,
    policy: Policy,
    judge: Judge,
    prompts: list[Sample],
    group_size: int = 1,
    *,
    greedy: bool = False,
) -> tuple[list[Sample], Tensor]:
    """Completions of `prompts`, and their `[B]` rewards."""
    samples = sample(policy, prompts, group_size, greedy=greedy)
    rewards = judge(samples)
    for completion, score in zip(samples, rewards["reward"].tolist(), strict=True):
        completion.score = score
    lengths = torch.tensor([float(len(s.completion_ids)) for s in samples])
    trainer.log({k: v.mean() for k, v in {**rewards, "length": lengths}.items()}, len(samples))
    return samples, rewards["reward"].to(trainer.device)


def evaluate(trainer: Trainer, policy: Policy, judge: Judge, prompts: list[Sample]) -> None:
    """Held-out figures are those of greedy decoding."""
    collect(trainer, policy, judge, prompts, greedy=True)


def minibatches(
    args: Namespace, samples: list[Sample], **tensors: Tensor | None
) -> Iterator[tuple[list[Sample], dict[str, Tensor | None]]]:
    """The samples of each update in a step, and their rows of `tensors`."""
    if args.minibatches > len(samples):
        raise SystemExit(f"--minibatches is more than the {len(samples)} completions of a process")
    for _ in range(args.passes):
        for index in torch.randperm(len(samples)).tensor_split(args.minibatches):
            rows = {name: t if t is None else t[index] for name, t in tensors.items()}
            yield [samples[i] for i in index.tolist()], rows


def draw(items: Sequence[T], number: int) -> list[T]:
    """Up to `number` of `items`, at random."""
    return [items[i] for i in torch.randperm(len(items))[:number].tolist()]
