"""Which tasks are trained on, and which are only evaluated."""

import itertools
import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from ramet.config.sections import Evaluation
from ramet.core.errors import BrokenTask, InputError, suggest
from ramet.core.task import Task
from ramet.data.split import hold_out, identity
from ramet.data.wording import value_twins
from ramet.rewards.workers import cores
from ramet.rollout.episode_spec import EpisodeSpec
from ramet.runtime.job.job import Job

log = logging.getLogger(__name__)

_GOLDS_AT_ONCE, _SILENT_SECONDS = 256, 10


@dataclass(frozen=True)
class Splits:
    training: list[Task]
    validation: list[Task]
    held_out: list[Task]
    unused: list[Task] = field(default_factory=list)
    """Held-out tasks beyond `limit`. A later evaluation may use them, so nothing trains on them."""


def training_splits(job: Job, spec: EpisodeSpec) -> Splits:
    """No evaluation task is trained on, and no task that its own checker calls broken is used."""
    config, screen = job.config, _Screen(spec)
    training, held_out = _split(job, screen)
    training = training + job.more_tasks()
    if config.eval_data or config.mix or config.more_data:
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
    if not (config.sql.keep_empty_golds or config.only_conversations):
        training = _without_empty_golds(training, screen, spec, config.limit)
    splits = Splits(
        *(screen.sound(tasks, config.limit) for tasks in (training, validation, held_out))
    )
    used = set(map(id, splits.held_out))
    splits = replace(splits, unused=[task for task in held_out if id(task) not in used])
    screen.report(
        "are left out", fatal=not splits.training or bool(held_out and not splits.held_out)
    )
    if config.evaluation.every and not (splits.validation or splits.held_out):
        raise InputError("--evaluation.every needs tasks: set --held-out or --eval-data")
    _check_columns(job, splits.held_out or splits.training)
    return splits


def twins_warning(job: Job, training: list[Task], held_out: list[Task]) -> tuple[str, list[str]]:
    """What to say of held-out questions that differ from a training one only in a value."""
    is_generated = job.config.data == "shop"
    twins = value_twins(training, held_out) if job.config.env == "sql" and not is_generated else []
    text = (
        f"{len(twins):,} of {len(held_out):,} held-out questions differ from a training one "
        "only in a value, so their success overstates that on new kinds of question"
    )
    return text, [f"{task.origin}: it is like {twin.origin}" for task, twin in twins]


def evaluation_set(job: Job, spec: EpisodeSpec, *, every_row: bool) -> list[Task]:
    """Every row of the data, or else just the tasks that training would hold out."""
    screen = _Screen(spec)
    if every_row:
        tasks = job.tasks("data")[: job.config.limit]
        screen.report("count as failed", fatal=len(screen.sound(tasks)) < len(tasks) / 2)
        _check_columns(job, tasks)
        return tasks
    given = job.config.eval_data and not job.config.mix
    training, held_out = ([], job.tasks("eval_data")) if given else _split(job, screen)
    tasks = screen.sound(held_out or training, job.config.limit)
    screen.report("are left out", fatal=not tasks)
    _check_columns(job, tasks)
    return tasks


def sampling_set(job: Job, spec: EpisodeSpec) -> tuple[list[Task], set[str]]:
    """The tasks, by `split`, then `range`, then `limit`; and the ids of those that are broken.

    With every row, a broken task is kept, and fails.
    """
    config, screen = job.config, _Screen(spec)
    if config.split == "all":
        tasks = job.tasks("data")
    else:
        sql = config.sql.model_copy(update={"keep_empty_golds": True})
        whole = training_splits(job.changed(limit=None, evaluation=Evaluation(), sql=sql), spec)
        tasks = whole.held_out if config.split == "held-out" else whole.training
    if not (bounds := re.fullmatch(r"(\d{0,15}):(\d{0,15})", config.range or ":")):
        raise InputError(f"--range {config.range}: write START:STOP, as 0:1000 or 1000:")
    start, stop = (int(bound) if bound else None for bound in bounds.groups())
    if not (chosen := tasks[start:stop][: config.limit]):
        asked = f"--range {config.range}" if config.range else f"--split {config.split}"
        raise InputError(f"{asked} holds no task: there are {len(tasks):,}")
    sound = screen.sound(chosen)
    screen.report("count as failed", fatal=len(sound) < len(chosen) / 2)
    return chosen, {task.id for task in chosen} - {task.id for task in sound}


