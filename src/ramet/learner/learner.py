"""Forward and backward passes over the token trie, in micro-batches under a token budget."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ramet.core.timing import timed
from ramet.learner.batch import Batch, Sample
from ramet.learner.objective import Objective, Terms
from ramet.learner.targets import Sampled, Targets
from ramet.model.footprint import logit_rows
from ramet.model.model import Model
from ramet.model.passes import Pass, Prefix, passes, split_into_tries
from ramet.model.value import Critic

_Reader = Callable[[Tensor, Targets], Tensor]
"""From the hidden states of a chunk's rows to a loss, or to a number for each of its tokens."""


class Learner:
    def __init__(
        self,
        model: Model,
        critic: Critic | None = None,
        *,
        micro_batch_tokens: int = 1024,
        logits_at_once: int = 2**24,
        checkpointing: bool = False,
    ) -> None:
        self.model, self.critic = model, critic
        self.micro_batch_tokens, self.checkpointing = micro_batch_tokens, checkpointing
        self.logits_at_once = logits_at_once
        self.largest_pass = 0
        """In tokens, among those begun so far."""
        self.tokens_computed = 0
        """In all passes so far, with a gradient or without."""
        self.tokens_reused = 0
        """Those among them whose wide matmuls were the sampler's."""

    def backward(
        self,
        batch: Batch,
        objective: Objective,
        old_logprobs: Tensor | None = None,
        *,
        moved: bool = False,
    ) -> dict[str, float]:
        """Add the objective's gradient to the weights'. It does not depend on the budget.

        `old_logprobs` are from before the step's first update, and `moved` says that there has
        been one since.
        """
        current_logprobs = (
            self.logprobs(batch.samples)
            if objective.needs_current_logprobs(old_logprobs is not None, moved)
            else old_logprobs
        )
        return self.forward_backward(batch, objective, old_logprobs, current_logprobs).metrics()

    def forward_backward(
        self,
        batch: Batch,
        objective: Objective,
        old_logprobs: Tensor | None,
        current_logprobs: Tensor | None,
        seed: int = 0,
    ) -> Terms:
        """Add the objective's gradient to the weights'. The `seed` is for LoRA's dropout."""
        terms = Terms(objective, batch, self.model.device, old_logprobs, current_logprobs)
        readers: dict[Model, list[_Reader]] = {self.model: [partial(self._policy_loss, terms)]}
        if self.critic and objective.value_weight:
            readers.setdefault(self.critic.model, []).append(partial(self._value_loss, terms))
        # A ratio against the learner's own earlier pass needs that pass's rounding.
        reuse = old_logprobs is None and current_logprobs is None
        with self.model.hardware.forked_rng():
            torch.manual_seed(seed)
            for model, own in readers.items():
                with model.dropout():
                    self._differentiate(model, batch.samples, own, reuse)
        return terms

    def logprobs(self, samples: list[Sample]) -> Tensor:
        """Those of the sampled tokens under the present weights, sample after sample."""
        return self._logprobs(samples, None)

    def values(self, samples: list[Sample]) -> Tensor:
        """The critic's value of the state before each sampled token."""
        critic = self.critic
        assert critic
        samples = [replace(sample, constraint=None) for sample in samples]
        return self._read(critic.model, samples, lambda rows, t: critic(rows)[t.rows], reuse=True)

    def _logprobs(self, samples: list[Sample], prefix: Prefix | None) -> Tensor:
        def reader(rows: Tensor, targets: Targets) -> Tensor:
            return targets.logprobs(self._logits(rows, targets))

        return self._read(self.model, samples, reader, prefix=prefix)

    def _policy_loss(self, terms: Terms, rows: Tensor, targets: Targets) -> Tensor:
        logits = self._logits(rows, targets)
        loss = terms.policy(targets.places, targets.logprobs(logits))
        if terms.objective.entropy_bonus:
            loss = loss + terms.entropy(targets.places, targets.entropies(logits))
        return loss

    def _value_loss(self, terms: Terms, rows: Tensor, targets: Targets) -> Tensor:
        assert self.critic
        return terms.value(targets.places, self.critic(rows)[targets.rows])

    def _logits(self, rows: Tensor, targets: Targets) -> Tensor:
        return targets.as_sampled(self.model.logits(rows))

    def _differentiate(
        self, model: Model, samples: list[Sample], losses: list[_Reader], reuse: bool
    ) -> None:
        for run, chunks in self._passes(model, samples, reuse):
            # Each chunk of logits is differentiated at once, so that only one is ever held.
            gradient = torch.zeros_like(run.hidden)
            with timed("learning: logits and loss, both ways"):
                for targets in chunks:
                    rows = run.hidden.detach()[targets.nodes].requires_grad_()
                    torch.autograd.backward([loss(rows, targets) for loss in losses])
                    assert rows.grad is not None
                    gradient.index_add_(0, targets.nodes, rows.grad)
            with timed("learning: layers, backward"):
                run.backward(gradient)

    @torch.no_grad()
    def _read(
        self,
        model: Model,
        samples: list[Sample],
        reader: _Reader,
        reuse: bool = False,
        prefix: Prefix | None = None,
    ) -> Tensor:
        numbers = torch.empty(sum(len(sample.logprobs) for sample in samples), device=model.device)
        for run, chunks in self._passes(model, samples, reuse, prefix):
            for targets in chunks:
                numbers[targets.places] = reader(run.hidden[targets.nodes], targets)
        return numbers

    def _passes(
        self, model: Model, samples: list[Sample], reuse: bool, prefix: Prefix | None = None
    ) -> Iterator[tuple[Pass, Iterator[Targets]]]:
        budget = self.micro_batch_tokens
        rows = logit_rows(self.logits_at_once, model.vocab_size)
        # A sample's last token is only ever predicted, so it needs no node.
        inputs = {n: sample.ids[:-1] for n, sample in enumerate(samples) if len(sample.ids) > 1}
        for indices, trie in split_into_tries(inputs, budget, share=model.shares_prefixes):
            sampled = Sampled(samples, indices, trie, model.hardware, self.model.vocabulary)
            self.largest_pass = max(self.largest_pass, min(len(trie), budget))
            for run in passes(
                model,
                trie,
                budget,
                checkpointing=self.checkpointing,
                reuse=reuse,
                prefix=prefix,
                first_read=int(sampled.nodes.min()),
            ):
                self.tokens_computed += run.tokens_computed
                self.tokens_reused += run.tokens_reused
                yield run, sampled.chunks(run.start, run.start + len(run.hidden), rows)
        model.finish()
