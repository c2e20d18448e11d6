"""One forward and backward pass over the token trie, in micro-batches under a token budget."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.learn.batch import Batch, Sample
from ramet.learn.loss import clipped_surrogate
from ramet.learn.optimizer import Optimizer
from ramet.learn.targets import Targets, chunks
from ramet.model.model import Model
from ramet.model.trie import TokenTrie, split

_LOGITS_AT_ONCE = 2**24


class Learner:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        *,
        micro_batch_tokens: int = 1024,
        clip: float = 0.2,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.micro_batch_tokens, self.clip = micro_batch_tokens, clip

    def backward(self, batch: Batch) -> dict[str, float | None]:
        """Add the gradient of the batch's mean token loss. It does not depend on the budget."""
        loss = gap = 0.0
        computed = 0
        for indices, trie in self._micro_batches(batch.samples):
            computed += len(trie)
            with self._recomputing(len(trie) > self.micro_batch_tokens):
                hidden = self.model.hidden(trie)
                # Each chunk of logits is differentiated at once, so that only one is ever held.
                gradient = torch.zeros_like(hidden)
                for targets in self._chunks([batch.samples[i] for i in indices], trie):
                    rows = hidden.detach()[targets.nodes].requires_grad_()
                    logprobs = targets.logprobs(self.model.logits(rows))
                    losses = clipped_surrogate(logprobs, targets.old, targets.advantages, self.clip)
                    (share := losses.sum() / batch.tokens).backward()
                    assert rows.grad is not None
                    gradient.index_add_(0, targets.nodes, rows.grad)
                    loss += float(share.detach())
                    gap += float((logprobs.detach() - targets.old).abs().sum())
                hidden.backward(gradient)
            self.optimizer.collect()
        tokens = sum(len(sample.logprobs) for sample in batch.samples)
        return {
            "loss": loss,
            "logprob_gap": gap / tokens if tokens else None,
            "tokens_computed": computed,
        }

    def step(self, lr: float) -> float | None:
        """Apply the gradient, and return its norm: `None` if it was not finite, and was dropped."""
        norm = self.optimizer.step(lr)
        return norm if math.isfinite(norm) else None

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> list[Tensor]:
        """Each sample's log-probabilities under the present weights."""
        results: dict[int, Tensor] = {}
        for indices, trie in self._micro_batches(samples):
            hidden = self.model.hidden(trie)
            counts = [len(samples[i].logprobs) for i in indices]
            values = torch.empty(sum(counts), device=hidden.device)
            for targets in self._chunks([samples[i] for i in indices], trie):
                values[targets.places] = targets.logprobs(self.model.logits(hidden[targets.nodes]))
            results.update(zip(indices, values.split(counts), strict=True))
        return [results[i] for i in range(len(samples))]

    def _micro_batches(self, samples: list[Sample]) -> Iterator[tuple[list[int], TokenTrie]]:
        # A sample's last token is only ever predicted, so it needs no node.
        inputs = [sample.ids[:-1] for sample in samples]
        for indices in split(inputs, self.micro_batch_tokens, share=self.model.shares):
            yield indices, TokenTrie.merge([inputs[i] for i in indices])

    def _chunks(self, samples: list[Sample], trie: TokenTrie) -> Iterator[Targets]:
        size = max(_LOGITS_AT_ONCE // self.model.vocab_size, 128)
        return chunks(samples, trie, size, self.model.device)

    @contextmanager
    def _recomputing(self, wanted: bool) -> Iterator[None]:
        """Activation checkpointing, for a path that is longer than the budget."""
        module = self.model.module
        if not (wanted and module.supports_gradient_checkpointing):
            yield
            return
        module.gradient_checkpointing_enable({"use_reentrant": False})
        # transformers checkpoints only layers in training mode. Setting the flag on those layers
        # alone, and not on what they contain, leaves dropout off.
        layers = [
            layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)
        ]
        for layer in layers:
            layer.training = True
        try:
            yield
        finally:
            module.eval()
            module.gradient_checkpointing_disable()
            module.disable_input_require_grads()
