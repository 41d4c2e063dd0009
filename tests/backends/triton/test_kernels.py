"""The seams of the Triton kernels, which the shared suite's sizes do not reach."""

import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fastalign as fa
from fastalign.backends import blas, registry
from fastalign.backends import moments as algebra
from fastalign.backends.choices import FIXED, PIN
from fastalign.backends.interface import Cache, Rows, Slab
from fastalign.backends.triton import backend, elementary, products
from fastalign.backends.triton.logits_backward import PIECE
from fastalign.backends.triton.logits_forward import EDGE, SPAN
from fastalign.backends.triton.tiles import tiling_for
from fastalign.logprobs.slabs import HeadCache
from tests.backends.triton.targets import INTERPRETER, tf32_allowed
from tests.suite.cases import (
    OUTPUTS,
    Case,
    assert_gradients,
    assert_matches_float64,
    build,
    name_of,
    peaked,
)

STEP, BOTH_EDGES = 4 * SPAN.value, 2 * EDGE.value


@pytest.fixture
def interpreter(triton_target):
    if triton_target.id != INTERPRETER:
        pytest.skip("only the interpreter sees addresses")
    from tests.backends.triton import interpreter

    return interpreter


def logits_case(target, logits, labels, **common):
    labels = torch.as_tensor(labels, device=target.device)
    return Case((logits.requires_grad_(),), labels, common={"backend": "triton", **common})


