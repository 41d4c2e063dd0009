"""A frozen head with a LoRA or replaced rows, against the joined head in float64."""

import pytest
import torch

import fastalign as fa
from fastalign.logprobs.lazy import with_adapter
from tests.suite.cases import (
    GRADIENT_ERROR,
    Case,
    assert_gradients,
    assert_values,
    name_of,
    peaked,
    relative_error,
)

REPLACED = [0, 7, 1300, 1499]


class Adapted:
    def __init__(self, target, kind, dtype, **head):
        hidden, weight, labels = peaked((2, 9), 32, 1500)
        labels[0, 1:3] = torch.tensor(REPLACED[1:3])
        hidden[0, 1:3] = weight[REPLACED[1:3]]
        self.kind, self.head, self.backend = kind, head, target.backend
        if kind == "low rank":
            weight, adapter = weight[:, :16], weight[:, 16:]
        else:
            adapter = weight[REPLACED] + 0.3 * torch.randn(len(REPLACED), 32)
        self.hidden, self.weight, self.adapter, self.bias = (
            x.to(target.device, dtype).contiguous()
            for x in (hidden, weight, adapter, torch.randn(1500))
        )
        self.labels = labels.to(target.device)
        self.leaves = [x.requires_grad_() for x in (self.hidden, self.adapter)]

    def logprobs(self):
        plain = self.hidden[..., : self.weight.shape[1]]
        logits = fa.LazyLogits(plain, self.weight, self.bias, **self.head)
        replaced = () if self.kind == "low rank" else REPLACED
        logits = with_adapter(logits, self.hidden, self.adapter, replaced)
        return fa.token_logprobs(logits, self.labels, backend=self.backend)

    def exact(self):
        hidden, adapter = leaves = [x.detach().cpu().double().requires_grad_() for x in self.leaves]
        weight, bias = self.weight.cpu().double(), self.bias.cpu().double()
        if self.kind == "low rank":
            joined = torch.cat([weight, adapter], 1)
        else:
            joined = weight.index_copy(0, torch.tensor(REPLACED), adapter)
        logprobs = Case((hidden, joined, bias), self.labels.cpu(), self.head).naive().logprobs
        return logprobs, torch.autograd.grad(logprobs.sum(), leaves)


@pytest.mark.parametrize("kind", ["low rank", "replaced"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_values_and_gradients(target, kind, dtype):
    case = Adapted(target, kind, dtype, softcap=20.0)
    logprobs, (exact, gradients) = case.logprobs(), case.exact()
    assert_values(logprobs, exact)
    assert_gradients(torch.autograd.grad(logprobs.sum(), case.leaves), gradients)
    if dtype == torch.float32:
        case.adapter.requires_grad_(False)
        assert_gradients(torch.autograd.grad(case.logprobs().sum(), case.hidden), gradients[:1])


@pytest.mark.parametrize("kind", ["low rank", "replaced"])
def test_with_a_shortlist(target, kind):
    case = Adapted(target, kind, torch.float32, grad_noise=0.02)
    found, (_, exact) = torch.autograd.grad(case.logprobs().sum(), case.leaves), case.exact()
    assert fa.kept_share() < 0.7
    errors = list(map(relative_error, found, exact))
    assert max(errors) < 0.04
    assert (errors[1] <= GRADIENT_ERROR[torch.float32]) == (kind == "replaced")
