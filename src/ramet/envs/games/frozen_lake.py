"""FrozenLake, with Gymnasium's moves, on maps with a random start and goal."""

import itertools
import operator
import random
from functools import lru_cache
from typing import Annotated, Any

from pydantic import Field, validate_call

from ramet.core.errors import BrokenTask
from ramet.envs.games.game import Game, Outcome
from ramet.envs.games.grid import (
    AXES,
    LARGEST,
    MOVES,
    Cell,
    View,
    direction,
    drawn,
    listed,
    moved,
    read_cells,
)

_SIDEWAYS = {move: ("left", "right") if MOVES[move][0] else ("up", "down") for move in MOVES}


class FrozenLake(Game):
    """Pays 1 at the goal.

    On `slippery` ice, a move goes where it was meant with probability `success_rate`, and otherwise
    to either side. That is one in three unless it is given, and giving it makes the ice slippery.
    """

    actions = tuple(MOVES)
    level_keys = ("map",)
    turns = 10

    @validate_call
    def __init__(
        self,
        *,
        size: Annotated[int, Field(ge=2, le=LARGEST)] = 4,
        holes: Annotated[float, Field(ge=0, le=0.5)] = 0.2,
        slippery: bool = False,
        success_rate: Annotated[float, Field(gt=0, le=1)] | None = None,
        view: View = "grid",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.size, self.holes, self.view, self.success_rate = size, holes, view, success_rate
        self.slippery = slippery or (success_rate or 1) < 1

    def generate(self, rng: random.Random) -> dict[str, Any]:
        places = [(r, c) for r in range(self.size) for c in range(self.size)]
        while True:
            cells = {cell: "H" if rng.random() < self.holes else "F" for cell in places}
            start, goal = rng.sample(places, 2)
            cells |= {start: "S", goal: "G"}
            if start in _distances(cells, goal):
                return {"map": drawn(cells)}

    def start(self, level: dict[str, Any]) -> None:
        self.cells = read_cells(level["map"], "SFHG")
        starts, goals = ([c for c, symbol in self.cells.items() if symbol == s] for s in "SG")
        if len(starts) != 1 or len(goals) != 1:
            raise BrokenTask("the map needs one S and one G")
        self.player, self.goal = starts[0], goals[0]

    def rules(self) -> str:
        key = {"grid": " P is you, G the goal, O a hole and _ ice.", "coordinates": f" {AXES}"}
        slips = " The ice is slippery, so you may slide sideways." * self.slippery
        return f"Walk to the goal, and stay out of the holes.{slips}{key.get(self.view, '')}"

    def state(self) -> str:
        if self.view == "words":
            safe = (move for move in MOVES if self.cells.get(moved(self.player, move), "H") != "H")
            return f"Safe moves: {listed(safe)}. The goal is {direction(self.player, self.goal)}."
        if self.view == "coordinates":
            holes = listed(cell for cell, symbol in self.cells.items() if symbol == "H")
            corner = max(self.cells)
            return f"You: {self.player}. Goal: {self.goal}. Holes: {holes}. Last place: {corner}."
        return "\n".join(map(" ".join, self.picture().splitlines()))

    def picture(self) -> str:
        shown = {cell: {"H": "O", "G": "G"}.get(s, "_") for cell, s in self.cells.items()}
        return "\n".join(map("".join, drawn(shown | {self.player: "P"})))

    def act(self, action: str) -> Outcome:
        move = self._slipped(action) if self.slippery else action
        if (target := moved(self.player, move)) not in self.cells:
            return Outcome(effective=False)
        self.player = target
        if target == self.goal:
            return Outcome(1.0, "goal", success=True)
        return Outcome(ending="hole" if self.cells[target] == "H" else "")

    def state_key(self) -> Cell | None:
        """On slippery ice, the same place may have another future."""
        return None if self.slippery else self.player

    def scripted(self) -> str:
        """It sees the whole map, whatever the view."""
        rate = self.success_rate or (1 / 3 if self.slippery else 1.0)
        values = _action_values(tuple(self.cells.items()), self.goal, rate)
        # Rounded, so that the order of MOVES breaks ties, which a model can learn to imitate.
        return max(MOVES, key=lambda move: float(f"{values.get((self.player, move), 0.0):.9g}"))

    def _slipped(self, action: str) -> str:
        if self.success_rate is None:
            return self.rng.choice([action, *_SIDEWAYS[action]])
        held = self.rng.random() < self.success_rate
        return action if held else self.rng.choice(_SIDEWAYS[action])


def _distances(cells: dict[Cell, str], goal: Cell) -> dict[Cell, int]:
    found, queue = {goal: 0}, [goal]
    for cell in queue:
        for near in (moved(cell, move) for move in MOVES):
            if cells.get(near, "H") != "H" and near not in found:
                found[near] = found[cell] + 1
                queue.append(near)
    return found


@lru_cache(maxsize=64)
def _action_values(
    items: tuple[tuple[Cell, str], ...], goal: Cell, success_rate: float
) -> dict[tuple[Cell, str], float]:
    """Value iteration, outward from the goal. Without slipping, one sweep is exact."""
    cells, best, values = dict(items), {goal: 1.0}, {}
    _, *outward = _distances(cells, goal)
    chances = success_rate, (1 - success_rate) / 2, (1 - success_rate) / 2
    for _, cell in itertools.product(range(30 if success_rate < 1 else 1), outward):
        for move in MOVES:
            ends = [moved(cell, way) for way in [move, *_SIDEWAYS[move]]]
            reached = [best.get(end if end in cells else cell, 0.0) for end in ends]
            values[cell, move] = 0.9 * sum(map(operator.mul, chances, reached))
        best[cell] = max(values[cell, move] for move in MOVES)
    return values
