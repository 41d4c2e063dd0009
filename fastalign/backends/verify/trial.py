"""What the comparisons with float64 share: their inputs, their limits and their findings."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.backends.interface import Backend

_VALUE_LIMIT = 1e-4
# One unit in the last place. TF32 has float16's precision, and some cards truncate to it.
GRADIENT_LIMITS = {torch.bfloat16: 2**-7, torch.float16: 2**-10, torch.float32: 1e-5}


class Finding(NamedTuple):
    """A value's largest absolute error, or the norm of a gradient's error over its own."""

    quantity: str
    is_gradient: bool
    error: float
    limit: float

    @property
    def passed(self) -> bool:
        """False for a NaN."""
        return self.error <= self.limit

    def __str__(self) -> str:
        return f"the error of {self.quantity} is {self.error:.1e}, and {self.limit:.1e} is allowed"


def by_value(quantity: str, found: Tensor, exact: Tensor) -> Finding:
    return Finding(quantity, False, (found.cpu() - exact).abs().max().item(), _VALUE_LIMIT)


def by_norm(quantity: str, found: Tensor, exact: Tensor, limit: float) -> Finding:
    return Finding(quantity, True, ((found.cpu() - exact).norm() / exact.norm()).item(), limit)


class Trial:
    """Inputs are made in float64 on the CPU, with values that every tested type holds exactly."""

    def __init__(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
        self._backend, self._device, self._dtype = backend, device, dtype
        self._generator = torch.Generator("cpu").manual_seed(0)

    def _random(self, *shape: int, unit: float = 2**-6) -> Tensor:
        """Multiples of `unit`, below 128 of them in size."""
        drawn = torch.randint(-127, 128, shape, generator=self._generator, device="cpu")
        return drawn.double() * unit

    def _send(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return tensor.to(dtype).to(self._device)

    def _unwritten(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.full(shape, math.nan, dtype=dtype, device=self._device)

    def _head(self, count: int, size: int, vocabulary: int) -> tuple[Tensor, Tensor]:
        """Hidden states and weights.

        The logits' spread is 2 to 4 at any size, so float32 holds every partial sum exactly.
        """
        unit = 2.0 ** -(5 + size.bit_length() // 2)
        return self._random(count, size), self._random(vocabulary, size, unit=unit)
