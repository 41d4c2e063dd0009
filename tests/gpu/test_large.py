"""Real sizes: offsets past 2³¹, and the races and tensor-core rounding that only they show."""

from dataclasses import replace

import pytest
import torch

import fastalign as fa
from tests.gpu.steps import assert_as_float64
from tests.suite.cases import (
    GRADIENT_ERROR,
    HEAD_FORMS,
    Case,
    assert_gradients,
    assert_same_bits,
    assert_values,
    logits_case,
    results,
)
from tests.suite.divergences import KINDS, Distilled

REHEARSES = True


def sized(gpu, real, rehearsed, gibibytes):
    if gpu.device == "cpu":
        return rehearsed or pytest.skip("needs a GPU")
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")
    return real


def normal(gpu, *shape, deviation=1.0):
    return torch.empty(shape, dtype=torch.bfloat16, device=gpu.device).normal_(0, deviation)


def head(gpu, tokens, size, vocabulary):
    tensors = normal(gpu, tokens, size), normal(gpu, vocabulary, size, deviation=2 / size**0.5)
    labels = torch.randint(vocabulary, (tokens,), device=gpu.device)
    return Case(tuple(x.requires_grad_() for x in tensors), labels, {}, {"backend": gpu.backend})


@pytest.mark.parametrize("way", ["fresh", "in_place", "divergence"])
def test_logits_past_32_bits(gpu, way):
    """They have more than 2³¹ elements, in rows of every alignment."""
    rows, vocabulary = sized(gpu, (16_385, 131_073), (9, 131), 14 if way == "divergence" else 10)
    labels = torch.randint(vocabulary, (rows,))
    case = logits_case(gpu, normal(gpu, rows, vocabulary, deviation=3), labels)
    if way == "divergence":
        teacher = Case((normal(gpu, rows, vocabulary, deviation=3),), case.labels)
        case = Distilled(**vars(case), teacher=teacher)
    last = replace(case.map(lambda x: x[-8:].clone()), labels=case.labels[-8:])
    assert_as_float64(last)
    expected, ulp = results(last), GRADIENT_ERROR[torch.bfloat16]

    case.common["inplace_backward"] = way == "in_place"
    found, gradient = results(case)
    torch.testing.assert_close(found[-8:], expected[0], rtol=0, atol=1e-5)
    torch.testing.assert_close(gradient[-8:], expected[1], rtol=ulp, atol=1e-30)
    # Each row of the gradient sums to 0, which a skipped or repeated piece would break.
    assert max(part.float().sum(1).abs().max() for part in gradient.split(512)) < ulp


def test_a_head_past_32_bits(gpu):
    """The head, its gradient and the cache inside that all have more than 2³¹ elements."""
    (size, start), tail = sized(gpu, (8192, 2**18), (16, 2**11), 12), 1000
    weight = normal(gpu, start + tail, size, deviation=1 / size**0.5).requires_grad_()
    bias = torch.full((len(weight),), -torch.inf, device=gpu.device)
    bias[-tail:] = 0
    hidden = normal(gpu, 300, size).requires_grad_()
    labels = torch.randint(tail, (300,), device=gpu.device)
    logits = fa.LazyLogits(hidden, weight, bias)
    found = fa.token_logprobs(logits, labels + start, backend=gpu.backend)
    hidden_grad, weight_grad = torch.autograd.grad(found.sum(), (hidden, weight))

    exact = Case((hidden, weight[-tail:]), labels).exact()
    wanted = exact.naive().logprobs
    assert_values(found, wanted)
    assert_gradients((hidden_grad, weight_grad[-tail:]), exact.gradients(wanted))
    assert not any(rows.any() for rows in weight_grad[:-tail].split(2**14))


def assert_right_and_repeatable(case):
    assert_as_float64(case)
    first = results(case)
    for _ in range(5):  # a race seldom ends the same way each time
        assert_same_bits(results(case), first)


@pytest.mark.parametrize("form", HEAD_FORMS)
@pytest.mark.parametrize("size", [896, 4096, 8192])
def test_a_head_of_real_size(gpu, form, size):
    case = head(gpu, *sized(gpu, (1201, size, 50_257), (40, 16, 131), 12))
    hidden, weight = case.tensors
    weight.requires_grad_(form != "frozen")
    case.head["cache_bytes"] = 0 if form == "uncached" else None
    assert_right_and_repeatable(case)
    if gpu.backend == "triton" and gpu.device == "cuda":
        first = case.logprobs()
        with torch.no_grad():
            part = replace(case, tensors=(hidden[333:700], weight), labels=case.labels[333:700])
            assert torch.equal(part.stats().logprobs, first[333:700])


@pytest.mark.parametrize("kind", KINDS)
def test_two_heads_of_real_size(gpu, kind):
    """The first tokens are kept by forward, and the others multiplied again."""
    tokens, sizes, vocabulary = sized(gpu, (1201, (896, 2048), 50_257), (40, (16, 24), 131), 12)
    student, teacher = (head(gpu, tokens, size, vocabulary) for size in sizes)
    assert_right_and_repeatable(Distilled(**vars(student), teacher=teacher, kind=kind))


def test_two_heads_need_less_memory_than_one_models_logits(gpu):
    tokens, vocabulary = sized(gpu, (16_384, 131_072), None, 8)
    student, teacher = (head(gpu, tokens, size, vocabulary) for size in (896, 2048))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    Distilled(**vars(student), teacher=teacher).logprobs().sum().backward()
    gradients = sum(x.nbytes for x in student.tensors)
    assert torch.cuda.max_memory_allocated() - before - gradients < tokens * vocabulary
