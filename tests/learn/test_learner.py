import gc
import math
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.learner.optimizer import Optimizer
from ramet.learner.reference import Reference, adapted
from ramet.learner.schedule import Progress, Schedule
from ramet.learner.targets import Sampled
from ramet.model.device import Device
from ramet.model.lora import Lora, add_adapter
from ramet.model.model import Model
from ramet.model.trie import TokenTrie

PLAIN = Objective()


def make_learner(module=None, **options):
    model = Model(module or tiny.module())
    return Learner(model, **options), Optimizer({"policy": (model.module, 1e-3)})


def on_policy(learner, ids, count, advantage):
    blank = Sample(np.array(ids), [0.0] * count)
    return Sample(blank.ids, learner.logprobs([blank]).tolist(), advantage)


def test_temperature_enters_the_log_probability():
    sample = Sample(np.array([1, 0]), [0.0], 1.0, temperature=0.5)
    trie = TokenTrie.merge([sample.ids[:-1]])
    (targets,) = Sampled([sample], [0], trie, Device.named("cpu"), None).chunks(0, 1, 8)
    logits = targets.as_sampled(torch.tensor([[1.0, 0.0]]))
    assert targets.logprobs(logits).item() == pytest.approx(-0.127, abs=5e-4)


@pytest.mark.parametrize("candidates", [None, [3, 7, 9]])
def test_the_entropy_bonus_and_its_gradient_equal_a_plain_pass(candidates):
    (learner, optimizer), plain = make_learner(), tiny.module()
    sample = Sample(np.array([1, 2, 3]), [0.0], 0.0, 2.0, candidates and [candidates])
    loss = learner.backward(Batch([sample, sample], 2), Objective(entropy_bonus=0.5))["loss"]
    logits = plain(torch.tensor([[1, 2]])).logits[0, -1][candidates or slice(None)]
    expected = -0.5 * torch.distributions.Categorical(logits=logits / 2).entropy()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-4)
    for ours, theirs in zip(optimizer.gradients(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs.grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("average", "loss"), [("token", 1), ("sequence", 2), ("constant", 0.4)])
def test_the_loss_is_averaged_over_the_batch_not_over_micro_batches(average, loss):
    learner, _ = make_learner(micro_batch_tokens=1)
    samples = [on_policy(learner, [1, 2], 1, -4.0), on_policy(learner, [3, 4, 5, 6], 3, 0.0)]
    metrics = learner.backward(Batch(samples, 4), Objective(average=average, constant=5))
    assert metrics["loss"] == pytest.approx(loss, abs=1e-5)


def test_a_sampler_that_differs_is_corrected_by_a_capped_weight():
    learner, _ = make_learner()
    ids = np.array([1, 2, 3])
    own = learner.logprobs([Sample(ids, [0.0] * 2)]).numpy()
    sample = Sample(ids, list(own - np.log([0.5, 10])), 1.0)
    metrics = learner.backward(Batch([sample], 2), Objective(importance_cap=2.0))
    assert (metrics["loss"], metrics["clip_share"]) == pytest.approx((-(0.5 + 2) / 2, 0), abs=1e-5)
    metrics = learner.backward(Batch([sample], 2), PLAIN)
    assert (metrics["loss"], metrics["clip_share"]) == pytest.approx((-0.85, 0.5), abs=1e-5)


def test_two_samples_that_are_alike_are_computed_once_and_counted_twice():
    (once, first), (twice, second) = make_learner(), make_learner()
    sample = on_policy(make_learner()[0], [1, 2, 3, 4], 2, 1.0)
    once.backward(Batch([sample], 4), PLAIN)
    twice.backward(Batch([sample, sample], 4), PLAIN)
    assert once.tokens_computed == twice.tokens_computed == 3
    for a, b in zip(first.gradients(), second.gradients(), strict=True):
        torch.testing.assert_close(2 * a, b)


@pytest.mark.parametrize(("budget", "computed"), [(100, 16), (4, 20)])
def test_a_shared_prompt_costs_one_more_pass_however_many_micro_batches_read_it(budget, computed):
    samples = [Sample(np.array([1, 2, 3, 4, n, n, n]), [0.0] * 3, 1.0) for n in range(5, 11)]
    learner, _ = make_learner(micro_batch_tokens=budget)
    learner.backward(Batch(samples, 18), PLAIN)
    assert learner.tokens_computed == computed


def test_a_step_moves_probability_toward_the_better_sample_and_the_reference_stays():
    learner, optimizer = make_learner()
    reference = Reference(learner.model.module)
    samples = [on_policy(learner, [1, 2, 3], 1, 1.0), on_policy(learner, [1, 2, 4], 1, -1.0)]
    before = learner.logprobs(samples)
    learner.backward(Batch(samples, 2), PLAIN)
    assert optimizer.step()["policy"] > 0
    with reference.in_place():
        assert torch.equal(learner.logprobs(samples), before)
    better, worse = learner.logprobs(samples) - before
    assert better > 0 > worse


def test_an_adapters_dropout_is_on_in_the_gradients_pass_alone():
    adapter = add_adapter(module := tiny.module(), Lora(rank=2, alpha=4, dropout=0.5))
    for weight in (w for w in module.parameters() if w.requires_grad):
        torch.nn.init.normal_(weight, std=0.3)
    learner = Learner(Model(module, adapter=adapter))
    sample = on_policy(learner, [1, 2, 3], 2, 1.0)
    assert learner.backward(Batch([sample], 2), PLAIN)["logprob_gap"] > 0.01
    assert learner.logprobs([sample]).tolist() == sample.logprobs


def test_a_gradient_that_is_not_finite_never_reaches_the_weights():
    learner, optimizer = make_learner()
    learner.backward(Batch([on_policy(learner, [1, 2, 3], 1, math.inf)], 1), PLAIN)
    assert optimizer.step() is None
    pairs = zip(learner.model.module.parameters(), tiny.module().parameters(), strict=True)
    assert all(torch.equal(ours, fresh) for ours, fresh in pairs)
    assert not any(gradient.any() for gradient in optimizer.gradients())


def test_updates_too_small_for_bfloat16_add_up():
    layer = torch.nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    torch.nn.init.ones_(layer.weight)
    optimizer = Optimizer({"layer": (layer, 1e-3)})
    for _ in range(100):
        layer.weight.sum().backward()
        optimizer.step()
    assert layer.weight.item() == pytest.approx(0.9, abs=4e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_that_train_are_no_longer_mapped_from_their_file(tmp_path, dtype):
    (saved := tiny.module().to(dtype)).save_pretrained(tmp_path)
    module, maps = type(saved).from_pretrained(tmp_path, dtype=dtype), Path("/proc/self/maps")
    assert str(tmp_path) in maps.read_text()
    Optimizer({"policy": (module, 1e-3)})
    gc.collect()
    assert str(tmp_path) not in maps.read_text()
    assert all(map(torch.equal, module.parameters(), saved.parameters()))


@pytest.mark.parametrize(("kl", "weight"), [(9, 1.02), (0.11, 1.01), (0, 0.98), (math.nan, 1)])
def test_the_kl_controller_follows_its_formula(kl, weight):
    assert adapted(1.0, kl, target=0.1, episodes=10, horizon=100) == pytest.approx(weight)


def rates(schedule):
    at, shares = Progress(), []
    while not schedule.ending(at):
        shares.append(schedule.rate(at))
        at.advance(seconds=3.0, tokens=10, tasks=2)
    return shares


def test_the_schedule_warms_up_decays_and_ends_at_its_first_limit():
    assert rates(Schedule(steps=4, decay=0.5)) == [1, 1, 1, 0.5]
    assert rates(Schedule(steps=4, warmup=3)) == pytest.approx([1 / 3, 2 / 3, 1, 1])
    assert rates(Schedule(steps=3, decay=1, shape="cosine")) == pytest.approx([1, 0.75, 0.25])
    assert len(rates(Schedule(seconds=10))) == 3
    slow_start = Progress(step=4, seconds=8, recent=[5, 1, 1, 1])
    assert [Schedule(seconds=s).ending(slow_start) for s in (10, 9)] == [None, "time limit"]
    assert len(rates(Schedule(steps=9, tokens=41))) == 5
    assert len(rates(Schedule(steps=9, tasks=4))) == 2


def test_a_path_of_16000_tokens_needs_no_mask_of_its_square():
    sizes = []

    class Measured(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if isinstance(result := op(*args, **kwargs or {}), torch.Tensor):
                sizes.append(result.numel())
            return result

    learner = Learner(Model(tiny.module(num_hidden_layers=1)), micro_batch_tokens=500)
    sample = Sample(np.arange(16_000) % tiny.VOCAB, [-3.0] * 4, 1.0)
    with Measured():
        learner.backward(Batch([sample], 4), Objective())
    assert max(sizes) <= 2048 * 16_000 and learner.model.module.lm_head.weight.grad.norm() > 0
