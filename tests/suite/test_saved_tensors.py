"""What lies between forward and backward may be moved, copied, overwritten or held for long."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import fastalign as fa
from tests.suite.cases import FORMS, assert_gradients, build, peaked
from tests.suite.divergences import EVERY_FORM, draw


def with_gaps(tensor):
    """Equal values, with the dimensions in reverse order and every other element unused."""
    order = list(reversed(range(tensor.ndim)))
    doubled = torch.stack([tensor.permute(order), torch.full_like(tensor.permute(order), 7)], -1)
    return doubled[..., 0].permute(order)


@pytest.mark.parametrize("form", EVERY_FORM)
@pytest.mark.parametrize("all_live", [False, True])
def test_saved_tensors_may_be_offloaded(target, form, all_live):
    case = draw(target, form)
    if all_live:  # Nothing is then gathered, which would also have made it contiguous.
        case.labels.clamp_(min=0)
    with saved_tensors_hooks(torch.clone, with_gaps):
        found = case.logprobs()
    assert_gradients(case.gradients(found), case.exact_gradients())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("entropy_coef", [0.0, 0.1])
@pytest.mark.parametrize("copies", [False, True], ids=["same_key", "all_copied"])
def test_saved_tensors_may_come_back_with_other_strides(target, form, entropy_coef, copies):
    options = {"softcap": 9.0, "temperature": torch.tensor([0.7, 1.2]), "shift": True}
    case = build(target, form, *peaked(), torch.randn(83), **options)
    case.common["cu_seqlens"] = torch.tensor([0, 3, 10], device=target.device)
    advantages = torch.tensor([1.0, -2.0], device=target.device)

    def gradients():
        options = {"entropy_coef": entropy_coef, **case.common}
        return case.gradients(fa.grpo_loss(case.source(), case.labels, advantages, **options).loss)

    with saved_tensors_hooks(lambda x: x, lambda x: with_gaps(x) if copies or x.numel() > 1 else x):
        found = gradients()
    assert_gradients(found, [x.double().cpu() for x in gradients()])


@pytest.mark.parametrize(
    "hooked", ["both", "checkpoint", "the_other", "ours", "its_view", "its_source", "none"]
)
def test_in_place_backward_behind_hooks_gives_the_true_gradient(target, hooked):
    hidden, weight, labels = (x.to(target.device) for x in peaked())
    weight.requires_grad_()

    def hooks_if(*names):
        return save_on_cpu() if hooked in names else contextlib.nullcontext()

    def loss(inplace):
        with hooks_if("its_source"):
            z = (hidden @ weight.T).tanh() if hooked == "its_source" else hidden @ weight.T
        with hooks_if("both", "the_other", "its_view"):
            other = z.logsumexp(-1).square().mean()
        with hooks_if("both", "ours"):
            cut = slice(1 if hooked == "its_view" else 0, None)
            options = {"inplace_backward": inplace, "backend": target.backend}
            return other + fa.sft_loss(z[:, cut], labels[:, cut], **options).loss

    found = checkpoint(loss, True, use_reentrant=False) if hooked == "checkpoint" else loss(True)
    (expected,) = torch.autograd.grad(loss(False), weight)
    assert_gradients(torch.autograd.grad(found, weight), [expected.double().cpu()])


def test_hooks_on_earlier_layers_leave_backward_in_place(target):
    hidden, weight, labels = (x.to(target.device) for x in peaked())
    hidden = checkpoint(torch.tanh, hidden.requires_grad_(), use_reentrant=False)
    z = hidden @ weight.T
    loss = fa.sft_loss(z, labels, inplace_backward=True, backend=target.backend).loss
    loss.backward()
    assert z.sum(-1).abs().max() < 1e-6  # each row of a softmax's gradient adds up to 0


@pytest.mark.parametrize("form", FORMS)
def test_results_may_be_changed_in_place(target, form):
    case = build(target, form, *peaked())
    factors = torch.rand(2, 5, device=target.device)
    stats, untouched = case.stats(), case.stats()
    expected = case.gradients(((untouched.logprobs + untouched.entropy) * factors).sum())
    for values in (stats.logprobs, stats.entropy, stats.mean_logits, stats.log_sum_sq_probs):
        values *= factors
    found = case.gradients((stats.logprobs + stats.entropy).sum())
    assert_gradients(found, [x.double().cpu() for x in expected])


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("hidden_size", [12, 24, 64], ids=["one_fits", "two_fit", "all_fit"])
def test_forwards_that_wait_on_one_head_are_all_right(target, order, hidden_size):
    hidden, weight, labels = peaked(hidden_size=hidden_size)
    case = build(target, "head", hidden, weight, labels)
    calls = [replace(case, common={**case.common, "temperature": t}) for t in (1.0, 0.5, 2.0)]
    upstreams, pending = torch.randn(3, 2, 5), [call.logprobs() for call in calls]
    for index in order:
        expected = calls[index].exact_gradients(upstreams[index])
        assert_gradients(case.gradients(pending[index], upstreams[index]), expected)


def test_overwritten_logits_cannot_be_read_again(target):
    case = build(target, "logits", *peaked(), inplace_backward=True)
    logits = case.tensors[0] * 1
    other_use = logits.square().sum()
    fa.token_logprobs(logits, case.labels, **case.common).sum().backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other_use.backward()
