"""The Triton kernels within whole models, against a naive pass on the CPU."""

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
from ramet.engines.local.hybrid_runner import HybridRunner
from ramet.engines.local.runner import Stream, TrieRunner
from ramet.model.device import Device, triton_kernels
from ramet.model.kernels.interface import AttentionShape
from ramet.model.model import Model
from ramet.model.softmax import Softmax

seats = pytest.importorskip("ramet.engines.local.seats")
graph_runner = pytest.importorskip("ramet.engines.local.graph_runner")
attention = pytest.importorskip("ramet.model.kernels.gpu.attention")

on_gpu = pytest.mark.cuda


def families(*everywhere):
    return [pytest.param(f, marks=() if f in everywhere else on_gpu) for f in tiny.FAMILIES]


@pytest.mark.parametrize("budget", [40, pytest.param(3, marks=on_gpu)])
@pytest.mark.parametrize("family", families("qwen3", "gemma2"))
def test_the_gradient_equals_a_pass_over_each_path(device, no_fallback, family, budget):
    model = Model(tiny.module(family).to(device))
    assert model.attends_in_kernels
    assert max(errors(model, tiny.module(family), random_tree(budget), budget)) < TOLERANCE


@on_gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(9, 3, 64), (7, 1, 128), (2, 2, 256), (4, 2, 80)]
)
def test_a_large_tree_with_real_heads(device, no_fallback, heads, kv_heads, dim, checkpointing):
    def make():
        sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": dim}
        return tiny.module("qwen3", **sizes)

    model, samples = Model(make().to(device)), random_tree(1, size=150)
    assert max(errors(model, make(), samples, 400, checkpointing)) < TOLERANCE
    assert_samples_exactly(LocalEngine(model), make(), 40, 30)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=on_gpu)])
@pytest.mark.parametrize("shape", [(1, 3, 24), (2, 1, 64, True, True)])
def test_each_kernel_passes_its_check_in_a_narrow_format(device, no_fallback, dtype, shape):
    kernels = Device.named(device).kernels(dtype)
    assert kernels.attends(AttentionShape(*shape))
    assert all(kernels.supports(name, 48) for name in ("normalize", "swiglu", "rotate"))


@pytest.mark.parametrize("width", [1, 257, 9001])
def test_the_softmax(device, no_fallback, width):
    logits = torch.randn(3, width, generator=torch.manual_seed(0)) * torch.tensor([[0], [3], [40]])
    logits[:, 1::3] = -torch.inf
    found, probabilities = Softmax(logits.to(device)), logits.double().softmax(-1)
    close = {"rtol": 1e-5, "atol": 3e-6, "check_dtype": False, "check_device": False}
    entropies = torch.special.entr(probabilities).sum(-1)
    torch.testing.assert_close(found.entropies.cpu(), entropies, **close)
    scaled = found.scaled(torch.full([3], -2.0).to(device))
    torch.testing.assert_close(scaled.cpu(), -2 * probabilities, **close)
    logits[0, 0], logits[1, -1] = torch.inf, torch.nan
    assert Softmax(logits.to(device)).entropies.isfinite().tolist() == [False, False, True]


def assert_samples_exactly(engine, plain, count, longest, **settings):
    """Requests share beginnings, repeat each other, and end at different times."""
    rng = random.Random(count)
    prompts = [rng.choices(range(2), k=rng.randint(1, 9)) for _ in range(count)]
    params = [Sampling(rng.randint(1, longest), seed=n % 5, **settings) for n in range(count)]
    assert_replies_are_exact(engine, plain, prompts, params)


