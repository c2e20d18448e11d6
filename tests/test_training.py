"""Whole runs on a tiny random model."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from files import read_rows, write_rows
from letters import ROWS
from transformers import AutoModelForCausalLM, AutoTokenizer

import ramet


def test_a_run_learns_and_leaves_all_that_the_contract_names(command, flags):
    summary = command(f"train {flags} --steps 30 --lr 0.01 --out run --json").json()
    rows = read_rows("run/metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert rows[0]["reward"] < 0.7 and rows[-1]["reward"] > 0.9
    assert summary["eval_success_after"] == 1 > summary["eval_success_before"]
    first = rows[0]
    assert first["tokens_computed"] < first["tokens_flat"] and first["logprob_gap"] < 1e-4
    assert first["learners"] == first["format"] == 1 and first["seconds"] > 0

    held = {tree.task.id for tree in ramet.read_trees("run/trees/eval-000000.jsonl")}
    trained = {t.task.id for f in Path("run/trees").glob("step-*") for t in ramet.read_trees(f)}
    assert (len(held), len(trained), held & trained) == (4, 16, set())
    assert command("eval run --json").json()["reward"] == summary["eval_after"]["reward"]
    assert command("eval run --data data.jsonl --json").json()["episodes"] == 20

    tokenizer = AutoTokenizer.from_pretrained("run/model")
    chat = [{"role": "user", "content": "hello there"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained("run/model").generate(**inputs, max_new_tokens=4)
    expected = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert command("ask run 'hello there' --json").json()["reply"] == expected


def test_a_deterministic_run_repeats_bit_for_bit_from_its_stored_config(command, flags):
    command(f"train {flags} --steps 3 --lr 0.01 --deterministic --out a --json").json()
    command("train a/config.toml --out b --json").json()
    command("train a/config.toml --out c --seed 1 --json").json()
    for name in ("model/model.safetensors", "trees/step-000003.jsonl"):
        a, b, c = (Path(run, name).read_bytes() for run in "abc")
        assert a == b != c


def test_the_best_model_is_kept_and_training_stops_when_there_is_no_new_one(command, flags):
    watch = "--evaluation.every 2 --evaluation.patience 2 --evaluation.validation 4"
    summary = command(f"train {flags} --steps 50 --lr 0 {watch} --json").json()
    assert (summary["steps"], summary["ended"]) == (4, "no improvement")
    assert (summary["best"]["step"], summary["best"]["picked_on"]) == (0, "validation")
    assert summary["out"].startswith("runs/data-20")
    assert json.loads(Path(summary["out"], "checkpoints/best/ramet.json").read_text())["step"] == 0


def test_rewards_with_no_signal_get_a_warning_with_advice(command, flags):
    outcome = command(f"train {flags} --reward mine.py:nothing --json")
    assert outcome.json()["steps"] == 4
    assert outcome.err.count("give no signal") == 1 and "--max-new-tokens" in outcome.err


def test_a_reward_that_fails_now_and_then_is_shown_once_and_the_run_goes_on(command, flags):
    outcome = command(f"train {flags} --reward mine.py:sometimes --held-out 0 --out run")
    assert (outcome.status, outcome.err.count("ZeroDivisionError")) == (0, 1)
    assert sum(row["failed"] for row in read_rows("run/metrics.jsonl")) == 2 * 4


def test_a_stored_run_is_scored_again(command, flags):
    command(f"train {flags} --steps 2 --out run --json").json()
    summary = command("score run --out again.jsonl --json").json()
    assert all(row["reward"] == row["reward_before"] for row in read_rows("again.jsonl"))
    assert summary["by"]["set"]["training"]["rows"] == 2 * 4 * 4
    assert command("score run --reward mine.py:nothing --json").json()["reward"] == 0


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--model ./absent", "--model ./absent: there is no such folder"),
        ("--db absent.sqlite --reward sql", "--db absent.sqlite: there is no such file"),
        ("--grop-size 2", "Did you mean '--group-size'"),
        ("--lr fast", "--lr is 'fast'"),
        ("--data bad.jsonl", "bad.jsonl, line 2: not valid JSON"),
        ("--data long.jsonl --held-out 0", "long.jsonl, line 2: the prompt has"),
        ("--reward mine.py:leters", "Did you mean 'letters'"),
        ("--temperature 0", "greedy samples have no policy gradient"),
        ("--out mine.py", "never overwritten"),
    ],
)
def test_bad_input_gets_one_message_before_the_weights_load(
    command, flags, monkeypatch, extra, message
):
    monkeypatch.delattr("ramet.runtime.policy_model.load_model")
    write_rows("bad.jsonl", [ROWS[0], "{"])
    write_rows("long.jsonl", [ROWS[0], {"prompt": "x " * 600}])
    assert message in command(f"train {flags} {extra}").refusal()
    assert not Path("runs").exists()


def test_a_reward_that_raises_is_named_with_its_line(command, flags):
    message = command(f"train {flags} --reward mine.py:raises --out run").refusal()
    assert "the reward failed: KeyError: 'missing'" in message and "mine.py, line 6" in message
    assert not Path("run").exists()


def test_ctrl_c_leaves_a_readable_run(flags):
    # A test run that was started in the background would pass on an ignored SIGINT.
    program = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
    program += "runpy.run_module('ramet', run_name='__main__')"
    line = [sys.executable, "-c", program, "train", *flags.split(), "--steps=9999", "--out=run"]
    with subprocess.Popen(
        line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        next(text for text in process.stderr if text.startswith("step   2"))
        process.send_signal(signal.SIGINT)
        rest = process.stderr.read()
    assert process.returncode == 1 and "Traceback" not in rest
    steps = len(read_rows("run/metrics.jsonl"))
    assert len(list(ramet.read_trees("run"))) == 4 + 4 * steps
    assert json.loads(Path("run/model/ramet.json").read_text())["step"] == steps >= 2
    assert json.loads(Path("run/summary.json").read_text())["ended"] == "interrupted"


def test_the_profiles_parts_add_up_to_the_step(command, flags):
    outcome = command(f"train {flags} --steps 2 --profile --out run --json")
    row = read_rows("run/metrics.jsonl")[-1]
    assert outcome.json()["profile"] == row["profile"] and "a step's time" in outcome.err
    assert 0 < sum(row["profile"].values()) <= row["seconds"]
    sampling = sum(s for part, s in row["profile"].items() if part.startswith("sampling"))
    assert row["profile"]["learning: layers, backward"] > 0 and sampling <= row["sample_seconds"]


def test_reusing_the_samplers_products_changes_no_step(command, flags):
    runs = []
    for size in (0, 64):
        command(f"train {flags} --steps 4 --lr 1e-3 --reuse-mb {size} --out {size} --json").json()
        rows = [row for row in read_rows(Path(f"{size}/metrics.jsonl")) if "grad_norm" in row]
        runs.append([row["grad_norm"] for row in rows])
        assert all(row["tokens_reused"] == bool(size) * row["tokens_computed"] for row in rows)
    assert len(runs[0]) == 4 and runs[1] == pytest.approx(runs[0], rel=1e-3)


@pytest.mark.parametrize("method", ["--kl 0.1", "--lora-rank 4", "--algorithm ppo --lora-rank 4"])
def test_kl_lora_and_ppo_reuse_them_too(command, flags, method):
    runs = []
    for size in (0, 64):
        line = f"train {flags} {method} --steps 3 --lr 1e-3 --reuse-mb {size} --out {size} --json"
        command(line).json()
        runs.append([row for row in read_rows(Path(f"{size}/metrics.jsonl")) if "grad_norm" in row])
    apart, reusing = ([row["grad_norm"] for row in rows] for rows in runs)
    assert reusing == pytest.approx(apart, rel=1e-3)
    # At KL's first step, the policy's pass must round as the reference's does.
    assert [row["tokens_reused"] > 0 for row in runs[1]] == ["kl" not in method, True, True]
