import math

import pytest
import torch

import fastalign as fa
from tests.losses.cases import CALLS, LOSSES, PREFERENCE, assert_close, draw, each


def beta_of(margin, **options):
    beta = fa.DynamicBeta(torch.tensor([margin]), **options)
    return LOSSES["dpo"].on(*draw(lengths=(1, 1)), beta=beta).metrics["beta/mean"].item()


@pytest.mark.parametrize(
    ("margin", "options", "beta"),
    [
        (0.0, {}, 0.1),
        (2.0, {}, 0.131606),
        (2, {}, 0.131606),
        (1e30, {}, 0.15),
        (math.inf, {}, 0.15),
        (-3.0, {}, 0.1),
        (-math.inf, {}, 0.1),
        (-2.0, {"negative": "abs"}, 0.131606),
        (-math.inf, {"negative": "abs"}, 0.15),
        (math.inf, {"w": 0.0}, 0.1),
        (math.log(2), {"base": 0.2, "w": 3.0, "k": 1.0}, 0.5),
    ],
)
def test_dynamic_beta(margin, options, beta):
    assert beta_of(margin, **options) == pytest.approx(beta, abs=1e-6)


@each(CALLS, lambda loss: loss.has_pairs)
def test_bad_values_that_cannot_be_read_make_the_loss_nan(loss):
    def unreadable(*values):
        """A subclass is treated as a GPU's tensor is: its values are not looked at."""
        return torch.nn.Parameter(torch.tensor(values), requires_grad=False)

    for beta in (fa.DynamicBeta(unreadable(1.0, math.nan, 0.0)), unreadable(0.1, -0.1, 0.1)):
        assert loss.on(*draw(), beta=beta).loss.isnan()


@each(CALLS, lambda loss: loss.has_pairs)
def test_metrics_and_no_gradient_for_the_margin(loss):
    margin = torch.tensor([2.0, -3.0, math.inf], requires_grad=True)
    value, metrics = loss.on(*draw("head"), beta=fa.DynamicBeta(margin))
    value.backward()
    assert margin.grad is None
    found = [metrics[f"beta/{name}"] for name in ("mean", "min", "max", "negative_margins")]
    assert found == pytest.approx([0.127202, 0.1, 0.15, 1 / 3], abs=1e-6)


def takes_beta_per_pair(loss):
    if loss.function is fa.dpo_loss:
        return loss.reads("difference", "sides") and not loss.reads("sorted")
    return loss.has_pairs


@each(PREFERENCE, takes_beta_per_pair)
def test_each_pair_gets_its_own_beta(loss):
    (data, _), betas = draw(), [0.131606028, 0.1, 0.15]
    total, gradient = 0, torch.zeros(6, 6)
    for pair, beta in enumerate(betas):
        own = data.map(lambda x, pair=pair: x[pair::3])
        part, _, gradient[pair::3], _ = loss.run(own, beta=beta, **loss.normalizers(3, 10))
        total += part
    for beta in (torch.tensor(betas), fa.DynamicBeta(torch.tensor([2.0, -3.0, math.inf]))):
        assert_close(loss.run(data, beta=beta)[::2], (total, gradient))


@each(PREFERENCE)
def test_a_scalar_tensor_is_as_a_number(loss):
    data, _ = draw()
    assert_close(*(loss.run(data, beta=beta)[::2] for beta in (torch.tensor(0.25), 0.25)))


@each(CALLS, lambda loss: loss.has_beta)
def test_a_learned_beta_gets_its_gradient(loss):
    data, beta = draw()[0], torch.full((3 if loss.has_pairs else 6,), 0.3, requires_grad=True)
    wide, exact = data.to(torch.float64), beta.double()
    assert torch.autograd.gradcheck(lambda b: loss.on(wide, beta=b).loss, exact)
    pairs = (data, beta), (wide, exact)
    assert_close(*(torch.autograd.grad(loss.on(x, beta=b).loss, b) for x, b in pairs))


def test_a_nan_for_an_empty_pair_does_not_reach_a_learned_beta():
    beta = torch.tensor(0.1, requires_grad=True)
    LOSSES["own_pairs"].on(*draw(lengths=(2, 0, 3, 0)), beta=beta).loss.backward()
    assert 0 < beta.grad.abs() < math.inf


@each(CALLS, lambda loss: loss.has_beta)
def test_bad_betas_are_refused(loss):
    inputs, count = draw(), 3 if loss.has_pairs else 6
    for beta in (0.0, -0.1, math.inf, math.nan):
        for form in (beta, torch.full((count,), beta)):
            with pytest.raises(ValueError, match="beta must be finite and > 0"):
                loss.on(*inputs, beta=form)
    for shape in ((1,), (count, 1), (9 - count,)):
        with pytest.raises(ValueError, match=rf"beta has shape .* expected .* \[{count}\]"):
            loss.on(*inputs, beta=torch.ones(shape))
    if loss.has_pairs:
        with pytest.raises(ValueError, match=r"margin has shape \[1\] but labels has shape \[6, 6"):
            loss.on(*inputs, beta=fa.DynamicBeta(torch.ones(1)))


@pytest.mark.parametrize(
    ("margin", "options", "message"),
    [
        (math.nan, {}, "margin is NaN for pair 0"),
        (1.0, {"base": 0.0}, "base must be finite and > 0"),
        (1.0, {"w": -0.1}, "w must be finite and ≥ 0"),
        (1.0, {"k": 0.0}, "k must be finite and > 0"),
        (1.0, {"negative": "drop"}, "negative must be one of"),
    ],
)
def test_bad_rules_are_refused(margin, options, message):
    with pytest.raises(ValueError, match=message):
        beta_of(margin, **options)
