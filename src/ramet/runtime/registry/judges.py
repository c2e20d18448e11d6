"""From `classifier:NAME`, `steps:NAME` or `judge:NAME` to a reward."""

from ramet.config.schema import Config
from ramet.core.tree import Reward
from ramet.judges.chat import ChatJudge
from ramet.runtime.registry.engines import chat_client

KINDS = ("classifier", "steps", "judge")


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
