"""Conversations to train on as they are: from a file, or the best paths of a stored search."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ramet.config.schema import Config
from ramet.core.errors import InputError
from ramet.core.message import Message, as_messages
from ramet.core.score import Score
from ramet.core.store import learnable_trees
from ramet.core.task import Task
from ramet.core.tree import Episode, Tree, sequence
from ramet.data.split import identity
from ramet.data.tasks import rows_of, to_task
from ramet.rollout.history import window
from ramet.rollout.policy import shared
from ramet.rollout.rules import Rules
from ramet.rollout.search.ranking import best
from ramet.runtime.job.job import Job
from ramet.runtime.job.splits import Sets, training_sets

log = logging.getLogger(__name__)

_KEY = "conversation"
_REPLIES = ("completion", "response", "solution", "answer")


def conversation_sets(job: Job) -> tuple[Rules, Sets]:
    """The job's own tasks, if it has any, are only evaluated on."""
    config = job.config
    plays = job.has_reward and bool(
        config.data or config.eval_data or not job.needs_prompt or config.mix
    )
    rules = job.rules(scored=plays)
    if plays and not config.data and config.eval_data and job.needs_prompt:
        sets = Sets([], [], job.tasks("eval_data")[: config.limit])
    else:
        sets = training_sets(job, rules) if plays else Sets([], [], [])
    if config.evaluation.every and not (sets.validation or sets.held_out):
        raise InputError("--evaluation.every needs tasks: give --eval-data and a --reward")

    source = job.objects.get("conversations", config.conversations)
    evaluated = set(map(identity, sets.validation + sets.held_out))
    found = list(_read(source, config))
    fresh = [(task, talk) for task, talk in found if identity(task) not in evaluated]
    if not fresh:
        why = "all are on tasks that are evaluated" if found else "it has no success to learn from"
        raise InputError(f"--conversations {config.conversations}: {why}")
    if dropped := len(found) - len(fresh):
        log.warning("%d conversations are on evaluated tasks, and are not trained on.", dropped)
    tasks = [
        Task(str(number), task.messages, {_KEY: talk}, origin=task.origin)
        for number, (task, talk) in enumerate(fresh[: config.limit])
    ]
    return rules, replace(sets, training=tasks)


def written_trees(tasks: list[Task], config: Config) -> dict[str, Tree]:
    """Each reply in the context that the run would have sampled it in. Only replies get loss."""
    from ramet.runtime.prompts import make_renderer

    renderer, limit = make_renderer(config)
    trees = {}
    for task in tasks:
        tree = trees[task.id] = Tree(Task(task.id, task.messages))
        for turn in Episode.of(task.data[_KEY]).turns:
            try:
                history = window(tree.turns, turn.inputs, config.turns_shown)
                prompt = renderer.render(history, opens=not tree.turns)
            except (InputError, IndexError) as error:
                raise InputError(
                    f"{task.origin}: the conversation cannot be rendered: {error}"
                ) from error
            prompt, ids, finish = renderer.written(prompt, turn.text)
            if (length := len(prompt.ids) + len(ids)) > limit:
                raise InputError(f"{task.origin}: {length:,} tokens, for a context of {limit:,}")
            turn.keep = shared(sequence(tree.turns), prompt.ids)
            turn.context_ids, turn.prefill_ids = prompt.ids[turn.keep :], prompt.prefill_ids
            turn.sampled_ids, turn.logprobs, turn.finish = ids, [0.0] * len(ids), finish
            tree.add(turn)
        tree.turns[-1].score = Score(1.0, True)
    return trees


def _read(source: Any, config: Config) -> Iterator[tuple[Task, list[Message]]]:
    if isinstance(source, str) and (Path(source).expanduser() / "config.toml").is_file():
        for tree in learnable_trees(Path(source).expanduser()):
            for leaf in best(tree, config.keep_best):
                yield tree.task, tree.episode(leaf).messages
        return
    columns = {} if config.data else config.columns
    for index, row in enumerate(rows_of(source, columns)):
        try:
            task = to_task(row, index, columns)
            yield task, task.messages + _replies(row.value, task)
        except ValueError as error:
            raise InputError(f"{row.origin}: {error}") from error


def _replies(row: Any, task: Task) -> list[Message]:
    """A task leaves out a chat's last reply, which is what is wanted here."""
    chat = row.get("messages") if isinstance(row, dict) else None
    if isinstance(chat, list) and len(chat) == len(task.messages) + 1:
        return as_messages(chat[-1:])
    reply: Any = next(
        (task.data[name] for name in _REPLIES if task.data.get(name) not in (None, "")), []
    )
    rest = (
        as_messages(reply)
        if isinstance(reply, list)
        else [{"role": "assistant", "content": str(reply)}]
    )
    if not any(message["role"] == "assistant" for message in rest):
        raise ValueError("it does not end with an assistant's reply, and has no 'completion'")
    return rest
