"""The training loop: sample trees, give credit, take one step on the trie, and record it."""

import math
import time
from functools import partial
from typing import Any

from ramet.config import Config
from ramet.data.split import batches
from ramet.job import Job
from ramet.learn.batch import make_batch
from ramet.learn.credit import by_turn, grpo
from ramet.learn.learner import Learner
from ramet.learn.optimizer import Optimizer
from ramet.learn.schedule import Schedule
from ramet.record import Record, uninterrupted
from ramet.rollout.episode import Rules
from ramet.runs.display import Display
from ramet.sampler import Sampler
from ramet.sets import Sets


def train(job: Job, rules: Rules, sets: Sets, display: Display) -> dict[str, Any]:
    with Sampler(job, rules, sets.training + sets.validation + sets.held_out) as sampler:
        record = Record(job, sets, sampler, display)
        try:
            record.begin()
            reason = _loop(job.config, sets, sampler, record)
            return record.finish(reason)
        except BaseException as error:
            record.abandon(error)
            raise


def _loop(config: Config, sets: Sets, sampler: Sampler, record: Record) -> str:
    """Returns why training ended."""
    learner = _learner(config, sampler)
    method = partial(by_turn, discount=config.discount) if config.rewards_at == "turn" else grpo
    credit = partial(method, kind=config.advantage, mask_truncated=config.mask_truncated)
    schedule = _schedule(config, len(sets.training))
    order = batches(sets.training, config.tasks_per_step, config.seed, config.epochs, config.mix)

    with record.display.bar("training") as progress:
        for tasks in order:
            start, step = time.perf_counter(), schedule.step + 1
            trees = sampler.for_training(tasks, step)
            record.check(trees)
            sampled = time.perf_counter()

            batch = make_batch(trees, credit, run_all=config.entropy_bonus > 0)
            metrics = learner.backward(batch)
            lr = schedule.learning_rate(config.lr, config.lr_decay)
            with uninterrupted():
                metrics |= {"grad_norm": learner.step(lr), "lr": lr}
                sampler.update(step)
                schedule.advance(seconds := time.perf_counter() - start)
                metrics |= {"seconds": seconds, "sample_seconds": sampled - start}
                note = record.step(trees, batch, metrics, schedule)
            progress(schedule.done, note)

            if config.evaluation.every and step % config.evaluation.every == 0:
                record.validate()
                if record.stale_evaluations == config.evaluation.patience:
                    return "no improvement"
            if schedule.over:
                break
    return "finished" if schedule.step >= schedule.steps else "time limit"


def _learner(config: Config, sampler: Sampler) -> Learner:
    optimizer = Optimizer(
        sampler.model.module,
        betas=config.betas,
        weight_decay=config.weight_decay,
        max_grad_norm=config.max_grad_norm,
    )
    return Learner(
        sampler.model,
        optimizer,
        micro_batch_tokens=sampler.micro_batch_tokens,
        clip=config.clip,
        entropy_bonus=config.entropy_bonus,
    )


def _schedule(config: Config, tasks: int) -> Schedule:
    by_epochs = config.epochs and math.ceil(config.epochs * tasks / config.tasks_per_step)
    steps = min(filter(None, (config.steps, by_epochs)), default=None)
    return Schedule(steps, config.minutes and config.minutes * 60)
