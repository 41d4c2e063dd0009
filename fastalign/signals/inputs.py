"""How the signals read their tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from fastalign.arguments import check_alike, check_tensor, read_mask
from fastalign.sequences import Sequences

REGROUP = (
    "A group is the last dimension, so [N, 1] is N groups of one. Sample several completions for "
    "each prompt, and view their rewards as [prompts, group]."
)


def real(name: str, values: Tensor) -> Tensor:
    """Checks a real tensor, and returns it detached, as float32 (float64 stays)."""
    check_tensor(name, values, None)
    if values.is_complex():
        raise TypeError(f"{name} has dtype {values.dtype}; expected real values.")
    return values.detach() if values.dtype == torch.float64 else values.detach().float()


def groups(rewards: Tensor) -> Tensor:
    """Checks rewards whose last dimension is a prompt's group."""
    rewards = real("rewards", rewards)
    if rewards.ndim == 0 or rewards.shape[-1] == 0:
        raise ValueError(
            f"rewards has shape {list(rewards.shape)}; expected [..., group], with at least one "
            "completion in a group."
        )
    return rewards


def counted(mask: Tensor | None, name: str, values: Tensor) -> tuple[Tensor, Tensor]:
    """`values`, and which of them count. Under a mask that is none, all count and are NaN."""
    if mask is None:
        return values, torch.ones_like(values, dtype=torch.bool)
    mask, valid = read_mask("mask", mask)
    check_alike("mask", mask, name, values)
    return (values, mask) if valid is None else (values.where(valid, torch.nan), mask | ~valid)


def locate(mask: Tensor, cu_seqlens: Tensor | None) -> Sequences:
    """The sequences of a `[B, T]` mask, padded or packed."""
    live, valid = read_mask("mask", mask)
    return Sequences.locate(live, cu_seqlens, valid=valid)


def per_token(sequences: Sequences, name: str, values: Tensor) -> Tensor:
    """`[N]`, with 0 where the mask is."""
    values = real(name, values)
    check_alike(name, values, "mask", sequences.live.view(sequences.shape))
    return sequences.masked(values.reshape(-1))


def per_sequence(sequences: Sequences, name: str, values: Tensor) -> Tensor:
    """`[N]`, from one value for each sequence."""
    values = real(name, values)
    if values.shape != (sequences.count,) or values.device != sequences.live.device:
        raise ValueError(
            f"{name} has shape {list(values.shape)} on {values.device} but mask has shape "
            f"{list(sequences.shape)} on {sequences.live.device}; expected one value for each "
            f"sequence, [{sequences.count}], on that device."
        )
    return sequences.spread(values)


def result(sequences: Sequences, values: Tensor) -> Tensor:
    """Floating `[N]` values in the mask's shape, with 0 where the mask is."""
    return sequences.masked(sequences.or_nan(values)).view(sequences.shape)
