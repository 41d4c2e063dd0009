"""Every backend's log-probs, statistics and gradients against float64."""

import pytest
import torch

from fastalign.backends.interface import Rows
from fastalign.backends.registry import select
from tests.suite.cases import (
    DTYPES,
    FORMS,
    HEAD_FORMS,
    assert_gradients,
    assert_matches_float64,
    assert_same_bits,
    build,
    name_of,
    peaked,
)


def chunk_width(target, hidden_size, dtype):
    device = torch.device(target.device)
    hidden = torch.zeros(4, hidden_size, dtype=dtype, device=device)
    rows = Rows(hidden, hidden.new_zeros(4, dtype=torch.long), hidden.new_ones(4).float(), 1.0, 0.0)
    return select(target.backend, device, dtype).chunk_kernels(rows).width


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
def test_odd_sizes(target, form, dtype):
    assert_matches_float64(build(target, form, *peaked((2, 5), 37, 301), dtype=dtype))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("entropy", [False, True], ids=["logprobs", "entropy"])
def test_every_transform(target, form, entropy):
    head = {"bias": torch.randn(83), "scale": 1.3, "softcap": 12.0}
    common = {"temperature": torch.tensor([0.7, 1.0, 1.9]), "mask": torch.rand(3, 4) < 0.9}
    case = build(target, form, *peaked((3, 4)), shift=True, **head, **common)
    assert_matches_float64(case, entropy_upstream=torch.randn(3, 4) if entropy else None)


@pytest.mark.parametrize("form", ["logits", "head"])
def test_gradient_of_the_entropy_alone(target, form):
    case = build(target, form, *peaked(), dtype=torch.bfloat16)
    assert_matches_float64(case, upstream=torch.zeros(2, 5), entropy_upstream=torch.randn(2, 5))


@pytest.mark.parametrize("form", HEAD_FORMS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_several_chunks(target, form, dtype):
    width = chunk_width(target, 16, dtype)
    hidden, weight, labels = peaked((1, 5), 16, 2 * width + 3, live=1)
    labels[0, :3] = torch.tensor([width - 1, width, 2 * width + 2])
    assert_matches_float64(build(target, form, hidden, weight, labels, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_a_transposed_head_gets_its_gradient_in_its_own_layout(target, dtype):
    vocabulary = chunk_width(target, 70, dtype) + 37 if target.backend == "cpu" else 101
    case = build(target, "head", *peaked((3,), 70, vocabulary), dtype=dtype)
    weight = case.tensors[1].detach().T.contiguous().T.requires_grad_()
    case.tensors = (case.tensors[0], weight)
    assert_matches_float64(case)
    for upstream in (torch.ones(3), torch.zeros(3)):
        assert case.gradients(case.logprobs(), upstream)[1].stride() == weight.stride()


@pytest.mark.parametrize("form", FORMS)
def test_any_upstream_gradient_and_rows_that_are_read_in_place(target, form):
    """When every position is live, the pass's rows are the caller's own memory."""
    case = build(target, form, *peaked(live=1), temperature=torch.tensor([0.7, 1.3]))
    before, upstream = case.map(torch.clone), torch.randn(2, 5) * torch.tensor([0, 1, 0, 1, 1])
    stride_0 = torch.tensor(3.0, device=target.device).expand(2, 5)
    for each in (stride_0, upstream):
        gradients = case.gradients(case.logprobs(), each)
        assert_gradients(gradients, before.exact_gradients(each))
    assert not gradients[0][:, [0, 2]].any()
    assert not any(g.any() for g in case.gradients(case.logprobs(), torch.zeros(2, 5)))
    assert_same_bits(case.tensors, before.tensors)


@pytest.mark.parametrize("trains", [(1,), (2,), (0, 2)], ids=["weight", "bias", "hidden_and_bias"])
def test_only_some_inputs_train(target, trains):
    case = build(target, "head", *peaked(), torch.randn(83))
    for index, tensor in enumerate(case.tensors):
        tensor.requires_grad_(index in trains)
    assert_matches_float64(case)


@pytest.mark.parametrize("form", ["logits", "head", "frozen"])
@pytest.mark.parametrize(("hidden_size", "vocabulary"), [(1, 2), (3, 1)])
def test_smallest_sizes(target, form, hidden_size, vocabulary):
    hidden, weight = torch.randn(1, hidden_size), torch.randn(vocabulary, hidden_size)
    assert_matches_float64(build(target, form, hidden, weight, [0], dtype=torch.bfloat16))


@pytest.mark.parametrize("form", ["logits", "head"])
@pytest.mark.parametrize("shift", [False, True])
def test_packed_sequences(target, form, shift):
    options = {
        "cu_seqlens": torch.tensor([0, 7, 7, 9, 12], dtype=torch.int32),
        "temperature": torch.tensor([0.5, 9.0, 1.0, 2.0]),
    }
    assert_matches_float64(build(target, form, *peaked((1, 12), live=1), shift=shift, **options))


@pytest.mark.parametrize("shift", [False, True])
def test_gradient_can_overwrite_the_logits(target, shift):
    case = build(target, "logits", *peaked(), dtype=torch.bfloat16, shift=shift)
    (expected,) = case.gradients(case.logprobs())
    case.common["inplace_backward"] = True
    (gradient,) = case.gradients(case.logprobs())
    assert gradient.data_ptr() == case.tensors[0].data_ptr()
    assert torch.equal(gradient, expected)
