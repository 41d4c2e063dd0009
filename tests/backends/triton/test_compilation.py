"""Every kernel compiles for every architecture, through its real launch, at real sizes.

Triton itself raises if a tile outgrows the architecture's shared memory.
"""

import re

import pytest
import torch

import fastalign as fa
from fastalign.backends import registry
from fastalign.backends.divergence import RESULT_ROWS, Comparison, Kind, Model, Product, Stored
from fastalign.backends.interface import GradOutputs, Logits, Stats
from fastalign.backends.triton.tiles import tiling_for
from tests.backends.triton.stand_in import (
    ARCHITECTURES,
    measure_two_heads,
    on_card,
    resources,
    stand_in_card,
    train_head,
)
from tests.backends.triton.targets import tf32_allowed

VOCABULARIES = (50_257, 151_936, 262_144)

WIDE_LOAD = (
    r"ld\.global\S*\.v[48]\.b32|cp\.async\.c[ag]\.shared\.global[^;]*, (?:0x10|16)\b"
    r"|cp\.async\.bulk\.tensor|(?:global|buffer)_load_dwordx4"
)
NARROW_LOAD = r"ld\.global\S*\.b16|(?:global|buffer)_load_(?:ushort|short)"
WIDE_STORE = r"st\.global\S*\.v[48]\.b32|(?:global|buffer)_store_dwordx4"
TF32 = r"mma\S*tf32|v_mfma\S*xf32"
TENSOR_CORES = {
    "sm_80": r"mma\.sync",
    "sm_86": r"mma\.sync",
    "sm_90": r"wgmma\.mma_async",
    "sm_100": r"tcgen05\.mma",
    "gfx942": r"v_mfma",
}


