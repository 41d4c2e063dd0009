"""The operator of the fused policy epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fastalign.backends.policy_epilogue import (
    Estimator,
    Level,
    PolicyEpilogue,
    PolicyOptions,
    PolicyResults,
    PolicyTerm,
    Rollouts,
    Surrogate,
)
from fastalign.backends.registry import select
from fastalign.logprobs.library import operator
from fastalign.losses.common.fused import save_derivatives, scale_derivatives
from fastalign.losses.policy.rollouts import Objective

FUSED_SURROGATES = tuple(surrogate.name.lower() for surrogate in Surrogate)


def fused_token_terms(
    rollouts: Rollouts, objective: Objective, backend: str
) -> tuple[Tensor, Tensor]:
    """The summed loss and the `PolicyTerm` rows."""
    extra = objective.regularizers
    total, terms, _, _ = policy_epilogue(
        *rollouts,
        int(Surrogate[objective.surrogate.upper()]),
        int(Level[objective.level.upper()]),
        int(Estimator[extra.kl_estimator.upper()]),
        extra.correct_kl,
        objective.aggregation == "sequence_mean",
        (objective.log_low, objective.log_high, objective.log_dual, objective.power),
        extra.kl_coef,
        extra.entropy_coef,
        backend,
    )
    return total, terms


def _policy_epilogue(
    policy: Tensor,
    entropy: Tensor | None,
    old: Tensor | None,
    reference: Tensor | None,
    advantages: Tensor,
    weights: Tensor | None,
    reshape: Tensor | None,
    live: Tensor,
    offsets: Tensor | None,
    per_token_advantages: bool,
    sequence_count: int,
    surrogate: int,
    level: int,
    estimator: int,
    correct_kl: bool,
    average: bool,
    bounds_and_power: Sequence[float],
    kl_coef: float,
    entropy_coef: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernels = select(backend, policy.device, policy.dtype, "epilogues")
    assert isinstance(kernels, PolicyEpilogue)
    arrays = (policy, entropy, old, reference, advantages, weights, reshape, live, offsets)
    dense = (None if array is None else array.contiguous() for array in arrays)
    rollouts = Rollouts._make((*dense, per_token_advantages, sequence_count))
    options = PolicyOptions._make(
        (surrogate, level, estimator, correct_kl, average, *bounds_and_power, kl_coef, entropy_coef)
    )
    terms, by_policy, by_entropy = _outputs(policy, sequence_count, entropy_coef)
    out = PolicyResults(terms, by_policy, by_entropy if entropy_coef != 0 else None)
    kernels.policy_epilogue(rollouts, options, out)
    return terms[PolicyTerm.LOSS].sum(), terms, by_policy, by_entropy


def _outputs(policy: Tensor, count: int, entropy_coef: float) -> tuple[Tensor, Tensor, Tensor]:
    return (
        policy.new_empty((len(PolicyTerm), count)),
        policy.new_empty(policy.shape),
        policy.new_empty(policy.shape if entropy_coef != 0 else 0),
    )


def _fake(policy: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return policy.new_empty(()), *_outputs(policy, count=rest[9], entropy_coef=rest[-2])


policy_epilogue = operator(
    _policy_epilogue, fake=_fake, backward=scale_derivatives, setup_context=save_derivatives
)
