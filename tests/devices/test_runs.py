"""Whole runs on the device, against the same runs on the CPU."""

import pytest
import tiny
import torch
from files import read_rows
from safetensors.torch import load_file

import ramet
from ramet.learner.objective import Terms
from ramet.model.load import load_weights
from ramet.model.source import Source

ROWS = [{"prompt": f"hello {n}" + " two plus two" * (n % 5), "answer": "four"} for n in range(20)]


def letters(task, episode):
    return sum(map(str.isalpha, episode.reply)) / max(len(episode.reply), 1)


class Again(ramet.Env):
    def step(self, message):
        return ramet.Step("one word")


class Word(ramet.Env):
    def grammar(self):
        return ramet.Grammar.regex("[a-z0-9 ]{1,6}")

    def step(self, message):
        return ramet.Step(done=True)


TURNS = {"env": Again, "max_turns": 2}
RUNS = {
    "grpo": {},
    "ppo": {"algorithm": "ppo", "critic": {"separate": True}},
    "lora": {"lora_rank": 4, "kl": 0.1, "activation_checkpointing": True},
    "supervised": {"sft": True, "sft_epochs": 1, "sft_batch_size": 8},
    "top-p": {"top_p": 0.9, "temperature": 0.8, "entropy_bonus": 0.01, "algorithm": "gspo"},
    "mcts": TURNS | {"search": "mcts", "mcts": {"iterations": 3, "children": 2}},
    "legal": {"env": "bandit", "legal_only": True, "data": None, "reward": None, "limit": 20},
    "grammar": {"env": Word, "top_k": 30},
    "experts": {"model": {"family": "qwen3_moe"}},
    "convolution": {"model": {"family": "lfm2"}},
    "delta rule": {"model": {"family": "qwen3_5_text"}},
    "mamba": TURNS | {"model": {"family": "granitemoehybrid"}},
}


@pytest.fixture
def train(tmp_path):
    def run(device, name="run", model=None, **options):
        sizes = {"family": "qwen3", "tie_word_embeddings": True} | (model or {})
        usual = {"model": tiny.save(tmp_path / "tiny", **sizes), "data": ROWS, "reward": letters}
        usual |= {"tasks_per_step": 3, "group_size": 4, "max_new_tokens": 5, "held_out": 2}
        usual |= {"steps": 2, "lr": 1e-3, "micro_batch_tokens": 90, "dtype": "float32"}
        given = {k: v for k, v in (usual | options).items() if v is not None}
        ramet.train(**given, device=device, deterministic=True, out=str(tmp_path / name))
        return read_rows(tmp_path / name / "metrics.jsonl")

    return run


def assert_same_numbers(found, expected):
    for ours, cpus in zip(found, expected, strict=True):
        assert ours["grad_norm"] == pytest.approx(cpus["grad_norm"], rel=2e-3)
        assert ours.get("reward") == pytest.approx(cpus.get("reward"))
        assert (ours.get("logprob_gap") or 0) < 1e-4
    assert any(row["grad_norm"] for row in found)


@pytest.mark.parametrize("run", RUNS)
def test_a_run_has_the_cpus_numbers(quick_device, train, run):
    assert_same_numbers(train(quick_device, **RUNS[run]), train("cpu", "on-cpu", **RUNS[run]))


def test_a_run_through_the_kernels_has_the_cpus_numbers(device, no_fallback, train):
    small = {"tasks_per_step": 2, "max_new_tokens": 3, "held_out": 0}
    small["model"] = {"num_hidden_layers": 1}
    assert_same_numbers(train(device, **small), train("cpu", "on-cpu", **small))


def test_a_deterministic_run_in_bfloat16_resumes_bit_for_bit(quick_device, train, tmp_path):
    options = {"dtype": "bfloat16", "top_p": 0.95, "lora_rank": 4, "lora_dropout": 0.1} | TURNS
    train(quick_device, "whole", steps=3, **options)
    train(quick_device, "parts", steps=1, **options)
    train(quick_device, "parts", steps=3, resume=True, **options)
    whole, parts = (
        load_file(tmp_path / name / "model/adapter_model.safetensors")
        for name in ("whole", "parts")
    )
    assert all(torch.equal(whole[name], parts[name]) and whole[name].any() for name in whole)


