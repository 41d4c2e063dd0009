"""Forward stores `exp(z − max)` for the first tokens, which then take three matmuls, not four.

The cache lives in the buffer that will become `dW`, as far as it fits: for H tokens, all of it. A
column's part of the cache starts no earlier there than its row of `dW`, so backward has read it by
the time that it overwrites it. The columns that do not fit get memory of their own.
"""

from __future__ import annotations

from fastalign.backends.interface import Stats
from fastalign.logprobs.backward.gradient_buffer import GradientBuffer
from fastalign.logprobs.backward.interface import Backward, Upstream
from fastalign.logprobs.free_memory import free_bytes, is_out_of_memory
from fastalign.logprobs.slabs import ALIGNMENT, Gradients, Walk, is_transposed

#: `cache_bytes="auto"`, as an operator takes it.
AUTO = -1

#: "auto" adds this share of the free memory to the cache.
AUTO_SHARE = 0.25


def plan_cache(walk: Walk, weight_trains: bool, cache_bytes: int | None) -> tuple[int, int]:
    """How many tokens the cache holds, and how many the head's gradient has room for."""
    weight, hidden = walk.head.weight, walk.rows.hidden
    row_bytes, token_bytes = weight.shape[1] * weight.itemsize, weight.shape[0] * hidden.itemsize
    has_buffer = weight_trains and walk.head.adapter is None
    fits = has_buffer and row_bytes % hidden.itemsize == 0 and not is_transposed(weight)
    free = allowed = row_bytes // hidden.itemsize if fits else 0
    if token_bytes == 0:
        return 0, 0
    if cache_bytes == AUTO and hidden.shape[0] > free:
        allowed += int(AUTO_SHARE * free_bytes(hidden.device)) // token_bytes
    elif cache_bytes is not None and cache_bytes != AUTO:
        allowed = cache_bytes // token_bytes
    if allowed > free:
        allowed = max(free, allowed - allowed % ALIGNMENT)
    return min(hidden.shape[0], allowed), free


class Cached(Backward):
    """`count` and `free` are `plan_cache`'s. An `optional` cache gives way when memory runs out."""

    def __init__(self, count: int, free: int, optional: bool) -> None:
        self._count, self._free, self._optional = count, free, optional
        self._buffer: GradientBuffer | None = None

    def forward(self, walk: Walk, extras: bool) -> Stats:
        self._rows = walk.rows.hidden.shape[0]
        while self._count > 0:
            try:
                return self._fill(walk, extras)
            except (RuntimeError, MemoryError) as error:
                if not self._gives_way(error):
                    raise
            self._buffer, self._count = None, max(self._free, self._count // 2)
        return walk.measure(extras)

    def gradients(self, upstream: Upstream) -> Gradients:
        buffer, self._buffer = self._buffer, None
        cache, weight_grad = (None, None) if buffer is None else buffer.claim(self)
        if self._count == self._rows:
            count = cached = upstream.sync()[0]
        else:
            count, cached = upstream.sync((upstream.active & (upstream.slots < self._count)).sum())
        try:
            if cache is not None and cached > 0 and upstream.suits_cache:
                chosen = (
                    upstream.slots[upstream.positions[:cached]] if cached < self._count else None
                )
                return upstream.differentiate(cache, chosen, weight_grad)
        except (RuntimeError, MemoryError) as error:
            if not self._gives_way(error):
                raise
        finally:
            if buffer is not None:
                buffer.leave(self)
        del cache
        if count == 0:
            return Gradients(weight=None if weight_grad is None else weight_grad.zero_())
        return upstream.differentiate(weight_grad=weight_grad)

    def _fill(self, walk: Walk, extras: bool) -> Stats:
        self._buffer, cache = GradientBuffer.join(self, walk, self._count, self._free)
        return walk.measure(extras, cache)

    def _gives_way(self, error: Exception) -> bool:
        return self._optional and self._count > self._free and is_out_of_memory(error)
