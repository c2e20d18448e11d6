"""Everything that is read and checked before the model loads: tasks, environment and reward."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ramet import plugins
from ramet.config import Config
from ramet.core.errors import InputError
from ramet.core.task import Task
from ramet.data.split import hold_out
from ramet.data.tasks import read_tasks
from ramet.rollout.episode import Rules
from ramet.runs.folder import check_free
from ramet.settings import load_config
from ramet.sql.catalog import ROOT_NAMES
from ramet.sql.shop import shop_database, shop_tasks
from ramet.user_code import IN_MEMORY, name_of

_OBJECTS = ("data", "eval_data", "env", "reward")


@dataclass(frozen=True)
class Job:
    name: str
    config: Config
    objects: Mapping[str, Any] = field(default_factory=dict)
    """Data, environments and rewards that were passed from Python rather than by name."""

    @classmethod
    def load(cls, source: str | Path | None, options: Mapping[str, Any]) -> "Job":
        objects = {
            key: value
            for key in _OBJECTS
            if not isinstance(value := options.get(key), str | Path | None)
        }
        names = {key: name_of(value) for key, value in objects.items()}
        config = _completed(load_config(source, {**options, **names}))
        named = source or (None if "data" in objects else config.data) or "run"
        return cls(Path(named).name.partition(".")[0] or "run", config, objects)

    @property
    def has_own_env(self) -> bool:
        return self.config.env is not None and self.config.env not in plugins.ENVS

    @property
    def with_database(self) -> Config:
        """The shop's database is made on demand, so a stored config never names its path."""
        if self.config.data == "shop" and not self.config.db:
            return self.config.model_copy(update={"db": str(shop_database())})
        return self.config

    def rules(self, *, scored: bool = True) -> Rules:
        config = self.with_database
        if scored and not (config.env or config.reward):
            names = ", ".join(plugins.REWARDS)
            raise InputError(f"give a --reward ({names} or file.py:name), or an --env that pays")
        return Rules(
            plugins.make_env(config, self.objects.get("env")),
            plugins.make_reward(config, self.objects.get("reward")) if scored else None,
            config.max_turns or 1,
            config.max_observation_chars,
            config.step_timeout,
        )

    def source(self, key: str) -> Any:
        """Where the tasks of `data` or `eval_data` are."""
        source = self.objects.get(key, getattr(self.config, key))
        if source is None:
            raise InputError(f"give the tasks with --{key.replace('_', '-')} FILE")
        if isinstance(source, str) and source.startswith(IN_MEMORY):
            raise InputError(f"the run's {key} was a {source}, which no file holds; give it again")
        return source

    def tasks(self, key: str) -> list[Task]:
        if isinstance(source := self.source(key), str) and source == "shop":
            return shop_tasks()[key == "eval_data"]
        return read_tasks(source, self.config.columns, need_prompt=not self.has_own_env)

    def split(self) -> tuple[list[Task], list[Task]]:
        """(training, held out), before `limit` and with nothing dropped."""
        config = self.config
        if config.eval_data:
            return self.tasks("data"), self.tasks("eval_data")
        if config.data == "shop" and config.held_out:
            return shop_tasks()
        return hold_out(self.tasks("data"), config.held_out, config.hold_out_by)

    def for_training(self) -> "Job":
        """Refuses settings that cannot train, and settles how long the run is."""
        config = self.config
        check_free(config.out)
        if config.temperature == 0 or config.top_k == 1:
            raise InputError(
                "greedy samples have no policy gradient: raise --temperature or --top-k"
            )
        if config.group_size < 2:
            raise InputError("--group-size must be at least 2, as GRPO compares a task's episodes")
        if config.evaluation.patience and not config.evaluation.every:
            raise InputError("--evaluation.patience needs --evaluation.every")
        if config.deterministic and config.minutes and not (config.steps or config.epochs):
            raise InputError(
                "--deterministic needs --steps or --epochs, as the clock does not repeat"
            )
        if config.deterministic and config.minutes:
            return self.changed(minutes=None)
        return self if config.steps or config.epochs or config.minutes else self.changed(epochs=1)

    def changed(self, **options: Any) -> "Job":
        return replace(self, config=self.config.model_copy(update=options))


def _completed(config: Config) -> Config:
    """Fill in what follows from the rest, so that the stored config says all of it."""
    has_database = config.db or config.db_root or config.data == "shop"
    env = config.env or ("sql" if has_database or config.reward == "sql" else None)
    if not env and config.reward in plugins.ENVS and (config.max_turns or 1) > 1:
        env = config.reward
    reward = config.reward or (env if env in plugins.REWARDS else None)
    db_root = config.db_root
    if reward == "sql" and not has_database and config.data:
        beside = (Path(config.data).expanduser().parent / name for name in ROOT_NAMES)
        db_root = next((str(folder) for folder in beside if folder.is_dir()), None)
    return config.model_copy(
        update={
            "env": env,
            "reward": reward,
            "db_root": db_root,
            "max_turns": config.max_turns or (3 if env in plugins.ENVS else 20 if env else 1),
            "date": config.date or datetime.date.today(),
        }
    )
