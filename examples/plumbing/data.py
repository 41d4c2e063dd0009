"""`--data`, read, tokenized and split by prompt into a training and a held-out part."""

import hashlib
import json
import os
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from . import layouts
from .cells import find
from .files import Row, read_rows
from .generated import additions
from .layouts import as_messages, count_images
from .samples import BadRow, LeftOut, Plain, Sample
from .tokens import Encoder

Group = list[Sample]  # completions of one prompt; a pair is [chosen, rejected]
Item = TypeVar("Item", Sample, Group)


def pairs(
    args: Namespace,
    encoder: Encoder,
    *,
    scores: bool = True,
    generated: Iterable[dict[str, Any]] | None = None,
) -> tuple[list[Group], list[Group]]:
    """With `scores=False`, only a `margin` column scores the sides."""
    layout = partial(layouts.pair, scores=scores)
    groups = read(args, args.data, layout, encoder, check=encoder.check_pair, generated=generated)
    return split(groups, args.held_out)


def demonstrations(args: Namespace, encoder: Encoder) -> tuple[list[Sample], list[Sample]]:
    return split(flatten(read(args, args.data, layouts.demonstrations, encoder)), args.held_out)


def prompts(
    args: Namespace, encoder: Encoder, *, answers: bool = True
) -> tuple[list[Sample], list[Sample]]:
    layout = layouts.question if answers else layouts.prompt_only
    return split(flatten(read(args, args.data, layout, encoder, prompts_only=True)), args.held_out)


def scored_groups(args: Namespace, encoder: Encoder) -> tuple[list[Group], list[Group]]:
    """Rows with the same prompt form one group, wherever they stand in the file."""
    groups: dict[str, Group] = {}
    for sample in flatten(read(args, args.data, layouts.scored, encoder)):
        key = json.dumps([sample.prompt, sample.tools, list(map(digest, sample.images))])
        groups.setdefault(key, []).append(sample)
    return split(list(groups.values()), args.held_out)


def read(
    args: Namespace,
    source: str | None,
    layout: Callable[[Row], Group],
    encoder: Encoder,
    *,
    prompts_only: bool = False,
    check: Callable[..., None] | None = None,
    generated: Iterable[dict[str, Any]] | None = None,
) -> list[Group]:
    """The samples of each row of `source`, or else of `generated` or the additions."""
    encode = encoder.encode_prompt if prompts_only else encoder.encode
    groups, encoder.shortened = [], 0
    left_out: dict[str, list[str]] = {}
    unused: dict[str, None] = {}
    for row in _rows(source, generated):
        shortened = encoder.shortened
        try:
            samples = layouts.with_tools_and_images(row, layout(row))
            group = [encode(sample) for sample in samples]
            if check:
                check(*group)
        except BadRow as error:
            encoder.shortened = shortened
            if isinstance(error, LeftOut):
                left_out.setdefault(str(error), []).append(row.where)
            elif args.skip_bad_rows:
                note(f"{row.where}: skipped: {error}")
            else:
                raise SystemExit(f"{row.where}: {error} (--skip-bad-rows goes on)") from None
        else:
            groups.append(group)
            unused |= {
                name: None for name in row.fields if name not in row.used and find(row, name)
            }
    for reason, places in left_out.items():
        rows = "1 row" if len(places) == 1 else f"{len(places)} rows"
        note(f"{rows} left out: {reason} (first at {places[0]})")
    if not groups:
        raise SystemExit(f"{source}: no usable rows")
    if source and unused:
        reward = ", unless by --reward" if prompts_only and getattr(args, "reward", None) else ""
        note(f"{source}: columns not used{reward}: {', '.join(unused)}")
    if encoder.shortened:
        note(
            f"{encoder.shortened} of {len(flatten(groups))} sequences were cut to "
            f"--max-prompt-tokens {args.max_prompt_tokens} and "
            f"--max-completion-tokens {args.max_completion_tokens}"
        )
    return groups


