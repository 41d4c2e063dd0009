"""What the trainers that sample have in common: score completions, log them, cut them up."""

from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from . import sampling, user_reward
from .models import Policy
from .options import Options, count, weight
from .samples import Sample
from .trainer import Trainer
from .verifiers import is_right, is_well_formed

#: `[B]` rewards by name. "reward" is trained on; the others are its parts, for the log.
Judge = Callable[[list[Sample]], dict[str, Tensor]]
T = TypeVar("T")


def parse(options: Options, argv: list[str] | None, minibatches: int | None = None) -> Namespace:
    """With the options of sampling and of rewards beside the trainer's own."""
    sampling.add_options(options)
    add = options.add_argument_group("rollouts").add_argument
    add("--reward", metavar="MODULE:NAME", help="a reward function as TRL's, not the verifier")
    add("--format-weight", type=weight, default=0.2, help="beside 1 for the right answer")
    if minibatches:
        add("--passes", type=count, default=1, help="over each step's completions")
        add("--minibatches", type=count, default=minibatches, help="updates in each pass")
    args = options.parse(argv)
    if args.reward:
        options.refuse(args, "with --reward", "format_weight")
    if args.top_k or args.top_p < 1 or getattr(args, "entropy_coef", 0):
        options.refuse(args, "with --top-k, --top-p or --entropy-coef", "grad_noise")
    if args.top_k == 1 or args.top_p == 0:
        options.error("--top-k 1 and --top-p 0 leave one token to draw, and so no gradient")
    return args


def judge(args: Namespace, prompts: list[Sample]) -> Judge:
    return user_reward.load(args.reward, prompts) if args.reward else partial(verify, args)


def verify(args: Namespace, samples: list[Sample]) -> dict[str, Tensor]:
    right = torch.tensor([float(is_right(str(s.completion), s.answer or "")) for s in samples])
    formed = torch.tensor([float(is_well_formed(s)) for s in samples])
    return {"reward": right + args.format_weight * formed, "accuracy": right, "format": formed}


def collect(
    trainer: Trainer, policy: Policy, judge: Judge, prompts: list[Sample], group_size: int = 1
) -> tuple[list[Sample], Tensor]:
    """Completions of `prompts`, and their `[B]` rewards."""
    samples = sampling.sample(policy, prompts, group_size)
    return samples, _score(trainer, judge, samples)


def evaluate(trainer: Trainer, policy: Policy, judge: Judge, prompts: list[Sample]) -> None:
    """Held-out figures are those of greedy decoding."""
    _score(trainer, judge, sampling.sample(policy, prompts, greedy=True))


def _score(trainer: Trainer, judge: Judge, samples: list[Sample]) -> Tensor:
    rewards = judge(samples)
    for completion, score in zip(samples, rewards["reward"].tolist(), strict=True):
        completion.score = score
    lengths = torch.tensor([float(len(s.completion_ids)) for s in samples])
    trainer.log({k: v.mean() for k, v in {**rewards, "length": lengths}.items()}, len(samples))
    return rewards["reward"].to(trainer.device)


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
