"""Encoding each distinct image once, and telling which image tokens are the same."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastalign.integrations.hf.modules import by_name, intercepted

_FEATURES = ("pooler_output", "deepstack_features")
_SAMPLES = 64


class Images:
    """Steps into `get_image_features` for one forward.

    Attributes:
        understood: The names of the inputs that went into the images' features.
    """

    def __init__(self, model: PreTrainedModel, input_ids: Tensor) -> None:
        self.model, self.input_ids = model, input_ids
        self.understood: set[str] = set()
        self._sources: list[Tensor] = []

    def encoded_once(self) -> AbstractContextManager[None]:
        # With batch statistics, an image's features depend on how often the others occur.
        owners = [m for m in self.model.modules() if hasattr(type(m), "get_image_features")][-1:]
        parts = (part for owner in owners for part in owner.modules())
        if any(hasattr(m, "track_running_stats") and m.training for m in parts):
            owners = []
        return intercepted(owners, self._encode, "get_image_features")

    def token_keys(self) -> Tensor | None:
        """`[B, T]`, equal for tokens from the same place of equal images. None if unknown."""
        token = getattr(self.model.config, "image_token_id", None)
        if len(self._sources) != 1 or token is None:
            return None
        is_image, sources = self.input_ids == token, self._sources[0].to(self.input_ids.device)
        if is_image.sum() != len(sources):
            return None
        return torch.full_like(self.input_ids, -1).masked_scatter(is_image, sources)

    def _encode(
        self, _: nn.Module, encode: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        declared = list(inspect.signature(encode).parameters)
        kwargs = by_name(declared, args, kwargs)
        tensors = {name: x for name in declared if isinstance(x := kwargs.get(name), Tensor)}
        pieces = _split(tensors)
        if pieces is None:
            return encode(**kwargs)
        distinct, which = _distinct(list(zip(*pieces.values(), strict=True)))
        if len(distinct) < len(which):
            kwargs |= {name: torch.cat([x[i] for i in distinct]) for name, x in pieces.items()}
        output = encode(**kwargs)
        features = getattr(output, "pooler_output", None)
        by_row = "pixel_attention_mask" in declared and len(which) == len(self.input_ids)
        if features is None or (sizes := self._sizes(features, distinct, by_row)) is None:
            return encode(**kwargs | tensors) if len(distinct) < len(which) else output
        if len(distinct) < len(which):
            for name in _FEATURES:
                if output.get(name) is not None:
                    output[name] = _repeat(output[name], sizes, which, name != _FEATURES[0])
        self._sources.append(_repeat(torch.arange(sum(sizes))[:, None], sizes, which)[:, 0])
        self.understood |= set(tensors)
        return output

    def _sizes(self, features: Any, distinct: list[int], by_row: bool) -> list[int] | None:
        """Count the tokens that each distinct image gave, if they can be told apart."""
        # Idefics takes each row's tiles as one item, and drops the blank ones.
        token = getattr(self.model.config, "image_token_id", None)
        if by_row and isinstance(features, Tensor) and token is not None:
            sizes = (self.input_ids == token).sum(1)[distinct].tolist()
            if sum(sizes) == features.shape[:-1].numel():
                return sizes
        if len(features) == len(distinct) and features[0].dim() > 1:
            return [x.shape[:-1].numel() for x in features]
        return None


def _split(tensors: dict[str, Tensor]) -> dict[str, tuple[Tensor, ...]] | None:
    """Split each input into one piece for each image."""
    pixels, grid = tensors.get("pixel_values"), tensors.get("image_grid_thw")
    if pixels is None or not len(pixels) or pixels.requires_grad:
        return None
    pieces = {name: x.split(1) for name, x in tensors.items() if name != "pixel_values"}
    sizes = [1] * len(pixels) if grid is None else grid.prod(1).tolist()
    if sum(sizes) != len(pixels) or (grid is None and pixels.dim() < 3):
        return None
    pieces["pixel_values"] = pixels.split(sizes)
    return pieces if all(len(x) == len(sizes) for x in pieces.values()) else None


def _distinct(images: list[tuple[Tensor, ...]]) -> tuple[list[int], list[int]]:
    """Return the first of each set of equal images, and each image's number among those."""
    distinct: list[int] = []
    which = []
    alike: dict[tuple[float, ...], list[int]] = {}
    for index, image in enumerate(images):
        pixels = image[-1].flatten()
        sample = tuple(pixels[:: len(pixels) // _SAMPLES + 1].tolist())
        for number in alike.setdefault(sample, []):
            if all(map(torch.equal, image, images[distinct[number]])):
                break
        else:
            number = len(distinct)
            alike[sample].append(number)
            distinct.append(index)
        which.append(number)
    return distinct, which


def _repeat(features: Any, sizes: list[int], which: list[int], by_layer: bool = False) -> Any:
    """Expand the distinct images' features to those that the encoder gives for all images."""
    if by_layer:
        return [_repeat(layer, sizes, which) for layer in features]
    if not isinstance(features, Tensor):
        return type(features)(features[number] for number in which)
    pieces = features.flatten(0, -2).split(sizes)
    return torch.cat([pieces[number] for number in which]).view(-1, *features.shape[1:])
