"""Where a row of logits, or a sequence of positions, lies in memory."""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def row_start(
    values: tl.tensor,
    row: tl.tensor,
    length: tl.tensor,
    batch_stride: tl.tensor,
    length_stride: tl.tensor,
) -> tl.tensor:
    """The address of flat row `row` of `values[B, length, V]`, by 64-bit offsets."""
    sequence, step = (row // length).to(tl.int64), (row % length).to(tl.int64)
    return values + (sequence * batch_stride + step * length_stride)


@triton.jit
def misalignment(address: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """How many elements `address` lies past a boundary of `VECTOR` elements."""
    size: tl.constexpr = address.dtype.element_ty.primitive_bitwidth // 8
    return (address.to(tl.int64) & (VECTOR * size - 1)).to(tl.int32) // size


@triton.jit
def sequence_bounds(offsets: tl.tensor, sequence: tl.tensor, length: tl.tensor) -> tl.tuple:
    """A sequence's first position and its end. Without `offsets`, each has `length` positions."""
    if offsets is None:
        begin, end = sequence * length, (sequence + 1) * length
    else:
        begin = tl.load(offsets + sequence).to(tl.int32)
        end = tl.load(offsets + sequence + 1).to(tl.int32)
    return begin, end
