"""CSV and TSV, as spreadsheets save them."""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ramet.core.errors import InputError
from ramet.data.rows import Row
from ramet.data.text import MAX_LINE_CHARS, open_text, undecodable

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30


def read_sheet(path: Path, expected: Collection[str]) -> Iterator[Row]:
    """Rows under lower-cased headers. `expected` names tell the header from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    with open_text(path) as file:
        head = list(itertools.islice(file, _HEADER_WITHIN))
        if not (found := _find_header(head, {name.lower() for name in expected})):
            return
        skipped, delimiter = found
        header = [_column(cell) for cell in _cells(head[skipped], delimiter)]
        while not header[-1]:
            header.pop()
        if twice := {name for name in header if name and header.count(name) > 1}:
            raise InputError(f"{path}, line {skipped + 1}: two columns are named {min(twice)!r}")

        lines = itertools.chain(head[skipped + 1 :], file)
        for line, cells, problem in _records(lines, delimiter):
            origin = f"{path}, line {skipped + 1 + line}"
            if any(cell.strip() for cell in cells[len(header) :]):
                problem = (
                    f"{len(cells)} cells under {len(header)} headers; "
                    f"put quotes around a cell that holds {delimiter!r}"
                )
            if problem := problem or undecodable("".join(cells)):
                yield Row(origin, problem=problem)
            elif any(map(str.strip, cells)) and list(map(_column, cells[: len(header)])) != header:
                padded = itertools.chain(cells, itertools.repeat(""))
                pairs = zip(header, padded, strict=False)
                yield Row(origin, {name: cell.strip() for name, cell in pairs if name})


def _records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """(first line, cells, problem). The line after the last is there to expose an open quote."""
    end = "\ufdd0"
    reader = csv.reader(itertools.chain(lines, [end]), delimiter=delimiter, skipinitialspace=True)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader, [end])
        except csv.Error as error:
            yield line, [], str(error)
            continue
        if cells == [end]:
            return
        if cells and cells[-1].endswith(end):
            yield line, [], "a quote opens here and never closes"
        else:
            yield line, cells, ""


def _find_header(lines: list[str], expected: set[str]) -> tuple[int, str] | None:
    """The line and delimiter that give the most expected names, or else the first wide line."""
    best, found = (0, False), None
    for number, line in enumerate(lines):
        if re.fullmatch(r'"?sep=.?"?\s*', line):
            continue
        widths = {d: [c for c in map(_column, _cells(line, d)) if c] for d in _DELIMITERS}
        for delimiter, names in sorted(widths.items(), key=lambda item: -len(item[1])):
            rank = (len(expected.intersection(names)), len(names) > 1)
            if names and (found is None or rank > best):
                best, found = rank, (number, delimiter)
        if best[0] and best[1]:
            break
    return found


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True), [])


def _column(cell: str) -> str:
    return cell.replace("\ufeff", "").strip().lower()
