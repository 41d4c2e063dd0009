"""The cpu backend under threads, after a fork, and out of memory."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastalign.backends.cpu import divergence, linear
from tests.suite.cases import FORMS, assert_matches_float64, build, name_of, peaked, results
from tests.suite.divergences import related
from tests.targets import Target

CPU = Target("cpu", "cpu")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("form", FORMS)
def test_the_thread_count_changes_no_bit(set_threads, form):
    case = build(CPU, form, *peaked((3, 70), 150, 2500), dtype=torch.bfloat16)
    set_threads(1)
    expected = results(case)
    for threads in (2, 5):
        set_threads(threads)
        assert all(map(torch.equal, results(case), expected))


@pytest.mark.parametrize("form", ["head", "logits"])
def test_the_thread_count_changes_no_bit_of_a_divergence(set_threads, monkeypatch, form):
    both = related(CPU, (form, form), "jsd", (3, 70), (150, 170), 7000, dtype=torch.bfloat16)
    upstream = torch.randn(3, 70)
    set_threads(1)
    expected, gradients = both.assert_matches_float64(upstream)
    set_threads(5)
    monkeypatch.setattr(divergence, "cache_sizes", lambda: (2**23, 2**25))
    found = both.divergence()
    assert torch.equal(found, expected)
    assert all(map(torch.equal, both.student.gradients(found, upstream), gradients))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=name_of)
@pytest.mark.parametrize(
    "sizes",
    [((1100,), 24, 200), ((5,), 1101, 200), ((70,), 24, 2300)],
    ids=["tokens", "hidden", "vocabulary"],
)
def test_sums_that_take_several_blocks(set_threads, sizes, dtype):
    set_threads(2)
    assert_matches_float64(build(CPU, "head", *peaked(*sizes, live=1), dtype=dtype))


def test_chunk_width_changes_no_log_prob():
    """A large batch takes narrower chunks."""
    case = build(CPU, "head", *peaked((1500,), 8, 5000, live=1))
    alone = build(CPU, "head", case.tensors[0][:1], case.tensors[1], case.labels[:1])
    assert torch.equal(case.logprobs()[:1], alone.logprobs())


def test_calls_from_several_threads_at_once():
    cases = [build(CPU, form, *peaked((2, 40), 48, 3000)) for form in FORMS]
    expected = [results(case) for case in cases]
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(results, cases * 8), expected * 8, strict=True):
            assert all(map(torch.equal, found, wanted))


def run(script):
    header = "import os, resource, torch, fastalign as fa\ntorch.set_num_threads(2)\n"
    command = [sys.executable, "-c", header + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and limits the address space")
def test_after_a_fork_and_a_failed_allocation():
    output = run("""
        torch.ones(2**20).sum()  # starts OpenMP's workers before the backend is loaded
        hidden, weight, labels = torch.randn(8, 64), torch.randn(20000, 64), torch.arange(8)
        score = lambda: fa.token_logprobs(fa.LazyLogits(hidden, weight), labels, backend="cpu")
        for _ in range(2):
            if os.fork() == 0:
                print(score().tolist(), flush=True)
                os._exit(0)
            os.wait()
            print(score().tolist(), flush=True)

        # No room for the kernels' packed copy of the rows.
        large = torch.zeros(64, 2**20)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + large.nbytes // 2, -1))
        try:
            fa.token_logprobs(fa.LazyLogits(large, large[:2]), torch.zeros(64, dtype=torch.long))
        except MemoryError:
            print(score().tolist())
    """)
    lines = output.splitlines()
    assert len(lines) == 5
    assert len(set(lines)) == 1


@pytest.mark.parametrize("own_cache", [2**18, 2**20, 2**23])
def test_the_size_of_the_caches_changes_no_bit(set_threads, monkeypatch, own_cache):
    set_threads(2)
    case = build(CPU, "head", *peaked((330,), 600, 500), dtype=torch.bfloat16, cache_bytes=130_000)
    expected = results(case)
    monkeypatch.setattr(linear, "cache_sizes", lambda: (own_cache, 2**25))
    assert all(map(torch.equal, results(case), expected))
    assert_matches_float64(case)


def test_the_callers_handling_of_subnormals_is_left_alone():
    results(build(CPU, "head", *peaked()))
    assert (torch.tensor(1e-40) * 2).item() > 0
