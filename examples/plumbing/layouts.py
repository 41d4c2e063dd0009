"""The layouts that people keep their data in, each reduced to prompts and completions."""

import os
import re
from dataclasses import replace
from typing import Any

from . import cells
from .cells import IMAGE, find, number, numbers, string, text
from .files import Row, column_name
from .samples import BadRow, LeftOut, Messages, Plain, Sample, Text

_PROMPT = ("prompt", "instruction", "question", "problem", "query", "input")
_CONVERSATION = ("messages", "conversations", "conversation")
_COMPLETION = ("completion", "response", "output", "solution", "answer")
_SCORE = ("reward", "score", "overall_score", "is_correct", "label")
_LOGPROBS = ("sampler_logprobs", "logprobs", "old_logprobs")
COLUMNS = frozenset((*_PROMPT, *_CONVERSATION, *_COMPLETION, "chosen", "rejected", "text"))


def pair(row: Row, *, scores: bool = True) -> list[Sample]:
    """The chosen and the rejected completion of one prompt.

    A `margin` stands in for scores that the row lacks, or that `scores=False` leaves unread.
    """
    if "chosen" in row.fields or not find(row, "completions"):
        samples = _scored_sides(row) if scores else _sides(row)
    else:
        ranked = _ranked(row)
        if ranked[0].score == ranked[-1].score:
            raise LeftOut("all its completions have the same score")
        samples = [s if scores else replace(s, score=None) for s in (ranked[-1], ranked[0])]
    if samples[0].score is None and (margin := number(row, "margin")) is not None:
        samples[0].score, samples[1].score = margin, 0.0
    return samples


def demonstrations(row: Row) -> list[Sample]:
    """One sample for each assistant turn. Of a preference pair, the chosen side."""
    for label in ("label", "kto_tag", "is_correct"):
        verdict = str(row.fields.get(label)).strip().lower()
        if re.fullmatch(r"true|false|(0|-?1)([.,]0+)?", verdict) and (number(row, label) or 0) <= 0:
            raise LeftOut(f"its {label} marks it as undesirable")
    if "chosen" in row.fields:
        return _sides(row)[:1]
    if find(row, "completions"):
        ranked = _ranked(row)
        if ranked[0].score == ranked[-1].score and (ranked[0].score or 0) <= 0:
            raise LeftOut("none of its completions is rewarded")
        return ranked[-1:]
    name = find(row, *_COMPLETION)
    if name and (prompt := _prompt(row)):
        return _split(prompt, [text(row, name)], row)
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
    """The prompt of a row in any layout, with its answer if it has one."""
    fields = row.fields if row.record is None else row.record
    return [Sample(_any_prompt(row), answer=_answer(row), row=fields)]


def question(row: Row) -> list[Sample]:
    """A prompt and its answer."""
    if _answer(row) is None:
        raise _missing(row, "an answer, as a string or a number, to verify completions against")
    return prompt_only(row)


def scored(row: Row) -> list[Sample]:
    """Completions with rewards: one in the row, a list of them, or one in each nested object."""
    if "chosen" in row.fields:
        samples = _scored_sides(row)
        if samples[0].score is None:
            samples[0].score, samples[1].score = 1.0, 0.0
        return samples
    samples = []
    for part in _parts(row, *_LOGPROBS, "completion_ids"):
        sample = _rewarded(row, part)
        if logprobs := numbers(part, *_LOGPROBS):
            if max(logprobs) > 1e-3:  # a sampler's rounding can pass 0
                raise BadRow(f"a log-prob cannot be positive, got {max(logprobs)}")
            ids = numbers(part, "completion_ids")
            if any(token < 0 or token % 1 for token in ids):
                raise BadRow(f"completion_ids must be token ids, got {ids!r:.60}")
            sample = replace(sample, sampler_logprobs=logprobs, completion_ids=list(map(int, ids)))
        samples.append(sample)
    return samples


def with_tools_and_images(row: Row, samples: list[Sample]) -> list[Sample]:
    """Images stand where parts or `<image>` mark them. If none does, the encoder places them."""
    tools, images = cells.tools(row), cells.images(row)
    if images and any("<image>" in str(s.prompt) or count_images(s.prompt) for s in samples):
        samples = [
            replace(s, prompt=[_in_parts(turn) for turn in as_messages(s.prompt, "user")])
            for s in samples
        ]
    counts = [count_images(s.prompt) + count_images(s.completion) for s in samples]
    if max(counts) not in (0, len(images)):
        raise BadRow(f"its messages mark {max(counts)} images, and the row has {len(images)}")
    return [
        replace(sample, tools=tools, images=images[:count] if any(counts) else images)
        for sample, count in zip(samples, counts, strict=True)
    ]


def count_images(value: Text) -> int:
    contents = (turn["content"] for turn in as_messages(value, "user"))
    return sum(content.count(IMAGE) for content in contents if isinstance(content, list))


