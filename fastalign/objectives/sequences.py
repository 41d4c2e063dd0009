"""Moving between values per token and values per sequence, padded or packed."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sequences:
    """`N` flat positions in `count` sequences.

    Attributes:
        live: `[N]`, bool.
        offsets: `[count + 1]`, rising from 0 to `N`; None for equal lengths.
        owner: `[N]`, the sequence of each position; None for equal lengths.
    """

    live: Tensor
    count: int
    offsets: Tensor | None = None
    owner: Tensor | None = None

    def masked(self, values: Tensor) -> Tensor:
        """`[N]`, with 0 in place of whatever an ignored position holds."""
        return torch.where(self.live, values, 0)

    def sum(self, values: Tensor) -> Tensor:
        """`[N]` → `[count]`: the sum over each sequence's live tokens."""
        values = self.masked(values)
        if self.offsets is None or self.owner is None or self.count == 0:
            return values.view(self.count, self._length()).sum(1)
        result: Tensor = _SegmentSum.apply(values, self.offsets, self.owner)
        return result

    def lengths(self, dtype: torch.dtype) -> Tensor:
        """`[count]`: the number of live tokens."""
        return self.sum(self.live.to(dtype))

    def mean(self, values: Tensor) -> Tensor:
        """`[N]` → `[count]`: the mean over each sequence's live tokens; 0 for an empty one."""
        return self.sum(values) / self.lengths(values.dtype).clamp(min=1)

    def spread(self, values: Tensor) -> Tensor:
        """`[count]` → `[N]`: each sequence's value at all of its positions."""
        if self.offsets is None or self.owner is None or self.count == 0:
            return values[:, None].expand(self.count, self._length()).reshape(-1)
        result: Tensor = _SegmentSpread.apply(values, self.offsets, self.owner)
        return result

    def _length(self) -> int:
        return self.live.shape[0] // self.count if self.count else 0


# The two functions below are each other's derivative. `index_add` would be shorter, but its
# atomics give other bits on every run.


def _segment_sum(values: Tensor, offsets: Tensor) -> Tensor:
    return torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True)


class _SegmentSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, owner: Tensor) -> Tensor:
        ctx.save_for_backward(owner)
        return _segment_sum(values, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad[ctx.saved_tensors[0]], None, None


class _SegmentSpread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, offsets: Tensor, owner: Tensor) -> Tensor:
        ctx.save_for_backward(offsets)
        return values[owner]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _segment_sum(grad, ctx.saved_tensors[0]), None, None
