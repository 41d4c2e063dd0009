"""The algebra of `Moment` rows in plain PyTorch: the specification of every backend's softmax."""

from __future__ import annotations

import torch
from torch import Tensor

from fastalign.backends.interface import FLOOR, Detail, Moment, Stats, accumulator_dtype


def initial(count: int, like: Tensor) -> Tensor:
    """The moments of no columns at all."""
    moments = like.new_zeros((len(Moment), count), dtype=accumulator_dtype(like.dtype))
    moments[Moment.MAX].fill_(torch.finfo(moments.dtype).min)
    return moments


def measure(z: Tensor, is_target: Tensor, extras: bool) -> tuple[Tensor, Tensor]:
    """The moments of `z[n, c]`, and its `exp(z − max)` with 0 in the target's column."""
    moments = z.new_zeros((len(Moment), len(z)))
    moments[Moment.TARGET] = torch.where(is_target, z, 0).sum(1)
    others = z.masked_fill(is_target, -torch.inf)
    moments[Moment.MAX] = others.amax(1).clamp(min=torch.finfo(z.dtype).min)
    below = others.sub_(moments[Moment.MAX, :, None]).clamp_(min=FLOOR)
    exps = below.exp()
    moments[Moment.SUM] = exps.sum(1)
    if extras:
        moments[Moment.WEIGHTED] = below.mul_(exps).sum(1)
        moments[Moment.SQUARES] = exps.square().sum(1)
        moments[Moment.TOTAL] = z.sum(1)
    return moments, exps


def merge(parts: Tensor) -> Tensor:
    """Joins the moments `[parts, 6, n]` of disjoint sets of columns."""
    target, maxima, sums, weighted, squares, total = parts.unbind(1)
    maximum = maxima.amax(0)
    drop = (maxima - maximum).clamp(min=FLOOR)
    factor = drop.exp()
    return torch.stack(
        [
            target.sum(0),
            maximum,
            (factor * sums).sum(0),
            (factor * (weighted + drop * sums)).sum(0),
            (factor.square() * squares).sum(0),
            total.sum(0),
        ]
    )


def finish(moments: Tensor, vocabulary: int, extras: bool) -> Stats:
    """Puts the target back in, and turns the moments of a whole vocabulary into results."""
    target, others_max, sums, weighted, squares, total = moments
    maximum = torch.maximum(target, others_max)
    others_drop = (others_max - maximum).clamp(min=FLOOR)
    target_drop = (target - maximum).clamp(min=FLOOR)
    factor, target_exp = others_drop.exp(), target_drop.exp()
    others = factor * sums
    is_top1 = target >= others_max
    log_sum = torch.where(is_top1, (others + (target_exp - 1)).log1p(), (others + target_exp).log())

    entropy = torch.zeros_like(target)
    details = moments.new_zeros((len(Detail), len(target)))
    details[Detail.MAX], details[Detail.LOG_SUM] = maximum, log_sum
    if extras:
        weighted = factor * (weighted + others_drop * sums) + target_exp * target_drop
        entropy = log_sum - weighted / (others + target_exp)
        squares = factor.square() * squares + target_exp.square()
        details[Detail.MEAN_LOGIT] = total / vocabulary
        details[Detail.IS_TOP1] = is_top1
        details[Detail.LOG_SUM_SQ] = squares.log() - 2 * log_sum
    return Stats((target - maximum) - log_sum, entropy, details)


def coefficients(stats: Stats, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> Tensor:
    """The `Coefficient` rows of the gradient by `z`.

    `∂ log p_y / ∂z_v = [v = y] − p_v` and `∂H / ∂z_v = −p_v (log p_v + H)`.
    """
    base = -grad_logprobs
    target = base * stats.logprobs.expm1()
    per_log = torch.zeros_like(base)
    if grad_entropy is not None:
        per_log = -grad_entropy
        base = base + per_log * stats.entropy
        logprobs = stats.logprobs.clamp(min=FLOOR)
        target = target + per_log * logprobs.exp() * (logprobs + stats.entropy)
    maximum, log_sum = stats.details[Detail.MAX], stats.details[Detail.LOG_SUM]
    return torch.stack([maximum, log_sum, base, per_log, target])
