"""Growing many tasks' trees at once, with seeds that do not depend on their timing."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Self

from ramet.config import Config
from ramet.core.sampling import Sampling, derive_seed
from ramet.core.task import Task
from ramet.core.threads import Loop
from ramet.core.tree import Tree
from ramet.plugins.search import Grower
from ramet.rollout.episode import independent
from ramet.rollout.policy import Actor
from ramet.rollout.rules import Rules


class Sampler(ABC):
    def __init__(self, config: Config, rules: Rules) -> None:
        self.config, self.rules = config, rules
        self._loop = Loop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.close()

    @abstractmethod
    def policy(self, sampling: Sampling) -> Actor: ...

    def search(
        self, grower: Grower, tasks: list[Task], step: int | str, each: Callable[[Tree], None]
    ) -> None:
        """With the settings of training. `each` gets the trees in order, as they finish."""
        c = self.config
        policy = self.policy(Sampling(c.max_new_tokens, c.temperature, c.top_k, c.top_p))

        def grow(task: Task, seed: int) -> Awaitable[Tree]:
            return grower(task, self.rules, policy, seed)

        self._loop.run(self._grow(tasks, grow, grower.width, step, each))

    def for_evaluation(self, tasks: list[Task], each: Callable[[Tree], None]) -> list[Tree]:
        """Independent episodes, with the same seeds every time."""
        c, trees = self.config, []
        own = c.evaluation
        tokens, top_k = own.max_new_tokens or c.max_new_tokens, own.top_k or c.top_k
        policy = self.policy(Sampling(tokens, own.temperature, top_k, own.top_p or c.top_p))

        def grow(task: Task, seed: int) -> Awaitable[Tree]:
            size, budget = own.samples, c.token_budget
            return independent(task, self.rules, policy, samples=size, seed=seed, budget=budget)

        def keep(tree: Tree) -> None:
            trees.append(tree)
            each(tree)

        self._loop.run(self._grow(tasks, grow, own.samples, "eval", keep))
        return trees

    def seed_of(self, task: Task, step: int | str, repeat: int = 1) -> int:
        """The seed of a task's environment, from which its samples' seeds follow."""
        own = self.config.evaluation.seed if step == "eval" else None
        return derive_seed(self.config.seed if own is None else own, step, task.id, repeat)

    async def _grow(
        self,
        tasks: list[Task],
        grow: Callable[[Task, int], Awaitable[Tree]],
        width: int,
        step: int | str,
        each: Callable[[Tree], None],
    ) -> None:
        at_once = max(1, self.config.episodes_at_once // width)
        room, repeats = asyncio.Semaphore(at_once), Counter[str]()

        async def in_turn(task: Task, seed: int) -> Tree:
            async with room:
                return await grow(task, seed)

        pending: deque[asyncio.Task[Tree]] = deque()
        for task in tasks:
            # A task that comes twice in one step must not be sampled the same way twice.
            repeats[task.id] += 1
            seed = self.seed_of(task, step, repeats[task.id])
            pending.append(asyncio.create_task(in_turn(task, seed)))
            # Finished trees wait for a slow one before them, but only so many.
            if len(pending) > 8 * at_once:
                each(await pending.popleft())
        while pending:
            each(await pending.popleft())
