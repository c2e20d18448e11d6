"""A transformers classifier as a reward: of a whole conversation, or of its last step."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from ramet.core.errors import InputError
from ramet.core.score import Score
from ramet.core.task import Task
from ramet.core.tree import Episode
from ramet.judges.batching import Batcher
from ramet.model.device import Device
from ramet.model.load import NO_CODE, context_limit, load_part, load_tokenizer
from ramet.model.source import Source


class Classifier:
    """The score is the probability of the last label, or the sigmoid of a single output.

    With a `step_token`, the model labels tokens: it reads the question and then each step with that
    text after it, and the score is the one at the last step's end.
    """

    def __init__(
        self,
        source: Source,
        *,
        step_token: str | None = None,
        separator: str = "",
        threshold: float = 0.5,
        batch_size: int = 16,
        device: str = "auto",
        dtype: str = "auto",
    ) -> None:
        self.step_token, self.separator, self.threshold = step_token, separator, threshold
        self.tokenizer, self.limit = load_tokenizer(source), context_limit(source)
        whole = step_token is None
        kind: Any = AutoModelForSequenceClassification if whole else AutoModelForTokenClassification
        target = Device.named(device)
        options: dict[str, Any] = {"dtype": target.dtype(dtype), "output_loading_info": True}
        module, report = load_part(kind.from_pretrained, source, **NO_CODE, **options)
        if missing := sorted(report["missing_keys"]):
            raise InputError(
                f"{source.flag} {source.base} is no such classifier: it has no {missing[0]}"
            )
        self.module = module.to(target.torch).eval()
        self._batched = Batcher(self._scores, batch_size)

    async def __call__(self, task: Task, episode: Episode) -> Score:
        ids = self._ids(episode)
        if self.limit and len(ids) > self.limit:
            # Wrong, not failed: a policy must not be able to escape the judge by length.
            return Score(0.0, False, reason=f"longer than the classifier's {self.limit:,} tokens")
        value = await self._batched(ids)
        return Score(value, value >= self.threshold)

    def _ids(self, episode: Episode) -> list[int]:
        tokenizer = self.tokenizer
        messages = [{"role": m["role"], "content": m["content"]} for m in episode.messages]
        messages = messages[: len(messages) - len(episode.turns[-1].closing)]
        if self.step_token is not None:
            steps = (step.removesuffix(self.separator).strip() for step in episode.steps)
            pieces = [text for step in steps for text in (step, self.step_token)]
            question = "\n\n".join(message["content"] for message in episode.turns[0].inputs)
            encoded = (tokenizer.encode(piece, add_special_tokens=False) for piece in pieces)
            return tokenizer.encode(question) + [token for ids in encoded for token in ids]
        if tokenizer.chat_template:
            return tokenizer.apply_chat_template(messages, return_dict=False)
        return tokenizer.encode("\n\n".join(message["content"] for message in messages))

    @torch.no_grad()
    def _scores(self, rows: list[list[int]]) -> list[float]:
        config, device = self.module.config.get_text_config(), self.module.device
        # A decoder's classifier reads the last token that is not padding, so it must know that.
        if config.pad_token_id is None:
            config.pad_token_id = min(set(range(config.vocab_size)) - {row[-1] for row in rows})
            padding, config_pad = config.pad_token_id, None
        else:
            padding = config_pad = config.pad_token_id
        lengths = torch.tensor([len(row) for row in rows], device=device)
        width = max(map(len, rows))
        ids = torch.tensor([row + [padding] * (width - len(row)) for row in rows], device=device)
        mask = torch.arange(width, device=device) < lengths[:, None]
        try:
            logits = self.module(input_ids=ids, attention_mask=mask.long()).logits.float()
        finally:
            config.pad_token_id = config_pad
        if self.step_token is not None:
            logits = logits[torch.arange(len(rows)), lengths - 1]
        return (logits.sigmoid() if logits.shape[-1] == 1 else logits.softmax(-1))[:, -1].tolist()
