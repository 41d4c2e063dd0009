"""One call of a model's stack of text layers, run on a row of nodes in place of the batch.

What comes before the stack sees the batch: the merging of images, and multimodal positions. So does
the experts' balance loss. The head gets the row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from fastalign.integrations.hf.modules import by_name, parameters_of
from fastalign.integrations.hf.packing import BOUNDARIES, visibility
from fastalign.integrations.hf.sharing.attention import KEYWORD, masks_for
from fastalign.integrations.hf.sharing.flash import has_kernel, matmul_dtype
from fastalign.integrations.hf.sharing.layout import Layout
from fastalign.integrations.hf.sharing.refusals import Refusal
from fastalign.integrations.hf.sharing.tree import Tree
from fastalign.integrations.hf.sharing.trie import Array, Rows, Trie

_PER_TOKEN = ("input_ids", "inputs_embeds", "per_layer_inputs", "visual_pos_masks")
_UNDERSTOOD = (*_PER_TOKEN, "attention_mask", "position_ids", *BOUNDARIES)

Numbering = Callable[[Tensor], Tensor]
"""The positions that a model gives a batch without `position_ids`, from its padding mask."""


def by_column(real: Tensor) -> Tensor:
    return torch.arange(real.shape[1], device=real.device).expand_as(real)


def by_count(real: Tensor) -> Tensor:
    """Number only the unmasked tokens, as OPT does."""
    return real.cumsum(1) * real - 1


def find_decoder(model: PreTrainedModel) -> PreTrainedModel:
    """Find the innermost Transformers model that holds the token embeddings."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    decoder = next((part for part in reversed(parts) if embeddings in part.modules()), model)
    if head in decoder.modules():
        raise Refusal("its layers are not a model of their own, apart from the head")
    return decoder


