"""Where the sequences of a batch begin and end, padded or packed."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fastalign.checks import INTEGER_DTYPES, check_tensor, readable


class Packing(NamedTuple):
    """`N` flat positions in `sequences` runs. The tensors are None for equal lengths.

    Attributes:
        offsets: `[sequences + 1]`, int64, rising from 0 to `N`, and so always safe to index with.
        owner: `[N]`, the sequence of each position.
        intact: Whether `offsets` are the ones given, where that could not be checked. If they are
            not, the caller makes its results NaN.
    """

    sequences: int
    offsets: Tensor | None = None
    owner: Tensor | None = None
    intact: Tensor | None = None


def parse_packing(labels: Tensor, cu_seqlens: Tensor | None) -> Packing:
    """Without `cu_seqlens`, the last dimension of `labels` is the sequence."""
    if cu_seqlens is None:
        count = 1
        for size in labels.shape[:-1]:
            count *= size
        return Packing(count)

    check_tensor("cu_seqlens", cu_seqlens, INTEGER_DTYPES, labels.device)
    total = labels.numel()
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < (2 if total else 1):
        raise ValueError(
            f"cu_seqlens has shape {list(cu_seqlens.shape)}; expected [sequences + 1]."
        )
    offsets = cu_seqlens.long().clamp(0, total)
    offsets[:1].fill_(0)
    offsets[-1:].fill_(total)
    offsets = offsets.cummax(0).values
    intact = (offsets == cu_seqlens).all()
    if readable(cu_seqlens) and not intact:
        raise ValueError(
            f"cu_seqlens must rise from 0 to the number of labels, {total}; got {cu_seqlens}."
        )
    owner = torch.searchsorted(offsets[1:], torch.arange(total, device=labels.device), right=True)
    return Packing(offsets.shape[0] - 1, offsets, owner, None if readable(cu_seqlens) else intact)
