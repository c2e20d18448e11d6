"""Sokoban, on generated levels or on levels in the usual text form, such as Boxoban's."""

import random
from typing import Annotated, Any

from pydantic import Field, PositiveInt, validate_call

from ramet.core.errors import BrokenTask, InputError
from ramet.envs.games.game import Game, Outcome
from ramet.envs.games.grid import (
    AXES,
    LARGEST,
    MOVES,
    View,
    direction,
    drawn,
    listed,
    moved,
    read_cells,
)
from ramet.envs.games.sokoban_levels import Board, generate, solve

_STEP, _BOX, _SOLVED = -0.1, 1.0, 10.0


class Sokoban(Game):
    """Pays -0.1 a move, 1 for a box onto a target, -1 for one off it, and 10 for the last."""

    actions = tuple(MOVES)
    level_keys = ("level",)

    @validate_call
    def __init__(
        self,
        *,
        size: Annotated[int, Field(ge=5, le=LARGEST)] = 6,
        boxes: PositiveInt = 1,
        view: View = "grid",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if boxes > (most := max(1, (size - 2) ** 2 // 8)):
            raise InputError(f"a room of size {size}, walls included, holds at most {most} boxes")
        self.size, self.boxes, self.view = size, boxes, view

    def generate(self, rng: random.Random) -> dict[str, Any]:
        return {"level": _drawn(generate(rng, self.size, self.boxes), "# .$*@+")}

    def start(self, level: dict[str, Any]) -> None:
        cells = read_cells(level["level"], "# -_.$*@+")
        floor, targets, boxes, players = (
            frozenset(cell for cell, symbol in cells.items() if symbol in symbols)
            for symbols in (" -_.$*@+", ".*+", "$*", "@+")
        )
        if len(players) != 1 or len(boxes) != len(targets) or boxes == targets:
            raise BrokenTask("the level needs one player, a target for each box, and a box to move")
        self.board = Board(floor, targets, boxes, min(players))
        self._plan: dict[Board, str] | None = None

    def rules(self) -> str:
        key = {
            "grid": " P is you (S on a target), X a box (* on a target), O a target and # a wall.",
            "coordinates": f" {AXES}",
        }
        return f"Push each box onto a target. You cannot pull.{key.get(self.view, '')}"

    def state(self) -> str:
        floor, targets, boxes, player = self.board
        if self.view == "words":
            box, target = (
                listed(direction(player, cell, counted=True) for cell in sorted(cells))
                for cells in (boxes, targets)
            )
            walls = listed(move for move in MOVES if moved(player, move) not in floor)
            return f"Walls: {walls}. Boxes: {box}. Targets: {target}."
        if self.view == "coordinates":
            walls = listed(sorted({moved(cell, move) for cell in floor for move in MOVES} - floor))
            box, target = listed(sorted(boxes)), listed(sorted(targets))
            return f"Walls: {walls}. Targets: {target}. Boxes: {box}. You: {player}."
        return "\n".join(map(" ".join, self.picture().splitlines()))

    def picture(self) -> str:
        return "\n".join(_drawn(self.board, "#_OX*PS"))

    def act(self, action: str) -> Outcome:
        before, after = self.board, self.board.after(action)
        self.board = after
        placed = len(after.boxes & after.targets) - len(before.boxes & before.targets)
        if after.boxes == after.targets:
            return Outcome(_STEP + _BOX * placed + _SOLVED, "solved", success=True)
        return Outcome(_STEP + _BOX * placed, effective=after != before)

    def state_key(self) -> Board:
        return self.board

    def scripted(self) -> str:
        """A search with a limit, so on a hard level it may give up."""
        if self._plan is None or (self._plan and self.board not in self._plan):
            self._plan = solve(self.board)
        return self._plan.get(self.board, "up")


def _drawn(board: Board, symbols: str) -> list[str]:
    wall, floor, target, box, placed, player, player_on_target = list(symbols)
    cells = {cell: target if cell in board.targets else floor for cell in board.floor}
    cells |= {cell: placed if cell in board.targets else box for cell in board.boxes}
    cells[board.player] = player_on_target if board.player in board.targets else player
    bottom, right = (1 + max(axis) for axis in zip(*board.floor, strict=True))
    return drawn(cells | {(bottom, right): wall}, wall)
