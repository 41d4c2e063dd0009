"""The backend's Python and its launch code: streams, devices, errors, and counts at real sizes."""

import contextlib
import ctypes
import sys
from unittest import mock

import pytest
import torch

import fastalign as fa
from fastalign.backends import cuda, gpu
from tests.backends.cuda.targets import host_extension, on_host

GPU = torch.device("cuda", 1)


def runtime(name, kind=ctypes.c_int):
    """A variable of the stand-in for CUDA's runtime, in host/scheduler.cpp."""
    return kind.in_dll(ctypes.CDLL(host_extension().__file__), f"host_{name}")


@contextlib.contextmanager
def runtime_set(name, value):
    runtime(name).value = value
    try:
        yield
    finally:
        runtime(name).value = 0


def launches():
    """How many there were since the last call."""
    count, runtime("launches").value = runtime("launches").value, 0
    return count


def every_kernel():
    hidden = torch.randn(2, 40, 72, requires_grad=True)
    weight, labels = torch.randn(9, 72, requires_grad=True), torch.zeros(2, 40, dtype=torch.long)
    for policy in (hidden @ weight.T, fa.LazyLogits(hidden, weight)):
        dpo = fa.dpo_loss(policy, labels, torch.zeros(2), backend="cuda")
        grpo = fa.grpo_loss(policy, labels, torch.ones(2), backend="cuda")
        (dpo.loss + grpo.loss).backward()


def test_every_launch_has_the_callers_stream_and_device(monkeypatch):
    guarded = []

    @contextlib.contextmanager
    def guard(_):
        before = runtime("launches").value
        runtime("last_stream", ctypes.c_void_p).value = None
        yield
        guarded.append(runtime("launches").value - before)
        assert runtime("last_stream", ctypes.c_void_p).value == 2**40 + 8

    monkeypatch.setattr(gpu, "guard", guard)
    monkeypatch.setattr(gpu, "stream", lambda _: 2**40 + 8)
    with on_host():
        launches()
        every_kernel()
    assert sum(guarded) == launches() == 18


def test_a_refused_launch_raises():
    with (
        on_host(),
        runtime_set("error", 701),
        pytest.raises(RuntimeError, match="launch its CUDA kernel logits_forward: error 701"),
    ):
        every_kernel()


def test_refusals_say_what_to_do(monkeypatch):
    backend = cuda.CudaBackend(host_extension())
    assert "tensors are on cpu" in backend.refusal(torch.device("cpu"))
    monkeypatch.setattr(gpu, "is_amd", lambda: True)
    assert "AMD" in backend.refusal(GPU)
    monkeypatch.setattr(gpu, "is_amd", lambda: False)
    monkeypatch.setattr(gpu, "guard", mock.Mock(side_effect=RuntimeError("no driver")))
    assert backend.refusal(GPU) == "torch cannot open cuda:1: no driver"
    monkeypatch.setattr(gpu, "guard", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(gpu, "capability", lambda _: (7, 5))
    with runtime_set("error", 209):
        assert "error 209" in backend.refusal(GPU)
        assert "TORCH_CUDA_ARCH_LIST=7.5" in backend.refusal(GPU)
    assert backend.refusal(GPU) is None


def test_a_missing_extension_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "fastalign.backends._cuda", None)
    with pytest.raises(ImportError, match="reinstall fastalign with nvcc"):
        cuda.load()


@pytest.fixture
def record():
    """Fake tensors on "meta" stand for a GPU's. Launches are checked and counted, and not run."""
    pytest.importorskip("triton")
    from tests.backends.triton.stand_in import stand_in_card

    with on_host(), runtime_set("skips_kernels", 1), stand_in_card("sm_90") as record:
        launches()
        yield record


def fake(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=dtype.is_floating_point)


@pytest.mark.parametrize("shape", [(8, 2048, 50_257), (2, 40_000, 262_144)], ids=str)
def test_from_logits_dpo_takes_four_launches_grpo_three_and_neither_a_sync(record, shape):
    labels = fake(*shape[:2], dtype=torch.long)
    for call, other, forward in ((fa.dpo_loss, fake(*shape), 3), (fa.grpo_loss, fake(shape[0]), 2)):
        loss, _ = call(fake(*shape), labels, other, shift=True, backend="cuda")
        assert launches() == forward
        loss.backward()
        assert (launches(), record.syncs) == (1, 0)


@pytest.mark.parametrize(
    ("head_trains", "forward", "backward"), [(True, 1 + 2 * 16 + 1, 10), (False, 1 + 2 * 16 + 2, 0)]
)
def test_hidden_states_take_one_sync_each_way(record, head_trains, forward, backward):
    """Eight chunks of two pieces, or two runs of four. The cache holds three of the eight."""
    weight = fake(131_072, 4096).requires_grad_(head_trains)
    policy, labels = fa.LazyLogits(fake(8192, 4096), weight), fake(8192, dtype=torch.long)
    record.answers += [[8192, 0, 131_071], [8192, 1]]
    logprobs = fa.token_logprobs(policy, labels, backend="cuda")
    assert (launches(), record.syncs) == (forward, 1)
    logprobs.sum().backward()
    assert (launches(), record.syncs) == (backward, 2)
