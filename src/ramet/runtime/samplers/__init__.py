"""A job's policy, ready to grow trees: a model in this process, an inference engine or an API."""

from ramet.config.schema import Config
from ramet.core.task import Task
from ramet.rollout.rules import Rules
from ramet.runtime.registry.engines import check_engine
from ramet.runtime.samplers.hosted import HostedSampler
from ramet.runtime.samplers.sampler import Sampler


def open_sampler(
    config: Config, rules: Rules, tasks: list[Task], *, training: bool = False
) -> Sampler:
    check_engine(config)
    if config.hosted:
        return HostedSampler(config, rules)
    from ramet.runtime.samplers.external import ExternalSampler
    from ramet.runtime.samplers.local import LocalSampler

    sampler = (ExternalSampler if config.external else LocalSampler)(config, rules, tasks, training)
    sampler.training = training
    return sampler
