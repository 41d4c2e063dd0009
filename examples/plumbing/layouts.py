"""The layouts that people keep their data in, each reduced to prompts and completions."""

import os
import re
from dataclasses import replace

from .cells import find, number, string, text
from .files import Row, column_name
from .samples import BadRow, Messages, Plain, Sample, Text

_PROMPT = ("prompt", "instruction", "question", "problem", "query", "input")
_CONVERSATION = ("messages", "conversations", "conversation")
_COMPLETION = ("completion", "response", "output", "solution", "answer")
_SCORE = ("reward", "score", "overall_score", "is_correct", "label")
COLUMNS = frozenset((*_PROMPT, *_CONVERSATION, *_COMPLETION, "chosen", "rejected", "text"))


def pair(row: Row) -> list[Sample]:
    """The chosen and the rejected completion of one prompt."""
    if "chosen" not in row.fields and find(row, "completions"):
        ranked = sorted(scored(row), key=lambda sample: sample.score or 0.0)
        if len(ranked) < 2:
            raise BadRow("a pair needs at least two completions")
        return [ranked[-1], ranked[0]]
    sides = ("chosen", "rejected")
    samples = _split(_prompt(row), [text(row, side) for side in sides], row)
    for side, sample in zip(sides, samples, strict=True):
        sample.score = number(row, f"score_{side}", f"{side}_score", f"{side}_rating")
        sample.safety = number(row, f"safety_{side}")
        sample.reference = number(row, f"ref_{side}_logps")
    if not any(sample.completion for sample in samples):
        raise BadRow("chosen and rejected are both empty")
    for kind in ("score", "safety", "reference"):
        if sum(getattr(sample, kind) is None for sample in samples) == 1:
            raise BadRow(f"only one of chosen and rejected has a {kind} value; give both or none")
    return samples


def demonstrations(row: Row) -> list[Sample]:
    """One sample for each assistant turn. Of a preference pair, the chosen side."""
    if "chosen" in row.fields or find(row, "completions"):
        return pair(row)[:1]
    name = find(row, *_COMPLETION)
    if name and (prompt := _prompt(row)):
        undesirable = str(row.fields.get("label")).lower() == "false"  # TRL's unpaired layout
        return [] if undesirable else _split(prompt, [text(row, name)], row)
    name = find(row, *_CONVERSATION, "text")
    if name is None:
        raise _missing(row, "a prompt and a completion, or messages, or text")
    turns = text(row, name)
    if isinstance(turns, str):
        return [Sample(Plain(), turns)]
    turns = _with_system(row, turns)
    replies = [i for i, turn in enumerate(turns) if i and turn["role"] == "assistant"]
    if not replies:
        raise BadRow(f"{name} has no assistant turn to learn from")
    return [Sample(turns[:i], turns[i : i + 1]) for i in replies]


def prompt_only(row: Row) -> list[Sample]:
    """The prompt of a row in any layout."""
    if "chosen" in row.fields:
        return [Sample(pair(row)[0].prompt)]
    prompt = _prompt(row)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not prompt:
        raise _missing(row, "a prompt, a question or messages")
    return [Sample(prompt)]


def question(row: Row) -> list[Sample]:
    """A prompt and its answer. Of GSM8K's worked answers, what follows `####` counts."""
    name = find(row, "answer", "ground_truth", "solution", "output", "completion")
    if name is None:
        raise _missing(row, "an answer to verify completions against")
    answer = string(row, name).strip()
    if row.decimal_comma and re.fullmatch(r"[+-]?\d+,\d+", answer):
        answer = answer.replace(",", ".")
    return [replace(prompt_only(row)[0], answer=answer)]


