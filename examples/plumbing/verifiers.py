"""Rewards that a program can check."""

import re
from fractions import Fraction

from .samples import Sample

_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?"  # a minus sign, unless it subtracts
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"  # 1,200 or 1200, or nothing before .5
    r"(?:\.\d+|/[1-9]\d*)?"
)
_MARKED = re.compile(
    r"####(.*)|\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}|<answer>(.*?)</answer>|^A:(.*)", re.M
)


def is_right(completion: str, answer: str) -> bool:
    """A number must be the last one in the completion; any other answer must end it."""
    given, expected = _final(completion), _final(answer)
    if _NUMBER.fullmatch(expected):
        numbers = _NUMBER.findall(given)
        return bool(numbers) and _value(numbers[-1]) == _value(expected)
    return bool(re.search(rf"(?<![\w-]){re.escape(expected)}\Z", given, re.I))


def is_well_formed(sample: Sample) -> bool:
    """The model stops by itself, right after an answer, be it right or wrong."""
    text = str(sample.completion)
    ends_in_number = re.search(r"\d\W*\Z", text)
    wants_number = _NUMBER.fullmatch(_final(sample.answer or ""))
    return sample.finished and bool(
        _MARKED.search(text) or (ends_in_number if wants_number else text.strip())
    )


def _final(text: str) -> str:
    """The last marked answer (`#### x`, `\\boxed{x}`, `<answer>x</answer>`, `A: x`), or all."""
    marked = _MARKED.findall(text)
    return ("".join(marked[-1]) if marked else text).strip().removesuffix(".")


def _value(number: str) -> Fraction:
    return Fraction(re.sub("[$,]", "", number))
