"""Which columns a shortlist keeps.

Column `v` of `G` has a norm of at most `c_v`. Kept with probability `q_v` and divided by it, the
column is unbiased, with an expected squared error of at most `(1 / q_v − 1) c_v²`. For a given sum
of those, `q_v = min(1, c_v / t)` keeps the fewest, and the sum is then `Σ c_v · max(t − c_v, 0)`.
"""

from __future__ import annotations

import torch
from torch import Tensor

# `log₂ t` is bisected within [−32, 0], to 2%. A kept entry of `G / q` is at most `t`, so with
# `t ≤ 1` none is larger than the largest coefficient, and float16 overflows no sooner than it did.
_LOG_RANGE, _STEPS = 32, 10

# A draw has this many values, and every `q` is a multiple of one over it, which float32 holds.
_OUTCOMES = 2**24


def keep_probabilities(bounds: Tensor, always: Tensor, budget: Tensor) -> Tensor:
    """`q`, for the largest `t` whose error stays within `budget`, and 1 where `always` holds.

    Args:
        bounds: `c`, of any shape, for a largest coefficient of 1.
    """
    bounds, scratch = bounds.masked_fill(always, 0).reshape(-1), bounds.new_empty(bounds.numel())
    t = budget.new_full((), 2.0**-_LOG_RANGE)
    for step in range(1, _STEPS + 1):
        larger = t * 2 ** (_LOG_RANGE / 2**step)
        error = torch.sub(larger, bounds, out=scratch).clamp_(min=0).mul_(bounds).sum()
        t = torch.where(error <= budget, larger, t)
    odds = (bounds * (_OUTCOMES / t)).ceil_().clamp_(1, _OUTCOMES).div_(_OUTCOMES)
    # If even the smallest `t` is too large, as with a budget of 0, every column is kept.
    return torch.where(always | (t == 2.0**-_LOG_RANGE), 1, odds.view(always.shape))


def draw(odds: Tensor, first_column: int, logprobs: Tensor) -> Tensor:
    """Bool `[runs, columns]`, true with the probabilities `odds`.

    It advances no generator: it hashes the seed, the run, the column's place in the whole
    vocabulary and the call's log-probs, which change as the model learns.
    """
    runs, columns = (torch.arange(size, device=odds.device) for size in odds.shape)
    places = torch.arange(len(logprobs), device=odds.device)
    checksum = _mix(logprobs.float().view(torch.int32) + (places << 32)).sum()
    key = _mix(_mix(checksum ^ _signed(torch.initial_seed())) + runs)
    hashed = _mix(key[:, None] + (columns + first_column) * _signed(0x9E3779B97F4A7C15))
    return hashed.bitwise_and_(_OUTCOMES - 1) < odds * _OUTCOMES


def _signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's finalizer, in which each bit of the input flips half of the output's."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        # torch's shift keeps the sign, and its products wrap around.
        unsigned = (values >> shift).bitwise_and_(2 ** (64 - shift) - 1)
        values = unsigned.bitwise_xor_(values).mul_(_signed(factor))
    return values
