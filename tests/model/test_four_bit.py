"""LoRA over a 4-bit base, against bitsandbytes' own layers."""

import mmap
import platform
import re
from pathlib import Path

import peft
import pytest
import tiny
import torch
from exactness import TOLERANCE, errors, random_tree
from files import read_rows
from saving import IDS, assert_apart, assert_same, logits
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from ramet.model.allocator import mapped_files, page_out
from ramet.model.four_bit import avoid_bfloat16_kernel, packed_layers, unpacked
from ramet.model.load import load_model, load_weights
from ramet.model.lora import Lora
from ramet.model.model import Model
from ramet.model.passes import logits_of
from ramet.model.source import Source

pytest.importorskip("bitsandbytes")

WIDE = {"hidden_size": 64, "intermediate_size": 192, "initializer_range": 0.1}


def in_4bit(folder):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    module = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings)
    avoid_bfloat16_kernel(module)
    return module


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), **WIDE)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 9, 70, 200])
def test_the_kernels_multiply_by_the_weights_that_bitsandbytes_unpacks(base, rows, dtype):
    model = load_model(Source(base, four_bit=True), "cpu", dtype)
    assert "4-bit matmuls" in model.path
    for layer in list(packed_layers(model.module).values())[:7]:
        states = torch.randn(1, rows, layer.in_features, dtype=model.dtype)
        expected = states.double() @ unpacked(layer).double().T
        with torch.inference_mode():
            close = 1e-5 if dtype == "float32" else 2e-2
            torch.testing.assert_close(layer(states).double(), expected, atol=close, rtol=close)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it does nothing elsewhere")
def test_paging_out_a_checkpoint_loses_neither_what_it_holds_nor_what_was_changed(tmp_path):
    size, before = 2**27, mapped_files()
    with (tmp_path / "weights").open("w+b") as file:
        file.write(b"stored")
        file.truncate(size)
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY) as mapped:
            mapped[-7:] = b"changed"
            assert [length for _, length in mapped_files() - before] == [size]
            page_out(mapped_files() - before)
            assert (mapped[:6], mapped[-7:]) == (b"stored", b"changed")


def test_the_gradient_is_that_of_plain_weights_with_the_same_values(base):
    def make(plain):
        source = Source(base, four_bit=True)
        module, adapter = load_weights(source, torch.float32, Lora(2, 4), unpacked=plain)
        torch.manual_seed(0)
        for weight in (w for name, w in module.named_parameters() if "lora_" in name):
            torch.nn.init.normal_(weight, std=0.1)
        return module.eval(), None, adapter

    model, reference = Model(*make(False)), make(True)[0]
    assert model.shares_prefixes and not packed_layers(reference)
    assert max(errors(model, reference, random_tree(0), 13)) < TOLERANCE


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_run_saves_an_adapter_for_the_4_bit_base_and_exports_the_sum(
    command, flags, base, monkeypatch, family
):
    base = base if family == "llama" else tiny.save(Path("gpt2").absolute(), family="gpt2")
    more = f"--model {base} --load-in-4bit --lora-rank 2 --lr 0.02 --steps 2"
    summary = command(f"train {flags} {more} --out run --json").json()
    assert max(row["logprob_gap"] for row in read_rows("run/metrics.jsonl")) < 1e-4
    expected = logits(peft.PeftModel.from_pretrained(in_4bit(base), "run/model"))
    assert_apart(expected, logits(in_4bit(base)))
    # The adapter's folder is enough to find its base again.
    assert_same(logits_of(load_model(Source.find("run/model"), "cpu", "float32"), IDS), expected)
    assert command("eval run --json").json()["reward"] == summary["eval_after"]["reward"]

    command("train run --resume --steps 3 --json").json()
    command("export run --checkpoint 2 --json").json()
    assert_same(logits(AutoModelForCausalLM.from_pretrained("run/merged")), expected)
    command("export run --adapter --checkpoint 2 --json").json()
    code = re.search(r"(?s)```python\n(.*?)\n\nmessages", Path("run/adapter/README.md").read_text())
    monkeypatch.chdir("run/adapter")
    exec(code[1], scope := {})
    avoid_bfloat16_kernel(scope["model"])  # It fails on layers as narrow as these.
    torch.testing.assert_close(logits(scope["model"]), expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("more", "message"),
    [("", "needs --lora-rank"), ("--lora-rank 2 --learners 2", "only in one process")],
)
def test_what_cannot_be_done_over_a_4_bit_base_is_refused(command, flags, more, message):
    assert message in command(f"train {flags} --load-in-4bit {more}").refusal()
