"""One tile of a slab's logits, left in registers for the kernel's own epilogue.

Tokens are the tile's rows. A row of a tensor-core result lies within few threads, so the
reductions over columns are cheap.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fastalign.backends.triton.elementary import tanh

# Programs that run together share this many blocks of tokens, so that both operands stay in L2.
_BAND = tl.constexpr(8)


@triton.jit
def locate_tile(
    token_count: tl.tensor, column_count: tl.tensor, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's block of tokens and block of columns."""
    token_blocks = (token_count + TOKENS - 1) // TOKENS
    per_band = _BAND * ((column_count + COLUMNS - 1) // COLUMNS)
    first, index = tl.program_id(0) // per_band * _BAND, tl.program_id(0) % per_band
    height = tl.minimum(token_blocks - first, _BAND)
    return first + index % height, index // height


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores drop the last 13 bits, which would shrink every logit. BLAS rounds, as here."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)


@triton.jit
def tile_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    inverse_temperatures: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    first_token: tl.tensor,
    first_column: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tuple:
    """`z[TOKENS, COLUMNS]`, and `[TOKENS, 1]` factors that turn it back into the softcap's tanh.

    Tokens from `count` on and columns from `width` on hold arbitrary values.
    """
    # Repeating the last row, instead of masking those beyond it, keeps predicates out of the loop.
    tokens = tl.minimum(first_token + tl.arange(0, TOKENS), count - 1)
    columns = tl.minimum(first_column + tl.arange(0, COLUMNS), width - 1)
    if not DESCRIPTORS:
        inner = tl.arange(0, DEPTH)[None, :]
        hidden += first_token.to(tl.int64) * SIZE
        weight += first_column.to(tl.int64) * SIZE
        hidden_offsets = (tokens - first_token)[:, None] * SIZE + inner
        weight_offsets = (columns - first_column)[:, None] * SIZE + inner

    z = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for start in range(0, SIZE, DEPTH):
        if DESCRIPTORS:
            left, right = hidden.load([first_token, start]), weight.load([first_column, start])
        elif SIZE % DEPTH == 0:
            left = tl.load(hidden + start + hidden_offsets)
            right = tl.load(weight + start + weight_offsets)
        else:
            left = tl.load(hidden + start + hidden_offsets, inner < SIZE - start, other=0.0)
            right = tl.load(weight + start + weight_offsets, inner < SIZE - start, other=0.0)
        if TF32:
            z = tl.dot(_round_to_tf32(left), _round_to_tf32(right).T, z, input_precision="tf32")
        else:
            z = tl.dot(left, right.T, z, input_precision="ieee")

    if bias is not None:
        z += tl.load(bias + columns)[None, :]
    factor = tl.load(inverse_temperatures + tokens)[:, None]
    if softcap is None:
        factor *= scale
    else:
        z = tanh(z * (scale / softcap))
        factor *= softcap
    return z * factor, 1 / factor


@triton.jit
def softcap_slope(z: tl.tensor, to_tanh: tl.tensor) -> tl.tensor:
    """`1 − tanh²`, and 0 where `z` is −∞."""
    value = z * to_tanh
    return tl.maximum(tl.fma(-value, value, 1.0), 0.0)
