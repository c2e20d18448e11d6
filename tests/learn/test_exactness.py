"""The pass over the trie against a naive pass over each path, on the model's own attention."""

import logging
import random

import numpy as np
import pytest
import tiny
import torch

from ramet.learn.batch import Batch, Sample
from ramet.learn.learner import Learner
from ramet.learn.optimizer import Optimizer
from ramet.model.attention import TreePlan
from ramet.model.model import Model

TOLERANCE = 1e-4


def random_tree(seed, size=14):
    """Samples that branch off earlier ones anywhere, repeat them, or start afresh."""
    rng = random.Random(seed)
    samples, sequences = [], [[]]
    for _ in range(size):
        parent = rng.choice(sequences)
        kept = parent[: rng.choice([len(parent), rng.randint(0, len(parent))])]
        context = rng.choices(range(tiny.VOCAB), k=rng.randint(0 if kept else 1, 6))
        # Few different tokens, so that siblings often begin alike.
        drawn = rng.choices(range(3), k=rng.randint(1, 6))
        sequences.append(kept + context + drawn)
        candidates = None
        if rng.random() < 0.25:
            candidates = [sorted({t, *rng.sample(range(tiny.VOCAB), 4)}) for t in drawn]
        old = [rng.uniform(-4, -3) for _ in drawn]
        temperature = rng.choice([1.0, 1.0, 0.5])
        samples.append(Sample(np.array(sequences[-1]), old, rng.gauss(), temperature, candidates))
    return samples


def naive(module, samples, clip):
    """(log-probabilities, gradient), one path and one token at a time."""
    logprobs, losses = [], []
    for sample in samples:
        logits = module(input_ids=torch.tensor(sample.ids)[None], use_cache=False).logits[0]
        for n, old in enumerate(sample.logprobs):
            at = len(sample.ids) - len(sample.logprobs) + n
            row = logits[at - 1] / sample.temperature
            among = row[sample.candidates[n]] if sample.candidates else row
            logprobs.append(row[sample.ids[at]] - among.logsumexp(0))
            ratio, advantage = (logprobs[-1] - old).exp(), sample.advantage
            losses.append(-min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage))
    torch.stack(losses).mean().backward()
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad for w in module.parameters()]
    return torch.stack(logprobs).detach(), gradients


def errors(model, reference, samples, budget):
    """The worst relative error of a log-probability, and of a weight's gradient."""
    learner = Learner(model, Optimizer(model.module), micro_batch_tokens=budget, clip=0.8)
    logprobs = torch.cat(learner.logprobs(samples))
    learner.backward(Batch(samples, len(logprobs)))
    expected, gradients = naive(reference, samples, learner.clip)
    # Some gradients, such as a key bias's, are zero but for rounding.
    floor = 1e-2 * max(gradient.norm() for gradient in gradients)
    pairs = zip(learner.optimizer.gradients(), gradients, strict=True)
    return (
        float(((logprobs - expected).abs() / expected.abs().clamp(min=0.1)).max()),
        max(float((ours - theirs).norm() / max(theirs.norm(), floor)) for ours, theirs in pairs),
    )


@pytest.mark.parametrize("budget", [1, 13, 40, 10_000])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_tree_pass_equals_a_pass_over_each_path(family, budget):
    model = Model(tiny.module(family).train())
    assert model.shares
    assert max(errors(model, tiny.module(family), random_tree(budget), budget)) < TOLERANCE


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_same_comparison_fails_under_a_plain_causal_mask(family, monkeypatch):
    model = Model(tiny.module(family))
    monkeypatch.setattr(TreePlan, "_visible", staticmethod(lambda trie, query, key: key <= query))
    assert min(errors(model, tiny.module(family), random_tree(0), 10_000)) > 100 * TOLERANCE


def test_a_large_tree_with_many_blocks_is_exact():
    samples = random_tree(1, size=120)
    assert max(errors(Model(tiny.module()), tiny.module(), samples, 10_000)) < TOLERANCE


def test_attention_sinks_are_exact():
    def make():
        sizes = {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1}
        return tiny.module("gpt_oss", sliding_window=5, max_position_embeddings=131072, **sizes)

    model = Model(make())
    assert model.shares
    assert max(errors(model, make(), random_tree(2), 40)) < TOLERANCE


def test_a_recurrent_model_falls_back_to_flat_sequences_with_a_notice(caplog):
    with caplog.at_level(logging.WARNING, "ramet"):
        model = Model(tiny.recurrent())
    assert not model.shares
    assert "cannot share prefixes" in caplog.text
    assert max(errors(model, tiny.recurrent(), random_tree(3), 40)) < TOLERANCE


def test_the_check_at_load_catches_a_wrong_tree_pass(monkeypatch):
    monkeypatch.setattr(TreePlan, "_visible", staticmethod(lambda trie, query, key: key <= query))
    model = Model(tiny.module())
    assert not model.shares
    assert max(errors(model, tiny.module(), random_tree(4), 40)) < TOLERANCE