class DecoderCall:
    """The arguments that a decoder was called with, for a batch whose tokens are `real`."""

    def __init__(
        self, decoder: PreTrainedModel, args: Sequence[Any], kwargs: dict[str, Any], real: Tensor
    ) -> None:
        declared = parameters_of(type(decoder).forward)
        self.decoder, self.kwargs = decoder, by_name(declared, args, kwargs)
        for name in declared:
            if isinstance(self.kwargs.get(name), Tensor) and name not in _UNDERSTOOD:
                raise Refusal(f"its layers take {name}, which may differ between rows")
        tokens = self.kwargs.get("inputs_embeds")
        tokens = self.kwargs["input_ids"] if tokens is None else tokens
        if tokens.shape[:2] != real.shape:
            raise Refusal("its layers get other positions than those of input_ids")
        self.real = real.to(tokens.device)

    def positions(self, numbering: Numbering) -> Tensor:
        """Return the batch's position ids, as `[B, T]` or `[axes, B, T]`."""
        given = self.kwargs.get("position_ids")
        if given is None:
            return numbering(self.real)
        return given.to(self.real.device).expand(*given.shape[:-2], *self.real.shape)

    def trie(
        self, rows: Rows, keys: Sequence[Tensor], padding: Array, positions: Tensor
    ) -> tuple[Trie, Array, bool | None]:
        """Return the trie, the padding that must be computed, and `Layout.causal`."""
        axes, ahead = positions.reshape(-1, *self.real.shape), self._ahead(rows)
        # Dynamic rotary embeddings scale by the batch's largest position, even one of padding.
        last = (2 * axes.amax(0) + self.real).argmax()
        read = rows.read([last.expand_as(self.real), *keys, *axes, *ahead])
        padding = np.union1d(padding, np.setdiff1d(read[:1, 0], rows.tokens, assume_unique=True))
        if ahead and read[:, -1].any():
            return Trie(rows, read[:, 1:], read[:, -1] == 0), padding, False
        return Trie(rows, read[:, 1:]), padding, None if ahead else True

    def tree(self, layout: Layout, always: bool = False) -> Tree | None:
        """Return the tree, if this attention can run on one, and takes less time there."""
        config = self.decoder.config
        name, longest = str(config._attn_implementation), layout.real.shape[1]
        if layout.causal is False or not (name in ("sdpa", "eager") or "flash" in name):
            return None
        tree = Tree(layout, max(longest, getattr(config, "max_position_embeddings", None) or 0))
        dtype = matmul_dtype(self.real.new_empty(0, dtype=self.decoder.dtype))
        is_one_call = "flash" in name or (name == "sdpa" and has_kernel(layout.device, dtype))
        return tree if always or is_one_call or tree.pays(name == "sdpa") else None

    @torch.compiler.disable(recursive=False)
    def run(self, forward: Callable[..., Any], layout: Layout, positions: Tensor) -> Any:
        """Return the decoder's output. Its last hidden states stay a row; the rest is spread."""
        kwargs = self._for_row(layout, positions)
        with masks_for(layout, self._unmasked(layout)):
            output = forward(**kwargs)
        return _for_batch(output, layout)

    @torch.compiler.disable
    def _for_row(self, layout: Layout, positions: Tensor) -> dict[str, Any]:
        kwargs = {name: x for name, x in self.kwargs.items() if name not in BOUNDARIES}
        kwargs[KEYWORD] = layout
        for name in _PER_TOKEN:
            if kwargs.get(name) is not None:
                kwargs[name] = layout.to_row(kwargs[name])
        kwargs["position_ids"] = positions.flatten(-2)[..., None, layout.first]
        if not self.built_masks():
            # Given none, Transformers would take the row's positions for packed sequences.
            kwargs["attention_mask"] = layout.real
        if kwargs.get("deepstack_visual_embeds") is not None:  # Qwen3-VL's, one per image token
            visual = self.kwargs["visual_pos_masks"]
            rank = visual.flatten().cumsum(0).view_as(visual) - 1
            index = layout.to_row(rank)[kwargs["visual_pos_masks"]]
            layers = kwargs["deepstack_visual_embeds"]
            kwargs["deepstack_visual_embeds"] = [x[index] for x in layers]
        return kwargs

    @torch.compiler.disable
    def _unmasked(self, layout: Layout) -> Tensor:
        """No token sees the padding after it, and SDPA is faster if that leaves it no mask."""
        if self.decoder.config._attn_implementation != "sdpa" or layout.tree is not None:
            return layout.real
        kept = layout.real if layout.rows.is_packed else layout.kept
        return layout.real | (kept.flip(1).cumsum(1).flip(1) == 0)

    def built_masks(self) -> list[Any]:
        """The masks that a multimodal model has built for the batch before it calls its decoder."""
        mask = self.kwargs.get("attention_mask")
        if isinstance(mask, dict):
            return list(mask.values())
        return [] if mask is None or len(mask.shape) == 2 else [mask]

    def has_whole_masks(self) -> bool:
        """Whether every layer's mask has been built in full, and so shows what each token sees."""
        masks = self.built_masks()
        return bool(masks) and all(x is not None and len(x.shape) == 4 for x in masks)

    def _ahead(self, rows: Rows) -> list[Tensor]:
        """How many later columns each token depends on, as within some models' images."""
        columns, reach = by_column(self.real), None
        for mask in self.built_masks():
            if mask is None or len(mask.shape) == 2:
                continue
            sees = visibility(mask, self.real)
            if sees is None or rows.is_packed:
                raise Refusal("it builds a mask before its layers that cannot be taken apart")
            last = torch.where(self.real, columns[:, -1:] - sees.flip(2).max(2).indices, 0)
            reach = last.maximum(columns if reach is None else reach)
        return [] if reach is None else [reach.cummax(1).values - columns]


@torch.compiler.disable
def _for_batch(output: Any, layout: Layout) -> Any:
    for name, value in list(output.items()):
        if name in ("hidden_states", "router_logits"):
            output[name] = _spread(value, layout)
    return output


def _spread(value: Any, layout: Layout) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_spread(item, layout) for item in value)
    if value is None:
        return None
    if value.dim() == 2:  # routers flatten the batch
        return _spread(value[None], layout).flatten(0, 1)
    if value.shape[:2] != (1, len(layout.first)):  # Gemma 3n stacks several streams
        return torch.stack([_spread(stream, layout) for stream in value])
    return layout.to_batch(value)
