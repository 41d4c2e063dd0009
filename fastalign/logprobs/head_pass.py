"""The loop over a head, for every backend: a vocabulary chunk at a time, never all the logits.

Forward costs one matmul, and backward one each for `dh` and `dW`. Backward also needs the softmax
again, and `logprobs.backward` holds the strategies for getting it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import torch
from torch import Tensor

from fastalign.backends import moments as algebra
from fastalign.backends.blas import BlasChunkKernels
from fastalign.backends.hidden_grad import HiddenGradSum
from fastalign.backends.interface import (
    Backend,
    Cache,
    Chunk,
    ChunkKernels,
    Coefficient,
    Entries,
    Rows,
    Stats,
    accumulator_dtype,
)
from fastalign.backends.registry import per_token
from fastalign.logprobs import sharding
from fastalign.logprobs.adapters import Adapter
from fastalign.logprobs.calls import Gradients, NeedsInputGrad


class Caches(Protocol):
    """A `Cache` for some chunks.

    Attributes:
        stretches: The first column and the values of each part that is stored in one piece.
    """

    anchors: Tensor
    stretches: list[tuple[int, Tensor]]

    def of(self, chunk: Chunk) -> Cache | None:
        """The cache of a chunk that crosses the end of no stretch."""


@dataclass
class HeadPass:
    """Some tokens, and this rank's part of a head. `Rows.targets` count from its first entry."""

    backend: Backend
    rows: Rows
    weight: Tensor
    bias: Tensor | None
    adapter: Adapter | None
    shard: sharding.Shard
    _kernels: ChunkKernels | None = field(default=None, init=False)

    @property
    def kernels(self) -> ChunkKernels:
        """The kernels are made when first wanted, since they own a chunk of scratch memory."""
        if self._kernels is None:
            self._kernels = self.backend.chunk_kernels(self.rows)
        return self._kernels

    @property
    def multiplies_cache(self) -> bool:
        """Whether backward's matmuls read a cache where it lies, and not a rescaled copy."""
        return isinstance(self.kernels, BlasChunkKernels)

    @property
    def converts(self) -> bool:
        """Whether the kernels cannot read the head where it lies."""
        weight, adapter = self.weight, self.adapter
        is_plain = weight.dtype == self.rows.hidden.dtype and weight.is_contiguous()
        return adapter is not None or not is_plain

    def convert(self, columns: slice, out: Tensor) -> Tensor:
        """Writes those of the head's rows as the kernels multiply them, and returns `out`."""
        whole, adapter = self.weight, self.adapter
        self.backend.copy(whole[columns], out[:, : whole.shape[1]])
        if adapter is not None:
            adapter.apply(columns, out)
        return out

    def chunks(self, cache: Caches | None = None) -> Iterator[Chunk]:
        """A head of another type or layout is converted a chunk at a time, never as a whole."""
        whole, bias, hidden, width = self.weight, self.bias, self.rows.hidden, self.kernels.width
        bias = None if bias is None else bias.to(accumulator_dtype(hidden.dtype)).contiguous()
        converted = None
        if self.converts:
            shape = torch.Size((min(width, whole.shape[0]), hidden.shape[1]))
            converted = self.backend.empty_large(shape, hidden)
        ends = [start + values.shape[0] for start, values in cache.stretches] if cache else []
        for start, stop in spans(0, whole.shape[0], width, ends):
            if converted is None:
                weight = whole if stop - start == whole.shape[0] else whole[start:stop]
            else:
                weight = self.convert(slice(start, stop), converted[: stop - start])
            yield Chunk(start, weight, None if bias is None else bias[start:stop])

    def __getitem__(self, run: slice) -> HeadPass:
        return replace(self, rows=self.rows[run])

    def empty_weight_grad(self) -> Tensor:
        """An uninitialized `dW`, laid out as autograd wants it."""
        weight = self.weight
        if is_transposed(weight):
            return self.backend.empty_large(weight.T.shape, weight).T
        return self.backend.empty_large(weight.shape, weight)

    def zero_weight_grad(self) -> Tensor:
        """A `dW` of 0. An adapter's is a sum of parts, and so in the accumulator's type."""
        weight, adapter = self.weight, self.adapter
        if adapter is None:  # Only on a CPU does `empty_large` do more than allocate.
            is_plain = weight.is_contiguous() and not weight.is_cpu
            return torch.zeros_like(weight) if is_plain else self.empty_weight_grad().zero_()
        dtype = accumulator_dtype(self.rows.hidden.dtype)
        return adapter.values.new_zeros(adapter.values.shape, dtype=dtype)

    def gather(self, ids: Tensor) -> Tensor:
        """The head's rows `ids`, as the kernels multiply them."""
        hidden = self.rows.hidden
        rows = self.weight.index_select(0, ids).to(hidden.dtype)
        if self.adapter is not None:
            rows = torch.nn.functional.pad(rows, (0, hidden.shape[1] - rows.shape[1]))
            self.adapter.apply(ids, rows)
        return rows

    def initial_moments(self) -> Tensor:
        """The moments of no vocabulary entries at all, to which forward adds each chunk's."""
        return per_token(self.backend.name, self.rows.hidden).initial_moments(self.rows.hidden)

    def finish(self, moments: Tensor, extras: bool) -> Stats:
        """From this rank's moments to the results of the whole vocabulary."""
        if self.shard.group is not None:
            moments = algebra.merge(self.shard.gather(moments))
        return self.backend.finish(moments, self.shard.vocabulary, extras)

    def backward(
        self,
        needs: NeedsInputGrad,
        coefficients: Tensor,
        cache: Caches | None = None,
        *,
        slots: Tensor | None = None,
        weight_grad: Tensor | None = None,
        entries: Entries | None = None,
        proportional: bool = False,
    ) -> Gradients:
        """The gradients. `cache` may lie in `weight_grad`; for `slots` see `ChunkKernels.gradient`.

        Args:
            proportional: Says that each token's `dlogits` is a multiple of what a cache holds, with
                the target's entry put in. It then needs no rescaling, except in float16.
        """
        backend, kernels, weight = self.backend, self.kernels, self.weight
        factors, proportional = None, proportional and self.rows.hidden.dtype != torch.float16
        if cache is not None and proportional and isinstance(kernels, BlasChunkKernels):
            coefficients = kernels.absorb_factors(coefficients, cache.anchors)
            factors = kernels.factors
            for start, values in cache.stretches:
                kernels.write_targets(start, values, coefficients[Coefficient.TARGET])
        rows_sum = (
            HiddenGradSum(kernels, self.rows.hidden.dtype, weight.shape[0])
            if needs.hidden
            else None
        )
        bias_grad = coefficients.new_empty(weight.shape[0]) if needs.bias else None
        staging, adapter = None, self.adapter
        if needs.weight and weight_grad is None:
            weight_grad = self.empty_weight_grad() if adapter is None else self.zero_weight_grad()
        if weight_grad is not None and not weight_grad.is_contiguous():
            staging = backend.empty_large(weight[: kernels.width].shape, weight)
        for chunk in self.chunks(cache):
            columns = slice(chunk.start, chunk.start + chunk.weight.shape[0])
            kernels.gradient(chunk, coefficients, cache.of(chunk) if cache else None, slots)
            if entries is not None:
                kernels.overwrite(chunk, entries)
            if weight_grad is not None and adapter is not None:
                adapter.add_gradient(columns, kernels, self.rows.hidden, weight_grad)
            elif weight_grad is not None:
                out = weight_grad[columns] if staging is None else staging[: chunk.weight.shape[0]]
                kernels.write_weight_grad(out)
                if staging is not None:
                    backend.copy(out, weight_grad[columns])
            if bias_grad is not None:
                kernels.write_bias_grad(bias_grad[columns])
            if rows_sum is not None:
                rows_sum.add(chunk)
        rows_grad = None if rows_sum is None else rows_sum.total()
        if rows_grad is not None and factors is not None:
            rows_grad *= factors[:, None]
        return Gradients(rows_grad, weight_grad, bias_grad)


