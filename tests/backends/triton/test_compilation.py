"""Every kernel compiles for every architecture, through its real launch, at real sizes.

Triton itself raises if a tile outgrows the architecture's shared memory.
"""

import re

import pytest
import torch

import fastalign as fa
from fastalign.backends import registry
from fastalign.backends.choices import PIN
from fastalign.backends.interface import Incoming, Logits, Stats
from fastalign.backends.triton.tiles import tiling_for
from tests.backends.triton.stand_in import CARDS, on_card, resources, stand_in_card, train_head
from tests.backends.triton.targets import tf32_allowed

VOCABULARIES = (50_257, 151_936, 262_144)
MATMULS = ("measure_tiles", "recompute_tiles")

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


@pytest.fixture(params=CARDS)
def architecture(request):
    return request.param


@pytest.fixture
def card(architecture):
    with stand_in_card(architecture) as record:
        yield record


def count(pattern, launch):
    return len(re.findall(pattern, launch.assembly))


def distinct(card):
    """One launch of each compiled kernel, after checking that none spills or uses atomics."""
    launches = list({launch.kernel: launch for launch in card.launches}.values())
    for launch in launches:
        registers, stack = resources(launch.kernel)
        assert stack == 0, f"{launch.name} has {registers} registers and spills {stack} bytes"
        assert not count(r"\batom\.|\bred\.global|_atomic_", launch)
    return launches


def test_passes_over_logits(card):
    labels = on_card(16, 2049, dtype=torch.long)
    for vocabulary in VOCABULARIES:
        policy = on_card(16, 2049, vocabulary, trains=True)
        fa.dpo_loss(policy, labels, on_card(16, 2049, vocabulary), backend="triton").loss.backward()
    forward, epilogue, backward = distinct(card)
    assert epilogue.name == "finish_pairs"
    assert count(WIDE_LOAD, forward) >= 4
    assert count(NARROW_LOAD, forward) == 2  # the edges, and the target
    assert not re.search(r"convert_layout.*x2048x", forward.kernel.asm["ttgir"])
    assert count(WIDE_LOAD, backward) >= 4
    assert count(WIDE_STORE, backward) >= 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_passes_over_logits_with_every_option(card, dtype):
    logits = on_card(8, 512, VOCABULARIES[0], dtype=dtype, trains=True)
    labels, old = on_card(8, 512, dtype=torch.long), on_card(8, 512, dtype=torch.float32)
    options = {"kl_coef": 0.1, "entropy_coef": 0.1, "temperature": 0.7, "backend": "triton"}
    loss, _ = fa.grpo_loss(logits, labels, old, old_logprobs=old, reference=old, **options)
    loss.backward()
    forward, epilogue, backward = distinct(card)
    assert epilogue.name == "finish_sequences"
    assert count(WIDE_LOAD, forward) >= 4
    assert count(WIDE_LOAD, backward) >= 4


def test_passes_over_transposed_logits(card):
    logits = on_card(VOCABULARIES[2], 16_385).T.requires_grad_()
    fa.token_logprobs(logits, on_card(16_385, dtype=torch.long), backend="triton").sum().backward()
    assert len(distinct(card)) == 2


def test_given_ids_and_the_normalizers_gradients(card):
    backend, logits = registry.load("triton"), on_card(8, 512, VOCABULARIES[0])
    backend.dot_rows(on_card(99, 896), on_card(500, 896), on_card(99, 65, dtype=torch.long))
    call = Logits(logits, on_card(4096, dtype=torch.long), None, 0)
    incoming = Incoming(*[on_card(4096, dtype=torch.float32)] * 4)
    backend.logits_backward(call, Stats.empty(4096, logits), incoming, logits)
    assert [bool(count(WIDE_LOAD, launch)) for launch in distinct(card)] == [True, True]


def matmul_launches(card):
    """Checks a head's five kernels, and returns the two that multiply."""
    launches = distinct(card)
    others = ("fold_tiles", "finish_moments", "rescale_cache")
    assert {launch.name for launch in launches} == {*MATMULS, *others}
    for launch in launches:
        if launch.name in (*MATMULS, "rescale_cache"):
            assert count(WIDE_LOAD, launch), launch.name
            # AMD's compiler prefers to store a tile as the matrix cores leave it.
            assert count(WIDE_STORE, launch) or "amdgcn" in launch.kernel.asm, launch.name
    return [launch for launch in launches if launch.name in MATMULS]


def offers():
    """Every tile of every architecture. The kernels that follow BLAS need far fewer registers."""
    for architecture in CARDS:
        tiling = tiling_for(architecture)
        for kind in ("half", "capped"):
            for tile in getattr(tiling, kind):
                yield pytest.param(
                    architecture, kind, tile, id=f"{architecture}-{kind}-{tile.name}"
                )
    yield pytest.param("sm_90", "half", None, id="sm_90-half-vendor")
    yield pytest.param("sm_100", "capped", None, id="sm_100-capped-vendor")


def assert_resident(launch, tile, architecture):
    """The programs that are to overlap fit a multiprocessor, which keeps 1 KiB for each."""
    registers, shared = resources(launch.kernel)[0], launch.kernel.metadata.shared
    assert tile.resident * tile.warps * 32 * registers <= 2**16
    assert tile.resident * (shared + 1024) <= CARDS[architecture][1] + 1024


@pytest.mark.parametrize(("architecture", "kind", "tile"), list(offers()))
def test_every_offer(card, architecture, kind, tile, monkeypatch):
    """A tile that is meant for small heads gets an odd hidden size."""
    monkeypatch.setenv(PIN, tile.name if tile else "vendor")
    size = 897 if tile and tile.resident > 1 else 4096
    for vocabulary in VOCABULARIES:
        head = {"dtype": torch.float16, "bias": on_card(vocabulary, trains=True), "softcap": 30.0}
        train_head(card, 5001, size, vocabulary, **(head if kind == "capped" else {}))
    for launch in matmul_launches(card):
        assert bool(count(TENSOR_CORES[architecture], launch)) == (tile is not None)
        if tile and architecture.startswith("sm"):
            assert_resident(launch, tile, architecture)


@pytest.mark.parametrize("way", ["128x256", "128x128"])
def test_an_odd_hidden_size_with_a_bias_keeps_its_descriptors(way, monkeypatch):
    monkeypatch.setenv(PIN, way)
    with stand_in_card("sm_90") as card:
        train_head(card, 5001, 897, VOCABULARIES[0], bias=on_card(VOCABULARIES[0]))
    assert all(count(r"cp\.async\.bulk\.tensor", launch) for launch in matmul_launches(card))


def test_float32_goes_to_blas_unless_tf32_is_allowed(card):
    train_head(card, 5001, 896, VOCABULARIES[0], dtype=torch.float32)
    assert not any("tt.dot" in launch.kernel.asm["ttir"] for launch in matmul_launches(card))
    card.clear()
    with tf32_allowed():
        train_head(card, 5001, 896, VOCABULARIES[0], dtype=torch.float32)
    assert all(count(TF32, launch) for launch in matmul_launches(card))
