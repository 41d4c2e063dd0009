"""`cache_bytes="auto"`: a share of the free memory, which gives way when it cannot be had."""

from unittest import mock

import pytest
import torch

from fastalign.backends.torch import TorchBackend, TorchChunkKernels
from fastalign.logprobs import free_memory
from fastalign.logprobs.backward import gradient_buffer
from tests.logprobs.test_matmul_counts import VOCABULARY, rows  # noqa: F401
from tests.suite.cases import assert_gradients, build, peaked
from tests.suite.divergences import draw
from tests.targets import Target

TOKENS, HIDDEN_SIZE = 80, 16
TOKEN_BYTES = 4 * VOCABULARY


def step(monkeypatch, free):
    monkeypatch.setattr(gradient_buffer, "free_bytes", lambda _: free)
    inputs = peaked((TOKENS,), HIDDEN_SIZE, VOCABULARY, live=1)
    case = build(Target("torch", "torch"), "head", *inputs, cache_bytes="auto")
    assert_gradients(case.gradients(case.logprobs()), case.exact_gradients())


@pytest.mark.parametrize(("room", "held"), [(0, 16), (4 * 32, 48), (4 * 40, 56), (10**6, 80)])
def test_it_adds_a_quarter_of_the_free_memory(rows, monkeypatch, room, held):  # noqa: F811
    step(monkeypatch, room * TOKEN_BYTES)
    assert rows["logits"] == 2 * TOKENS - held


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory")])
@pytest.mark.parametrize(("limit", "held"), [(40, 40), (16, 20)])
def test_a_failed_allocation_leaves_a_smaller_cache(rows, monkeypatch, error, limit, held):  # noqa: F811
    def empty_large(self, shape, like):
        if shape.numel() > limit * VOCABULARY:
            raise error
        return like.new_empty(shape)

    monkeypatch.setattr(TorchBackend, "empty_large", empty_large)
    step(monkeypatch, 2**40)
    assert rows["logits"] == 2 * TOKENS - held


def test_backward_drops_the_cache_when_its_own_memory_runs_out(monkeypatch):
    new = TorchChunkKernels.new_hidden_grad
    calls = iter([mock.Mock(side_effect=MemoryError), new])
    monkeypatch.setattr(TorchChunkKernels, "new_hidden_grad", lambda self: next(calls)(self))
    step(monkeypatch, 2**40)


@pytest.mark.parametrize("failing", range(1, 6))
def test_a_divergence_carries_on_with_a_smaller_cache(monkeypatch, failing):
    """Each large allocation of forward and backward fails in turn."""
    case = draw(Target("torch", "torch"), "head-forward_kl", (110,), 16, 3000, cache_bytes="auto")
    calls = []

    def empty_large(self, shape, like):
        calls.append(shape)
        if len(calls) == failing:
            raise RuntimeError("can't allocate memory")
        return like.new_empty(shape)

    monkeypatch.setattr(gradient_buffer, "free_bytes", lambda _: 4 * 48 * 3000 * 4)
    monkeypatch.setattr(TorchBackend, "empty_large", empty_large)
    assert_gradients(case.gradients(case.logprobs()), case.exact_gradients())
    assert len(calls) > failing


def test_other_errors_are_not_swallowed(monkeypatch):
    monkeypatch.setattr(TorchBackend, "empty_large", mock.Mock(side_effect=RuntimeError("broken")))
    with pytest.raises(RuntimeError, match="broken"):
        step(monkeypatch, 2**40)
    assert TorchBackend.empty_large.call_count == 1


def test_free_memory_follows_the_container_and_the_ranks(monkeypatch):
    files = {"/proc/meminfo": "MemFree: 1 kB\nMemAvailable:   8000 kB"}
    monkeypatch.setattr(free_memory, "_read", lambda path: files.get(path, ""))
    cpu = torch.device("cpu")
    assert free_memory.free_bytes(cpu) == 8_192_000
    files |= {"/sys/fs/cgroup/memory.max": "5000", "/sys/fs/cgroup/memory.current": "1000"}
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert free_memory.free_bytes(cpu) == 1000
