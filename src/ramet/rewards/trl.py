"""TRL's reward functions in ramet, and ramet's rewards in TRL. Neither way imports TRL."""

import inspect
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from ramet.core.env import is_async
from ramet.core.errors import BrokenTask
from ramet.core.score import as_score
from ramet.core.task import Task
from ramet.core.tree import Episode, Reward
from ramet.rewards.calling import episode_of, settled
from ramet.rewards.workers import cores


class NotApplicable(BrokenTask):
    """A TRL function returned `None`. In a sum it adds nothing; alone, it leaves no verdict."""


def is_trl_style(function: Any) -> bool:
    try:
        return "completions" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def as_reward(function: Any) -> Reward:
    """`function` itself, or wrapped if it has TRL's `completions` argument."""
    if not is_trl_style(function):
        return function
    parameters = inspect.signature(function).parameters
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def call(task: Task, episode: Episode, as_text: bool) -> Any:
        arguments = _arguments(task, episode, as_text)
        return function(**{k: v for k, v in arguments.items() if takes_any or k in parameters})

    # TRL passes text for a prompt that is text, and messages for messages. A function written for
    # the other form fails on its first look at a completion, and is then given that one.
    def reward(task: Task, episode: Episode) -> float:
        faults: list[Exception] = []
        for as_text in (task.is_text, not task.is_text):
            with _noting(faults):
                return _only(call(task, episode, as_text))
        raise faults[0]

    async def async_reward(task: Task, episode: Episode) -> float:
        faults: list[Exception] = []
        for as_text in (task.is_text, not task.is_text):
            with _noting(faults):
                return _only(await call(task, episode, as_text))
        raise faults[0]

    return async_reward if is_async(function) else reward


def for_trl(reward: Reward) -> Callable[..., list[float | None]]:
    """A function for TRL's `reward_funcs`. A broken task gets `None`, which TRL leaves out."""

    def one(prompt: Any, completion: Any, data: dict[str, Any], ids: Any) -> float | None:
        task = Task("trl", prompt, data)
        episode = episode_of(task, completion)
        episode.turns[-1].sampled_ids = list(ids or [])
        try:
            return as_score(settled(reward(task, episode))).value
        except BrokenTask:
            return None

    def function(completions: list[Any], prompts: Any = None, **columns: Any) -> list[float | None]:
        count = len(completions)
        ids = columns.pop("completion_ids", None) or [None] * count
        columns = {k: v for k, v in columns.items() if isinstance(v, list) and len(v) == count}
        rows = [{name: values[i] for name, values in columns.items()} for i in range(count)]
        with ThreadPoolExecutor(cores()) as threads:
            return list(threads.map(one, prompts or [()] * count, completions, rows, ids))

    function.__name__ = getattr(reward, "__name__", type(reward).__name__)
    return function


@contextmanager
def _noting(faults: list[Exception]) -> Iterator[None]:
    """Holds back what a function raises when it is given the wrong form of completion."""
    try:
        yield
    except (TypeError, AttributeError, IndexError) as error:
        faults.append(error)


def _arguments(task: Task, episode: Episode, as_text: bool) -> dict[str, Any]:
    """What TRL would pass for a batch of one."""
    opening = episode.turns[0].inputs
    prompt, completion = opening, episode.messages[len(opening) :]
    return {name: [value] for name, value in task.data.items()} | {
        "prompts": [task.prompt if as_text else prompt],
        "completions": [episode.reply if as_text else completion],
        "completion_ids": [[token for turn in episode.turns for token in turn.sampled_ids]],
        "trainer_state": None,
        "log_extra": _ignore,
        "log_metric": _ignore,
    }


def _ignore(*arguments: Any, **options: Any) -> None:
    """Stands for TRL's logging hooks, which write to a trainer that is not here."""


def _only(values: Any) -> float:
    if not hasattr(values, "__len__") or len(values) != 1:
        raise ValueError(f"a TRL-style reward returns one value a completion, not {values!r:.80}")
    if values[0] is None:
        raise NotApplicable("the reward returned None for this task")
    return values[0]
