"""Promise 2, on the activations of SmolLM2-135M-Instruct."""

import functools

import pytest
import torch

import fastalign as fa
from benchmarks import accuracy, real_model
from benchmarks.contenders import naive_logprobs
from tests.suite.cases import DTYPES, name_of

BACKENDS = [("cpu", "cpu"), ("torch", "cpu")]
if torch.cuda.is_available():
    BACKENDS += [("triton", "cuda"), ("cuda", "cuda")]

activations = functools.cache(lambda: real_model.activations(64))


@functools.cache
def problem(dtype, device):
    """The inputs, the exact results, and naive PyTorch's errors."""
    hidden, weight, labels = (x.to(device) for x in activations())
    inputs = (hidden.to(dtype), weight.to(dtype), labels)
    exact = accuracy.exact_results(*inputs)
    return inputs, exact, accuracy.errors(naive_logprobs, inputs, exact)


@pytest.mark.parametrize(("backend", "device"), BACKENDS)
@pytest.mark.parametrize("cache_bytes", [None, 0], ids=["cached", "uncached"])
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_real_activations(backend, device, cache_bytes, dtype):
    def scorer(hidden, weight, labels):
        logits = fa.LazyLogits(hidden, weight, cache_bytes=cache_bytes)
        return fa.token_logprobs(logits, labels, backend=backend)

    inputs, exact, naive = problem(dtype, device)
    errors = accuracy.errors(scorer, inputs, exact)
    assert errors["worst_logprob"] <= 1e-4
    for name in ("hidden_grad", "weight_grad"):
        assert errors[name] <= (1e-5 if dtype == torch.float32 else naive[name])
    if dtype == torch.bfloat16:
        assert errors["worst_hidden_row"] <= 0.01
