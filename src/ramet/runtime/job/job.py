"""Everything that is read and checked before the model loads: tasks, environment and reward."""

import datetime
import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ramet.config.clashes import check_algorithm, check_trainable
from ramet.config.load import CODE, forks, layered, read_options
from ramet.config.presets import PRESETS
from ramet.config.schema import Config
from ramet.core.errors import InputError
from ramet.core.sampling import derive_seed
from ramet.core.task import Task
from ramet.data.generated import REASONING_GYM, reasoning_gym_rows, word_problems
from ramet.data.split import fold_out, hold_out
from ramet.data.sql.catalog import ROOT_NAMES
from ramet.data.sql.shop import shop_database, shop_tasks
from ramet.data.tasks import read_tasks
from ramet.envs.adapters.adapter import Adapter, kept_apart
from ramet.model.source import Source
from ramet.rollout.episode_spec import EpisodeSpec
from ramet.runs.folder import CORRECTIONS, MADE_PAIRS, check_free
from ramet.runs.trackers import check_trackers
from ramet.runtime.job import mix
from ramet.runtime.job.objects import as_folders
from ramet.runtime.registry.adapters import adapter_kind, make_adapter, name_of_env, with_adapter
from ramet.runtime.registry.envs import (
    BUILT_IN,
    GAMES,
    ON_PROMPTS,
    default_turns,
    game_of,
    make_agent,
    make_env,
)
from ramet.runtime.registry.rewards import REWARDS, make_reward
from ramet.runtime.registry.sql import Databases
from ramet.runtime.registry.user_code import IN_MEMORY, name_of

log = logging.getLogger(__name__)

_OBJECTS = ("data", "eval_data", "conversations", *CODE)
_OWN_ENV_TIMEOUT, _STALE_CAP = 120.0, 2.0


