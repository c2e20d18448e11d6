"""The training loop: sample trees, give credit, update the weights on the trie, and record it."""

import math
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from ramet.algorithm import Algorithm, make_schedule
from ramet.conversations import written_trees
from ramet.core.signals import sigterm_as_interrupt
from ramet.core.task import Task
from ramet.core.tree import Tree
from ramet.data.split import order
from ramet.job import Job
from ramet.learn.filters import spread
from ramet.learn.reference import adapted
from ramet.plugins.search import Grower
from ramet.record import Record
from ramet.resuming import claimed
from ramet.rollout.rules import Rules
from ramet.runs.display import Display
from ramet.samplers.local import LocalSampler
from ramet.sets import Sets
from ramet.trainer import Trainer
from ramet.weights import critic_source, lora_of

_Grow = Callable[[list[Task], int | str], list[Tree]]


def train(job: Job, rules: Rules, sets: Sets, display: Display) -> dict[str, Any]:
    with sigterm_as_interrupt(), claimed(job, sets) as (job, run, checkpoint):
        config = job.config
        algorithm, grower = Algorithm(job), Grower(config, job.objects)
        lora, critic = lora_of(config), critic_source(config)
        written = written_trees(sets.training, config) if config.conversations else None
        played = (sets.training if written is None else []) + sets.validation + sets.held_out

        def grow(tasks: list[Task], step: int | str) -> list[Tree]:
            trees = [written[task.id] for task in tasks] if written else []
            sampler.search(grower, [] if written else tasks, step, trees.append)
            return trees

        with LocalSampler(config, rules, played, lora) as sampler:
            trainer = Trainer(algorithm, sampler, lora, critic)
            with Record(job, sets, trainer, display, run, checkpoint) as record:
                record.begin()
                return record.finish(_loop(sets, grow, trainer, record))


def _loop(sets: Sets, grow: _Grow, trainer: Trainer, record: Record) -> str:
    """Returns why training ended."""
    config, at = trainer.config, record.progress
    schedule = make_schedule(config, len(sets.training))
    last = config.epochs and config.epochs * len(sets.training)
    weights = {} if config.conversations else config.mix
    tasks = islice(order(sets.training, config.seed, weights), at.tasks, last)

    with record.display.bar("training") as show:
        while not (ending := record.between_steps() or schedule.ending(at)):
            start, step = time.perf_counter(), at.step + 1
            trees = _sample(grow, tasks, step, record)
            trainer.sampler.release()
            sampled = time.perf_counter()

            with record.whole_step() as changing:
                metrics = trainer.learn(trees, step, schedule.rate(at), at.kl, changing)
                changing()
                trainer.sampler.update(step)
                if config.kl_target and metrics["kl"] is not None:
                    count = len(trees) * config.group_size
                    at.kl = adapted(
                        at.kl, metrics["kl"], config.kl_target, count, config.kl_horizon
                    )
                metrics |= {
                    "seconds": time.perf_counter() - start,
                    "sample_seconds": sampled - start,
                }
                note = record.step(trees, metrics, schedule)
            show(schedule.done(at), note)
    return ending


def _sample(grow: _Grow, tasks: Iterator[Task], step: int, record: Record) -> list[Tree]:
    """A step's groups, and under dynamic sampling more, until enough of them have some spread."""
    wanted = count = record.config.tasks_per_step
    trees: list[Tree] = []
    for again in range(record.config.dynamic_sampling + 1):
        grown = grow(list(islice(tasks, count)), f"{step}+{again}" if again else step)
        record.check(grown)
        trees += grown
        if (useful := sum(spread(tree) > 0 for tree in trees)) >= wanted or not grown:
            break
        count = min(wanted, math.ceil((wanted - useful) * len(trees) / max(useful, 1)))
    return trees
