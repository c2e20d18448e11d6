"""A job's policy, ready to grow trees: a model in this process, or one behind a chat API."""

from ramet.config import Config
from ramet.core.task import Task
from ramet.rollout.rules import Rules
from ramet.samplers.hosted import HostedSampler
from ramet.samplers.sampler import Sampler


def open_sampler(config: Config, rules: Rules, tasks: list[Task]) -> Sampler:
    if config.engine != "local":
        return HostedSampler(config, rules)
    from ramet.samplers.local import LocalSampler

    return LocalSampler(config, rules, tasks)
