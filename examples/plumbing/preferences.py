"""What a preference loss needs beside the policy: margins and the reference's log-probs."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .data import Group, flatten, note, write_pairs
from .layouts import Sample
from .models import Policy, RewardModel
from .trainer import Trainer


def margins(pairs: list[Group], kind: str) -> list[float]:
    """Chosen minus rejected `score` or `safety`. An unscored pair has 0, and so the base β."""
    return [(getattr(a, kind) or 0.0) - (getattr(b, kind) or 0.0) for a, b in pairs]


def prepare(
    trainer: Trainer, policy: Policy, pairs: list[Group], *, needs_reference: bool = True
) -> Callable[[list[Sample]], Tensor]:
    """Run the models that the options name over `pairs`, and save what they gave.

    Returns:
        A function from samples to the reference's `[B]` summed log-probs. It takes them from the
        data where they are given, and computes each of the others once.
    """
    args, samples = trainer.args, flatten(pairs)
    for kind, name in (("score", args.reward_model), ("safety", args.safety_model)):
        if name:
            model = RewardModel.load(args, name, trainer.device)
            for sample, score in zip(samples, trainer.map(model.rewards, samples), strict=True):
                setattr(sample, kind, score)
    if args.safety_weight and all(sample.safety is None for sample in samples):
        raise SystemExit(
            "--safety-weight needs --safety-model, or safety_chosen and safety_rejected in the data"
        )

    missing = [sample for sample in samples if sample.reference is None]
    if needs_reference:
        _check_given_reference(policy, samples)
    if args.precompute_reference:
        sums = trainer.map(lambda piece: policy.logprobs(piece).sum(1).tolist(), missing)
        for sample, value in zip(missing, sums, strict=True):
            sample.reference = value
    computed = args.reward_model or args.safety_model or args.precompute_reference
    if computed and trainer.rank == 0 and not args.resume:
        write_pairs(trainer.run.path / "pairs.jsonl", pairs)
    live = needs_reference and missing and not args.precompute_reference
    frozen = policy.reference() if live else None

    def reference(samples: list[Sample]) -> Tensor:
        if frozen and (new := [sample for sample in samples if sample.reference is None]):
            for sample, value in zip(new, frozen(new).sum(1).tolist(), strict=True):
                sample.reference = value
        return torch.tensor([sample.reference for sample in samples], device=trainer.device)

    return reference


def _check_given_reference(policy: Policy, samples: list[Sample]) -> None:
    """Another reference model is fine; another template or length limit is a silent fault."""
    given = [sample for sample in samples if sample.reference is not None][:8]
    for sample, own in zip(
        given, policy.logprobs(given).sum(1).tolist() if given else [], strict=True
    ):
        if not math.isclose(own, sample.reference or 0.0, rel_tol=0.02, abs_tol=0.5):
            note(
                f"warning: the data gives a reference log-prob of {sample.reference:.1f} where "
                f"--model gives {own:.1f}. Unless the reference is another model, the columns "
                "were made with another chat template or other length limits."
            )
            return
