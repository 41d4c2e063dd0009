"""`grad_noise` through every loss, every layout of the head, and the compiler."""

from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastalign as fa
from tests.losses.cases import CALLS, Data, each
from tests.suite.cases import relative_error
from tests.suite.test_shortlist import text_like


@pytest.fixture
def inputs():
    hidden, weight, labels, bias = text_like()
    return [x.requires_grad_() for x in (hidden.view(4, 10, -1), weight, bias)], labels.view(4, 10)


def assert_noisy_and_near(loss, leaves):
    """`loss` takes the noise. Its value must not depend on it, and its gradients only a little."""
    exact, noisy = loss(0.0), loss(0.03)
    assert torch.equal(exact, noisy)
    pairs = zip(torch.autograd.grad(noisy, leaves), torch.autograd.grad(exact, leaves), strict=True)
    for found, expected in pairs:
        assert 1e-4 < relative_error(found, expected.double()) < 0.1
    assert 0 < fa.kept_share() < 0.7


@each(CALLS)
@pytest.mark.parametrize("through_stats", [False, True])
def test_every_loss(inputs, loss, through_stats):
    leaves, labels = inputs
    data = replace(Data.draw((4, 10))[0], labels=labels)

    def value(noise):
        policy = fa.LazyLogits(*leaves, grad_noise=noise)
        if through_stats:
            policy = fa.token_stats(policy, labels, outputs=("entropy", "log_sum_sq_probs"))
        return loss(policy, torch.full((4, 10), -3.0), data, shift=not through_stats).loss

    assert_noisy_and_near(value, leaves)


@pytest.mark.parametrize("way", ["transposed", "autocast", "checkpoint", "only_bias", "only_head"])
def test_other_heads_and_settings(inputs, way):
    (hidden, weight, bias), labels = inputs
    if way == "transposed":
        weight = weight.detach().T.contiguous().T.requires_grad_()
    hidden.requires_grad_(not way.startswith("only"))
    weight.requires_grad_(way != "only_bias")

    def loss(noise):
        with torch.autocast("cpu", enabled=way == "autocast"):
            return fa.sft_loss(fa.LazyLogits(hidden, weight, bias, grad_noise=noise), labels).loss

    run = (lambda e: checkpoint(loss, e, use_reentrant=False)) if way == "checkpoint" else loss
    assert_noisy_and_near(run, [x for x in (hidden, weight, bias) if x.requires_grad])


def test_compiled_it_is_one_graph_and_the_same_draw(inputs):
    leaves, labels = inputs

    def score(noise):
        stats = fa.token_stats(fa.LazyLogits(*leaves, grad_noise=noise), labels)
        return stats.logprobs, stats.entropy  # the compiler gives the unused one a gradient of 0

    torch.compiler.reset()
    compiled = torch.compile(score, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, noise in enumerate([0.03, 0.07]):
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            found = torch.autograd.grad(compiled(noise)[0].sum(), leaves)
        assert fa.kept_share() < 0.7
        expected = torch.autograd.grad(score(noise)[0].sum(), leaves)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_an_entropy_bonus_says_that_backward_is_exact(inputs):
    leaves, labels = inputs
    loss, _ = fa.grpo_loss(
        fa.LazyLogits(*leaves, grad_noise=0.1), labels, torch.ones(4), entropy_coef=0.1
    )
    with pytest.warns(UserWarning, match="grad_noise has no effect: the entropy has a gradient"):
        torch.autograd.grad(loss, leaves)
    assert fa.kept_share() == 1


def test_offloading_says_that_backward_is_exact(inputs):
    leaves, labels = inputs
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss = fa.sft_loss(fa.LazyLogits(*leaves, grad_noise=0.1), labels).loss
    with pytest.warns(UserWarning, match="grad_noise has no effect: saved-tensor hooks"):
        found = torch.autograd.grad(loss, leaves)
    expected = torch.autograd.grad(fa.sft_loss(fa.LazyLogits(*leaves), labels).loss, leaves)
    torch.testing.assert_close(found, expected)
    assert fa.kept_share() == 1


def test_a_cache_would_go_unused(inputs):
    with pytest.warns(UserWarning, match="cache_bytes has no effect"):
        fa.LazyLogits(*inputs[0], grad_noise=0.01, cache_bytes="auto")


def test_each_call_has_its_own_kept_share():
    hidden, weight, labels, bias = text_like()
    peaked_model = fa.LazyLogits(hidden.requires_grad_(), weight, bias, grad_noise=0.05)
    loss, metrics = fa.sft_loss(peaked_model, labels)
    flat = fa.token_stats(fa.LazyLogits(hidden, weight / 100, grad_noise=0.01), labels, outputs=())
    assert metrics["kept_share"].isnan()
    (loss + flat.logprobs.sum()).backward()
    assert 0 < metrics["kept_share"] < 0.7
    assert flat.kept_share == 1
    assert "kept_share" not in fa.sft_loss(fa.LazyLogits(hidden, weight), labels).metrics
