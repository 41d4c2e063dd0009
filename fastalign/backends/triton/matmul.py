"""One tile of a slab's logits, left in registers for the kernel's own epilogue.

Tokens are the tile's rows. A row of a tensor-core result lies within few threads, so the
reductions over columns are cheap.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from fastalign.backends.triton.elementary import tanh
from fastalign.backends.triton.tiles import CACHE_TILE

PIECE = tl.constexpr(CACHE_TILE)

# Programs that run together share this many blocks of tokens, so that both operands stay in L2.
_BAND = tl.constexpr(8)

_LANES = tl.constexpr(32)


class Matmul(NamedTuple):
    """What a kernel that multiplies is compiled for: the hidden size, a `Tile`, and TF32.

    One that reads BLAS's products has only `tokens` and `columns`.
    """

    size: int
    tokens: int
    columns: int
    depth: int
    descriptors: bool
    tf32: bool


@triton.jit
def locate_tile(
    token_count: tl.tensor, column_count: tl.tensor, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's first token and first column."""
    token_blocks = (token_count + TOKENS - 1) // TOKENS
    per_band = _BAND * ((column_count + COLUMNS - 1) // COLUMNS)
    first, index = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(token_blocks - first, _BAND)
    return (first + index % height) * TOKENS, index // height * COLUMNS


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the last 13 bits, which would shrink every logit. BLAS rounds, as here."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def multiply(
    hidden: tl.tensor,
    weight: tl.tensor,
    first_token: tl.tensor,
    first_column: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    MATMUL: tl.constexpr,
) -> tl.tuple:
    """The tile of `hidden · w`, in one or two pieces `[TOKENS, PIECE]`.

    An epilogue that takes one piece at a time needs half the spare registers. Tokens from `count`
    on and columns from `width` on hold arbitrary values.
    """
    SIZE: tl.constexpr = MATMUL.size
    TOKENS: tl.constexpr = MATMUL.tokens
    COLUMNS: tl.constexpr = MATMUL.columns
    DEPTH: tl.constexpr = MATMUL.depth
    if not MATMUL.descriptors:
        # Repeating the last row, instead of masking those beyond, keeps predicates out of the loop.
        tokens = tl.minimum(tl.arange(0, TOKENS), count - 1 - first_token)
        columns = tl.minimum(tl.arange(0, COLUMNS), width - 1 - first_column)
        inner = tl.arange(0, DEPTH)[None, :]
        hidden += first_token.to(tl.int64) * SIZE
        weight += first_column.to(tl.int64) * SIZE
        hidden_offsets = tokens[:, None] * SIZE + inner
        weight_offsets = columns[:, None] * SIZE + inner

    x = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in range(0, SIZE, DEPTH):
        if MATMUL.descriptors:
            left, right = hidden.load([first_token, start]), weight.load([first_column, start])
        elif SIZE % DEPTH == 0:
            left = tl.load(hidden + start + hidden_offsets)
            right = tl.load(weight + start + weight_offsets)
        else:
            left = tl.load(hidden + start + hidden_offsets, inner < SIZE - start, other=0.0)
            right = tl.load(weight + start + weight_offsets, inner < SIZE - start, other=0.0)
        if MATMUL.tf32:
            x = tl.dot(_round_to_tf32(left), _round_to_tf32(right).T, x, input_precision="tf32")
        else:
            x = tl.dot(left, right.T, x, input_precision="ieee")
    return (x,) if COLUMNS == PIECE else x.reshape(TOKENS, 2, PIECE).permute(0, 2, 1).split()


@triton.jit
def read_products(
    products: tl.tensor,
    stride: tl.tensor,
    block_stride: tl.tensor,
    first_token: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """As `multiply`, from a `Region` that BLAS wrote. Tokens and columns count from its corner."""
    block = products + first_token // stride * (block_stride // 8 * 8)
    address, vectors = locate_piece(
        block, stride, first_token % stride // 8 * 8, stride, first_column, width, TOKENS
    )
    return (tl.load(address, vectors, other=0.0),)


@triton.jit
def load_targets_by_lane(
    targets: tl.tensor, first_token: tl.tensor, count: tl.tensor, TOKENS: tl.constexpr
) -> tl.tuple:
    """A tile's targets, in vectors so short that every warp holds them all."""
    found = ()  # type: tl.tuple
    for first in tl.static_range(0, TOKENS, _LANES):
        tokens = first_token + first + tl.arange(0, _LANES)
        found += (tl.load(targets + tokens, tokens < count, other=-1),)
    return found


@triton.jit
def holds_target(by_lane: tl.tuple, first: tl.tensor) -> tl.tensor:
    """Whether a target is among the `PIECE` columns from `first` on. It takes no barrier."""
    found = tl.zeros((_LANES,), tl.int32)
    for i in tl.static_range(len(by_lane)):
        found |= ((by_lane[i] - first).to(tl.uint64) < PIECE).to(tl.int32)
    return tl.max(found, 0) != 0


@triton.jit
def add_bias(x: tl.tensor, bias: tl.tensor, first_column: tl.tensor, width: tl.tensor) -> tl.tensor:
    if bias is not None:
        columns = first_column.to(tl.int64) + tl.arange(0, PIECE)  # which saves registers
        x += tl.load(bias + columns, columns < width, other=0.0)[None, :]
    return x


@triton.jit
def transform(
    x: tl.tensor,
    bias: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    inverse_temperature: tl.tensor,
    CAPPED: tl.constexpr,
) -> tl.tensor:
    """A piece's `z`. `inverse_temperature` is `[TOKENS, 1]`."""
    x = add_bias(x, bias, first_column, width)
    if CAPPED:
        z = tanh(x * (scale / softcap)) * (softcap * inverse_temperature)
    else:
        z = x * (scale * inverse_temperature)
    return z


@triton.jit
def target_column(targets: tl.tensor, first_column: tl.tensor, width: tl.tensor) -> tl.tensor:
    """`targets`, which count from the slab's first column, as columns of a piece; else −1."""
    column = targets - first_column
    return tl.where((column >= 0) & (column < PIECE) & (targets < width), column, -1).to(tl.int32)


@triton.jit
def softcap_slope(z: tl.tensor, softcap: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    """`1 − tanh²`, and 0 where `z` is −∞."""
    value = z * (1 / (softcap * inverse_temperature))
    return tl.maximum(tl.fma(-value, value, 1.0), 0.0)


@triton.jit
def locate_piece(
    matrix: tl.tensor,
    stride: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Addresses `[TOKENS, PIECE]` in `matrix[width, count]`, and a mask of whole vectors of 8.

    The matrix must start on a multiple of 16 bytes, and `stride` and `first_token` be multiples of
    8. The roundings below are how the compiler learns of that.
    """
    tokens, columns = tl.arange(0, TOKENS)[:, None], first_column + tl.arange(0, PIECE)[None, :]
    corner = tl.multiple_of(matrix + first_token, 16)
    address = corner + (columns.to(tl.int64) * (stride // 8 * 8) + tokens)
    return address, (tokens < (count - first_token + 7) // 8 * 8) & (columns < width)


@triton.jit
def store_piece(
    matrix: tl.tensor,
    stride: tl.tensor,
    values: tl.tensor,
    first_token: tl.tensor,
    count: tl.tensor,
    first_column: tl.tensor,
    width: tl.tensor,
) -> None:
    address, vectors = locate_piece(
        matrix, stride, first_token, count, first_column, width, values.shape[0]
    )
    tl.store(address, values, vectors)
