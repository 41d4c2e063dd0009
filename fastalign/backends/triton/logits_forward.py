"""From logits to log-probs: one program for each position, and one pass over its row.

Loads of 16 bytes need aligned addresses, and with an odd vocabulary each row is aligned in its own
way. Yet a log-prob's bits must not depend on where its row lies. So:

- The first and last `EDGE` columns are read singly. Every aligned vector that touches the columns
  between them, the body, then lies within the row.
- The body is cut into spans of `LANES − EDGE` columns, each read through an aligned window of
  `LANES`. Column `r` of every span arrives in lane `r + skew`, where `skew` is the row's
  misalignment. The `EDGE` lanes outside the span are dropped at the end.
- Each lane keeps an online softmax of its own, so the loop needs no reduction, and a lane's result
  depends on `r` alone.
- The lanes are added exactly, so their order does not matter.
"""

from __future__ import annotations

import triton
import triton.language as tl

from fastalign.backends.interface import Logits, Stats
from fastalign.backends.triton.elementary import exp
from fastalign.backends.triton.launching import AS_WRITTEN, kernel
from fastalign.backends.triton.rows import misalignment, row_start
from fastalign.backends.triton.softmax import (
    FLOOR,
    IGNORED,
    LOWEST,
    NEVER,
    rebase,
    store_rows,
    store_stats,
)
from fastalign.backends.triton.tiles import Tiling

EDGE = tl.constexpr(16)  # a whole 32-byte sector, even in half precision
LANES = tl.constexpr(2048)
SPAN = tl.constexpr(LANES.value - EDGE.value)


@triton.jit
def _add_spans(x: tl.tensor) -> tl.tensor:
    """`[2, 2, LANES]` to `[1, 1, LANES]`. A sum of two has one order, whatever its layout."""
    return tl.sum(tl.sum(x, 0, keep_dims=True), 1, keep_dims=True)


@triton.jit
def _add_exactly(lanes: tl.tensor, used: tl.tensor, edges: tl.tensor) -> tl.tensor:
    """Multiples of 2^-32 add exactly in float64, up to a total of 2^21: any real vocabulary."""
    units = tl.sum(tl.floor(tl.where(used, lanes, 0.0) * 2.0**32 + 0.5).to(tl.float64))
    units += tl.sum(tl.floor(edges * 2.0**32 + 0.5).to(tl.float64))
    return units.to(tl.float32) * 2.0**-32


