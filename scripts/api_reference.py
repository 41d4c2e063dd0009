"""Writes docs/api.md from the signatures and docstrings of everything that is exported."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs" / "api.md"
MODULES = ("", "signals", "integrations.hf", "integrations.trl", "integrations.verl")

_INTRODUCTION = """\
# API reference

Generated from the docstrings by `python -m scripts.api_reference`. Everything here is public, and
keeps working in later releases. `**common` stands for the
[keywords of every call](inputs.md#keywords-of-every-call). A `Source` is any
[form of a model's output](inputs.md#what-a-models-output-can-be), and a `Beta` is a number, a
tensor or a `DynamicBeta`."""
_WIDTH = 100


def _value(function: Any, default: Any) -> Any:
    """A default that names one of the package's constants is shown as its value."""
    if isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        return function.modules_collection[default.canonical_path].value
    return default


def _signature(name: str, function: Any) -> str:
    kinds, parts = griffe.ParameterKind, []
    starred = False
    for parameter in function.parameters:
        if parameter.name in ("self", "cls"):
            continue
        if parameter.kind == kinds.keyword_only and not starred:
            parts.append("*")
        starred |= parameter.kind in (kinds.keyword_only, kinds.var_positional)
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        default = (
            ""
            if stars or parameter.default is None
            else f" = {_value(function, parameter.default)}"
        )
        parts.append(f"{stars}{parameter.name}: {parameter.annotation}{default}")
    returns = getattr(function, "returns", None)
    end = f") -> {returns}" if returns else ")"
    line = f"{name}({', '.join(parts)}{end}"
    return (
        line
        if len(line) <= _WIDTH
        else f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + end
    )


def _prose(member: Any) -> Iterator[str]:
    if member.docstring is None:
        raise ValueError(f"{member.path} is public and has no docstring")
    # Under its own title, griffe would take whatever precedes a colon there for a type.
    text = member.docstring.value.replace("\nReturns:\n", "\nResult:\n")
    for section in griffe.Docstring(text).parse("google", warnings=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind == "admonition":
            yield f"**{section.title}.** {section.value.contents}"
        else:
            entries = (
                (str(getattr(entry, "name", None) or entry.annotation), entry.description)
                for entry in section.value
            )
            items = (f"- `{name}`: {' '.join(text.split())}" for name, text in entries)
            yield f"**{kind.capitalize()}**\n\n" + "\n".join(items)


def _entry(name: str, member: Any, level: str) -> Iterator[str]:
    yield f"{level} `{name}`"
    if member.is_class and not member.parameters:  # a named tuple
        fields = (x for x in member.attributes.values() if x.annotation and x.is_public)
        yield f"```py\n{name}({', '.join(f'{x.name}: {x.annotation}' for x in fields)})\n```"
    else:
        yield f"```py\n{_signature(name, member)}\n```"
    yield from _prose(member)
    if member.is_class:
        for method in member.members.values():
            if method.is_function and (method.name == "__call__" or method.name[0] != "_"):
                yield from _entry(f"{name}.{method.name}", method, level + "#")


def render() -> str:
    """The page."""
    package = griffe.load("fastalign", search_paths=[ROOT], allow_inspection=False)
    blocks = [_INTRODUCTION]
    seen: dict[str, str] = {}
    for module in (package[path] if path else package for path in MODULES):
        blocks.append(f"## `{module.path}`")
        members = {str(name): module[str(name)] for name in module.exports or ()}
        for name, member in members.items():
            if member.is_module:
                continue
            if member.canonical_path in seen:
                blocks.append(f"### `{name}`\n\nThe same as `{seen[member.canonical_path]}`.")
            else:
                seen[member.canonical_path] = f"{module.path}.{name}"
                blocks += _entry(name, member, "###")
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
