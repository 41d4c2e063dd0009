"""A slab's `G[c, padded]`: rescaled from the cache for its first tokens, recomputed for the rest.

Both kernels write whole vectors of 8 tokens, with 0 for the tokens from `count` on.
"""

from __future__ import annotations

import triton.language as tl

from fastalign.backends.triton.elementary import exp
from fastalign.backends.triton.launching import kernel
from fastalign.backends.triton.matmul import (
    PIECE,
    locate_piece,
    locate_tile,
    multiply,
    softcap_slope,
    store_piece,
    target_column,
    transform,
)
from fastalign.backends.triton.softmax import FLOOR, load_rows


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
    maximum, log_sum, base, _, at_target = load_rows(coefficients + tokens, count, mask, 5)
    factor = exp((tile_max - maximum) - log_sum) * base
    gradient = tl.where(mask[:, None], exps.to(tl.float32) * factor[:, None], 0.0)
    target = target_column(tl.load(targets + tokens, mask, other=-1) - start, first_column, width)
    gradient = tl.where(columns == target[:, None], at_target[:, None], gradient)
    store_piece(out, padded, gradient, first_token, cached, first_column, width)


@kernel(aligned=("hidden", "weight"))
def recompute_tiles(
    hidden: tl.tensor,
    weight: tl.tensor,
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
    cached: tl.int32,
    CAPPED: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    """Writes the tokens from `cached` on, which is a multiple of 8."""
    first_token, first_column = locate_tile(count - cached, width, MATMUL.tokens, MATMUL.columns)
    first_token += cached
    pieces = multiply(hidden, weight, first_token, first_column, count, width, MATMUL)
    tokens = first_token + tl.arange(0, MATMUL.tokens)
    mask = tokens < count
    target = tl.load(targets + tokens, mask, other=-1) - start
    inverse_temperature = tl.load(inverse_temperatures + tokens, mask, other=1.0)[:, None]
    maximum, log_sum, base, per_log, at_target = load_rows(coefficients + tokens, count, mask, 5)
    maximum, log_sum, base = maximum[:, None], log_sum[:, None], base[:, None]
    per_log, at_target = per_log[:, None], at_target[:, None]
    for piece in tl.static_range(len(pieces)):
        first = first_column + piece * PIECE
        z = transform(
            pieces[piece], bias, first, width, scale, softcap, inverse_temperature, CAPPED
        )
        logprobs = (z - maximum) - log_sum
        gradient = exp(logprobs) * tl.fma(tl.maximum(logprobs, FLOOR), per_log, base)
        if CAPPED:
            gradient *= softcap_slope(z, softcap, inverse_temperature)
        if has_factors != 0:
            columns = first + tl.arange(0, PIECE)
            gradient *= tl.load(factors + columns, columns < width, other=0.0)[None, :]
        is_target = tl.arange(0, PIECE)[None, :] == target_column(target, first, width)[:, None]
        gradient = tl.where(mask[:, None], tl.where(is_target, at_target, gradient), 0.0)
        store_piece(out, padded, gradient, first_token, count, first, width)
