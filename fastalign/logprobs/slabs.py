"""The walk over the head, for every backend: a slab at a time, so the logits never exist together.

Forward costs one matmul, and backward one each for `dh` and `dW`. Backward also needs the softmax
again, and `logprobs.backward` holds the ways to get it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from fastalign.backends import moments as algebra
from fastalign.backends.hidden_grad import HiddenGradSum
from fastalign.backends.interface import Backend, Cache, Rows, Slab, Stats, accumulator_dtype
from fastalign.logprobs.sharding import Shard


class Head(NamedTuple):
    """This rank's part of the head. `Rows.targets` count from its first entry."""

    weight: Tensor
    bias: Tensor | None
    shard: Shard


class Needs(NamedTuple):
    """Which gradients are wanted."""

    hidden: bool
    weight: bool
    bias: bool


class Gradients(NamedTuple):
    """Of the walk's rows (this rank's share), the weight and the bias. None stands for 0."""

    rows: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Walk:
    """Some tokens, a head, and the kernels that multiply them."""

    def __init__(self, backend: Backend, head: Head, rows: Rows) -> None:
        self.backend, self.head, self.rows = backend, head, rows
        self.kernels = backend.slab_kernels(rows)

    def slabs(self) -> Iterator[Slab]:
        """A head of another type or layout is converted a slab at a time, never as a whole."""
        (whole, bias, _), hidden, width = self.head, self.rows.hidden, self.kernels.width
        bias = None if bias is None else bias.to(accumulator_dtype(hidden.dtype)).contiguous()
        converted = None
        if whole.dtype != hidden.dtype or not whole.is_contiguous():
            converted = self.backend.empty_large(whole[:width].shape, hidden)
        for start in range(0, len(whole), width):
            weight = whole[start : start + width]
            if converted is not None:
                self.backend.copy(weight, converted[: len(weight)])
                weight = converted[: len(weight)]
            yield Slab(start, weight, None if bias is None else bias[start : start + width])

    def cache_of(self, slab: Slab, cache: Cache | None) -> Cache | None:
        """The slab's part of a cache of the whole head."""
        if cache is None:
            return None
        stop, tile = slab.start + len(slab.weight), self.backend.tile
        maxima = cache.maxima[slab.start // tile : -(-stop // tile)]
        return Cache(cache.values[slab.start : stop], maxima)

    def measure(self, extras: bool, cache: Cache | None = None) -> Stats:
        """Forward, which fills `cache` on the way."""
        moments = algebra.initial(len(self.rows.hidden), self.rows.hidden)
        for slab in self.slabs():
            self.kernels.forward(slab, moments, self.cache_of(slab, cache), extras)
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
        cache: Cache | None = None,
        slots: Tensor | None = None,
        weight_grad: Tensor | None = None,
    ) -> Gradients:
        """Backward. `cache` may lie in `weight_grad`; for `slots` see `SlabKernels.gradient`."""
        backend, kernels, weight = self.backend, self.kernels, self.head.weight
        rows_sum = (
            HiddenGradSum(kernels, self.rows.hidden.dtype, len(weight)) if needs.hidden else None
        )
        bias_grad = coefficients.new_empty(len(weight)) if needs.bias else None
        staging = None
        if needs.weight and is_transposed(weight):
            weight_grad = backend.empty_large(weight.T.shape, weight).T
            staging = backend.empty_large(weight[: kernels.width].shape, weight)
        elif needs.weight and weight_grad is None:
            weight_grad = backend.empty_large(weight.shape, weight)
        for slab in self.slabs():
            entries = slice(slab.start, slab.start + len(slab.weight))
            kernels.gradient(slab, coefficients, self.cache_of(slab, cache), slots)
            if weight_grad is not None:
                out = weight_grad[entries] if staging is None else staging[: len(slab.weight)]
                kernels.write_weight_grad(out)
                if staging is not None:
                    backend.copy(out, weight_grad[entries])
            if bias_grad is not None:
                kernels.write_bias_grad(bias_grad[entries])
            if rows_sum is not None:
                rows_sum.add(slab)
        return Gradients(None if rows_sum is None else rows_sum.total(), weight_grad, bias_grad)


def is_transposed(weight: Tensor) -> bool:
    """Whether the head is stored as `[H, V]`. Autograd copies a gradient that is not."""
    return not weight.is_contiguous() and weight.T.is_contiguous()
