import math

import pytest
import torch
from torch.testing import assert_close

import fastalign as fa
from tests.losses.cases import POLICY, draw
from tests.losses.test_policy import run, with_ratios

RATIOS = [[0.25, 1.0], [2.0, 2.0], [1.0, 16.0]]  # the sequences' weights are 1/4, 4 and 16


def applied(ratios=RATIOS, **options):
    """The weight that each token's gradient got, and the metrics."""
    advantages = [-1.0] * len(ratios)
    _, metrics, gradient = with_ratios(
        ratios, advantages, fa.is_reshape_loss, normalizer=1, **options
    )
    return gradient, {name: value.item() for name, value in metrics.items()}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 2, 4]),
        ({"gamma": 0}, [1, 1, 1]),
        ({"gamma": torch.tensor(1.0)}, [0.25, 4, 16]),
        ({"max_weight": 9}, [0.5, 2, 3]),
        ({"max_weight_quantile": 0.75}, [0.5, 2, 10**0.5]),
        ({"max_weight": 9, "self_normalize": True}, [3 / 11, 12 / 11, 18 / 11]),
    ],
)
def test_sequence_weights(options, expected):
    assert_close(applied(**options)[0], torch.tensor(expected).float()[:, None].expand(3, 2))


def test_token_weights():
    expected = torch.tensor([[0.5, 1], [2**0.5, 2**0.5], [1, 3]])
    assert_close(applied(level="token", max_weight=9)[0], expected)


def test_default_aggregations():
    policy = torch.tensor([[-1.0, -2.0, -3.0], [-4.0, -5.0, -6.0]])
    for level, expected in (("sequence", 21 / 2), ("token", 21 / 6)):
        assert (
            run(fa.is_reshape_loss, policy, [1, 1], old_logprobs=policy, level=level)[0] == expected
        )


def test_diagnostics():
    _, metrics = applied(max_weight=9, max_weight_ratio=3.9)
    expected = {
        "is/gamma": 0.5,
        "is/ess": 5.5**2 / 13.25 / 3,
        "is/heavy_tail": 1,
        "is/chi2": 3 * (1 / 16 + 16 + 256) / 20.25**2 - 1,
        "is/second_moment": 13.25 / 3,
        "is/clip_ratio": 1 / 3,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert applied(max_weight_ratio=4.1)[1]["is/heavy_tail"] == 0


def test_adaptive_gamma_is_the_signal_of_that_name():
    weights = torch.tensor(RATIOS).prod(1)
    gamma = fa.adaptive_gamma(weights.log(), min_ess=0.8)
    gradient, metrics = applied(gamma="adaptive", min_ess=0.8)
    assert 0 < gamma < 1
    assert (metrics["is/gamma"], metrics["is/ess"]) == pytest.approx((gamma.item(), 0.8), abs=1e-5)
    assert_close(gradient[:, 0], weights**gamma)


@pytest.mark.parametrize("shift", [-200, 200])
def test_self_normalized_weights_ignore_a_common_factor(shift):
    data = draw()[0].to(torch.float64)
    options = {"gamma": "adaptive", "min_ess": 0.9, "max_weight_quantile": 0.9}
    moved = POLICY["is_token"].run(data, old_logprobs=data.other + shift, **options)
    assert_close(moved[2], POLICY["is_token"].run(data, **options)[2])


@pytest.mark.parametrize("gamma", [0, 0.5, "adaptive"])
def test_a_sample_that_the_old_policy_could_not_draw_stays_finite(gamma):
    gradient, metrics = applied([[1.0], [math.inf]], gamma=gamma, max_weight=4)
    assert gradient.flatten().tolist() == pytest.approx([1, 4 ** metrics["is/gamma"]])


@pytest.mark.parametrize(
    ("behaviour", "gamma", "expected"),
    [
        ([0, 1, 2], 0.0, [0.186, 0.307, 0.507]),
        ([0, 1, 2], 0.5, [0.090, 0.245, 0.665]),
        ([0, 0, 0, 0, 0, 1, 1, 1, 2, 2], 0.75, [0.037, 0.163, 0.801]),
    ],
)
def test_a_tabular_policy_reaches_the_fixed_point(behaviour, gamma, expected):
    """`π ∝ μ φ^(1 / (1 − γ))`, from a batch in which each action has its exact share of `μ`."""
    actions = torch.tensor(behaviour)
    mu, phi = (
        actions.bincount() / len(actions),
        fa.transform_rewards(torch.tensor([[0, 0.5, 1]]))[0],
    )
    table = torch.zeros(3, requires_grad=True)
    optimizer = torch.optim.SGD([table], lr=8 if gamma else 5, momentum=0.6)
    for _ in range(80):
        optimizer.zero_grad()
        fa.is_reshape_loss(
            table.expand(len(actions), 1, 3),
            actions[:, None],
            phi[actions],
            old_logprobs=mu.log()[actions],
            gamma=gamma,
        ).loss.backward()
        optimizer.step()
    closed_form = mu * phi ** (1 / (1 - gamma))
    assert_close(table.softmax(0), closed_form / closed_form.sum(), rtol=0, atol=1e-4)
    assert table.softmax(0).tolist() == pytest.approx(expected, abs=6e-4)
