"""A slab's forward: a matmul that takes each tile's moments, and a small step that folds them.

The cache, the squares and `extras` are run-time branches. Every call on one head thus runs the same
machine code, whose order of summation gives a token the same bits in each. Most pieces hold no
target and no edge, and skip the masks, which would change none of their values.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fastalign.backends.triton import softmax
from fastalign.backends.triton.elementary import exp
from fastalign.backends.triton.launching import kernel
from fastalign.backends.triton.matmul import (
    PIECE,
    holds_target,
    load_targets_by_lane,
    locate_tile,
    multiply,
    read_products,
    softcap_slope,
    store_piece,
    target_column,
    transform,
)
from fastalign.backends.triton.softmax import FLOOR, FROM_MAXIMUM, LOWEST, NEVER, SUMS


@triton.jit
def _to_probability(own: tl.tuple, earlier: tl.tuple, target_z: tl.tensor) -> tl.tensor:
    """What turns a piece's exponentials into bounds on `p`. The tuples are `MAX` and `SUM`."""
    top = tl.maximum(tl.maximum(own[0], earlier[0]), target_z)
    factor = exp(own[0] - top)
    total = factor * own[1] + exp(earlier[0] - top) * earlier[1] + exp(target_z - top)
    return factor / tl.maximum(total, 1.0)  # it is less only where every logit is −∞


