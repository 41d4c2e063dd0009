"""Testing whether a model keeps the sequences of a packed row apart."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastalign.integrations.hf.head import head_input
from fastalign.integrations.hf.modules import undisturbed
from fastalign.integrations.hf.packing import Packing
from fastalign.integrations.hf.verdicts import conditions, foreign_hooks, verdicts_of

_LENGTH = 3


@torch.compiler.disable
def check_separation(
    model: PreTrainedModel, call: nn.Module, inputs: dict[str, Any], packing: Packing
) -> None:
    """Refuse a packed batch whose sequences would see each other."""
    mask = inputs.get("attention_mask")
    # `_block_diagonal` cannot imitate flex attention's mask, which `find_packing` has read.
    needed = packing.starts is not None and (mask is None or _block_diagonal(mask) is not None)
    device, verdicts = packing.labels.device, verdicts_of(model)
    with verdicts.lock:
        key = None
        if needed:
            modules = list(call.modules())
            key = (
                repr(_boundaries(inputs, torch.device("cpu"))),
                conditions(model, [m for m in modules if isinstance(m, PreTrainedModel)]),
                foreign_hooks(modules),
            )
        # Asked even of a batch that is not packed, since another rank's may be.
        is_apart = verdicts.get(call, key, lambda: separates(model, call, inputs, device), needed)
    if needed and not is_apart:
        raise ValueError(
            f"The batch is packed, but {type(model).__name__} lets a packed sequence see the one "
            f"before it. Pad the batch instead, one sequence to a row.{_other_way(model, inputs)}"
        )


def _other_way(model: PreTrainedModel, inputs: dict[str, Any]) -> str:
    positions = inputs.get("position_ids")
    if positions is None:
        return " Or try position_ids that restart."
    if hasattr(model.base_model, "get_rope_index") and positions.shape[:-2] != (4,):
        return " Or try position_ids of shape [4, B, T]: the text order, then the rotary axes."
    if inputs.get("seq_idx") is None or inputs.get("cu_seq_lens_q") is None:
        return " Recurrent layers pack only with fused kernels that read seq_idx or cu_seq_lens_q."
    return ""


def separates(
    model: PreTrainedModel, call: Callable[..., Any], inputs: dict[str, Any], device: torch.device
) -> bool:
    """Test whether the second of two packed sequences is unaffected by the first."""
    boundaries, tokens = _boundaries(inputs, device), torch.arange(_LENGTH, device=device)[None]

    def second_after(first: int) -> Tensor:
        ids = torch.cat([first + tokens, tokens], 1)
        with undisturbed(model):
            run = partial(call, input_ids=ids, use_cache=False, **boundaries)
            hidden, dtype = head_input(model, run)
        return hidden[:, -_LENGTH:].to(dtype)

    one, other = second_after(5), second_after(8)
    # Not equality: experts batch their tokens together, which can change the rounding.
    tolerance = max(1e-4, 2 * torch.finfo(one.dtype).eps)
    one, other = one.float(), other.float()
    return not (one - other).norm() > tolerance * one.norm()


def _boundaries(inputs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """Describe two sequences of `_LENGTH` tokens in each of the ways that `inputs` uses."""
    index = torch.arange(2 * _LENGTH, device=device)[None]
    edges = torch.tensor([0, _LENGTH, 2 * _LENGTH], dtype=torch.int32, device=device)
    axes = getattr(inputs.get("position_ids"), "shape", ())[:-2]
    described = {
        "position_ids": (index % _LENGTH).expand(*axes, -1, -1),
        "attention_mask": _block_diagonal(inputs.get("attention_mask")),
        "seq_idx": (index // _LENGTH).int(),
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": _LENGTH,
        "max_length_k": _LENGTH,
    }
    return {name: value for name, value in described.items() if inputs.get(name) is not None}


def _block_diagonal(like: Any) -> Any:
    """Build the two sequences' mask, if `like` is a 4-D tensor or has one for full attention."""
    if isinstance(like, dict) and _block_diagonal(like.get("full_attention")) is not None:
        return {kind: _block_diagonal(mask) for kind, mask in like.items()}
    if not isinstance(like, Tensor) or like.dim() != 4:
        return None
    block = torch.ones(_LENGTH, _LENGTH, device=like.device).tril()
    sees = torch.block_diag(block, block)[None, None]
    if like.is_floating_point():
        return (1 - sees).to(like.dtype) * torch.finfo(like.dtype).min
    return sees.to(like.dtype)
