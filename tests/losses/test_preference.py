"""The preference losses' values by hand, from the papers' formulas, and their gradients."""

import math

import pytest
import torch

import fastalign as fa
from fastalign.losses.preference import dpo
from fastalign.objectives.dpo import DPO_TYPES
from fastalign.objectives.dpo_scores import TANGENT_FROM, f_divergence_scores, ld_weights
from fastalign.objectives.preference import log_odds
from fastalign.sequences import Sequences
from tests.losses.cases import CALLS, LOSSES, PREFERENCE, assert_close, draw, each

# The chosen tokens sum to −1.5, with a mean of −0.75; the rejected token has −4.
POLICY = torch.tensor([[-1.0, -0.5], [-4.0, math.nan]], dtype=torch.float64)
LABELS = torch.tensor([[0, 0], [0, -100]])


@each(PREFERENCE)
def test_gradcheck(loss):
    data = draw(lengths=(2, 1, 1, 2), width=3)[0].to(torch.float64)
    start = data.hidden.nan_to_num(0).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: loss(x, data.other, data, beta=0.7).loss, start)


@each(PREFERENCE, lambda loss: loss.has_pairs)
def test_normalizer_alone_rescales_the_batch(loss):
    data, _ = draw()
    assert_close(loss.on(data, normalizer=12).loss, loss.on(data).loss / 4)


@each(PREFERENCE, lambda loss: loss.frozen and "ld_alpha" not in loss.options)
def test_reference_as_sums(loss):
    data, _ = draw(lengths=(3, 0, 2, 4, 1, 2))
    sums = data.other.nansum(1).index_fill(0, torch.tensor(1), math.nan)
    assert_close(loss.run(data, reference=sums), loss.run(data))


@each(CALLS, lambda loss: loss.has_pairs)
def test_an_odd_number_of_sequences_is_refused(loss):
    with pytest.raises(ValueError, match=r"\[3, 6\] and holds 3 sequences"):
        loss.on(*draw(lengths=(1, 2, 3)))


def one_pair(**options):
    """c = 1 over two tokens and r = −3 over one, at β = 0.5: z = 2 and gap = 3.5."""
    reference = torch.tensor([[-1.5, -1.0], [-1.0, 0.0]], dtype=torch.float64)
    return fa.dpo_loss(POLICY, LABELS, reference, **{"beta": 0.5, **options}).loss.item()


VALUES = [
    ("sigmoid", {}, 0.126928),
    ("sigmoid", {"label_smoothing": 0.1}, 0.326928),
    ("hinge", {}, 0.0),
    ("hinge", {"beta": 0.1}, 0.6),
    ("ipo", {}, 6.25),
    ("robust", {}, 0.126928),
    ("robust", {"label_smoothing": 0.1}, -0.123072),
    ("sigmoid_norm", {}, 0.160224),
    ("exo_pair", {"label_smoothing": 0.1}, 0.001942),
    ("udpo", {}, 0.126928),
    ("udpo", {"label_smoothing": 0.1}, 0.224005),
    ("discopop", {}, 0.135335),
    ("discopop", {"discopop_tau": 2.0}, 0.133074),
    ("nca_pair", {}, 1.061822),
    ("bco_pair", {}, 0.675490),
    ("sppo_hard", {}, 4.0),
    ("apo_zero", {}, 0.559966),
    ("apo_down", {}, 0.741662),
    ("aot", {}, 0.126928),
    ("aot_unpaired", {"label_smoothing": 0.1}, 0.326928),
    ("sft", {}, 0.75),
]


@pytest.mark.parametrize("kind", DPO_TYPES)
def test_every_dpo_type_has_its_literal_values(kind):
    found, wanted = zip(
        *((one_pair(loss_type=kind, **options), x) for name, options, x in VALUES if name == kind),
        strict=True,
    )
    assert found == pytest.approx(wanted, abs=1e-6)


def test_a_function_is_a_type():
    def squared(pairs):
        assert pairs.log_ratios.tolist() == [[1], [-3]]
        assert pairs.logprobs.tolist() == [[-1.5], [-4]]
        assert pairs.lengths.tolist() == [[2], [1]]
        return (1 - pairs.margin).square()

    assert one_pair(loss_type=squared) == 1
    assert one_pair(loss_type=[squared, "sft"], beta=torch.tensor([1.0])) == 9.75


