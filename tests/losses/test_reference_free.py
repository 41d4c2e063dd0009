import math

import pytest
import torch

import fastalign as fa
from fastalign.objectives.preference import log_odds
from tests.losses.preference_cases import logprobs

# The chosen tokens sum to −1.5, with a mean of −0.75; the rejected token has −4.
POLICY = torch.tensor([[-1.0, -0.5], [-4.0, math.nan]], dtype=torch.float64)
LABELS = torch.tensor([[0, 0], [0, -100]])


@pytest.mark.parametrize(
    ("function", "options", "value"),
    [
        (fa.cpo_loss, {}, 0.575939 + 0.75),
        (fa.cpo_loss, {"loss_type": "hinge", "cpo_alpha": 2.0}, 0.75 + 1.5),
        (fa.cpo_loss, {"loss_type": "ipo", "cpo_alpha": 0.0}, 1.75**2),
        (fa.cpo_loss, {"normalizer": 2, "nll_normalizer": 6}, 0.575939 / 2 + 0.25),
        (fa.simpo_loss, {}, 0.784470),
        (fa.simpo_loss, {"beta": 2.0, "gamma": 6.5}, math.log(2)),
        (fa.simpo_loss, {"beta": 1.0, "gamma": 0.0, "alphapo_alpha": -1.0}, 0.491673),
        (fa.orpo_loss, {"beta": 1.0}, 0.75 + 0.020626),
        (fa.orpo_loss, {"prompt_mask": torch.tensor([[1, 0], [0, 0]])}, 0.75 + 0.0012031),
    ],
)
def test_literal_values(function, options, value):
    loss, metrics = function(POLICY, LABELS, **options)
    assert loss.item() == pytest.approx(value, abs=1e-6)
    assert metrics["nll_loss"] == 0.75


@pytest.mark.parametrize("distance", [1e-4, 1e-8, 1e-30, 0.0])
def test_orpo_as_the_chosen_probability_nears_one(distance):
    # The odds term tends to 0, and its slope to minus the rejected odds: here 1.
    policy = torch.tensor([[-distance], [math.log(0.5)]], requires_grad=True)
    loss, metrics = fa.orpo_loss(policy, LABELS[:, :1], beta=1.0)
    loss.backward()
    assert loss.item() == pytest.approx(2 * distance, rel=1e-3, abs=1e-11)
    assert policy.grad[0].item() == pytest.approx(-2, rel=1e-3)
    assert metrics["log_odds_chosen"].isfinite()


@pytest.mark.parametrize("logprob", [-0.999, -1.0, -1.001, -30.0])
def test_the_log_odds_slope_on_both_sides_of_its_two_forms(logprob):
    value = torch.tensor(logprob, requires_grad=True)
    (slope,) = torch.autograd.grad(log_odds(value), value)
    assert slope.item() == pytest.approx(-1 / math.expm1(logprob))


def test_orpo_pushes_down_a_rejected_answer_that_is_all_but_certain():
    # The odds term is then the rejected logit's lead, so its gradient by the logits is ±1.
    logits = torch.tensor([[[0.0, 0.0]], [[20.0, 0.0]]], requires_grad=True)
    loss, _ = fa.orpo_loss(logits, LABELS[:, :1], beta=1.0)
    loss.backward()
    assert loss.item() == pytest.approx(20 + math.log(2), rel=1e-4)
    assert logits.grad[1, 0].tolist() == pytest.approx([1, -1], rel=1e-3)


@pytest.mark.parametrize(
    ("function", "options"),
    [(fa.simpo_loss, {"cpo_alpha": 1.0}), (fa.orpo_loss, {}), (fa.cpo_loss, {"loss_type": "ipo"})],
)
def test_a_pair_with_no_mean_on_one_side_keeps_only_its_nll(function, options):
    policy = POLICY.clone().requires_grad_()
    loss, _ = function(policy, torch.tensor([[0, 0], [-100, -100]]), **options)
    assert loss == 0.75
    assert torch.autograd.grad(loss, policy)[0].tolist() == [[-0.5, -0.5], [0, 0]]


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (fa.cpo_loss, {"loss_type": "simpo"}, "loss_type must be one of"),
        (fa.cpo_loss, {"loss_type": "hinge", "label_smoothing": 0.1}, "would ignore label_smooth"),
        (fa.cpo_loss, {"loss_type": "ipo", "label_smoothing": 0.1}, "would ignore label_smooth"),
        (fa.cpo_loss, {"cpo_alpha": -1.0}, "cpo_alpha must be finite and ≥ 0"),
        (fa.cpo_loss, {"nll_normalizer": -1}, "nll_normalizer must be finite and ≥ 0"),
        (fa.simpo_loss, {"nll_normalizer": 3}, "would ignore nll_normalizer"),
        (fa.simpo_loss, {"gamma": -0.5}, "gamma must be finite and ≥ 0"),
        (fa.simpo_loss, {"alphapo_alpha": math.nan}, "alphapo_alpha must be finite"),
        (fa.simpo_loss, {"label_smoothing": 0.5}, "label_smoothing must be"),
        (
            fa.orpo_loss,
            {"prompt_mask": torch.ones(6)},
            r"shape \[6\] but labels has shape \[6, 6\]",
        ),
    ],
)
def test_bad_and_ignored_options_are_refused(function, options, message):
    with pytest.raises(ValueError, match=message):
        function(*logprobs()[:2], **options)
