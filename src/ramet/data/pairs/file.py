"""A file of pairs, as a sheet that people can read and correct."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from ramet.core.errors import StorageError

USUAL_COUNT = 2000
"""How many pairs are made, unless the user says."""


def write_pairs(path: Path, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The file is replaced only once the new one is whole."""
    draft = path.with_name(f"{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Without the mark, Excel reads the file in another encoding.
        with draft.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            csv.writer(file).writerows([header, *([*map(_inert, row)] for row in rows)])
        draft.replace(path)
    except OSError as error:
        raise StorageError(f"{path} could not be written: {error.strerror}") from error


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f" {cell}" if cell.startswith(("=", "+", "-", "@")) else cell
