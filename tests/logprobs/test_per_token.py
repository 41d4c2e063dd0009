"""The `cpu` backend's steps around the kernels, on values that the suite does not reach."""

import math

import pytest
import torch

from fastalign.backends.cpu import CpuBackend
from fastalign.backends.interface import IGNORED, GradOutputs
from fastalign.backends.per_token import PerToken
from fastalign.backends.registry import per_token


@pytest.fixture
def native():
    steps = per_token("auto", torch.zeros(1))
    assert isinstance(steps, CpuBackend)
    return steps


@pytest.mark.parametrize(
    "targets", [[4, 2, 9], [IGNORED, 7, IGNORED, 3], [IGNORED], [-1, IGNORED, 2**40], [-3, -2]]
)
def test_labels(native, targets):
    targets = torch.tensor(targets)
    assert native.label_range(targets) == PerToken().label_range(targets)
    torch.testing.assert_close(native.live_rows(targets), PerToken().live_rows(targets))


@pytest.mark.parametrize("targets", [None, torch.tensor([1, 1, 1, IGNORED, 1, 1])])
@pytest.mark.parametrize("by_entropy", [None, torch.tensor([0, 0, 0, 1, 2.0, 0])])
def test_active_positions(native, targets, by_entropy):
    grad_outputs = GradOutputs(torch.tensor([-0.0, math.nan, 1e-40, 1, 0, -2]), by_entropy)
    expected = PerToken().active(targets, grad_outputs)
    torch.testing.assert_close(native.active(targets, grad_outputs), expected)


def test_the_means_of_many_pairs(native):
    terms, derivative = 100 + torch.randn(9, 5001), torch.randn(7)
    wide = derivative.double()
    exact = (*PerToken().average_pairs(terms.double(), wide), wide)
    found = (*native.average_pairs(terms, derivative), derivative)
    torch.testing.assert_close(found, [x.float() for x in exact])
