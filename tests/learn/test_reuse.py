"""The gradient from the sampler's kept matmuls, against a naive pass that forms them all."""

import asyncio

import numpy as np
import peft
import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

from ramet.core.sampling import Sampling
from ramet.engines.local.engine import LocalEngine
from ramet.learner.batch import Batch, Sample
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.learner.optimizer import Optimizer
from ramet.model.device import kernels_for
from ramet.model.lora import Lora, add_adapter
from ramet.model.model import Model
from ramet.model.passes import passes
from ramet.model.trie import TokenTrie

TOKEN = 2 * (32 + 16 + 16 + 48 + 48 + 32) * 4
"""The bytes that are kept for one token of the tiny Llama."""


def sampled(module, size=2**20, slots=999):
    """Two turns each of nine episodes on three prompts, which share a beginning."""
    model = Model(module)
    model.activations.reserve(module, size)
    engine = LocalEngine(model, cache_bytes=slots * model.kv_bytes, batch_tokens=8)

    async def episode(seed):
        ids, samples = [*range(9), seed % 3, 7], []
        for turn in range(2):
            out = await engine.sample(ids, Sampling(max_new_tokens=5, seed=2 * seed + turn))
            samples.append(Sample(np.array(ids + out.ids), out.logprobs, seed - 3.5 + turn))
            ids = [*ids, *out.ids, 1, 2]
        return samples

    async def play():
        return await asyncio.gather(*map(episode, range(9)))

    return model, Batch([sample for turns in asyncio.run(play()) for sample in turns], 90)


def naive(plain, batch):
    for sample in batch.samples:
        ids = torch.tensor(sample.ids)
        logprobs = plain(input_ids=ids[None, :-1]).logits[0, -5:].log_softmax(-1)
        (-sample.advantage * logprobs[range(5), ids[-5:]].sum() / batch.tokens).backward()
    return [weight.grad for weight in plain.parameters() if weight.requires_grad]


def error(model, batch, plain, **options):
    """The worst relative error of a weight's gradient."""
    Learner(model, **options).backward(batch, Objective())
    found = [weight.grad for weight in model.module.parameters() if weight.requires_grad]
    pairs = list(zip(found, naive(plain, batch), strict=True))
    floor = 1e-2 * max(theirs.norm() for _, theirs in pairs)
    return max(float((ours - theirs).norm() / max(theirs.norm(), floor)) for ours, theirs in pairs)


@pytest.mark.parametrize("budget", [13, 10_000])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_gradient_is_exact(family, budget):
    model, batch = sampled(tiny.module(family))
    assert error(model, batch, tiny.module(family), micro_batch_tokens=budget) < 1e-4


