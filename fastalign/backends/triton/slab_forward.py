"""A slab's forward: a matmul that takes each tile's moments, and a small step that folds them.

Whether there is a cache, and `extras`, are run-time branches. Every call on one head thus runs the
same machine code, whose order of summation gives a token the same bits in each.
"""

from __future__ import annotations

import triton.language as tl

from fastalign.backends.triton.elementary import exp
from fastalign.backends.triton.launching import kernel
from fastalign.backends.triton.matmul import locate_tile, softcap_slope, tile_logits
from fastalign.backends.triton.softmax import FLOOR, LOWEST, NEVER, load_rows, rebase, store_rows


@kernel(aligned=("hidden", "weight", "cache"))
def measure_tiles(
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
    moments: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.int64,
    extras: tl.int32,
    cache: tl.tensor,
    cache_stride: tl.int64,
    cache_maxima: tl.tensor,
    parked: tl.int32,
    CAPPED: tl.constexpr,
    CACHE_TILE: tl.constexpr,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DESCRIPTORS: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    """Writes `parts[5, tiles, count]`, the `Moment` rows from `MAX` on, and the target's logit.

    The cache's stride is a multiple of 8, and its rows are written up to the next such multiple.
    """
    token_block, column_block = locate_tile(count, width, TOKENS, COLUMNS)
    first_token, first_column = token_block * TOKENS, column_block * COLUMNS
    z, to_tanh = tile_logits(
        hidden,
        weight,
        bias,
        inverse_temperatures,
        scale,
        softcap if CAPPED else None,
        first_token,
        first_column,
        count,
        width,
        SIZE,
        TOKENS,
        COLUMNS,
        DEPTH,
        DESCRIPTORS,
        TF32,
    )
    tokens, columns = first_token + tl.arange(0, TOKENS), tl.arange(0, COLUMNS)
    mask, remaining = tokens < count, width - first_column
    target = tl.load(targets + tokens, mask, other=-1) - start - first_column
    is_here = (target >= 0) & (target < tl.minimum(remaining, COLUMNS))
    if remaining < COLUMNS:
        total = tl.sum(tl.where(columns[None, :] < remaining, z, 0.0), 1)
        z = tl.where(columns[None, :] < remaining, z, NEVER)
    else:
        total = tl.sum(z, 1)
    is_target = columns[None, :] == tl.where(is_here, target, -1).to(tl.int32)[:, None]
    target_z, z = tl.sum(tl.where(is_target, z, 0.0), 1), tl.where(is_target, NEVER, z)
    maximum = tl.maximum(tl.max(z, 1), LOWEST)
    below = z - maximum[:, None]

    # The registers hold one tile, not two. So what needs both `below` and its exponential takes
    # the exponential again, from the floored value: the compiler would keep an identical one.
    weighted = tl.zeros_like(maximum)
    squares = weighted
    if extras != 0:
        floored = tl.maximum(below, FLOOR)
        weighted = tl.sum(exp(floored) * floored, 1)
        squares = tl.sum(exp(2 * below), 1)
    exps = exp(below)
    rows = (maximum, tl.sum(exps, 1), weighted, squares, total)
    store_rows(parts + column_block.to(tl.int64) * count + tokens, part_stride, mask, rows)
    tl.store(moments + tokens, target_z, is_here)

    if first_token < parked:
        for piece in tl.static_range(COLUMNS // CACHE_TILE):
            tile = (first_column // CACHE_TILE + piece).to(tl.int64)
            exists = (tokens < parked) & (piece * CACHE_TILE < remaining)
            tl.store(cache_maxima + tile * parked + tokens, maximum, exists)
        if CAPPED:
            slope = softcap_slope(below + maximum[:, None], to_tanh)
            exps = exp(tl.maximum(below, FLOOR)) * slope
        starts = (first_column + columns).to(tl.int64) * (cache_stride // 8 * 8)
        writable = (tokens < (parked + 7) // 8 * 8)[:, None] & (columns < remaining)[None, :]
        tl.store(cache + starts[None, :] + tokens[:, None], exps, writable)


@kernel()
def fold_tiles(
    moments: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.int64,
    count: tl.int32,
    tiles: tl.int32,
    extras: tl.int32,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Folds `parts` into `moments`, `GROUP` tiles at a time.

    Slabs are whole groups, so the sums do not depend on their width, which follows the batch.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    mask = tokens < count
    moments += tokens + tl.cast(count, tl.int64)
    maximum, sums, weighted, squares, total = load_rows(moments, count, mask, 5)
    for first in range(0, tiles, GROUP):
        group = first + tl.arange(0, GROUP)[:, None]
        address = parts + group.to(tl.int64) * count + tokens[None, :]
        present = (group < tiles) & mask[None, :]
        maxima = tl.load(address, present, other=LOWEST)
        new_sums = tl.load(address + part_stride, present, other=0.0)
        new_weighted, new_squares, new_total = load_rows(
            address + 2 * part_stride, part_stride, present & (extras != 0), 3
        )
        raised = tl.maximum(maximum, tl.max(maxima, 0))
        sums, weighted, squares = rebase(maximum, sums, weighted, squares, raised)
        new_sums, new_weighted, new_squares = rebase(
            maxima, new_sums, new_weighted, new_squares, raised[None, :]
        )
        maximum = raised
        sums += tl.sum(new_sums, 0)
        weighted += tl.sum(new_weighted, 0)
        squares += tl.sum(new_squares, 0)
        total += tl.sum(new_total, 0)
    # Several warps hold copies of one token. All must have read it before one overwrites it.
    tl.debug_barrier()
    store_rows(moments, count, mask, (maximum, sums, weighted, squares, total))
