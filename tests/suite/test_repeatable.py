"""Promise 3: the same bits on every run and, on the `cpu` and `triton` backends, in every batch."""

from dataclasses import replace

import pytest
import torch

from tests.suite.cases import FORMS, assert_same_bits, build, name_of, peaked, results


@pytest.mark.parametrize("form", FORMS)
def test_two_runs_give_the_same_bits(target, form):
    case = build(target, form, *peaked(), dtype=torch.bfloat16)
    assert_same_bits(results(case), results(case))


@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_a_token_has_the_same_bits_in_any_batch(target, form, dtype):
    case = build(target, form, *peaked((19,), 40, 531, live=1), dtype=dtype, temperature=0.7)
    together = case.logprobs()
    with torch.no_grad():
        variants = [(case.logprobs(), together), (case.stats().logprobs, together)]
        for rows in (slice(17, 18), slice(2, 7)):
            tensors = (case.tensors[0][rows].clone(), *case.tensors[1:])
            part = replace(case, tensors=tensors, labels=case.labels[rows])
            variants.append((part.logprobs(), together[rows]))
        padded = replace(case, labels=case.labels.clone())
        padded.labels[::2] = -100
        variants.append((padded.logprobs()[1::2], together[1::2]))
    # The other backends multiply with a BLAS, whose order of summation follows the shape.
    tolerance = 0 if target.backend in ("cpu", "triton") else 1e-5
    for found, expected in variants:
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