@triton.jit
def _load_z(address: tl.tensor, mask: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    z = tl.load(address, mask, other=0.0).to(tl.float32)
    if inverse_temperature is not None:
        z *= inverse_temperature
    return z


@triton.jit
def _row_moments(
    row: tl.tensor,
    column_stride: tl.tensor,
    vocabulary: tl.tensor,
    target: tl.tensor,
    inverse_temperature: tl.tensor,
    DENSE: tl.constexpr,
    EXTRAS: tl.constexpr,
) -> tl.tuple:
    """The `Moment` rows of one token. `target` is −1 if it names no column."""
    if DENSE:
        stride = 1
        skew = misalignment(row, EDGE)
        window = tl.multiple_of(row + (EDGE - skew), 16)
    else:
        stride = column_stride.to(tl.int64)
        skew = 0
        window = row + EDGE * stride
    target_z = _load_z(row + target * stride, target >= 0, inverse_temperature)
    index = tl.arange(0, 2 * EDGE)
    columns = tl.where(index < EDGE, index, vocabulary - 2 * EDGE + index)
    present = tl.where(index < EDGE, columns < vocabulary, columns >= EDGE)
    edges = _load_z(row + columns * stride, present, inverse_temperature)

    # Four spans a step: four loads in flight for each thread, and one rescale for the four.
    pair, lanes = tl.arange(0, 2), tl.arange(0, LANES)[None, None, :]
    spans = (pair[:, None, None] * 2 + pair[None, :, None]) * SPAN
    body, skipped = vocabulary - 2 * EDGE, target - EDGE
    readable = (body + skew + EDGE - 1) // EDGE * EDGE
    maxima = tl.full((1, 1, LANES), LOWEST, tl.float32)
    sums = tl.zeros_like(maxima)
    weighted, squares, totals = sums, sums, sums
    for start in tl.range(0, body, 4 * SPAN, num_stages=3):
        address = window + start * stride + spans * stride + lanes * stride
        z = _load_z(address, lanes < readable - start - spans, inverse_temperature)
        if (start + 4 * SPAN > body) | ((start <= skipped) & (skipped < start + 4 * SPAN)):
            inside = lanes < body + skew - start - spans
            if EXTRAS:
                totals += _add_spans(tl.where(inside, z, 0.0))
            z = tl.where(inside & (lanes != skipped + skew - start - spans), z, NEVER)
        elif EXTRAS:
            totals += _add_spans(z)
        raised = tl.maximum(maxima, tl.max(tl.max(z, 0, keep_dims=True), 1, keep_dims=True))
        sums, rebased, rebased_squares = rebase(maxima, sums, weighted, squares, raised)
        maxima = raised
        exps = exp(z - maxima)
        sums += _add_spans(exps)
        if EXTRAS:
            weighted = rebased + _add_spans(exps * tl.maximum(z - maxima, FLOOR))
            squares = rebased_squares + _add_spans(exps * exps)

    used = (lanes >= skew) & (lanes < skew + SPAN)
    others = tl.where(present & (columns != target), edges, NEVER)
    maximum = tl.maximum(tl.max(tl.where(used, maxima, LOWEST)), tl.max(others))
    sums, weighted, squares = rebase(maxima, sums, weighted, squares, maximum)
    edge_exps = exp(others - maximum)
    total = tl.sum(tl.where(used, totals, 0.0).to(tl.float64)) + tl.sum(edges.to(tl.float64))
    return (
        tl.where(target >= 0, target_z, float("nan")),
        maximum,
        _add_exactly(sums, used, edge_exps),
        _add_exactly(weighted, used, edge_exps * tl.maximum(others - maximum, FLOOR)),
        _add_exactly(squares, used, edge_exps * edge_exps),
        total.to(tl.float32),
    )


@kernel()
def score_logits(
    values: tl.tensor,
    batch_stride: tl.int64,
    length_stride: tl.int64,
    column_stride: tl.int64,
    length: tl.int32,
    vocabulary: tl.int32,
    shift: tl.int32,
    targets: tl.tensor,
    inverse_temperatures: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    details: tl.tensor,
    DENSE: tl.constexpr,
    EXTRAS: tl.constexpr,
) -> None:
    position, count = tl.program_id(0), tl.num_programs(0)
    logprobs, entropy, details = logprobs + position, entropy + position, details + position
    target = tl.load(targets + position)
    if target == IGNORED:
        tl.store(logprobs, 0.0)
        tl.store(entropy, 0.0)
        store_rows(details, count, None, (0.0, 0.0, 0.0, 0.0, 0.0))
    else:
        inverse_temperature = None
        if inverse_temperatures is not None:
            inverse_temperature = tl.load(inverse_temperatures + position)
        moments = _row_moments(
            row_start(values, position - shift, length, batch_stride, length_stride),
            column_stride,
            vocabulary,
            tl.where((target >= 0) & (target < vocabulary), target, -1).to(tl.int32),
            inverse_temperature,
            DENSE,
            EXTRAS,
        )
        store_stats(logprobs, entropy, details, count, None, moments, vocabulary, EXTRAS)


def forward(logits: Logits, extras: bool, tiling: Tiling) -> Stats:
    """`Backend.logits_forward`."""
    values, count = logits.values, len(logits.targets)
    stats = Stats.empty(count, values)
    score_logits[(count,)](
        values,
        *values.stride(),
        *values.shape[1:],
        logits.shift,
        logits.targets,
        logits.inverse_temperature,
        *stats,
        DENSE=values.stride(2) == 1,
        EXTRAS=extras,
        num_warps=tiling.row_warps,
        **AS_WRITTEN,
    )
    return stats
