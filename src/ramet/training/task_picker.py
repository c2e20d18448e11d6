"""Which tasks a step samples: the next in the epoch's order, less those that would teach little."""

import heapq
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from statistics import fmean

from ramet.core.sampling import derive_seed
from ramet.core.task import Task
from ramet.core.tree import Tree
from ramet.data.wording import overlap, words

_ALWAYS_SOLVED, _NEVER_SOLVED = 0.1, 0.3
"""The chance that such a task is sampled again. Neither is 0, as the policy goes on changing."""
_RECENT, _NEIGHBOURS, _LEAST_OVERLAP = 256, 3, 0.6


class TaskPicker:
    """Takes tasks from `order`, of which `drawn` have been taken or skipped.

    A group that always or never succeeds has no advantage. With `success`, each task's latest share
    of successes, such tasks are mostly skipped. A short run meets few tasks twice, so one that has
    no record is judged by the recent tasks that are worded most like it.
    """

    def __init__(
        self,
        tasks: list[Task],
        order: Iterator[Task],
        drawn: int,
        seed: int,
        success: dict[str, float] | None,
    ) -> None:
        self.drawn, self._order = drawn, islice(order, drawn, None)
        self._seed, self._success = seed, success
        self._by_id = {} if success is None else {task.id: task for task in tasks}

    def take(self, count: int) -> list[Task]:
        """Fewer than `count` only where the order runs out."""
        # Under --staleness, another thread notes a step's results meanwhile.
        success = dict(self._success or {})
        recent = [
            (frozenset(words(self._by_id[name])), success[name])
            for name in islice(reversed(success), _RECENT)
            if name in self._by_id
        ]
        taken: list[Task] = []
        skipped: list[Task] = []
        while len(taken) < count and (task := next(self._order, None)):
            self.drawn += 1
            share = success[task.id] if task.id in success else _predicted(task, recent)
            chance = _ALWAYS_SOLVED if share == 1 else _NEVER_SOLVED if share == 0 else 1.0
            rng = random.Random(derive_seed(self._seed, "pick", self.drawn))
            (taken if rng.random() < chance else skipped).append(task)
        return taken + skipped[: count - len(taken)]

    def note(self, trees: Iterable[Tree]) -> None:
        if self._success is None:
            return
        for tree in trees:
            if outcomes := [episode.success for episode in tree.episodes() if episode.score]:
                self._success.pop(tree.task.id, None)
                self._success[tree.task.id] = fmean(outcomes)


def _predicted(task: Task, recent: list[tuple[frozenset[str], float]]) -> float | None:
    own = frozenset(words(task) if recent else ())
    alike = [
        (near, share) for other, share in recent if (near := overlap(own, other)) >= _LEAST_OVERLAP
    ]
    nearest = heapq.nlargest(_NEIGHBOURS, alike, key=lambda pair: pair[0])
    return fmean(share for _, share in nearest) if nearest else None