def _check_columns(job: Job, tasks: list[Task]) -> None:
    for name in job.config.evaluation.by:
        if name not in job.optional_columns and not any(name in task.data for task in tasks):
            hint = suggest(name, map(str, tasks[0].data))
            log.warning("--evaluation.by %s: no evaluated task has that column.%s", name, hint)


class _Screen:
    """Puts tasks to the reward and a built-in environment: each once, and no more than needed."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self._rules = spec
        self._seen: dict[int, tuple[Task, str]] = {}

    def sound(self, tasks: list[Task], limit: int | None = None) -> list[Task]:
        return list(itertools.islice(self.each_sound(tasks), limit))

    def each_sound(self, tasks: list[Task]) -> Iterator[Task]:
        return (task for task in tasks if not self._fault(task))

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
        spec = self._rules.of(task)
        if check := getattr(spec.reward, "check", None):
            check(task)
        if spec.cheap_to_start:
            env: Any = spec.make_env()
            env.reset(task, 0)
            if spec.legal_only:
                env.choices()

    def _fault(self, task: Task) -> str:
        if id(task) not in self._seen:
            try:
                self._check(task)
                self._seen[id(task)] = task, ""
            except BrokenTask as error:
                self._seen[id(task)] = task, str(error) or "the task is broken"
        return self._seen[id(task)][1]


def _without_empty_golds(
    tasks: list[Task], screen: _Screen, spec: EpisodeSpec, limit: int | None
) -> list[Task]:
    """Any query that returns no rows solves such a task, and RL would learn to write one."""
    if not any(_empty_gold_test(each.reward) for each in (spec, *spec.variants.values())):
        return tasks

    def is_empty(task: Task) -> bool:
        test = _empty_gold_test(spec.of(task).reward)
        return bool(test and test(task))

    kept: list[Task] = []
    dropped: list[Task] = []
    sound, slow_at = screen.each_sound(tasks), time.monotonic() + _SILENT_SECONDS
    wanted = limit or len(tasks)
    with ThreadPoolExecutor(cores()) as threads:
        while batch := list(itertools.islice(sound, min(wanted - len(kept), _GOLDS_AT_ONCE))):
            for task, empty in zip(batch, threads.map(is_empty, batch), strict=True):
                (dropped if empty else kept).append(task)
            if time.monotonic() > slow_at:
                slow_at += 6 * _SILENT_SECONDS
                log.info(
                    "Looking for gold queries that return no rows: %s of %s are done. "
                    "--sql.keep-empty-golds skips this.",
                    f"{len(kept) + len(dropped):,}",
                    f"{wanted:,}",
                )
    if dropped and not kept:
        raise InputError(
            f"{dropped[0].origin}: the gold returns no rows, as do those of all the training "
            "tasks; is the database empty? --sql.keep-empty-golds trains on them anyway"
        )
    if dropped:
        log.warning(
            "%d tasks whose gold returns no rows are not trained on, such as %s. "
            "--sql.keep-empty-golds keeps them.",
            len(dropped),
            dropped[0].origin,
        )
    return kept


def _empty_gold_test(reward: Any) -> Callable[[Task], bool] | None:
    """In a sum of rewards, the first decides success."""
    terms = getattr(reward, "rewards", None)
    if isinstance(terms, list) and terms:
        return _empty_gold_test(terms[0])
    return getattr(reward, "has_empty_gold", None)


def _split(job: Job, screen: _Screen) -> tuple[list[Task], list[Task]]:
    """Broken tasks move the split only when they would leave one side of it empty."""
    config = job.config
    training, held_out = job.split()
    one_sided = held_out and not (screen.sound(training, 1) and screen.sound(held_out, 1))
    if (
        one_sided
        and not (config.eval_data or config.mix or config.fold)
        and (sound := screen.sound(training + held_out))
    ):
        return hold_out(sound, config.held_out, config.hold_out_by)
    return training, held_out
