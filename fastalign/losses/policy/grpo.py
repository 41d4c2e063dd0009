"""`grpo_loss`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from fastalign.arguments import check_choice, check_number
from fastalign.logprobs.targets import Common
from fastalign.losses.common.batch import Batch, LossOutput, Source, check_normalizer
from fastalign.losses.policy.rollouts import (
    AGGREGATIONS,
    LEVELS,
    SAPO_TEMPERATURES,
    VESPO_K,
    VESPO_LAMBDA,
    Objective,
    check_regularizers,
    clip_bounds,
    read_rollouts,
)
from fastalign.losses.policy.terms import policy_loss

if TYPE_CHECKING:
    from typing_extensions import Unpack

# The surrogate, level and aggregation of each `loss_type`.
PRESETS = {
    "grpo": ("clipped", "token", "sequence_mean"),
    "bnpo": ("clipped", "token", "token_mean"),
    "dapo": ("clipped", "token", "token_mean"),
    "dr_grpo": ("clipped", "token", "padded_mean"),
    "gspo": ("clipped", "sequence", "sequence_mean"),
    "luspo": ("clipped", "sequence", "sequence_sum"),
    "cispo": ("reshaped", "token", "token_mean"),
    "sapo": ("sapo", "token", "sequence_mean"),
    "vespo": ("vespo", "sequence", "token_mean"),
    "gmpo": ("gmpo", "sequence", "sequence_mean"),
}

_CISPO_CAP = 5.0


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
        loss_type: "grpo", "bnpo", "dapo", "dr_grpo", "gspo", "luspo", "cispo", "sapo", "vespo" or
            "gmpo". It presets the surrogate, `level` and `aggregation`.
        epsilon: `ρ` is clipped to `[1 − epsilon, 1 + epsilon_high]`; for "gmpo", `log ρ` to
            `[−epsilon, epsilon_high]`.
        epsilon_high: `epsilon` by default. For "cispo" it is the cap on `ρ`, 5 by default.
        dual_clip: Caps `ρ` where the advantage is negative; above 1.
        kl_coef: The weight of the KL term.
        kl_estimator: "k1", "k2" or "k3".
        kl_ratio_correction: Multiplies the KL term by the token's `ρ`, as TRL does by default.
        entropy_coef: The weight of the entropy bonus.
        level: "token", or "sequence" for one ratio from the sequence's mean log-ratio.
        aggregation: "token_mean", "sequence_mean" (of means) or "sequence_sum" (mean of sums).
        weights: `[B]` or `[B, T]`. They multiply the surrogate, and change no denominator.
        sapo_temperatures: For positive and for negative advantages; (1, 1.05) by default.
        vespo_k, vespo_lambda: Likewise; (2, 3) and (3, 2) by default.
        normalizer: Replaces the denominator: the number of live tokens, of sequences, or for
            "dr_grpo" `B × T`.
        **common: As in `token_logprobs`.

    Returns:
        The loss, and the metrics `policy_loss`, `num_tokens` and, where they apply, `kl`,
        `entropy`, `approx_kl`, `clip_ratio/*`, `cispo_clip_ratio` and `vespo/phi_seq_mean`.
    """
    check_choice("loss_type", loss_type, tuple(PRESETS))
    surrogate, preset_level, preset_aggregation = PRESETS[loss_type]
    if level is not None:
        check_choice("level", level, LEVELS)
    if aggregation is not None:
        check_choice("aggregation", aggregation, AGGREGATIONS)
    for name, is_given, users in (
        ("epsilon", epsilon != 0.2, ("clipped", "gmpo")),
        ("epsilon_high", epsilon_high is not None, ("clipped", "gmpo", "reshaped")),
        ("dual_clip", dual_clip is not None, ("clipped",)),
        ("level='token'", level == "token", ("clipped", "reshaped", "sapo")),
        ("sapo_temperatures", sapo_temperatures is not None, ("sapo",)),
        ("vespo_k", vespo_k is not None, ("vespo",)),
        ("vespo_lambda", vespo_lambda is not None, ("vespo",)),
    ):
        if is_given and surrogate not in users:
            raise ValueError(f"loss_type={loss_type!r} would ignore {name}; leave it out.")

    log_low, log_high, log_dual = clip_bounds(epsilon, epsilon_high, dual_clip)
    if surrogate == "gmpo":
        log_low, log_high = (
            -float(epsilon),
            float(epsilon if epsilon_high is None else epsilon_high),
        )
    elif surrogate == "reshaped":
        cap = _CISPO_CAP if epsilon_high is None else epsilon_high
        log_high = math.log(check_number("For cispo, the cap epsilon_high", cap, at_least=1))
    objective = Objective(
        surrogate,
        "token" if (level or preset_level) == "token" else "mean",
        aggregation or preset_aggregation,
        check_regularizers(reference, kl_coef, kl_estimator, kl_ratio_correction, entropy_coef),
        log_low,
        log_high,
        log_dual,
        power=1.0,
        sapo_temperatures=_by_sign("sapo_temperatures", sapo_temperatures, SAPO_TEMPERATURES),
        vespo_k=_by_sign("vespo_k", vespo_k, VESPO_K),
        vespo_lambda=_by_sign("vespo_lambda", vespo_lambda, VESPO_LAMBDA),
    )
    check_normalizer(normalizer)
    batch = Batch(labels, common, policy, old_logprobs=old_logprobs, reference=reference)
    rollouts = read_rollouts(batch, objective, policy, advantages, old_logprobs, reference, weights)
    return policy_loss(batch, rollouts, objective, normalizer, old_logprobs)


def _by_sign(
    name: str, values: Sequence[float] | None, default: tuple[float, float]
) -> tuple[float, float]:
    if values is None:
        return default
    if not isinstance(values, (tuple, list)) or len(values) != 2:
        raise TypeError(
            f"{name} must be two numbers, for positive and for negative advantages; got {values!r}."
        )
    return check_number(name, values[0], above=0), check_number(name, values[1], above=0)
