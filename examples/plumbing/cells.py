"""One field of a row, read as a number, a text, a conversation, tools or images."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from .files import Row
from .samples import BadRow, Text

IMAGE = {"type": "image"}  # the part of a message where the next image stands
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_ROLES |= {"observation": "tool", "function_response": "tool"}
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
    value = row.use(name)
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


def numbers(row: Row, *names: str) -> list[float]:
    """One number alone is a list of one. An API's option or reply of that name stays unused."""
    if (name := find(row, *names)) is None:
        return []
    items = _items(row, name)
    if any(isinstance(item, dict) or str(item).lower() in _TRUTH for item in items):
        row.used.discard(name)
        return []
    cells = (replace(row, fields={name: item}) for item in items)
    return [value for cell in cells if (value := number(cell, name)) is not None]


def string(row: Row, name: str) -> str:
    value = row.use(name, "")
    if isinstance(value, list | dict):
        raise BadRow(f"{name} must be a string, got {value!r:.60}")
    return _whole(value, name) if isinstance(value, str) else json.dumps(value, default=str)


def text(row: Row, name: str) -> Text:
    """A string, or the messages of a list, of ShareGPT turns or of an hh-rlhf transcript."""
    if name not in row.fields:
        raise BadRow(f"{name} is missing; the row has {', '.join(row.fields) or 'no fields'}")
    value = row.use(name)
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content|from)["']""", value):
        value = _json(value, name, "messages")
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


def tools(row: Row) -> list[dict[str, Any]] | None:
    schemas = _items(row, "tools") if find(row, "tools") else []
    return [_function(schema, "tools") for schema in schemas] or None


def images(row: Row) -> list[dict[str, Any]]:
    """As `datasets.Image` stores them. The encoder opens each, and so finds a broken one."""
    name = find(row, "images", "image")
    return [_image(item, row.folder) for item in _items(row, name)] if name else []


def _image(item: Any, folder: Path) -> dict[str, Any]:
    match item:
        case bytes(content) | {"bytes": bytes(content)}:
            return {"path": item.get("path") if isinstance(item, dict) else None, "bytes": content}
        case str(path) | {"path": str(path)}:
            return {"path": str((folder / path).absolute()), "bytes": None}
    raise BadRow(f"an image must be a path or be embedded, got {item!r:.60}")


def _items(row: Row, name: str) -> list[Any]:
    """A list, which a cell may hold as JSON, or one item alone."""
    value = row.use(name)
    if isinstance(value, str) and re.match(r"\s*(\{.*\}|\[.*\])\s*\Z", value, re.DOTALL):
        value = _json(value, name, "a list")
    return value if isinstance(value, list) else [value]


def _json(value: str, name: str, expected: str) -> Any:
    try:
        return json.loads(value)
    except json.JSONDecodeError as error:
        raise BadRow(f"{name} looks like {expected} but is not JSON: {error}") from None


def _function(item: Any, name: str) -> dict[str, Any]:
    """A tool or a call as chat templates take it. ShareGPT gives only the inner part."""
    item = _json(item, name, "a function") if isinstance(item, str) else item
    if not isinstance(item, dict) or not item.keys() & {"name", "type"}:
        raise BadRow(f"each function in {name} needs a name, got {item!r:.60}")
    return item if "type" in item else {"type": "function", "function": item}


def _message(turn: Any, name: str) -> dict[str, Any]:
    given = turn if isinstance(turn, dict) else {}
    fields = {key.lower(): value for key, value in given.items() if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise BadRow(f"each message of {name} needs a role and a text content, got {turn!r:.80}")
    role = _ROLES.get(role.lower(), role.lower())
    if role == "function_call":
        calls = _json(content, name, "a function call") if isinstance(content, str) else content
        calls = [_function(call, name) for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    if isinstance(content, list):
        parts = [_part(part, name) for part in content]
        if IMAGE in parts:
            return {"role": role, "content": parts, **fields}
        content = "".join(part["text"] for part in parts)
    return {"role": role, "content": _whole(content, name), **fields}


def _part(part: Any, name: str) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(said)}:
            return {"type": "text", "text": _whole(said, name)}
        case {"type": "image"} if not any(map(part.get, ("image", "url", "path"))):
            return dict(IMAGE)
    raise BadRow(
        f"each part of a message in {name} must be a text, or {IMAGE} with the image itself in "
        f"the column images; got {part!r:.60}"
    )


def _whole(value: str, name: str) -> str:
    """JSON can hold half of an emoji, which no tokenizer takes."""
    if half := re.search("[\ud800-\udfff]", value):
        raise BadRow(f"{name} holds {half[0]!r}, which is half of a character")
    return value
