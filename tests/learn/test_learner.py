import math

import numpy as np
import pytest
import tiny
import torch

from ramet.learn.batch import Batch, Sample
from ramet.learn.learner import Learner
from ramet.learn.loss import clipped_surrogate
from ramet.learn.optimizer import Optimizer
from ramet.learn.schedule import Schedule
from ramet.learn.targets import Sampled
from ramet.model.model import Model
from ramet.model.trie import TokenTrie


def make_learner(module=None, **options):
    model = Model(module or tiny.module())
    return Learner(model, Optimizer(model.module), **options)


def on_policy(learner, ids, count, advantage):
    blank = Sample(np.array(ids), [0.0] * count, advantage)
    return Sample(blank.ids, learner.logprobs([blank])[0].tolist(), advantage)


def test_temperature_enters_the_log_probability():
    sample = Sample(np.array([1, 0]), [0.0], 1.0, temperature=0.5)
    trie = TokenTrie.merge([sample.ids[:-1]])
    (targets,) = Sampled([sample], [0], trie, torch.device("cpu")).chunks(0, 1, 8)
    logits = targets.as_sampled(torch.tensor([[1.0, 0.0]]))
    assert targets.logprobs(logits).item() == pytest.approx(-0.127, abs=5e-4)


@pytest.mark.parametrize("candidates", [None, [3, 7, 9]])
def test_the_entropy_bonus_and_its_gradient_equal_a_plain_pass(candidates):
    learner, plain = make_learner(entropy_bonus=0.5), tiny.module()
    sample = Sample(np.array([1, 2, 3]), [0.0], 0.0, 2.0, candidates and [candidates])
    loss = learner.backward(Batch([sample, sample], 2))["loss"]
    logits = plain(torch.tensor([[1, 2]])).logits[0, -1][candidates or slice(None)]
    expected = -0.5 * torch.distributions.Categorical(logits=logits / 2).entropy()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for ours, theirs in zip(learner.optimizer.gradients(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs.grad, rtol=1e-3, atol=1e-6)


def test_the_loss_is_a_mean_over_tokens_not_over_micro_batches():
    learner = make_learner(micro_batch_tokens=1)
    samples = [on_policy(learner, [1, 2], 1, -4.0), on_policy(learner, [3, 4, 5, 6], 3, 0.0)]
    assert learner.backward(Batch(samples, 4))["loss"] == pytest.approx(1.0, abs=1e-5)


def test_two_samples_that_are_alike_are_computed_once_and_counted_twice():
    once, twice = make_learner(), make_learner()
    sample = on_policy(once, [1, 2, 3, 4], 2, 1.0)
    assert once.backward(Batch([sample], 4))["tokens_computed"] == 3
    assert twice.backward(Batch([sample, sample], 4))["tokens_computed"] == 3
    for a, b in zip(once.optimizer.gradients(), twice.optimizer.gradients(), strict=True):
        torch.testing.assert_close(2 * a, b)


def test_a_shared_prompt_costs_one_more_forward_pass_however_many_micro_batches_read_it():
    samples = [Sample(np.array([1, 2, 3, 4, n, n, n]), [0.0] * 3, 1.0) for n in range(5, 11)]
    assert make_learner().backward(Batch(samples, 18))["tokens_computed"] == 16
    assert make_learner(micro_batch_tokens=4).backward(Batch(samples, 18))["tokens_computed"] == 20


def test_a_step_moves_probability_toward_the_better_sample():
    learner = make_learner()
    samples = [on_policy(learner, [1, 2, 3], 1, 1.0), on_policy(learner, [1, 2, 4], 1, -1.0)]
    learner.backward(Batch(samples, 2))
    assert learner.step(1e-3) > 0
    better, worse = (value.item() for value in learner.logprobs(samples))
    assert better > samples[0].logprobs[0]
    assert worse < samples[1].logprobs[0]


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    learner = make_learner()
    learner.backward(Batch([on_policy(learner, [1, 2, 3], 1, math.inf)], 1))
    assert learner.step(1e-3) is None
    for ours, fresh in zip(learner.optimizer.masters, tiny.module().parameters(), strict=True):
        assert torch.equal(ours, fresh)


def test_updates_too_small_for_bfloat16_add_up():
    layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(layer.weight)
    optimizer = Optimizer(layer)
    for _ in range(100):
        layer.weight.sum().backward()
        optimizer.step(1e-3)
    assert layer.weight.item() == pytest.approx(0.9, abs=4e-3)


@pytest.mark.parametrize(
    ("ratio", "advantage", "loss"), [(1.5, 2, -2.4), (1.5, -2, 3), (0.5, 2, -1), (0.5, -2, 1.6)]
)
def test_the_clipped_surrogate_follows_its_formula(ratio, advantage, loss):
    value = clipped_surrogate(torch.tensor(ratio).log(), torch.tensor(0.0), advantage, 0.2)
    assert value.item() == pytest.approx(loss)


def test_the_schedule_decays_over_its_last_part_and_stops_inside_its_time():
    schedule, rates = Schedule(4, None), []
    while not schedule.over:
        rates.append(schedule.learning_rate(1.0, 0.5))
        schedule.advance(1.0)
    assert rates == [1.0, 1.0, 1.0, 0.5]

    timed = Schedule(None, 10.0)
    while not timed.over:
        timed.advance(3.0)
    assert timed.seconds == 9.0
