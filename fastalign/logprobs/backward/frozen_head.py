"""With a frozen head, forward does backward's work too: two matmuls in all.

`∂ log p_y / ∂h = (1 − p_y) W_y − Σ_{v≠y} p_v W_v` does not depend on the upstream gradient. Forward
sums it with an online softmax's rescaling, and backward only scales it.
"""

from __future__ import annotations

import sys

import torch
from torch import Tensor

from fastalign.backends import moments as algebra
from fastalign.backends.hidden_grad import HiddenGradSum
from fastalign.backends.interface import Coefficient, Incoming, Moment, Stats
from fastalign.backends.per_token import raw_coefficients
from fastalign.logprobs.backward.interface import Backward, Upstream
from fastalign.logprobs.backward.recompute import Recompute
from fastalign.logprobs.slabs import Gradients, HeadCache, Walk

# No sum runs over the tokens, so a GPU takes them in runs. Slabs then stay wide in little memory.
_CPU_RUN, _ACCELERATOR_RUN = sys.maxsize, 4096


class FrozenHead(Backward):
    """Keeps `[n, H]`: this rank's share of `∂ log p / ∂h`."""

    _direction: Tensor

    def forward(self, walk: Walk, extras: bool) -> Stats:
        rows, weight = walk.rows, walk.head.weight
        count = len(rows.hidden)
        length = _CPU_RUN if rows.hidden.is_cpu else _ACCELERATOR_RUN
        if count <= length:
            moments, total = _sum_others(walk, extras)
        else:
            moments = algebra.initial(count, rows.hidden)
            total = moments.new_empty(rows.hidden.shape)
            for first in range(0, count, length):
                run = slice(first, first + length)
                part = Walk(walk.backend, walk.head, rows[run])
                moments[:, run], total[run] = _sum_others(part, extras)

        self._direction, new_max = total, moments[Moment.MAX]
        stats = walk.finish(moments, extras)
        if len(weight) > 0:
            ones = torch.ones_like(new_max)
            coefficients = raw_coefficients(rows, stats, Incoming(ones, None))
            maximum, log_sum, base, _, target, _ = coefficients
            total *= (((new_max - maximum) - log_sum).exp() * base)[:, None]
            columns = rows.targets.clamp(0, len(weight) - 1)
            target = torch.where(columns == rows.targets, target, 0)
            total.addcmul_(walk.head.gather(columns, rows.hidden), target[:, None])
        return stats

    def gradients(self, upstream: Upstream) -> Gradients:
        if not upstream.only_logprobs:
            return Recompute().gradients(upstream)
        upstream.sync()
        rows = self._direction[upstream.slots[upstream.positions]]
        return Gradients(rows.mul_(upstream.incoming.grad_logprobs[upstream.positions, None]))


def _sum_others(walk: Walk, extras: bool) -> tuple[Tensor, Tensor]:
    """The moments, and `Σ_{v≠y} exp(z_v − max) · slope_v · W_v` for their maximum."""
    kernels, hidden, vocabulary = walk.kernels, walk.rows.hidden, len(walk.head.weight)
    moments = algebra.initial(len(hidden), hidden)
    scratch = HeadCache(walk, min(kernels.width, vocabulary), len(hidden))
    others = HiddenGradSum(kernels, hidden.dtype, vocabulary)
    coefficients = moments.new_zeros((len(Coefficient), len(hidden)))
    coefficients[Coefficient.BASE].fill_(1)
    old_max, new_max = coefficients[Coefficient.MAX], moments[Moment.MAX]
    for slab in walk.slabs():
        cache = scratch.of(slab._replace(start=0))
        kernels.forward(slab, moments, cache, extras)
        if slab.start > 0:
            others.rebase(old_max.sub_(new_max))
        old_max.copy_(new_max)
        kernels.gradient(slab, coefficients, cache, None)
        others.add(slab)
    return moments, others.total()
