"""The operator of the fused pair epilogue."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fastalign.backends.pair_epilogue import (
    BetaMode,
    Link,
    PairEpilogue,
    PairOptions,
    Pairs,
    PairTerm,
)
from fastalign.backends.registry import select
from fastalign.logprobs.library import operator
from fastalign.losses.batch import Batch
from fastalign.losses.beta import Beta, DynamicBeta
from fastalign.losses.fused import save_derivatives, scale_derivatives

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
    """The summed loss and the `PairTerm` rows."""
    if isinstance(beta, DynamicBeta):
        mode = BetaMode.ABSOLUTE_MARGIN if beta.negative == "abs" else BetaMode.CLAMPED_MARGIN
        base, w, k = beta.base, beta.w, beta.k
    elif isinstance(beta, Tensor):
        mode, base, w, k = BetaMode.GIVEN, 0.0, 0.0, 0.0
    else:
        mode, base, w, k = BetaMode.CONSTANT, beta, 0.0, 0.0
    total, terms, _ = pair_epilogue(
        policy,
        reference.float(),
        batch.tokens.live,
        batch.tokens.offsets,
        None if per_pair is None else per_pair.float(),
        per_token_reference,
        batch.pair_count(),
        FUSED_TYPES.index(loss_type),
        int(mode),
        float(base),
        float(w),
        float(k),
        smoothing,
        batch.tokens.backend,
    )
    return total, terms


def _pair_epilogue(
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
    assert isinstance(kernels, PairEpilogue)
    pairs = Pairs(
        policy.contiguous(),
        reference.contiguous(),
        live,
        offsets,
        None if per_pair is None else per_pair.contiguous(),
        per_token_reference,
        pair_count,
    )
    options = PairOptions(link, beta_mode, base, w, k, smoothing)
    terms, derivative = kernels.pair_epilogue(pairs, options)
    return terms[PairTerm.LOSS].sum(), terms, derivative


def _fake(policy: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    terms = policy.new_empty((len(PairTerm), rest[5]))
    return policy.new_empty(()), terms, policy.new_empty(policy.shape)


pair_epilogue = operator(
    _pair_epilogue, fake=_fake, backward=scale_derivatives, setup_context=save_derivatives
)