@kernel(aligned=("left", "right"))
def measure_tiles(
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
    moments: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.int64,
    extras: tl.int32,
    cache: tl.tensor,
    cache_stride: tl.int64,
    cache_maxima: tl.tensor,
    cached: tl.int32,
    target_logits: tl.tensor,
    squares: tl.tensor,
    squares_stride: tl.int64,
    has_squares: tl.int32,
    CAPPED: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    """Writes `parts[:, pieces, count]`, the `Moment` rows from `MAX` on, and the target's logit.

    It covers one `Region`. Without `extras`, `parts` has only `MAX` and `SUM`.
    The cache must suit `locate_piece`. `squares` has a row for each tile's tokens.
    """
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
    # In 64 bits, a thread's addresses differ by constants, and share their registers.
    tokens = first_token.to(tl.int64) + tl.arange(0, MATMUL.tokens)
    mask = tl.arange(0, MATMUL.tokens) < count - first_token
    # Loaded only now: the matmul's loop has no registers to spare.
    by_lane = load_targets_by_lane(targets, first_token, count, MATMUL.tokens)
    inverse_temperature = tl.load(inverse_temperatures + tokens, mask, other=1.0)[:, None]
    for piece in tl.static_range(len(pieces)):
        first = first_column + piece * PIECE
        tile, exists = (first // PIECE).to(tl.int64), first < width
        z = transform(
            pieces[piece], bias, first, width, scale, softcap, inverse_temperature, CAPPED
        )
        own_parts = parts + tile * count + tokens
        if extras != 0:
            inside = tl.arange(0, PIECE) < width - first
            totals = softmax.sum_each(softmax.logit_terms(tl.where(inside[None, :], z, 0.0)), 1)
            after = own_parts + (1 + FROM_MAXIMUM) * part_stride
            softmax.store_rows(after, part_stride, mask & exists, totals)
        if holds_target(by_lane, start + first) | (first + PIECE > width):
            column = target_column(tl.load(targets + tokens, mask, other=-1) - start, first, width)
            is_target = tl.arange(0, PIECE)[None, :] == column[:, None]
            tl.store(moments + tokens, tl.sum(tl.where(is_target, z, 0.0), 1), column >= 0)
            beyond = first + tl.arange(0, PIECE)[None, :] >= width
            z = tl.where(is_target | beyond, NEVER, z)
        maximum = tl.maximum(tl.max(z, 1), LOWEST)

        # Registers are scarcer than arithmetic. So a branch works out its values anew, here times
        # `extras`, which is 1: the compiler would keep an identical one beside `z`, and spill.
        if extras != 0:
            floored = tl.maximum(tl.fma(z, extras.to(tl.float32), -maximum[:, None]), FLOOR)
            more = softmax.sum_each(softmax.terms(floored, exp(floored))[1:], 1)
            softmax.store_rows(own_parts + 2 * part_stride, part_stride, mask & exists, more)
        below = z - maximum[:, None]
        exps = exp(below)
        rows = (maximum, tl.sum(exps, 1))
        softmax.store_rows(own_parts, part_stride, mask & exists, rows)
        if (first_token < cached) | (has_squares != 0):
            if CAPPED:
                slope = softcap_slope(below + rows[0][:, None], softcap, inverse_temperature)
                exps = exp(tl.maximum(below, FLOOR)) * slope
            if has_squares != 0:
                earlier = softmax.load_rows(moments + count + tokens, count, mask, 2)
                own_z = tl.load(target_logits + tokens, mask, other=0.0)
                p = exps * _to_probability(rows, earlier, own_z)[:, None]
                sums = tl.sum(tl.where(mask[:, None], p * p, 0.0), 0)
                row = squares + first_token // MATMUL.tokens * squares_stride
                columns = first + tl.arange(0, PIECE)
                tl.store(row + columns, sums, columns < width)
            else:
                tl.store(cache_maxima + tile * cached + tokens, rows[0], (tokens < cached) & exists)
                store_piece(cache, cache_stride, exps, first_token, cached, first, width)


@triton.jit
def _accumulate(rows: tl.tuple, raised: tl.tensor, more: tl.tuple) -> tl.tuple:
    """Adds sums that are measured from `raised` to the `Moment` rows from `MAX` on, in float64.

    The result is split into sums and residuals at once, so that a slab's end rounds nothing more.
    """
    wide = ()  # type: tl.tuple
    for i in tl.static_range(SUMS):
        wide += (rows[1 + i].to(tl.float64) + rows[1 + SUMS + i],)
    wide = softmax.add(softmax.rebase(rows[0].to(tl.float64), wide, raised), more)
    sums = (raised,)  # type: tl.tuple
    residuals = ()  # type: tl.tuple
    for i in tl.static_range(SUMS):
        rounded = wide[i].to(tl.float32)
        sums += (rounded,)
        is_finite = tl.abs(rounded) < float("inf")
        residuals += (tl.where(is_finite, (wide[i] - rounded).to(tl.float32), 0.0),)
    return sums + residuals


@triton.jit
def _load_group(
    parts: tl.tensor,
    part_stride: tl.tensor,
    mask: tl.tensor,
    count: tl.tensor,
    group: tl.tensor,
    pieces: tl.tensor,
    extras: tl.tensor,
) -> tl.tuple:
    """The `Moment` rows from `MAX` on, each `[pieces of the group, tokens]`."""
    address = parts[None, :] + group[:, None].to(tl.int64) * count
    present = (group < pieces)[:, None] & mask[None, :]
    rows = (tl.load(address, present, other=LOWEST),)  # type: tl.tuple
    rows += softmax.load_rows(address + part_stride, part_stride, present, 1)
    present &= extras != 0
    return rows + softmax.load_rows(address + 2 * part_stride, part_stride, present, SUMS - 1)


@kernel()
def fold_tiles(
    moments: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.int64,
    count: tl.int32,
    pieces: tl.int32,
    extras: tl.int32,
    TOKENS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Folds `parts` into `moments`, `GROUP` pieces at a time.

    Slabs are whole groups, so the sums do not depend on their width, which follows the batch.
    That order is serial. So a program is one warp, which needs no barrier, and loads a group ahead.
    """
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    mask = tokens < count
    moments += tokens + tl.cast(count, tl.int64)
    rows = softmax.load_rows(moments, count, mask, 1 + 2 * SUMS)
    parts += tokens
    ahead = _load_group(parts, part_stride, mask, count, tl.arange(0, GROUP), pieces, extras)
    for first in range(0, pieces, GROUP):
        maxima, more = ahead[0], ahead[1:]
        group = first + GROUP + tl.arange(0, GROUP)
        ahead = _load_group(parts, part_stride, mask, count, group, pieces, extras)
        raised = tl.maximum(rows[0], tl.max(maxima, 0))
        more = softmax.sum_each(softmax.rebase(maxima, more, raised[None, :]), 0)
        rows = _accumulate(rows, raised, more)
    # Several lanes hold copies of one token. All must have read it before one overwrites it.
    tl.debug_barrier()
    softmax.store_rows(moments, count, mask, rows)