@dataclass(frozen=True)
class Job:
    name: str
    config: Config
    objects: Mapping[str, Any] = field(default_factory=dict)
    """Data and code that were passed from Python rather than by name."""
    resume: bool = False
    optional_columns: Sequence[str] = ()
    """Those of `evaluation.by` that a recipe or a stored run names, and so the tasks may lack."""
    _adapters: dict[str, Adapter | None] = field(default_factory=dict, compare=False, repr=False)
    """Shared with the jobs that are made from this one, so that an environment loads once."""

    @classmethod
    def load(
        cls,
        source: str | Path | None,
        options: Mapping[str, Any],
        under: Sequence[Mapping[str, Any]] = (),
    ) -> "Job":
        """`under` holds layers of options to use in place of the source's."""
        options = as_folders(options)
        objects = {
            key: value
            for key in _OBJECTS
            if not isinstance(value := options.get(key), str | Path | None)
        }
        names: dict[str, Any] = {key: name_of(value) for key, value in objects.items()}
        if "env" in objects:
            names["env"] = name_of_env(objects["env"])
        for key in ("tools", "callbacks"):
            if not isinstance(given := options.get(key), str | None):
                objects[key] = things = given if isinstance(given, list | tuple) else [given]
                names[key] = [
                    thing if isinstance(thing, str) else name_of(thing) for thing in things
                ]
        under = under or [read_options(source) if source else {}]
        config = _completed(layered(*under, {**options, **names}))
        game = config.env if config.env in GAMES else None
        named = source or (None if "data" in objects else config.data) or game or "run"
        name = Path(named).name.partition(".")[0].replace(":", "-") or "run"
        inherited = {} if str(source).endswith(".toml") else under[0].get("evaluation", {})
        return cls(name, config, objects, optional_columns=inherited.get("by", ()))._with_turns()

    @property
    def adapter(self) -> Adapter | None:
        """The environment, if it is another package's."""
        env, options = self.config.env, self.config.env_options
        if (key := repr((env, options))) not in self._adapters:
            self._adapters[key] = make_adapter(env, options, self.objects.get("env"))
        return self._adapters[key]

    @cached_property
    def variants(self) -> dict[str, "Job"]:
        """A job for each environment of a mix."""
        configs = mix.variants(self.config) if self.config.mix else {}
        return {name: self._variant(config) for name, config in configs.items()}

    @property
    def needs_prompt(self) -> bool:
        return not self.config.agent and self.config.env in (None, *ON_PROMPTS)

    @property
    def has_reward(self) -> bool:
        config = self.config
        return bool(
            config.reward or config.agent or config.mix or config.env not in (None, "tools")
        )

    @property
    def with_database(self) -> Config:
        """The shop's database is made on demand, so a stored config never names its path."""
        if self.config.data == "shop" and not self.config.db:
            return self.config.model_copy(update={"db": str(shop_database())})
        return self.config

    def episode_spec(self, *, scored: bool = True) -> EpisodeSpec:
        if self.variants:
            return EpisodeSpec(
                variants={n: job.episode_spec(scored=scored) for n, job in self.variants.items()}
            )
        config = self.with_database
        if scored and not self.has_reward:
            names = ", ".join(REWARDS)
            raise InputError(f"give a --reward ({names} or file.py:name), or an --env that pays")
        env = make_env(config, self.adapter or self.objects.get("env"), self.objects.get("tools"))
        if config.legal_only and (self.needs_prompt or config.agent or self.adapter):
            raise InputError("--legal-only needs an --env that lists its choices, as games do")
        given = self.objects.get("reward")
        # A chat API cannot be made to begin its reply in a given way.
        corrects = config.sql.restrict_names and not config.hosted
        spec = EpisodeSpec(
            env,
            make_reward(config, given, config.reward_weights) if scored else None,
            config.max_turns or 1,
            config.max_observation_chars,
            config.step_timeout,
            config.failure_reward,
            config.legal_only,
            cheap_to_start=not config.agent and config.env in (None, *BUILT_IN),
            agent=make_agent(config, self.objects.get("agent")),
            corrections=env.corrections if corrects and isinstance(env, Databases) else None,
        )
        return with_adapter(spec, self.adapter) if self.adapter else spec

    def source(self, key: str) -> Any:
        """Where the tasks of `data` or `eval_data` are: a name, or the rows themselves."""
        config = self.config
        source = self.objects.get(key, getattr(config, key))
        if source is None and self.needs_prompt:
            raise InputError(f"give the tasks with --{key.replace('_', '-')} FILE")
        if not isinstance(source, str | None):
            return source
        count, seed = config.generated_tasks, config.task_seed + (key == "eval_data")
        if source is None:
            return self.adapter.tasks(count, seed) if self.adapter else self._levels(count, seed)
        if source.startswith(IN_MEMORY):
            raise InputError(f"the run's {key} was a {source}, which no file holds; give it again")
        if source.startswith(REASONING_GYM):
            name = source.removeprefix(REASONING_GYM)
            return reasoning_gym_rows(name, count, seed, config.data_options)
        if source == "shop":
            return shop_tasks()[key == "eval_data"]
        return word_problems(count, seed) if source == "word-problems" else source

    def tasks(self, key: str) -> list[Task]:
        if self.variants:
            sets = {name: (list[Task](), job.tasks(key)) for name, job in self.variants.items()}
            return mix.merged(self.config, sets)[1]
        return read_tasks(
            self.source(key),
            self.config.columns,
            need_prompt=self.needs_prompt,
            continue_final_message=self.config.continue_final_message,
            progress=log.info,
        )

    def more_tasks(self) -> list[Task]:
        """Those of `more_data`. Each id starts with its file's number, so that none is repeated."""
        if self.config.more_data and self.variants:
            raise InputError(
                "--more-data does not go with --mix, whose environments have their own"
            )
        sources = [(name, self._columns_of(name)) for name in self.config.more_data]
        if made := self.objects.get("made_pairs"):  # `ramet check` writes them to no file.
            sources.append((made, {}))
        tasks = []
        for number, (source, columns) in enumerate(sources, 1):
            for task in read_tasks(source, columns, need_prompt=self.needs_prompt):
                task.id = f"more-{number}-{task.id}"
                tasks.append(task)
        return tasks

    def split(self) -> tuple[list[Task], list[Task]]:
        """(training, held out), before `limit` and with nothing dropped."""
        config = self.config
        if self.variants:
            return mix.merged(config, {name: job.split() for name, job in self.variants.items()})
        if config.eval_data:
            return self.tasks("data"), self.tasks("eval_data")
        if config.data == "shop" and config.held_out and not config.fold:
            return shop_tasks()
        tasks, own = self.tasks("data"), list[Task]()
        if config.fold:
            if config.fold > (config.folds or 0):
                raise InputError(f"--fold {config.fold} needs --folds of at least as many")
            return fold_out(tasks, config.folds or 0, config.fold, config.hold_out_by)
        if self.adapter and config.held_out and not config.data:
            tasks, own = kept_apart(tasks, self.adapter.evaluation_tasks(config.generated_tasks))
        return (tasks, own) if own else hold_out(tasks, config.held_out, config.hold_out_by)

    def for_training(self) -> "Job":
        """Refuses settings that cannot train, and settles how long the run is."""
        config = self.config
        if not self.resume:
            check_free(config.out)
        check_algorithm(config)
        check_trainable(config)
        check_trackers(config.trackers)
        if (
            (config.temperature == 0 or config.top_k == 1)
            and not config.supervised
            and config.steps != 0
        ):
            raise InputError(
                "greedy samples have no policy gradient: raise --temperature or --top-k"
            )
        unused = config.lora_alpha and config.model and not config.lora_rank
        if unused and not Source.find(str(config.model), config.adapter).adapter:
            log.warning("--lora-alpha has no effect without --lora-rank: all weights are trained.")
        if config.evaluation.patience and not config.evaluation.every:
            raise InputError("--evaluation.patience needs --evaluation.every")
        if config.steps == 0 and not config.has_sft_phase:
            raise InputError("--steps 0 leaves nothing to train: give at least 1, or add --sft")
        counted = config.steps is not None or config.epochs or config.total_tokens
        if config.deterministic and config.minutes and not counted:
            raise InputError(
                "--deterministic needs --steps or --epochs, as the clock does not repeat"
            )
        if config.deterministic and config.minutes:
            return self.changed(minutes=None)
        return self if counted or config.minutes else self.changed(epochs=1)

    def changed(self, **options: Any) -> "Job":
        return replace(self, config=self.config.model_copy(update=options))

    def _columns_of(self, name: str) -> Mapping[str, str]:
        """A file that ramet wrote has ramet's own headers."""
        return {} if Path(name).name in (MADE_PAIRS, CORRECTIONS) else self.config.columns

    def _variant(self, config: Config) -> "Job":
        def same(key: str) -> bool:
            return getattr(config, key) == getattr(self.config, key)

        objects = {k: v for k, v in self.objects.items() if same(k)}
        return Job(self.name, _completed(config), objects, _adapters=self._adapters)._with_turns()

    def _with_turns(self) -> "Job":
        """Another package's environment knows its own limit. A stored run has it already."""
        adapter = None if self.config.max_turns else self.adapter
        return self.changed(max_turns=adapter.turns) if adapter else self

    def _levels(self, count: int, seed: int) -> list[Task]:
        """A game's levels are made now, so that held-out ones can be kept out of training."""
        make = game_of(make_env(self.config, self.objects.get("env")))
        game = make and make()
        rngs = (random.Random(derive_seed("level", seed, index)) for index in range(count))
        levels = [game.generate(rng) if game else {} for rng in rngs]
        getattr(game, "close", lambda: None)()
        return [Task(f"{seed}-{index}", (), level) for index, level in enumerate(levels)]


