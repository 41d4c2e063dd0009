"""Sums of very many equal terms, whose float32 rounding errors all have one sign."""

import math

import pytest
import torch

import fastalign as fa
from fastalign.backends import moments, registry
from fastalign.backends.interface import Chunk, Rows
from tests.suite.cases import assert_gradients, assert_matches_float64, build, with_logits

VOCABULARY, TOKENS = 1_000_000, 2**17
FEW_ULP = 4 * 2**-23


def affordable(target, size):
    """A simulated GPU takes a shorter head; `test_small_parts_add_up` covers its long sums."""
    return size // 256 if target.backend in ("cuda", "triton") and target.device == "cpu" else size


@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
@pytest.mark.parametrize("shape", ["peak", "ramp"])
def test_a_million_columns(target, form, shape):
    vocabulary = VOCABULARY if form == "logits" else affordable(target, VOCABULARY)
    weight = torch.full((vocabulary, 2), 7.3)
    if shape == "peak":
        weight[0, 0] += 21
    else:  # every tile raises the maximum
        weight[:, 0] = torch.arange(vocabulary) * 2**-20
    weight[5, 1] = 0
    assert_matches_float64(build(target, form, [[1.0, 0.0]], weight, [5]), upstream=torch.ones(1))


def test_small_parts_add_up(target):
    """Each chunk is too small to change a float32 sum of 1, and together they change it."""
    backend, one = registry.load(target.backend), torch.ones(1, device=target.device)
    rows = Rows(one[:, None], torch.zeros_like(one, dtype=torch.int64), one, 1.0, 0.0)
    kernels, running = backend.chunk_kernels(rows), moments.initial(1, one)
    logits = [0.0, 0.0] + [-17.0] * 24
    for start, logit in enumerate(logits):
        kernels.forward(Chunk(start, logit * one[:, None], None), running, None, False)
    found = backend.finish(running, len(logits), False).logprobs.item()
    assert found == pytest.approx(-math.log(2 + 24 * math.exp(-17)), abs=2e-7)


@pytest.mark.parametrize("form", ["logits", "head"])
def test_an_infinite_sum_stays_infinite(target, form):
    logits = torch.zeros(1, 9000)
    logits[0, 1] = -math.inf
    assert with_logits(target, form, logits, [0]).stats().mean_logits.item() == -math.inf


def test_the_head_gradient_of_many_equal_tokens(target):
    tokens = affordable(target, TOKENS)
    tensors = torch.full((tokens, 16), 0.7), torch.randn(32, 16) / 4
    case = build(target, "head", *tensors, torch.zeros(tokens).long(), torch.randn(32))
    assert_gradients(case.gradients(case.logprobs()), case.exact_gradients())


def test_the_sums_of_a_long_pair_and_a_long_rollout(target):
    logprobs = torch.tensor([[-0.7], [-2.3]], device=target.device).repeat(1, TOKENS)
    labels, sums = torch.zeros_like(logprobs, dtype=torch.int64), logprobs.double().sum(1).float()
    _, metrics = fa.dpo_loss(logprobs, labels, sums, beta=1.0, backend=target.backend)
    assert abs(metrics["rewards/margins"]) <= FEW_ULP * sums.abs().max()
    advantages = logprobs.new_full((2,), 0.7)
    loss, _ = fa.grpo_loss(logprobs, labels, advantages, backend=target.backend)
    assert loss.item() == pytest.approx(-advantages[0].item(), rel=FEW_ULP)
