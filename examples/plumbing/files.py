"""Rows of a file or a Hub data set, each with the place that it came from.

`datasets` opens, decompresses and decodes every source. JSON and CSV come from it as lines of
text rather than as tables: a table forgets line numbers, and its column types rewrite answers
such as "007", "None" or "2024-01-01".
"""

import codecs
import csv
import glob
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import fsspec

_COMPRESSED = {".gz", ".bz2", ".xz"}
_TEXT_FORMS = {".json", ".jsonl", ".ndjson", ".csv", ".tsv"}
_SPACE = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Row:
    """`fields` has lower-case names and no nulls."""

    fields: dict[str, Any]
    where: str
    decimal_comma: bool = False


def read_rows(source: str, columns: Collection[str]) -> Iterator[Row]:
    """Read a file, a folder of data files, or the Hub's `name[:config][@split]`.

    `columns` are the names by which the header of a CSV file is recognized.
    """
    path = Path(source).expanduser()
    form = (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()
    if not path.is_file():
        if form in {*_TEXT_FORMS, ".parquet"} and not path.is_dir():
            raise SystemExit(f"{source}: no such file")
        return _hub_rows(source)
    if form == ".parquet":
        return _parquet_rows(path)
    if form not in _TEXT_FORMS:
        raise SystemExit(f"{source}: expected a .json, .jsonl, .csv, .tsv or .parquet file")
    lines = _lines(path)
    if form in {".csv", ".tsv"}:
        return _csv_rows(path, lines, columns)
    return _json_rows(path, "".join(lines))


def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').lower())


def _row(record: Any, where: str, decimal_comma: bool = False) -> Row:
    if not isinstance(record, dict):
        raise SystemExit(f"{where}: expected an object with named fields, got {record!r:.60}")
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if value is not None and fields.setdefault(column_name(name), value) is not value:
            raise SystemExit(f"{where}: two fields are named {column_name(name)!r}")
    return Row(fields, where, decimal_comma)


def _hub_rows(source: str) -> Iterator[Row]:
    name, config, split = source, "", ""
    if not Path(source).is_dir():
        name, _, split = source.partition("@")
        name, _, config = name.partition(":")
    try:
        table = datasets.load_dataset(name, config or None, split=split or "train")
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise SystemExit(f"{source}: not a file, and not readable as a data set: {error}") from None
    for number, record in enumerate(table, 1):
        yield _row(record, f"{source}, row {number}")


def _parquet_rows(path: Path) -> Iterator[Row]:
    try:
        table = datasets.IterableDataset.from_parquet(glob.escape(str(path)))
        for number, record in enumerate(table, 1):
            yield _row(record, f"{path}, row {number}")
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path}: not readable as Parquet: {error}") from None


def _lines(path: Path) -> list[str]:
    try:
        with fsspec.open(str(path), compression="infer", expand=False) as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        table = datasets.IterableDataset.from_text(
            glob.escape(str(path)),
            keep_linebreaks=True,
            encoding="utf-16" if wide else "utf-8-sig",
        )
        return [line for batch in table.iter(4096) for line in batch["text"]]
    except UnicodeDecodeError:
        with fsspec.open(str(path), compression="infer", expand=False) as file:
            text = file.read().decode(errors="replace")
        line = text.partition("\ufffd")[0].count("\n") + 1
        raise SystemExit(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError) as error:
        raise SystemExit(f"{path}: not readable: {error}") from None


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or in one array: people mix up .json and .jsonl."""

    def skip_space(position: int) -> int:
        space = _SPACE.match(text, position)
        return space.end() if space else position

    decoder = json.JSONDecoder()
    position = skip_space(0)
    line, counted = 1, 0
    try:
        if array := text.startswith("[", position):
            json.loads(text[:position].replace("\ufeff", " ") + text[position:])
            text = text.rstrip()[:-1]
            position = skip_space(position + 1)
        while position < len(text):
            line, counted = line + text.count("\n", counted, position), position
            record, position = decoder.raw_decode(text, position)
            yield _row(record, f"{path}:{line}")
            position = skip_space(position)
            if text.startswith(",", position):
                position = skip_space(position + 1)
    except json.JSONDecodeError as error:
        # An unclosed object is only noticed on a later line, so name the one where it begins.
        raise SystemExit(f"{path}:{error.lineno if array else line}: bad JSON: {error}") from None


def _csv_rows(path: Path, lines: list[str], columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    start, delimiter, header = _csv_header(path, lines, columns)
    # A completion may begin with a space, so spaces are dropped only if the header has them too.
    spaced = f"{delimiter} " in lines[start - 1]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start + 1
    try:
        for cells in reader:
            where, line = f"{path}:{line}", start + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or list(map(column_name, cells)) == header:
                continue
            named = len("".join("x" if name else " " for name in header).rstrip())
            if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
                raise SystemExit(
                    f"{where}: {len(cells)} cells under a header of {named}; "
                    f"put quotes around text that holds {delimiter!r} or a line break"
                )
            record = {name: cell for name, cell in zip(header, cells, strict=False) if name}
            yield _row(record, where, decimal_comma=delimiter == ";")
    except csv.Error as error:
        raise SystemExit(f"{path}:{line}: bad CSV: {error}; check its quotes") from None


def _csv_header(
    path: Path, lines: list[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the names. A title may stand above them."""
    for number, line in enumerate(lines[:20], 1):
        splits = {
            d: [column_name(c) for c in next(csv.reader([line], delimiter=d), [])] for d in ",;\t|"
        }
        delimiter = max(splits, key=lambda d: sum(name in columns for name in splits[d]))
        header = splits[delimiter]
        if any(name in columns for name in header):
            for name in header:
                if name and header.count(name) > 1:
                    raise SystemExit(f"{path}:{number}: two columns are named {name!r}")
            return number, delimiter, header
    raise SystemExit(f"{path}:1: no header; the first line must name the columns, such as 'prompt'")
