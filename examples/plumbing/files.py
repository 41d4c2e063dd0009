"""Rows of a file, a folder or a Hub data set, each with the place that it came from.

`datasets` reads the Hub and Parquet, and knows a folder's splits. JSON and CSV go to `json` and
`csv`, because a table forgets line numbers, and its column types rewrite answers such as "007",
"None" or "2024-01-01".
"""

import csv
import glob
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import fsspec
import PIL.Image
import webencodings
from datasets import data_files
from huggingface_hub import DatasetCard

_FORMS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_JSON_VALUE = re.compile(r"[^\s\ufeff,]")  # files joined by `cat` keep their byte-order marks


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]  # with lower-case names and no nulls
    where: str
    decimal_comma: bool = False
    folder: Path = Path()  # where the paths of images start
    record: dict[str, Any] | None = None  # the fields as the file has them
    used: set[str] = field(default_factory=set)

    def use(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return self.fields.get(name, default)


def read_rows(
    source: str, columns: Collection[str], *, note: Callable[[str], None] = print
) -> Iterator[Row]:
    """Read a file, a folder of data files, or the Hub's `name[:config][@split]`.

    `columns` are the names by which a CSV file's header, and data among other files, are known.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        return _folder_rows(path.resolve(), columns, note)
    if path.is_file():
        return _file_rows(path, columns)
    if _form(path) in _FORMS:
        raise SystemExit(f"{source}: no such file")
    name, _, split = source.partition("@")
    name, _, config = name.partition(":")
    return _dataset_rows(source, name, config or None, split or "train")


def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip('"').lower())


def _form(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix


def _row(record: Any, where: str, folder: Path, decimal_comma: bool = False) -> Row:
    if not isinstance(record, dict):
        raise SystemExit(f"{where}: expected an object with named fields, got {record!r:.60}")
    fields: dict[str, Any] = {}
    for name, value in record.items():
        if value is not None and fields.setdefault(column_name(name), value) is not value:
            raise SystemExit(f"{where}: two fields are named {column_name(name)!r}")
    return Row(fields, where, decimal_comma, folder, record)


def _folder_rows(
    folder: Path, columns: Collection[str], note: Callable[[str], None]
) -> Iterator[Row]:
    """Each data file as it reads alone, but for those of another split."""
    try:
        found = [Path(name) for name in data_files.resolve_pattern("**", glob.escape(str(folder)))]
        train, extra = _train_files(folder, found)
    except (OSError, ValueError) as error:
        raise SystemExit(f"{folder}: not readable as a data set: {error}") from None
    paths, read = [path for path in train + extra if _form(path) in _FORMS], set()
    # A file named metadata describes the images beside it, and `datasets` joins them.
    for path in paths if any(path.stem != "metadata" for path in paths) else []:
        try:
            rows = list(_file_rows(path, columns))
        except SystemExit as error:
            if path in train:
                raise
            note(str(error))
            continue
        if not rows or any(name in columns for row in rows for name in row.fields):
            read.add(path)
            yield from rows
    if not read:
        yield from _dataset_rows(str(folder), str(folder), None, "train")
        read = set(train)
    pictures = PIL.Image.registered_extensions()
    if left := [path for path in found if path not in read and _form(path) not in pictures]:
        names = ", ".join(str(path.relative_to(folder)) for path in left)
        note(f"{folder}: not read, being of another split or no data: {names}")


def _train_files(folder: Path, found: list[Path]) -> tuple[list[Path], list[Path]]:
    """The files that `datasets` takes for the train split, and those that belong to no split."""
    base, card = glob.escape(str(folder)), folder / "README.md"
    if card.is_file() and DatasetCard.load(card).data.get("configs"):
        splits = datasets.load_dataset_builder(str(folder)).config.data_files
        return list(map(Path, splits.get("train", []))), []
    splits = data_files.DataFilesDict.from_patterns(data_files.get_data_patterns(base), base)
    taken = {Path(name) for names in splits.values() for name in names}
    held = {*data_files.SPLIT_KEYWORDS["validation"], *data_files.SPLIT_KEYWORDS["test"]}
    words = {path: re.findall("[a-z]+", str(path.relative_to(folder)).lower()) for path in found}
    extra = [path for path in found if path not in taken and held.isdisjoint(words[path])]
    return list(map(Path, splits.get("train", []))), extra


def _dataset_rows(source: str, name: str, config: str | None, split: str) -> Iterator[Row]:
    try:
        table = datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise SystemExit(f"{source}: not a file, and not readable as a data set: {error}") from None
    return _table_rows(table, source, Path())


def _table_rows(table: Any, source: str, folder: Path) -> Iterator[Row]:
    stored = datasets.Image(decode=False)  # so that a broken image is found with its row
    for name, feature in dict(table.features).items():
        if isinstance(feature, datasets.Image):
            table = table.cast_column(name, stored)
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            table = table.cast_column(name, datasets.List(stored))
    for number, record in enumerate(table, 1):
        record = {name: _without_nulls(value) for name, value in record.items()}
        yield _row(record, f"{source}, row {number}", folder)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others, such as another tool's parameters."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _file_rows(path: Path, columns: Collection[str]) -> Iterator[Row]:
    if _form(path) not in _FORMS:
        raise SystemExit(f"{path}: expected a .json, .jsonl, .csv, .tsv or .parquet file")
    if _form(path) in (".csv", ".tsv"):
        yield from _csv_rows(path, _text(path).readlines(), columns)
    elif _form(path) != ".parquet":
        yield from _json_rows(path, _text(path).read())
    else:
        try:
            table = datasets.IterableDataset.from_parquet(glob.escape(str(path)))
            yield from _table_rows(table, str(path), path.parent)
        except (OSError, ValueError) as error:
            raise SystemExit(f"{path}: not readable as Parquet: {error}") from None


def _text(path: Path) -> io.StringIO:
    try:
        with fsspec.open(str(path), compression="infer", expand=False) as file:
            # `datasets` must be told the encoding. This call follows a byte-order mark.
            text, _ = webencodings.decode(file.read(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SystemExit(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise SystemExit(f"{path}: not readable: {error}") from None
    return io.StringIO(text, newline=None)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, or in one array: people mix up .json and .jsonl."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    try:
        if array := re.match(r"[\s\ufeff]*\[", text):
            records = json.loads(array[0].replace("\ufeff", "") + text[array.end() :])
            if "\n" not in text.strip():
                for number, record in enumerate(records, 1):
                    yield _row(record, f"{path}, row {number}", path.parent)
                return
            text, end = text.rstrip()[:-1], array.end()
        # `raw_decode` is `json.loads` that also tells where a row ends, and so the next one's line.
        while value := _JSON_VALUE.search(text, end):
            line, start = line + text.count("\n", start, value.start()), value.start()
            record, end = decoder.raw_decode(text, start)
            yield _row(record, f"{path}:{line}", path.parent)
    except json.JSONDecodeError as error:
        # An unclosed object is only noticed on a later line, so name the one where it begins.
        raise SystemExit(f"{path}:{error.lineno if array else line}: bad JSON: {error}") from None


def _csv_rows(path: Path, lines: list[str], columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    start, delimiter, names = _csv_header(path, lines, columns)
    header = [column_name(name) for name in names]
    width = max(number for number, name in enumerate(header, 1) if name)
    # A completion may begin with a space, so spaces are dropped only if the header has them too.
    spaced = f"{delimiter} " in lines[start - 1]
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = start + 1
    try:
        for cells in reader:
            where, line = f"{path}:{line}", start + reader.line_num + 1
            if not "".join(cells).strip() or list(map(column_name, cells)) == header:
                continue
            if len(cells) < width or "".join(cells[len(header) :]).strip():
                raise SystemExit(
                    f"{where}: {len(cells)} cells under a header of {width}; "
                    f"put quotes around text that holds {delimiter!r} or a line break"
                )
            named = enumerate(zip(names, cells, strict=False), 1)
            record = {name or f"column_{number}": cell for number, (name, cell) in named}
            yield _row(record, where, path.parent, decimal_comma=delimiter == ";")
    except csv.Error as error:
        raise SystemExit(f"{path}:{line}: bad CSV: {error}; check its quotes") from None


def _csv_header(
    path: Path, lines: list[str], columns: Collection[str]
) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter and the names. A title may stand above them."""
    for number, line in enumerate(lines[:20], 1):
        splits = {mark: next(csv.reader([line], delimiter=mark), []) for mark in ",;\t|"}
        known = {mark: sum(column_name(n) in columns for n in splits[mark]) for mark in splits}
        if known[delimiter := max(known, key=known.__getitem__)]:
            header = [column_name(name) for name in splits[delimiter]]
            if twice := [name for name in header if name and header.count(name) > 1]:
                raise SystemExit(f"{path}:{number}: two columns are named {twice[0]!r}")
            return number, delimiter, [name.strip().strip('"') for name in splits[delimiter]]
    raise SystemExit(f"{path}:1: no header; the first line must name the columns, such as 'prompt'")
