"""The Triton backend's use of its timings. The `torch` backend's kernels stand in for each way."""

import pytest
import torch

import fastalign as fa
from fastalign.backends import choices, gpu, registry
from fastalign.backends.torch import TorchSlabKernels

tuning = pytest.importorskip("fastalign.backends.triton.tuning", exc_type=ImportError)


@pytest.fixture
def used(monkeypatch, tmp_path):
    """The ways that have been asked for. BLAS is the fastest, and each way rounds differently."""
    from fastalign.backends.triton import backend as module
    from tests.backends.triton.targets import without_a_card

    used = []

    def slab_kernels(rows, tile):
        used.append("vendor" if tile is None else tile.name)
        kernels = TorchSlabKernels(rows)
        kernels._hidden = kernels._hidden * (1 + 1e-6 * (tile.columns if tile else 0))
        return kernels

    def seconds(device, step):
        step()
        return 1.0 if used[-1] == "vendor" else 2.0

    monkeypatch.setenv(choices.FOLDER, str(tmp_path))
    monkeypatch.setattr(gpu, "seconds", seconds)
    monkeypatch.setattr(registry.load("triton"), "finish", registry.load("torch").finish)
    monkeypatch.setattr(module, "slab_kernels", slab_kernels)
    small = {"_TOKENS": 8, "_MAX_COLUMNS": 128, "_TIMED_DEVICES": ("cpu",)}
    for name, value in {"slab_kernels": slab_kernels, **small}.items():
        monkeypatch.setattr(tuning, name, value)
    tuning._choice.cache_clear()
    with without_a_card("sm_90"):
        yield used
    tuning._choice.cache_clear()


def score(count=3, size=16, backend="triton", **head):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(n, size, generator=generator).bfloat16() for n in (64, 9))
    logits = fa.LazyLogits(hidden[:count], weight, **head)
    return fa.token_logprobs(logits, torch.zeros(count, dtype=torch.long), backend=backend)


def test_a_head_is_timed_once_whatever_the_batch(used):
    state = torch.get_rng_state()
    score()
    assert len(set(used)) > 2
    assert torch.equal(torch.get_rng_state(), state)
    used.clear()
    score(64)
    tuning._choice.cache_clear()  # a new process
    score(7)
    assert used == ["vendor"] * 2


@pytest.mark.parametrize("other", [{"size": 32}, {"softcap": 5.0}])
def test_another_kind_of_head_is_timed_anew(used, other):
    score()
    used.clear()
    score(**other)
    assert len(set(used)) > 1


def test_a_record_that_changes_leaves_the_process_its_bits(used, tmp_path):
    before = score()
    (record,) = tmp_path.iterdir()
    record.write_text(record.read_text().replace('"choice": "vendor"', f'"choice": "{used[0]}"'))
    assert torch.equal(score(), before)
    tuning._choice.cache_clear()
    assert not torch.equal(score(), before)


def test_a_pin_is_not_timed(used, monkeypatch):
    monkeypatch.setenv(choices.PIN, "128x256")
    score()
    assert used == ["128x256"]


def test_a_misspelt_pin_is_an_error_and_no_reason_to_fall_back(used, monkeypatch):
    monkeypatch.setitem(registry._PREFERRED, "cpu", ("triton",))
    monkeypatch.setenv(choices.PIN, "128*256")
    with pytest.raises(ValueError, match=r"FASTALIGN_TILE is '128\*256'.*128x256"):
        score(backend="auto")
