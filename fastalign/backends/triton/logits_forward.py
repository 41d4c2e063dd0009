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
from fastalign.backends.triton import softmax
from fastalign.backends.triton.elementary import exp
from fastalign.backends.triton.launching import AS_WRITTEN, kernel
from fastalign.backends.triton.rows import misalignment, row_start
from fastalign.backends.triton.softmax import FLOOR, FROM_MAXIMUM, IGNORED, LOWEST, NEVER, SUMS
from fastalign.backends.triton.tiles import Tiling

EDGE = tl.constexpr(16)  # a whole 32-byte sector, even in half precision
LANES = tl.constexpr(2048)
SPAN = tl.constexpr(LANES.value - EDGE.value)


@triton.jit
def _add_spans(rows: tl.tuple) -> tl.tuple:
    """`[2, 2, LANES]` to `[1, 1, LANES]`. A sum of two has one order, whatever its layout."""
    return softmax.sum_each(softmax.sum_each(rows, 0, True), 1, True)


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
    sums = softmax.repeat(tl.zeros_like(maxima), FROM_MAXIMUM)
    totals = softmax.repeat(tl.zeros_like(maxima), SUMS - FROM_MAXIMUM)
    for start in tl.range(0, body, 4 * SPAN, num_stages=3):
        address = window + start * stride + spans * stride + lanes * stride
        z = _load_z(address, lanes < readable - start - spans, inverse_temperature)
        if (start + 4 * SPAN > body) | ((start <= skipped) & (skipped < start + 4 * SPAN)):
            inside = lanes < body + skew - start - spans
            if EXTRAS:
                of_logits = softmax.logit_terms(tl.where(inside, z, 0.0))
                totals = softmax.add(totals, _add_spans(of_logits))
            z = tl.where(inside & (lanes != skipped + skew - start - spans), z, NEVER)
        elif EXTRAS:
            totals = softmax.add(totals, _add_spans(softmax.logit_terms(z)))
        raised = tl.maximum(maxima, tl.max(tl.max(z, 0, keep_dims=True), 1, keep_dims=True))
        more = _add_spans(softmax.terms(tl.maximum(z - raised, FLOOR), exp(z - raised)))
        sums = softmax.add(softmax.rebase(maxima, sums, raised), more if EXTRAS else more[:1])
        maxima = raised

    used = (lanes >= skew) & (lanes < skew + SPAN)
    others = tl.where(present & (columns != target), edges, NEVER)
    maximum = tl.maximum(tl.max(tl.where(used, maxima, LOWEST)), tl.max(others))
    sums = softmax.rebase(maxima, sums, maximum)
    of_edges = softmax.terms(tl.maximum(others - maximum, FLOOR), exp(others - maximum))
    rows = (tl.where(target >= 0, target_z, float("nan")), maximum)  # type: tl.tuple
    for i in tl.static_range(FROM_MAXIMUM):
        rows += (_add_exactly(sums[i], used, of_edges[i]),)
    for i in tl.static_range(len(totals)):
        total = tl.sum(tl.where(used, totals[i], 0.0).to(tl.float64))
        rows += ((total + tl.sum(softmax.logit_terms(edges)[i].to(tl.float64))).to(tl.float32),)
    return rows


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
    target = tl.load(targets + position)
    rows = softmax.repeat(tl.zeros((), tl.float32), 3 + SUMS)
    if target != IGNORED:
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
        rows = softmax.finish_rows(moments, vocabulary, EXTRAS)
    tl.store(logprobs + position, rows[0])
    tl.store(entropy + position, rows[1])
    softmax.store_rows(details + position, count, None, rows[2:])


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
