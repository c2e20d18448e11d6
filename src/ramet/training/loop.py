"""The training loop: sample trees, give credit, update the weights on the trie, and record it."""

import logging
import time
from dataclasses import replace
from typing import Any

from ramet.core.errors import Lost
from ramet.core.signals import sigterm_as_interrupt
from ramet.core.timing import profiled, timed
from ramet.learner.reference import adapted
from ramet.model.hardware import wait_for_gpu
from ramet.rollout.rules import Rules
from ramet.runs import checkpoints
from ramet.runs.display import Display
from ramet.runtime.job.job import Job
from ramet.runtime.job.resume import claimed
from ramet.runtime.job.splits import Sets
from ramet.runtime.placement import open_training
from ramet.runtime.registry.search import Grower
from ramet.training.algorithm import Algorithm, make_schedule
from ramet.training.recorder import Record
from ramet.training.rollout_queue import Feed
from ramet.training.sft import written_trees
from ramet.training.step import Trainer

log = logging.getLogger(__name__)


def train(job: Job, rules: Rules, sets: Sets, display: Display) -> dict[str, Any]:
    """When a learner dies, the run resumes itself."""
    restarts, saved = 0, 0
    while True:
        try:
            with sigterm_as_interrupt():
                return _train(job, rules, sets, display)
        except Lost as lost:
            if not lost.run:
                raise
            last, saved = saved, max(checkpoints.stored(lost.run), default=0)
            restarts = restarts + 1 if saved == last else 1
            if restarts > job.config.cluster.restarts:
                raise
            log.warning("%s, so training starts again from step %d.", lost, saved)
            job = replace(job.changed(out=str(lost.run)), resume=True)


def _train(job: Job, rules: Rules, sets: Sets, display: Display) -> dict[str, Any]:
    with claimed(job, sets) as (job, run, checkpoint):
        config = job.config
        algorithm, grower = Algorithm(job), Grower(config, job.objects)
        written = written_trees(sets.training, config) if config.conversations else None
        played = (sets.training if written is None else []) + sets.validation + sets.held_out
        with open_training(job, rules, played) as (sampler, learner):
            trainer = Trainer(algorithm, sampler, learner, checkpoint)
            with Record(job, sets, trainer, display, run, checkpoint) as record:
                record.begin()
                feed = Feed(sampler, grower, sets.training, written, record.progress)
                return record.finish(_loop(feed, trainer, record))


def _loop(feed: Feed, trainer: Trainer, record: Record) -> str:
    """Returns why training ended."""
    config, at = trainer.config, record.progress
    schedule = make_schedule(config, len(record.sets.training))

    with record.display.bar("training") as show:
        while not (ending := record.between_steps() or schedule.ending(at)):
            start, step = time.perf_counter(), at.step + 1
            with record.whole_step() as changing:
                with profiled(config.profile, wait_for_gpu) as parts:
                    with timed("sampling: episodes, environments and rewards"):
                        record.check(trees := feed.take(step))
                    sampled = time.perf_counter()
                    with timed("learning: credit and batches"):
                        metrics = trainer.learn(trees, step, schedule.rate(at), at.kl, changing)
                    changing()
                    with timed("weights to the sampler"):
                        trainer.sampler.update(trainer.learner, step)
                if config.kl_target and metrics["kl"] is not None:
                    count, kl = len(trees) * config.group_size, metrics["kl"]
                    at.kl = adapted(at.kl, kl, config.kl_target, count, config.kl_horizon)
                metrics |= {
                    "seconds": time.perf_counter() - start,
                    "sample_seconds": sampled - start,
                }
                note = record.step(trees, metrics | ({"profile": parts} if parts else {}), schedule)
            show(schedule.done(at), note)
    feed.stop()
    return ending