@pytest.mark.cuda
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.HYBRIDS])
def test_each_family_trains_in_bfloat16(device, caplog, train, family):
    rows = train(device, model={"family": family}, dtype="bfloat16", **TURNS)
    assert all(row["logprob_gap"] < 0.01 and row["grad_norm"] > 0 for row in rows)
    assert "failed" not in caplog.text and "cannot share" not in caplog.text


@pytest.mark.cuda
@pytest.mark.parametrize("stored_in_4bit", [False, True])
def test_an_adapter_trains_over_4_bits(device, no_fallback, tmp_path, stored_in_4bit):
    """transformers loads such a checkpoint straight onto the GPU, and there wants Hub kernels."""
    base = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=192)
    if stored_in_4bit:
        load_weights(Source(base, four_bit=True), torch.float32)[0].save_pretrained(base)
    options = {"data": ROWS, "reward": letters, "max_new_tokens": 5, "steps": 2, "lr": 1e-2}
    options |= {"lora_rank": 2, "load_in_4bit": not stored_in_4bit, "out": str(tmp_path / "run")}
    ramet.train(model=base, device=device, dtype="float32", **options)
    rows = read_rows(tmp_path / "run/metrics.jsonl")
    assert all(row["logprob_gap"] < 1e-3 and row["grad_norm"] > 0 for row in rows)
    assert not load_weights(Source(base), torch.float32)[0].use_kernels


def test_a_tensor_left_on_the_host_fails_the_run(quick_device, train, monkeypatch):
    column = Terms._column
    monkeypatch.setattr(Terms, "_column", lambda self, name: column(self, name).cpu())
    with pytest.raises(RuntimeError, match="device"):
        train(quick_device)


@pytest.mark.cuda
def test_out_of_real_memory_a_micro_batch_is_halved(device, train, caplog):
    options = {"model": {"intermediate_size": 2**16}, "micro_batch_tokens": 4096, "steps": 1}
    options |= {"max_new_tokens": 60, "ignore_eos": True, "group_size": 16, "held_out": 0}
    expected = train(device, "roomy", **options)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(2.5e9 / total)
    try:
        assert_same_numbers(train(device, "tight", **options), expected)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Memory ran out" in caplog.text


@pytest.mark.cuda
def test_a_sharded_learner_has_the_gradient_of_a_plain_one(device, tmp_path):
    from exactness import random_tree
    from torch import distributed

    from ramet.config.schema import Config
    from ramet.learner.batch import Batch
    from ramet.learner.objective import Objective
    from ramet.learner.sharded import ShardedOptimizer
    from ramet.model.device import Device
    from ramet.model.load import load_model
    from ramet.model.sharded import ShardedModel
    from ramet.runtime.job.job import Job
    from ramet.runtime.local_learner import LocalLearner
    from ramet.runtime.placement import make_learner

    class Sharded(LocalLearner):
        OPTIMIZER = ShardedOptimizer

    config, own = (
        Config(model=tiny.save(tmp_path), dtype="float32"),
        Device.named(device).for_rank(),
    )
    store = distributed.FileStore(str(tmp_path / "store"), 1)
    distributed.init_process_group(own.collectives, store=store, rank=0, world_size=1)
    try:
        job, source, norms = Job("run", config), Source(config.model), []
        sharded = make_learner(
            job, ShardedModel(source, own.torch, torch.float32, 512, None), kind=Sharded
        )
        for learner in (sharded, make_learner(job, load_model(source, "cpu", "float32"))):
            learner.forward_backward(Batch(random_tree(0), 50), Objective(), None, None)
            norms.append(learner.step(1.0)["policy"])
    finally:
        distributed.destroy_process_group()
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
