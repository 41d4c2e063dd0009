"""Rewards that a program can check. This file finds the answer, and math-verify compares it."""

import math_verify
import regex

from .samples import Sample

_MARKED = regex.compile(
    r"####(.*)|\\boxed\s*\{((?:[^{}]|\{(?2)\})*)\}|(?s:<answer>(.*?)</answer>)|^A:(.*)", regex.M
)
_NUMBER = regex.compile(r"-?\$?[\d,]*\.?\d+(?:/\d+)?")
_WORD = r"(?<![\\{\d\p{Latin}])[\p{L}'’]{2,}|\p{Lo}|\b[aAI](?= \w)"
_PROSE = regex.compile(rf"{_WORD}|<+[^\s<>]+>+|\n- |[\n。，！]|[.:;!?](?!\S)|\*\*")
# math-verify would take these for products, differences and ratios: "dog" would equal "god".
_LITERAL = regex.compile(rf"[^\d\\^+]+|\d+(?:[-:]\d+)+|[^\\]*(?:{_WORD})[^\\]*")
_UNWORKED = regex.compile(r"[\d)}]\s*(?:[-+*×÷]|\^\{?\d|\\times|\\cdot|\\div)")


def is_right(completion: str, answer: str) -> bool:
    """Maths must equal the last expression in the completion. Words must end it."""
    given, expected = _final(completion), _final(answer)
    if _LITERAL.fullmatch(expected):
        return bool(regex.search(rf"(?i)(?<![\w-]|[+*/^] ?){regex.escape(expected)}\Z", given))
    given = _last_expression(given)
    if _NUMBER.fullmatch(expected):
        given = given.split("=")[-1]
        if _UNWORKED.search(given):  # or repeating "23 + 48" would answer it
            return False
    sides = (math_verify.parse(rf"\boxed{{{x}}}") for x in (_last_expression(expected), given))
    return math_verify.verify(*sides, float_rounding=12)


def is_well_formed(sample: Sample) -> bool:
    """The model stops by itself, right after an answer, be it right or wrong."""
    text, wants_number = str(sample.completion), _NUMBER.fullmatch(_final(sample.answer or ""))
    ending = r"\d\W*\Z" if wants_number else r"\S"
    return sample.finished and bool(_MARKED.search(text) or regex.search(ending, text))


def _final(text: str) -> str:
    """The last marked answer (`#### x`, `\\boxed{x}`, `<answer>x</answer>`, `A: x`), or all."""
    if marked := _MARKED.findall(text):
        return _final("".join(marked[-1]))
    return regex.sub(r"\\text(?:bf)?\{([^{}]*)\}", r" \1", text).strip().removesuffix(".")


def _last_expression(text: str) -> str:
    pieces = _PROSE.split(regex.sub(r"\\?\$|\\[][()]|[€£¥\"`]", "", text))
    last = next((piece for piece in reversed(pieces) if regex.search(r"[\d\\^+]", piece)), "")
    return last.lstrip(" ,—").rstrip(" ,—-/(" if regex.search(r"[(\[]", last) else " ,—-/)")
