"""Forward stores `exp(z − max)` for the first tokens, which then take three matmuls, not four.

By default the cache lives in the buffer that will become `dW`. A slab of `dW` is as large as the
cache's for H tokens, and backward reads each slab just before it overwrites it. A head has
one such buffer at a time: a later forward drops the earlier one's, whose backward then recomputes.
"""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from fastalign.backends.interface import Cache, Stats, accumulator_dtype
from fastalign.logprobs.backward.interface import Backward, Upstream
from fastalign.logprobs.backward.recompute import Recompute
from fastalign.logprobs.slabs import Gradients, Walk, is_transposed

# Each entry's run of tokens starts at a multiple of this, so that kernels can use wide stores.
_ALIGNMENT = 16

# The forward that holds each head's buffer, under the `id` of the head and of its memory:
# a view of a head is another tensor, and ZeRO-3 gives one head new memory for each forward.
_holders: weakref.WeakValueDictionary[int, Cached] = weakref.WeakValueDictionary()


def plan_cache(walk: Walk, weight_trains: bool, cache_bytes: int | None) -> tuple[int, bool]:
    """How many tokens the cache may hold, and whether they fit in the head's gradient."""
    weight, hidden = walk.head.weight, walk.rows.hidden
    row_bytes = weight.shape[1] * weight.itemsize
    fits = weight_trains and row_bytes % hidden.itemsize == 0 and not is_transposed(weight)
    free = row_bytes // hidden.itemsize if fits else 0
    allowed = free if cache_bytes is None else cache_bytes // max(len(weight) * hidden.itemsize, 1)
    count = min(len(hidden), allowed) if len(weight) else 0
    if count > free:
        count = max(free, min(count, allowed - allowed % _ALIGNMENT))
    return count, count <= free


def new_cache(walk: Walk, entries: int, count: int, buffer: Tensor | None = None) -> Cache:
    """An unwritten cache of `count` tokens, in `buffer` or in memory of its own."""
    hidden, backend = walk.rows.hidden, walk.backend
    if buffer is None:
        buffer = backend.empty_large(torch.Size((entries, count + -count % _ALIGNMENT)), hidden)
    shape = (-(-entries // backend.tile), count)
    maxima = hidden.new_empty(shape, dtype=accumulator_dtype(hidden.dtype))
    return Cache(buffer.view(hidden.dtype)[:, :count], maxima)


class Cached(Backward):
    """The arguments are `plan_cache`'s results."""

    def __init__(self, count: int, in_gradient: bool) -> None:
        self._count, self._in_gradient = count, in_gradient
        self._kept: tuple[Cache, Tensor | None] | None = None

    def forward(self, walk: Walk, extras: bool) -> Stats:
        weight, weight_grad = walk.head.weight, None
        if self._in_gradient:
            for name in (id(weight), id(weight.untyped_storage())):
                _holders.get(name, self)._kept, _holders[name] = None, self
            weight_grad = walk.backend.empty_large(weight.shape, weight)
        cache = new_cache(walk, len(weight), self._count, weight_grad)
        self._kept = cache, weight_grad
        return walk.measure(extras, cache)

    def gradients(self, upstream: Upstream) -> Gradients:
        kept = self._kept
        if self._in_gradient:  # this backward overwrites it
            self._kept = None
        if kept is None:
            return Recompute().gradients(upstream)
        (cache, weight_grad), slots = kept, upstream.slots()
        count, cached = upstream.sync((upstream.active & (slots < self._count)).sum())
        if count == 0:
            return Gradients(weight=None if weight_grad is None else weight_grad.zero_())
        walk, coefficients = upstream.walk()
        # The entropy's gradient needs log p itself, which the cache does not hold.
        if cached == 0 or upstream.entropy is not None:
            return walk.differentiate(upstream.needs, coefficients, weight_grad=weight_grad)
        chosen = slots[upstream.positions[:cached]] if cached < self._count else None
        return walk.differentiate(upstream.needs, coefficients, cache, chosen, weight_grad)
