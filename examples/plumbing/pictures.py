"""Drawn pictures with scored pairs of replies, of which only the picture tells the better.

A shape goes into one of four boxes by its colour, which the model has only a faint idea of. A wrong
reply scores the less, the farther its colour is from the right one, so the margins are 1, 2 and 3.
"""

import io
import itertools
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

EDGE, ROUNDS = 512, 20
#: train_dpo.py's defaults with --pictures. The vision tower takes seconds an image on a CPU.
OPTIONS = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "image_size": EDGE,
    "batch_size": 8,
    "held_out": 36,
    "beta": 0.5,
}
STEPS, LR = 24, 4e-5  # at a tenth of this rate, bf16 matmuls would round most of the run away
_BOXES = ("Fire", "Sun", "Grass", "Water")
_COLOURS = ((210, 40, 40), (230, 200, 40), (40, 160, 60), (40, 80, 210))


def rows() -> Iterator[dict[str, Any]]:
    """In each round, every box is chosen over every other once."""
    rng = random.Random(0)
    for _ in range(ROUNDS):
        drawn = [_draw(colour, rng) for colour in _COLOURS]
        for right, wrong in itertools.permutations(range(len(_BOXES)), 2):
            yield {
                "images": [{"bytes": drawn[right], "path": None}],
                "prompt": "Which box does it go in?",
                "chosen": f"{_BOXES[right]}.",
                "rejected": f"{_BOXES[wrong]}.",
                "score_chosen": 3,
                "score_rejected": 3 - abs(right - wrong),
            }


def _draw(colour: tuple[int, ...], rng: random.Random) -> bytes:
    """A PNG of a polygon with any shape, size and place, in a shade of `colour` on grey."""
    image = Image.new("RGB", (EDGE, EDGE), (rng.randint(200, 255),) * 3)
    radius = rng.randint(EDGE // 6, EDGE // 3)
    x, y = (rng.randint(radius, EDGE - radius) for _ in range(2))
    shade = tuple(channel + rng.randint(-25, 25) for channel in colour)
    sides, rotation = rng.randint(3, 8), rng.uniform(0, 360)
    ImageDraw.Draw(image).regular_polygon((x, y, radius), sides, rotation, fill=shade)
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()
