"""The slab schedule: log-probs and their gradients from hidden states, for every backend.

The vocabulary is walked a slab at a time, so the logits never exist together. Forward costs one
matmul, and backward one each for `dh` and `dW`. Backward also needs the softmax again:

- If the head trains, forward parks `exp(z − max)` in the buffer that will become `dW`. A slab of
  `dW` is as large as that for H tokens, and backward reads each slab just before it overwrites it.
  Only the rows beyond the cache are multiplied again.
- If the head is frozen, `∂ log p_y / ∂h = (1 − p_y) W_y − Σ_{v≠y} p_v W_v` does not depend on the
  upstream gradient. Forward sums it, and backward only scales it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.backends import moments as algebra
from fastalign.backends.interface import (
    Backend,
    Cache,
    Coefficient,
    Detail,
    Moment,
    Rows,
    Slab,
    SlabKernels,
    Stats,
    accumulator_dtype,
)
from fastalign.logprobs.sharding import Shard

# A cache's rows start at multiples of this many elements, so that kernels can use wide stores.
_ALIGNMENT = 16


class Head(NamedTuple):
    """This rank's columns of the head. `Rows.targets` count from its first."""

    weight: Tensor
    bias: Tensor | None
    shard: Shard


class Needs(NamedTuple):
    """Which gradients are wanted."""

    hidden: bool
    weight: bool
    bias: bool


@dataclass
class Shortcut:
    """Work that forward leaves for backward. Without it, backward is slower and just as right.

    Attributes:
        cache: Of the whole vocabulary.
        weight_grad: The buffer of `dW`, if the cache lives in it. Both then serve one backward.
        direction: `[n, H]`, this rank's share of `∂ log p / ∂h`, for a frozen head.
    """

    cache: Cache | None = None
    weight_grad: Tensor | None = None
    direction: Tensor | None = None


def forward(
    backend: Backend, head: Head, rows: Rows, needs: Needs, cache_bytes: int | None, extras: bool
) -> tuple[Stats, Shortcut]:
    """The results of `rows`, and what backward can reuse."""
    kernels = backend.slab_kernels(rows)
    moments = algebra.initial(len(rows.hidden), rows.hidden)
    shortcut = Shortcut()
    if needs.weight or needs.bias:
        shortcut = _make_cache(backend, head.weight, rows.hidden, needs.weight, cache_bytes)
    elif needs.hidden:
        shortcut.direction = _forward_frozen(backend, kernels, head, rows, moments, extras)
    if shortcut.direction is None:
        for slab in _slabs(backend, head, rows, kernels.width):
            kernels.forward(slab, moments, _cache_of(slab, shortcut.cache, backend.tile), extras)

    local_max = moments[Moment.MAX]
    if head.shard.group is not None:
        moments = algebra.merge(head.shard.gather(moments))
    stats = backend.finish(moments, head.shard.vocabulary, extras)
    if shortcut.direction is not None:
        _finish_direction(shortcut.direction, local_max, head.weight, rows, stats)
    return stats, shortcut


