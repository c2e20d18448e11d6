"""One forward and backward pass over the token trie, in micro-batches under a token budget."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ramet.learn.batch import Batch, Sample
from ramet.learn.loss import clipped_surrogate
from ramet.learn.optimizer import Optimizer
from ramet.learn.targets import Sampled, Targets
from ramet.model.model import Model
from ramet.model.passes import Pass, passes
from ramet.model.trie import TokenTrie, split

_LOGITS_AT_ONCE = 2**24
_PASSES_A_TRIE = 16
"""A larger trie is split, so that the keys held between its passes stay small beside one pass."""


class Learner:
    def __init__(
        self,
        model: Model,
        optimizer: Optimizer,
        *,
        micro_batch_tokens: int = 1024,
        clip: float = 0.2,
        entropy_bonus: float = 0.0,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.micro_batch_tokens, self.clip = micro_batch_tokens, clip
        self.entropy_bonus = entropy_bonus

    def backward(self, batch: Batch) -> dict[str, float | None]:
        """Add the gradient of the batch's mean token loss. It does not depend on the budget."""
        loss = gap = 0.0
        computed = 0
        for run, chunks in self._passes(batch.samples):
            # Each chunk of logits is differentiated at once, so that only one is ever held.
            gradient = torch.zeros_like(run.hidden)
            for targets in chunks:
                rows = run.hidden.detach()[targets.nodes].requires_grad_()
                logits = targets.as_sampled(self.model.logits(rows))
                logprobs = targets.logprobs(logits)
                losses = clipped_surrogate(logprobs, targets.old, targets.advantages, self.clip)
                if self.entropy_bonus:
                    losses = losses - self.entropy_bonus * targets.entropies(logits)
                del logits
                (share := losses.sum() / batch.tokens).backward()
                assert rows.grad is not None
                gradient.index_add_(0, targets.nodes, rows.grad)
                loss += float(share.detach())
                gap += float((logprobs.detach() - targets.old).abs().sum())
            run.backward(gradient)
            computed += run.tokens_computed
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
        counts = [len(sample.logprobs) for sample in samples]
        values = torch.empty(sum(counts), device=self.model.device)
        for run, chunks in self._passes(samples):
            for targets in chunks:
                logits = self.model.logits(run.hidden[targets.nodes])
                values[targets.places] = targets.logprobs(targets.as_sampled(logits))
        return list(values.split(counts))

    def _passes(self, samples: list[Sample]) -> Iterator[tuple[Pass, Iterator[Targets]]]:
        model, budget = self.model, self.micro_batch_tokens
        rows = max(_LOGITS_AT_ONCE // model.vocab_size, 128)
        # A sample's last token is only ever predicted, so it needs no node.
        inputs = [sample.ids[:-1] for sample in samples]
        size = max(budget * _PASSES_A_TRIE, 2 * max(map(len, inputs), default=0))
        for indices in split(inputs, size, share=model.shares):
            trie = TokenTrie.merge([inputs[i] for i in indices])
            sampled = Sampled(samples, indices, trie, model.device)
            for run in passes(model, trie, budget):
                yield run, sampled.chunks(run.start, run.start + len(run.hidden), rows)
