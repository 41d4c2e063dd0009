import math

import pytest
import torch

import fastalign as fa
from tests.losses.preference_cases import assert_close, each_loss, logprobs, one_of_each, run


def beta_of(margin, **options):
    beta = fa.DynamicBeta(torch.tensor([margin]), **options)
    return fa.dpo_loss(*logprobs((1, 1)), beta=beta).metrics["beta/mean"].item()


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


@one_of_each(lambda loss: loss.has_pairs)
def test_bad_values_that_cannot_be_read_make_the_loss_nan(loss):
    def unreadable(*values):
        """A subclass is treated as a GPU's tensor is: its values are not looked at."""
        return torch.nn.Parameter(torch.tensor(values), requires_grad=False)

    for beta in (fa.DynamicBeta(unreadable(1.0, math.nan, 0.0)), unreadable(0.1, -0.1, 0.1)):
        assert loss(*logprobs(), beta=beta).loss.isnan()


@one_of_each(lambda loss: loss.has_pairs)
def test_metrics_and_no_gradient_for_the_margin(loss):
    margin = torch.tensor([2.0, -3.0, math.inf], requires_grad=True)
    policy, labels, reference = logprobs()
    value, metrics = loss(policy.requires_grad_(), labels, reference, beta=fa.DynamicBeta(margin))
    value.backward()
    assert margin.grad is None
    found = [metrics[f"beta/{name}"] for name in ("mean", "min", "max", "negative_margins")]
    assert found == pytest.approx([0.127202, 0.1, 0.15, 1 / 3], abs=1e-6)


@each_loss(lambda loss: loss.takes_beta_per_pair)
def test_each_pair_gets_its_own_beta(loss):
    inputs, betas = logprobs(), [0.131606028, 0.1, 0.15]
    options = {"normalizer": 3, **({"nll_normalizer": 10} if loss.has_nll else {})}
    total, gradient = 0, torch.zeros(6, 6)
    for pair, beta in enumerate(betas):
        part, _, gradient[pair::3] = run(loss, *(x[pair::3] for x in inputs), beta=beta, **options)
        total += part
    for beta in (torch.tensor(betas), fa.DynamicBeta(torch.tensor([2.0, -3.0, math.inf]))):
        assert_close(run(loss, *inputs, beta=beta)[::2], (total, gradient))


@each_loss(lambda loss: loss.id != "sft")
def test_a_scalar_tensor_is_as_a_number(loss):
    inputs = logprobs()
    wanted = run(loss, *inputs, beta=0.25)
    assert_close(run(loss, *inputs, beta=torch.tensor(0.25))[::2], wanted[::2])


@one_of_each(lambda loss: loss.id != "sft")
def test_a_learned_beta_gets_its_gradient(loss):
    inputs = logprobs()
    beta = torch.full((3 if loss.has_pairs else 6,), 0.3, requires_grad=True)
    exact = beta.double()
    doubles = [x.double() if x.is_floating_point() else x for x in inputs]
    assert torch.autograd.gradcheck(lambda b: loss(*doubles, beta=b).loss, exact)
    assert_close(
        torch.autograd.grad(loss(*inputs, beta=beta).loss, beta),
        torch.autograd.grad(loss(*doubles, beta=exact).loss, exact),
    )


@pytest.mark.parametrize("kind", ["aot", "aot_unpaired", ["sigmoid", "aot"], "sft"], ids=str)
@pytest.mark.parametrize("form", [torch.clone, fa.DynamicBeta])
def test_a_beta_for_each_pair_is_refused_where_it_means_nothing(kind, form):
    with pytest.raises(ValueError, match="a beta for each pair"):
        fa.dpo_loss(*logprobs(), loss_type=kind, beta=form(torch.ones(3)))


@one_of_each(lambda loss: loss.id != "sft")
def test_bad_betas_are_refused(loss):
    inputs, count = logprobs(), 3 if loss.has_pairs else 6
    for beta in (0.0, -0.1, math.inf, math.nan):
        for form in (beta, torch.full((count,), beta)):
            with pytest.raises(ValueError, match="beta must be finite and > 0"):
                loss(*inputs, beta=form)
    for shape in ((1,), (count, 1), (9 - count,)):
        with pytest.raises(ValueError, match=rf"beta has shape .* expected .* \[{count}\]"):
            loss(*inputs, beta=torch.ones(shape))
    if loss.has_pairs:
        with pytest.raises(ValueError, match=r"margin has shape \[1\] but labels has shape \[6, 6"):
            loss(*inputs, beta=fa.DynamicBeta(torch.ones(1)))
