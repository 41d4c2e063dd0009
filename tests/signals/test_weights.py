import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from fastalign import signals
from fastalign.signals.sample import Sample

MASK = tensor([[1, 1, 0], [1, 1, 1]])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [[2, 2, 0], [0, 0, 0]]),
        ({"mode": "truncate"}, [[2, 2, 0], [3, 3, 3]]),
        ({"max_weight": None}, [[2, 2, 0], [5, 5, 5]]),
        ({"level": "token", "min_weight": 0.6}, [[0, 0, 0], [2, 1, 2.5]]),
        ({"level": "token", "mode": "truncate", "min_weight": 0.6}, [[3, 0.6, 0], [2, 1, 2.5]]),
    ],
)
def test_sampler_correction(options, expected):
    sampler = -tensor([[4, 0.5, 9], [2, math.nan, 2.5]]).log()
    old = torch.zeros(2, 3).masked_fill(MASK == 0, math.nan)
    assert_close(
        signals.sampler_correction(old, sampler, MASK, **options), tensor(expected).float()
    )
    flat = (x.flatten() for x in (old, sampler, MASK))
    packed = signals.sampler_correction(*flat, cu_seqlens=tensor([0, 2, 6]), **options)
    assert_close(packed, tensor(expected).float().flatten())


@pytest.mark.parametrize("top", [0.01, 0.2, 0.5, 1])
def test_high_entropy_mask(top):
    entropy, mask = torch.rand(5, 9), torch.rand(5, 9) < 0.6
    expected = mask & (entropy >= entropy[mask].quantile(1 - top))
    found = signals.high_entropy_mask(entropy.masked_fill(~mask, math.nan), mask, top=top)
    assert torch.equal(found, expected.float())


def test_high_entropy_mask_with_ties_and_with_nothing_live():
    assert torch.equal(signals.high_entropy_mask(torch.full((2, 3), 0.3), MASK), MASK.float())
    assert not signals.high_entropy_mask(torch.ones(2, 3), MASK * 0).any()


def test_off_policy_mask():
    logprobs, sampler = -torch.ones(2, 3), tensor([[0, -0.5, -9], [0, -1, math.nan]])

    def kept(advantages, threshold):
        arguments = (logprobs, sampler, tensor(advantages), MASK)
        return signals.off_policy_mask(*arguments, threshold=threshold).tolist()

    assert kept([-1, -1], 0.75) == MASK.tolist()
    assert kept([-1, -1], 0.5) == [[0, 0, 0], [1, 1, 1]]
    assert kept([0, -1], 0.1) == [[1, 1, 0], [0, 0, 0]]
    assert kept([[1, -1, 1], [-1, 1, 1]], 0.1) == [[1, 0, 0], [0, 1, 1]]


def test_bad_arguments():
    ones = torch.ones(2, 3)
    with pytest.raises(ValueError, match="max_weight must be finite and > 4"):
        signals.sampler_correction(ones, ones, MASK, min_weight=4)
    with pytest.raises(ValueError, match="top must be finite and > 0 and ≤ 1"):
        signals.high_entropy_mask(ones, MASK, top=20)


def test_a_quantile_is_placed_beyond_float32s_integers():
    sample = Sample(torch.arange(8.0), torch.ones(8, dtype=torch.bool), None)
    # The counts of a large process group, without its values.
    sample._group, sample.count = object(), tensor(2**26 + 4)
    sample._select = lambda _, ranks: (ranks - 2**25).float()
    assert [x.item() for x in sample.around_quantile(0.5)] == [1, 2, 0.5]
