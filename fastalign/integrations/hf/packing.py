"""Packed batches: several sequences in one row, told apart by `position_ids` that restart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastalign.integrations.hf.head import whole
from fastalign.integrations.hf.modules import (
    head_intercepted,
    undisturbed,
)
from fastalign.integrations.hf.verdicts import conditions, verdicts_of

_LENGTH = 3


def sequence_starts(inputs: dict[str, Any], labels: Tensor) -> Tensor | None:
    """`[B, T]`, true where `position_ids` restart. None if there are no `position_ids`."""
    positions = inputs.get("position_ids")
    if positions is not None and positions.dim() == 3:
        # Multimodal rotary positions have three rows, and a fourth on top for plain text order.
        positions = positions[0] if len(positions) == 4 else None
    if positions is None:
        return None
    if positions.dim() != 2 or positions.shape not in (labels.shape, (1, labels.shape[1])):
        raise ValueError(
            f"position_ids have shape {tuple(positions.shape)}, but labels {tuple(labels.shape)}"
        )
    starts = positions.diff(prepend=positions[:, :1] - 1) <= 0
    return starts.to(labels.device).expand_as(labels)


@torch.compiler.disable
def check_separation(
    model: PreTrainedModel, call: Callable[..., Any], inputs: dict[str, Any], starts: Tensor
) -> None:
    """Refuse a packed batch whose sequences would see each other."""
    mask = inputs.get("attention_mask")
    if mask is None:
        # Asked even of a batch that holds one sequence: under FSDP every rank has to run it.
        if not _separates(model, call, inputs, starts.device) and starts.any():
            raise ValueError(
                f"position_ids restart, but {type(model).__name__} lets a packed sequence see the "
                "one before it. Pad the batch instead, or pass the boundaries as the model wants "
                "them (seq_idx, cu_seq_lens_q)."
            )
    elif isinstance(mask, Tensor) and mask.shape == starts.shape:
        real = mask.to(starts.device) != 0
        if (starts & real & (real.cumsum(-1) > 1)).any():
            raise ValueError(
                "position_ids restart within a row, but there is also an attention_mask, with "
                "which Transformers lets packed sequences see each other. Drop the attention_mask."
            )


def _separates(
    model: PreTrainedModel, call: Callable[..., Any], inputs: dict[str, Any], device: torch.device
) -> bool:
    """Whether the second of two packed sequences stays as it was when the first is changed."""
    verdicts = verdicts_of(model)

    def probe() -> bool:
        boundaries = _boundaries(inputs, device)
        one, other = (_second_sequence(model, call, boundaries, first) for first in (5, 8))
        # Not equality: experts batch their tokens together, which can change the rounding.
        tolerance = max(1e-4, 2 * torch.finfo(one.dtype).eps)
        one, other = one.float(), other.float()
        return not (one - other).norm() > tolerance * one.norm()

    with verdicts.lock:
        key = conditions(model, [model]), "seq_idx" in inputs, "cu_seq_lens_q" in inputs
        return bool(verdicts.get(model, key, probe))


def _boundaries(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Two sequences of `_LENGTH`, described in each of the ways that `inputs` uses."""
    index = torch.arange(2 * _LENGTH, device=device)[None]
    edges = torch.tensor([0, _LENGTH, 2 * _LENGTH], dtype=torch.int32, device=device)
    positions = index % _LENGTH
    described = {
        "position_ids": positions.expand(*inputs["position_ids"].shape[:-2], -1, -1),
        "seq_idx": (index // _LENGTH).int(),
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": _LENGTH,
        "max_length_k": _LENGTH,
    }
    return {name: value for name, value in described.items() if name in inputs}


def _second_sequence(
    model: PreTrainedModel, call: Callable[..., Any], boundaries: dict[str, Any], first: int
) -> Tensor:
    """The second sequence's hidden states, in the dtype of the head's matmul."""
    seen = []

    def project(layer: nn.Linear, forward: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        logits = forward(hidden)
        seen.append(whole(hidden)[:, -_LENGTH:].to(logits.dtype))
        return logits

    input_ids = torch.arange(_LENGTH, device=boundaries["position_ids"].device)[None]
    with undisturbed(model), head_intercepted(model, project):
        call(input_ids=torch.cat([first + input_ids, input_ids], 1), use_cache=False, **boundaries)
    return seen[0]
