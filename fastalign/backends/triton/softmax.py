"""The per-token end of the softmax. `backends/moments.py` states the same algebra in PyTorch.

`tl.max` and `tl.maximum` drop a NaN. It still reaches the results, through its exponential.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastalign.backends import interface
from fastalign.backends.interface import Stats
from fastalign.backends.triton.elementary import at_least, exp, log1p
from fastalign.backends.triton.launching import AS_WRITTEN, blocks, kernel

IGNORED = tl.constexpr(interface.IGNORED)
FLOOR = tl.constexpr(interface.FLOOR)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
NEVER = tl.constexpr(-torch.inf)  # the logit of a column that is left out

_TOKENS = 128


@triton.jit
def load_rows(
    first: tl.tensor, stride: tl.tensor, mask: tl.tensor, count: tl.constexpr
) -> tl.tuple:
    """The entries at `first` in `count` rows of an array, in the order of the rows' enum."""
    rows = ()  # type: tl.tuple
    for row in tl.static_range(count):
        rows += (tl.load(first + tl.cast(stride, tl.int64) * row, mask, other=0.0),)
    return rows


@triton.jit
def store_rows(first: tl.tensor, stride: tl.tensor, mask: tl.tensor, rows: tl.tuple) -> None:
    for row in tl.static_range(len(rows)):
        tl.store(first + tl.cast(stride, tl.int64) * row, rows[row], mask)


@triton.jit
def rebase(
    maximum: tl.tensor, sums: tl.tensor, weighted: tl.tensor, squares: tl.tensor, to: tl.tensor
) -> tl.tuple:
    """The three sums, measured from a maximum that is no smaller."""
    drop = tl.maximum(maximum - to, FLOOR)
    factor = exp(drop)
    return factor * sums, factor * (weighted + drop * sums), factor * factor * squares


@triton.jit
def store_stats(
    logprobs: tl.tensor,
    entropy: tl.tensor,
    details: tl.tensor,
    count: tl.tensor,
    mask: tl.tensor,
    moments: tl.tuple,
    vocabulary: tl.tensor,
    extras: tl.tensor,
) -> None:
    """Puts the target back into the `Moment` rows, and writes the results."""
    target, others_max, sums, weighted, squares, total = moments
    maximum = at_least(target, others_max)
    sums, weighted, squares = rebase(others_max, sums, weighted, squares, maximum)
    target_drop = at_least(target - maximum, FLOOR)
    target_exp = exp(target_drop)
    is_top1 = target >= others_max
    log_sum = tl.where(is_top1, log1p(sums + (target_exp - 1)), tl.log(sums + target_exp))
    tl.store(logprobs, (target - maximum) - log_sum, mask)

    mean_drop = (weighted + target_exp * target_drop) / (sums + target_exp)
    tl.store(entropy, tl.where(extras, log_sum - mean_drop, 0.0), mask)
    mean_logit = tl.where(extras, total / vocabulary, 0.0)
    log_sum_sq = tl.where(extras, tl.log(squares + target_exp * target_exp) - 2 * log_sum, 0.0)
    top1 = tl.where(is_top1 & extras, 1.0, 0.0)
    store_rows(details, count, mask, (maximum, log_sum, mean_logit, top1, log_sum_sq))


@kernel()
def finish_moments(
    moments: tl.tensor,
    logprobs: tl.tensor,
    entropy: tl.tensor,
    details: tl.tensor,
    count: tl.int32,
    vocabulary: tl.int32,
    extras: tl.int32,
    TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    mask = tokens < count
    store_stats(
        logprobs + tokens,
        entropy + tokens,
        details + tokens,
        count,
        mask,
        load_rows(moments + tokens, count, mask, 6),
        vocabulary,
        extras != 0,
    )


def finish(moments: Tensor, vocabulary: int, extras: bool) -> Stats:
    """`Backend.finish`."""
    count = moments.shape[1]
    stats = Stats.empty(count, moments)
    finish_moments[(blocks(count, _TOKENS),)](
        moments, *stats, count, vocabulary, int(extras), _TOKENS, **AS_WRITTEN
    )
    return stats
