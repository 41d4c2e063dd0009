"""The algebra of `Moment` rows in plain PyTorch: the specification of every backend's softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.backends.interface import FLOOR, Detail, Moment, Stats, accumulator_dtype


class Reduction(NamedTuple):
    """A sum over the vocabulary. See "Adding a per-token statistic" in docs/contributing.md."""

    term: Callable[..., Tensor]  # of `z − max` and its exponential; with no `rebase`, of `z`
    rebase: Callable[..., Tensor] | None  # once every `z − max` has changed by `drop = log(factor)`
    result: Callable[..., Tensor]


#: Without `extras` only the first is taken. Those with no `rebase` come last.
REDUCTIONS = (
    Reduction(
        term=lambda below, exps: exps,
        rebase=lambda own, sums, drop, factor: factor * own,
        result=lambda own, sums, log_sum, vocabulary: log_sum,
    ),
    Reduction(
        term=lambda below, exps: exps * below,
        rebase=lambda own, sums, drop, factor: factor * (own + drop * sums),
        result=lambda own, sums, log_sum, vocabulary: log_sum - own / sums,
    ),
    Reduction(
        term=lambda below, exps: exps.square(),
        rebase=lambda own, sums, drop, factor: factor.square() * own,
        result=lambda own, sums, log_sum, vocabulary: own.log() - 2 * log_sum,
    ),
    Reduction(lambda z: z, None, lambda own, sums, log_sum, vocabulary: own / vocabulary),
)

#: The first row of the residuals, and so the number of rows that a single tile has.
RESIDUAL = Moment.SUM + len(REDUCTIONS)

#: The rows of a token's running moments, residuals included.
ROWS = RESIDUAL + len(REDUCTIONS)


def initial(count: int, like: Tensor) -> Tensor:
    """Returns the moments of `count` tokens before any vocabulary entry is seen."""
    dtype = accumulator_dtype(like.dtype)
    moments = like.new_zeros((ROWS, count), dtype=dtype)
    moments[Moment.MAX].fill_(torch.finfo(dtype).min)
    return moments


def measure(z: Tensor, is_target: Tensor, extras: bool) -> tuple[Tensor, Tensor]:
    """Returns the moments of `z[n, c]`, and its `exp(z − max)` with 0 at the target."""
    moments = initial(len(z), z)
    moments[Moment.TARGET] = torch.where(is_target, z, 0).sum(1)
    others = z.masked_fill(is_target, -torch.inf)
    moments[Moment.MAX].clamp_(min=others.amax(1))
    below = others.sub_(moments[Moment.MAX, :, None]).clamp_(min=FLOOR)
    exps = below.exp()
    for row, each in enumerate(REDUCTIONS if extras else REDUCTIONS[:1], Moment.SUM):
        moments[row] = (each.term(below, exps) if each.rebase else each.term(z)).sum(1)
    return moments, exps


def log_sum(moments: Tensor) -> Tensor:
    """Returns the `logsumexp` of the vocabulary entries seen so far, without the target."""
    return moments[Moment.MAX] + moments[Moment.SUM].log()


def _rebase(moments: Tensor, maximum: Tensor) -> list[Tensor]:
    """Returns the sums in `moments`, measured from a maximum that is no smaller."""
    drop = (moments[Moment.MAX] - maximum).clamp(min=FLOOR)
    factor, sums = drop.exp(), moments[Moment.SUM : RESIDUAL]
    pairs = zip(REDUCTIONS, sums, strict=True)
    return [each.rebase(own, sums[0], drop, factor) if each.rebase else own for each, own in pairs]


def merge(parts: Tensor) -> Tensor:
    """Joins the moments `[parts, :, n]` of disjoint parts of the vocabulary."""
    has_float64 = parts.device.type in ("cpu", "cuda")
    wide = parts.transpose(0, 1).to(torch.float64 if has_float64 else parts.dtype, copy=True)
    wide[Moment.SUM : RESIDUAL] += wide[RESIDUAL:]
    maximum = wide[Moment.MAX].amax(0)
    sums = torch.stack(_rebase(wide, maximum)).sum(1)
    residuals = (sums - sums.to(parts.dtype)).nan_to_num_(0, 0, 0)  # an infinite sum has none
    return torch.stack([wide[Moment.TARGET].sum(0), maximum, *sums, *residuals]).to(parts.dtype)


def finish(moments: Tensor, vocabulary: int, extras: bool) -> Stats:
    """Puts the target back in, and turns the moments of a whole vocabulary into results."""
    target, others_max = moments[: Moment.SUM]
    maximum, is_top1 = torch.maximum(target, others_max), target >= others_max
    others, below = _rebase(moments, maximum), (target - maximum).clamp(min=FLOOR)
    exp = below.exp()
    sums = others[0] + exp
    log_sum = torch.where(is_top1, (others[0] + (exp - 1)).log1p(), sums.log())
    results = moments.new_zeros((len(REDUCTIONS), len(target)))
    for row, each in enumerate(REDUCTIONS if extras else ()):
        own = others[row] + each.term(below, exp) if each.rebase else others[row]
        results[row] = each.result(own, sums, log_sum, vocabulary)
    details = torch.stack([maximum, log_sum, is_top1 & extras, *results[2:]])
    return Stats((target - maximum) - log_sum, results[1].clone(), details)


def coefficients(
    stats: Stats,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    grad_normalizer: Tensor | None = None,
    grad_total: Tensor | None = None,
) -> Tensor:
    """Returns the `Coefficient` rows of the gradient by `z`, from the fields of a `GradOutputs`.

    `∂ log p_y / ∂z_v = [v = y] − p_v` and `∂H / ∂z_v = −p_v (log p_v + H)`.
    """
    base = -grad_logprobs
    target = base * stats.logprobs.expm1()
    per_log = constant = torch.zeros_like(base)
    if grad_normalizer is not None:
        base, target = base + grad_normalizer, target + grad_normalizer * stats.logprobs.exp()
    if grad_total is not None:
        constant, target = grad_total, target + grad_total
    if grad_entropy is not None:
        per_log = -grad_entropy
        base = base + per_log * stats.entropy
        logprobs = stats.logprobs.clamp(min=FLOOR)
        target = target + per_log * logprobs.exp() * (logprobs + stats.entropy)
    maximum, log_sum = stats.details[Detail.MAX], stats.details[Detail.LOG_SUM]
    return torch.stack([maximum, log_sum, base, per_log, target, constant])
