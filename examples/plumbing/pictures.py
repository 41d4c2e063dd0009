"""Drawn pictures with scored pairs of replies, of which only the picture tells the better.

A part goes into one of four bins by its colour. No model knows that rule beforehand. A wrong reply
scores the less, the farther its bin is from the right one, so the margins are 1, 2 and 3.
"""

import io
import itertools
import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
EDGE, ROUNDS = 128, 32
_COLOURS = ((210, 40, 40), (230, 200, 40), (40, 160, 60), (40, 80, 210))


def rows() -> Iterator[dict[str, Any]]:
    """In each round, every bin is chosen over every other once."""
    rng = random.Random(0)
    for right, wrong in ROUNDS * list(itertools.permutations(range(len(_COLOURS)), 2)):
        yield {
            "images": [{"bytes": _draw(_COLOURS[right], rng), "path": None}],
            "prompt": "Which bin does this part go in?",
            "chosen": f"Bin {right + 1}.",
            "rejected": f"Bin {wrong + 1}.",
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
