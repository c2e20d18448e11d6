"""From `--reward`, `--add-rewards` and the penalties to one reward."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ramet import rewards
from ramet.config.schema import Config
from ramet.core.errors import InputError
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode, Reward
from ramet.rewards.reasoning_gym import ReasoningGymReward
from ramet.rewards.sql import SqlReward
from ramet.rewards.trl import as_reward, is_trl_style
from ramet.runtime.registry.judges import make_judge
from ramet.runtime.registry.user_code import bound, load_object, made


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


REWARDS: dict[str, Callable[[Config, dict[str, Any]], Reward]] = {
    "gsm8k": lambda _, options: made("--reward gsm8k", rewards.Gsm8kReward, options),
    "math": lambda _, options: made("--reward math", rewards.MathReward, options),
    "ifeval": lambda _, options: made("--reward ifeval", rewards.IfEvalReward, options),
    "reasoning-gym": lambda _, options: made("--reward reasoning-gym", ReasoningGymReward, options),
    "sql": _sql_reward,
}


def make_reward(config: Config, given: Any = None) -> Reward | None:
    """`--reward`, with whatever `--add-rewards` and the penalties add to it."""
    main = None
    if config.reward:
        main = named_reward("--reward", config.reward, config, config.reward_options, given)
    terms: dict[str, tuple[float, Reward]] = {}
    for spec, weight in config.add_rewards.items():
        name = spec.rpartition(":")[2]
        name = spec if name in (*terms, "reward") else name
        terms[name] = weight, named_reward("--add-rewards", spec, config, {})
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


def named_reward(
    flag: str, spec: str, config: Config, options: dict[str, Any], given: Any = None
) -> Reward:
    if given is None and spec in REWARDS:
        return REWARDS[spec](config, options)
    if given is None and (judge := make_judge(flag, spec, config)):
        return judge
    function, label = given or load_object(flag, spec, REWARDS), f"{flag} {spec}"
    if isinstance(function, type):
        function, options = made(label, function, options), {}
    if not callable(function):
        raise InputError(f"{label}: give a function of (task, episode)")
    if is_trl_style(function):
        return as_reward(partial(function, **options))
    return bound(label, function, ("task", "episode"), options)
