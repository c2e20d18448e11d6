"""A model behind a chat API, as a job's policy."""

import logging
from dataclasses import replace

from ramet.config import Config
from ramet.core.errors import InputError
from ramet.core.sampling import Sampling
from ramet.plugins.judges import chat_client
from ramet.rollout.hosted import HostedPolicy
from ramet.rollout.rules import Rules
from ramet.samplers.sampler import Sampler

log = logging.getLogger(__name__)


class HostedSampler(Sampler):
    def __init__(self, config: Config, rules: Rules) -> None:
        if not config.model:
            raise InputError("give the API's name for its model with --model")
        if any(each.legal_only for each in (rules, *rules.variants.values())):
            raise InputError("a chat API cannot be held to the legal replies: use --no-legal-only")
        if config.prefill or config.first_prefill:
            log.warning("A chat API cannot be given the start of a reply, so --prefill is unused.")
        self.client = chat_client(config, config.model)
        super().__init__(config, rules)

    def __str__(self) -> str:
        return f"{self.config.model} at {self.client.base_url or 'OpenAI'}"

    def policy(self, sampling: Sampling) -> HostedPolicy:
        config = self.config
        stopping = replace(sampling, stop=config.stop)
        return HostedPolicy(self.client, stopping, config.system, config.turns_shown)
