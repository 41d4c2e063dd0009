"""Distillation, SFT's options, the exact KL and supports: the losses that read the vocabulary."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fastalign as fa
from tests.losses.cases import POLICY, Data, draw, each
from tests.losses.distillation import LOSSES, naive_tokens
from tests.suite.cases import assert_gradients, assert_values, peaked, relative_error
from tests.suite.divergences import kl

every_loss = pytest.mark.parametrize("name", LOSSES)
every_form = pytest.mark.parametrize("form", [linear, fa.LazyLogits], ids=["logits", "head"])


def naive(name, data, head, temperature=1.0):
    z, t = (x.double() @ head.double().T for x in (data.hidden, data.other))
    return naive_tokens(name, z, t.detach(), data, temperature)


@every_loss
@every_form
@pytest.mark.parametrize(
    ("aggregation", "temperature"),
    [("token_mean", 1.0), ("sequence_mean", 1.7), ("sequence_sum", torch.tensor([0.8, 1, 2]))],
)
def test_matches_float64(name, form, aggregation, temperature):
    data, head = Data.draw()
    sources = form(data.hidden, head), form(data.other, head)
    found = LOSSES[name](*sources, data, aggregation=aggregation, temperature=temperature).loss
    sums = naive(name, data, head, torch.as_tensor(temperature).view(-1, 1, 1)).sum(1)
    lengths = (data.labels >= 0).sum(1)
    sums = sums / lengths if aggregation == "sequence_mean" else sums
    wanted = sums.sum() / (lengths.sum() if aggregation == "token_mean" else 3)
    assert_values(found, wanted)
    assert_gradients(*(torch.autograd.grad(x, (data.hidden, head)) for x in (found, wanted)))


@every_loss
@pytest.mark.parametrize("field", ["other", "logprobs", "weights"])
def test_a_nan_in_any_argument_reaches_the_loss(name, field):
    data, head = Data.draw()
    getattr(data, field).detach().view(-1)[0] = math.nan
    readers = {"other": ("whole", "exact_kl", "support"), "logprobs": ("bucket", "renormalize")}
    assert LOSSES[name].on(data, head).loss.isnan() == (name in readers.get(field, LOSSES))


@each(LOSSES)
@every_form
def test_the_other_model_may_run_in_inference_mode(loss, form):
    data, head = Data.draw()
    with torch.inference_mode():
        given = data.map(torch.clone)
        other = form(given.other, head.clone())
    found, _ = loss(form(data.hidden, head), other, given)
    assert_close(torch.autograd.grad(found, head)[0], loss.run(data, head)[3])


@pytest.mark.parametrize("order", [1, -1], ids=["first to last", "last to first"])
def test_forwards_that_await_their_backward_on_one_head(order):
    data, head = Data.draw(hidden_size=96)  # the head's gradient has room for several caches
    expected = [loss.run(data, head)[3] for loss in LOSSES.values()]
    waiting = [loss.on(data, head).loss for loss in LOSSES.values()]
    assert_close([torch.autograd.grad(x, head)[0] for x in waiting[::order]], expected[::order])


@every_loss
def test_autocast_and_checkpointing(name):
    data, head = Data.draw()
    data = data.map(lambda x: x.bfloat16().float(), "hidden", "other")
    head = head.bfloat16().float()

    def loss(head):
        with torch.autocast("cpu"):
            return LOSSES[name].on(data, head, normalizer=1).loss

    found, wanted = checkpoint(loss, head, use_reentrant=False), naive(name, data, head).sum()
    assert found.dtype == torch.float32
    assert_values(found, wanted)
    gradients = (torch.autograd.grad(x, (data.hidden, head)) for x in (found, wanted))
    assert_gradients(*gradients, torch.bfloat16)


@pytest.mark.parametrize("name", ["bucket", "renormalize", "smoothed", "support"])
@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_the_gradient_may_overwrite_the_logits(name, temperature):
    data, _ = draw("logits")
    found = LOSSES[name].run(data, temperature=temperature, inplace_backward=True)
    assert_close(found, LOSSES[name].run(data, temperature=temperature))


@pytest.mark.parametrize("name", ["whole", "exact_kl"])
def test_beside_a_divergence_the_labels_gradient_is_exact_too(name):
    data, head = Data.draw(vocabulary=4096)
    data = replace(data.map(lambda x: 3 * x, "hidden", "other"), weights=torch.ones(3, 6))
    sources = fa.LazyLogits(data.hidden, head, grad_noise=0.25), fa.LazyLogits(data.other, head)
    loss, _ = LOSSES[name](*sources, data)
    with pytest.warns(UserWarning, match="grad_noise has no effect: a divergence has a gradient"):
        found = torch.autograd.grad(loss, head, retain_graph=True)[0]
    assert relative_error(found, LOSSES[name].run(data, head)[3].double()) < 1e-6
    assert fa.kept_share() == 1


@pytest.mark.parametrize("name", ["bucket", "renormalize", "smoothed", "dft"])
def test_statistics_stand_in_for_the_logits(name):
    data, head = Data.draw()
    layout = {"shift": True, "cu_seqlens": torch.tensor([0, 4, 12, 18])}
    fields = {"outputs": ("logsumexp", "mean_logprobs"), "ids": data.ids}
    stats = fa.token_stats(fa.LazyLogits(data.hidden, head), data.labels, **fields, **layout)
    loss, metrics = LOSSES[name](stats, None, data, aggregation="sequence_mean")
    expected = LOSSES[name].run(data, head, aggregation="sequence_mean", **layout)
    assert_close((loss, metrics, *torch.autograd.grad(loss, (data.hidden, head))), expected)


@each(POLICY)
def test_the_exact_kl_is_added_like_any_other(loss):
    """k1 of `log π − KL` is the KL itself, so that call has the same value and metrics."""
    data, _ = draw("logits")
    z = data.hidden.requires_grad_()
    exact = kl(z.log_softmax(-1), data.other.log_softmax(-1))
    options = {"kl_coef": 0.3, "entropy_coef": 0.1, "aggregation": "sequence_sum", "normalizer": 3}
    found = loss.on(data, kl_estimator="exact", **options)
    stand_in = fa.token_logprobs(z, data.labels) - exact
    assert_close(found, loss.on(data, reference=stand_in, kl_estimator="k1", **options))
    wanted = loss.on(data, **options | {"kl_coef": 0}).loss + 0.1 * exact[data.labels >= 0].sum()
    assert_close(*(torch.autograd.grad(x, z) for x in (found.loss, wanted)))


def test_an_exact_kl_with_no_weight_is_only_measured():
    data, _ = draw("logits")
    data.other[..., 0] = -math.inf
    found = POLICY["reinforce"].run(data, kl_coef=0, kl_estimator="exact")
    assert found[1]["kl"] == math.inf
    assert_close(found[::2], POLICY["reinforce"].run(data, kl_coef=0, reference=None)[::2])


def test_the_exact_kl_near_the_reference():
    data, _ = draw("logits")
    z, t = data.hidden.requires_grad_(), data.hidden.detach() + 1e-3 * torch.randn(6, 6, 83)
    options = {"reference": t, "kl_coef": 1, "kl_estimator": "exact"}
    found = fa.reinforce_loss(z, data.labels, torch.zeros(6), **options).loss
    wanted = kl(z.double().log_softmax(-1), t.double().log_softmax(-1))[data.labels >= 0].mean()
    assert relative_error(found, wanted.detach()) < 0.01
    assert relative_error(*(torch.autograd.grad(x, z)[0] for x in (found, wanted))) < 0.01


@each(POLICY)
def test_a_support_restricts_every_source_that_is_logits(loss):
    data, _ = draw("logits")
    outside = torch.ones(6, 6, 83, dtype=torch.bool).scatter(-1, data.support, False)
    expected = loss.run(data.map(lambda x: x.masked_fill(outside, -math.inf), "hidden", "other"))
    assert_close(loss.run(data, support=data.support), expected, rtol=1e-4, atol=1e-5)


def test_with_a_support_the_entropy_stays_that_of_the_vocabulary():
    data = draw("logits")[0].map(torch.zeros_like, "gains")
    options = {"entropy_coef": 0.5, "kl_coef": 0, "reference": None, "old_logprobs": None}
    assert_close(*(POLICY["grpo"].run(data, **options, support=x) for x in (data.support, None)))


LOGITS, LOGPROBS, SUPPORT = torch.zeros(2, 3, 5), -torch.ones(2, 3), torch.zeros(2, 3, 1).long()


@pytest.mark.parametrize("name", ["grpo", "ppo", "reinforce", "is_token"])
@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (LOGPROBS, {}, "so policy must be logits or a LazyLogits"),
        (fa.TokenStats(LOGPROBS), {}, "so policy must be logits or a LazyLogits"),
        (LOGITS, {"reference": LOGPROBS}, "so reference must be logits or a LazyLogits"),
        (LOGITS, {"reference": None}, "without a reference"),
        (LOGITS, {"reference": LOGITS[:1]}, r"reference has shape \[1, 3, 5\]"),
        (LOGITS, {"kl_ratio_correction": True}, "no sample for kl_ratio_correction"),
        (LOGITS, {"support": SUPPORT}, "would ignore support"),
        (LOGITS, {"inplace_backward": True}, "would ignore inplace_backward"),
        (LOGITS, {"kl_estimator": "k3", "support": SUPPORT + 1}, "Label 0 is not in its"),
        (LOGITS, {"kl_estimator": "k3", "support": SUPPORT[:, 1:]}, r"support .* \[2, 2, 1\]"),
        (LOGPROBS, {"kl_estimator": "k3", "reference": LOGPROBS, "support": SUPPORT}, "to logits"),
    ],
)
def test_bad_arguments_of_a_policy_loss(name, policy, options, message):
    data = replace(Data.draw((2, 3))[0], labels=SUPPORT[..., 0])
    with pytest.raises(ValueError, match=message):
        POLICY[name](
            policy, LOGPROBS, data, **{"reference": LOGITS, "kl_estimator": "exact"} | options
        )


@pytest.mark.parametrize("shape", [(7,), (2, 5), (2, 3, 4)], ids=str)
def test_sft_is_cross_entropy(shape):
    hidden, weight, labels = peaked(shape)
    logits = (hidden @ weight.T).double().requires_grad_()
    loss, metrics = fa.sft_loss(logits, labels)
    wanted = cross_entropy(logits.flatten(0, -2), labels.flatten())
    assert_close((loss, metrics["nll_loss"]), (wanted, wanted))
    assert_close(*(torch.autograd.grad(x, logits) for x in (loss, wanted)))
    assert metrics["num_tokens"] == (labels >= 0).sum()
    assert fa.sft_loss(logits, labels, normalizer=99).metrics == metrics


@pytest.mark.parametrize("smoothing", [0.1, 1.0])
def test_label_smoothing_is_that_of_cross_entropy(smoothing):
    hidden, weight, labels = peaked((9,))
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    logits = 10 * (hidden.double() @ weight.double().T / 10).tanh()
    lazy = fa.LazyLogits(*leaves, softcap=10)
    loss, metrics = fa.sft_loss(lazy, labels, label_smoothing=smoothing)
    wanted = cross_entropy(logits, labels, label_smoothing=smoothing)
    assert_values(loss, wanted)
    assert_values(metrics["nll_loss"], cross_entropy(logits, labels))
    assert_gradients(*(torch.autograd.grad(x, leaves) for x in (loss, wanted)))


def test_z_loss_and_weights_by_hand():
    logits, labels = torch.tensor([[[1.0, 1]], [[3.0, 3]]]), torch.zeros(2, 1).long()
    loss, metrics = fa.sft_loss(logits, labels, z_loss=0.1, weights=torch.tensor([3, 0]))
    penalties = [0.1 * (z + math.log(2)) ** 2 for z in (1, 3)]
    assert loss.item() == pytest.approx(3 * (math.log(2) + penalties[0]) / 2)
    assert metrics["z_loss"].item() == pytest.approx(sum(penalties) / 2)


def test_dft_gives_up_on_a_token_that_is_ruled_out():
    logprobs = torch.tensor([-1.0, -math.inf], requires_grad=True)
    loss, _ = fa.sft_loss(logprobs, torch.zeros(2).long(), loss_type="dft", normalizer=1)
    assert loss.item() == pytest.approx(1 / math.e)
    assert torch.autograd.grad(loss, logprobs)[0].tolist() == pytest.approx([-1 / math.e, 0])
