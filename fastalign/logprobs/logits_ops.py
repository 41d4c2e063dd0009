"""The primitive's operators for logits that already exist: one pass each way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastalign.arguments import check_allocated, check_label_range
from fastalign.backends.interface import IGNORED, Logits, Stats, accumulator_dtype
from fastalign.backends.registry import select
from fastalign.logprobs.library import operator, refuse_second_derivative
from fastalign.logprobs.targets import Targets


def from_logits(logits: Tensor, tokens: Targets, extras: bool) -> Stats:
    """Flat results for `logits[..., V]`."""
    if logits.ndim > 3:
        logits = logits.flatten(0, -3)
    while logits.ndim < 3:
        logits = logits.unsqueeze(0)
    # The compiler plans its own memory, and cannot let backward write to a saved input.
    inplace = tokens.inplace_backward and logits.requires_grad and not torch.compiler.is_compiling()
    if inplace and _overlaps(logits):
        raise ValueError("inplace_backward=True needs logits whose elements do not share memory.")
    inverse_temperature = tokens.inverse_temperature(accumulator_dtype(logits.dtype))
    arguments = (tokens.ids, inverse_temperature, tokens.shift, tokens.backend)
    return Stats(*logits_forward(logits, *arguments, extras, inplace))


def _overlaps(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return tensor.numel() > 0
        reach += stride * (size - 1)
    return False


def _logits_forward(
    logits: Tensor,
    targets: Tensor,
    inverse_temperature: Tensor | None,
    shift: int,
    backend: str,
    extras: bool,
    inplace: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = select(backend, logits.device, logits.dtype, "logits")
    if targets.numel() == 0:
        return Stats.empty(0, logits)
    check_allocated("logits", logits)
    if targets.is_cpu:
        lowest, highest = targets.masked_fill(targets == IGNORED, 0).aminmax()
        check_label_range(int(lowest), int(highest), logits.shape[-1], True)
    return kernels.logits_forward(Logits(logits, targets, inverse_temperature, shift), extras)


def _logits_backward_into(
    logits: Tensor,
    targets: Tensor,
    inverse_temperature: Tensor | None,
    shift: int,
    backend: str,
    stats: list[Tensor],
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    out: Tensor,
) -> None:
    if targets.numel() > 0:
        check_allocated("logits", logits)
        select(backend, logits.device, logits.dtype, "logits").logits_backward(
            Logits(logits, targets, inverse_temperature, shift),
            Stats(*stats),
            grad_logprobs.contiguous(),
            None if grad_entropy is None else grad_entropy.contiguous(),
            out,
        )


def _logits_backward(
    logits: Tensor,
    targets: Tensor,
    inverse_temperature: Tensor | None,
    shift: int,
    backend: str,
    stats: list[Tensor],
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
) -> Tensor:
    out = select(backend, logits.device, logits.dtype, "logits").empty_large(logits.shape, logits)
    _logits_backward_into(
        logits,
        targets,
        inverse_temperature,
        shift,
        backend,
        stats,
        grad_logprobs,
        grad_entropy,
        out,
    )
    return out


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, targets, inverse_temperature, ctx.shift, ctx.backend, _, ctx.inplace = inputs
    ctx.save_for_backward(logits, targets, inverse_temperature, *output)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    logits, targets, inverse_temperature, *stats = ctx.saved_tensors
    if grad_logprobs is None:
        grad_logprobs = torch.zeros_like(stats[0])
    arguments = (targets, inverse_temperature, ctx.shift, ctx.backend, stats)
    # With create_graph=True the gradient must come from an operator that refuses to go further.
    if ctx.inplace and not torch.is_grad_enabled():
        out = logits.detach()
        # Whatever else saved these logits now fails loudly instead of reading the gradient.
        torch.autograd.graph.increment_version(logits)
        logits_backward_into(logits, *arguments, grad_logprobs, grad_entropy, out)
    else:
        out = logits_backward(logits, *arguments, grad_logprobs, grad_entropy)
    return out, None, None, None, None, None, None


logits_forward = operator(
    _logits_forward,
    fake=lambda logits, targets, *_: tuple(Stats.empty(targets.shape[0], logits)),
    backward=_backward,
    setup_context=_setup_context,
)
logits_backward = operator(
    _logits_backward,
    fake=lambda logits, *_: logits.new_empty(logits.shape),
    backward=refuse_second_derivative,
)
logits_backward_into = operator(_logits_backward_into, fake=lambda *_: None, mutates=("out",))
