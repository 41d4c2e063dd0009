"""From logits to log-probs: one program for each position, and one pass over its row.

Loads of 16 bytes need aligned addresses, and with an odd vocabulary each row is aligned in its own
way. Yet a log-prob's bits must not depend on where its row lies. So:

- The first and last `EDGE` columns are read singly. Every aligned vector that touches the columns
  between them, the body, then lies within the row.
- The body is cut into spans of `LANES − EDGE` columns, each read through an aligned window of
  `LANES`. Column `r` of every span arrives in lane `r + skew`, where `skew` is the row's
  misalignment. The `EDGE` lanes outside the span are dropped at the end.
- Each lane keeps an online softmax of its own, so the loop has no barrier, and a lane's result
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
    """`[2, 2, LANES]` to `[LANES]`. A sum of two has one order, whatever layout it is given."""
    return tl.sum(tl.sum(x, 0), 0)


@triton.jit
def _add_lanes(x: tl.tensor, used: tl.tensor) -> tl.tensor:
    """Multiples of 2^-32 add exactly in float64, up to a total of 2^21: any real vocabulary."""
    units = tl.floor(tl.where(used, x, 0.0) * 2.0**32 + 0.5)
    return tl.sum(units.to(tl.float64), 0).to(tl.float32) * 2.0**-32


@triton.jit
def _load_z(
    address: tl.tensor, mask: tl.tensor, inverse_temperature: tl.tensor
) -> tl.tensor:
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

    # The first lanes of the span start from one column of the edges each.
    lanes = tl.arange(0, LANES)
    residues = lanes - skew
    columns = tl.where(residues < EDGE, residues, vocabulary - 2 * EDGE + residues)
    mask = (columns >= tl.where(residues < EDGE, 0, EDGE)) & (columns < vocabulary)
    total = _load_z(row + columns * stride, mask, inverse_temperature)
    edge = tl.where(mask & (columns != target), total, NEVER)
    maxima = tl.maximum(edge, LOWEST)
    sums = exp(edge - maxima)
    squares = sums
    weighted = tl.zeros_like(sums)

    # Four spans a step: four loads in flight for each thread, and one rescale for the four.
    pair, across = tl.arange(0, 2), lanes[None, None, :]
    spans = (pair[:, None, None] * 2 + pair[None, :, None]) * SPAN
    body, skipped = vocabulary - 2 * EDGE, target - EDGE
    readable = (body + skew + EDGE - 1) // EDGE * EDGE
    for start in tl.range(0, body, 4 * SPAN, num_stages=3):
        address = window + start * stride + spans * stride + across * stride
        z = _load_z(address, across < readable - start - spans, inverse_temperature)
        if (start + 4 * SPAN > body) | ((start <= skipped) & (skipped < start + 4 * SPAN)):
            inside = across < body + skew - start - spans
            if EXTRAS:
                total += _add_spans(tl.where(inside, z, 0.0))
            z = tl.where(inside & (across != skipped + skew - start - spans), z, NEVER)
        elif EXTRAS:
            total += _add_spans(z)
        raised = tl.maximum(maxima, tl.max(tl.max(z, 0), 0))
        sums, rebased, rebased_squares = rebase(maxima, sums, weighted, squares, raised)
        maxima = raised
        below = z - maxima[None, None, :]
        exps = exp(below)
        sums += _add_spans(exps)
        if EXTRAS:
            weighted = rebased + _add_spans(exps * tl.maximum(below, FLOOR))
            squares = rebased_squares + _add_spans(exps * exps)

    used = (residues >= 0) & (residues < SPAN)
    maximum = tl.max(tl.where(used, maxima, LOWEST), 0)
    sums, weighted, squares = rebase(maxima, sums, weighted, squares, maximum)
    return (
        tl.where(target >= 0, target_z, float("nan")),
        maximum,
        _add_lanes(sums, used),
        _add_lanes(weighted, used),
        _add_lanes(squares, used),
        tl.sum(tl.where(used, total, 0.0).to(tl.float64), 0).to(tl.float32),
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
