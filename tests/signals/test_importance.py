import math

import pytest
import torch
from torch import tensor

from fastalign import adaptive_gamma
from fastalign.signals import effective_sample_size


def ess_share(log_weights):
    return 1 / log_weights.double().softmax(0).square().sum().item() / len(log_weights)


def test_effective_sample_size():
    assert effective_sample_size(tensor([1.0, 1, 2, 0]).log() + 300) == pytest.approx(16 / 6, 1e-4)
    assert effective_sample_size(tensor([0, 0, math.nan]), mask=tensor([1, 1, 0])) == 2
    assert effective_sample_size(torch.ones(0)) == 0


@pytest.mark.parametrize("count", [0, 1, 7, 100_003])
@pytest.mark.parametrize("min_ess", [0.3, 1])
def test_equal_weights_give_exactly_1(count, min_ess):
    assert adaptive_gamma(torch.full((count,), -3.3), min_ess=min_ess) == 1


def test_two_weights_by_hand():
    """`(1 + x)² / 2(1 + x²) = 0.8` at `x = 3`, so `81^γ = 3`."""
    gamma = adaptive_gamma(tensor([1.0, 81.0]).log(), min_ess=0.8)
    assert gamma.item() == pytest.approx(0.25, abs=2e-6)


@pytest.mark.parametrize("spread", [1.5, 5, 80])
@pytest.mark.parametrize("min_ess", [0.3, 0.7])
def test_it_is_the_largest_gamma_that_keeps_the_share(spread, min_ess):
    log_weights = spread * torch.randn(200, dtype=torch.float64)
    gamma = adaptive_gamma(log_weights, min_ess=min_ess, max_weight_ratio=math.inf).item()
    assert ess_share(gamma * log_weights) >= min_ess > ess_share((gamma + 1e-6) * log_weights)


@pytest.mark.parametrize("shift", [-200, 200])
def test_a_common_factor_changes_nothing(shift):
    log_weights = torch.randint(-256, 256, (50,)) / 64
    assert adaptive_gamma(log_weights + shift) == adaptive_gamma(log_weights) < 1


@pytest.mark.parametrize(
    ("weights", "expected"),
    [([1, 1, 99], 1), ([1, 1, 101], 0.5), ([1, 2, 101], 1), ([1, 1, 50, 101], 0.5)],
)
def test_a_heavy_tail_halves_the_limit(weights, expected):
    assert adaptive_gamma(tensor(weights).log(), min_ess=0.1) == expected


def test_nan_counts_only_where_live():
    log_weights = tensor([[0.0, 4.0], [math.nan, 1.0]])
    found = adaptive_gamma(log_weights, min_ess=0.8, mask=~log_weights.isnan())
    assert found == adaptive_gamma(tensor([0.0, 4.0, 1.0]), min_ess=0.8)
    assert adaptive_gamma(log_weights).isnan()


def test_bad_arguments():
    with pytest.raises(ValueError, match="min_ess must be finite and ≥ 0 and ≤ 1"):
        adaptive_gamma(torch.ones(2), min_ess=30)
    with pytest.raises(ValueError, match="max_weight_ratio must be finite and ≥ 1"):
        adaptive_gamma(torch.ones(2), max_weight_ratio=0)


@pytest.mark.parametrize("spread", [0.1, 1.05, 1.3, 3, 80])
@pytest.mark.parametrize("ratio", [2, math.inf])
def test_many_weights_give_the_gamma_of_few(spread, ratio):
    few = spread * torch.randn(500, dtype=torch.float64)
    found, expected = (adaptive_gamma(x, max_weight_ratio=ratio) for x in (few.repeat(40), few))
    assert found == expected
