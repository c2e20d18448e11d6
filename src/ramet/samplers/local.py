"""A job's model and engine in this process."""

from collections.abc import Callable

from ramet.config import Config
from ramet.core.errors import InputError
from ramet.core.sampling import Sampling
from ramet.core.task import Task
from ramet.core.tree import Tree
from ramet.engines.local import LocalEngine
from ramet.model.hardware import make_repeatable
from ramet.model.load import load_model
from ramet.model.lora import Lora
from ramet.prompts import make_renderer, model_source, openings, prompt_length
from ramet.rollout.policy import Policy
from ramet.rollout.rules import Rules
from ramet.samplers.sampler import Sampler


class LocalSampler(Sampler):
    """Every prompt of `tasks` is checked against the context before the weights are read."""

    def __init__(
        self, config: Config, rules: Rules, tasks: list[Task], lora: Lora | None = None
    ) -> None:
        self.renderer, self.max_context = make_renderer(config)
        super().__init__(config, rules)
        try:
            self._load(self._longest_prompt(tasks), lora)
        except BaseException:
            self._loop.close()
            raise

    def __str__(self) -> str:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{self.config.model} on {self.model.device} in {dtype}"

    def policy(self, sampling: Sampling) -> Policy:
        shown = self.config.turns_shown
        return Policy(self.engine, self.renderer, sampling, self.max_context, shown)

    def for_evaluation(self, tasks: list[Task], each: Callable[[Tree], None]) -> list[Tree]:
        trees = super().for_evaluation(tasks, each)
        # A resumed run starts with an empty cache, and what is cached decides a logit's last bits.
        self.release()
        return trees

    def release(self) -> None:
        """Drop all that sampling has cached."""
        self.update(self.engine.version)

    def next_prompt(self, tree: Tree, leaf: int) -> list[int] | None:
        """What the model would have seen after an episode's last turn, if that fits."""
        if not (closing := tree.turns[leaf].closing):
            return None
        ids = self.policy(Sampling()).prompt(tree.episode(leaf).turns, closing).ids
        return ids if len(ids) <= self.max_context else None

    def update(self, version: int) -> None:
        """The learner has changed the weights in place."""
        self._loop.run(self.engine.update(None, version))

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