@pytest.mark.parametrize(
    ("kind", "policy", "reference"),
    [("aot", [1, 3, 2, 2], [3, 1, 2, 2]), ("aot_unpaired", [1, 3, 3, 1], [2, 2, 2, 2])],
)
def test_aot_compares_quantiles_rather_than_pairs(kind, policy, reference):
    # Pair by pair the margins are 2 and −2; in sorted order both are 0.
    policy, reference = -torch.tensor([policy, reference], dtype=torch.float32)[..., None]
    labels = torch.zeros(4, 1, dtype=torch.long)
    loss, _ = fa.dpo_loss(policy, labels, reference, beta=1.0, loss_type=kind)
    assert loss.item() == pytest.approx(math.log(2))
    assert fa.dpo_loss(policy, labels, reference, beta=1.0).loss.item() == pytest.approx(1.126928)


@pytest.mark.parametrize(
    ("kind", "alpha", "score"),
    [
        ("reverse_kl", 0.5, math.log(4)),
        ("forward_kl", 0.5, 0.75),
        ("js_divergence", 0.5, math.log(8 / 5)),
        ("alpha_divergence", 0.5, 1.0),
        ("alpha_divergence", 0.0, 0.75),
        ("alpha_divergence", 1.0, math.log(4)),
        ("alpha_divergence", 1 + 1e-7, math.log(4)),
    ],
)
def test_f_divergence_scores_at_a_ratio_of_four(kind, alpha, score):
    assert f_divergence_scores(torch.tensor(4.0).log(), kind, alpha).item() == pytest.approx(score)


def test_an_exponential_beyond_its_bound_keeps_its_order_and_its_gradient():
    ratios = torch.tensor([-100.0, -99.0, -TANGENT_FROM], requires_grad=True)
    scores = f_divergence_scores(ratios, "forward_kl", 0.5)
    assert scores[0] < scores[1] < scores[2]
    (slopes,) = torch.autograd.grad(scores.sum(), ratios)
    assert slopes.tolist() == pytest.approx([math.exp(TANGENT_FROM)] * 3)


def test_ld_counts_live_tokens_only():
    live = torch.tensor([[0, 1, 0, 1, 1, 1], [1, 1, 0, 0, 0, 0]]).bool().flatten()
    weights = ld_weights(Sequences.locate(live.view(2, -1)), 0.25, torch.float32)
    assert weights[live].tolist() == [1, 1, 0.25, 0.25, 1, 1]
    assert one_pair(ld_alpha=0.0, loss_type="hinge", beta=0.1) == pytest.approx(0.65)
    assert one_pair(ld_alpha=1.0) == one_pair()


def test_wpo_weight():
    # With p = (¾, ¼), Σ p² = ⅝: the chosen token weighs 1.2 and the rejected one 0.4.
    logits, labels = torch.tensor([0.75, 0.25]).log().expand(2, 1, 2), torch.tensor([[0], [1]])
    loss, _ = fa.dpo_loss(logits, labels, logits, use_weighting=True)
    assert loss.item() == pytest.approx(0.48 * math.log(2))


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        *(({"loss_type": kind}, True) for kind in ("sigmoid", "hinge", "ipo", "robust")),
        ({"loss_type": ["robust"], "loss_weights": [1], "label_smoothing": 0.1}, True),
        ({"beta": fa.DynamicBeta(torch.zeros(3))}, True),
        ({"beta": torch.ones(3)}, True),
        ({"beta": torch.ones(3, requires_grad=True)}, False),
        ({"loss_type": "udpo"}, False),
        ({"loss_type": ["sigmoid", "hinge"]}, False),
        ({"loss_weights": [2.0]}, False),
        ({"ld_alpha": 0.5}, False),
        ({"f_divergence_type": "forward_kl"}, False),
    ],
)
def test_which_variants_take_the_fused_epilogue(monkeypatch, options, fused):
    marker = torch.tensor(-7.0)
    monkeypatch.setattr(dpo, "can_fuse", lambda *_: True)
    monkeypatch.setattr(dpo, "run_fused", lambda *_: (marker, torch.zeros(9, 3), torch.zeros(9)))
    assert (LOSSES["dpo"].on(*draw(), **options).loss == -7) == fused


def test_an_empty_pair_does_not_dilute_the_cross_entropy():
    data, _ = draw(lengths=(3, 0, 1, 2, 0, 2))
    torch.testing.assert_close(LOSSES["dpo-sft"].on(data).loss, -data.hidden[:3].nanmean())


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
def test_reference_free_values(function, options, value):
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


