"""Turning `--env` and `--reward` into objects: a built-in name, `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.config import Config
from ramet.core.env import Env, SingleTurn
from ramet.core.errors import InputError, describe, suggest
from ramet.core.tree import Reward
from ramet.envs.sql import SqlEnv
from ramet.rewards.sql import SqlReward
from ramet.sql.catalog import Catalog
from ramet.sql.database import Limits
from ramet.sql.schema import SchemaView

IN_MEMORY = "python object: "
"""How a stored config names something that was passed from a script and cannot be imported."""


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


def _sql_reward(config: Config) -> Reward:
    sql = config.sql
    if config.reward_options:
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


ENVS: dict[str, Callable[[Config], Callable[[], Env]]] = {"sql": _sql_env}
REWARDS: dict[str, Callable[[Config], Reward]] = {"sql": _sql_reward}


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
    if config.reward is None:
        return None
    if given is None and config.reward in REWARDS:
        return REWARDS[config.reward](config)
    function = given or load_object("--reward", config.reward, REWARDS)
    label, options = f"--reward {config.reward}", config.reward_options
    if isinstance(function, type):
        function, options = _made(label, function, options), {}
    if not callable(function):
        raise InputError(f"{label}: give a function of (task, episode)")
    return _bound(label, function, ("task", "episode"), options)


def name_of(thing: Any) -> str:
    """How to find `thing` again, if it can be imported without running the user's script."""
    name = getattr(thing, "__qualname__", type(thing).__name__)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if module and module.__name__ != "__main__" and getattr(module, name, None) is thing:
        file = getattr(module, "__file__", None)
        return f"{file if file and not module.__package__ else module.__name__}:{name}"
    return IN_MEMORY + name


def load_object(flag: str, spec: str, built_in: Iterable[str]) -> Any:
    if spec.startswith(IN_MEMORY):
        raise InputError(f"{flag} was a {spec}, which no file holds; give it again")
    where, colon, name = spec.rpartition(":")
    if not colon:
        raise InputError(
            f"{flag} {spec}: use {', '.join(built_in)}, module:name or file.py:name."
            f"{suggest(spec, built_in)}"
        )
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"{flag} {spec}: {where} does not exist")
    try:
        module = _import_file(Path(where).resolve()) if where.endswith(".py") else _import(where)
    except Exception as error:
        raise InputError(f"{flag} {spec}: importing it failed: {describe(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{flag} {spec}: {where} has no {name!r}.{suggest(name, vars(module))}")
    return getattr(module, name)


def _import(name: str) -> ModuleType:
    # As `python -m` does. An installed command does not look in the working folder by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Once for each version of the file, so that an environment and a reward in it share state."""
    name = f"ramet_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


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
