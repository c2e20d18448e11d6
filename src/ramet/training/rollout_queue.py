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
from ramet.training.task_picker import TaskPicker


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
        run_length = config.tasks_per_step // 2 if config.group_by_prefix else 1
        tasks_in_order = order(tasks, config.seed, {} if written else config.mix, run_length)
        success = at.success if config.prioritize_tasks and not written else None
        self._picker = TaskPicker(
            tasks, islice(tasks_in_order, last), at.tasks, config.seed, success
        )
        self._ahead: dict[int, Future[tuple[list[Tree], int]]] = {}

    def take(self, step: int) -> tuple[list[Tree], int]:
        """The step's trees, and how many tasks were drawn for them, skipped ones included."""
        config, loop = self.config, self.sampler.loop
        for later in range(step, int(min(step + config.staleness, config.steps or math.inf)) + 1):
            if later not in self._ahead:
                self._ahead[later] = loop.start(self._sample(later))
        sampled = loop.wait(self._ahead.pop(step))
        if not config.staleness:
            loop.run(self.sampler.free())
        return sampled

    def note(self, trees: list[Tree]) -> None:
        """Once their step is certain to be logged, as a checkpoint keeps what this learns."""
        self._picker.note(trees)

    def stop(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].cancel()

    async def _sample(self, step: int) -> tuple[list[Tree], int]:
        """A step's groups, and under dynamic sampling more, until enough of them have spread."""
        wanted = count = self.config.tasks_per_step
        trees: list[Tree] = []
        drawn = 0
        for again in range(self.config.dynamic_sampling + 1):
            before, tasks = self._picker.drawn, self._picker.take(count)
            drawn += self._picker.drawn - before
            label = f"{step}+{again}" if again else step
            if self.written:
                trees += [self.written[task.id] for task in tasks]
            else:
                await self.sampler.search(self.grower, tasks, label, trees.append)
            if (useful := sum(spread(tree) > 0 for tree in trees)) >= wanted or not tasks:
                break
            count = min(wanted, math.ceil((wanted - useful) * len(trees) / max(useful, 1)))
        return trees, drawn
