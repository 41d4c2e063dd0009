"""The seams of the CUDA kernels: chunks, steps, tiles and alignments. The suite has the rest."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fastalign.backends import blas, registry
from fastalign.backends import moments as algebra
from fastalign.backends.interface import Cache, Rows, Slab
from fastalign.logprobs.slabs import HeadCache
from tests.suite.cases import (
    DTYPES,
    Case,
    assert_gradients,
    assert_matches_float64,
    build,
    name_of,
    peaked,
)

#: The bytes of a row that a block takes in one step.
STEP_BYTES = 16384


def logits_case(target, logits, labels, **common):
    labels = torch.as_tensor(labels, device=target.device)
    return Case((logits.requires_grad_(),), labels, common={"backend": "cuda", **common})


def random_logits(target, rows, vocabulary, dtype):
    return (4 * torch.randn(rows, vocabulary)).to(target.device, dtype)


def staggered(logits):
    """A copy in which each row starts one element further past a multiple of 16 bytes."""
    rows, vocabulary = logits.shape
    memory = logits.new_full((rows, vocabulary + -vocabulary % 8 + 9), math.nan)
    memory[:, :vocabulary] = logits.detach()
    return memory, memory[:, :vocabulary].detach()


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize(("steps", "extra"), [(0, 7), (0, 21), (2, 8), (4, 13)])
def test_rows_at_every_alignment(cuda_target, dtype, steps, extra):
    step = STEP_BYTES // dtype.itemsize
    vocabulary = steps * step + extra
    seams = torch.tensor([0, 7, 8, step // 4, step - 1, step, vocabulary - 2, vocabulary - 1])
    logits = random_logits(cuda_target, 8, vocabulary, dtype)
    dense = logits_case(cuda_target, logits, seams % vocabulary, temperature=0.8)
    assert_matches_float64(dense, entropy_upstream=torch.randn(8))
    expected = dense.logprobs()
    (expected_gradient,) = dense.gradients(expected)

    memory, view = staggered(logits)
    for inplace in (False, True):
        common = {**dense.common, "inplace_backward": inplace}
        case = replace(dense, tensors=(view.requires_grad_(),), common=common)
        found = case.logprobs()
        assert torch.equal(found, expected)
        assert torch.equal(case.gradients(found)[0], expected_gradient)
    assert torch.equal(memory[:, :vocabulary], expected_gradient)
    assert memory[:, vocabulary:].isnan().all()


@pytest.mark.parametrize("vocabulary", [17, STEP_BYTES // 2 + 1])
def test_a_row_that_ends_with_its_allocation(cuda_target, vocabulary):
    """ASan then sees a chunk that reaches past the row, which would not change any result."""
    for offset in range(8):
        memory = random_logits(cuda_target, 1, offset + vocabulary, torch.bfloat16)
        assert_matches_float64(logits_case(cuda_target, memory[:, offset:], [3]))


def test_strided_columns_over_several_steps(cuda_target):
    logits = random_logits(cuda_target, 3, STEP_BYTES + 5, torch.bfloat16)
    dense = logits_case(cuda_target, logits, [STEP_BYTES + 4, -100, 0])
    transposed = logits.detach().T.contiguous().T
    case = logits_case(cuda_target, transposed, dense.labels, inplace_backward=True)
    found, expected = case.logprobs(), dense.logprobs()
    assert torch.equal(found, expected)
    assert torch.equal(case.gradients(found)[0], dense.gradients(expected)[0])


@pytest.mark.parametrize("slope", [-1, 1], ids=["falling", "rising"])
def test_the_maximum_moves_with_every_step(cuda_target, slope):
    logits = slope * torch.linspace(-100, 100, STEP_BYTES, device=cuda_target.device)[None]
    assert_matches_float64(logits_case(cuda_target, logits, [5000]))


def test_huge_logits_with_a_temperature(cuda_target):
    """A fused `x · factor − max` would leave the product's rounding error, and overflow."""
    logits = torch.tensor([[3e30, 3e30, -1e30]], device=cuda_target.device)
    case = logits_case(cuda_target, logits, [0], temperature=0.7)
    logprobs = case.logprobs()
    assert logprobs.item() == pytest.approx(-math.log(2), abs=1e-6)
    assert case.gradients(logprobs)[0][0].tolist() == pytest.approx([0.5 / 0.7, -0.5 / 0.7, 0])


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("dropped", [0, 0.2], ids=["all_active", "some_zero"])
@pytest.mark.parametrize(
    ("tokens", "hidden_size"),
    [(64, 64), (70, 72), (70, 76), (70, 77), (150, 96), (150, 99)],
)
def test_caches_of_every_alignment(cuda_target, dtype, dropped, tokens, hidden_size):
    """The cache has a row of `hidden_size` elements for each column, and as many tokens at most."""
    hidden, weight, labels = peaked((tokens,), hidden_size, 131, live=1)
    labels[:4] = torch.tensor([0, 127, 128, 130])
    case = build(cuda_target, "head", hidden, weight, labels, dtype=dtype, softcap=15.0)
    assert_matches_float64(case, upstream=torch.randn(tokens) * (torch.rand(tokens) >= dropped))


@pytest.mark.parametrize("stride", [32, 36])
def test_a_cache_leaves_its_neighbours_slots(cuda_target, stride):
    """It has 11 tokens from slot 8 on, and owns the rest of its last 8 slots."""
    hidden, weight, labels = (x.to(cuda_target.device) for x in peaked((21,), 8, 131, live=1))
    hidden, weight, ones = hidden.bfloat16(), weight.bfloat16(), hidden.new_ones(21)
    kernels = registry.load("cuda").slab_kernels(Rows(hidden, labels, ones, 1.0, 0.0))
    buffer = weight.new_full((132, stride), -1)
    cache = Cache(buffer[:131, 8:19], ones.new_empty((2, 11)))
    kernels.forward(Slab(0, weight, None), algebra.initial(21, hidden), cache, False)
    assert (cache.values >= 0).all()
    buffer[:131, 8:24] = -1
    assert (buffer == -1).all()


def test_a_cache_that_is_split_between_two_buffers(cuda_target):
    """`dW` has room for the first 2,048 columns, and backward's own slabs would be wider."""
    inputs = peaked((40,), 32, 2 * 2048 + 5, live=1)
    case = build(cuda_target, "head", *inputs, dtype=torch.bfloat16, cache_bytes=2**30)
    with mock.patch.object(blas, "_MAX_WIDTH", 2048):
        logprobs = case.logprobs()
    with (
        mock.patch.object(blas, "_MAX_WIDTH", 4096),
        mock.patch.object(HeadCache, "of", autospec=True, side_effect=HeadCache.of) as parts,
    ):
        found = case.gradients(logprobs)
    starts = [(call.args[0].split, call.args[1].start) for call in parts.mock_calls]
    assert starts == [(2048, 0), (2048, 2048)]
    exact = case.exact()
    assert_gradients(found, exact.gradients(exact.naive().logprobs))


def test_a_tile_of_impossible_columns(cuda_target):
    hidden, weight, _ = peaked((3,), 8, 300)
    bias = torch.zeros(300)
    bias[100:260] = -math.inf
    case = build(cuda_target, "head", hidden, weight, [0, 99, 299], bias)
    exact = case.exact()
    found, wanted = case.logprobs(), exact.naive().logprobs
    torch.testing.assert_close(
        (found, case.gradients(found)),
        (wanted, exact.gradients(wanted)),
        rtol=1e-5,
        atol=1e-5,
        check_dtype=False,
        check_device=False,
    )
