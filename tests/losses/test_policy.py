"""The policy losses' values by hand."""

import math
from functools import partial

import pytest
import torch
from pytest import approx  # noqa: PT013
from torch.testing import assert_close

import fastalign as fa
from tests.losses.cases import POLICY, draw, each


def grpo(loss_type, **options):
    return partial(fa.grpo_loss, loss_type=loss_type, **options)


def run(loss, policy, advantages, labels=None, **options):
    """The loss, its metrics and its gradient, from nested lists or tensors of log-probs."""
    options = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in options.items()}
    policy = torch.as_tensor(policy).clone().requires_grad_()
    labels = torch.zeros_like(policy, dtype=torch.long) if labels is None else labels
    total, metrics = loss(policy, torch.as_tensor(labels), torch.as_tensor(advantages), **options)
    return total.item(), metrics, torch.autograd.grad(total, policy)[0]


def with_ratios(ratios, advantages, loss=fa.ppo_loss, **options):
    old = -1 - torch.tensor(ratios).log()
    return run(loss, torch.full_like(old, -1), advantages, old_logprobs=old, **options)


def test_the_clip_binds_only_where_the_advantage_pushes():
    ratios, advantages = [[0.5, 1.1, 2.0, 4.0]] * 2, [1.0, -1.0]
    options = {"epsilon_high": 0.3, "dual_clip": 3.0, "normalizer": 1}
    loss, metrics, gradient = with_ratios(ratios, advantages, **options)
    assert loss == approx(-(0.5 + 1.1 + 1.3 + 1.3) + (0.8 + 1.1 + 2 + 3))
    assert_close(gradient, torch.tensor([[-0.5, -1.1, 0, 0], [0, 1.1, 2, 0]]))
    assert metrics["policy_loss"] == approx(loss / 8)
    shares = {"low_mean": 1, "high_mean": 2, "region_mean": 3, "dual_mean": 1, "high_max": 4}
    assert {name: 8 * metrics[f"clip_ratio/{name}"].item() for name in shares} == shares


def test_gspo_clips_the_geometric_mean():
    loss, metrics, gradient = with_ratios(
        [[0.55, 2.2], [1.0, 4.0]], [1.0, 1.0], grpo("gspo"), normalizer=1
    )
    assert loss == approx(-1.1 - 1.2)
    assert_close(gradient, torch.tensor([[-0.55, -0.55], [0, 0]]))
    assert metrics["clip_ratio/high_mean"] == 0.5


@pytest.mark.parametrize("name", ["gspo", "gspo_token", "luspo", "gmpo", "sapo"])
def test_with_a_shared_ratio_each_token_keeps_its_own_gradient(name):
    loss = grpo(name, level="sequence", aggregation="sequence_mean")
    assert with_ratios([[1.0, 1.0]], [[1.0, -1.0]], loss)[2][0].tolist() == approx([-0.5, 0.5])
    assert with_ratios([[1.0, 1.0]], [1.0], loss, weights=[[1.0, 0]])[2].tolist() == [[-0.5, 0]]
    ratios = [[0.55, 2.2], [1.0, 4.0]]
    each = with_ratios(ratios, [1.0, 1.0], loss, weights=torch.ones(2, 2))
    assert_close(each, with_ratios(ratios, [1.0, 1.0], loss))


@pytest.mark.parametrize("padding", [0, 12])
def test_dr_grpo_does_not_depend_on_padding(padding):
    arguments = (-torch.ones(1, 4 + padding), [1.0], [[0] * 4 + [-100] * padding])
    with pytest.raises(ValueError, match="Pass max_completion_length"):
        run(fa.grpo_loss, *arguments, loss_type="dr_grpo")
    for length in ({"max_completion_length": 4}, {"normalizer": 4}):
        loss, metrics, _ = run(fa.grpo_loss, *arguments, loss_type="dr_grpo", **length)
        assert loss == metrics["policy_loss"] == -1


def test_cispo_caps_the_weight_at_5_and_keeps_the_gradient():
    _, metrics, gradient = with_ratios([[2.0, 9.0]], [1.0], grpo("cispo"))
    assert_close(gradient, torch.tensor([[-1.0, -2.5]]))
    assert metrics["cispo_clip_ratio"] == 0.5


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"aggregation": "token_mean"}, 7 / 4),
        ({"aggregation": "sequence_mean"}, (4 + 1 + 0) / 3),
        ({"aggregation": "sequence_sum"}, (4 + 3 + 0) / 3),
        ({"loss_type": "dr_grpo", "max_completion_length": 3}, 7 / 9),
        ({"loss_type": "dr_grpo", "normalizer": 3 * 10}, 7 / 30),
    ],
)
def test_aggregations(options, expected):
    labels = [[0, -100, -100], [0, 0, 0], [-100, -100, -100]]
    loss, _, _ = run(fa.grpo_loss, -torch.ones(3, 3), [-4.0, -1.0, -9.0], labels, **options)
    assert loss == approx(expected)