def spans(start: int, stop: int, width: int, cuts: Sequence[int] = ()) -> Iterator[tuple[int, int]]:
    """Cuts a range into spans of at most `width`, which cross none of the rising `cuts`."""
    for end in (*(cut for cut in cuts if start < cut < stop), stop):
        for first in range(start, end, width):
            yield first, min(first + width, end)
        start = end


class HeadCache:
    """Room for a `Cache` of all the pass's tokens, for the first `columns` vocabulary entries.

    The first columns lie in `shared[c, padded]`, if that is given. The rest get their own memory.
    Without `anchors`, each tile is measured from its own maximum.
    """

    def __init__(
        self,
        head_pass: HeadPass,
        columns: int,
        anchors: Tensor | None,
        shared: Tensor | None = None,
    ) -> None:
        hidden, padded = head_pass.rows.hidden, head_pass.kernels.padded
        parts = [] if shared is None else [(0, shared)]
        if (first := 0 if shared is None else shared.shape[0]) < columns:
            own = head_pass.backend.empty_large(torch.Size((columns - first, padded)), hidden)
            parts.append((first, own))
        count, self.columns, self._tile = hidden.shape[0], columns, head_pass.kernels.tile
        if anchors is None:
            anchors = head_pass.rows.inverse_temperature.new_empty(-(-columns // self._tile), count)
        self.anchors = anchors
        self.stretches = [(start, values[:, :count]) for start, values in parts]
        if count < padded and head_pass.multiplies_cache:
            for _, values in parts:
                values[:, count:].zero_()

    def of(self, chunk: Chunk) -> Cache | None:
        """The part for a chunk that crosses the end of no stretch."""
        for start, values in self.stretches:
            if start <= chunk.start < start + values.shape[0]:
                stop, anchors = chunk.start + chunk.weight.shape[0], self.anchors
                if anchors.ndim == 2:
                    anchors = anchors[chunk.start // self._tile : -(-stop // self._tile)]
                return Cache(values[chunk.start - start : stop - start], anchors)
        return None


def is_transposed(weight: Tensor) -> bool:
    """Whether the head is stored as `[H, V]`. Autograd copies a gradient that is not."""
    return not weight.is_contiguous() and weight.T.is_contiguous()
