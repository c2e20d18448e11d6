"""The supervised phase: learning from demonstrations, before RL."""

import logging
import math
import time
from itertools import islice

from ramet.core.errors import InputError
from ramet.core.sampling import derive_seed
from ramet.data.split import order
from ramet.learner.schedule import sft_last_step, sft_schedule
from ramet.rollout.rules import Rules
from ramet.runs.display import Display
from ramet.runtime.job.job import Job
from ramet.runtime.job.splits import Sets
from ramet.training.conversations import read_conversations, written_trees
from ramet.training.demonstrations import Demonstrations, make_demonstrations, pick_examples
from ramet.training.recorder import Record
from ramet.training.step import Trainer

log = logging.getLogger(__name__)

_SHARE_OF_MINUTES = 0.8
"""The most of `--minutes` that the phase takes, where RL follows."""
_QUICK_TO_MAKE = 1000


def prepare(job: Job, rules: Rules, sets: Sets, display: Display) -> Demonstrations:
    """The phase's demonstrations: those of `--conversations`, or else the training tasks' golds."""
    config = job.config
    if config.conversations:
        tasks = read_conversations(job, rules, sets)
        chosen = islice(pick_examples(tasks, config.sft_examples, config.seed), config.sft_examples)
        return Demonstrations(list(written_trees(list(chosen), config).values()))
    if (config.sft_examples or len(sets.training)) > _QUICK_TO_MAKE:
        display.say(f"Making demonstrations for {len(sets.training):,} tasks")
    found = make_demonstrations(config, rules, sets.training, display)
    found.warn()
    if not found.trees:
        cause = (
            "--sft has no demonstration to learn from: give the tasks a gold or a 'demonstration' "
            "column, or the environment a demonstration() method"
        )
        if config.steps == 0:
            raise InputError(cause)
        log.warning("%s. RL starts at once.", cause)
    return found


def run_phase(demonstrations: Demonstrations, trainer: Trainer, record: Record) -> None:
    """Train from where `record.sft` stands to the phase's end, and hand the weights to RL."""
    config, at, trees = trainer.config, record.sft, demonstrations.trees
    size = min(config.sft_batch_size, len(trees))
    tree_of = {id(tree.task): tree for tree in trees}
    tasks = order([tree.task for tree in trees], derive_seed(config.seed, "sft"), {}, size // 2)
    tasks = islice(tasks, at.tasks, None)
    seconds = (config.minutes or math.inf) * 60 * (1 if config.steps == 0 else _SHARE_OF_MINUTES)
    if config.sft_epochs:
        at.last_step = math.ceil(config.sft_epochs * len(trees) / size)

    record.begin_sft(demonstrations)
    with record.display.bar("supervised") as show:
        while not (schedule := sft_schedule(at, seconds)).ending(at):
            record.between_sft_steps()
            start, batch = time.perf_counter(), [tree_of[id(t)] for t in islice(tasks, size)]
            with record.whole_step() as changing:
                metrics = trainer.imitate(batch, at.step + 1, schedule.rate(at), changing)
                at.losses.append(metrics["loss"] * metrics["tokens_trained"] / size)
                at.last_step = at.last_step or sft_last_step(
                    at.losses, math.ceil(len(trees) / size)
                )
                metrics["seconds"] = time.perf_counter() - start
                note = record.sft_step(batch, metrics, len(trees), schedule)
            show(schedule.done(at), note)
    with record.whole_step() as changing:
        changing()
        trainer.begin_rl(at.step)
        at.ended = True
    record.end_sft()