def kto(desirable=(True, False, False), **options):
    """The log-ratios are 3, −1 and 1."""
    policy = torch.tensor([[-1.0], [-3.0], [-2.0]], requires_grad=True)
    arguments = torch.zeros(3, 1).long(), torch.tensor([-4.0, -2, -3]), torch.tensor(desirable)
    return fa.kto_loss(policy, *arguments, **{"beta": 1.0, "kl": 0.0, **options})


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({}, 0.047426 + 1),
        ({"loss_type": "apo_zero_unpaired", "kl": None}, 0.047426 + 1),
        ({"kl": -2.0}, 0.047426 + 1),
        ({"kl": torch.zeros(0)}, 0.047426 + 1),
        ({"kl": 1.0}, 2 * 0.119203 + 0.5),
        ({"kl": torch.tensor([4.0, -2.0])}, 2 * 0.119203 + 0.5),
        ({"kl": 1.0, "desirable_weight": 3.0, "undesirable_weight": 2.0}, 5 * 0.119203 + 1),
        ({"beta": torch.tensor([1 / 3, 1.0, 2.0])}, 2 * 0.268941 + 0.880797),
    ],
)
def test_kto_values(options, total):
    assert kto(**options).loss.item() == pytest.approx(total / 3, abs=1e-6)


def test_kto_metrics():
    assert {name: value.item() for name, value in kto(kl=0.5).metrics.items()} == {
        "kl": 0.5,
        "rewards/chosen": 3,
        "rewards/rejected": 0,
        "rewards/margins": 3,
        "logps/chosen": -1,
        "logps/rejected": -2.5,
        "count/chosen": 1,
        "count/rejected": 2,
    }


def test_kto_with_a_batch_of_one_kind():
    _, metrics = kto([True] * 3)
    assert metrics["rewards/chosen"] == 1
    assert metrics["rewards/rejected"] == metrics["rewards/margins"] == 0


def test_ktos_baseline_gets_no_gradient_and_keeps_a_nan():
    kl = torch.ones(2, requires_grad=True)
    kto(kl=kl).loss.backward()
    assert kl.grad is None
    assert kto(kl=torch.tensor([1.0, math.nan])).loss.isnan()


REWARDS = torch.tensor([3.0, -1.0, 1.0, 0.0])


@pytest.mark.parametrize(
    ("options", "value"),
    [
        ({}, (0.126928 + 1.313262) / 2),
        ({"margin": 1.0}, (0.313262 + 2.126928) / 2),
        ({"margin": torch.tensor([2, -1])}, math.log(2)),
        ({"center_rewards_coefficient": 0.1}, (0.126928 + 1.313262 + 1.7) / 2),
        ({"normalizer": 8}, (0.126928 + 1.313262) / 8),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_reward_values(options, value, dtype):
    for rewards in (REWARDS, REWARDS[:, None], REWARDS.repeat_interleave(2)[::2]):
        loss, metrics = fa.reward_loss(rewards.to(dtype), **options)
        assert loss.item() == pytest.approx(value, abs=1e-6)
        assert {name: x.item() for name, x in metrics.items()} == {
            "accuracy": 0.5,
            "margin": 0.5,
            "min_reward": -1,
            "mean_reward": 0.75,
            "max_reward": 3,
        }


def test_reward_gradcheck():
    def loss(rewards, margin):
        return fa.reward_loss(rewards, margin=margin, center_rewards_coefficient=0.1).loss

    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in (6, 3)]
    assert torch.autograd.gradcheck(loss, inputs)


def test_rewards_that_are_huge_nan_or_absent():
    rewards = torch.tensor([100.0, -100.0, -100.0, 100.0], requires_grad=True)
    loss, _ = fa.reward_loss(rewards)
    assert loss == 100
    assert torch.autograd.grad(loss, rewards)[0].tolist() == [0, -0.5, 0, 0.5]
    assert fa.reward_loss(torch.tensor([0.0, math.nan])).loss.isnan()
    assert fa.reward_loss(REWARDS, margin=torch.tensor([0.0, math.nan])).loss.isnan()
    loss, metrics = fa.reward_loss(rewards[:0, None])
    loss.backward()
    assert not any((loss, *metrics.values()))


@pytest.mark.parametrize(
    ("rewards", "options", "message"),
    [
        (torch.zeros(3), {}, r"rewards has shape \[3\]"),
        (torch.zeros(2, 2), {}, r"rewards has shape \[2, 2\]"),
        (torch.zeros(()), {}, r"rewards has shape \[\]"),
        (REWARDS, {"margin": torch.zeros(2, 1)}, r"shape \[2, 1\] but rewards has shape \[4\]"),
        (REWARDS, {"margin": torch.zeros(1)}, r"shape \[1\] but rewards has shape \[4\]"),
        (REWARDS, {"margin": torch.zeros(2, device="meta")}, "margin is on meta"),
        (REWARDS, {"margin": math.inf}, "margin must be finite"),
        (REWARDS, {"center_rewards_coefficient": -1}, "must be finite and ≥ 0"),
        (REWARDS, {"normalizer": -1}, "normalizer must be finite and ≥ 0"),
    ],
)
def test_bad_rewards_are_refused(rewards, options, message):
    with pytest.raises(ValueError, match=message):
        fa.reward_loss(rewards, **options)
