"""What the operators for `LazyLogits` are given, and the walk over some of its positions."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.arguments import check_allocated
from fastalign.backends.interface import HeadKind, Rows, accumulator_dtype
from fastalign.backends.registry import select
from fastalign.logprobs.lazy import check_head
from fastalign.logprobs.sharding import Shard
from fastalign.logprobs.slabs import Head, Walk

# Kernels count on rows that are aligned as a new tensor is, to at least this many bytes.
_ALIGNMENT = 64


class HeadCall(NamedTuple):
    """A `LazyLogits` and its `Targets`.

    Attributes:
        numbers: The scale, the softcap (0 for none) and `grad_noise`.
        traced_numbers: Replaces them under the compiler, which would make a graph for each float.
        needs: The fields of `Needs`.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    numbers: list[float]
    traced_numbers: Tensor | None
    dtype: torch.dtype
    group: str | None
    targets: Tensor
    inverse_temperature: Tensor | None
    shift: int
    backend: str
    needs: list[bool]


def numbers_of(call: HeadCall) -> list[float]:
    """The call's `numbers`, in whichever way they came."""
    return call.numbers if call.traced_numbers is None else call.traced_numbers.tolist()


def start_walk(call: HeadCall, shard: Shard, positions: Tensor | None) -> Walk:
    """Gathers the rows that score `positions`. None stands for all, read where they lie."""
    states = call.hidden.reshape(-1, call.hidden.shape[-1])
    hidden = _take(states, None if positions is None else minus(positions, call.shift))
    targets = minus(_take(call.targets, positions), shard.start)
    if call.inverse_temperature is None:
        inverse_temperature = torch.ones_like(targets, dtype=accumulator_dtype(call.dtype))
    else:
        inverse_temperature = _take(call.inverse_temperature, positions)
    scale, softcap, _ = numbers_of(call)
    rows = Rows(cast_to(hidden, call.dtype), targets, inverse_temperature, scale, softcap)
    kind = HeadKind(states.shape[1], call.bias is not None, softcap != 0)
    backend = select(call.backend, states.device, call.dtype, "head", kind)
    return Walk(backend, Head(call.weight, call.bias, shard), rows)


def _take(values: Tensor, positions: Tensor | None) -> Tensor:
    if positions is not None:
        return values.index_select(0, positions).contiguous()
    if values.is_contiguous() and values.data_ptr() % _ALIGNMENT == 0:
        return values
    return values.clone(memory_format=torch.contiguous_format)


def check_still_there(call: HeadCall) -> None:
    """FSDP and DeepSpeed empty a parameter in place, which can happen at any time."""
    check_head(call.hidden, call.weight, call.bias, sharded=call.group is not None)
    for name in ("hidden", "weight", "bias"):
        if (tensor := getattr(call, name)) is not None:
            check_allocated(name, tensor)


def cast_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values.to(dtype)`, which is slow to find that it has nothing to do."""
    return values if values.dtype == dtype else values.to(dtype)


def minus(values: Tensor, offset: int) -> Tensor:
    """`values − offset`, with no operation for the usual 0."""
    return values - offset if offset else values
