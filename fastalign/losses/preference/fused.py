"""The operator of the fused preference epilogue."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fastalign.backends.preference_epilogue import (
    BetaMode,
    Link,
    Pairs,
    PreferenceEpilogue,
    PreferenceOptions,
    PreferenceTerm,
)
from fastalign.backends.registry import select
from fastalign.logprobs.library import operator
from fastalign.losses.common.batch import Batch
from fastalign.losses.common.fused import save_derivatives, scale_derivatives
from fastalign.losses.preference.beta import Beta, DynamicBeta

FUSED_TYPES = tuple(link.name.lower() for link in Link)


def fused_pair_terms(
    batch: Batch,
    policy: Tensor,
    reference: Tensor,
    per_token_reference: bool,
    beta: Beta,
    per_pair: Tensor | None,
    loss_type: str,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    """The summed loss and the `PreferenceTerm` rows."""
    if isinstance(beta, DynamicBeta):
        mode = BetaMode.ABSOLUTE_MARGIN if beta.negative == "abs" else BetaMode.CLAMPED_MARGIN
        base, w, k = beta.base, beta.w, beta.k
    elif isinstance(beta, Tensor):
        mode, base, w, k = BetaMode.GIVEN, 0.0, 0.0, 0.0
    else:
        mode, base, w, k = BetaMode.CONSTANT, beta, 0.0, 0.0
    total, terms, _ = preference_epilogue(
        policy,
        reference.float(),
        batch.sequences.live,
        batch.sequences.offsets,
        None if per_pair is None else per_pair.float(),
        per_token_reference,
        batch.pair_count(),
        FUSED_TYPES.index(loss_type),
        int(mode),
        float(base),
        float(w),
        float(k),
        smoothing,
        batch.targets.backend,
    )
    return total, terms


def _preference_epilogue(
    policy: Tensor,
    reference: Tensor,
    live: Tensor,
    offsets: Tensor | None,
    per_pair: Tensor | None,
    per_token_reference: bool,
    pair_count: int,
    link: int,
    beta_mode: int,
    base: float,
    w: float,
    k: float,
    smoothing: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = select(backend, policy.device, policy.dtype, "epilogues")
    assert isinstance(kernels, PreferenceEpilogue)
    pairs = Pairs(
        policy.contiguous(),
        reference.contiguous(),
        live,
        offsets,
        None if per_pair is None else per_pair.contiguous(),
        per_token_reference,
        pair_count,
    )
    options = PreferenceOptions(link, beta_mode, base, w, k, smoothing)
    terms, derivative = kernels.preference_epilogue(pairs, options)
    return terms[PreferenceTerm.LOSS].sum(), terms, derivative


def _fake(policy: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    terms = policy.new_empty((len(PreferenceTerm), rest[5]))
    return policy.new_empty(()), terms, policy.new_empty(policy.shape)


preference_epilogue = operator(
    _preference_epilogue, fake=_fake, backward=scale_derivatives, setup_context=save_derivatives
)
