"""The backends that the suite runs on. Each lists its own in `tests/backends/<name>/targets.py`."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Target:
    """A backend on a device.

    Attributes:
        activate: Makes a context manager that is open while a test runs.
        on_request: It runs only under `--target`, in a process of its own.
    """

    id: str
    backend: str
    device: str = "cpu"
    activate: Callable = contextlib.nullcontext
    on_request: bool = False


@functools.cache
def all_targets():
    targets = [Target("torch", "torch")]
    if torch.cuda.is_available():
        targets.append(Target("torch-gpu", "torch", "cuda"))
    for path in sorted(Path(__file__).parent.glob("backends/*/targets.py")):
        targets += importlib.import_module(f"tests.backends.{path.parent.name}.targets").targets()
    return targets
