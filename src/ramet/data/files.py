"""Rows from a file, a folder or a Hugging Face data set, one at a time."""

import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from ramet.core.errors import InputError, suggest
from ramet.data.levels import holds_levels, read_levels
from ramet.data.rows import Row
from ramet.data.sheet import read_sheet
from ramet.data.text import MAX_LINE_CHARS, open_bytes, open_text, undecodable

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".gz", ".xlsx")
_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(?::(?P<config>[\w.-]+))?(?:@(?P<split>.+))?")
_DECODER = json.JSONDecoder(strict=False)


def read_rows(source: str, expected: Collection[str] = ()) -> Iterator[Row]:
    """`source` is a path or `owner/name[:config][@split]`. `expected` are likely column names."""
    path = Path(source).expanduser()
    folder, _, split = source.rpartition("@")
    try:
        if path.is_dir():
            yield from _read_folder(path, None, expected)
        elif path.is_file():
            yield from _read_file(path, expected)
        elif folder and Path(folder).is_dir():
            yield from _read_folder(Path(folder), split, expected)
        elif (hub := _HUB_NAME.fullmatch(source)) and not source.lower().endswith(_SUFFIXES):
            yield from _read_hub(source, hub)
        elif path.exists():
            raise InputError(f"{source} is not a regular file; save it to one first")
        else:
            names = [file.name for file in path.parent.glob("*")]
            raise InputError(f"{source} does not exist.{suggest(path.name, names)}")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{source} cannot be read: {error}") from error


def _read_file(path: Path, expected: Collection[str]) -> Iterator[Row]:
    with open_bytes(path) as file:
        magic = file.read(16)
    if magic.startswith(b"PAR1"):
        return _read_parquet(path)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive; save the sheet as CSV")
    if magic.startswith(b"SQLite format"):
        raise InputError(f"{path} is a database, not a file of tasks; give it as --db")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    with open_text(path) as text:
        head = text.read(4096)
    start = head.lstrip()[:1]
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv") and holds_levels(head):
        return read_levels(path)
    if suffix in (".jsonl", ".ndjson", ".json") or (
        suffix not in (".csv", ".tsv") and start in "[{"
    ):
        return _read_json(path, lines=suffix in (".jsonl", ".ndjson"))
    return read_sheet(path, expected)


def _read_json(path: Path, *, lines: bool) -> Iterator[Row]:
    """The content decides between one document and one a line, as names are often wrong."""
    with open_text(path) as file:
        filled = (line for _, line in _lines(file) if line.strip())
        first, second = next(filled, ""), next(filled, "")
    whole = first.strip() in ("[", "{") if lines else not (second and _parses(first))
    # A single line that holds a list is a document too, unless it is one MATS row.
    if whole or (not second and first.lstrip().startswith("[") and '"chosen"' not in first):
        yield from _read_document(path)
        return
    with open_text(path) as file:
        for number, line in _lines(file):
            if line := line.lstrip("\ufeff").strip():
                yield _json_row(f"{path}, line {number}", line)


def _lines(file: TextIO) -> Iterator[tuple[int, str]]:
    """A line past the limit is cut to one character over it."""
    number = 0
    while line := file.readline(MAX_LINE_CHARS + 1):
        rest = line
        while len(rest) > MAX_LINE_CHARS and not rest.endswith("\n"):
            rest = file.readline(MAX_LINE_CHARS + 1)
        yield (number := number + 1), line


def _json_row(origin: str, line: str) -> Row:
    if len(line) > MAX_LINE_CHARS:
        return Row(origin, problem=f"the line is longer than {MAX_LINE_CHARS:,} characters")
    try:
        return Row(origin, _DECODER.decode(line), undecodable(line))
    except json.JSONDecodeError as error:
        return Row(origin, problem=f"not valid JSON ({error.msg} at column {error.colno})")
    except (ValueError, RecursionError) as error:
        return Row(origin, problem=f"not valid JSON ({error})")


def _parses(line: str) -> bool:
    return not _json_row("", line).problem.startswith("not valid")


def _read_document(path: Path) -> Iterator[Row]:
    """A list of rows, an object that holds one such list, or objects one after another."""
    with open_text(path) as file:
        text = file.read()
    decoder, space = json.JSONDecoder(strict=False), re.compile(r"[\s,]*")
    position = _skip(space, text, 0)
    listed = text.startswith("[", position)
    position += listed
    line, counted, count = 1, 0, 0
    while (position := _skip(space, text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if listed and text[position] == "]":
            listed, position = False, position + 1
            continue
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            where, cause = getattr(error, "lineno", line), getattr(error, "msg", error)
            raise InputError(f"{path}, line {where}: not valid JSON ({cause})") from error
        count += 1
        alone = count == 1 and not listed and _skip(space, text, position) == len(text)
        if alone and (rows := _wrapped(value)):
            yield from (Row(f"{path}, row {i}", row) for i, row in enumerate(rows, 1))
        else:
            origin = f"{path}, line {line}" + (f" (row {count})" if line == 1 else "")
            yield Row(origin, value, undecodable(text[counted:position]))
    if listed:
        raise InputError(f"{path}: the list never closes, so the file may be cut short")


def _skip(space: re.Pattern[str], text: str, position: int) -> int:
    found = space.match(text, position)
    return found.end() if found else position


def _wrapped(value: Any) -> list[Any]:
    """The rows of `{"data": [...]}`."""
    if not isinstance(value, dict) or {"prompt", "messages", "question", "problem"} & set(value):
        return []
    lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else []


def _read_parquet(path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(1024)
            values = (value for batch in batches for value in batch.to_pylist())
            yield from (Row(f"{path}, row {i}", value) for i, value in enumerate(values, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} is not a whole Parquet file: {error}") from error


def _read_folder(path: Path, split: str | None, expected: Collection[str]) -> Iterator[Row]:
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        import datasets

        yield from _read_data_set(str(path), datasets.load_from_disk(str(path)), split)
        return
    files = sorted(f for f in path.iterdir() if f.suffix in _SUFFIXES and f.suffix != ".txt")
    files = [file for file in files if file.name.startswith(split or "")]
    # Shards of one split are read together. A mix of splits could put test tasks in training.
    if len({re.sub(r"\d+", "", file.name) for file in files}) != 1:
        names = ", ".join(file.name for file in files[:8]) or "no task files"
        raise InputError(f"{path} is a folder with {names}; name one file")
    for file in files:
        yield from _read_file(file, expected)


def _read_hub(source: str, hub: re.Match[str]) -> Iterator[Row]:
    import datasets

    try:
        data = datasets.load_dataset(hub["name"], hub["config"])
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{source} is not a file here, and could not be loaded from Hugging Face as "
            f"owner/name[:config][@split] ({cause})"
        ) from error
    return _read_data_set(source, data, hub["split"])


def _read_data_set(source: str, data: Any, split: str | None) -> Iterator[Row]:
    if isinstance(data, dict):
        split = split or (next(iter(data)) if len(data) == 1 else "train")
        if split not in data:
            raise InputError(f"{source} has no split {split!r}; add @ and one of {', '.join(data)}")
        data = data[split]
    return (Row(f"{source}, row {i}", value) for i, value in enumerate(data, 1))
