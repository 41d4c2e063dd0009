"""Clocks and memory gauges for a CPU (Linux) or a GPU."""

from __future__ import annotations

import ctypes
import gc
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

MIB = 2**20


def seconds(work: Callable[[], object], device: str, repeats: int = 1) -> float:
    """The mean time of `repeats` calls, with the device idle before and after."""
    synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    synchronize()
    return (time.perf_counter() - start) / repeats


def least_seconds(
    steps: Mapping[str, Callable[[], object]], device: str, rounds: int, repeats: int
) -> dict[str, float]:
    """Each step's least time, over `rounds` in which they take turns."""
    turns = [
        {name: seconds(step, device, repeats) for name, step in steps.items()}
        for _ in range(rounds)
    ]
    return {name: min(turn[name] for turn in turns) for name in steps}


def _status_bytes(key: str) -> int:
    found = re.search(rf"{key}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def resident_bytes() -> int:
    """The process's size, without the free memory that the allocator has kept."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return _status_bytes("VmRSS")


class PeakMemory:
    """Measures how far memory rises inside a `with` block. `bytes` is NaN where it cannot tell.

    On a CPU that is the process's resident size, so it counts every allocator's memory.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self.bytes = float("nan")
        self._before: int | None = None

    def __enter__(self) -> PeakMemory:
        reset = Path("/proc/self/clear_refs")
        if self._device == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            self._before = torch.cuda.memory_allocated()
        elif reset.exists():
            self._before = resident_bytes()
            reset.write_text("5")
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            on_gpu = self._device == "cuda"
            peak = torch.cuda.max_memory_allocated() if on_gpu else _status_bytes("VmHWM")
            self.bytes = peak - self._before
