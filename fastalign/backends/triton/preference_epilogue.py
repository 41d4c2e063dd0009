"""The twin of `csrc/common/preference_epilogue.h`, with one program for each pair."""

from __future__ import annotations

import triton
import triton.language as tl

from fastalign.backends.preference_epilogue import (
    BetaMode,
    Link,
    PairResults,
    Pairs,
    PreferenceOptions,
)
from fastalign.backends.triton.elementary import at_least, expm1, log_sigmoid, sigmoid
from fastalign.backends.triton.launching import AS_WRITTEN, kernel
from fastalign.backends.triton.rows import sequence_bounds
from fastalign.backends.triton.softmax import store_rows

_BLOCK = tl.constexpr(1024)
_HINGE = tl.constexpr(Link.HINGE.value)
_IPO = tl.constexpr(Link.IPO.value)
_ROBUST = tl.constexpr(Link.ROBUST.value)
_GIVEN = tl.constexpr(BetaMode.GIVEN.value)
_ABSOLUTE_MARGIN = tl.constexpr(BetaMode.ABSOLUTE_MARGIN.value)


@triton.jit
def _sequence_sums(
    policy: tl.tensor,
    reference: tl.tensor,
    live: tl.tensor,
    sequence: tl.tensor,
    bounds: tl.tuple,
    PER_TOKEN: tl.constexpr,
) -> tl.tuple:
    """The sums of the log-probs, of the log-ratios and of 1 over the live tokens."""
    logprobs = tl.zeros((_BLOCK,), tl.float64)  # a lane may add hundreds of tokens
    ratios, lengths = logprobs, tl.zeros((_BLOCK,), tl.float32)
    for start in range(bounds[0], bounds[1], _BLOCK):
        positions = start + tl.arange(0, _BLOCK)
        mask = tl.load(live + positions, positions < bounds[1], other=0) != 0
        logprob = tl.load(policy + positions, mask, other=0.0)
        logprobs += logprob
        lengths += mask.to(tl.float32)
        if PER_TOKEN:
            ratios += logprob - tl.load(reference + positions, mask, other=0.0)
    total, length = tl.sum(logprobs, 0).to(tl.float32), tl.sum(lengths, 0)
    if PER_TOKEN:
        ratio = tl.sum(ratios, 0).to(tl.float32)
    else:
        ratio = total - tl.load(reference + sequence, length > 0, other=0.0)
    return total, ratio, length


@triton.jit
def _spread(out: tl.tensor, live: tl.tensor, bounds: tl.tuple, value: tl.tensor) -> None:
    for start in range(bounds[0], bounds[1], _BLOCK):
        positions = start + tl.arange(0, _BLOCK)
        inside = positions < bounds[1]
        mask = tl.load(live + positions, inside, other=0) != 0
        tl.store(out + positions, tl.where(mask, value, 0.0), inside)


@kernel()
def finish_pairs(
    policy: tl.tensor,
    reference: tl.tensor,
    live: tl.tensor,
    offsets: tl.tensor,
    per_pair: tl.tensor,
    length: tl.int32,
    terms: tl.tensor,
    derivative: tl.tensor,
    link: tl.int32,
    beta_mode: tl.int32,
    base: tl.float32,
    w: tl.float32,
    k: tl.float32,
    smoothing: tl.float32,
    PER_TOKEN: tl.constexpr,
) -> None:
    pair, count = tl.program_id(0), tl.num_programs(0)
    chosen = sequence_bounds(offsets, pair, length)
    rejected = sequence_bounds(offsets, count + pair, length)
    chosen_logprob, chosen_ratio, chosen_length = _sequence_sums(
        policy, reference, live, pair, chosen, PER_TOKEN
    )
    rejected_logprob, rejected_ratio, rejected_length = _sequence_sums(
        policy, reference, live, count + pair, rejected, PER_TOKEN
    )
    is_empty = chosen_length + rejected_length == 0

    beta, negative = base, 0.0
    if per_pair is not None:
        given = tl.load(per_pair + pair)
        margin = tl.where(beta_mode == _ABSOLUTE_MARGIN, tl.abs(given), at_least(given, 0.0))
        beta = tl.where(beta_mode == _GIVEN, given, base * (1 - w * expm1(-k * margin)))
        negative = tl.where(given < 0, 1.0, 0.0)
    z = beta * (chosen_ratio - rejected_ratio)

    if link == _IPO:
        chosen_length = tl.maximum(chosen_length, 1.0)
        rejected_length = tl.maximum(rejected_length, 1.0)
        miss = chosen_ratio / chosen_length - rejected_ratio / rejected_length - 0.5 / beta
        loss = miss * miss
        by_chosen, by_rejected = 2 * miss / chosen_length, -2 * miss / rejected_length
    else:
        if link == _HINGE:
            loss = at_least(1 - z, 0.0)
            slope = tl.where(loss > 0, -1.0, loss)  # 0, or the NaN
        else:
            # Both links are −keep · log σ(z) − flip · log σ(−z).
            divisor = tl.where(link == _ROBUST, 1 - 2 * smoothing, 1.0)
            keep = (1 - smoothing) / divisor
            flip = tl.where(link == _ROBUST, -smoothing, smoothing) / divisor
            loss = -keep * log_sigmoid(z) - tl.where(smoothing > 0, flip * log_sigmoid(-z), 0.0)
            slope = flip * sigmoid(z) - keep * sigmoid(-z)
        by_chosen, by_rejected = slope * beta, -slope * beta

    rows = (
        tl.where(is_empty, 0.0, loss),
        beta * chosen_ratio,
        beta * rejected_ratio,
        z,
        tl.where(z > 0, 1.0, 0.0),
        chosen_logprob,
        rejected_logprob,
        beta,
        negative,
    )
    store_rows(terms + pair, count, None, rows)
    _spread(derivative, live, chosen, by_chosen)
    _spread(derivative, live, rejected, by_rejected)


def preference_epilogue(pairs: Pairs, options: PreferenceOptions, out: PairResults) -> None:
    """`PreferenceEpilogue.preference_epilogue`."""
    arguments = pairs._asdict() | options._asdict() | {"terms": out[0], "derivative": out[1]}
    count, arguments["PER_TOKEN"] = (
        arguments.pop("pair_count"),
        arguments.pop("per_token_reference"),
    )
    finish_pairs[(count,)](length=len(pairs.policy) // (2 * count), **arguments, **AS_WRITTEN)
