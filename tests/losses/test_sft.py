import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import fastalign as fa
from tests.suite.cases import assert_gradients, assert_values, peaked


@pytest.mark.parametrize("shape", [(7,), (2, 5), (2, 3, 4)], ids=str)
def test_is_cross_entropy(shape):
    hidden, weight, labels = peaked(shape)
    logits = (hidden @ weight.T).double().requires_grad_()
    loss, metrics = fa.sft_loss(logits, labels)
    wanted = cross_entropy(logits.flatten(0, -2), labels.flatten())
    torch.testing.assert_close((loss, metrics["nll_loss"]), (wanted, wanted))
    torch.testing.assert_close(*(torch.autograd.grad(x, logits) for x in (loss, wanted)))
    assert metrics["num_tokens"] == (labels >= 0).sum()


def test_micro_batches_of_unequal_size():
    labels = torch.zeros(3, dtype=torch.long)
    first = fa.sft_loss(torch.tensor([-4.0]), labels[:1], normalizer=4)
    second = fa.sft_loss(torch.zeros(3), labels, normalizer=4)
    assert first.loss + second.loss == 1
    assert first.metrics["nll_loss"] == 4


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_smoothing": 0.1}, "label_smoothing needs the mean_logprobs of policy"),
        ({"z_loss": 0.1}, "z_loss needs the logsumexp of policy"),
        ({"label_smoothing": 1.1}, "label_smoothing must be finite and ≥ 0 and ≤ 1"),
        ({"z_loss": -1}, "z_loss must be finite and ≥ 0"),
        ({"loss_type": "dft", "label_smoothing": 0.1}, "would ignore label_smoothing"),
        ({"loss_type": "focal"}, "loss_type must be one of"),
        ({"aggregation": "sum"}, "aggregation must be one of"),
        ({"weights": torch.ones(2, 1)}, r"weights has shape \[2, 1\].*\[2, 3\]"),
    ],
)
@pytest.mark.parametrize("wrap", [torch.clone, fa.TokenStats], ids=["logprobs", "stats"])
def test_bad_arguments(wrap, options, message):
    with pytest.raises(ValueError, match=message):
        fa.sft_loss(wrap(-torch.ones(2, 3)), torch.zeros(2, 3).long(), **options)
