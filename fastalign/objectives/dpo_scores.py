"""What DPO's extensions change before a loss type is applied: scores, and weights."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from fastalign.sequences import Sequences

F_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")

#: Low enough that IPO can square such an exponential in float32.
TANGENT_FROM = 30.0


def bounded(exponential: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`exp` or `expm1` of `x`, continued along its tangent above `TANGENT_FROM`.

    A clamp would stay finite too, but would drop the gradient of the worst pairs.
    """
    # `clamp` passes no gradient at the bound itself.
    capped = torch.where(x > TANGENT_FROM, TANGENT_FROM, x)
    return exponential(capped) + math.exp(TANGENT_FROM) * torch.relu(x - TANGENT_FROM)


def box_cox(log_t: Tensor, power: float) -> Tensor:
    """`(t^power − 1) / power`, and its limit `log t` at a power of 0."""
    return log_t if power == 0 else bounded(torch.expm1, power * log_t) / power


def f_divergence_scores(log_ratios: Tensor, kind: str, alpha: float) -> Tensor:
    """f-DPO (arXiv 2309.16240): `f′(t)` takes the place of `log t`, for `t = π / π_ref`."""
    if kind == "forward_kl":
        return box_cox(log_ratios, -1.0)
    if kind == "js_divergence":
        return math.log(2) + logsigmoid(log_ratios)
    if kind == "alpha_divergence":
        return box_cox(log_ratios, alpha - 1)
    return log_ratios


def ld_weights(sequences: Sequences, alpha: float, dtype: torch.dtype) -> Tensor:
    """LD-DPO (arXiv 2409.06411): a token beyond the length of its pair's shorter side counts `α`.

    Returns:
        `[N]` weights. `sequences` holds the chosen sequences, then the rejected ones.
    """
    lengths = sequences.lengths(dtype).long()
    shared = lengths.view(2, sequences.count // 2).amin(0).repeat(2)
    last_shared = lengths.cumsum(0) - lengths + shared
    in_tail = sequences.live.cumsum(0) > sequences.spread(last_shared)
    return torch.where(in_tail, torch.ones_like(in_tail, dtype=dtype) * alpha, 1)


def wpo_weights(sequences: Sequences, logprobs: Tensor, log_sum_sq_probs: Tensor) -> Tensor:
    """WPO (arXiv 2406.11827): how likely the policy is to have sampled the pair, with no gradient.

    Returns:
        `[pairs]`: the product over both sides of the geometric mean of `p(token) / Σ p²`.
    """
    means = sequences.mean((logprobs - log_sum_sq_probs).detach())
    return means.view(2, sequences.count // 2).sum(0).exp()
