"""The options of `dpo_loss`, checked against what its loss types read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastalign.arguments import check_choice, check_number
from fastalign.backends.preference_epilogue import Link
from fastalign.losses.common.batch import check_normalizer
from fastalign.losses.preference.beta import Beta, DynamicBeta
from fastalign.losses.preference.pairs import Normalizer, check_smoothing
from fastalign.objectives.dpo import DPO_TYPES
from fastalign.objectives.dpo_scores import F_DIVERGENCES

FUSED_TYPES = tuple(link.name.lower() for link in Link)
F_ALPHA = 0.5
DISCOPOP_TAU = 0.05

_SCORES = ("z", "gap", "scores")
_RAW = ("ratios", "logprobs")


class Variant(NamedTuple):
    """A weighted mix of loss types, and the options that they share."""

    types: tuple[str, ...]
    weights: tuple[float, ...] = (1.0,)
    smoothing: float = 0.0
    divergence: str = "reverse_kl"
    f_alpha: float = F_ALPHA
    ld_alpha: float | None = None
    use_weighting: bool = False
    tau: float = DISCOPOP_TAU
    nll_normalizer: Normalizer = None

    def reads(self, *inputs: str) -> bool:
        """Whether any of the types has a parameter with one of these names."""
        return any(name in inputs for kind in self.types for name in DPO_TYPES[kind].reads)

    def is_fused(self) -> bool:
        """Whether the preference epilogue computes this variant."""
        return (
            self.weights == (1.0,)
            and self.types[0] in FUSED_TYPES
            and self.divergence == "reverse_kl"
            and self.ld_alpha is None
            and not self.use_weighting
        )


_PLAIN = {kind: Variant((kind,)) for kind in FUSED_TYPES}


def parse_variant(
    loss_type: str | Sequence[str], loss_weights: Sequence[float] | None, beta: Beta, **options: Any
) -> Variant:
    """Raises for an option that is out of range, that would be ignored, or that is unsound.

    Args:
        options: The fields of `Variant` after `weights`.
    """
    variant = Variant(*_parse_mix(loss_type, loss_weights), **options)
    # The usual call has nothing to check, and its fixed cost matters for a small batch.
    if torch.compiler.is_compiling() or variant != _PLAIN.get(variant.types[0]):
        _check_variant(variant, beta)
    return variant


def _parse_mix(
    loss_type: str | Sequence[str], loss_weights: Sequence[float] | None
) -> tuple[tuple[str, ...], tuple[float, ...]]:
    """The names of the types, and a weight for each."""
    if not isinstance(loss_type, (str, Sequence)) or len(loss_type) == 0:
        raise TypeError(
            f"loss_type must be a name or a non-empty list of names, got {loss_type!r}."
        )
    types = (loss_type,) if isinstance(loss_type, str) else tuple(loss_type)
    for kind in types:
        if not isinstance(kind, str) or kind not in DPO_TYPES:
            check_choice("loss_type", kind, tuple(DPO_TYPES))
    if loss_weights is None:
        return types, (1.0,) * len(types)
    if not isinstance(loss_weights, Sequence) or len(loss_weights) != len(types):
        raise ValueError(
            f"loss_weights must be a list with one number for each of {list(types)}, "
            f"got {loss_weights!r}."
        )
    return types, tuple(check_number("each of loss_weights", w, at_least=0) for w in loss_weights)


def _check_variant(variant: Variant, beta: Beta) -> None:
    if check_smoothing(variant.smoothing):
        if not variant.reads("smoothing"):
            _refuse(variant, "label_smoothing", "leave it at 0")
    elif "exo_pair" in variant.types:
        raise ValueError("loss_type='exo_pair' needs label_smoothing > 0; 1e-3 is usual.")
    if variant.divergence != "reverse_kl" or variant.f_alpha != F_ALPHA:
        _check_divergence(variant)
    if variant.ld_alpha is not None:
        check_number("ld_alpha", variant.ld_alpha, at_least=0, at_most=1)
        if not variant.reads(*_SCORES, *_RAW):
            _refuse(variant, "ld_alpha", "leave it at None")
    if variant.use_weighting is not False:
        if variant.use_weighting is not True:
            raise TypeError(f"use_weighting is True or False, got {variant.use_weighting!r}.")
        _check_unsorted(variant, "the weights of use_weighting=True")
    if variant.tau != DISCOPOP_TAU:
        check_number("discopop_tau", variant.tau, above=0)
        if not variant.reads("tau"):
            _refuse(variant, "discopop_tau", "leave it out")
    if variant.nll_normalizer is not None:
        check_normalizer(variant.nll_normalizer, "nll_normalizer")
        if not variant.reads("nll"):
            _refuse(variant, "nll_normalizer", "it is for a mix with 'sft'")
    if _varies(beta):
        _check_unsorted(variant, "a beta for each pair")
        if not variant.reads("z", "beta"):
            _refuse(variant, "a beta for each pair", "mix it with another type")


def _varies(beta: Beta) -> bool:
    return isinstance(beta, DynamicBeta) or (isinstance(beta, Tensor) and beta.ndim > 0)


def _check_divergence(variant: Variant) -> None:
    check_choice("f_divergence_type", variant.divergence, F_DIVERGENCES)
    check_number("f_alpha_divergence_coef", variant.f_alpha)
    if variant.f_alpha != F_ALPHA and variant.divergence != "alpha_divergence":
        raise ValueError(
            f"f_divergence_type={variant.divergence!r} would ignore f_alpha_divergence_coef; "
            "it is for 'alpha_divergence'."
        )
    # f-DPO's reward is known only up to a constant for each prompt, which a difference cancels.
    if variant.reads(*_RAW):
        raise ValueError(
            f"f_divergence_type={variant.divergence!r} holds only for types that depend on the "
            f"difference of a pair's two scores, and loss_type={_named(variant)} has one that "
            "does not. Use 'reverse_kl'."
        )
    if not variant.reads(*_SCORES):
        _refuse(variant, "f_divergence_type", "leave it at 'reverse_kl'")


def _check_unsorted(variant: Variant, what: str) -> None:
    if variant.reads("sort"):
        raise ValueError(
            f"loss_type={_named(variant)} sorts the batch, which breaks up its pairs, so it "
            f"cannot take {what}. Drop that option, or choose another type."
        )


def _refuse(variant: Variant, option: str, advice: str) -> NoReturn:
    raise ValueError(f"loss_type={_named(variant)} would ignore {option}; {advice}.")


def _named(variant: Variant) -> str:
    return repr(variant.types[0] if len(variant.types) == 1 else list(variant.types))
