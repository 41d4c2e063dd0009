"""Encoded samples as a model's inputs, and per-token results back as `[B, C]`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .samples import Sample

IGNORE = -100


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, Tensor]  # for the model: `[B, T]`, or `[1, N]` when packed; and any images
    labels: Tensor  # shaped like the inputs
    real: Tensor  # shaped like the inputs: False at padding
    starts: Tensor  # `[B]`: where each sequence begins in the flattened inputs
    index: Tensor  # `[B, C]`: where each completion token stands in the flattened inputs, or 0
    live: Tensor  # `[B, C]`: False in a tool's turn, and beyond a completion's end

    def completions(self, values: Tensor, *, fill: float = 0, offset: int = 0) -> Tensor:
        """Per-token `values` as `[B, C]`, so that a loss need not know how they were laid out."""
        return values.flatten()[self.index + offset].masked_fill(~self.live, fill)

    def spread(self, rows: Sequence[Tensor], fill: float) -> Tensor:
        """The reverse: each completion's `[tokens, K]`, laid out like the labels."""
        values = torch.cat(list(rows)).to(self.index.device)
        out = values.new_full((self.labels.numel(), values.shape[1]), fill)
        return out.index_put((self.index[self.index > 0],), values).view(*self.labels.shape, -1)


def collate(samples: list[Sample], pad_id: int, packed: bool, device: torch.device) -> Batch:
    ids = [torch.tensor(s.prompt_ids + s.completion_ids) for s in samples]
    lengths = torch.tensor([len(row) for row in ids])
    if packed:
        positions = torch.cat([torch.arange(len(row)) for row in ids])
        inputs = {"input_ids": torch.cat(ids)[None], "position_ids": positions[None]}
        real = torch.ones_like(inputs["input_ids"], dtype=torch.bool)
        starts = lengths.cumsum(0) - lengths
    else:
        input_ids = pad_sequence(ids, batch_first=True, padding_value=pad_id)
        real = torch.arange(input_ids.shape[1]) < lengths[:, None]
        inputs = {"input_ids": input_ids, "attention_mask": real.long()}
        starts = torch.arange(len(ids)) * input_ids.shape[1]
    live = completion_mask(samples)
    places = torch.tensor([[len(s.prompt_ids)] for s in samples]) + torch.arange(live.shape[1])
    index = torch.where(places < lengths[:, None], starts[:, None] + places, 0)
    labels = torch.full_like(inputs["input_ids"], IGNORE)
    labels.view(-1)[index[live]] = inputs["input_ids"].view(-1)[index[live]]
    return Batch(
        {name: value.to(device) for name, value in inputs.items()},
        *(value.to(device) for value in (labels, real, starts, index, live)),
    )


def completion_mask(samples: list[Sample]) -> Tensor:
    """`[B, C]`: the tokens that are learnt. C is the length of the longest completion."""
    rows = [s.learned or [True] * len(s.completion_ids) for s in samples]
    return pad_sequence([torch.tensor(row, dtype=torch.bool) for row in rows], batch_first=True)


def count_tokens(samples: list[Sample]) -> int:
    return sum(sum(s.learned) if s.learned else len(s.completion_ids) for s in samples)
