"""A job's policy, ready to grow trees: a model in this process, an inference engine or an API."""

from ramet.config import Config
from ramet.core.task import Task
from ramet.plugins.engines import check_engine
from ramet.rollout.rules import Rules
from ramet.samplers.hosted import HostedSampler
from ramet.samplers.sampler import Sampler


def open_sampler(
    config: Config, rules: Rules, tasks: list[Task], *, training: bool = False
) -> Sampler:
    check_engine(config)
    if config.hosted:
        return HostedSampler(config, rules)
    from ramet.samplers.external import ExternalSampler
    from ramet.samplers.local import LocalSampler

    return (ExternalSampler if config.external else LocalSampler)(config, rules, tasks, training)
