"""Cells, moves, and ways to write them down."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from ramet.core.errors import BrokenTask

Cell: TypeAlias = tuple[int, int]
View: TypeAlias = Literal["grid", "coordinates", "words"]

MOVES: dict[str, Cell] = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
AXES = "A place is (row, column), from (0, 0) at the top left."
LARGEST = 64


def moved(cell: Cell, move: str, steps: int = 1) -> Cell:
    rows, columns = MOVES[move]
    return cell[0] + steps * rows, cell[1] + steps * columns


def listed(things: Iterable[object]) -> str:
    return ", ".join(map(str, things)) or "none"


def direction(start: Cell, end: Cell, *, counted: bool = False) -> str:
    """`down and left`, or `2 down and 1 left`."""
    gaps = (end[0] - start[0], "up", "down"), (end[1] - start[1], "left", "right")
    ways = [
        f"{abs(gap)} " * counted + (less if gap < 0 else more) for gap, less, more in gaps if gap
    ]
    return " and ".join(ways) or "here"


def read_cells(drawing: Any, symbols: str) -> dict[Cell, str]:
    """From lines of text, or a list of them."""
    rows = drawing.strip("\r\n").splitlines() if isinstance(drawing, str) else drawing
    if not (isinstance(rows, list) and rows and all(isinstance(row, str) for row in rows)):
        raise BrokenTask(f"the level must be lines of text, not {drawing!r:.60}")
    if max(len(rows), *map(len, rows)) > LARGEST:
        raise BrokenTask(f"the level is larger than {LARGEST} by {LARGEST}")
    if unknown := set("".join(rows)) - set(symbols):
        raise BrokenTask(f"the level has {min(unknown)!r}, which is not one of {symbols!r}")
    return {(r, c): symbol for r, row in enumerate(rows) for c, symbol in enumerate(row)}


def drawn(cells: dict[Cell, str], outside: str = " ") -> list[str]:
    height, width = (1 + max(axis) for axis in zip(*cells, strict=True))
    return ["".join(cells.get((r, c), outside) for c in range(width)) for r in range(height)]