def as_messages(value: Text, role: str) -> Messages:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _missing(row: Row, expected: str) -> BadRow:
    filled = [name for name in row.fields if find(row, name)]
    return BadRow(f"expected {expected}; the row has {', '.join(filled) or 'no fields'}")


def _in_parts(turn: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(turn["content"], str):
        return turn
    pieces = filter(None, re.split("(<image>)", turn["content"]))
    parts = [dict(IMAGE) if p == "<image>" else {"type": "text", "text": p} for p in pieces]
    return {**turn, "content": parts}


def _sides(row: Row) -> list[Sample]:
    samples = _split(_prompt(row), [text(row, "chosen"), text(row, "rejected")], row)
    if not any(sample.completion for sample in samples):
        raise BadRow("chosen and rejected are both empty")
    return samples


def _scored_sides(row: Row) -> list[Sample]:
    samples = _sides(row)
    for side, sample in zip(("chosen", "rejected"), samples, strict=True):
        sample.score = number(row, f"score_{side}", f"{side}_score", f"{side}_rating")
        sample.safety = number(row, f"safety_{side}")
        sample.reference = number(row, f"ref_{side}_logps")
    for kind in ("score", "safety", "reference"):
        if sum(getattr(sample, kind) is None for sample in samples) == 1:
            raise BadRow(f"only one of chosen and rejected has a {kind} value; give both or none")
    return samples


def _ranked(row: Row) -> list[Sample]:
    """From the worst completion to the best."""
    samples = [_rewarded(row, part) for part in _parts(row)]
    if len(samples) < 2:
        raise BadRow("a pair needs at least two completions")
    return sorted(samples, key=lambda sample: sample.score or 0.0)


def _parts(row: Row, *extras: str) -> list[Row]:
    """A row for each completion. `extras` are lists that may stand beside a list of rewards."""
    rewards = find(row, "rewards", "scores")
    if rewards and isinstance(row.fields[rewards], list) and find(row, "completions"):
        lists = {"completion": row.use("completions"), "reward": row.use(rewards)}
        lists |= {name: row.use(name) for name in extras if type(row.fields.get(name)) is list}
        for name, items in lists.items():
            if not isinstance(items, list) or len(items) != len(lists["reward"]):
                raise BadRow(f"{name} and rewards must be lists of one length")
        entries = [dict(zip(lists, e, strict=True)) for e in zip(*lists.values(), strict=True)]
    elif "completions" in row.fields:
        entries = row.use("completions") if isinstance(row.fields["completions"], list) else []
    else:
        entries = [row.use(name) for name, value in row.fields.items() if _nested(row, value)]
    return [part for entry in entries if (part := _nested(row, entry))] or [row]


def _nested(row: Row, entry: Any) -> Row | None:
    given = entry if isinstance(entry, dict) else {}
    fields = {column_name(name): value for name, value in given.items() if value is not None}
    return Row(fields, row.where, row.decimal_comma) if fields.keys() & set(_COMPLETION) else None


def _rewarded(row: Row, part: Row) -> Sample:
    name = next((name for name in _COMPLETION if name in part.fields), None)
    score = number(part, *_SCORE)
    if name is None or score is None:
        raise _missing(part, "a completion and its reward")
    return replace(_split(_any_prompt(row), [text(part, name)], row)[0], score=score)


def _answer(row: Row) -> str | None:
    name = find(row, "answer", "ground_truth", "solution", "output", "completion")
    if name is None and isinstance(row.fields.get("reward_model"), dict):  # verl
        return _answer(Row({"answer": row.use("reward_model").get("ground_truth", "")}, row.where))
    if name is None or isinstance(row.fields[name], list | dict | None):
        return None
    answer = string(row, name).strip()
    if row.decimal_comma and re.fullmatch(r"[+-]?\d+,\d+", answer):
        return answer.replace(",", ".")
    return answer


def _any_prompt(row: Row) -> Text:
    if "chosen" in row.fields:
        return _sides(row)[0].prompt
    prompt = _prompt(row)
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        prompt = prompt[:-1]
    if not prompt:
        raise _missing(row, "a prompt, a question or messages")
    return prompt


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
    # Alpaca's input. A `prompt` beside an `instruction` is a rendering of both, and holds it.
    given = row.fields.get("input")
    beside = not find(row, "instruction") and given != prompt and not isinstance(given, list | dict)
    if find(row, "input") and name != "input" and (name == "instruction" or beside):
        prompt = f"{prompt}\n\n{string(row, 'input')}"
    if name == "question" and find(row, "body"):  # SVAMP
        prompt = f"{string(row, 'body')} {prompt}"
    if not find(row, "system", "history"):
        return prompt
    turns: Messages = []
    for exchange in row.use("history") or []:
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
