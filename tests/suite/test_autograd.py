"""Promise 4: the primitive behaves like any other PyTorch operation."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastalign as fa
from tests.suite.cases import FORMS, assert_gradients, assert_values, build, peaked


def exact_gradients(case):
    exact = case.exact()
    return exact.gradients(exact.naive().logprobs)


@pytest.mark.parametrize("form", ["head", "frozen"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_multiplies_in_its_type(target, form, dtype):
    hidden, weight, labels = peaked((2, 30), 17)
    case = build(target, form, hidden, weight, labels)
    rounded = build(target, form, hidden, weight, labels, dtype=dtype)
    with torch.autocast(torch.device(target.device).type, dtype=dtype):
        logprobs = case.logprobs()
        gradients = case.gradients(logprobs)
    assert {logprobs.dtype, *(gradient.dtype for gradient in gradients)} == {torch.float32}
    assert_values(logprobs, rounded.exact().naive().logprobs)
    assert_gradients(gradients, exact_gradients(rounded), dtype)


@pytest.mark.parametrize("narrow", [0, 1], ids=["hidden", "weight"])
def test_mixed_types_multiply_in_the_wider(target, narrow):
    case = build(target, "head", *peaked(hidden_size=17))
    tensors = list(case.tensors)
    tensors[narrow] = tensors[narrow].detach().bfloat16().requires_grad_()
    case.tensors = tuple(tensors)
    logprobs = case.logprobs()
    assert_values(logprobs, case.exact().naive().logprobs)
    assert_gradients(case.gradients(logprobs), exact_gradients(case))


@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, form, reentrant):
    case = build(target, form, *peaked())
    checkpoint(lambda _: case.logprobs(), case.tensors[0], use_reentrant=reentrant).sum().backward()
    assert_gradients([leaf.grad for leaf in case.leaves], exact_gradients(case))


@pytest.mark.parametrize("form", FORMS)
def test_saved_tensors_may_be_offloaded(target, form):
    case = build(target, form, *peaked())
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        logprobs = case.logprobs()
    assert_gradients(case.gradients(logprobs), exact_gradients(case))


def test_two_calls_share_a_head_and_accumulate(target):
    case = build(target, "head", *peaked((2, 4)))
    hidden, weight = case.tensors
    for _ in range(2):
        halves = [
            fa.token_logprobs(fa.LazyLogits(hidden[i], weight), case.labels[i], **case.common)
            for i in range(2)
        ]
        (torch.stack(halves).sum() / 2).backward()
    assert_gradients([hidden.grad, weight.grad], exact_gradients(case))
