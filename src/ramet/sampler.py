"""A job's model, engine and policy, ready to grow trees."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Self

from ramet.core.errors import InputError
from ramet.core.sampling import Sampling, derive_seed
from ramet.core.task import Task
from ramet.core.threads import Loop
from ramet.core.tree import Tree
from ramet.engines.local import LocalEngine
from ramet.job import Job
from ramet.model.hardware import make_repeatable
from ramet.model.load import load_model
from ramet.model.lora import Lora
from ramet.prompts import make_renderer, model_source, openings, prompt_length
from ramet.rollout.episode import Rules, independent
from ramet.rollout.policy import Policy

_EPISODES_AT_ONCE = 512


class Sampler:
    """Every prompt of `tasks` is checked against the context before the weights are read."""

    def __init__(self, job: Job, rules: Rules, tasks: list[Task], lora: Lora | None = None) -> None:
        self.config, self.rules = job.config, rules
        self.renderer, self.max_context = make_renderer(job.config)
        self._loop = Loop()
        try:
            self._load(self._longest_prompt(tasks), lora)
        except BaseException:
            self._loop.close()
            raise

    def __str__(self) -> str:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{self.config.model} on {self.model.device} in {dtype}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.close()

    def for_training(self, tasks: list[Task], step: int | str) -> list[Tree]:
        c = self.config
        sampling = Sampling(c.max_new_tokens, c.temperature, c.top_k, c.top_p)
        return self._loop.run(self._grow(tasks, sampling, c.group_size, step, lambda tree: None))

    def for_evaluation(self, tasks: list[Task], each: Callable[[Tree], None]) -> list[Tree]:
        """With the same seeds every time. `each` gets the trees in order, as they finish."""
        c = self.config
        own = c.evaluation
        tokens, top_k = own.max_new_tokens or c.max_new_tokens, own.top_k or c.top_k
        sampling = Sampling(tokens, own.temperature, top_k, own.top_p or c.top_p)
        trees = self._loop.run(self._grow(tasks, sampling, own.samples, "eval", each))
        # A resumed run starts with an empty cache, and what is cached decides a logit's last bits.
        self.update(self.engine.version)
        return trees

    def next_prompt(self, tree: Tree, leaf: int) -> list[int] | None:
        """What the model would have seen after an episode's last turn, if that fits."""
        if not (closing := tree.turns[leaf].closing):
            return None
        ids = self._policy(Sampling()).prompt(tree, leaf, closing).ids
        return ids if len(ids) <= self.max_context else None

    def seed_of(self, task: Task, step: int | str, repeat: int = 1) -> int:
        """The seed of a task's environment, from which its samples' seeds follow."""
        own = self.config.evaluation.seed if step == "eval" else None
        return derive_seed(self.config.seed if own is None else own, step, task.id, repeat)

    def update(self, version: int) -> None:
        """The learner has changed the weights in place."""
        self._loop.run(self.engine.update(None, version))

    async def _grow(
        self,
        tasks: list[Task],
        sampling: Sampling,
        samples: int,
        step: int | str,
        each: Callable[[Tree], None],
    ) -> list[Tree]:
        policy = self._policy(sampling)
        room = asyncio.Semaphore(max(1, _EPISODES_AT_ONCE // samples))
        repeats: Counter[str] = Counter()

        async def grow(task: Task) -> Tree:
            # A task that comes twice in one step must not be sampled the same way twice.
            repeats[task.id] += 1
            seed = self.seed_of(task, step, repeats[task.id])
            async with room:
                return await independent(task, self.rules, policy, samples=samples, seed=seed)

        trees = []
        for pending in [asyncio.create_task(grow(task)) for task in tasks]:
            trees.append(await pending)
            each(trees[-1])
        return trees

    def _policy(self, sampling: Sampling) -> Policy:
        history = self.config.history
        turns = history if isinstance(history, int) else {"all": None, "none": 0}[history]
        return Policy(self.engine, self.renderer, sampling, self.max_context, turns)

    def _longest_prompt(self, tasks: list[Task]) -> int:
        longest = 0
        for task, messages in openings(self.rules, tasks, self._loop):
            try:
                longest = max(longest, prompt_length(self.renderer, messages, self.max_context))
            except InputError as error:
                raise InputError(f"{task.origin}: {error}") from error
        return longest

    def _load(self, longest_prompt: int, lora: Lora | None) -> None:
        config = self.config
        if config.deterministic:
            make_repeatable(config.device)
        self.model = load_model(
            model_source(config), config.device, config.dtype, self.max_context, lora
        )
        usual = 4096 if self.model.device.type == "cuda" else 768
        self.micro_batch_tokens = config.micro_batch_tokens or usual
        self.engine = LocalEngine(
            self.model,
            cache_bytes=config.kv_cache_mb * 2**20,
            batch_tokens=self.micro_batch_tokens,
            deterministic=config.deterministic,
            executor=self._loop.caller,
        )
        capacity = self.engine.runner.capacity
        if capacity < min(longest_prompt + config.max_new_tokens, self.max_context):
            raise InputError(
                f"--kv-cache-mb {config.kv_cache_mb} holds {capacity:,} tokens of this model: too "
                f"few for a prompt of {longest_prompt:,} and a reply of {config.max_new_tokens:,}"
            )
        self.max_context = min(self.max_context, capacity)