def split(items: list[Item], held_out: int) -> tuple[list[Item], list[Item]]:
    """Hold out up to `held_out` items, and at most a fifth, without dividing a prompt's items.

    Prompts are taken in the order of their hashes, so the stages of a pipeline that read one file
    hold out the same ones first, whatever their seeds.
    """
    keys = [_prompt_key(samples_of(item)[0]) for item in items]
    room, held = min(held_out, len(items) // 5), set()
    for key, size in sorted(Counter(keys).items()):
        if size <= room:
            held.add(key)
            room -= size
    return (
        [item for item, key in zip(items, keys, strict=True) if key not in held],
        [item for item, key in zip(items, keys, strict=True) if key in held],
    )


def without(samples: list[Sample], held_out: list[Sample]) -> list[Sample]:
    """Those of `samples` whose prompt is not held out."""
    held = set(map(_prompt_key, held_out))
    return [sample for sample in samples if _prompt_key(sample) not in held]


def write_pairs(path: Path, groups: list[Group]) -> None:
    """Pairs with their tools, images, scores and reference log-probs, as `--data` reads them."""
    with path.open("w", encoding="utf-8") as file:
        for group in groups:
            prompt = group[0].prompt
            row: dict[str, object] = {} if isinstance(prompt, Plain) else {"prompt": prompt}
            for side, sample in zip(("chosen", "rejected"), group, strict=True):
                implicit = isinstance(prompt, Plain)
                row[side] = f"{prompt}{sample.completion}" if implicit else sample.completion
                row[f"score_{side}"] = sample.score
                row[f"safety_{side}"] = sample.safety
                row[f"ref_{side}_logps"] = sample.reference
            row["tools"] = group[0].tools
            row["images"] = [_image_path(image, path.parent) for image in group[0].images] or None
            filled = {name: value for name, value in row.items() if value is not None}
            print(json.dumps(filled, ensure_ascii=False), file=file)


def samples_of(item: Sample | Group) -> Group:
    return item if isinstance(item, list) else [item]


def flatten(groups: list[Group]) -> Group:
    return [sample for group in groups for sample in group]


def stack(groups: list[Group]) -> Group:
    """Pairs as the preference losses take them: every chosen sample, then every rejected one."""
    return [group[0] for group in groups] + [group[1] for group in groups]


def digest(image: dict[str, Any]) -> str:
    """Of the content, so that moving or embedding an image changes no split."""
    return hashlib.sha256(image["bytes"] or Path(image["path"]).read_bytes()).hexdigest()


def note(message: str) -> None:
    """Print once, however many processes there are."""
    if os.environ.get("RANK", "0") == "0":
        print(message, file=sys.stderr)


def _rows(source: str | None, generated: Iterable[dict[str, Any]] | None) -> Iterable[Row]:
    if source:
        return read_rows(source, layouts.COLUMNS, note=note)
    if generated is None:
        return additions()
    return (Row(fields, f"generated row {number}") for number, fields in enumerate(generated, 1))


def _prompt_key(sample: Sample) -> bytes:
    """A conversation goes by its first user turn, so that its later turns stay with it."""
    turns = as_messages(sample.prompt or sample.completion, "user")
    first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
    said = first["content"]
    if isinstance(said, list):
        said = "".join(part.get("text", "") for part in said)
    images = sample.images[: count_images([first])] if count_images(turns) else sample.images
    return hashlib.sha256("".join([said, *map(digest, images)]).encode()).digest()


def _image_path(image: dict[str, Any], folder: Path) -> str:
    """An embedded image becomes a file under `folder`."""
    if image["bytes"] is None:
        return image["path"]
    name = Path("images", digest(image) + Path(image["path"] or "").suffix)
    (folder / "images").mkdir(exist_ok=True)
    (folder / name).write_bytes(image["bytes"])
    return name.as_posix()