@pytest.mark.parametrize(
    ("estimator", "value", "slope"),
    [("k1", -math.log(2), 1), ("k2", 0.240227, -math.log(2)), ("k3", 0.306853, -1)],
)
def test_kl_estimators(estimator, value, slope):
    """The reference is twice as likely; weights do not touch the term."""
    options = {"reference": [[math.log(2) - 1]], "kl_coef": 0.5, "kl_estimator": estimator}
    loss, metrics, gradient = with_ratios([[3.0]], [1.0], weights=[0], **options)
    assert (loss, metrics["kl"], gradient.item()) == approx((value / 2, value, slope / 2), 1e-5)
    loss, _, gradient = with_ratios([[3.0]], [0.0], kl_ratio_correction=True, **options)
    through_ratio = 0 if estimator == "k2" else value
    assert (loss, gradient.item()) == approx((1.5 * value, 1.5 * (through_ratio + slope)), 1e-5)


def test_entropy_is_a_bonus():
    logits = torch.tensor([[[0.0, math.log(3)]]])
    loss, metrics, gradient = run(fa.reinforce_loss, logits, [0.0], [[0]], entropy_coef=2.0)
    assert (loss, metrics["entropy"]) == approx((-2 * 0.562335, 0.562335), 1e-5)
    assert gradient.flatten().tolist() == approx([-0.411980, 0.411980], 1e-5)


def test_an_entropy_that_is_only_logged_gets_no_gradient():
    logprobs, entropy = (torch.full((1, 2), x, requires_grad=True) for x in (-1.0, 0.5))
    loss, metrics = fa.grpo_loss(
        fa.TokenStats(logprobs, entropy), torch.zeros(1, 2).long(), torch.ones(1)
    )
    loss.backward()
    assert metrics["entropy"] == 0.5
    assert entropy.grad is None


def test_reinforce():
    loss, _, gradient = run(fa.reinforce_loss, [[-1.0, -3.0]], [[2.0, -1.0]])
    assert (loss, gradient.tolist()) == (-0.5, [[-1.0, 0.5]])


@pytest.mark.parametrize("name", ["grpo", "gspo"])
def test_on_policy_nothing_is_clipped_even_by_an_epsilon_of_0(name):
    logits, labels = 4 * torch.randn(2, 5, 30), torch.randint(30, (2, 5))
    given = run(grpo(name), logits, [1, -1], labels, old_logprobs=logits, epsilon=0)
    assert given[1]["approx_kl"] == given[1]["clip_ratio/region_mean"] == 0
    assert_close(given[2], run(fa.reinforce_loss, logits, [1, -1], labels)[2])
    assert torch.equal(given[2], run(grpo(name), logits, [1, -1], labels)[2])


@each(POLICY)
def test_a_nan_in_any_argument_reaches_the_loss(loss):
    data, _ = draw()
    for name in (*loss.frozen, "advantages", "weights"):
        values = getattr(data, loss.fields.get(name, "other")).clone()
        values[0 if name == "advantages" else (0, 1)] = math.nan
        assert loss.on(data, **{name: values}).loss.isnan(), name


@pytest.mark.parametrize("name", ["gspo", "is_sequence"])
def test_sums_stand_in_where_the_loss_needs_no_more(name):
    data, _ = draw(lengths=(5, 0, 2))
    sums = data.map(lambda x: x.nansum(1), "other")
    expected, found = (POLICY[name].run(x, kl_estimator="k1") for x in (data, sums))
    del expected[1]["approx_kl"]
    assert_close(found, expected, rtol=1e-5, atol=1e-5)


class TestValueLoss:
    def test_the_clip_holds_a_value_that_has_moved_towards_its_return(self):
        values, returns = [[0.1, 0.5, -0.5, math.nan]], [[1.0, 1.0, 1.0, math.nan]]
        options = {"labels": [[0, 0, 0, -100]], "old_values": [[0.0, 0.0, 0.0, math.nan]]}
        loss, metrics, gradient = run(fa.ppo_value_loss, values, returns, **options)
        assert loss == approx((0.81 + 0.64 + 2.25) / 6)
        assert_close(gradient, torch.tensor([[-0.3, 0, -0.5, 0]]))
        assert metrics["value/clip_ratio"] == approx(1 / 3)

    def test_without_old_values_it_is_half_the_squared_error(self):
        options = {"cu_seqlens": [0, 1, 4], "aggregation": "sequence_mean"}
        loss, metrics, _ = run(fa.ppo_value_loss, [0.0, 1, 1, 1], [4.0, 0, 0, 0], **options)
        assert loss == approx((8 + 0.5) / 2)
        assert metrics["value/explained_variance"] == approx(1 - 25 / 16)
        assert metrics["value/mean"] == 0.75

    def test_nothing_live_gives_zero(self):
        loss, metrics, gradient = run(fa.ppo_value_loss, [[1.0]], [[2.0]], [[-100]])
        assert loss == gradient.item() == 0
        assert not any(metrics.values())

    @pytest.mark.parametrize("index", range(3))
    def test_nan_reaches_the_loss(self, index):
        values, returns, old = ([math.nan if i == index else 1.0] for i in range(3))
        assert math.isnan(run(fa.ppo_value_loss, values, returns, old_values=old)[0])

    def test_bad_arguments(self):
        with pytest.raises(ValueError, match="without old_values"):
            run(fa.ppo_value_loss, [1.0], [1.0], epsilon=0.5)
        with pytest.raises(ValueError, match=r"values has shape \[1, 2, 1\]"):
            run(fa.ppo_value_loss, [[[1.0], [1.0]]], [[1.0, 1.0]], [[0, 0]])
