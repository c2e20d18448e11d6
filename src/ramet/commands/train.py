"""`ramet train`, up to its loop: the tasks are split and checked before torch is imported."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ramet.commands.multi_seed import over_seeds
from ramet.runs.display import Display
from ramet.runtime.job.job import Job
from ramet.runtime.job.pairs import with_shared_tables
from ramet.runtime.job.splits import training_splits, twins_warning

log = logging.getLogger(__name__)


def train(job: Job, display: Display) -> dict[str, Any]:
    if job.config.only_conversations:
        from ramet.training.conversations import conversation_splits

        spec, splits = conversation_splits(job)
    else:
        scored = job.has_reward or job.config.needs_reward
        spec = job.episode_spec(scored=scored)
        splits = training_splits(job if job.has_reward else job.changed(held_out=0), spec)
        if (sharing := with_shared_tables(job, spec, splits.training)) is not job:
            job, spec = sharing, sharing.episode_spec(scored=scored)
        text, twins = twins_warning(job, splits.training, splits.held_out)
        if twins:
            log.warning("%s (%s).", text, twins[0])
    with _collector_paused():
        from ramet.training import loop

    return over_seeds(job, lambda seeded: loop.train(seeded, spec, splits, display), display)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Importing torch makes 400,000 objects, which Python would search for cycles many times."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # This moves them to the oldest generation without the two searches on the way there.
        gc.freeze()
        gc.unfreeze()
        if was_on:
            gc.enable()
