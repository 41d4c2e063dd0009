"""The primitive and the divergence behave like any other PyTorch operation."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastalign as fa
from tests.suite.cases import assert_gradients, assert_same_bits, assert_values, build, peaked
from tests.suite.divergences import EVERY_FORM, draw, models

every_form = pytest.mark.parametrize("form", EVERY_FORM)


@pytest.mark.parametrize("form", ["head", "frozen", "head-reverse_kl", "frozen-reverse_kl"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_multiplies_in_its_type(target, form, dtype):
    case = draw(target, form, (2, 30), 17)
    rounded = case.map(lambda x: x.to(dtype))
    with torch.autocast(torch.device(target.device).type, dtype=dtype):
        found = case.logprobs()
        gradients = case.gradients(found)
    assert {found.dtype, *(gradient.dtype for gradient in gradients)} == {torch.float32}
    assert_values(found, rounded.exact().naive().logprobs)
    assert_gradients(gradients, rounded.exact_gradients(), dtype)


@pytest.mark.parametrize("narrow", [0, 1], ids=["hidden", "weight"])
def test_mixed_types_multiply_in_the_wider(target, narrow):
    case = build(target, "head", *peaked(hidden_size=17))
    tensors = list(case.tensors)
    tensors[narrow] = tensors[narrow].detach().bfloat16().requires_grad_()
    case.tensors = tuple(tensors)
    logprobs = case.logprobs()
    assert_values(logprobs, case.exact().naive().logprobs)
    assert_gradients(case.gradients(logprobs), case.exact_gradients())


@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(target, form, reentrant):
    case = build(target, form, *peaked())
    checkpoint(lambda _: case.logprobs(), case.tensors[0], use_reentrant=reentrant).sum().backward()
    assert_gradients([leaf.grad for leaf in case.leaves], case.exact_gradients())


def test_two_calls_share_a_head_and_accumulate(target):
    case = build(target, "head", *peaked((2, 4)))
    hidden, weight = case.tensors
    for _ in range(2):
        halves = [
            fa.token_logprobs(fa.LazyLogits(hidden[i], weight), case.labels[i], **case.common)
            for i in range(2)
        ]
        (torch.stack(halves).sum() / 2).backward()
    assert_gradients([hidden.grad, weight.grad], case.exact_gradients())


@every_form
def test_loss_scale_applies_before_rounding(target, form):
    case = draw(target, form, dtype=torch.float16)
    found = case.gradients(case.logprobs().sum() / 2**20 * 65536)
    assert_gradients(found, case.exact_gradients(torch.full((2, 5), 1 / 16)))


@every_form
def test_the_result_may_change_the_inputs_do_not_and_backward_runs_twice(target, form):
    case = draw(target, form)
    before, first = case.map(torch.clone), case.tensors[0]
    found = case.logprobs()
    found *= 3
    loss = found.sum() + first.square().sum()  # another use of the input, which backward reads
    wanted = list(case.exact_gradients(torch.full((2, 5), 3)))
    wanted[0] += 2 * first.detach().cpu()
    assert_gradients(case.gradients(loss), wanted)
    loss.backward()
    assert_gradients([leaf.grad for leaf in case.leaves], wanted)
    assert all(x.grad is None for teacher in models(case)[1:] for x in teacher.tensors)
    assert_same_bits(*([model.tensors for model in models(x)] for x in (case, before)))


@every_form
def test_second_derivative_is_refused(target, form):
    case = draw(target, form)
    gradient = torch.autograd.grad(case.logprobs().sum(), case.leaves, create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.square().sum().backward()
