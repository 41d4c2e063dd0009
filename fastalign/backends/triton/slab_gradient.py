"""A slab's `G[c, padded]`: rescaled from the cache for its first tokens, recomputed for the rest.

Both kernels write whole vectors of 8 tokens, with 0 for the tokens from `count` on. A piece that
holds neither such a token nor a target skips their masks. A third kernel rescales `dh`.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fastalign.backends.interface import Coefficient
from fastalign.backends.triton.elementary import exp
from fastalign.backends.triton.launching import kernel
from fastalign.backends.triton.matmul import (
    PIECE,
    holds_target,
    load_targets_by_lane,
    locate_piece,
    locate_tile,
    multiply,
    read_products,
    softcap_slope,
    store_piece,
    target_column,
    transform,
)
from fastalign.backends.triton.softmax import FLOOR, load_rows

_AT_TARGET = tl.constexpr(int(Coefficient.TARGET))
_PER_LOG = tl.constexpr(int(Coefficient.PER_LOG))
_CONSTANT = tl.constexpr(int(Coefficient.CONSTANT))


@triton.jit
def _finish(
    gradient: tl.tensor, column: tl.tensor, at_target: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Puts in each token's `at_target` at its `column`, and 0 for the tokens outside `mask`."""
    is_target = tl.arange(0, PIECE)[None, :] == column[:, None]
    return tl.where(mask[:, None], tl.where(is_target, at_target[:, None], gradient), 0.0)


@kernel()
def rescale_cache(
    cache: tl.tensor,
    cache_stride: tl.int64,
    cache_maxima: tl.tensor,
    maxima_stride: tl.int32,
    slots: tl.tensor,
    has_slots: tl.int32,
    targets: tl.tensor,
    coefficients: tl.tensor,
    count: tl.int32,
    start: tl.int32,
    width: tl.int32,
    out: tl.tensor,
    padded: tl.int32,
    cached: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    """Writes the first `cached` tokens. Without slots, the cache must suit `locate_piece`."""
    first_token, first_column = tl.program_id(0) * TOKENS, tl.program_id(1) * PIECE
    tokens, columns = first_token + tl.arange(0, TOKENS), tl.arange(0, PIECE)[None, :]
    mask = tokens < cached
    if has_slots != 0:
        slot = tl.load(slots + tokens, mask, other=0).to(tl.int32)
        gathered = cache + (first_column + columns).to(tl.int64) * cache_stride + slot[:, None]
        exps = tl.load(gathered, mask[:, None] & (columns < width - first_column))
    else:
        slot = tokens
        address, vectors = locate_piece(
            cache, cache_stride, first_token, cached, first_column, width, TOKENS
        )
        exps = tl.load(address, vectors)

    tile_max = tl.load(
        cache_maxima + tl.program_id(1).to(tl.int64) * maxima_stride + slot, mask, other=0.0
    )
    maximum, log_sum, base = load_rows(coefficients + tokens, count, mask, 3)
    factor = exp((tile_max - maximum) - log_sum) * base
    constant = tl.load(coefficients + _CONSTANT * count + tokens, mask, other=0.0)
    gradient = tl.fma(exps.to(tl.float32), factor[:, None], constant[:, None])
    by_lane = load_targets_by_lane(targets, first_token, cached, TOKENS)
    if holds_target(by_lane, start + first_column) | (first_token + TOKENS > cached):
        target = tl.load(targets + tokens, mask, other=-1) - start
        at_target = tl.load(coefficients + _AT_TARGET * count + tokens, mask, other=0.0)
        gradient = _finish(gradient, target_column(target, first_column, width), at_target, mask)
    store_piece(out, padded, gradient, first_token, cached, first_column, width)


@kernel(aligned=("left", "right"))
def recompute_tiles(
    left: tl.tensor,
    right: tl.tensor,
    from_token: tl.int32,
    to_token: tl.int32,
    from_column: tl.int32,
    to_column: tl.int32,
    stride: tl.int32,
    block_stride: tl.int32,
    bias: tl.tensor,
    targets: tl.tensor,
    inverse_temperatures: tl.tensor,
    scale: tl.float32,
    softcap: tl.float32,
    count: tl.int32,
    start: tl.int32,
    width: tl.int32,
    coefficients: tl.tensor,
    factors: tl.tensor,
    has_factors: tl.int32,
    out: tl.tensor,
    padded: tl.int32,
    CAPPED: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    """Writes one `Region`, whose first token is a multiple of 8."""
    down, across = locate_tile(
        to_token - from_token, to_column - from_column, MATMUL.tokens, MATMUL.columns
    )
    first_token, first_column = from_token + down, from_column + across
    if right is None:
        pieces = read_products(
            left, stride, block_stride, down, across, to_column - from_column, MATMUL.tokens
        )
    else:
        pieces = multiply(left, right, first_token, first_column, count, width, MATMUL)
    tokens = first_token + tl.arange(0, MATMUL.tokens)
    mask = tokens < count
    # Loaded only now: the matmul's loop has no registers to spare.
    by_lane = load_targets_by_lane(targets, first_token, count, MATMUL.tokens)
    inverse_temperature = tl.load(inverse_temperatures + tokens, mask, other=1.0)[:, None]
    maximum, log_sum, base = load_rows(coefficients + tokens, count, mask, 3)
    maximum, log_sum, base = maximum[:, None], log_sum[:, None], base[:, None]
    for piece in tl.static_range(len(pieces)):
        first = first_column + piece * PIECE
        z = transform(
            pieces[piece], bias, first, width, scale, softcap, inverse_temperature, CAPPED
        )
        logprobs = (z - maximum) - log_sum
        # Read again for each piece: there are no registers left to hold these two in.
        per_log = tl.load(coefficients + _PER_LOG * count + tokens, mask, other=0.0)
        per_p = tl.fma(tl.maximum(logprobs, FLOOR), per_log[:, None], base)
        constant = tl.load(coefficients + _CONSTANT * count + tokens, mask, other=0.0)
        gradient = tl.fma(exp(logprobs), per_p, constant[:, None])
        if CAPPED:
            gradient *= softcap_slope(z, softcap, inverse_temperature)
        if has_factors != 0:
            columns = first + tl.arange(0, PIECE)
            gradient *= tl.load(factors + columns, columns < width, other=0.0)[None, :]
        if holds_target(by_lane, start + first) | (first_token + MATMUL.tokens > count):
            target = tl.load(targets + tokens, mask, other=-1) - start
            at_target = tl.load(coefficients + _AT_TARGET * count + tokens, mask, other=0.0)
            gradient = _finish(gradient, target_column(target, first, width), at_target, mask)
        store_piece(out, padded, gradient, first_token, count, first, width)


@kernel(aligned=("out",))
def scale_rows(out: tl.tensor, drops: tl.tensor, SIZE: tl.constexpr) -> None:
    """`out[n, SIZE] *= exp(drops)[:, None]`. Most drops are 0, and their rows are skipped."""
    drop = tl.load(drops + tl.program_id(0))
    if not (drop == 0):  # noqa: SIM201, since Triton's `!=` is false for a NaN
        factor = tl.exp(drop).to(tl.float32)
        row = out + tl.program_id(0).to(tl.int64) * SIZE
        for first in range(0, SIZE, 2048):
            inner = first + tl.arange(0, 2048)
            tl.store(row + inner, tl.load(row + inner, inner < SIZE) * factor, inner < SIZE)
