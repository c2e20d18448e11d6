"""Each step's trees. Under `--staleness`, later steps are sampled while this one is learnt."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from itertools import islice

from ramet.core.task import Task
from ramet.core.tree import Tree
from ramet.data.split import order
from ramet.learner.filters import spread
from ramet.learner.schedule import Progress
from ramet.runtime.registry.search import Grower
from ramet.runtime.samplers.sampler import Sampler


class Feed:
    """Step `s` starts to be sampled only once the weights have taken `s - 1 - staleness` steps.

    That is both the bound on staleness and the back-pressure. `written` trees are not sampled.
    """

    def __init__(
        self,
        sampler: Sampler,
        grower: Grower,
        tasks: list[Task],
        written: Mapping[str, Tree] | None,
        at: Progress,
    ) -> None:
        self.sampler, self.grower, self.written = sampler, grower, written
        self.config = config = sampler.config
        last = config.epochs and config.epochs * len(tasks)
        self._tasks = islice(
            order(tasks, config.seed, {} if written else config.mix), at.tasks, last
        )
        self._ahead: dict[int, Future[list[Tree]]] = {}

    def take(self, step: int) -> list[Tree]:
        config, loop = self.config, self.sampler.loop
        for later in range(step, int(min(step + config.staleness, config.steps or math.inf)) + 1):
            if later not in self._ahead:
                self._ahead[later] = loop.start(self._sample(later))
        trees = loop.wait(self._ahead.pop(step))
        if not config.staleness:
            loop.run(self.sampler.free())
        return trees

    def stop(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].cancel()

    async def _sample(self, step: int) -> list[Tree]:
        """A step's groups, and under dynamic sampling more, until enough of them have spread."""
        wanted = count = self.config.tasks_per_step
        trees: list[Tree] = []
        for again in range(self.config.dynamic_sampling + 1):
            tasks, label = list(islice(self._tasks, count)), f"{step}+{again}" if again else step
            if self.written:
                trees += [self.written[task.id] for task in tasks]
            else:
                await self.sampler.search(self.grower, tasks, label, trees.append)
            if (useful := sum(spread(tree) > 0 for tree in trees)) >= wanted or not tasks:
                break
            count = min(wanted, math.ceil((wanted - useful) * len(trees) / max(useful, 1)))
        return trees
