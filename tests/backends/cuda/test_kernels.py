"""The seams of the CUDA kernels: chunks, steps, tiles and alignments. The suite has the rest."""

import math

import pytest
import torch

from tests.suite.cases import (
    DTYPES,
    assert_matches_float64,
    assert_same_bits,
    build,
    logits_case,
    name_of,
    peaked,
    results,
)

BACKEND = "cuda"
#: The bytes of a row that a block takes in one step.
STEP_BYTES = 16384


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
def test_rows_at_every_alignment(target, dtype, steps, extra):
    step = STEP_BYTES // dtype.itemsize
    vocabulary = steps * step + extra
    seams = torch.tensor([0, 7, 8, step // 4, step - 1, step, vocabulary - 2, vocabulary - 1])
    logits = random_logits(target, 8, vocabulary, dtype)
    dense = logits_case(target, logits, seams % vocabulary, temperature=0.8)
    assert_matches_float64(dense, entropy_upstream=torch.randn(8))
    expected, (memory, view) = results(dense), staggered(logits)
    for inplace in (False, True):
        case = logits_case(target, view, dense.labels, temperature=0.8, inplace_backward=inplace)
        assert_same_bits(results(case), expected)
    assert torch.equal(memory[:, :vocabulary], expected[1])
    assert memory[:, vocabulary:].isnan().all()


@pytest.mark.parametrize("vocabulary", [17, STEP_BYTES // 2 + 1])
def test_a_row_that_ends_with_its_allocation(target, vocabulary):
    """ASan then sees a chunk that reaches past the row, which would not change any result."""
    for offset in range(8):
        memory = random_logits(target, 1, offset + vocabulary, torch.bfloat16)
        assert_matches_float64(logits_case(target, memory[:, offset:], [3]))


def test_strided_columns_over_several_steps(target):
    logits = random_logits(target, 3, STEP_BYTES + 5, torch.bfloat16)
    dense = logits_case(target, logits, [STEP_BYTES + 4, -100, 0])
    transposed = logits.detach().T.contiguous().T
    case = logits_case(target, transposed, dense.labels, inplace_backward=True)
    assert_same_bits(results(case), results(dense))


@pytest.mark.parametrize("slope", [-1, 1], ids=["falling", "rising"])
def test_the_maximum_moves_with_every_step(target, slope):
    logits = slope * torch.linspace(-100, 100, STEP_BYTES, device=target.device)[None]
    assert_matches_float64(logits_case(target, logits, [5000]))


def test_huge_logits_with_a_temperature(target):
    """A fused `x · factor − max` would leave the product's rounding error, and overflow."""
    logits = torch.tensor([[3e30, 3e30, -1e30]], device=target.device)
    case = logits_case(target, logits, [0], temperature=0.7)
    logprobs = case.logprobs()
    assert logprobs.item() == pytest.approx(-math.log(2), abs=1e-6)
    assert case.gradients(logprobs)[0][0].tolist() == pytest.approx([0.5 / 0.7, -0.5 / 0.7, 0])


@pytest.mark.parametrize("dtype", DTYPES, ids=name_of)
@pytest.mark.parametrize("dropped", [0, 0.2], ids=["all_active", "some_zero"])
@pytest.mark.parametrize(
    ("tokens", "hidden_size"),
    [(64, 64), (70, 72), (70, 76), (70, 77), (150, 96), (150, 99)],
)
def test_caches_of_every_alignment(target, dtype, dropped, tokens, hidden_size):
    """The cache has a row of `hidden_size` elements for each column, and as many tokens at most."""
    hidden, weight, labels = peaked((tokens,), hidden_size, 131, live=1)
    labels[:4] = torch.tensor([0, 127, 128, 130])
    case = build(target, "head", hidden, weight, labels, dtype=dtype, softcap=15.0)
    assert_matches_float64(case, upstream=torch.randn(tokens) * (torch.rand(tokens) >= dropped))


def test_a_tile_of_impossible_columns(target):
    hidden, weight, _ = peaked((3,), 8, 300)
    bias = torch.zeros(300)
    bias[100:260] = -math.inf
    case = build(target, "head", hidden, weight, [0, 99, 299], bias)
    found = [x.cpu().double() for x in results(case)]
    wanted = [case.exact().naive().logprobs, *case.exact_gradients()]
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)