def assert_replies_are_exact(engine, plain, prompts, params):
    async def run():
        return await asyncio.gather(*map(engine.sample, prompts, params))

    for prompt, out in zip(prompts, replies := asyncio.run(run()), strict=True):
        ids = torch.tensor([prompt + out.ids])
        logits = plain(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        for row, ids in zip(logits.detach(), out.candidates or (), strict=False):
            assert ids == sorted(row.topk(len(ids)).indices.tolist())
            row[np.setdiff1d(range(len(row)), ids)] = -torch.inf
        expected = logits.log_softmax(-1)[range(len(out.ids)), out.ids]
        assert out.logprobs == pytest.approx(expected.tolist(), abs=TOLERANCE)
    assert engine.runner.cache.pinned == 0
    return replies


@pytest.mark.parametrize("family", families("gemma2"))
def test_decoding_equals_a_plain_pass(device, no_fallback, family):
    engine = LocalEngine(Model(tiny.module(family).to(device)), batch_tokens=9)
    assert engine.runner.records
    assert_samples_exactly(engine, tiny.module(family), 11, 5)


@pytest.mark.parametrize("count", [24, pytest.param(400, marks=on_gpu)])
def test_decoding_while_the_cache_grows_and_evicts(device, no_fallback, monkeypatch, count):
    monkeypatch.setattr(seats, "_FIRST_ROOM", 8)
    monkeypatch.setattr("ramet.engines.local.kv_cache.LEAST_SLOTS", 1)
    model = Model(tiny.module(num_hidden_layers=1).to(device))
    engine = LocalEngine(model, cache_bytes=3 * count * model.kv_bytes, max_batch=count // 2)
    assert_samples_exactly(engine, tiny.module(num_hidden_layers=1), count, 8, top_p=0.9)
    assert engine.runner.seats.room > 8

    new = tiny.module(num_hidden_layers=1, seed=1)
    asyncio.run(engine.update(new.state_dict(), 1))
    assert_samples_exactly(engine, new, count // 6, 3)


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_a_hybrid_decodes_exactly_and_its_next_turn_goes_on_from_the_last_state(
    device, caplog, family
):
    engine, plain = LocalEngine(Model(tiny.module(family).to(device))), tiny.module(family)
    assert isinstance(engine.runner, graph_runner.GraphRunner) and "failed" not in caplog.text
    prompts = [[1, 2, 3, task] for task in (4, 4, 5)]
    for _ in range(2):
        replies = assert_replies_are_exact(
            engine, plain, prompts, [Sampling(3, seed=n) for n in range(3)]
        )
        read = [[*prompt, *out.ids[:-1]] for prompt, out in zip(prompts, replies, strict=True)]
        prompts = [[*prompt, *out.ids, 6] for prompt, out in zip(prompts, replies, strict=True)]
    # Two seats that hold the same tokens are counted twice.
    distinct = {tuple(ids[: end + 1]) for ids in read for end in range(len(ids))}
    assert len(distinct) <= engine.runner.tokens_computed <= len(distinct) + 4
    # A prompt that ends where a reply did needs no pass at all.
    before = engine.runner.tokens_computed
    assert_replies_are_exact(engine, plain, read, [Sampling(1)] * 3)
    assert engine.runner.tokens_computed == before


@pytest.mark.parametrize(
    ("family", "count", "states"),
    [
        ("lfm2", 14, 3),
        *(pytest.param(f, 200, n, marks=on_gpu) for f in tiny.HYBRIDS for n in (1, 5, 70)),
    ],
)
def test_a_hybrid_decodes_while_its_states_grow_and_are_evicted(
    device, monkeypatch, family, count, states
):
    from ramet.engines.local.hybrid_graph_runner import HybridGraphRunner

    monkeypatch.setattr("ramet.engines.local.state_cache._FIRST_ROWS", 2)
    engine = LocalEngine(model := Model(tiny.module(family).to(device)))
    engine.runner = HybridGraphRunner(model, 16 + 8 * states, 7, 128, states)
    assert_samples_exactly(engine, tiny.module(family), count, 6)
    assert engine.runner.states.table.size <= states + 1

    new = tiny.module(family, seed=1)
    asyncio.run(engine.update(new.state_dict(), 1))
    assert_samples_exactly(engine, new, count // 6, 3)


def test_a_slot_that_decoding_takes_over_loses_its_earlier_state(device):
    from ramet.engines.local.hybrid_graph_runner import HybridGraphRunner

    engine, plain = LocalEngine(model := Model(tiny.module("lfm2").to(device))), tiny.module("lfm2")
    engine.runner = HybridGraphRunner(model, 6, 6, 8)
    assert_replies_are_exact(engine, plain, [[1, 2]], [Sampling(2)])
    (out,) = assert_replies_are_exact(engine, plain, [[3, 4]], [Sampling(5)])
    for length in (2, 3):
        assert_replies_are_exact(engine, plain, [[3, 4, *out.ids[:length]]], [Sampling(1)])


@on_gpu
def test_long_replies_outgrow_the_first_graphs(device, no_fallback):
    def make():
        return tiny.module(max_position_embeddings=4096, initializer_range=0.1)

    engine = LocalEngine(Model(make().to(device)))
    assert_samples_exactly(engine, make(), 20, 3000)
    assert engine.runner.seats.room > seats._FIRST_ROOM


def test_a_layer_that_reads_to_the_host_is_decoded_without_a_graph(device, caplog):
    module = tiny.module(num_hidden_layers=1).to(device)
    module.model.norm.register_forward_hook(lambda _, __, out: out * bool(out.isfinite().all()))
    engine = LocalEngine(Model(module))
    assert engine.runner.records is False and caplog.text.count("CUDA graph") == 1
    assert_samples_exactly(engine, tiny.module(num_hidden_layers=1), 2, 3)


def test_a_wrong_backward_kernel_is_caught_at_load(device, monkeypatch, caplog):
    right = attention.Attend.backward

    def wrong(ctx, gradient):
        *others, at_values = right(ctx, gradient)
        return *others, 1.1 * at_values

    monkeypatch.setattr(attention.Attend, "backward", staticmethod(wrong))
    triton_kernels.cache_clear()
    model = Model(tiny.module().to(device))
    assert model.shares_prefixes and caplog.text.count("the attention kernel, which failed") == 1
    assert max(errors(model, tiny.module(), random_tree(0, 5), 40)) < TOLERANCE
    assert type(LocalEngine(model).runner) is TrieRunner
    triton_kernels.cache_clear()


def test_a_wrong_decoding_plan_is_caught_at_load(device, monkeypatch, caplog):
    right = seats.Seats._rewrite

    def all_see_all(self, block):
        right(self, block)
        self._entries[block, :, 1] = 255

    monkeypatch.setattr(seats.Seats, "_rewrite", all_see_all)
    engine = LocalEngine(Model(tiny.module(num_hidden_layers=1).to(device)))
    assert type(engine.runner) is TrieRunner and "the decoding kernel failed" in caplog.text


def test_a_hybrids_states_that_are_not_found_are_caught_at_load(device, monkeypatch, caplog):
    from ramet.model.kernels.gpu.states import StepPlan

    right = StepPlan.convolve
    monkeypatch.setattr(
        StepPlan, "convolve", lambda self, *a: right(replace(self, rows=0 * self.rows), *a)
    )
    engine = LocalEngine(Model(tiny.module("lfm2").to(device)))
    assert type(engine.runner) is HybridRunner and "the decoding kernel failed" in caplog.text


def test_a_prefix_that_a_block_shares_is_listed_once(device):
    model = Model(tiny.module(num_hidden_layers=1).to(device))
    runner = graph_runner.GraphRunner(model, 999, 999, 8)
    streams = [Stream([*range(30), n], 40) for n in range(8)]
    assert all(map(runner.admit, streams))
    with torch.inference_mode():
        runner.step(streams)
        for stream in streams:
            stream.tokens.append(1)
        _, plan = runner.seats.plan(runner.plan())
    assert plan.lengths.tolist() == [30 + 8 + 8]
