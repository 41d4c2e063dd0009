"""`grpo_loss`."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from fastalign.arguments import check_choice
from fastalign.logprobs.targets import Common
from fastalign.losses.common.aggregation import AGGREGATIONS
from fastalign.losses.common.batch import Batch, LossOutput, Source, check_normalizer
from fastalign.losses.policy.rollouts import (
    LEVELS,
    Objective,
    check_regularizers,
    read_rollouts,
)
from fastalign.losses.policy.terms import policy_loss
from fastalign.objectives.policy_types import POLICY_TYPES


def grpo_loss(
    policy: Source,
    labels: Tensor,
    advantages: Tensor,
    *,
    old_logprobs: Source | None = None,
    reference: Source | None = None,
    loss_type: str = "grpo",
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    dual_clip: float | None = None,
    kl_coef: float = 0.0,
    kl_estimator: str = "k3",
    kl_ratio_correction: bool = False,
    entropy_coef: float = 0.0,
    level: str | None = None,
    aggregation: str | None = None,
    weights: Tensor | None = None,
    sapo_temperatures: tuple[float, float] | None = None,
    vespo_k: tuple[float, float] | None = None,
    vespo_lambda: tuple[float, float] | None = None,
    normalizer: float | Tensor | None = None,
    support: Tensor | None = None,
    **common: Unpack[Common],
) -> LossOutput:
    """GRPO (arXiv 2402.03300) and its variants.

    A token's loss is `weight · −min(ρ A, clip(ρ) A) + kl_coef · KL − entropy_coef · H`, with
    `ρ = π / π_old`. Only `policy` gets a gradient.

    Args:
        policy: Logits `[B, T, V]`, a `LazyLogits`, per-token log-probs or a `TokenStats`.
        labels: `[B, T]`, the sampled tokens.
        advantages: `[B]` or `[B, T]`.
        old_logprobs: Like `policy`, of the model that drew the samples. None means `policy` itself.
        reference: Like `policy`, for the KL term and its metric.
        loss_type: "grpo", "bnpo", "dapo", "dr_grpo", "gspo", "gspo_token", "luspo", "cispo",
            "sapo", "vespo" or "gmpo". It presets the surrogate, `level` and `aggregation`.
        epsilon: `ρ` is clipped to `[1 − epsilon, 1 + epsilon_high]`; for "gmpo", `log ρ` to
            `[−epsilon, epsilon_high]`.
        epsilon_high: `epsilon` by default. For "cispo" it is the cap on `ρ`, 5 by default.
        dual_clip: Caps `ρ` where the advantage is negative; above 1.
        kl_coef: The weight of the KL term.
        kl_estimator: "k1", "k2" or "k3" from the sampled token, or "exact" for the sum over the
            vocabulary, which needs logits or a `LazyLogits` as both `policy` and `reference`.
        kl_ratio_correction: Multiplies the KL term by the token's `ρ`, as TRL does by default.
        entropy_coef: The weight of the entropy bonus.
        level: "token", or "sequence" for one ratio from the sequence's mean log-ratio.
        aggregation: "token_mean", "sequence_mean" (of means) or "sequence_sum" (mean of sums).
        weights: `[B]` or `[B, T]`. They multiply the surrogate, and change no denominator.
        sapo_temperatures: For positive and for negative advantages; (1, 1.05) by default.
        vespo_k, vespo_lambda: Likewise; (2, 3) and (3, 2) by default.
        normalizer: Replaces the denominator: the number of live tokens, of sequences, or for
            "dr_grpo" `B × T`.
        support: `[B, T, K]`: the ids that a top-k or top-p sampler could draw, padded with −1.
            The log-probs of every source that is logits or a `LazyLogits` are normalized over them.
        **common: As in `token_logprobs`.

    Returns:
        The loss, and the metrics `policy_loss`, `num_tokens` and, where they apply, `kl`,
        `entropy`, `approx_kl`, `clip_ratio/*`, `cispo_clip_ratio` and `vespo/phi_seq_mean`.
    """
    check_choice("loss_type", loss_type, tuple(POLICY_TYPES))
    kind = POLICY_TYPES[loss_type]
    if level is not None:
        check_choice("level", level, LEVELS)
        if level != kind.level and "log_ratio" not in kind.reads:
            raise ValueError(f"loss_type={loss_type!r} would ignore level={level!r}; leave it out.")
    if aggregation is not None:
        check_choice("aggregation", aggregation, AGGREGATIONS)
    # An option that is not in the signature, because a new type declares it, arrives in `common`.
    given = {name: common.pop(name) for name in kind.options if name in common}  # type: ignore[misc]
    given["epsilon"] = epsilon if "epsilon" in kind.options or epsilon != 0.2 else None
    given |= {"epsilon_high": epsilon_high, "dual_clip": dual_clip, "vespo_k": vespo_k}
    given |= {"sapo_temperatures": sapo_temperatures, "vespo_lambda": vespo_lambda}
    objective = Objective(
        kind,
        _check_options(loss_type, given),
        level or kind.level,
        aggregation or kind.aggregation,
        check_regularizers(
            reference, kl_coef, kl_estimator, kl_ratio_correction, entropy_coef, support
        ),
    )
    check_normalizer(normalizer)
    batch = Batch(
        labels, common, policy, support=support, old_logprobs=old_logprobs, reference=reference
    )
    rollouts, kl = read_rollouts(
        batch, objective, policy, advantages, old_logprobs, reference, weights
    )
    return policy_loss(batch, rollouts, kl, objective, normalizer, old_logprobs)


def _check_options(loss_type: str, given: dict[str, Any]) -> dict[str, Any]:
    """The value of each option that the type declares. None stands for its default."""
    declared = POLICY_TYPES[loss_type].options
    options = {name: option.default for name, option in declared.items()}
    for name, value in given.items():
        if value is not None and name not in declared:
            raise ValueError(f"loss_type={loss_type!r} would ignore {name}; leave it out.")
        if value is not None:
            options[name] = declared[name].check(name, value)
    return options
