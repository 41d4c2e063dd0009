"""The order of a divergence's matmuls, and what forward keeps to save backward some.

Backward needs `q − p`, which needs both normalizers. Multiplying both heads again costs two
matmuls, for six in all. Instead forward takes the first tokens in short runs, holds a run's float32
logits until it has the normalizers, and keeps the finished difference: in the head's gradient, as
the primitive's cache is kept, or with a frozen head already multiplied by it.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.backends.divergence import Constant, Kind, Stored
from fastalign.backends.interface import Cache, Coefficient, Slab
from fastalign.backends.plain_divergence import Finished
from fastalign.logprobs import saved_hooks
from fastalign.logprobs.backward.cached import AUTO, plan_cache
from fastalign.logprobs.backward.gradient_buffer import GradientBuffer
from fastalign.logprobs.divergence.passes import Pair
from fastalign.logprobs.divergence.sides import HeadSide
from fastalign.logprobs.free_memory import is_out_of_memory
from fastalign.logprobs.slabs import ALIGNMENT, Gradients, HeadCache, Needs, Walk


class _Budget(NamedTuple):
    """The bytes of a run's logits, and the tokens of a run that holds none."""

    kept_bytes: int
    tokens: int


# A run reads both heads once. An accelerator needs a few hundred tokens to hide that.
_CPU, _ACCELERATOR = _Budget(48 << 20, 1024), _Budget(512 << 20, 8192)
_RUN_STEP = 64

# The difference is stored times this, which keeps a small one out of float16's subnormal range.
_HEADROOM = 2.0**13


