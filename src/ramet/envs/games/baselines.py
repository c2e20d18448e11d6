"""How well simple players do, to set beside a model's success."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean

from ramet.core.errors import BrokenTask
from ramet.core.task import Task
from ramet.envs.games.game import Game

_RANDOM_PLAYS = 8


def baselines(
    make: Callable[[], Game], tasks: Sequence[tuple[Task, int]], max_turns: int
) -> dict[str, float]:
    """Success on each (task, seed), with the model's budget of actions."""
    names = ("random", "fixed_action", "scripted")
    wins: dict[tuple[str, str], list[bool]] = {}
    rng = random.Random(0)

    def play(player: tuple[str, str], task: Task, seed: int) -> Game:
        game = make()
        try:
            game.reset(task, seed)
            budget = min(max_turns * game.actions_per_turn, game.max_actions or 2**31)
            if (won := _play(game, *player, budget, rng)) is not None:
                wins.setdefault(player, []).append(won)
        finally:
            getattr(game, "close", lambda: None)()
        return game

    for task, seed in tasks:
        with suppress(BrokenTask):
            actions = play(("scripted", ""), task, seed).actions
            for player in [("random", "")] * _RANDOM_PLAYS + [(names[1], a) for a in actions]:
                play(player, task, seed)
    shares = {n: [fmean(won) for (kind, _), won in wins.items() if kind == n] for n in names}
    return {name: max(each) for name, each in shares.items() if each}


def _play(game: Game, kind: str, fixed: str, budget: int, rng: random.Random) -> bool | None:
    """`None` where the game has no such player."""
    for _ in range(budget):
        if kind == "random":
            action = rng.choice(legal) if (legal := game.legal()) else None
        else:
            action = fixed or game.scripted()
        if action is None:
            return None
        if (outcome := game.act(action)) and outcome.ending:
            return outcome.success
    return False
