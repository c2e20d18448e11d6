"""From `classifier:NAME`, `steps:NAME` or `judge:NAME` to a reward; and a chat API's client."""

from ramet.config import Config
from ramet.core.tree import Reward
from ramet.engines.chat import ChatClient
from ramet.judges.chat import ChatJudge

KINDS = ("classifier", "steps", "judge")


def chat_client(config: Config, model: str, *, judging: bool = False) -> ChatClient:
    api, own = config.api, config.judge
    return ChatClient(
        model,
        (judging and own.base_url) or config.base_url,
        key_variable=(judging and own.key_variable) or api.key_variable,
        concurrency=api.concurrency,
        retries=api.retries,
        timeout=api.timeout,
    )


def make_judge(flag: str, spec: str, config: Config) -> Reward | None:
    kind, _, name = spec.partition(":")
    if kind not in KINDS or not name:
        return None
    own = config.judge
    if kind == "judge":
        client = chat_client(config, name, judging=True)
        return ChatJudge(client, own.prompt, own.threshold, own.max_tokens)
    from ramet.judges.classifier import Classifier
    from ramet.model.source import Source

    return Classifier(
        Source(name, trust_remote_code=config.trust_remote_code, flag=flag),
        step_token=own.step_token if kind == "steps" else None,
        separator=config.step_separator or "",
        threshold=own.threshold,
        batch_size=own.batch_size,
        device=config.device,
        dtype=config.dtype,
    )
