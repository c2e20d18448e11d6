"""Memory that is known beforehand, and memory that runs out."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from exactness import random_tree
from transformers import Qwen3Config

from ramet.config.load import load_config
from ramet.config.schema import Config
from ramet.learner.batch import Batch
from ramet.learner.learner import Learner
from ramet.learner.objective import Objective
from ramet.model.device import Cpu, Device, Memory
from ramet.model.footprint import Footprint, Shape
from ramet.model.load import load_weights
from ramet.model.lora import Lora, add_adapter
from ramet.model.model import Model
from ramet.model.passes import passes
from ramet.model.source import Source
from ramet.model.trie import TokenTrie
from ramet.runtime.job.job import Job
from ramet.runtime.local_learner import LocalLearner
from ramet.runtime.memory import MARGIN, Estimate
from ramet.runtime.placement import make_learner

QWEN3_1_7B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
QWEN3_1_7B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": True}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has no weights, so any attempt to read them fails."""
    folder = tmp_path_factory.mktemp("large")
    Qwen3Config(**QWEN3_1_7B).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def machine(monkeypatch):
    def with_gigabytes(size):
        monkeypatch.setattr(Cpu, "memory", lambda self: Memory(*[int(size * 1e9)] * 3))

    return with_gigabytes


class Card(Device, kind="card"):
    def __init__(self, gigabytes):
        self.torch, self.size = "card", gigabytes * 10**9

    def has_bfloat16(self):
        return True

    def memory(self):
        return Memory(self.size, self.size, self.size)


def test_what_cannot_fit_is_refused_before_any_weight_is_read(command, flags, large, machine):
    machine(16)
    message = " ".join(command(f"train {flags} --model {large}").refusal().split())
    assert "of the 16.0 GB free on cpu" in message and "fit with --lora-rank 16" in message
    report = json.loads(command(f"check {flags} --model {large} --json").out)
    assert not report["ok"] and report["checks"]["memory"]["level"] == "problem"
    assert report["memory_bytes"] > 16 * 1.72e9
    assert command(f"check {flags} --model {large} --lora-rank 16 --json").json()["ok"]


def test_where_no_option_helps_the_size_that_would_fit_is_named(command, flags, large, machine):
    machine(2)
    message = " ".join(command(f"eval {flags} --model {large}").refusal().split())
    assert "A model of up to about 0.4 billion weights would fit" in message


def test_what_is_near_the_limit_runs_with_a_warning(command, flags, machine):
    needed = command(f"check {flags} --json").json()["memory_bytes"]
    machine(needed / 1e9)
    assert command(f"check {flags} --json").json()["checks"]["memory"]["level"] == "warning"
    outcome = command(f"train {flags} --steps 1")
    assert outcome.status == 0 and outcome.err.count("Memory may run out") == 1


