"""Sokoban levels in the usual text form, as in Boxoban's files."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ramet.data.rows import Row
from ramet.data.text import open_text

_BOARD = re.compile(r"[ _-]*#.*#\s*")


def holds_levels(start: str) -> bool:
    """Whether a file that starts like this has a board in it: a wall, then a row of a room."""
    return bool(re.search(r"(?m)^[ _-]*#[# _-]{2,}\n[ _-]*#[# _.$*@+-]*#[ ]*$", start))


def read_levels(path: Path) -> Iterator[Row]:
    """Any line that is not part of a board, such as `; 12`, separates two levels."""
    with open_text(path) as file:
        runs = itertools.groupby(enumerate(file, 1), lambda line: bool(_BOARD.fullmatch(line[1])))
        for is_board, run in runs:
            if is_board:
                numbers, lines = zip(*run, strict=True)
                yield Row(f"{path}, line {numbers[0]}", {"level": [t.rstrip() for t in lines]})
