"""Carrying results from inside the head's call to outside the model's.

DDP, FSDP and DeepSpeed attach their backward work (gathering a weight, reducing its gradient) to
the tensors that a module returns. So the log-probs have to reach the loss by way of the head's
output and then the model's. But on that way the model scales and caps them, as if they were
logits, and a mixed-precision policy rounds them.

So a one-element placeholder goes that way instead. Autograd sees results → placeholder → ... →
results, and runs every wrapper's hooks in the right order, while the values and their gradients
bypass the rest of the model.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

Gradients = list[Tensor | None]


class Bypass:
    def __init__(self) -> None:
        self._values: dict[str, Tensor] = {}
        self._differentiable: list[str] = []
        # The graph holds this list and not the bypass, which would keep the values alive.
        self._gradients: Gradients = []

    def send(self, values: dict[str, Tensor], like: Tensor) -> Tensor:
        """Keep `values`, and return the placeholder, with the dtype and device of `like`."""
        self._values = {name: value.detach() for name, value in values.items()}
        self._differentiable = [name for name, value in values.items() if value.requires_grad]
        attached = (values[name] for name in self._differentiable)
        return _Send.apply(self._gradients, like.dtype, like.device, *attached)

    @torch.compiler.disable
    def receive(self, placeholder: Tensor) -> dict[str, Tensor]:
        """The values that were sent, with gradients that pass through `placeholder`."""
        if not self._differentiable:
            return self._values
        detached = [self._values[name] for name in self._differentiable]
        attached = _Receive.apply(self._gradients, detached, placeholder)
        return self._values | dict(zip(self._differentiable, attached, strict=True))


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gradients: Gradients, dtype: torch.dtype, device: torch.device, *values: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        return torch.zeros(1, 1, 1, dtype=dtype, device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = tuple(ctx.gradients)
        ctx.gradients.clear()
        return None, None, None, *gradients


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gradients: Gradients, values: list[Tensor], placeholder: Tensor
    ) -> tuple[Tensor, ...]:
        # An unused entropy must arrive as None, or its backward pass is paid for.
        ctx.set_materialize_grads(False)
        ctx.gradients, ctx.zero = gradients, torch.zeros_like(placeholder)
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None, Tensor]:
        ctx.gradients[:] = gradients
        return None, None, ctx.zero.clone()