@pytest.mark.parametrize(("recipe", "gigabytes"), [("math-24gb", 24), ("math-80gb", 80)])
def test_a_cards_recipe_fits_it_and_a_smaller_card_gets_smaller_sizes(large, recipe, gigabytes):
    config = load_config(recipe, {"model": large, "dtype": "bfloat16"})
    own, less = (
        Estimate.of(config, training=True, device=Card(size))
        for size in (gigabytes, gigabytes // 2)
    )
    assert not own.is_tight and bool(config.lora_rank) == (gigabytes == 24)
    assert own.sizes.cache_bytes > 32 * config.max_new_tokens * own.footprint.kv_bytes
    assert less.sizes.cache_bytes < own.sizes.cache_bytes
    assert 256 <= less.sizes.micro_batch_tokens < own.sizes.micro_batch_tokens
    given = replace(own, config=config.model_copy(update={"kv_cache_mb": 7, "max_batch": 3}))
    assert (given.sizes.cache_bytes, given.sizes.max_batch) == (7 * 2**20, 3)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("targets", [(), ("o_proj", "c_attn")])
def test_an_adapters_weights_are_counted_as_peft_makes_them(family, targets):
    shape = Shape.of(module := tiny.module(family))
    targets = [name for name in targets if (name == "c_attn") == (family == "gpt2")]
    add_adapter(module, Lora(3, 6, targets))
    trained = sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
    assert shape.adapter_weights(3, targets) == trained


def saved_by(model, work):
    """The tensors that autograd saves, without the weights."""
    saved = {}

    def note(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    weights = {weight.data_ptr() for weight in model.module.parameters()}
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return saved.values()


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_activations_are_counted_as_autograd_saves_them(family):
    model = Model(tiny.module(family, hidden_size=256, head_dim=64, intermediate_size=700))
    learner = Learner(model)
    saved = saved_by(model, lambda: learner.backward(Batch(random_tree(0), 1), Objective()))
    if not model.attends_in_kernels:
        pytest.skip("torch's own attention saves more")
    each = sum(tensor.numel() for tensor in saved) / learner.tokens_computed
    assert 2 * Shape.of(model.module).saved == pytest.approx(each, rel=0.12)


REAL_MIXERS = {
    "qwen3_5_text": {"hidden_size": 1024, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "granitemoehybrid": {"hidden_size": 768, "mamba_n_heads": 48, "mamba_d_head": 32}
    | {"mamba_d_state": 128, "mamba_n_groups": 1, "mamba_chunk_size": 256},
}


@pytest.mark.parametrize("family", REAL_MIXERS)
@pytest.mark.parametrize("kernels", ["0", "1"])
def test_a_scan_is_counted_in_float32_whatever_the_model_is_in(family, kernels, monkeypatch):
    """Without the kernels, it is the scan that a GPU runs."""
    monkeypatch.setenv("RAMET_KERNELS", kernels)
    model = Model(tiny.module(family, initializer_range=0.02, **REAL_MIXERS[family]).bfloat16())
    trie = TokenTrie.merge([np.arange(192) % tiny.VOCAB])
    saved = saved_by(model, lambda: next(passes(model, trie, len(trie))))
    in_kernels = bool(model.hardware.kernels(torch.float32))
    footprint = Footprint(Shape.of(model.module), 2, 0, 0, 0, 0, scans_in_kernels=in_kernels)
    each = sum(tensor.untyped_storage().nbytes() for tensor in saved) / len(trie)
    assert 3 * footprint.layer_bytes == pytest.approx(each, rel=MARGIN)


def learning(model_folder, most_rows=None, dtype=torch.float32):
    """Memory runs out half-way through the backward pass of any micro-batch beyond `most_rows`."""

    def fail(gradient):
        if gradient.shape[1] > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def watch(layer, inputs, out):
        if most_rows is not None and out.requires_grad:
            out.register_hook(fail)

    module = load_weights(Source(model_folder), dtype)[0]
    module.model.layers[0].register_forward_hook(watch)
    return make_learner(Job("run", Config(model=model_folder, reuse_mb=0)), Model(module))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(model_folder, caplog, dtype):
    roomy, tight = learning(model_folder, None, dtype), learning(model_folder, 30, dtype)
    for learner in (roomy, tight):
        for samples in (random_tree(0, 2), random_tree(1, 30)):
            learner.forward_backward(Batch(samples, 100), Objective(clip=9), None, None)
    for ours, theirs in zip(tight.optimizer.gradients(), roomy.optimizer.gradients(), strict=True):
        assert (ours - theirs).norm() < (1e-5 if dtype == torch.float32 else 0.05) * theirs.norm()
    assert 15 <= tight.micro_batch_tokens <= 30 and "Memory ran out" in caplog.text


def test_when_halving_cannot_help_the_error_stands(model_folder):
    with pytest.raises(torch.OutOfMemoryError):
        learning(model_folder, 0).forward_backward(
            Batch(random_tree(1), 1), Objective(), None, None
        )


def test_the_cache_is_given_up_while_the_learner_runs(command, flags, monkeypatch):
    from ramet.engines.local.kv_cache import KVCache

    caches, held, write, add = set(), [], KVCache.room, LocalLearner.forward_backward

    def forward_backward(*arguments):
        held.extend(len(cache._layers) for cache in caches)
        return add(*arguments)

    monkeypatch.setattr(KVCache, "room", lambda self, *rest: caches.add(self) or write(self, *rest))
    monkeypatch.setattr(LocalLearner, "forward_backward", forward_backward)
    assert command(f"train {flags} --steps 2").status == 0 and held == [0, 0]
