"""The primitive's operators for `LazyLogits`: gather the live rows, run the schedule, scatter.

The forward operator returns a *ticket* beside its results, and files its `Shortcut` under the
ticket's memory. Autograd saves the ticket like any tensor, so the shortcut dies with the graph,
and both operators stay pure functions with static shapes, as `torch.compile` needs. Where the
ticket was copied (offloading) or the cache is spent (a second backward), backward recomputes.
"""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from fastalign.arguments import check_allocated, check_label_range
from fastalign.backends.interface import IGNORED, Rows, Stats, accumulator_dtype
from fastalign.backends.registry import select
from fastalign.logprobs import sharding, slabs
from fastalign.logprobs.lazy import Parts, check_head
from fastalign.logprobs.library import operator, refuse_second_derivative
from fastalign.logprobs.slabs import Head, Needs, Shortcut
from fastalign.logprobs.targets import Targets

_shortcuts: weakref.WeakKeyDictionary[torch.UntypedStorage, Shortcut] = weakref.WeakKeyDictionary()


def from_hidden(logits: Parts, tokens: Targets, extras: bool) -> Stats:
    """Flat results for `logits`."""
    if tokens.live_rows is None:
        tokens.live_rows = live_rows(tokens.ids)
    inputs = (logits.hidden, logits.weight, logits.bias)
    needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
    logprobs, entropy, details, _ = head_forward(
        *inputs,
        tokens.ids,
        tokens.inverse_temperature(accumulator_dtype(logits.dtype)),
        tokens.shift,
        logits.scale,
        logits.softcap,
        logits.dtype,
        logits.group,
        tokens.backend,
        needs,
        *tokens.live_rows,
        logits.cache_bytes,
        extras,
    )
    return Stats(logprobs, entropy, details)


def _chosen_first(chosen: Tensor) -> Tensor:
    """The positions where `chosen` holds, in order, then the rest. `nonzero` would sync."""
    return chosen.view(torch.uint8).argsort(descending=True, stable=True)


def _live_rows(targets: Tensor) -> tuple[Tensor, Tensor]:
    """The live positions first, and on the host their count, lowest label and highest label."""
    live = targets != IGNORED
    if len(targets) == 0:
        return _chosen_first(live), torch.zeros(3, dtype=torch.int64, device="cpu")
    summary = torch.stack([live.sum(), *torch.where(live, targets, 0).aminmax()])
    return _chosen_first(live), summary.cpu()  # forward's one sync


def _gather(
    hidden: Tensor,
    targets: Tensor,
    inverse_temperature: Tensor | None,
    positions: Tensor,
    shift: int,
    scale: float,
    softcap: float,
    dtype: torch.dtype,
) -> Rows:
    states = hidden.reshape(-1, hidden.shape[-1]).index_select(0, _minus(positions, shift))
    if inverse_temperature is None:
        inverse_temperature = torch.ones_like(positions, dtype=accumulator_dtype(dtype))
    else:
        inverse_temperature = inverse_temperature.index_select(0, positions)
    targets = targets.index_select(0, positions)
    return Rows(states.to(dtype).contiguous(), targets, inverse_temperature, scale, softcap)


def _minus(values: Tensor, offset: int) -> Tensor:
    return values - offset if offset else values


def _check_again(hidden: Tensor, head: Head) -> None:
    """FSDP and DeepSpeed empty a parameter in place, which can happen at any time."""
    check_head(hidden, head.weight, head.bias, sharded=head.shard.group is not None)
    for name, tensor in (("hidden", hidden), ("weight", head.weight), ("bias", head.bias)):
        if tensor is not None:
            check_allocated(name, tensor)


def _no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def _empty_results(hidden: Tensor, targets: Tensor, dtype: torch.dtype) -> tuple[Stats, Tensor]:
    stats = Stats.empty(targets.shape[0], hidden.new_empty(0, dtype=dtype))
    return stats, hidden.new_zeros(1, dtype=torch.uint8)


def _head_forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    inverse_temperature: Tensor | None,
    shift: int,
    scale: float,
    softcap: float,
    dtype: torch.dtype,
    group: str | None,
    backend: str,
    needs: list[bool],
    order: Tensor,
    summary: Tensor,
    cache_bytes: int | None,
    extras: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    kernels = select(backend, hidden.device, dtype, "head")
    head = Head(weight, bias, sharding.locate(weight, targets, group, hidden, shift))
    _check_again(hidden, head)
    count, lowest, highest = summary.tolist()
    check_label_range(lowest, highest, head.shard.vocabulary, False)
    stats, ticket = _empty_results(hidden, targets, dtype)
    for result in stats:
        result.zero_()
    if count > 0:
        positions, local = order[:count], _minus(targets, head.shard.start)
        rows = _gather(hidden, local, inverse_temperature, positions, shift, scale, softcap, dtype)
        with _no_autocast(hidden.device):
            found, shortcut = slabs.forward(kernels, head, rows, Needs(*needs), cache_bytes, extras)
        for result, values in zip(stats, found, strict=True):
            result.index_copy_(-1, positions, values)
        _shortcuts[ticket.untyped_storage()] = shortcut
    return *stats, ticket


