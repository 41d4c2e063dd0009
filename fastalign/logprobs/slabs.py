"""The walk over the head, for every backend: a slab at a time, so the logits never exist together.

Forward costs one matmul, and backward one each for `dh` and `dW`. Backward also needs the softmax
again, and `logprobs.backward` holds the ways to get it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastalign.backends import moments as algebra
from fastalign.backends.hidden_grad import HiddenGradSum
from fastalign.backends.interface import (
    Backend,
    Cache,
    Entries,
    Rows,
    Slab,
    SlabKernels,
    Stats,
    accumulator_dtype,
)
from fastalign.backends.per_token import per_token
from fastalign.logprobs.adapters import Adapter
from fastalign.logprobs.sharding import Shard

#: Each column's part of a cache starts at a multiple of this, so that kernels can use wide stores.
ALIGNMENT = 16


class Head(NamedTuple):
    """This rank's part of the head. `Rows.targets` count from its first entry."""

    weight: Tensor
    bias: Tensor | None
    shard: Shard
    adapter: Adapter | None = None

    def gather(self, ids: Tensor, like: Tensor) -> Tensor:
        """The rows `ids`, as the kernels multiply them with the hidden states `like`."""
        rows = self.weight.index_select(0, ids).to(like.dtype)
        if self.adapter is not None:
            rows = torch.nn.functional.pad(rows, (0, like.shape[1] - rows.shape[1]))
            self.adapter.apply(ids, rows)
        return rows


class Needs(NamedTuple):
    """Which gradients are wanted. For a head with an adapter, `weight` means the adapter's."""

    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    """Of the walk's rows (this rank's share), the weight and the bias. None stands for 0."""

    rows: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Caches(Protocol):
    """A `Cache` for each slab that lies on one side of the column `split`."""

    split: int

    def of(self, slab: Slab) -> Cache:
        """The slab's."""


class Walk:
    """Some tokens, a head, and the kernels that multiply them."""

    def __init__(
        self, backend: Backend, head: Head, rows: Rows, kernels: SlabKernels | None = None
    ) -> None:
        self.backend, self.head, self.rows = backend, head, rows
        self._kernels = kernels

    @property
    def kernels(self) -> SlabKernels:
        """Made when first wanted, since they own a slab of scratch memory."""
        if self._kernels is None:
            self._kernels = self.backend.slab_kernels(self.rows)
        return self._kernels

    @property
    def converts(self) -> bool:
        """Whether the kernels cannot read the head where it lies."""
        weight, _, _, adapter = self.head
        is_plain = weight.dtype == self.rows.hidden.dtype and weight.is_contiguous()
        return adapter is not None or not is_plain

    def convert(self, columns: slice, out: Tensor) -> Tensor:
        """Writes those of the head's rows as the kernels multiply them, and returns `out`."""
        whole, _, _, adapter = self.head
        self.backend.copy(whole[columns], out[:, : whole.shape[1]])
        if adapter is not None:
            adapter.apply(columns, out)
        return out

    def slabs(self, cache: Caches | None = None) -> Iterator[Slab]:
        """A head of another type or layout is converted a slab at a time, never as a whole."""
        (whole, bias, _, _), hidden, width = self.head, self.rows.hidden, self.kernels.width
        bias = None if bias is None else bias.to(accumulator_dtype(hidden.dtype)).contiguous()
        converted = None
        if self.converts:
            shape = torch.Size((min(width, whole.shape[0]), hidden.shape[1]))
            converted = self.backend.empty_large(shape, hidden)
        split = 0 if cache is None else cache.split
        for start in (*range(0, split, width), *range(split, whole.shape[0], width)):
            stop = min(start + width, split if start < split else whole.shape[0])
            if converted is None:
                weight = whole[start:stop]
            else:
                weight = self.convert(slice(start, stop), converted[: stop - start])
            yield Slab(start, weight, None if bias is None else bias[start:stop])

    def empty_weight_grad(self) -> Tensor:
        """Unwritten, and laid out as autograd wants it."""
        weight = self.head.weight
        if is_transposed(weight):
            return self.backend.empty_large(weight.T.shape, weight).T
        return self.backend.empty_large(weight.shape, weight)

    def zero_weight_grad(self) -> Tensor:
        """Likewise, and 0. An adapter's is a sum of parts, and so in the accumulator's type."""
        if (adapter := self.head.adapter) is None:
            return self.empty_weight_grad().zero_()
        dtype = accumulator_dtype(self.rows.hidden.dtype)
        return adapter.values.new_zeros(adapter.values.shape, dtype=dtype)

    def measure(self, extras: bool, cache: HeadCache | None = None) -> Stats:
        """Forward, which fills `cache` on the way."""
        hidden = self.rows.hidden
        moments = per_token(self.backend.name, hidden).initial_moments(hidden)
        for slab in self.slabs(cache):
            self.kernels.forward(slab, moments, cache.of(slab) if cache else None, extras)
        return self.finish(moments, extras)

    def finish(self, moments: Tensor, extras: bool) -> Stats:
        """From this rank's moments to the results of the whole vocabulary."""
        if self.head.shard.group is not None:
            moments = algebra.merge(self.head.shard.gather(moments))
        return self.backend.finish(moments, self.head.shard.vocabulary, extras)

    def differentiate(
        self,
        needs: Needs,
        coefficients: Tensor,
        cache: Caches | None = None,
        slots: Tensor | None = None,
        weight_grad: Tensor | None = None,
        entries: Entries | None = None,
    ) -> Gradients:
        """Backward. `cache` may lie in `weight_grad`; for `slots` see `SlabKernels.gradient`."""
        backend, kernels, weight = self.backend, self.kernels, self.head.weight
        rows_sum = (
            HiddenGradSum(kernels, self.rows.hidden.dtype, weight.shape[0])
            if needs.hidden
            else None
        )
        bias_grad = coefficients.new_empty(weight.shape[0]) if needs.bias else None
        staging, adapter = None, self.head.adapter
        if needs.weight and weight_grad is None:
            weight_grad = self.empty_weight_grad() if adapter is None else self.zero_weight_grad()
        if weight_grad is not None and not weight_grad.is_contiguous():
            staging = backend.empty_large(weight[: kernels.width].shape, weight)
        for slab in self.slabs(cache):
            columns = slice(slab.start, slab.start + slab.weight.shape[0])
            kernels.gradient(slab, coefficients, cache.of(slab) if cache else None, slots)
            if entries is not None:
                kernels.overwrite(slab, entries)
            if weight_grad is not None and adapter is not None:
                adapter.add_gradient(columns, kernels, self.rows.hidden, weight_grad)
            elif weight_grad is not None:
                out = weight_grad[columns] if staging is None else staging[: slab.weight.shape[0]]
                kernels.write_weight_grad(out)
                if staging is not None:
                    backend.copy(out, weight_grad[columns])
            if bias_grad is not None:
                kernels.write_bias_grad(bias_grad[columns])
            if rows_sum is not None:
                rows_sum.add(slab)
        return Gradients(None if rows_sum is None else rows_sum.total(), weight_grad, bias_grad)


