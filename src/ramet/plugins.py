"""Turning `--env` and `--reward` into objects: built-in ones, and the user's own."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from ramet import rewards
from ramet.config import Config
from ramet.core.env import Env, SingleTurn
from ramet.core.errors import InputError, describe
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode, Reward
from ramet.envs.answer import AnswerEnv
from ramet.envs.sql import SqlEnv
from ramet.rewards.math import find_answer
from ramet.rewards.numbers import final_number
from ramet.rewards.sql import SqlReward
from ramet.rewards.trl import as_reward, is_trl_style
from ramet.sql.catalog import Catalog
from ramet.sql.database import Limits
from ramet.sql.schema import SchemaView
from ramet.user_code import load_object


def _sql_env(config: Config) -> Callable[[], Env]:
    sql = config.sql
    if config.env_options:
        raise InputError("--env-options: the SQL environment takes its options as --sql.NAME")
    if sql.prompt is not None and "{question}" not in sql.prompt:
        raise InputError("--sql.prompt has no {question}, so the model would never see it")
    view = SchemaView(sql.style, sql.tables, sql.notes, sql.sample_values, sql.descriptions)
    catalog = Catalog(config.db, config.db_root)
    schema = cache(partial(view.describe, strict=bool(catalog.db)))
    if catalog.db:
        schema(catalog.db)
    return partial(
        SqlEnv,
        catalog,
        schema,
        max_turns=config.max_turns or 1,
        limits=Limits(sql.timeout, sql.max_rows, sql.max_bytes),
        prompt=sql.prompt,
        rows_shown=sql.rows_shown,
    )


def _answer_env(has_answer: Callable[[str], bool], config: Config) -> Callable[[], Env]:
    options = {"end_on_answer": True} | config.env_options
    if len(options) > 1 or not isinstance(options["end_on_answer"], bool):
        raise InputError(f"--env-options: {config.env} takes only end_on_answer=true or false")
    return partial(AnswerEnv, has_answer, config.max_turns or 1, **options)


def _sql_reward(config: Config, options: dict[str, Any]) -> Reward:
    sql = config.sql
    if options:
        raise InputError("--reward-options: the SQL reward takes its options as --sql.NAME")
    return SqlReward(
        config.db,
        config.db_root,
        match=config.match,
        error=sql.reward_error,
        wrong=sql.reward_wrong,
        right=sql.reward_right,
        partial_credit=sql.partial_credit,
        timeout=sql.timeout,
        max_rows=sql.max_rows,
        max_bytes=sql.max_bytes,
    )


ENVS: dict[str, Callable[[Config], Callable[[], Env]]] = {
    "gsm8k": partial(_answer_env, lambda reply: final_number(reply).marked),
    "math": partial(_answer_env, lambda reply: find_answer(reply)[1]),
    "sql": _sql_env,
}
REWARDS: dict[str, Callable[[Config, dict[str, Any]], Reward]] = {
    "gsm8k": lambda _, options: _made("--reward-options", rewards.Gsm8kReward, options),
    "math": lambda _, options: _made("--reward-options", rewards.MathReward, options),
    "ifeval": lambda _, options: _made("--reward-options", rewards.IfEvalReward, options),
    "sql": _sql_reward,
}


def make_env(config: Config, given: Any = None) -> Callable[[], Env]:
    if config.env is None:
        return SingleTurn
    if given is None and config.env in ENVS:
        return ENVS[config.env](config)
    factory = given or load_object("--env", config.env, ENVS)
    if not callable(factory) or (isinstance(factory, type) and not hasattr(factory, "step")):
        raise InputError(
            f"--env {config.env}: give a class with reset() and step(), or a function that makes "
            "one; every episode needs an instance of its own"
        )
    return _bound(f"--env {config.env}", factory, (), config.env_options)


def make_reward(config: Config, given: Any = None) -> Reward | None:
    """`--reward`, with whatever `--add-rewards` and the penalties add to it."""
    main = None
    if config.reward:
        main = _reward("--reward", config.reward, config, config.reward_options, given)
    terms: dict[str, tuple[float, Reward]] = {}
    for spec, weight in config.add_rewards.items():
        name = spec.rpartition(":")[2]
        name = spec if name in (*terms, "reward") else name
        terms[name] = weight, _reward("--add-rewards", spec, config, {})
    penalty = config.penalty
    if penalty.length:
        limit = config.max_new_tokens * (config.max_turns or 1)
        if penalty.free_tokens >= limit:
            raise InputError(f"--penalty.free-tokens must be under an episode's {limit} tokens")
        terms["length_penalty"] = penalty.length, rewards.length_penalty(penalty.free_tokens, limit)
    if penalty.format:
        terms["format_penalty"] = penalty.format, rewards.format_penalty(penalty.pattern)
    elif penalty.pattern is not None:
        raise InputError("--penalty.pattern needs --penalty.format, the size of the penalty")
    return rewards.weighted(reward=(1.0, main or _env_verdict), **terms) if terms else main


def _env_verdict(task: Task, episode: Episode) -> Score:
    """Stands first in a sum where only the environment pays, so that shaping is never success."""
    return Score(0.0, episode.success)


def _reward(
    flag: str, spec: str, config: Config, options: dict[str, Any], given: Any = None
) -> Reward:
    if given is None and spec in REWARDS:
        return REWARDS[spec](config, options)
    function, label = given or load_object(flag, spec, REWARDS), f"{flag} {spec}"
    if isinstance(function, type):
        function, options = _made(label, function, options), {}
    if not callable(function):
        raise InputError(f"{label}: give a function of (task, episode)")
    if is_trl_style(function):
        return as_reward(partial(function, **options))
    return _bound(label, function, ("task", "episode"), options)


def _made(label: str, kind: Callable[..., Any], options: dict[str, Any]) -> Any:
    try:
        return kind(**options)
    except Exception as error:
        raise InputError(f"{label}: {describe(error)}") from error


def _bound(label: str, function: Any, arguments: tuple[str, ...], options: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        call = ", ".join([*arguments, *(f"{name}=..." for name in options)])
        raise InputError(f"{label} cannot be called with ({call}): {error}") from error
    except ValueError:
        pass  # Some compiled functions have no signature to check.
    return partial(function, **options) if options else function
