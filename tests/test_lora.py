"""Adapters and exports, checked with plain peft and transformers."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from files import read_rows
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from ramet.learner.reference import Reference
from ramet.model.lora import Lora, add_adapter

IDS = torch.tensor([[5, 6, 7, 8]])


def logits(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder).eval()(IDS).logits.detach()


@pytest.fixture
def trained(command, flags):
    more = "--steps 6 --lr 0.02 --lora-rank 4 --save-every 2 --evaluation.every 3"
    return command(f"train {flags} {more} --out run --json").json()


def test_a_run_stores_an_adapter_that_peft_loads_and_that_ramet_evaluates(
    command, trained, model_folder
):
    settings = json.loads(Path("run/model/adapter_config.json").read_text())
    assert (settings["r"], settings["lora_alpha"], settings["lora_dropout"]) == (4, 8, 0)
    assert (logits("run/model", AutoPeftModelForCausalLM) - logits(model_folder)).abs().max() > 0.1
    for source in ("run", "run/config.toml --adapter run/model"):
        assert command(f"eval {source} --json").json()["reward"] == trained["eval_after"]["reward"]


def test_exports_give_the_same_logits_as_the_run(command, trained):
    expected = logits("run/model", AutoPeftModelForCausalLM)
    assert command("export run --json").json()["out"] == "run/merged"
    assert not Path("run/merged/adapter_config.json").exists()
    torch.testing.assert_close(logits("run/merged"), expected, atol=1e-5, rtol=1e-4)
    assert "never overwritten" in command("export run").refusal()
    assert command("export run --checkpoint 4 --out four --json").json()["step"] == 4
    assert not torch.allclose(logits("four"), expected, atol=1e-3)
    best = command("export run --checkpoint best --out best --json").json()
    assert best["step"] == trained["best"]["step"]
    assert "It has 4, 6, best" in command("export run --checkpoint 5 --out five").refusal()

    shutil.rmtree("run/model")  # As after a kill.
    command("export run --adapter --json").json()
    assert torch.equal(logits("run/adapter", AutoPeftModelForCausalLM), expected)


def test_a_run_without_an_adapter_exports_its_model(command, flags):
    command(f"train {flags} --steps 2 --lr 0.01 --algorithm ppo --out run --json").json()
    command("export run --checkpoint 2 --json").json()
    assert torch.equal(logits("run/merged"), logits("run/model"))
    assert "has no adapter" in command("export run --adapter").refusal()


def test_a_run_from_an_adapter_starts_at_that_adapter_with_no_kl(command, flags, trained):
    more = "--adapter run/model --kl 0.1 --steps 2 --lr 0.01"
    summary = command(f"train {flags} {more} --out next --json").json()
    assert summary["eval_before"]["reward"] == trained["eval_after"]["reward"]
    first, second = (row["kl"] for row in read_rows("next/metrics.jsonl"))
    assert first < 1e-9 < second
    assert command("eval next --json").json()["reward"] == summary["eval_after"]["reward"]
    assert "has 4" in command(f"train {flags} {more} --lora-rank 8").refusal()

    Path("run/model/adapter_model.safetensors").rename("run/model/adapter_model.bin")
    assert "no adapter_model.safetensors" in command(f"train {flags} {more}").refusal()


def test_an_adapter_for_another_model_is_refused(command, flags, trained):
    tiny.save("flatter", num_hidden_layers=1)
    assert "does not fit" in command(f"train {flags} --model flatter --adapter run/model").refusal()


def test_the_reference_under_lora_copies_only_the_adapter():
    add_adapter(module := tiny.module(), Lora(rank=1, alpha=2, targets=["q_proj"]))
    assert sum(weight.numel() for weight in Reference(module)._others) == 2 * (32 + 32)


def test_a_models_own_code_runs_only_with_the_flag(command, flags, model_folder, here, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(here / "modules"))
    shutil.copytree(model_folder, "coded")
    Path("coded/own.py").write_text(
        "import pathlib\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        "pathlib.Path('ran').touch()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads(Path("coded/config.json").read_text()) | {"model_type": "own"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Own"}
    Path("coded/config.json").write_text(json.dumps(config))
    command(f"train {flags} --model coded --steps 1").refusal()
    assert not Path("ran").exists()
    command(f"train {flags} --model coded --steps 1 --trust-remote-code --json").json()
    assert Path("ran").exists()
