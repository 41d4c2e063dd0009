"""Heads of real widths, whose matmuls go round the pipeline's stages many times."""

from dataclasses import replace

import pytest
import torch

import fastalign as fa
from tests.gpu.steps import assert_as_float64
from tests.suite.cases import (
    FORMS,
    Case,
    assert_gradients,
    assert_same_bits,
    assert_values,
    relative_error,
)

REHEARSES = True

KINDS = {
    "bfloat16": (torch.bfloat16, {}),
    "float16": (torch.float16, {}),
    "float32": (torch.float32, {}),
    "softcap": (torch.bfloat16, {"softcap": 30.0}),
}


def text_like(gpu, size, dtype=torch.bfloat16, *, frozen=False, **head):
    """As in text, a few entries are likely everywhere. A rehearsal takes far smaller sizes."""
    tokens, vocabulary = 333, 20_011
    if gpu.device == "cpu":
        tokens, size, vocabulary = 21, size // 112, 301
    hidden = torch.randn(tokens, size, device=gpu.device)
    weight = torch.randn(vocabulary, size, device=gpu.device) * (1.5 / size**0.5)
    ranks = torch.randperm(vocabulary, device=gpu.device) + 1
    hidden[:, 0], weight[:, 0] = 1, 8 - 1.8 * ranks.log()
    labels = (hidden @ weight.T / 1.5).softmax(1).multinomial(1)[:, 0]
    labels[1::7] = -100
    tensors = hidden.to(dtype).requires_grad_(), weight.to(dtype).requires_grad_(not frozen)
    return Case(tensors, labels, head, {"backend": gpu.backend})


@pytest.mark.parametrize(
    ("size", "kind"),
    [
        (896, "bfloat16"),
        (4096, "bfloat16"),
        (8192, "bfloat16"),
        (4096, "float16"),
        (4096, "softcap"),
        (4096, "float32"),
    ],
)
@pytest.mark.parametrize("cached", [0.5, 1])
def test_every_tile(gpu, size, kind, cached):
    """With a cache of half the columns, backward both multiplies it and recomputes."""
    dtype, head = KINDS[kind]
    case = text_like(gpu, size, dtype, **head)
    case.head["cache_bytes"] = int(cached * len(case.labels) * case.tensors[1][:, 0].nbytes)
    assert_as_float64(case)


@pytest.mark.parametrize("frozen", [False, True], ids=["trains", "frozen"])
@pytest.mark.parametrize("size", [896, 4096])
def test_the_shortlist(gpu, size, frozen):
    """Forward keeps its bits, a draw is near the exact gradient, and the draws' mean is nearer."""
    noise, draws = 0.05, 16
    case = text_like(gpu, size, frozen=frozen)
    noisy, upstream = replace(case, head={"grad_noise": noise}), torch.randn(case.labels.shape)
    logprobs = noisy.logprobs()
    assert_same_bits(logprobs, case.logprobs())
    wanted = case.exact_gradients(upstream)

    sums = [torch.zeros_like(leaf, dtype=torch.float32) for leaf in case.leaves]
    for seed in range(draws):
        torch.manual_seed(seed)
        found = noisy.gradients(logprobs, upstream)
        assert 0 < fa.kept_share() < 0.7
        for total, gradient in zip(sums, found, strict=True):
            total += gradient
    for last, total, gradient in zip(found, sums, wanted, strict=True):
        assert relative_error(last, gradient) < 3 * noise
        assert relative_error(total / draws, gradient) < 3 * noise / draws**0.5


@pytest.mark.parametrize("form", [form for form in FORMS if form != "uncached"])
def test_compiled_with_cuda_graphs(gpu, form):
    """The first steps warm up and record, and the later ones replay, each with other live rows."""
    case = text_like(gpu, 896, frozen=form == "frozen")
    if form == "logits":
        hidden, weight = case.tensors
        case = replace(case, tensors=((hidden @ weight.T).detach().requires_grad_(),))

    def loss(first, labels):
        source = first * 2  # work on either side, for the graphs to hold
        if form != "logits":
            source = fa.LazyLogits(source, case.tensors[1])
        return fa.token_logprobs(source, labels, backend=gpu.backend).mean()

    torch.compiler.reset()
    options = {"mode": "reduce-overhead"} if gpu.device == "cuda" else {"backend": "aot_eager"}
    compiled = torch.compile(loss, fullgraph=True, **options)
    for step in range(4):
        labels = case.labels.roll(step)
        labels[:step] = -100
        torch.compiler.cudagraph_mark_step_begin()
        value = compiled(case.tensors[0], labels)
        found = [x.clone() for x in (value.detach(), *torch.autograd.grad(value, case.leaves))]
        value = loss(case.tensors[0], labels)
        assert_values(found[0], value.detach().cpu())
        wanted = torch.autograd.grad(value, case.leaves)
        assert_gradients(found[1:], [gradient.cpu().double() for gradient in wanted])
