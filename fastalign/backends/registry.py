"""Finds the backend for a call. A backend's module is imported when it is first wanted."""

from __future__ import annotations

import functools
import importlib
import warnings

import torch

from fastalign.backends.interface import Backend

NAMES = ("cpu", "triton", "cuda", "torch")

# What "auto" tries before `torch`, best first.
_PREFERRED = {"cpu": ("cpu",), "cuda": ("triton", "cuda")}


@functools.cache
def load(name: str) -> Backend | str:
    """The backend called `name`, or the reason why this installation lacks it."""
    try:
        backend: Backend = importlib.import_module(f"fastalign.backends.{name}").load()
    except ImportError as error:
        return str(error)
    return backend


def find(name: str, device: torch.device, dtype: torch.dtype) -> Backend | str:
    """The backend called `name`, or the reason why it cannot run such a call."""
    backend = load(name)
    if isinstance(backend, str):
        return backend
    if dtype not in backend.dtypes:
        return f"it does not take {dtype}"
    return backend.refusal(device) or backend


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def select(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
    """The backend that serves `backend=name`. Only "auto" falls back."""
    if name != "auto":
        found = find(name, device, dtype)
        if isinstance(found, str):
            raise RuntimeError(f"backend={name!r} cannot run here: {found}. Try backend='auto'.")
        return found
    for candidate in _PREFERRED.get(device.type, ()) if dtype != torch.float64 else ():
        found = find(candidate, device, dtype)
        if not isinstance(found, str):
            return found
        _warn_once(f"fastalign falls back from its {candidate} backend to a slower one: {found}.")
    return select("torch", device, dtype)
