"""Direct preference optimization (arXiv 2305.18290) and its variants, for each pair.

`chosen` and `rejected` are `[pairs]` sums of `log π − log π_ref`, and `z = β (chosen − rejected)`.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def dynamic_beta(margin: Tensor, base: float, w: float, k: float) -> Tensor:
    """Per-pair β of MM-DPO (arXiv 2502.10391): `base · (1 + w (1 − exp(−k · margin)))`.

    Args:
        margin: `[pairs]`, the chosen reward minus the rejected one.

    Returns:
        `[pairs]`, within `[base, (1 + w) · base]`.
    """
    return base * (1 - w * torch.expm1(-k * margin.clamp(min=0)))


def sigmoid(z: Tensor, smoothing: float) -> Tensor:
    """`−(1 − ε) log σ(z) − ε log σ(−z)`: DPO, or conservative DPO for `ε > 0`."""
    if smoothing == 0:  # an infinite z must not meet a factor of 0
        return -logsigmoid(z)
    return -(1 - smoothing) * logsigmoid(z) - smoothing * logsigmoid(-z)


def robust(z: Tensor, smoothing: float) -> Tensor:
    """Robust DPO (arXiv 2403.00409): unbiased when a share `ε` of the labels is flipped."""
    if smoothing == 0:
        return -logsigmoid(z)
    return (-(1 - smoothing) * logsigmoid(z) + smoothing * logsigmoid(-z)) / (1 - 2 * smoothing)


def hinge(z: Tensor) -> Tensor:
    """SLiC (arXiv 2305.10425): `max(0, 1 − z)`."""
    return torch.relu(1 - z)


def ipo(gap: Tensor, beta: Tensor) -> Tensor:
    """IPO (arXiv 2310.12036): `(gap − 1 / (2β))²`, for the gap in mean log-ratio per token."""
    return (gap - 0.5 / beta).square()
