"""The labels and the keywords that every call shares, checked once and put in one form."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from fastalign.arguments import (
    INTEGER_DTYPES,
    UNSOUND,
    check_alike,
    check_choice,
    check_number,
    check_tensor,
    positive_or_nan,
    read_mask,
)
from fastalign.backends.interface import IGNORED
from fastalign.backends.registry import NAMES
from fastalign.sequences import Sequences


class Common(TypedDict, total=False):
    """Keywords of every call that takes labels.

    Attributes:
        shift: If false (the default) `logits[t]` scores `labels[t]`, as in `F.cross_entropy`. If
            true `logits[t − 1]` does, as in Transformers, and each first position is ignored.
        ignore_index: The label of a position that does not count; −100 by default.
        mask: The shape of `labels`; 0 leaves a position out.
        temperature: Divides the logits, after any softcap. A number, or one for each sequence.
        cu_seqlens: `[sequences + 1]` offsets of packed sequences, from 0 to the number of labels.
        backend: "auto" (the default), "cpu", "triton", "cuda" or "torch".
        inplace_backward: Lets the gradient overwrite the logits.
    """

    shift: bool
    ignore_index: int
    mask: Tensor | None
    temperature: float | Tensor
    cu_seqlens: Tensor | None
    backend: str
    inplace_backward: bool


_KEYWORDS = tuple(Common.__annotations__)

# What other libraries' keywords are called here.
_OUR_NAMES = {
    "kl_coef": ("beta", "kl_beta"),
    "dual_clip": ("delta", "clip_ratio_c"),
    "epsilon": ("epsilon_low", "cliprange", "clip_ratio"),
    "level": ("importance_sampling_level",),
    "mask": ("attention_mask", "completion_mask", "response_mask", "loss_mask"),
    "normalizer": ("num_items_in_batch",),
}


class LiveRows(NamedTuple):
    """The live positions first, and on the host their count, lowest label and highest label."""

    order: Tensor
    summary: Tensor


@dataclass
class Targets:
    """What a call scores, flattened to `N` positions, and how.

    Attributes:
        ids: `[N]`, int64; `IGNORED` where not live. Unless the sequences are valid, every live one
            is out of range.
        temperature: A number, or `[N]`.
        live_rows: Kept by the first pass over a head, so that a second needs no sync.
    """

    sequences: Sequences
    ids: Tensor
    shift: int
    temperature: float | Tensor
    backend: str
    inplace_backward: bool
    live_rows: LiveRows | None = None

    def inverse_temperature(self, dtype: torch.dtype) -> Tensor | None:
        """`[N]`, or None for 1. A number and a tensor of that number give the same bits."""
        if isinstance(self.temperature, Tensor):
            return self.temperature.to(dtype).reciprocal()
        if self.temperature == 1:
            return None
        return (torch.ones_like(self.ids, dtype=dtype) * self.temperature).reciprocal()


def parse_targets(labels: Tensor, common: Common, within: Tensor | None = None) -> Targets:
    """Checks the labels and the common keywords. Only positions `within` can be live."""
    for keyword in common:
        if keyword not in _KEYWORDS:
            raise TypeError(
                f"Unexpected keyword argument {keyword!r}. Besides its own, a call takes "
                f"{', '.join(_KEYWORDS)}.{_advice(keyword)}"
            )
    check_tensor("labels", labels, INTEGER_DTYPES)
    backend = common.get("backend", "auto")
    check_choice("backend", backend, ("auto", *NAMES))
    shift, inplace = common.get("shift", False), common.get("inplace_backward", False)
    if shift not in (False, True) or inplace not in (False, True):
        raise TypeError(
            f"shift and inplace_backward are True or False, got {shift!r}, {inplace!r}."
        )

    ids = labels.long()
    live, valid = _live(ids, common.get("ignore_index", -100), common.get("mask"))
    live = live if within is None else live & within
    sequences = Sequences.locate(live, common.get("cu_seqlens"), shift, valid)
    ids = ids.reshape(-1)
    if sequences.valid is not None:
        ids = torch.where(sequences.valid, ids, UNSOUND)

    temperature = common.get("temperature", 1.0)
    if isinstance(temperature, Tensor):
        temperature = sequences.spread(_temperatures(temperature, sequences.count, labels.device))
    else:
        temperature = check_number("temperature", temperature, above=0)
    ids = torch.where(sequences.live, ids, IGNORED)
    return Targets(sequences, ids, int(shift), temperature, backend, inplace)


def _advice(keyword: str) -> str:
    for ours, theirs in _OUR_NAMES.items():
        if keyword in theirs:
            where = "" if ours in ("mask", "normalizer") else "In a policy loss "
            return f" {where}{keyword} is called {ours}."
    return ""


def _live(labels: Tensor, ignore_index: int, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    if not isinstance(ignore_index, int):
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}.")
    if abs(ignore_index) >= 2**63:
        raise ValueError(f"ignore_index must fit in 64 bits, got {ignore_index}.")
    live = labels != ignore_index
    if mask is None:
        return live, None
    check_alike("mask", mask, "labels", labels)
    mask, valid = read_mask("mask", mask)
    return live & mask, valid


def _temperatures(temperature: Tensor, count: int, device: torch.device) -> Tensor:
    check_tensor("temperature", temperature, device=device)
    if temperature.ndim != 0 and temperature.shape != (count,):
        raise ValueError(
            f"temperature has shape {list(temperature.shape)}; expected a number, or one for each "
            f"sequence: [{count}]."
        )
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient; detach it, or divide the hidden states.")
    return positive_or_nan("temperature", temperature).expand(count)