class Schedule:
    """Runs one call's forward and backward. A new one has kept nothing, and multiplies again."""

    def __init__(self) -> None:
        self._buffer: GradientBuffer | None = None
        self._cached = 0
        self._direction: Tensor | None = None

    def forward(self, pair: Pair, needs: Needs, cache_bytes: int | None) -> Finished:
        """The results. On the way it keeps what `needs` and `cache_bytes` call for."""
        student, cache = pair.student, None
        frozen = False
        if isinstance(student, HeadSide) and any(needs) and cache_bytes != 0:
            if needs.weight or needs.bias:
                cache = self._join(pair, student.walk, needs.weight, cache_bytes)
            else:
                frozen = not saved_hooks.may_discard()
        early = pair.count if frozen else self._cached
        budget = _CPU if pair.inverse_temperature.is_cpu else _ACCELERATOR
        short = _short_run(pair, budget)
        # The JSD's second pass would otherwise multiply both heads again.
        holds_all = pair.kind == Kind.JSD and cache_bytes != 0 and short < budget.tokens
        length = short if holds_all else budget.tokens
        results, directions = [], []
        for first in (*range(0, early, short), *range(early, pair.count, length)):
            run = slice(first, min(first + short, early) if first < early else first + length)
            part = pair[run]
            found, held = part.measure(keep=first < early or (pair.kind == Kind.JSD and holds_all))
            results.append(found)
            if first >= early:
                continue
            assert isinstance(part.student, HeadSide)
            if cache is None:
                ones = torch.ones_like(found.divergence)
                rows = _differentiate(part.student.walk, held, found.constants, ones, needs).rows
                directions.append(rows)
            else:
                constants = _with_headroom(found.constants, pair.kind)
                for start, values in cache.stretches():
                    held.write_gradient(start, constants, Stored(values[:, run].T))
        self._direction = torch.cat(directions) if directions else None  # type: ignore[arg-type]
        return Finished._make(torch.cat(parts, -1) for parts in zip(*results, strict=True))

    def gradients(self, pair: Pair, constants: Tensor, upstream: Tensor, needs: Needs) -> Gradients:
        """For a student that is a head. It may be called again."""
        assert isinstance(pair.student, HeadSide)
        if self._direction is not None:
            return Gradients(self._direction * upstream[:, None].to(self._direction.dtype))
        buffer, self._buffer = self._buffer, None
        cache, weight_grad = (None, None) if buffer is None else buffer.claim(self)
        cached = 0 if cache is None else self._cached
        try:
            walk, rest = pair.student.walk, pair[cached:] if cached else pair
            stage = _Stage(walk, rest, constants, cache, cached)
            coefficients = _coefficients(walk, pair, constants, upstream)
            return walk.differentiate(needs, coefficients, stage, weight_grad=weight_grad)
        finally:
            if buffer is not None:
                buffer.leave(self)

    def _join(
        self, pair: Pair, walk: Walk, weight_trains: bool, cache_bytes: int | None
    ) -> HeadCache | None:
        count, free = plan_cache(walk, weight_trains, cache_bytes)
        cache = None
        while count > 0 and cache is None:
            try:
                self._buffer, cache = GradientBuffer.join(self, walk, count, free)
            except (RuntimeError, MemoryError) as error:
                if not (cache_bytes == AUTO and count > free and is_out_of_memory(error)):
                    raise
                count = max(free, count // 2)
        if pair.shard.group is not None:  # each run ends in a collective
            count = int(
                pair.shard.gather(pair.inverse_temperature.new_full((1,), count).long()).min()
            )
        # Kernels want each run's hidden states to start as a new tensor does.
        self._cached = count if count == pair.count else count - count % ALIGNMENT
        if self._cached == 0:
            self._buffer = cache = None
        return cache


def _short_run(pair: Pair, budget: _Budget) -> int:
    """How many tokens' logits the budget holds. Every rank finds the same."""
    heads = sum(isinstance(side, HeadSide) for side in (pair.student, pair.teacher))
    ranks = 1 if pair.shard.group is None else pair.shard.group.size()
    token_bytes = heads * pair.inverse_temperature.itemsize * pair.shard.vocabulary // ranks
    steps = budget.kept_bytes // max(token_bytes, 1) // _RUN_STEP
    return min(max(steps, 1) * _RUN_STEP, budget.tokens)


def _headroom(constants: Tensor, kind: int) -> Tensor:
    centre = constants[Constant.CENTRE]
    if kind == Kind.FORWARD_KL:
        return torch.full_like(centre, _HEADROOM)
    return _HEADROOM / (1 + centre.abs())  # the size that `g` can reach


def _with_headroom(constants: Tensor, kind: int) -> Tensor:
    return torch.cat([constants[: Constant.FACTOR], _headroom(constants, kind)[None]])


def _coefficients(walk: Walk, pair: Pair, constants: Tensor, upstream: Tensor) -> Tensor:
    """Those with which the primitive's kernels turn a `_Stage` into `G`."""
    coefficients = walk.rows.inverse_temperature.new_zeros(len(Coefficient), pair.count)
    coefficients[Coefficient.BASE] = upstream * pair.chain() / _headroom(constants, pair.kind)
    return coefficients


def _differentiate(
    walk: Walk, pair: Pair, constants: Tensor, upstream: Tensor, needs: Needs
) -> Gradients:
    stage = _Stage(walk, pair, constants, None, 0)
    return walk.differentiate(needs, _coefficients(walk, pair, constants, upstream), stage)


class _Stage:
    """Offers each slab's finished difference to the primitive's kernels, as a cache of all tokens.

    The first `cached` tokens come from `cache`, and those of `rest` are computed.
    """

    def __init__(
        self, walk: Walk, rest: Pair, constants: Tensor, cache: HeadCache | None, cached: int
    ) -> None:
        self._rest, self._cache, self._cached = rest, cache, cached
        self._constants = _with_headroom(constants[:, cached:], rest.kind)
        self.split = 0 if cache is None else cache.split
        self._tile, count = walk.backend.tile, cached + rest.count
        width = min(walk.kernels.width, len(walk.head.weight))
        self._zeros = walk.rows.inverse_temperature.new_zeros(-(-width // self._tile), count)
        if rest.count > 0:
            shape = torch.Size((width, count + -count % ALIGNMENT))
            self._values = walk.backend.empty_large(shape, walk.rows.hidden)[:, :count]

    def of(self, slab: Slab) -> Cache:
        """The slab's part. The next call overwrites it."""
        width, cached = len(slab.weight), self._cached
        maxima = self._zeros[: -(-width // self._tile)]
        kept = None if self._cache is None else self._cache.of(slab).values[:, :cached]
        if kept is not None and self._rest.count == 0:
            return Cache(kept, maxima)
        values = self._values[:width]
        if kept is not None:
            values[:, :cached] = kept
        self._rest.write_gradient(slab.start, self._constants, Stored(values[:, cached:].T))
        return Cache(values, maxima)
