"""One field of a row, read as a number, a text or a conversation."""

import json
import math
import re
from typing import Any

from .files import Row
from .samples import BadRow, Text

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_TRUTH = {"true": 1.0, "false": 0.0}


def find(row: Row, *names: str) -> str | None:
    """The first of `names` that the row fills in."""
    for name in names:
        value = row.fields.get(name, "")
        if (value.strip() if isinstance(value, str) else value) not in ("", []):
            return name
    return None


def number(row: Row, *names: str) -> float | None:
    name = find(row, *names)
    if name is None:
        return None
    value = row.fields[name]
    if isinstance(value, str):
        value = value.strip().lower().replace("−", "-")
        if not row.decimal_comma and re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", value):
            raise BadRow(f"{name} is {value!r}, which is ambiguous; write it without a comma")
        value = _TRUTH.get(value, value.replace(",", "."))
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError):
        pass
    raise BadRow(f"{name} must be a finite number, got {row.fields[name]!r:.60}")


def string(row: Row, name: str) -> str:
    value = row.fields.get(name, "")
    if isinstance(value, list | dict):
        raise BadRow(f"{name} must be a string, got {value!r:.60}")
    return _whole(value, name) if isinstance(value, str) else json.dumps(value, default=str)


def text(row: Row, name: str) -> Text:
    """A string, or the messages of a list, of ShareGPT turns or of an hh-rlhf transcript."""
    if name not in row.fields:
        raise BadRow(f"{name} is missing; the row has {', '.join(row.fields) or 'no fields'}")
    value = row.fields[name]
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", value):
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise BadRow(f"{name} looks like messages but is not JSON: {error}") from None
    if isinstance(value, dict):
        value = [value]
    if isinstance(value, list):
        return [_message(turn, name) for turn in value]
    value = string(row, name)
    parts = _SPEAKER.split(value)
    if parts[:2] != ["", "Human"] or "Assistant" not in parts[3::2]:
        return value
    turns = zip(parts[1::2], parts[2::2], strict=True)
    return [_message({"role": role, "content": said.strip()}, name) for role, said in turns]


def _message(turn: Any, name: str) -> dict[str, Any]:
    given = turn if isinstance(turn, dict) else {}
    fields = {key.lower(): value for key, value in given.items() if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if not isinstance(role, str) or not isinstance(content, str):
        raise BadRow(f"each message of {name} needs a role and a text content, got {turn!r:.80}")
    role = _ROLES.get(role.lower(), role.lower())
    return {"role": role, "content": _whole(content, name), **fields}


def _whole(value: str, name: str) -> str:
    """JSON can hold half of an emoji, which no tokenizer takes."""
    if half := re.search("[\ud800-\udfff]", value):
        raise BadRow(f"{name} holds {half[0]!r}, which is half of a character")
    return value
