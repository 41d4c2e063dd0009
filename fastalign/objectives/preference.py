"""The preference objectives that are not DPO types: ORPO, KTO and Bradley–Terry."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

#: Added to `−log p`, so that a probability of 1 has finite odds and a finite slope.
ODDS_EPSILON = 1e-12


def log_odds(logprobs: Tensor) -> Tensor:
    """`log(p / (1 − p))`, which ORPO (arXiv 2403.07691) compares between a pair's two sides."""
    below_zero = torch.where(logprobs > 0, 0, logprobs) - ODDS_EPSILON
    # Each form of log(1 − p) is exact, slope included, on its own side of p = 1/e. The form that
    # is not taken gets a harmless argument.
    is_likely = below_zero > -1
    near_one = torch.log(-torch.expm1(torch.where(is_likely, below_zero, -1)))
    near_zero = torch.log1p(-torch.exp(torch.where(is_likely, -1, below_zero)))
    return logprobs - torch.where(is_likely, near_one, near_zero)


def kto(ratios: Tensor, desirable: Tensor, beta: Tensor, baseline: Tensor) -> Tensor:
    """KTO (arXiv 2402.01306): `σ(∓β (ratio − baseline))`, with − for a desirable sequence.

    Args:
        ratios: `[sequences]` sums of `log π − log π_ref`.
        desirable: `[sequences]`, bool.
    """
    value = beta * (ratios - baseline)
    return torch.where(desirable, -value, value).sigmoid()


def bradley_terry(rewards: Tensor, margin: Tensor | float, centering: float) -> Tensor:
    """`−log σ(chosen − rejected − margin) + centering · (chosen + rejected)²`.

    The second term (arXiv 2312.09244) fixes the rewards' offset, which the first leaves free.

    Args:
        rewards: `[2, pairs]`, chosen in row 0 and rejected in row 1.
    """
    losses = -logsigmoid(rewards[0] - rewards[1] - margin)
    return losses + centering * rewards.sum(0).square() if centering else losses
