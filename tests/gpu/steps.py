"""One training step of each fused kind, as a function of a case's tensors."""

from functools import partial

import torch

import fastalign as fa
from tests.backends.tensor_cores import logprob_bound
from tests.suite.cases import assert_gradients, build, peaked
from tests.suite.divergences import KINDS, Distilled, models


def make_case(target, form):
    """Large enough for several programs, with an odd vocabulary."""
    return build(target, form, *peaked((4, 40), 64, 9001), dtype=torch.bfloat16, shift=True)


def _constant(case, value):
    return torch.full_like(case.labels, value, dtype=torch.float32)


def dpo(case):
    beta = fa.DynamicBeta(_constant(case, 1.0)[:2, 0])
    reference = case.tensors[0].detach() / 2 if len(case.tensors) == 1 else _constant(case, -5.0)
    return fa.dpo_loss(case.source(), case.labels, reference, beta=beta, **case.common)


def grpo(case):
    old = _constant(case, -5.0)
    options = {"old_logprobs": old, "reference": old, "kl_coef": 0.1, "entropy_coef": 0.01}
    return fa.grpo_loss(case.source(), case.labels, old[:, 0], **options, **case.common)


def is_reshape(case):
    old = _constant(case, -5.0)
    options = {"old_logprobs": old, "gamma": "adaptive", "level": "token"}
    return fa.is_reshape_loss(case.source(), case.labels, -old[:, 0], **options, **case.common)


def divergence(case, kind):
    halved = case.map(lambda x: x / 2).source()
    found = fa.token_divergence(case.source(), case.labels, halved, kind=kind, **case.common)
    return found.sum(), {}


DIVERGENCES = [partial(divergence, kind=kind) for kind in KINDS]
LOSSES = (dpo, grpo, is_reshape, *DIVERGENCES)


def step(loss_of, case):
    """The loss, its metrics and its gradients, in one list."""
    loss, metrics = loss_of(case)
    return [loss.detach(), *metrics.values(), *torch.autograd.grad(loss, case.leaves)]


def assert_as_float64(case):
    """Like the suite's comparison, but on the GPU, where this much float64 takes no time."""
    exact, upstream = case.map(torch.Tensor.double), torch.randn(case.labels.shape)
    if isinstance(case, Distilled):
        found, names = fa.TokenStats(case.logprobs()), ["logprobs"]
    else:
        found, names = case.stats(), ["logprobs", "entropy"]
    wanted, limit = exact.naive(), 1e-4
    if len(case.tensors) > 1 and case.labels.is_cuda:  # on tensor cores
        limit = sum(logprob_bound(*model.tensors[:2]) for model in models(exact))
    for name in names:
        value = getattr(found, name).double()
        torch.testing.assert_close(value, getattr(wanted, name), rtol=0, atol=limit)
    gradients = [gradient.cpu() for gradient in exact.gradients(wanted.logprobs, upstream)]
    assert_gradients(case.gradients(found.logprobs, upstream), gradients)
