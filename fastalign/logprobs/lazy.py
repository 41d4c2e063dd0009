"""`LazyLogits`: the output of a language model's head, described instead of computed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fastalign.arguments import check_number, check_tensor
from fastalign.logprobs import sharding

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class LazyLogits:
    """Stands for `softcap(scale · (hidden @ weight.T + bias))`, which is never built.

    The matmul runs in the autocast type if autocast is on when this object is made, and otherwise
    in the wider of the two types. Either way its result is accumulated and kept in float32.

    Args:
        hidden: `[..., H]`, the final hidden states.
        weight: `[V, H]`, the head's weight. It may be a DTensor that is sharded by vocabulary.
        bias: `[V]`.
        scale: Multiplies the logits.
        softcap: Turns a logit `x` into `softcap · tanh(x / softcap)`.
        cache_bytes: The size of the cache that saves backward a matmul; 0 for none. By default it
            lives in the head's own gradient, so it costs no memory and holds H tokens.
        process_group: Says that `weight` and `bias` are this rank's rows of a head that is split
            over the group, in rank order. Every rank passes the same hidden states and labels.
    """

    __slots__ = ("_bias", "_cache", "_dtype", "_group", "_hidden", "_numbers", "_weight")

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        scale: float = 1.0,
        softcap: float | None = None,
        cache_bytes: int | None = None,
        process_group: ProcessGroup | None = None,
    ) -> None:
        check_tensor("hidden", hidden)
        check_tensor("weight", weight)
        if bias is not None:
            check_tensor("bias", bias)
        hidden, weight, bias, group = sharding.localize(hidden, weight, bias, process_group)
        check_head(hidden, weight, bias, sharded=group is not None)
        if cache_bytes is not None:
            cache_bytes = int(check_number("cache_bytes", cache_bytes, at_least=0))
        scale = check_number("scale", scale)
        softcap = 0.0 if softcap is None else check_number("softcap", softcap, above=0)
        self._hidden, self._weight, self._bias, self._group = hidden, weight, bias, group
        self._numbers = [scale, softcap]
        self._cache, self._dtype = cache_bytes, _matmul_dtype(hidden, weight)

    def __repr__(self) -> str:
        return f"LazyLogits(hidden={list(self._hidden.shape)}, weight={list(self._weight.shape)})"


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, *, sharded: bool) -> None:
    """Raises unless the shapes and devices fit together."""
    if weight.numel() == 0 and not (sharded and weight.ndim == 2 and weight.shape[1] > 0):
        raise ValueError(
            f"weight is empty, with shape {list(weight.shape)}. DeepSpeed ZeRO-3 and FSDP hold a "
            "parameter only while its module runs: use fastalign.integrations.hf, or call the "
            "loss inside the head's forward."
        )
    if weight.ndim != 2 or hidden.ndim < 1 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"hidden has shape {list(hidden.shape)} and weight {list(weight.shape)}; "
            "expected [..., H] and [V, H]."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"bias has shape {list(bias.shape)} and weight {list(weight.shape)}; "
            "expected [V] and [V, H]."
        )
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device} but hidden is on {hidden.device}.")


def _matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    dtype, device = torch.promote_types(hidden.dtype, weight.dtype), hidden.device.type
    if dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return dtype
