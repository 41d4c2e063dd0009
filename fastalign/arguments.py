"""Checks of the arguments that the public calls share."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def readable(tensor: Tensor) -> bool:
    """Whether the values can be looked at for free: no host sync, and no trace to break.

    Where they cannot, a bad value must turn the result into NaN instead of raising.
    """
    return not torch.compiler.is_compiling() and tensor.is_cpu and type(tensor) is Tensor


def check_tensor(
    name: str,
    value: Any,
    dtypes: tuple[torch.dtype, ...] | None = FLOAT_DTYPES,
    device: torch.device | None = None,
) -> None:
    """Raises unless `value` is a dense tensor of one of `dtypes`, on the labels' `device`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}.")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor; pack sequences with cu_seqlens instead.")
    if dtypes is not None and value.dtype not in dtypes:
        expected = ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {expected}.")
    if device is not None and value.device != device:
        raise ValueError(f"{name} is on {value.device} but labels is on {device}; move one.")


def check_allocated(name: str, tensor: Tensor) -> None:
    """Raises if a kernel would find no memory behind `tensor`."""
    if tensor.numel() > 0 and tensor.untyped_storage().nbytes() == 0:
        raise RuntimeError(
            f"The memory of {name} has been freed, as FSDP does outside a module's own forward "
            "and backward. Use fastalign.integrations.hf, or call the loss in the head's forward."
        )


def check_number(
    name: str,
    value: Any,
    *,
    above: float = -math.inf,
    at_least: float = -math.inf,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """Returns `value` as a float, or raises unless it is a finite number within the bounds."""
    if isinstance(value, (bool, str, Tensor)) or not (
        isinstance(value, (int, float)) or hasattr(value, "__float__")
    ):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}.")
    if not (above < value < below and at_least <= value <= at_most):
        bounds = {">": above, "≥": at_least, "<": below, "≤": at_most}
        wanted = "".join(f" and {sign} {x:g}" for sign, x in bounds.items() if math.isfinite(x))
        raise ValueError(f"{name} must be finite{wanted}, got {value}.")
    return float(value)


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Raises unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def positive_or_nan(name: str, values: Tensor) -> Tensor:
    """Raises for values that are not positive and finite or, if unreadable, makes them NaN."""
    good = (values > 0) & (values < math.inf)
    if not readable(values):
        return torch.where(good, values, math.nan)
    if not good.all():
        raise ValueError(f"{name} must be finite and > 0, got {values[~good][0].item()}.")
    return values


def check_label_range(lowest: int, highest: int, vocabulary: int) -> None:
    """Raises if the lowest or the highest live label names no column."""
    if lowest < 0 or highest >= vocabulary:
        raise IndexError(
            f"Label {lowest if lowest < 0 else highest} is outside the vocabulary "
            f"[0, {vocabulary}). To leave a position out, give it ignore_index or a mask of 0."
        )
