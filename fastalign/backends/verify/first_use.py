"""`backend="auto"` uses a GPU backend on a device only after it has agreed with float64 there."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import _disable_current_modes

from fastalign.backends import gpu
from fastalign.backends.interface import Backend
from fastalign.backends.verify import comparison
from fastalign.backends.verify.comparison import Part

_objections: dict[tuple[Backend, torch.device, torch.dtype, Part], str | None] = {}


def objection(backend: Backend, device: torch.device, dtype: torch.dtype, part: Part) -> str | None:
    """Why that part of `backend` must not be used, or None.

    The comparison runs once. While a graph is captured or traced it cannot, so the backend gets
    the benefit of the doubt until the next ordinary call.
    """
    key = (backend, device, dtype, part)
    if key not in _objections:
        if _is_tracing() or gpu.is_capturing(device):
            return None
        _objections[key] = _examine(*key)
    return _objections[key]


def describe(error: Exception) -> str:
    """The exception and its causes. Triton's compiler puts the reason in the innermost."""
    text = f"{type(error).__name__}: {str(error).strip()}"
    cause = error.__cause__
    return f"{text}\n{describe(cause)}" if isinstance(cause, Exception) else text


def _is_tracing() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or any(torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY))
    )


def _examine(backend: Backend, device: torch.device, dtype: torch.dtype, part: Part) -> str | None:
    try:
        # A mode that records operators, as selective checkpointing does, must not see these.
        with (
            _disable_current_modes(),
            torch.autocast(device.type, enabled=False),
            gpu.allowing_syncs(device),
        ):
            findings = comparison.compare(backend, device, dtype, part, thorough=False)
    except torch.OutOfMemoryError:
        raise  # says nothing of the backend, and callers retry with a smaller batch
    except Exception as error:
        return f"its first run on {device} with {dtype} raised {describe(error)}"
    failed = "; ".join(str(finding) for finding in findings if not finding.passed)
    return f"on {device} with {dtype} it disagrees with float64: {failed}" if failed else None
