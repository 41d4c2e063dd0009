"""What the fused epilogues share: when one applies, and its derivative."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from fastalign.backends.interface import Backend
from fastalign.backends.registry import select
from fastalign.logprobs.operators import refuse_second_derivative
from fastalign.losses.common.batch import Batch


def epilogue_backend(name: str, logprobs: Tensor) -> Backend:
    """The backend that would run an epilogue on `logprobs`."""
    return select(name, logprobs.device, logprobs.dtype, "epilogues")


def can_fuse(batch: Batch, logprobs: Tensor, epilogue: type) -> bool:
    """Whether the call's backend implements `epilogue`, and has anything to do.

    `torch.compile` fuses the plain objective by itself, so it gets that.
    """
    if torch.compiler.is_compiling():
        return False
    backend = epilogue_backend(batch.targets.backend, logprobs)
    return isinstance(backend, epilogue) and logprobs.numel() > 0


def scaled(derivative: Tensor, logprobs: Tensor, upstream: Tensor | None) -> Tensor | None:
    """An epilogue's backward: the derivative that its kernel found, times the loss's gradient."""
    if upstream is None:
        return None
    if torch.is_grad_enabled():  # create_graph=True
        derivative = _Final.apply(derivative, logprobs)
    return derivative * upstream


class _Final(torch.autograd.Function):
    """Ties a derivative to the log-probs. As a constant, its own derivative would silently be 0."""

    @staticmethod
    def forward(ctx: Any, derivative: Tensor, logprobs: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse_second_derivative()
