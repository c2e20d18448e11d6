"""The training loop: sample trees, give credit, update the weights on the trie, and record it."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ramet.algorithm import Algorithm, make_schedule
from ramet.core.signals import sigterm_as_interrupt
from ramet.core.task import Task
from ramet.core.tree import Tree
from ramet.data.split import order
from ramet.job import Job
from ramet.learn.filters import spread
from ramet.learn.reference import adapted
from ramet.record import Record
from ramet.resuming import claimed
from ramet.rollout.episode import Rules
from ramet.runs.display import Display
from ramet.sampler import Sampler
from ramet.sets import Sets
from ramet.trainer import Trainer
from ramet.weights import critic_source, lora_of


def train(job: Job, rules: Rules, sets: Sets, display: Display) -> dict[str, Any]:
    with sigterm_as_interrupt(), claimed(job, sets) as (job, run, checkpoint):
        algorithm, lora, critic = Algorithm(job), lora_of(job.config), critic_source(job.config)
        with Sampler(job, rules, sets.training + sets.validation + sets.held_out, lora) as sampler:
            trainer = Trainer(algorithm, sampler, lora, critic)
            with Record(job, sets, trainer, display, run, checkpoint) as record:
                record.begin()
                return record.finish(_loop(sets, sampler, trainer, record))


def _loop(sets: Sets, sampler: Sampler, trainer: Trainer, record: Record) -> str:
    """Returns why training ended."""
    config, at = trainer.config, record.progress
    schedule = make_schedule(config, len(sets.training))
    last = config.epochs and config.epochs * len(sets.training)
    tasks = islice(order(sets.training, config.seed, config.mix), at.tasks, last)

    with record.display.bar("training") as show:
        while not (ending := record.between_steps() or schedule.ending(at)):
            start, step = time.perf_counter(), at.step + 1
            trees = _sample(sampler, tasks, step, record)
            sampled = time.perf_counter()

            with record.whole_step() as changing:
                metrics = trainer.learn(trees, step, schedule.rate(at), at.kl, changing)
                changing()
                sampler.update(step)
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


def _sample(sampler: Sampler, tasks: Iterator[Task], step: int, record: Record) -> list[Tree]:
    """A step's groups, and under dynamic sampling more, until enough of them have some spread."""
    wanted = count = sampler.config.tasks_per_step
    trees: list[Tree] = []
    for again in range(sampler.config.dynamic_sampling + 1):
        grown = sampler.for_training(
            list(islice(tasks, count)), f"{step}+{again}" if again else step
        )
        record.check(grown)
        trees += grown
        if (useful := sum(spread(tree) > 0 for tree in trees)) >= wanted or not grown:
            break
        count = min(wanted, math.ceil((wanted - useful) * len(trees) / max(useful, 1)))
    return trees
