"""The default data: two-number additions, with replies written and scored by rule."""

import itertools
import random
from collections.abc import Iterator

from .files import Row

_REPLIES = {
    "{a} + {b} = {right}": 4.0,
    "The sum of {a} and {b} is {right}.": 3.5,
    "Well, I guess that it might be {right}.": 2.5,
    "{a} + {b} = {wrong}": 1.0,
    "The sum of {a} and {b} is {wrong}.": 1.0,
    "I would rather not do sums today.": 0.0,
}


def additions(count: int = 1024) -> Iterator[Row]:
    """Rows that every trainer can read: a question, its answer and a scored pair of replies."""
    rng = random.Random(0)
    matches = [
        (chosen, rejected)
        for chosen, rejected in itertools.permutations(_REPLIES, 2)
        if "{right}" in chosen and _REPLIES[chosen] > _REPLIES[rejected]
    ]
    # No two rows have the same two numbers, so b + a is never trained on when a + b is held out.
    terms = rng.sample(list(itertools.combinations(range(10, 100), 2)), count)
    for number, both in enumerate(terms, 1):
        a, b = rng.sample(both, 2)
        values = {"a": a, "b": b, "right": a + b, "wrong": a + b + rng.choice((-10, -1, 1, 10))}
        chosen, rejected = rng.choice(matches)
        fields = {
            "prompt": f"What is {a} + {b}?",
            "answer": str(a + b),
            "chosen": chosen.format(**values),
            "rejected": rejected.format(**values),
            "score_chosen": _REPLIES[chosen],
            "score_rejected": _REPLIES[rejected],
        }
        yield Row(fields, f"generated row {number}")
