"""Inputs that have changed since they were made, or that were made for another call."""

import dataclasses
import io

import pytest
import torch
from torch.testing import assert_close

import fastalign as fa
from tests.suite.cases import peaked


def step(weight, how):
    weight.grad = torch.randn_like(weight)
    if how == "data":
        weight.data -= 0.1 * weight.grad
    else:
        torch.optim.AdamW([weight], lr=0.1, fused=how == "fused").step()


USES = {
    "old_logprobs": lambda new, labels, old: fa.ppo_loss(
        new, labels, torch.ones(2), old_logprobs=old
    ),
    "reference": fa.dpo_loss,
    "teacher": fa.distill_loss,
}


@pytest.mark.parametrize("how", ["plain", "fused", "data"])
@pytest.mark.parametrize("name", USES)
def test_a_kept_lazy_logits_does_not_follow_the_optimizer(name, how):
    hidden, weight, labels = peaked()
    old = fa.LazyLogits(hidden, weight.requires_grad_().detach())
    for _ in range(2):
        USES[name](fa.LazyLogits(hidden, weight), labels, old).loss.backward()
    step(weight, how)
    with pytest.raises(RuntimeError, match=f"head of {name} have changed"):
        USES[name](fa.LazyLogits(hidden, weight), labels, old)


def test_a_compiled_loss_gives_nan_for_it():
    hidden, weight, labels = peaked()
    old = fa.LazyLogits(hidden, weight)
    compiled = torch.compile(fa.token_logprobs, backend="eager", fullgraph=True)
    assert_close(compiled(old, labels), fa.token_logprobs(old, labels))
    weight.data += 1
    assert compiled(old, labels)[labels != -100].isnan().all()


@pytest.mark.parametrize("tokens", [20, 40], ids=["cached", "recomputed"])
def test_a_teacher_that_moves_before_backward(tokens):
    hidden, weight, labels = peaked((tokens,), live=1)
    theirs = weight + torch.randn_like(weight)

    def gradient(move):
        student = fa.LazyLogits(hidden.requires_grad_(), weight.requires_grad_())
        loss, _ = fa.distill_loss(student, labels, fa.LazyLogits(hidden.detach(), theirs))
        theirs.data.lerp_(weight.data, move)
        return torch.autograd.grad(loss, hidden)

    if tokens == 20:
        assert_close(gradient(0.0), gradient(0.5))
    else:
        gradient(0.0)
        with pytest.raises(RuntimeError, match="teacher's head has changed since forward"):
            gradient(0.5)


@pytest.mark.parametrize(
    "made", [{"temperature": 2.0}, {"temperature": torch.tensor([1.0, 2.0])}, {"shift": True}]
)
@pytest.mark.parametrize("as_stats", [False, True])
def test_a_top_k_remembers_how_it_was_made(made, as_stats):
    hidden, weight, labels = peaked()
    model, file = fa.LazyLogits(hidden, weight), io.BytesIO()
    labels[:, 0] = -100
    torch.save(fa.token_stats(model, labels, return_top_k=8, **made).top_k.to("cpu"), file)
    top = torch.load(io.BytesIO(file.getvalue()))

    def loss(teacher, **options):
        if not as_stats:
            return fa.distill_loss(model, labels, teacher, **options).loss
        return fa.distill_loss(
            fa.token_stats(model, labels, ids=teacher.ids, **options), labels, teacher
        ).loss

    assert loss(top, **made) < 1e-6
    with pytest.raises(
        ValueError, match=r"teacher was made (at another temperature|with shift=True)"
    ):
        loss(top)
    assert loss(fa.TopK(top.ids, top.logprobs), **made) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("has_tail", [True, False])
def test_a_half_precision_top_k_still_gives_a_lower_bound(dtype, has_tail):
    teacher = 5 * torch.randn(256, 500)
    student, labels = teacher / 2 + 2 * torch.randn(256, 500), teacher.argmax(1)
    top = fa.token_stats(teacher, labels, return_top_k=32).top_k
    half = top.to(dtype) if has_tail else dataclasses.replace(top.to(dtype), tail=None)
    whole, full, found = (
        fa.token_divergence(student, labels, x, kind="reverse_kl") for x in (teacher, top, half)
    )
    assert (found <= whole).all()
    if has_tail:
        assert_close(found, full, rtol=0.02, atol=0)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("larger", ["student", "teacher"])
@pytest.mark.filterwarnings("ignore:.*taken for padding")
def test_added_tokens_are_not_taken_for_padding(lazy, larger):
    hidden, weight, labels = peaked(live=1)
    hidden[..., 0] = 1

    def loss(size, labels):
        rows = torch.zeros(2, 24).index_fill_(1, torch.tensor(0), size)
        heads = [torch.cat([weight, rows]), weight][:: 1 if larger == "student" else -1]
        student, teacher = (fa.LazyLogits(hidden, x) if lazy else hidden @ x.T for x in heads)
        return fa.distill_loss(student, labels, teacher).loss

    assert loss(0.0, labels) < 1e-6
    with pytest.raises(ValueError, match="not padding: they hold most of its probability"):
        loss(30.0, labels)
    if larger == "student":
        with pytest.raises(ValueError, match="not padding: the label 84 is one of them"):
            loss(0.0, labels.index_fill(1, torch.tensor(0), 84))