def scored(row: Row) -> list[Sample]:
    """Completions with rewards: one in the row, a list of them, or one in each nested object."""
    if "chosen" in row.fields:
        samples = pair(row)
        if samples[0].score is None:
            samples[0].score, samples[1].score = 1.0, 0.0
        return samples
    entries = row.fields.get("completions", list(row.fields.values()))
    rewards = row.fields.get("rewards", row.fields.get("scores"))
    if isinstance(rewards, list) and find(row, "completions"):
        if not isinstance(entries, list) or len(entries) != len(rewards):
            raise BadRow("completions and rewards must be lists of one length")
        entries = [{"completion": c, "reward": r} for c, r in zip(entries, rewards, strict=True)]
    nested = [
        replace(row, fields={column_name(k): v for k, v in entry.items() if v is not None})
        for entry in entries
        if isinstance(entry, dict)
    ]
    parts = [part for part in nested if part.fields.keys() & set(_COMPLETION)] or [row]
    samples = []
    for part in parts:
        name = next((name for name in _COMPLETION if name in part.fields), None)
        score = number(part, *_SCORE)
        if name is None or score is None:
            raise _missing(part, "a completion and its reward")
        (sample,) = _split(prompt_only(row)[0].prompt, [text(part, name)], row)
        samples.append(replace(sample, score=score))
    return samples


def as_messages(value: Text, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _missing(row: Row, expected: str) -> BadRow:
    filled = [name for name in row.fields if find(row, name)]
    return BadRow(f"expected {expected}; the row has {', '.join(filled) or 'no fields'}")


def _with_system(row: Row, turns: Messages) -> Messages:
    if not find(row, "system") or turns[0]["role"] == "system":
        return turns
    return as_messages(string(row, "system"), "system") + turns


def _prompt(row: Row) -> Text | None:
    name = find(row, *_PROMPT, *_CONVERSATION)
    if name is None:
        if "prompt" in row.fields:
            raise BadRow("prompt is empty")
        return None
    prompt = text(row, name)
    if isinstance(prompt, list):
        if prompt[-1] == {"role": "assistant", "content": ""}:  # a transcript's open turn
            prompt = prompt[:-1]
        return _with_system(row, prompt) if prompt else None
    if name == "instruction" and find(row, "input"):  # Alpaca
        prompt = f"{prompt}\n\n{string(row, 'input')}"
    if name == "question" and find(row, "body"):  # SVAMP
        prompt = f"{string(row, 'body')} {prompt}"
    if not find(row, "system", "history"):
        return prompt
    turns: Messages = []
    for exchange in row.fields.get("history") or []:
        if not isinstance(exchange, list) or [type(said) for said in exchange] != [str, str]:
            raise BadRow(f"history must hold [user, assistant] pairs, got {exchange!r:.60}")
        turns += as_messages(exchange[0], "user") + as_messages(exchange[1], "assistant")
    return _with_system(row, turns + as_messages(prompt, "user"))


def _split(prompt: Text | None, completions: list[Text], row: Row) -> list[Sample]:
    """Completions may repeat their prompt, or be all there is: then it is what they share."""
    strings = [c for c in completions if isinstance(c, str)]
    if len(strings) == len(completions):
        if prompt is None:
            shared = os.path.commonprefix(strings)  # noqa: RUF071 (texts, not paths)
            prompt = Plain(re.sub(r"\s*\S*\Z", "", shared, count=1))  # ends between words
            if not prompt:
                raise _missing(row, "a prompt, or a chosen and a rejected text that begin alike")
            strings = [c[len(prompt) :] for c in strings]
        return [Sample(prompt, completion) for completion in strings]

    turns = [as_messages(completion, "assistant") for completion in completions]
    if not all(turns):
        raise BadRow("a completion is an empty list of messages")
    if turns[0][0]["role"] != "assistant":
        length = 0
        while all(length < len(t) - 1 and t[length] == turns[0][length] for t in turns):
            length += 1
        while length > 1 and any(t[length]["role"] != "assistant" for t in turns):
            length -= 1
        if length:
            prompt = _with_system(row, turns[0][:length])
            turns = [t[length:] for t in turns]
    if prompt is None or any(t[0]["role"] != "assistant" for t in turns):
        raise BadRow("expected one shared prompt, followed by an assistant's turn")
    return [Sample(prompt, completion) for completion in turns]
