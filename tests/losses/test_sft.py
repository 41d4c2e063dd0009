import pytest
import torch
from torch.nn.functional import cross_entropy

import fastalign as fa
from tests.suite.cases import peaked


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