class HeadCache:
    """An unwritten `Cache` of `count` tokens for the head's first `columns`.

    Attributes:
        split: The columns before it lie in `buffer`, of the matmul's type. The rest get their own.
    """

    def __init__(self, walk: Walk, columns: int, count: int, buffer: Tensor | None = None) -> None:
        hidden, self._tile, width = walk.rows.hidden, walk.backend.tile, walk.kernels.width
        stride, self.split = count + -count % ALIGNMENT, 0
        if buffer is not None:
            if buffer.shape[1] < count:  # whole slabs, so that forward walks as with no cache
                fitting = buffer.numel() // stride // width * width
                buffer = buffer.view(-1)[: fitting * stride].view(fitting, stride)
            self._first, self.split = buffer[:, :count], buffer.shape[0]
        self._columns = columns
        if self.split < columns:
            rest = walk.backend.empty_large(torch.Size((columns - self.split, stride)), hidden)
            self._rest = rest[:, :count]
        tiles = -(-columns // self._tile)
        self._maxima = hidden.new_empty(tiles, count, dtype=accumulator_dtype(hidden.dtype))

    def stretches(self) -> Iterator[tuple[int, Tensor]]:
        """The values on each side of `split`, with their first column."""
        if self.split > 0:
            yield 0, self._first
        if self.split < self._columns:
            yield self.split, self._rest

    def of(self, slab: Slab) -> Cache:
        """The part for a slab, which lies on one side of `split`."""
        start, stop = slab.start, slab.start + slab.weight.shape[0]
        maxima = self._maxima[start // self._tile : -(-stop // self._tile)]
        if start < self.split:
            return Cache(self._first[start:stop], maxima)
        return Cache(self._rest[start - self.split : stop - self.split], maxima)


def is_transposed(weight: Tensor) -> bool:
    """Whether the head is stored as `[H, V]`. Autograd copies a gradient that is not."""
    return not weight.is_contiguous() and weight.T.is_contiguous()