def backward(
    backend: Backend,
    head: Head,
    rows: Rows,
    needs: Needs,
    coefficients: Tensor,
    shortcut: Shortcut,
    slots: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `rows.hidden` (this rank's share), the weight and the bias.

    Args:
        rows: Those with an upstream gradient, in the order that forward had them.
        coefficients: From `raw_coefficients`.
        slots: The cache's column for each of the first rows; None if that is every column.
    """
    kernels = backend.slab_kernels(rows)
    hidden_grad = weight_grad = bias_grad = staging = None
    if needs.hidden:
        hidden_grad = kernels.new_hidden_grad()
    if needs.weight and is_transposed(head.weight):
        weight_grad = backend.empty_large(head.weight.T.shape, head.weight).T
        staging = backend.empty_large(head.weight[: kernels.width].shape, head.weight)
    elif needs.weight:
        weight_grad = shortcut.weight_grad
        if weight_grad is None:
            weight_grad = backend.empty_large(head.weight.shape, head.weight)
    if needs.bias:
        bias_grad = coefficients.new_empty(len(head.weight))
    for slab in _slabs(backend, head, rows, kernels.width):
        columns = slice(slab.start, slab.start + len(slab.weight))
        kernels.gradient(slab, coefficients, _cache_of(slab, shortcut.cache, backend.tile), slots)
        if weight_grad is not None:
            out = weight_grad[columns] if staging is None else staging[: len(slab.weight)]
            kernels.write_weight_grad(out)
            if staging is not None:
                backend.copy(out, weight_grad[columns])
        if bias_grad is not None:
            kernels.write_bias_grad(bias_grad[columns])
        if hidden_grad is not None:
            kernels.add_hidden_grad(slab, hidden_grad)
    return hidden_grad, weight_grad, bias_grad


def raw_coefficients(
    rows: Rows, stats: Stats, grad_logprobs: Tensor, grad_entropy: Tensor | None
) -> Tensor:
    """The `Coefficient` rows of the gradient by `hidden · w + bias`."""
    coefficients = algebra.coefficients(stats, grad_logprobs, grad_entropy)
    coefficients[Coefficient.BASE :] *= rows.inverse_temperature * rows.scale
    if rows.softcap:
        target = (stats.logprobs + stats.details[Detail.LOG_SUM]) + stats.details[Detail.MAX]
        tanh = target / (rows.inverse_temperature * rows.softcap)
        coefficients[Coefficient.TARGET] *= (1 - tanh.square()).clamp(min=0)
    return coefficients


def is_transposed(weight: Tensor) -> bool:
    """Whether the head is stored as `[H, V]`. Autograd copies a gradient that is not."""
    return not weight.is_contiguous() and weight.T.is_contiguous()


def _slabs(backend: Backend, head: Head, rows: Rows, width: int) -> Iterator[Slab]:
    """A head of another type or layout is converted a slab at a time, never as a whole."""
    dtype, converted = rows.hidden.dtype, None
    bias = None if head.bias is None else head.bias.to(accumulator_dtype(dtype)).contiguous()
    if head.weight.dtype != dtype or not head.weight.is_contiguous():
        converted = backend.empty_large(head.weight[:width].shape, rows.hidden)
    for start in range(0, len(head.weight), width):
        weight = head.weight[start : start + width]
        if converted is not None:
            backend.copy(weight, converted[: len(weight)])
            weight = converted[: len(weight)]
        yield Slab(start, weight, None if bias is None else bias[start : start + width])


def _cache_of(slab: Slab, cache: Cache | None, tile: int) -> Cache | None:
    if cache is None:
        return None
    stop = slab.start + len(slab.weight)
    return Cache(
        cache.values[slab.start : stop], cache.maxima[slab.start // tile : -(-stop // tile)]
    )


def _new_cache(backend: Backend, buffer: Tensor, count: int) -> Cache:
    tiles = -(-len(buffer) // backend.tile)
    maxima = buffer.new_empty((tiles, count), dtype=accumulator_dtype(buffer.dtype))
    return Cache(buffer[:, :count], maxima)


def _new_buffer(backend: Backend, columns: int, count: int, like: Tensor) -> Tensor:
    return backend.empty_large(torch.Size((columns, count + -count % _ALIGNMENT)), like)


def _make_cache(
    backend: Backend, weight: Tensor, hidden: Tensor, weight_trains: bool, cache_bytes: int | None
) -> Shortcut:
    vocabulary, row_bytes = len(weight), weight.shape[1] * weight.itemsize
    fits = weight_trains and row_bytes % hidden.itemsize == 0 and not is_transposed(weight)
    free = row_bytes // hidden.itemsize if fits else 0
    allowed = free if cache_bytes is None else cache_bytes // max(vocabulary * hidden.itemsize, 1)
    count = min(len(hidden), allowed)
    if count > free:
        count = max(free, min(count, allowed - allowed % _ALIGNMENT))
    if count == 0 or vocabulary == 0:
        return Shortcut()
    if count > free:
        return Shortcut(_new_cache(backend, _new_buffer(backend, vocabulary, count, hidden), count))
    weight_grad = backend.empty_large(weight.shape, weight)
    return Shortcut(_new_cache(backend, weight_grad.view(hidden.dtype), count), weight_grad)


def _forward_frozen(
    backend: Backend, kernels: SlabKernels, head: Head, rows: Rows, moments: Tensor, extras: bool
) -> Tensor:
    """Fills `moments`, and returns `Σ_{v≠y} exp(z_v − max) · slope_v · W_v` for the final max."""
    count = len(rows.hidden)
    width = min(kernels.width, len(head.weight))
    scratch = _new_cache(backend, _new_buffer(backend, width, count, rows.hidden), count)
    total = kernels.new_hidden_grad()
    coefficients = moments.new_zeros((len(Coefficient), count))
    coefficients[Coefficient.BASE].fill_(1)
    old_max, new_max = coefficients[Coefficient.MAX], moments[Moment.MAX]
    old_max.copy_(new_max)
    for slab in _slabs(backend, head, rows, kernels.width):
        cache = _cache_of(slab._replace(start=0), scratch, backend.tile)
        kernels.forward(slab, moments, cache, extras)
        total *= old_max.sub_(new_max).exp_()[:, None]
        old_max.copy_(new_max)
        kernels.gradient(slab, coefficients, cache, None)
        kernels.add_hidden_grad(slab, total)
    return total


def _finish_direction(
    total: Tensor, local_max: Tensor, weight: Tensor, rows: Rows, stats: Stats
) -> None:
    """Normalizes the others' sum and adds the target's term, in place."""
    if len(weight) == 0:
        return
    coefficients = raw_coefficients(rows, stats, torch.ones_like(local_max), None)
    maximum, log_sum, base, _, target = coefficients
    total *= (((local_max - maximum) - log_sum).exp() * base)[:, None]
    columns = rows.targets.clamp(0, len(weight) - 1)
    target = torch.where(columns == rows.targets, target, 0)
    total.addcmul_(weight[columns].to(rows.hidden.dtype), target[:, None])