def _completed(config: Config) -> Config:
    """Fill in what follows from the rest, so that the stored config says all of it."""
    given: dict[str, Any] = {"date": config.date or datetime.date.today()}
    # TOML cannot say that a preset's value was unset, so what that stands for is stored.
    unset = config.clip_high is None and "clip_high" in PRESETS[config.algorithm]
    if config.staleness:
        # Samples from older weights need their ratio to the present ones.
        given |= {"importance_cap": config.importance_cap or _STALE_CAP}
    if config.agent:
        if config.env or config.mix or config.tools:
            raise InputError("--agent plays its own episodes: leave out --env, --mix and --tools")
        given |= {"max_turns": config.max_turns or default_turns(config.agent)}
    dated = config.model_copy(update=given | ({"clip_high": config.clip} if unset else {}))
    if config.mix or config.agent:
        return dated
    if config.evaluation.mix:
        raise InputError("--evaluation.mix needs --mix, the environments to train on")
    has_database = config.db or config.db_root or config.data == "shop"
    env = config.env or ("tools" if config.tools else None)
    env = env or ("sql" if has_database or config.reward == "sql" else None)
    env = env or ("code" if config.reward == "code" else None)
    if not env and config.reward in ON_PROMPTS and (config.max_turns or 1) > 1:
        env = config.reward
    reward = config.reward or (env if env in REWARDS else None)
    if not reward and (config.data or "").startswith(REASONING_GYM):
        reward = "reasoning-gym"
    db_root = config.db_root
    if reward == "sql" and not has_database and config.data:
        beside = (Path(config.data).expanduser().parent / name for name in ROOT_NAMES)
        db_root = next((str(folder) for folder in beside if folder.is_dir()), None)
    # A gold query is one turn, and repeating it to end the episode would teach nothing.
    one_turn = env == "sql" and config.sft and not forks(config.search)
    adapter = adapter_kind(env)
    may_hang = env is not None and env not in BUILT_IN and not (adapter and adapter.waits)
    turns = None if adapter else 1 if one_turn else default_turns(env)
    return dated.model_copy(
        update={
            "env": env,
            "reward": reward,
            "db_root": db_root,
            "max_turns": config.max_turns or turns,
            "step_timeout": config.step_timeout or (_OWN_ENV_TIMEOUT if may_hang else None),
        }
    )
