"""The hardware's own rates, and the least time that they allow a case."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.cases import DIVERGENCES, Case
from benchmarks.meters import seconds

_TRIES = 5
# A shared core reaches its peak only now and then, so many short bursts find it best.
_BURSTS = 150


class Rates(NamedTuple):
    """On a CPU, the instruction peak and the reading rate. On a GPU, its BLAS and its copy."""

    flops: float
    bytes: float


@functools.cache
def _loops(instruction_set: str) -> ctypes.CDLL:
    target = ["-mavx2", "-mfma"] if instruction_set == "avx2" else ["-march=native"]
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak.cpp")
        flags = ["-std=c++17", "-O3", "-fopenmp", "-fPIC", "-shared", *target]
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        subprocess.run([*compiler, *flags, str(source), "-o", str(library)], check=True)
        return ctypes.CDLL(str(library))


def measure_rates(case: Case, device: str) -> Rates:
    """The best of a few tries, for the case's type, threads and instruction set."""
    memory = torch.ones(2**27, dtype=torch.int64, device=device)
    if device == "cuda":
        square = torch.randn(8192, 8192, device=device, dtype=getattr(torch, case.dtype))
        copy = torch.empty_like(memory)
        multiply = min(seconds(lambda: square @ square, device, 10) for _ in range(_TRIES))
        move = min(seconds(lambda: copy.copy_(memory), device, 10) for _ in range(_TRIES))
        return Rates(2 * len(square) ** 3 / multiply, 2 * memory.nbytes / move)

    loops, threads = _loops(case.instruction_set), case.threads or torch.get_num_threads()
    loop = loops.multiply_bfloat16 if case.dtype == "bfloat16" else loops.multiply_float32
    loop.restype = ctypes.c_double
    work = functools.partial(loop, ctypes.c_int64(5_000_000), threads)
    address, count = ctypes.c_void_p(memory.data_ptr()), ctypes.c_int64(len(memory))
    read = functools.partial(loops.read_memory, address, count, threads)
    return Rates(
        work() / min(seconds(work, device) for _ in range(_BURSTS)),
        memory.nbytes / min(seconds(read, device) for _ in range(_TRIES)),
    )


@functools.cache
def float32_is_faster(dtype: str, device: str) -> bool:
    """Whether torch multiplies float32 much faster than `dtype`, for lack of its instructions."""

    def least(name: str) -> float:
        square = torch.ones(512, 512, device=device, dtype=getattr(torch, name))
        return min(seconds(lambda: square @ square.T, device) for _ in range(_TRIES))

    return dtype != "float32" and 1.5 * least("float32") < least(dtype)


def work_of(case: Case) -> tuple[float, float]:
    """The operations of the matmuls that the schedule performs, and the bytes that must move."""
    tokens, forwards = case.live_tokens, 2 if case.loss == "dpo" else 1
    if not case.hidden:
        rows = tokens * (forwards + 1) + case.batch * case.length
        return 0, rows * case.vocabulary * case.itemsize
    head = case.hidden * case.vocabulary
    if case.loss in DIVERGENCES:
        both = head + (case.teacher_hidden or case.hidden) * case.vocabulary
        walks = tokens + max(tokens - case.hidden, 0)
        return 2 * both * walks + 4 * head * tokens, (2 * both + head) * case.itemsize
    if case.head == "frozen":
        return 2 * head * tokens * (forwards + 1), head * case.itemsize * forwards
    # The idle sequences come first, and so do the cached rows.
    idle = round(tokens * case.idle)
    cached = 0 if case.head == "strided" else case.hidden
    recomputed = max(tokens - max(cached, idle), 0)
    rows = tokens * forwards + 2 * (tokens - idle) + recomputed
    return 2 * head * rows, head * case.itemsize * (forwards + 2)


def least_seconds(case: Case, rates: Rates) -> float:
    """The time of whichever binds: arithmetic or memory."""
    operations, moved = work_of(case)
    return max(operations / rates.flops, moved / rates.bytes)


def settle(entries: list[dict[str, Any]]) -> None:
    """Sets each result's limit from the best rates that were measured for its kind of case."""

    def kind(entry: dict[str, Any]) -> list[Any]:
        return [entry["case"][key] for key in ("dtype", "threads", "instruction_set")]

    for entry in entries:
        alike = [other["rates"] for other in entries if kind(other) == kind(entry)]
        entry["rates"] = {name: max(rates[name] for rates in alike) for name in Rates._fields}
        entry["least_seconds"] = least_seconds(Case(**entry["case"]), Rates(**entry["rates"]))