def _redeem(ticket: Tensor, entropy_has_grad: bool) -> Shortcut:
    """The shortcut filed under `ticket`. One that backward overwrites is handed out only once."""
    shortcut = _shortcuts.pop(ticket.untyped_storage(), Shortcut())
    if shortcut.weight_grad is None:
        _shortcuts[ticket.untyped_storage()] = shortcut
    # The entropy's gradient needs log p itself, which neither kind of shortcut keeps.
    return Shortcut(weight_grad=shortcut.weight_grad) if entropy_has_grad else shortcut


def _head_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    inverse_temperature: Tensor | None,
    shift: int,
    scale: float,
    softcap: float,
    dtype: torch.dtype,
    group: str | None,
    backend: str,
    needs: list[bool],
    saved: list[Tensor],
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    kernels = select(backend, hidden.device, dtype, "head")
    head = Head(weight, bias, sharding.locate(weight, targets, group))
    *results, ticket = saved
    shortcut = _redeem(ticket, grad_entropy is not None)
    parked = 0 if shortcut.cache is None else shortcut.cache.values.shape[1]

    live, active = targets != IGNORED, grad_logprobs != 0
    if grad_entropy is not None:
        active |= grad_entropy != 0
    active &= live
    slot = live.cumsum(0) - 1  # a live position's row in forward
    counts = torch.stack([active.sum(), (active & (slot < parked)).sum()])
    count, cached = counts.tolist()  # backward's one sync
    positions = _chosen_first(active)[:count]

    rows_grad = weight_grad = bias_grad = None
    if count > 0 and shortcut.direction is not None:
        rows_grad = shortcut.direction[slot[positions]].mul_(grad_logprobs[positions, None])
    elif count > 0:
        _check_again(hidden, head)
        local = _minus(targets, head.shard.start)
        rows = _gather(hidden, local, inverse_temperature, positions, shift, scale, softcap, dtype)
        coefficients = slabs.raw_coefficients(
            rows,
            Stats(*(result.index_select(-1, positions) for result in results)),
            grad_logprobs[positions],
            None if grad_entropy is None else grad_entropy[positions],
        )
        if cached == 0:
            shortcut = dataclasses.replace(shortcut, cache=None)
        slots = slot[positions[:cached]] if 0 < cached < parked else None
        with _no_autocast(hidden.device):
            rows_grad, weight_grad, bias_grad = slabs.backward(
                kernels, head, rows, Needs(*needs), coefficients, shortcut, slots
            )
    elif shortcut.weight_grad is not None:
        weight_grad = shortcut.weight_grad.zero_()

    hidden_grad = None
    if rows_grad is not None:
        if head.shard.group is not None:
            head.shard.add_up(rows_grad := rows_grad.contiguous())
        hidden_grad = hidden.new_zeros(hidden.shape)
        flat = hidden_grad.view(-1, hidden.shape[-1])
        flat.index_copy_(0, _minus(positions, shift), rows_grad.to(hidden.dtype))
    return _complete((hidden_grad, weight_grad, bias_grad), (hidden, weight, bias), needs)


def _complete(
    gradients: tuple[Tensor | None, ...], inputs: tuple[Any, ...], needs: list[bool]
) -> tuple[Tensor, Tensor, Tensor]:
    """A missing gradient is 0. An operator cannot return None, so an unwanted one is empty."""

    def complete(index: int) -> Tensor:
        gradient, of = gradients[index], inputs[index]
        if not needs[index]:
            return inputs[0].new_empty(0)
        if gradient is not None:
            return gradient.to(of.dtype)
        if index == 1 and slabs.is_transposed(of):
            return torch.zeros_like(of)
        zeros: Tensor = of.new_zeros(of.shape)
        return zeros

    return complete(0), complete(1), complete(2)


def _fake_forward(*inputs: Any) -> tuple[Tensor, ...]:
    stats, ticket = _empty_results(hidden=inputs[0], targets=inputs[3], dtype=inputs[8])
    return *stats, ticket


def _fake_backward(*inputs: Any) -> tuple[Tensor, ...]:
    return _complete((None, None, None), inputs[:3], needs=inputs[11])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:12]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, *_: Tensor | None
) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    inputs, saved, needs = tensors[:5], list(tensors[5:]), ctx.options[-1]
    if grad_logprobs is None:
        grad_logprobs = torch.zeros_like(saved[0])
    arguments: tuple[Any, ...] = (*inputs, *ctx.options, saved, grad_logprobs, grad_entropy)
    gradients = head_backward(*arguments)
    return *(x if needed else None for x, needed in zip(gradients, needs, strict=True)), *[
        None
    ] * 13


live_rows = operator(
    _live_rows,
    fake=lambda targets: (targets.new_empty(targets.shape), targets.new_empty(3, device="cpu")),
)
head_forward = operator(
    _head_forward, fake=_fake_forward, backward=_backward, setup_context=_setup_context
)
head_backward = operator(_head_backward, fake=_fake_backward, backward=refuse_second_derivative)
