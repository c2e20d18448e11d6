"""Which tasks are trained on, and which are only evaluated."""

import itertools
import logging
import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from ramet.config.sections import Evaluation
from ramet.core.errors import BrokenTask, InputError
from ramet.core.task import Task
from ramet.data.split import hold_out, identity
from ramet.rollout.rules import Rules
from ramet.runtime.job.job import Job

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sets:
    training: list[Task]
    validation: list[Task]
    held_out: list[Task]
    unused: list[Task] = field(default_factory=list)
    """Held-out tasks beyond `limit`. A later evaluation may use them, so nothing trains on them."""


def training_sets(job: Job, rules: Rules) -> Sets:
    """No evaluation task is trained on, and no task that its own checker calls broken is used."""
    config, screen = job.config, _Screen(rules)
    training, held_out = _split(job, screen)
    if config.eval_data or config.mix:
        seen = set(map(identity, held_out))
        fresh = [task for task in training if identity(task) not in seen]
        if not fresh:
            raise InputError("every training task is also in --eval-data, so none is left")
        if len(fresh) < len(training):
            log.warning(
                "%d tasks are also evaluated, and are not trained on.",
                len(training) - len(fresh),
            )
        training = fresh
    training, validation = hold_out(training, config.evaluation.validation, config.hold_out_by)
    sets = Sets(*(screen.sound(tasks, config.limit) for tasks in (training, validation, held_out)))
    used = set(map(id, sets.held_out))
    sets = replace(sets, unused=[task for task in held_out if id(task) not in used])
    screen.report("are left out", fatal=not sets.training or bool(held_out and not sets.held_out))
    if config.evaluation.every and not (sets.validation or sets.held_out):
        raise InputError("--evaluation.every needs tasks: set --held-out or --eval-data")
    return sets


def evaluation_set(job: Job, rules: Rules, *, every_row: bool) -> list[Task]:
    """Every row of the data, or else just the tasks that training would hold out."""
    screen = _Screen(rules)
    if every_row:
        tasks = job.tasks("data")[: job.config.limit]
        screen.report("count as failed", fatal=len(screen.sound(tasks)) < len(tasks) / 2)
        return tasks
    given = job.config.eval_data and not job.config.mix
    training, held_out = ([], job.tasks("eval_data")) if given else _split(job, screen)
    tasks = screen.sound(held_out or training, job.config.limit)
    screen.report("are left out", fatal=not tasks)
    return tasks


def sampling_set(job: Job, rules: Rules) -> list[Task]:
    """`split`, then `range`, then `limit`. With every row, a broken task is kept, and fails."""
    config, screen = job.config, _Screen(rules)
    if config.split == "all":
        tasks = job.tasks("data")
    else:
        whole = training_sets(job.changed(limit=None, evaluation=Evaluation()), rules)
        tasks = whole.held_out if config.split == "held-out" else whole.training
    if not (bounds := re.fullmatch(r"(\d{0,15}):(\d{0,15})", config.range or ":")):
        raise InputError(f"--range {config.range}: write START:STOP, as 0:1000 or 1000:")
    start, stop = (int(bound) if bound else None for bound in bounds.groups())
    if not (chosen := tasks[start:stop][: config.limit]):
        asked = f"--range {config.range}" if config.range else f"--split {config.split}"
        raise InputError(f"{asked} holds no task: there are {len(tasks):,}")
    screen.report("count as failed", fatal=len(screen.sound(chosen)) < len(chosen) / 2)
    return chosen


class _Screen:
    """Puts tasks to the reward and a built-in environment: each once, and no more than needed."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._seen: dict[int, tuple[Task, str]] = {}

    def sound(self, tasks: list[Task], limit: int | None = None) -> list[Task]:
        return list(itertools.islice((task for task in tasks if not self._fault(task)), limit))

    def report(self, fate: str, *, fatal: bool) -> None:
        faults = [(task, cause) for task, cause in self._seen.values() if cause]
        if not faults:
            return
        share = f"{len(faults):,} of {len(self._seen):,} tasks are broken"
        if fatal:
            raise InputError(f"{faults[0][0].origin}: {faults[0][1]} ({share})")
        firsts = {cause: task for task, cause in reversed(faults)}
        for cause, count in Counter(cause for _, cause in faults).most_common(3):
            log.warning("%s: %s (tasks with this fault: %d)", firsts[cause].origin, cause, count)
        log.warning("%s, and %s.", share, fate)

    def _check(self, task: Task) -> None:
        rules = self._rules.of(task)
        if check := getattr(rules.reward, "check", None):
            check(task)
        if rules.cheap_to_start:
            env: Any = rules.make_env()
            env.reset(task, 0)
            if rules.legal_only:
                env.choices()

    def _fault(self, task: Task) -> str:
        if id(task) not in self._seen:
            try:
                self._check(task)
                self._seen[id(task)] = task, ""
            except BrokenTask as error:
                self._seen[id(task)] = task, str(error) or "the task is broken"
        return self._seen[id(task)][1]


def _split(job: Job, screen: _Screen) -> tuple[list[Task], list[Task]]:
    """Broken tasks move the split only when they would leave one side of it empty."""
    config = job.config
    training, held_out = job.split()
    one_sided = held_out and not (screen.sound(training, 1) and screen.sound(held_out, 1))
    if (
        one_sided
        and not (config.eval_data or config.mix)
        and (sound := screen.sound(training + held_out))
    ):
        return hold_out(sound, config.held_out, config.hold_out_by)
    return training, held_out