@pytest.mark.parametrize("slots", [30, 999])
@pytest.mark.parametrize("tokens", [0, 20, 70, 100])
def test_it_is_exact_when_the_tables_fill_up_and_the_cache_evicts(tokens, slots):
    model, batch = sampled(tiny.module(), tokens * TOKEN, slots)
    assert model.activations.capacity == tokens
    assert error(model, batch, tiny.module(), micro_batch_tokens=40) < 1e-4


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("targets", [None, (), ["up_proj"]])
def test_it_is_exact_with_an_adapter_and_with_checkpointing(targets, checkpointing):
    def make():
        module = tiny.module()
        if targets is not None:
            add_adapter(module, Lora(2, 4, targets))
        for weight in (w for name, w in module.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
        return module.eval()

    model, batch = sampled(make())
    assert error(model, batch, make(), micro_batch_tokens=40, checkpointing=checkpointing) < 1e-4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize("onednn", [False, True])
def test_it_is_exact_through_either_library(onednn, monkeypatch):
    monkeypatch.setattr("ramet.model.patches.matmul._on_amd", lambda: False)
    monkeypatch.setattr("ramet.model.patches.matmul._onednn_pays", lambda: onednn)
    model, batch = sampled(tiny.module())
    assert error(model, batch, tiny.module(), micro_batch_tokens=40) < 1e-4


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")
@pytest.mark.parametrize(
    ("dtype", "onednn"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
)
def test_an_adapter_reaches_the_optimizer_through_either_library(dtype, onednn, monkeypatch):
    def make():
        add_adapter(module := tiny.module(), Lora(2, 4))
        for weight in (w for name, w in module.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
        return module.eval().to(dtype)

    monkeypatch.setattr("ramet.model.patches.matmul._on_amd", lambda: False)
    monkeypatch.setattr("ramet.model.patches.matmul._onednn_pays", lambda: onednn)
    model, batch = sampled(make())
    optimizer = Optimizer({"policy": (model.module, 0.0)})
    Learner(model, micro_batch_tokens=40).backward(batch, Objective())
    ours, theirs = (
        torch.cat([part.flatten() for part in parts])
        for parts in (optimizer.gradients(), naive(make().float(), batch))
    )
    assert (ours - theirs).norm() < (1e-4 if dtype == torch.float32 else 0.1) * theirs.norm()


def test_in_bfloat16_every_pass_reaches_the_float32_masters():
    model, batch = sampled(tiny.module().bfloat16())
    optimizer = Optimizer({"policy": (model.module, 0.0)})
    (learner := Learner(model, micro_batch_tokens=40)).backward(batch, Objective())
    assert learner.tokens_reused > 100
    expected = naive(tiny.module().bfloat16().float(), batch)
    for ours, theirs in zip(optimizer.gradients(), expected, strict=True):
        assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize(
    "variant", [{}, {"use_rslora": True}, {"use_dora": True}, {"lora_bias": True}]
)
def test_an_adapter_is_fused_only_if_it_is_plain_lora_and_is_exact_either_way(variant):
    def make():
        settings = peft.LoraConfig(r=4, target_modules="all-linear", **variant)
        peft.get_peft_model(module := tiny.module(attention_bias=True, mlp_bias=True), settings)
        for weight in (w for name, w in module.named_parameters() if "lora_B" in name):
            torch.nn.init.normal_(weight, std=0.1)
        return module.eval()

    model, batch = sampled(make())
    assert (model.activations.capacity > 0) == (variant.keys() <= {"use_rslora"})
    assert error(model, batch, make(), micro_batch_tokens=40) < 1e-4


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_adds_its_rows_to_the_optimizers_gradient(tied):
    def make():
        return tiny.module(tie_word_embeddings=tied, pad_token_id=3)

    model, batch = sampled(make())
    Optimizer({"policy": (model.module, 0.0)})
    assert error(model, batch, make(), micro_batch_tokens=40) < 1e-4


def test_the_kept_products_are_not_formed_again(monkeypatch):
    monkeypatch.setattr("ramet.model.patches.matmul._on_amd", lambda: False)
    monkeypatch.setattr("ramet.model.patches.matmul._onednn_pays", lambda: False)
    (model, batch), flops = sampled(tiny.module()), []
    for _ in range(2):
        model.module.zero_grad()
        with FlopCounterMode(display=False) as counter:
            (learner := Learner(model)).backward(batch, Objective())
        flops.append(counter.get_total_flops())
        model.activations.forget()
    weights = 2 * 32 * (32 + 16 + 16 + 3 * 48)
    assert flops[1] - flops[0] == 2 * weights * learner.tokens_computed


def test_a_pass_that_is_partly_kept_saves_wide_activations_for_the_other_rows_alone():
    if not kernels_for(torch.zeros(1)):
        pytest.skip("only the kernels' MLP does this")
    (model, batch), shapes = sampled(tiny.module(), 100 * TOKEN), []

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            shapes.append(tensor.shape)
        return tensor

    # The backward pass, which reads the tables one layer at a time, is not counted.
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trie = TokenTrie.merge([sample.ids[:-1] for sample in batch.samples])
        (run,) = passes(model, trie, len(trie), reuse=True)
    assert 0 < (missing := run.tokens_computed - run.tokens_reused) < run.tokens_computed
    assert [shape.numel() for shape in shapes if shape[-1] == 48] == [missing * 48] * 4


def test_the_gap_still_shows_a_wrong_mask(monkeypatch):
    model, batch = sampled(tiny.module())
    assert Learner(model).backward(batch, Objective())["logprob_gap"] < 1e-5
    tiny.use_a_causal_mask(monkeypatch)
    assert Learner(model).backward(batch, Objective())["logprob_gap"] > 0.05
