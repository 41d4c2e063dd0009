"""What the fused epilogues share: when one applies, and its derivative."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from fastalign.backends.registry import select
from fastalign.logprobs.library import refuse_second_derivative
from fastalign.losses.common.batch import Batch


def can_fuse(batch: Batch, logprobs: Tensor, epilogue: type) -> bool:
    """Whether the call's backend implements `epilogue`, and has anything to do.

    `torch.compile` fuses the plain objective by itself, so it gets that.
    """
    if torch.compiler.is_compiling():
        return False
    backend = select(batch.targets.backend, logprobs.device, logprobs.dtype, "epilogues")
    return isinstance(backend, epilogue) and logprobs.numel() > 0


def save_derivatives(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    """For an operator that returns `(total, terms, *derivatives)`.

    The derivatives are those of `total` by the first inputs.
    """
    ctx.input_count = len(inputs)
    ctx.save_for_backward(inputs[0], *output[2:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def scale_derivatives(ctx: Any, grad_total: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    """The backward that goes with `save_derivatives`."""
    logprobs, *derivatives = ctx.saved_tensors
    gradients: list[Tensor | None] = [None] * ctx.input_count
    for index, derivative in enumerate(derivatives):
        if grad_total is not None and ctx.needs_input_grad[index]:
            if torch.is_grad_enabled():  # create_graph=True
                derivative = _Final.apply(derivative, logprobs)
            gradients[index] = derivative * grad_total
    return tuple(gradients)


class _Final(torch.autograd.Function):
    """Ties a derivative to the log-probs. As a constant, its own derivative would silently be 0."""

    @staticmethod
    def forward(ctx: Any, derivative: Tensor, logprobs: Tensor) -> Tensor:
        return derivative.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        refuse_second_derivative()
