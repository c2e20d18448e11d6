"""Hybrids on the tree, in learning and in sampling, against their own code on each path."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from exactness import TOLERANCE, errors, random_tree

from ramet.core.sampling import Sampling
from ramet.engines.local.engine import LocalEngine
from ramet.learner.batch import Batch
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.model.lora import Lora, add_adapter
from ramet.model.model import Model
from ramet.model.recurrent import plan

pytestmark = pytest.mark.parametrize("family", tiny.HYBRIDS)


@pytest.mark.parametrize("budget", [1, 13, 40, 10_000])
def test_the_tree_pass_equals_a_pass_over_each_path(family, budget):
    model = Model(tiny.module(family))
    assert model.shares_prefixes and len(model.hybrid_layers) == 2
    assert max(errors(model, tiny.module(family), random_tree(budget), budget)) < TOLERANCE


@pytest.mark.parametrize("kernels", ["0", "1"])
def test_stretches_longer_than_a_chunk_are_exact(family, kernels, monkeypatch):
    monkeypatch.setenv("RAMET_KERNELS", kernels)
    stem = np.random.default_rng(0).integers(tiny.VOCAB, size=150)
    samples = [replace(s, ids=np.r_[stem, s.ids]) for s in random_tree(1, size=5)]
    assert max(errors(Model(tiny.module(family)), tiny.module(family), samples, 100)) < TOLERANCE


def give_branches_the_wrong_state(monkeypatch, part):
    """A branch goes on from the row before it, which ends its sibling."""
    right = getattr(plan, part)

    def wrong(parents, *others):
        return right(np.where(parents < 0, parents, np.arange(len(parents)) - 1), *others)

    monkeypatch.setattr(plan, part, wrong)


@pytest.mark.parametrize("part", ["Windows", "Stretches"])
def test_a_branch_with_the_wrong_state_fails_that_test_and_the_check(family, part, monkeypatch):
    part = "Windows" if family == "lfm2" else part
    model = Model(tiny.module(family))
    give_branches_the_wrong_state(monkeypatch, part)
    assert min(errors(model, tiny.module(family), random_tree(0), 10_000)) > 100 * TOLERANCE
    assert not Model(tiny.module(family)).shares_prefixes


def test_an_adapter_under_activation_checkpointing_has_the_exact_gradient(family):
    def make():
        adapter = add_adapter(module := tiny.module(family), Lora(rank=2, alpha=4))
        for weight in (w for name, w in module.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
        return module.eval(), None, adapter

    model = Model(*make())
    assert model.shares_prefixes
    assert max(errors(model, make()[0], random_tree(6), 13, checkpointing=True)) < TOLERANCE


@pytest.mark.parametrize("budget", [13, 10_000])
def test_the_learner_computes_as_many_tokens_as_for_a_llama(family, budget):
    def computed(name):
        learner = Learner(Model(tiny.module(name)), micro_batch_tokens=budget)
        learner.backward(Batch(random_tree(2), 1), Objective())
        return learner.tokens_computed

    assert computed(family) == computed("llama") < sum(len(s.ids) for s in random_tree(2))


def sampled(engine, prompts, tokens):
    async def run():
        calls = (engine.sample(p, Sampling(tokens, seed=n)) for n, p in enumerate(prompts))
        return await asyncio.gather(*calls)

    return asyncio.run(run())


@torch.no_grad()
def assert_exact(reference, prompts, replies):
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = reference(input_ids=torch.tensor([prompt + reply.ids]), use_cache=False).logits
        rows = logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        expected = rows[range(len(rows)), reply.ids].tolist()
        assert reply.logprobs == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("batch_tokens", [7, 1000])
def test_over_several_turns_the_sampler_is_exact_and_computes_each_token_once(family, batch_tokens):
    engine = LocalEngine(Model(tiny.module(family)), batch_tokens=batch_tokens)
    reference, system = tiny.module(family), list(range(20))
    prompts = [[*system, task, 5, 6] for task in (30, 31) for _ in range(3)]
    for _ in range(3):
        assert_exact(reference, prompts, replies := sampled(engine, prompts, 5))
        read = [[*prompt, *reply.ids[:-1]] for prompt, reply in zip(prompts, replies, strict=True)]
        prompts = [[*p, *reply.ids, 7, 8] for p, reply in zip(prompts, replies, strict=True)]
    distinct = {tuple(ids[: end + 1]) for ids in read for end in range(len(ids))}
    assert engine.runner.tokens_computed == len(distinct)


def test_a_prompt_that_comes_later_goes_on_from_the_state_at_a_known_fork(family):
    engine, system = LocalEngine(Model(tiny.module(family))), list(range(20))
    sampled(engine, [[*system, 30], [*system, 31]], 1)
    assert_exact(tiny.module(family), later := [[*system, 32, 1]], sampled(engine, later, 1))
    assert engine.runner.tokens_computed == 24


def test_room_is_made_only_for_about_as_many_states_as_are_held(family):
    engine = LocalEngine(Model(tiny.module(family)))
    prompts = [[task, 5] for task in range(12)]
    assert_exact(tiny.module(family), prompts, sampled(engine, prompts, 3))
    states = engine.runner.states
    assert 16 < len(states) < states.table.size <= 1.5 * (len(states) + 1) < states.capacity


@pytest.mark.parametrize("states", [1, 4])
def test_with_room_for_few_states_the_sampler_evicts_and_queues_but_stays_exact(family, states):
    model, reference, rng = Model(tiny.module(family)), tiny.module(family), random.Random(0)
    budget = states * model.state_bytes + 40 * model.kv_bytes
    engine = LocalEngine(model, cache_bytes=budget, batch_tokens=7, max_batch=states + 1)
    runner = engine.runner
    assert runner.states.capacity * model.state_bytes + runner.capacity * model.kv_bytes <= budget
    longest = min(runner.capacity - 4, 20)
    for _ in range(3):
        prompts = [rng.choices(range(2), k=rng.randint(1, longest)) for _ in range(10)]
        assert_exact(reference, prompts, sampled(engine, prompts, 4))
        assert len(runner.states) <= runner.states.capacity and runner.cache.pinned == 0
