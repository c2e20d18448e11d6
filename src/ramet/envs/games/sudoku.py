"""Sudoku of size 4, 6 or 9, one digit an action. Every generated puzzle has one solution."""

import itertools
import math
import random
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Annotated, Any, Literal

from pydantic import Field, validate_call

from ramet.core.errors import BrokenTask
from ramet.envs.games.game import Game, Outcome
from ramet.envs.games.grid import View, listed

_BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}
_WRONG = -0.1
_GUESSES = 20_000


class Sudoku(Game):
    """The right digits share a reward of 1. A wrong one costs 0.1, and is not written."""

    level_keys = ("puzzle",)

    @validate_call
    def __init__(
        self,
        *,
        size: Literal[4, 6, 9] = 4,
        blanks: Annotated[float, Field(gt=0, le=0.7)] = 0.4,
        view: View = "grid",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.size: int = size
        self.blanks, self.view = blanks, view

    def generate(self, rng: random.Random) -> dict[str, Any]:
        cells = next(_solutions([0] * self.size**2, rng))
        for index in rng.sample(range(len(cells)), len(cells)):
            if cells.count(0) < self.blanks * len(cells):
                digit, cells[index] = cells[index], 0
                if len(_first_solutions(tuple(cells))) != 1:
                    cells[index] = digit
        return {"puzzle": "".join(str(digit or ".") for digit in cells)}

    def start(self, level: dict[str, Any]) -> None:
        text = "".join(str(level["puzzle"]).split()).replace(".", "0")
        self.size = math.isqrt(len(text))
        digits = set("0123456789"[: self.size + 1])
        if self.size not in _BOXES or len(text) != self.size**2 or not set(text) <= digits:
            raise BrokenTask("the puzzle must be 16, 36 or 81 digits, with . or 0 for a blank")
        self.cells = list(map(int, text))
        clash = any(d and d not in _options(self.cells, i) for i, d in enumerate(self.cells))
        solutions = [] if clash else _first_solutions(tuple(self.cells))
        if len(solutions) != 1 or "0" not in text:
            raise BrokenTask("the puzzle must have a blank, and exactly one solution")
        self.solution, self.share = solutions[0], 1 / text.count("0")

    def rules(self) -> str:
        height, width = _BOXES[self.size]
        return (
            f"Fill the blanks so that each row, column and {height} by {width} box has the digits "
            f"1 to {self.size}. An action is a row, a column and a digit, such as 1 3 2."
        )

    def state(self) -> str:
        size = self.size
        rows = [self.cells[start : start + size] for start in range(0, size**2, size)]
        if self.view == "coordinates":
            places = [(f"({i // size + 1}, {i % size + 1})", d) for i, d in enumerate(self.cells)]
            filled = listed(f"{place} = {digit}" for place, digit in places if digit)
            return f"Filled: {filled}. Blank: {listed(p for p, digit in places if not digit)}."
        if self.view == "words":
            said = (listed(digit or "blank" for digit in row) for row in rows)
            return " ".join(f"Row {number} is {row}." for number, row in enumerate(said, 1))
        return "\n".join(map(" ".join, self.picture().splitlines()))

    def picture(self) -> str:
        marks = "".join(str(digit or "_") for digit in self.cells)
        return "\n".join(marks[at : at + self.size] for at in range(0, len(marks), self.size))

    def act(self, action: str) -> Outcome | None:
        numbers = [int(number) for number in re.findall(r"-?[0-9]+", action)]
        if len(numbers) != 3 or not all(1 <= number <= self.size for number in numbers):
            return None
        row, column, digit = numbers
        index = (row - 1) * self.size + column - 1
        if self.cells[index] or self.solution[index] != digit:
            return Outcome(_WRONG, effective=False)
        self.cells[index] = digit
        return Outcome(self.share, "solved", True) if all(self.cells) else Outcome(self.share)

    def legal(self) -> list[str]:
        """Any digit in any blank. Ruling digits out is the player's job."""
        blanks = (index for index, digit in enumerate(self.cells) if not digit)
        return [self._action(i, digit) for i in blanks for digit in range(1, self.size + 1)]

    def state_key(self) -> tuple[int, ...]:
        return tuple(self.cells)

    def scripted(self) -> str:
        return self._action(index := self.cells.index(0), self.solution[index])

    def _action(self, index: int, digit: int) -> str:
        return f"{index // self.size + 1} {index % self.size + 1} {digit}"


@cache
def _peers(size: int, index: int) -> list[int]:
    height, width = _BOXES[size]

    def units(at: int) -> tuple[object, ...]:
        return at // size, at % size, (at // size // height, at % size // width)

    pairs = ((at, zip(units(at), units(index), strict=True)) for at in range(size**2))
    return [at for at, pair in pairs if at != index and any(a == b for a, b in pair)]


def _options(cells: list[int], index: int) -> list[int]:
    size = math.isqrt(len(cells))
    taken = {cells[peer] for peer in _peers(size, index)}
    return [digit for digit in range(1, size + 1) if digit not in taken]


@lru_cache(maxsize=1024)
def _first_solutions(cells: tuple[int, ...]) -> list[list[int]]:
    return list(itertools.islice(_solutions(list(cells)), 2))


def _solutions(puzzle: list[int], rng: random.Random | None = None) -> Iterator[list[int]]:
    """Depth first, always at the blank with the fewest options."""
    stack = [puzzle]
    for _ in range(_GUESSES):
        if not stack:
            return
        cells = stack.pop()
        blanks = ((i, _options(cells, i)) for i, digit in enumerate(cells) if not digit)
        if (fewest := min(blanks, key=lambda blank: len(blank[1]), default=None)) is None:
            yield cells
            continue
        index, digits = fewest
        digits = rng.sample(digits, len(digits)) if rng else digits
        stack += [[*cells[:index], digit, *cells[index + 1 :]] for digit in digits]
    raise BrokenTask(f"the puzzle is not solved in {_GUESSES:,} guesses")
