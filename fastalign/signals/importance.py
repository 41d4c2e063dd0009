"""Statistics of importance weights `w`, all taken from `log w`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from fastalign.arguments import check_number, log, scalar
from fastalign.objectives.policy import MAX_LOG_RATIO, MAX_LOG_WEIGHT
from fastalign.signals.inputs import counted, real
from fastalign.signals.sample import Sample

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# A bisection for γ, down to an interval of 2⁻²⁰. Trying 16 values at once makes four of its steps
# in one round, which saves kernel launches and collectives.
_STEPS, _SECTIONS = tuple(2.0**-n for n in range(21)), 16
# Beyond this many weights a pass costs more than its launch, so γs are tried one at a time.
_MANY_ON_A_CPU, _MANY_ON_A_GPU = 2**13, 2**18
_HEAVY_TAIL_GAMMA = 0.5


def adaptive_gamma(
    log_weights: Tensor,
    *,
    min_ess: float = 0.3,
    max_weight_ratio: float = 100.0,
    mask: Tensor | None = None,
    process_group: ProcessGroup | None = None,
) -> Tensor:
    """The largest `γ` in `[0, γ_max]` for which `ESS(w^γ) / n ≥ min_ess`, found on the device.

    Args:
        log_weights: `log w`, of any shape.
        min_ess: The share of the sample that must stay effective.
        max_weight_ratio: `γ_max` is 0.5 if `max(w) / median(w)` is above this, and otherwise 1.
        mask: The shape of `log_weights`; 0 leaves a weight out.
        process_group: Pools the weights of its ranks, which must all make the call.

    Returns:
        A scalar, at most 1e-6 below the exact value; 1 for equal weights or none.
    """
    min_ess, max_weight_ratio = check_adaptation(min_ess, max_weight_ratio)
    weights = _read(log_weights, mask, process_group)
    return weights.largest_gamma(min_ess, weights.has_heavy_tail(max_weight_ratio))


def effective_sample_size(
    log_weights: Tensor, *, mask: Tensor | None = None, process_group: ProcessGroup | None = None
) -> Tensor:
    """`(Σ w)² / Σ w²`: from 1 to the number of weights, and 0 for none.

    The arguments are `adaptive_gamma`'s.
    """
    weights = _read(log_weights, mask, process_group)
    return weights.ess_share(weights.centred) * weights.count


def check_adaptation(min_ess: float, max_weight_ratio: float) -> tuple[float, float]:
    """Checks `adaptive_gamma`'s numbers. An infinite ratio turns the heavy-tail rule off."""
    if max_weight_ratio != math.inf:
        max_weight_ratio = check_number("max_weight_ratio", max_weight_ratio, at_least=1)
    return check_number("min_ess", min_ess, at_least=0, at_most=1), max_weight_ratio


class Reshaped(NamedTuple):
    """Statistics of `f = min(w, M)^γ`, and the χ² of `w` itself. All are 0 for no weights."""

    log_mean: Tensor
    ess_share: Tensor
    second_moment: Tensor
    clipped_share: Tensor
    chi2: Tensor


class ImportanceWeights(Sample):
    """A sample of log-weights. `centred` holds them less the largest, which is `top`."""

    def __init__(self, log_weights: Tensor, counted: Tensor, group: ProcessGroup | None) -> None:
        super().__init__(log_weights.clamp(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT), counted, group)
        self.top = self.max()
        self.centred = torch.where(self.counted, self.values - self.top, 0)

    def ess_share(self, centred: Tensor) -> Tensor:
        """`ESS / n` along the last dimension, for log-weights whose largest is 0."""
        return self._mean_and_share(centred)[1]

    def has_heavy_tail(self, max_weight_ratio: float) -> Tensor:
        """Whether `max(w) / median(w) > max_weight_ratio`, with the lower of two middle values."""
        light = self._over_ranks((self.centred < -log(max_weight_ratio)).count_nonzero())
        return 2 * light >= self.count.clamp(min=1)

    def largest_gamma(self, min_ess: float, heavy_tail: Tensor) -> Tensor:
        """See `adaptive_gamma`. The ESS of `w^γ` never rises with `γ`, and is `n` at 0."""
        limit = torch.where(heavy_tail, _HEAVY_TAIL_GAMMA, torch.ones_like(self.top))
        logs = torch.where(self.counted, self.centred, -math.inf)
        # A compiler fuses the candidates into one pass, whatever the size.
        many = not torch.compiler.is_compiling() and len(logs) > (
            _MANY_ON_A_CPU if logs.is_cpu else _MANY_ON_A_GPU
        )
        # Ranks differ in size but must make the same collectives, so only a lone one bisects.
        steps, width = (_STEPS, 1) if many and self._group is None else (_STEPS[4::4], _SECTIONS)
        sections = limit * torch.arange(1, width + 1, device=limit.device)[:, None]
        gamma = torch.zeros_like(limit)
        for step in steps:
            tried = gamma + step * sections
            sums = [_sums(part * logs) for part in (tried.split(1) if many else [tried])]
            share = self._mean_and_share_of(torch.cat(sums, 1))[1]
            gamma = gamma + limit * step * (share >= scalar(min_ess)).sum()
        gamma = torch.where(self.count > 0, gamma.minimum(limit), limit)
        return torch.where(share[0].isnan(), math.nan, gamma)

    def log_quantile(self, q: float) -> Tensor:
        """`log(torch.quantile(w, q))`."""
        lower, upper, share = self.around_quantile(q)
        return (upper + ((1 - share) * (lower - upper).expm1()).log1p()).maximum(lower)

    def describe(self, logs: Tensor, gamma: Tensor, log_cap: Tensor) -> Reshaped:
        """The statistics of `logs`, which holds each weight's `log f` for that `γ` and `log M`."""
        top = gamma * self.top.minimum(log_cap)
        reshaped = torch.nn.functional.pad(logs - top, (0, 1))
        means, shares = self._mean_and_share(torch.stack([reshaped, self.centred]))
        log_mean = top + means[0].log()
        log_square = (2 * log_mean - shares[0].log()).clamp(max=2 * MAX_LOG_RATIO)
        clipped = self.sum(self.values > log_cap) / self.size
        chi2 = (1 / shares[1] - 1).clamp(min=0)
        results = torch.stack([log_mean, shares[0], log_square.exp(), clipped, chi2])
        return Reshaped(*torch.where(self.count > 0, results, 0).unbind())

    def _mean_and_share(self, centred: Tensor) -> tuple[Tensor, Tensor]:
        return self._mean_and_share_of(_sums(torch.where(self.counted, centred, -math.inf)))

    def _mean_and_share_of(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        total, squares = self._over_ranks(sums).unbind()
        mean = total / self.size
        # The largest weight is 1, so the clamp acts only on an empty sample.
        return mean, mean * (total / squares.clamp(min=1))


def _sums(logs: Tensor) -> Tensor:
    """`Σ w` and `Σ w²` along the last dimension. It overwrites `logs`."""
    return torch.stack([logs.exp_().sum(-1), logs.square_().sum(-1)])


def _read(
    log_weights: Tensor, mask: Tensor | None, group: ProcessGroup | None
) -> ImportanceWeights:
    return ImportanceWeights(*counted(mask, "log_weights", real("log_weights", log_weights)), group)