@pytest.fixture(params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture
def record(architecture):
    with stand_in_card(architecture) as record:
        yield record


def count(pattern, launch):
    return len(re.findall(pattern, launch.assembly))


def distinct(record):
    """One launch of each compiled kernel, after checking that none spills or uses atomics."""
    launches = list({launch.kernel: launch for launch in record.launches}.values())
    for launch in launches:
        registers, stack = resources(launch.kernel)
        assert stack == 0, f"{launch.name} has {registers} registers and spills {stack} bytes"
        assert not count(r"\batom\.|\bred\.global|_atomic_", launch)
    return launches


def test_passes_over_logits(record):
    labels = on_card(16, 2049, dtype=torch.long)
    for vocabulary in VOCABULARIES:
        policy = on_card(16, 2049, vocabulary, trains=True)
        fa.dpo_loss(policy, labels, on_card(16, 2049, vocabulary), backend="triton").loss.backward()
    forward, epilogue, backward = distinct(record)
    assert epilogue.name == "dpo_loss_kernel"
    assert count(WIDE_LOAD, forward) >= 4
    assert count(NARROW_LOAD, forward) == 2  # the edges, and the target
    assert not re.search(r"convert_layout.*x2048x", forward.kernel.asm["ttgir"])
    assert count(WIDE_LOAD, backward) >= 4
    assert count(WIDE_STORE, backward) >= 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_passes_over_logits_with_every_option(record, dtype):
    logits = on_card(8, 512, VOCABULARIES[0], dtype=dtype, trains=True)
    labels, old = on_card(8, 512, dtype=torch.long), on_card(8, 512, dtype=torch.float32)
    options = {"kl_coef": 0.1, "entropy_coef": 0.1, "temperature": 0.7, "backend": "triton"}
    loss, _ = fa.grpo_loss(logits, labels, old, old_logprobs=old, reference=old, **options)
    loss.backward()
    forward, epilogue, backward = distinct(record)
    assert epilogue.name == "policy_loss_kernel"
    assert count(WIDE_LOAD, forward) >= 4
    assert count(WIDE_LOAD, backward) >= 4


def test_passes_over_transposed_logits(record):
    logits = on_card(VOCABULARIES[2], 16_385).T.requires_grad_()
    fa.token_logprobs(logits, on_card(16_385, dtype=torch.long), backend="triton").sum().backward()
    assert len(distinct(record)) == 2


def test_given_ids_and_the_normalizers_gradients(record):
    backend, logits = registry.load("triton"), on_card(8, 512, VOCABULARIES[0])
    backend.dot_rows(on_card(99, 896), on_card(500, 896), on_card(99, 65, dtype=torch.long))
    call = Logits(logits, on_card(4096, dtype=torch.long), None, 0)
    grad_outputs = GradOutputs(*[on_card(4096, dtype=torch.float32)] * 4)
    backend.logits_backward(call, Stats.empty(4096, logits), grad_outputs, logits)
    assert [bool(count(WIDE_LOAD, launch)) for launch in distinct(record)] == [True, True]


HEADS = {
    "deep": {"size": 4096},
    "deep-biased": {"size": 4096, "bias": True},
    "shallow": {"size": 896},
    "shallow-odd-biased": {"size": 897, "bias": True},
    "heavy": {"size": 4096, "softcap": 30.0, "bias": True},
    "heavy-float16": {"size": 2304, "softcap": 30.0, "dtype": torch.float16},
    "wide": {"size": 896, "dtype": torch.float32},
}


def head_launches(record, head, variants=({},)):
    """Checks every kernel of such a head, and returns the variants of the one that multiplies."""
    head = {**HEADS[head], "vocabulary": VOCABULARIES[0]}
    if "bias" in head:
        head["bias"] = on_card(head["vocabulary"], trains=True)
    for options in variants:
        train_head(record, 5001, **head, **options)
    launches = [launch for launch in distinct(record) if launch.name == "linear_logprobs_kernel"]
    assert all(count(WIDE_LOAD, launch) for launch in launches)
    return launches


@pytest.mark.parametrize("head", HEADS)
def test_every_variant_of_a_head(record, architecture, head):
    """Forward is plain, stores the cache or notes squares, each with the statistics or without."""
    variants = [{"grad_noise": x, "outputs": y} for x in (0.0, 0.01) for y in ((), ("entropy",))]
    launches = head_launches(record, head, variants)
    assert len(launches) == (6 if "float16" in head else 8)
    tile = getattr(tiling_for(architecture), head.partition("-")[0])
    for launch in launches:
        assert count(TENSOR_CORES[architecture], launch)
        assert bool(count(r"cp\.async\.bulk\.tensor", launch)) == tile.descriptors
        if architecture.startswith("sm"):
            # The programs that are to overlap fit a multiprocessor, which keeps 1 KiB for each.
            registers, shared = resources(launch.kernel)[0], launch.kernel.metadata.shared
            assert tile.resident * tile.warps * 32 * registers <= 2**16
            assert tile.resident * (shared + 1024) <= ARCHITECTURES[architecture][1] + 1024


def test_a_plain_head(record, architecture):
    launches = head_launches(record, "deep")
    assert [bool(count(TENSOR_CORES[architecture], launch)) for launch in launches] == [True] * 3


def test_float32_takes_one_tf32_product_only_where_that_is_allowed(record):
    three = head_launches(record, "wide")
    record.clear()
    with tf32_allowed():
        one = head_launches(record, "wide")
    assert all(0 < count(TF32, x) != count(TF32, y) for x, y in zip(one, three, strict=True))


def test_two_heads_are_measured_in_one_kernel(record, architecture):
    measure_two_heads(5001, 32_768)
    measure_two_heads(1, 17)
    tiles, *_ = distinct(record)
    assert tiles.kernel.asm["ttir"].count("tt.dot") == 2
    assert count(TENSOR_CORES[architecture], tiles)
    assert count(WIDE_LOAD, tiles)
    assert tiles.kernel.metadata.shared <= ARCHITECTURES[architecture][1]


def test_the_jsd_with_biases_and_softcaps_does_not_spill(record):
    """These variants need the most registers."""
    tokens, columns, sizes, wide = 5001, 8192, (896, 4096), {"dtype": torch.float32}
    models = [Model(on_card(tokens, size), softcap=30.0) for size in sizes]
    pieces = [Product(on_card(columns, size), on_card(columns, **wide)) for size in sizes]
    comparison = Comparison(*models, on_card(tokens, **wide), Kind.JSD, 0.5)
    kernels = registry.load("triton").divergence_kernels(comparison)
    found, out = on_card(RESULT_ROWS, tokens, **wide), Stored(on_card(columns, 5008).T)
    kernels.finish(kernels.add_gaps([pieces]), kernels.add_mixtures([pieces], found[2:]), found)
    kernels.gradient(*pieces, found[2:], out)
    assert len(distinct(record)) == 6


@pytest.mark.parametrize("architecture", ["sm_90"])
def test_a_divergence_of_logits_takes_four_launches_and_no_sync(record):
    for vocabulary in (50_257, 262_144):
        record.clear()
        student, teacher = (on_card(2, 2049, vocabulary, trains=x) for x in (True, False))
        labels = on_card(2, 2049, dtype=torch.long)
        found = fa.token_divergence(student, labels, teacher, shift=True, backend="triton")
        found.sum().backward()
        assert record.names == [f"{x}divergence_kernel" for x in ("", "fold_", "finish_", "")]
        assert not record.answers
    measure, _, _, gradient = distinct(record)
    assert count(WIDE_LOAD, measure) >= 8
    assert count(WIDE_STORE, gradient) >= 4