def shifted(values, offset):
    """The same values, `offset` elements into an allocation that ends with them."""
    memory = values.new_full((offset + values.numel(),), math.nan)
    return memory[offset:].view(values.shape).copy_(values)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "vocabulary", [15, 17, 31, 33, STEP + BOTH_EDGES, STEP + BOTH_EDGES + 1, PIECE.value + 9]
)
def test_every_column_counts_once(triton_target, vocabulary, dtype):
    seams = [0, 15, 16, 16 + SPAN.value, 15 + STEP, 16 + STEP, -17, -16, -1]
    labels = [seam % vocabulary for seam in seams]
    # In a flat row every column weighs alike, and the seams' own stand out from the rest.
    logits = torch.randn(len(labels), vocabulary, device=triton_target.device) / 4
    logits[:, labels] += 5
    case = logits_case(triton_target, shifted(logits.to(dtype), 3), labels)
    assert_matches_float64(case, entropy_upstream=torch.randn(len(labels)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
def test_a_row_has_the_same_bits_wherever_it_lies(triton_target, dtype):
    # An odd vocabulary gives 16 copies of a row every alignment.
    row = (2 * torch.randn(2 * STEP + 1001, device=triton_target.device)).to(dtype)
    case = logits_case(triton_target, row.repeat(16, 1), [STEP + 5] * 16, temperature=0.9)
    stats = case.stats()
    (gradient,) = case.gradients(stats.logprobs)
    for result in (gradient, stats.logprobs, *(getattr(stats, name) for name in OUTPUTS)):
        assert (result == result[0]).all()

    strided = row[None].repeat_interleave(2, 1)[:, ::2]
    for logits in (strided, shifted(row[None], 5)):
        alone = logits_case(triton_target, logits, [STEP + 5], temperature=0.9)
        logprobs = alone.logprobs()
        assert torch.equal(logprobs, stats.logprobs[:1])
        assert torch.equal(alone.gradients(logprobs)[0], gradient[:1])


def test_overwriting_a_slice_leaves_its_neighbours(triton_target):
    whole = torch.randn(2, 3, PIECE.value + 12, device=triton_target.device).bfloat16()
    before, inner = whole.clone(), (slice(None), slice(0, 2), slice(1, -2))
    case = logits_case(triton_target, whole[inner], [[7, -100], [PIECE.value + 8, 0]])
    (expected,) = case.gradients(case.logprobs())
    case.common["inplace_backward"] = True
    case.gradients(case.logprobs())
    before[inner] = expected
    assert torch.equal(whole, before)


def test_only_rows_that_matter_are_read(triton_target, interpreter):
    logits = torch.randn(4, 301).bfloat16()
    case = logits_case(triton_target, logits, [-100, 5, -100, 300])

    def rows_read(action):
        with mock.patch.object(interpreter, "loads", []):
            result = action()
            offsets = np.concatenate(interpreter.loads).astype(np.int64) - logits.data_ptr()
        return result, set(offsets[(offsets >= 0) & (offsets < logits.nbytes)] // (2 * 301))

    logprobs, rows = rows_read(case.logprobs)
    assert rows == {1, 3}
    assert rows_read(lambda: case.gradients(logprobs, torch.tensor([1, 0, 1, 1])))[1] == {3}


def every_tile(target, kind):
    """A card's own. The interpreter takes every architecture's, but ignores warps and stages."""
    if target.id != INTERPRETER:
        return getattr(registry.load("triton").tiling(torch.device(target.device)), kind)
    tiles = (x for card in ("sm_86", "sm_90", "gfx942") for x in getattr(tiling_for(card), kind))
    return {(x.tokens, x.columns, x.depth, x.descriptors): x for x in tiles}.values()


@pytest.mark.parametrize(
    ("kind", "dtype", "size", "softcap"),
    [
        ("half", torch.bfloat16, 576, None),
        ("half", torch.float16, 577, None),
        ("capped", torch.bfloat16, 584, 9.0),
    ],
    ids=["plain", "float16", "capped"],
)
def test_every_offer(triton_target, kind, dtype, size, softcap):
    """Two blocks of tokens, of which the cache holds only some, and a last tile of one piece.

    The hidden sizes go twice round every pipeline. One is padded, and one ends within a step.
    """
    hidden, weight, labels = peaked((140,), size, 300, live=1)
    labels[:128] %= 128  # so that some whole tiles hold no target
    options = {"softcap": softcap, "cache_bytes": 20 * 300 * 2, "dtype": dtype}
    case = build(triton_target, "head", hidden, weight, labels, torch.randn(300), **options)
    for tile in (*every_tile(triton_target, kind), None):
        print(tile)
        assert tile is None or size > 2 * tile.stages * tile.depth
        with mock.patch.object(backend, "choose_tile", return_value=tile):
            assert_matches_float64(case)


@pytest.fixture
def small_blas_calls(monkeypatch):
    """Blocks of 2,048 columns and 64 tokens, four of which are held at a time."""
    monkeypatch.setenv(PIN, "vendor")
    monkeypatch.setattr(products, "VENDOR_COLUMNS", 2048)
    monkeypatch.setattr(products, "_VENDOR_TOKENS", 64)
    monkeypatch.setattr(products, "_VENDOR_ELEMENTS", 4 * 2048 * 64)
    monkeypatch.setattr(blas, "_MAX_WIDTH", 4096)


def test_blas_products_in_several_regions(triton_target, small_blas_calls):
    inputs = peaked((261,), 8, 2048 + 70, live=1)
    case = build(triton_target, "uncached", *inputs, dtype=torch.bfloat16)
    assert_matches_float64(case)


def test_a_blas_that_rounds_by_shape_gives_the_same_bits_in_any_batch(
    triton_target, small_blas_calls, monkeypatch
):
    def write_product(out, left, right, real=blas.write_product):
        real(out, left, right)
        out *= 1 + 2**-20 * (hash(out.shape) % 61)

    monkeypatch.setattr(blas, "write_product", write_product)
    hidden, weight, labels = peaked((70,), 8, 2048 + 70, live=1)
    whole = build(triton_target, "head", hidden, weight, labels, dtype=torch.bfloat16).logprobs()
    monkeypatch.setattr(blas, "_MAX_WIDTH", 2048)
    part = build(triton_target, "frozen", hidden[61:], weight, labels[61:], dtype=torch.bfloat16)
    assert torch.equal(part.logprobs(), whole[61:])


def test_rescaling_skips_the_rows_that_stay(triton_target, interpreter):
    rows = Rows(torch.ones(4, 2051), torch.zeros(4, dtype=torch.long), torch.ones(4), 1.0, 0.0)
    kernels = registry.load("triton").slab_kernels(rows)
    out, drop = kernels.new_hidden_grad().normal_(), torch.tensor([0, -2, math.nan, -math.inf])
    expected = out * drop.exp()[:, None]
    with mock.patch.object(interpreter, "loads", []):
        kernels.scale_hidden_grad(out, drop)
        assert out.data_ptr() not in np.concatenate(interpreter.loads)
    torch.testing.assert_close(out, expected, equal_nan=True)


def test_more_tokens_than_a_band_of_blocks(triton_target):
    case = build(triton_target, "head", *peaked((9 * 128 + 1,), 8, 130), dtype=torch.bfloat16)
    assert_matches_float64(case)


def test_bits_do_not_depend_on_the_width_of_a_slab(triton_target):
    case = build(triton_target, "head", *peaked((24,), 8, 2 * 2048 + 300), dtype=torch.bfloat16)
    results = []
    for width in (2048, 4096):
        with torch.no_grad(), mock.patch.object(blas, "_MAX_WIDTH", width):
            results.append(case.logprobs())
    assert torch.equal(*results)


@pytest.mark.parametrize("stride", [32, 36])
def test_a_cache_leaves_its_neighbours_slots(triton_target, stride):
    """It has 11 tokens from slot 8 on, and owns the rest of its last 8 slots."""
    hidden, weight, labels = (x.to(triton_target.device) for x in peaked((21,), 8, 131, live=1))
    hidden, weight, ones = hidden.bfloat16(), weight.bfloat16(), hidden.new_ones(21)
    kernels = registry.load("triton").slab_kernels(Rows(hidden, labels, ones, 1.0, 0.0))
    buffer = weight.new_full((132, stride), -1)
    cache = Cache(buffer[:131, 8:19], ones.new_empty((2, 11)))
    kernels.forward(Slab(0, weight, None), algebra.initial(21, hidden), cache, False)
    assert (cache.values >= 0).all()
    buffer[:131, 8:24] = -1
    assert (buffer == -1).all()


def test_a_cache_that_is_split_between_two_buffers(triton_target):
    """`dW` has room for the first 2,048 columns, and backward's own slabs would be wider."""
    inputs = peaked((40,), 32, 2 * 2048 + 5, live=1)
    case = build(triton_target, "head", *inputs, dtype=torch.bfloat16, cache_bytes=2**30)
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


def test_a_head_that_starts_off_alignment(triton_target):
    case = build(triton_target, "head", *peaked(hidden_size=32), dtype=torch.bfloat16)
    hidden, weight = case.tensors
    moved = replace(case, tensors=(hidden, shifted(weight.detach(), 1).requires_grad_()))
    assert torch.equal(moved.logprobs(), case.logprobs())
    assert_matches_float64(moved)


def test_tf32_is_used_only_if_allowed_and_then_rounds_to_nearest(triton_target, monkeypatch):
    if not registry.load("triton").tiling(torch.device(triton_target.device)).tf32:
        pytest.skip("this card has no TF32")
    monkeypatch.setenv(PIN, FIXED)
    # TF32 has 10 bits: 1 + 3 / 4096 rounds up to 1 + 4 / 4096, and would be cut down to 1.
    hidden, weight = [[1 + 3 / 4096], [math.nan]], [[0.0], [64.0]]
    case = build(triton_target, "head", hidden, weight, [0, 0])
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
def test_elementary_functions_keep_their_relative_accuracy(triton_target, name):
    sizes = torch.cat([torch.logspace(-20, -1, 256), torch.linspace(0.1, 10, 256)])
    x = torch.cat([sizes, sizes if name == "log1p" else -sizes])
    exact = torch.nn.functional.logsigmoid if name == "log_sigmoid" else getattr(torch, name)
    found = x.to(triton_target.device, copy=True)
    apply[(1,)](found, getattr(elementary, name))
    torch.testing.assert_close(found.cpu().double(), exact(x.double()), rtol=1e-6, atol=0)


@triton.jit
def copy(source, sink, HINT: tl.constexpr):
    lanes = tl.arange(0, 4)
    tl.store(sink + lanes, tl.load(tl.multiple_of(source, HINT) + lanes))


def test_the_interpreter_itself_is_strict(interpreter):
    rounded = torch.empty(4, dtype=torch.bfloat16)
    values = torch.tensor([1 + 3 / 512, 1 + 1 / 256, 1 + 3 / 256, -1e-40])
    copy[(1,)](values, rounded, 16)
    assert torch.equal(rounded, values.bfloat16())
    for source, sink, hint, message in [
        (values[1:], rounded, 4, "load lies outside"),
        (values, rounded[1:], 4, "store lies outside"),
        (torch.zeros(5)[1:], rounded, 16, "not a multiple of 16"),
    ]:
        with pytest.raises(triton.runtime.errors.InterpreterError, match=message):
            copy[(1,)](source, sink, hint)


@pytest.mark.parametrize("way", [FIXED, "vendor"])
def test_an_on_policy_ratio_is_exactly_one(triton_target, way, monkeypatch):
    monkeypatch.setenv(PIN, way)
    case = build(triton_target, "head", *peaked((2, 9), 40, 531), dtype=torch.bfloat16)
    with torch.no_grad():
        old = case.stats().logprobs
    advantages = torch.ones(2, device=triton_target.device)
    loss, _ = fa.ppo_loss(case.source(), case.labels, advantages, old_logprobs=old, **case.common)
    assert loss.item() == -1
