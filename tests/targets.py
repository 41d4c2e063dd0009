"""The backends that the suite runs on. Each lists its own in `tests/backends/<name>/targets.py`."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from fastalign.backends import registry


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


@contextlib.contextmanager
def _unless_refused(target):
    """A backend that does not take this card skips, and says why."""
    backend = registry.load(target.backend)
    if isinstance(backend, str):
        # Triton may just be too old. The `cuda` target is listed only where it should have built.
        reason = backend if target.backend == "triton" else None
    else:
        reason = backend.refusal(torch.device("cuda", torch.cuda.current_device()))
    if reason:
        pytest.skip(f"the {target.backend} backend cannot run here: {reason}")
    with target.activate():
        yield


@functools.cache
def all_targets():
    targets = [Target("torch", "torch")]
    if torch.cuda.is_available():
        targets.append(Target("torch-gpu", "torch", "cuda"))
    for path in sorted(Path(__file__).parent.glob("backends/*/targets.py")):
        targets += importlib.import_module(f"tests.backends.{path.parent.name}.targets").targets()
    return [
        replace(target, activate=functools.partial(_unless_refused, target))
        if target.device == "cuda"
        else target
        for target in targets
    ]
