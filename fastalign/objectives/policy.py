"""The policy-gradient losses, for each token.

Every argument is `[N]`. `log_ratio` is `log π − log π_old`, of the token or of its sequence, and
`ρ = exp(log_ratio)`. `A` is the advantage, and `sg` stops the gradient.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.sequences import Sequences

#: No exponent is larger. Beyond it a ratio, a weight or k3 is constant and has no gradient.
MAX_EXPONENT = 20.0

#: A log-weight is clamped to ± this before it meets its power, so that `0 · ∞` cannot arise.
MAX_LOG_WEIGHT = 1e6

KL_ESTIMATORS = ("k1", "k2", "k3")


class Clips(NamedTuple):
    """Which tokens each bound holds back."""

    low: Tensor
    high: Tensor
    dual: Tensor


def _capped(exponent: Tensor) -> Tensor:
    # Unlike `clamp`, this passes a NaN on to the gradient too.
    return torch.where(exponent > MAX_EXPONENT, MAX_EXPONENT, exponent)


def ratio(log_ratio: Tensor) -> Tensor:
    """`ρ`, at most `exp(MAX_EXPONENT)`."""
    return _capped(log_ratio).exp()


def kl(logprobs: Tensor, reference: Tensor, estimator: str) -> Tensor:
    """Schulman's estimators of `KL(π ‖ π_ref)`: `−δ`, `δ² / 2` and `exp(δ) − 1 − δ`.

    `δ = log π_ref − log π`.
    """
    delta = reference - logprobs
    if estimator == "k1":
        return -delta
    if estimator == "k2":
        return 0.5 * delta.square()
    # Near the reference autograd's `exp(δ) − 1` would cancel, so the series stands in there.
    delta = _capped(delta)
    is_near = delta.abs() < 0.01
    x = torch.where(is_near, delta, 0)
    series = x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x / 720))))
    return torch.where(is_near, series, delta.expm1() - delta)


def _clip(
    log_ratio: Tensor, advantages: Tensor, log_low: float, log_high: float, log_dual: float
) -> tuple[Tensor, Clips]:
    """PPO's minimum only ever binds on the side to which the advantage pushes."""
    clips = Clips(
        (advantages < 0) & (log_ratio < log_low),
        (advantages > 0) & (log_ratio > log_high),
        (advantages < 0) & (log_ratio > log_dual),
    )
    log_ratio = torch.where(clips.low, log_low, log_ratio)
    log_ratio = torch.where(clips.high, log_high, log_ratio)
    return torch.where(clips.dual, log_dual, log_ratio), clips


def ppo(
    log_ratio: Tensor, advantages: Tensor, log_low: float, log_high: float, log_dual: float
) -> tuple[Tensor, Clips]:
    """PPO (arXiv 1707.06347): `−min(ρ A, clip(ρ, low, high) A)`.

    The dual clip (arXiv 1912.09729) also holds `ρ ≤ dual` where `A < 0`.
    """
    log_ratio, clips = _clip(log_ratio, advantages, log_low, log_high, log_dual)
    return -advantages * ratio(log_ratio), clips


def gmpo(
    log_ratio: Tensor, advantages: Tensor, log_low: float, log_high: float, sequences: Sequences
) -> tuple[Tensor, Clips]:
    """GMPO (arXiv 2507.20673): `−A` times the geometric mean of the clipped token ratios."""
    log_ratio, clips = _clip(log_ratio, advantages, log_low, log_high, math.inf)
    return -advantages * sequences.spread(ratio(sequences.mean(log_ratio))), clips


def sapo(log_ratio: Tensor, advantages: Tensor, temperatures: tuple[float, float]) -> Tensor:
    """SAPO (arXiv 2511.20347): `−A · 4/τ · σ(τ (ρ − 1))`, with one `τ` for each sign of `A`."""
    tau = _by_sign(advantages, temperatures)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio(log_ratio) - 1))


def vespo_weight(
    log_ratio: Tensor,
    advantages: Tensor,
    k: tuple[float, float],
    decay: tuple[float, float],
    sequences: Sequences,
) -> Tensor:
    """VESPO's `φ = wᵏ exp(λ (1 − w))` of the sequence's ratio `w`, within TRL's bounds.

    `k` and `decay`, which is `λ`, hold one value for each sign of `A`.
    """
    summed = sequences.sum(log_ratio.detach().clamp(-MAX_EXPONENT, MAX_EXPONENT))
    log_weight = sequences.spread(summed.clamp(math.log(1e-8), MAX_EXPONENT))
    power = _by_sign(advantages, k) * log_weight
    return ratio(power - _by_sign(advantages, decay) * log_weight.expm1())


def reshaped_weight(
    log_ratio: Tensor, power: float | Tensor, log_cap: float | Tensor, log_divisor: float | Tensor
) -> Tensor:
    """`min(ρ, cap)^power / divisor`, in log space and with no gradient."""
    log_weight = log_ratio.detach().clamp(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT)
    return ratio(power * torch.where(log_weight > log_cap, log_cap, log_weight) - log_divisor)


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """`−A log π`. With `A` times a weight it is IS reshape, CISPO (arXiv 2506.13585) or VESPO."""
    return -advantages * logprobs


def clipped_value(
    values: Tensor, old_values: Tensor, returns: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """PPO's `½ max((V − R)², (clip(V, V_old ± ε) − R)²)`, and where the clipped one is larger."""
    held = values.detach().clamp(old_values - epsilon, old_values + epsilon)
    free_error, held_error = (values - returns).square(), (held - returns).square()
    is_free = held_error <= free_error  # false for a NaN, which must reach the loss
    return 0.5 * torch.where(is_free, free_error, held_error), ~is_free


def _by_sign(advantages: Tensor, values: tuple[float, float]) -> Tensor:
    return torch.where(advantages >= 0, torch.ones_like(advantages) * values[0], values[1])
