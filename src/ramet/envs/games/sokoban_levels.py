"""Sokoban boards: making one that can be solved, and solving one."""

import heapq
import itertools
import random
from typing import NamedTuple

from ramet.envs.games.grid import MOVES, Cell, moved

_BOARDS_SEARCHED = 20_000


class Board(NamedTuple):
    floor: frozenset[Cell]
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    def after(self, move: str) -> "Board":
        floor, targets, boxes, player = self
        step, beyond = moved(player, move), moved(player, move, 2)
        if step in boxes and beyond in floor and beyond not in boxes:
            return Board(floor, targets, boxes - {step} | {beyond}, step)
        return Board(floor, targets, boxes, step) if step in floor and step not in boxes else self


def generate(rng: random.Random, size: int, boxes: int) -> Board:
    """Play backward from the solved board, pulling boxes, so that a solution exists."""
    inside = [(r, c) for r in range(1, size - 1) for c in range(1, size - 1)]
    while True:
        # The corner keeps the drawing at its full size.
        floor = {cell for cell in inside if rng.random() < 0.85} | {inside[-1]}
        if len(floor) <= boxes:
            continue
        player, *targets = rng.sample(sorted(floor), boxes + 1)
        placed, unsolved = set(targets), []
        for _ in range(40 * boxes + 4 * size):
            move = rng.choice(list(MOVES))
            step, behind = moved(player, move), moved(player, move, -1)
            if step in floor and step not in placed:
                if behind in placed and rng.random() < 0.7:
                    placed ^= {behind, player}
                player = step
                unsolved.append((len(placed - set(targets)), frozenset(placed), player))
        most = max((count for count, _, _ in unsolved), default=0)
        if most >= min(boxes, 3):
            _, start, player = rng.choice([entry for entry in unsolved if entry[0] == most])
            return Board(frozenset(floor), frozenset(targets), start, player)


def solve(start: Board) -> dict[Board, str]:
    """The move to make at each board along a solution, or nothing if none is found in time."""
    pushes = _pushes(start)
    came: dict[Board, tuple[Board, str] | None] = {start: None}
    order = itertools.count()
    # With one box this is A*, and exact. With more, it leans toward boards that look closer.
    greed = 1 if len(start.boxes) == 1 else 5
    queue = [(0, next(order), 0, start)]
    while queue and len(came) < _BOARDS_SEARCHED:
        _, _, steps, board = heapq.heappop(queue)
        if board.boxes == board.targets:
            plan = {}
            while link := came[board]:
                board = link[0]
                plan[board] = link[1]
            return plan
        for move in MOVES:
            if (after := board.after(move)) not in came and after.boxes <= pushes.keys():
                came[after] = board, move
                guess = steps + greed * sum(pushes[box] for box in after.boxes)
                heapq.heappush(queue, (guess, next(order), steps + 1, after))
    return {}


def _pushes(board: Board) -> dict[Cell, int]:
    """The fewest pushes from each cell to a target. A box on any other cell is stuck."""
    found, queue = dict.fromkeys(board.targets, 0), sorted(board.targets)
    for cell in queue:
        for move in MOVES:
            near = moved(cell, move)
            if near not in found and {near, moved(cell, move, 2)} <= board.floor:
                found[near] = found[cell] + 1
                queue.append(near)
    return found
