"""The seams of the Triton kernels, which the shared suite's sizes do not reach."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fastalign.backends import blas, registry
from fastalign.backends.triton import elementary
from fastalign.backends.triton.logits import EDGE, PIECE, SPAN
from fastalign.backends.triton.tiles import Tiling, tiling_for
from tests.backends.triton.targets import INTERPRETER, tf32_allowed
from tests.budget import LONG
from tests.suite.cases import (
    OUTPUTS,
    assert_gradients,
    assert_matches_float64,
    assert_same_bits,
    assert_values,
    build,
    logits_case,
    name_of,
    peaked,
    results,
)

BACKEND = "triton"
STEP, BOTH_EDGES = 4 * SPAN.value, 2 * EDGE.value


@pytest.fixture
def interpreter(target):
    if target.id != INTERPRETER:
        pytest.skip("only the interpreter sees addresses")
    from tests.backends.triton import interpreter

    return interpreter


def shifted(values, offset):
    """The same values, `offset` elements into an allocation that ends with them."""
    memory = values.new_full((offset + values.numel(),), math.nan)
    return memory[offset:].view(values.shape).copy_(values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "vocabulary", [15, 17, 31, 33, STEP + BOTH_EDGES, STEP + BOTH_EDGES + 1, PIECE.value + 9]
)
def test_every_column_counts_once(target, vocabulary, dtype):
    seams = [0, 15, 16, 16 + SPAN.value, 15 + STEP, 16 + STEP, -17, -16, -1]
    labels = [seam % vocabulary for seam in seams]
    # In a flat row every column weighs alike, and the seams' own stand out from the rest.
    logits = torch.randn(len(labels), vocabulary, device=target.device) / 4
    logits[:, labels] += 5
    case = logits_case(target, shifted(logits.to(dtype), 3), labels)
    assert_matches_float64(case, entropy_upstream=torch.randn(len(labels)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_a_row_has_the_same_bits_wherever_it_lies(target, dtype):
    # An odd vocabulary gives 16 copies of a row every alignment.
    row = (2 * torch.randn(2 * STEP + 1001, device=target.device)).to(dtype)
    case = logits_case(target, row.repeat(16, 1), [STEP + 5] * 16, temperature=0.9)
    stats = case.stats()
    (gradient,) = case.gradients(stats.logprobs)
    for result in (gradient, stats.logprobs, *(getattr(stats, name) for name in OUTPUTS)):
        assert (result == result[0]).all()

    strided = row[None].repeat_interleave(2, 1)[:, ::2]
    for logits in (strided, shifted(row[None], 5)):
        alone = logits_case(target, logits, [STEP + 5], temperature=0.9)
        assert_same_bits(results(alone), (stats.logprobs[:1], gradient[:1]))


def test_overwriting_a_slice_leaves_its_neighbours(target):
    whole = torch.randn(2, 3, PIECE.value + 12, device=target.device).bfloat16()
    before, inner = whole.clone(), (slice(None), slice(0, 2), slice(1, -2))
    case = logits_case(target, whole[inner], [[7, -100], [PIECE.value + 8, 0]])
    (expected,) = case.gradients(case.logprobs())
    case.common["inplace_backward"] = True
    case.gradients(case.logprobs())
    before[inner] = expected
    assert torch.equal(whole, before)


def test_only_rows_that_matter_are_read(target, interpreter):
    logits = torch.randn(4, 301).bfloat16()
    case = logits_case(target, logits, [-100, 5, -100, 300])

    def rows_read(action):
        with mock.patch.object(interpreter, "loads", []):
            result = action()
            offsets = np.concatenate(interpreter.loads).astype(np.int64) - logits.data_ptr()
        return result, set(offsets[(offsets >= 0) & (offsets < logits.nbytes)] // (2 * 301))

    logprobs, rows = rows_read(case.logprobs)
    assert rows == {1, 3}
    assert rows_read(lambda: case.gradients(logprobs, torch.tensor([1, 0, 1, 1])))[1] == {3}


def every_tile(target, kind):
    """A GPU's own. The interpreter can take any GPU's, but ignores warps and stages."""
    if target.id != INTERPRETER:
        return [getattr(registry.load("triton").tiling(torch.device(target.device)), kind)]
    names = ("sm_86", "sm_90", "gfx942") if LONG else ("sm_90",)
    tiles = (getattr(tiling_for(name), kind) for name in names)
    return {tile._replace(warps=0, stages=0, resident=0): tile for tile in tiles}.values()


@pytest.mark.parametrize(
    ("kind", "dtype", "size", "softcap"),
    [
        ("deep", torch.bfloat16, 576, None),
        ("shallow", torch.bfloat16, 577, None),
        ("heavy", torch.float16, 584, 9.0),
        ("wide", torch.float32, 200, None),
    ],
)
def test_every_tile(target, kind, dtype, size, softcap):
    """Two blocks of tokens and a last tile of one piece, from the cache and then recomputed.

    The hidden sizes go twice round every pipeline. One is padded, and one ends within a step.
    """
    hidden, weight, labels = peaked((140,), size, 300, live=1)
    labels[:128] %= 128  # so that some whole tiles hold no target
    options = {"softcap": softcap, "cache_bytes": 2**20, "dtype": dtype}
    case = build(target, "head", hidden, weight, labels, torch.randn(300), **options)
    wanted, gradients = case.exact().naive().logprobs, case.exact_gradients()
    for tile in every_tile(target, kind):
        assert size > 2 * tile.stages * tile.depth
        with mock.patch.object(Tiling, "tile", return_value=tile):
            found = case.stats().logprobs
            assert_values(found, wanted)
            for _ in range(2):
                assert_gradients(case.gradients(found), gradients)


def test_more_tokens_than_a_band_of_blocks(target):
    case = build(target, "uncached", *peaked((17 * 128 + 1,), 8, 130), dtype=torch.bfloat16)
    assert_matches_float64(case)


def test_bits_do_not_depend_on_the_width_of_a_chunk(target):
    case = build(target, "head", *peaked((24,), 8, 2 * 2048 + 300), dtype=torch.bfloat16)
    found = []
    for width in (2048, 4096):
        with torch.no_grad(), mock.patch.object(blas, "_MAX_WIDTH", width):
            found.append(case.logprobs())
    assert torch.equal(*found)


def test_a_head_that_starts_off_alignment(target):
    case = build(target, "head", *peaked(hidden_size=32), dtype=torch.bfloat16)
    hidden, weight = case.tensors
    moved = replace(case, tensors=(hidden, shifted(weight.detach(), 1).requires_grad_()))
    assert torch.equal(moved.logprobs(), case.logprobs())
    assert_matches_float64(moved)


def test_tf32_is_used_only_if_allowed_and_then_rounds_to_nearest(target):
    if not registry.load("triton").tiling(torch.device(target.device)).wide.has_tf32:
        pytest.skip("this GPU has no TF32")
    # TF32 has 10 bits: 1 + 3 / 4096 rounds up to 1 + 4 / 4096, and would be cut down to 1.
    hidden, weight = [[1 + 3 / 4096], [math.nan]], [[0.0], [64.0]]
    case = build(target, "head", hidden, weight, [0, 0])
    assert case.logprobs()[0].item() == pytest.approx(-64 * (1 + 3 / 4096), abs=1e-4)
    with tf32_allowed():
        logprobs = case.logprobs()
    assert logprobs[0].item() == pytest.approx(-64 * (1 + 4 / 4096), abs=1e-4)
    assert logprobs[1].isnan()


@triton.jit
def apply(values, FUNCTION: tl.constexpr):
    address = values + tl.arange(0, 1024)
    tl.store(address, FUNCTION(tl.load(address)))


@pytest.mark.parametrize("name", ["expm1", "log1p", "tanh", "sigmoid", "log_sigmoid"])
def test_elementary_functions_keep_their_relative_accuracy(target, name):
    sizes = torch.cat([torch.logspace(-20, -1, 256), torch.linspace(0.1, 10, 256)])
    x = torch.cat([sizes, sizes if name == "log1p" else -sizes])
    exact = torch.nn.functional.logsigmoid if name == "log_sigmoid" else getattr(torch, name)
    found = x.to(target.device, copy=True)
    apply[(1,)](found, getattr(elementary, name))
    torch.testing.assert_close(found.cpu().double(), exact(x.double()), rtol=1e-6, atol=0)
