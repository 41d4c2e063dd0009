"""A row's images: their places in its turns, and their pixels, which are made batch by batch."""

import math
import re
from typing import Any

import datasets
import PIL.Image
from torch import Tensor
from torch.nn.functional import pad
from transformers import AutoProcessor

from .samples import BadRow, Messages, Sample, Text

MARK = "\ufdd0"  # an image's place in a turn's text; Unicode keeps this code for internal use


def as_turns(text: Text, role: str, images: int = 0) -> Messages:
    """Turns whose content is a string. Images without a place open the first user turn."""
    turns = [{"role": role, "content": text}] if isinstance(text, str) else list(map(dict, text))
    for turn in turns:
        content = turn.get("content") or ""
        if not isinstance(content, str):
            content = "".join(MARK if p["type"] == "image" else p["text"] for p in content)
        turn["content"] = content
    places = sum(turn["content"].count(MARK) for turn in turns)
    user = next((turn for turn in turns if turn["role"] == "user"), None)
    if user and not places:
        user["content"] = MARK * images + user["content"]
    elif places != images:
        raise BadRow(f"its {role} side has places for {places} images, and is given {images}")
    return turns


def as_parts(turns: Messages) -> Messages:
    """The same turns as a processor's template takes them."""

    def parts(content: str) -> list[dict[str, str]]:
        pieces = [piece for piece in re.split(f"({MARK})", content) if piece] or [""]
        return [{"type": "image"} if p == MARK else {"type": "text", "text": p} for p in pieces]

    return [{**turn, "content": parts(turn["content"])} for turn in turns]


class Vision:
    """A processor. With `size`, images are shrunk to that edge and not split into tiles."""

    def __init__(self, name: str, size: int | None) -> None:
        try:
            self.processor = processor = AutoProcessor.from_pretrained(name)
        except (ImportError, OSError, ValueError) as error:
            raise SystemExit(f"cannot load the image processor of {name}: {error}") from None
        self.size, pixels = size, processor.image_processor
        if size and hasattr(pixels, "do_image_splitting"):
            pixels.do_image_splitting = False
        if size and hasattr(pixels, "max_image_size"):
            # SmolVLM's kind would scale each image up again, to a tile of a set number of tokens.
            step = pixels.max_image_size["longest_edge"] // math.isqrt(processor.image_seq_len)
            if size % step:
                raise SystemExit(f"--image-size must be a multiple of {step} for {name}")
            pixels.size.longest_edge, pixels.max_image_size = size, {"longest_edge": size}
            processor.image_seq_len = (size // step) ** 2

    def ids(self, prompt: str, sample: Sample) -> list[int]:
        """The ids of `prompt`, with each image's tokens in its place."""
        ids: list[int] = self._process([prompt], [sample])["input_ids"][0].tolist()
        return ids

    def inputs(self, prompts: list[str], samples: list[Sample], width: int) -> dict[str, Tensor]:
        """What the model needs beside the ids, for rows of `width` tokens."""
        inputs = dict(self._process(prompts, samples))
        del inputs["input_ids"], inputs["attention_mask"]
        if "cross_attention_mask" in inputs:
            raise SystemExit("models that see images through cross-attention are not supported")
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = pad(inputs[name], (0, width - inputs[name].shape[1]))  # the rest is text
        return inputs

    def _process(self, prompts: list[str], samples: list[Sample]) -> Any:
        images = [[self._open(image) for image in sample.images] for sample in samples]
        options = {"add_special_tokens": False, "padding": True, "padding_side": "right"}
        try:
            return self.processor(text=prompts, images=images, return_tensors="pt", **options)
        except ValueError as error:
            raise BadRow(f"the model's processor rejects it: {error}") from None

    def _open(self, stored: dict[str, Any]) -> PIL.Image.Image:
        try:
            image: PIL.Image.Image = datasets.Image().decode_example(stored)
        except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
            raise BadRow(f"cannot read {stored['path'] or 'an embedded image'}: {error}") from None
        if self.size:
            image.thumbnail((self.size, self.size))
        return image
