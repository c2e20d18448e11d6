"""The supervised phase: what it learns from, how it is counted, and how it resumes."""

import json
import math
import signal
from pathlib import Path

import pytest
import tiny
import torch
from files import read_rows, write_rows
from resuming import outcome, start, wait_for
from safetensors.torch import load_file

import ramet
from ramet.learner.schedule import SftProgress, sft_last_step, sft_schedule

EXACT = "def exact(task, episode): return episode.reply.strip() == task.data['answer']"
ROWS = [{"prompt": f"hello {i}", "answer": ("four", "two")[i % 2]} for i in range(20)]


@pytest.fixture
def line(here, model_folder):
    (here / "mine.py").write_text(EXACT)
    write_rows("data.jsonl", ROWS)
    return (
        f"train --model {model_folder} --data data.jsonl --reward mine.py:exact --held-out 4 "
        "--max-new-tokens 4 --tasks-per-step 4 --group-size 4 --sft --lr 0.001 --sft-batch-size 4"
    )


def demonstrated(run="run"):
    return [row["messages"] for row in read_rows(f"{run}/demonstrations.jsonl")]


@pytest.mark.parametrize(
    "extra", ["", "--algorithm ppo --lora-rank 4 --kl 0.1", "--algorithm dapo", "--algorithm sft"]
)
def test_one_run_has_both_phases_counted_as_the_contract_says(command, line, extra):
    done = command(f"{line} --steps 2 --sft-epochs 3 {extra} --out run --json")
    summary, rows = done.json(), read_rows("run/metrics.jsonl")
    assert [row.get("sft_step") for row in rows] == [*range(1, 13), None, None]
    assert [row.get("step") for row in rows] == [None] * 12 + [1, 2]
    assert not any("tokens_computed" in row for row in rows[:12])
    assert rows[11]["loss"] < rows[0]["loss"]
    assert summary["seconds"] == pytest.approx(sum(row["seconds"] for row in rows))
    assert (summary["steps"], summary["sft_steps"], summary["demonstrations"]) == (2, 12, 16)
    stages = [summary[f"eval_{stage}"] for stage in ("before", "after_sft", "after")]
    assert summary["eval_success_after_sft"] == stages[1]["success"]
    shown = [
        "{:.1%} ({:.1%} to {:.1%})".format(s["success"], *s["success_interval"]) for s in stages
    ]
    assert " -> ".join(shown) in done.err
    card = Path("run/model/README.md").read_text()
    assert all(each in card for each in shown) and "12 supervised steps" in card
    # KL is measured from where the supervised phase ended.
    assert rows[12]["kl"] in (None, pytest.approx(0, abs=1e-6))


def test_the_phase_is_adamw_on_the_plain_likelihood_of_the_golds(command, line, model_folder):
    more = "--steps 0 --sft-epochs 1 --sft-batch-size 16 --importance-cap 2 --temperature 0.5"
    command(f"{line} {more} --out run --json").json()
    words, module = tiny.tokenizer(), tiny.AutoModelForCausalLM.from_pretrained(model_folder)
    losses = []
    for messages in demonstrated():
        prompt = words.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
        reply = [*words.encode(messages[1]["content"]), words.eos_token_id]
        logits = module(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")
    (row,) = read_rows("run/metrics.jsonl")
    loss = torch.stack(losses).mean()
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
    # Ten times --lr, in the first of three warm-up steps.
    torch.optim.AdamW(module.parameters(), 0.01 / 3, weight_decay=0).step()
    ours = load_file("run/model/model.safetensors")
    assert sum(((ours[n] - w).abs() > 1e-4).sum() for n, w in module.named_parameters()) < 20


def test_it_learns_what_rl_alone_never_samples_and_ends_by_itself(command, line):
    write_rows("data.jsonl", [row | {"answer": "the answer is four"} for row in ROWS])
    alone = command(f"{line} --no-sft --steps 2 --json")
    assert alone.json()["eval_success_after"] == 0 and "--sft learns" in alone.err
    assert "eval_success_after_sft" not in alone.json()
    summary = command(f"{line} --max-new-tokens 8 --steps 1 --json").json()
    assert summary["eval_success_after_sft"] == 1 and summary["sft_steps"] < 48


@pytest.mark.parametrize(
    ("losses", "last_step"),
    [
        ([9.0] * 5 + [0.4] * 9, None),
        ([9.0] * 6 + [0.4] * 10, 24),
        ([9.0] * 10 + [8.0] * 10, None),
        ([9.0] * 10 + [8.9] * 10, 30),
        ([100.0 - n for n in range(80)], 120),
    ],
)
def test_the_rule_cools_down_once_learnt_stalled_or_after_eight_epochs(losses, last_step):
    assert sft_last_step(losses, steps_an_epoch=10) == last_step


def test_the_rate_is_held_and_then_falls_without_a_jump():
    def rate(step, last_step=None):
        at = SftProgress(step=step, last_step=last_step)
        return sft_schedule(at, math.inf).rate(at)

    assert [rate(0), rate(20), rate(20, 30), rate(25, 30)] == pytest.approx([1 / 3, 1, 1, 0.5])


def test_minutes_cover_the_steps_of_both_phases(command, line):
    summary = command(f"{line} --minutes 0.03 --sft-epochs 100000 --out run --json").json()
    assert summary["ended"] == "time limit" and summary["steps"] and summary["sft_steps"] < 10_000
    assert "raise --minutes" in command("train run --resume --steps 100000").err


def test_a_run_resumes_with_its_own_settings_after_its_recipe_has_changed(
    command, here, model_folder, monkeypatch
):
    (here / "recipes").mkdir()
    (recipe := here / "recipes/game.toml").write_text('env = "bandit"\ngenerated_tasks = 20')
    monkeypatch.setattr("ramet.config.load.RECIPES", recipe.parent)
    (here / "mine.toml").write_text(f'extends = "game"\nmodel = "{model_folder}"\nout = "run"')
    command("train mine.toml --steps 1 --max-new-tokens 2 --json").json()
    recipe.write_text(recipe.read_text() + "\nsft = true\nlr = 0.5")
    command("train mine.toml --resume --steps 2 --json").json()
    assert [row["lr"] for row in read_rows("run/metrics.jsonl")] == [1e-5, 1e-5]


def test_n_examples_are_the_most_varied_and_ask_for_the_phase(command, line):
    kinds = ["what is two plus", "reply with one word", "you are a helpful"]
    rows = [{"prompt": f"{kinds[min(i, 2)]} {i}", "answer": "four"} for i in range(20)]
    write_rows("data.jsonl", rows)
    line = line.replace("--sft ", "")
    command(f"{line} --sft-examples 3 --held-out 0 --steps 0 --out run --json").json()
    assert {talk[0]["content"].rpartition(" ")[0] for talk in demonstrated()} == set(kinds)


def test_golds_that_fail_or_are_too_long_are_named_before_the_model_loads(
    command, line, monkeypatch
):
    rows = [
        {"prompt": "hello 1", "answer": "four", "solution": "two"},
        {"prompt": "hello 2", "answer": "four four four four four four"},
        {"prompt": "hello 3", "answer": "four " * 600 + "four"},
        {"prompt": "hello 4", "answer": "four"},
    ]
    write_rows("data.jsonl", rows)
    done = command(f"{line} --held-out 0 --steps 1 --sft-epochs 1 --out run --json")
    assert [talk[0]["content"] for talk in demonstrated()] == ["hello 2", "hello 4"]
    assert (done.json()["golds_failed"], done.json()["golds_too_long"]) == (1, 2)
    assert len({tree.task.id for tree in ramet.read_trees("run/trees/step-000001.jsonl")}) == 4
    before_loading = done.err.partition("training tasks")[0]
    assert "line 1: its gold fails" in before_loading
    assert "line 2: its gold has" in before_loading and "--max-new-tokens is 4" in before_loading
    assert "line 3: with its gold" in before_loading
    report = command(line.replace("train", "check"), "--held-out=0", "--json").json()["checks"][
        "demonstrations"
    ]
    assert report["level"] == "warning" and report["text"].startswith("2 of 4")


def test_with_no_gold_rl_goes_on_and_no_steps_at_all_are_refused(command, line):
    write_rows("data.jsonl", [{"prompt": f"hello {i}"} for i in range(20)])
    Path("mine.py").write_text("def exact(task, episode): return len(episode.reply)")
    done = command(f"{line} --steps 1 --json")
    assert done.json()["steps"] == 1 and "no demonstration" in done.err
    assert "no demonstration" in command(f"{line} --steps 0").refusal()
    assert "add --sft" in command(f"{line} --no-sft --steps 0").refusal()


class Counting(ramet.Env):
    def reset(self, task, seed):
        self.left = ["two", "four"]
        return f"what {task.id}"

    def step(self, message):
        right = message["content"] == self.left.pop(0)
        return ramet.Step("and", float(right and not self.left), done=not (right and self.left))

    def demonstration(self):
        return self.left[0]


@pytest.mark.parametrize(
    ("options", "replies"),
    [
        ({"env": Counting}, ["two", "four"]),
        ({"env": Counting, "data": [{"demonstration": ["two", "four"]}]}, ["two", "four"]),
        (
            {"env": "frozen-lake", "data": [{"map": ["SF", "HG"]}], "prefill": "Move:"},
            ["Move: right", "Move: down"],
        ),
        (
            {"env": "countdown", "data": [{"nums": [2, 3], "target": 6}]}
            | {"env_options": {"replies": "answer"}, "prefill": "<answer>"},
            ["<answer>(2 * 3)</answer>"],
        ),
        (
            {"reward": "gsm8k", "data": [{"question": "2+2?", "answer": "2+2=<<2+2=4>>4\n#### 4"}]},
            ["2+2=4\n#### 4"],
        ),
        (
            {"reward": "math", "data": [{"problem": "x?", "solution": "So \\boxed{4}."}]},
            ["So \\boxed{4}."],
        ),
    ],
)
def test_each_kind_of_environment_supplies_a_demonstration(here, model_folder, options, replies):
    size = {"generated_tasks": 1, "held_out": 0, "steps": 0, "sft_epochs": 1, "quiet": True}
    ramet.train(model=model_folder, out="run", **size, **options)
    (talk,) = demonstrated()
    assert [message["content"] for message in talk if message["role"] == "assistant"] == replies


def test_a_finished_supervised_run_goes_on_with_rl_and_exports(command, line):
    line = f"{line} --deterministic --kl 0.1 --sft-epochs 2 --json"
    command(f"{line} --steps 3 --out whole").json()
    first = command(f"{line} --steps 0 --out run").json()
    assert first["eval_success_after"] == first["eval_success_after_sft"]
    supervised = load_file("run/model/model.safetensors")
    command("train run --resume --steps 3 --json").json()
    assert outcome("run") == outcome("whole")
    command("export run --checkpoint sft --out then --json").json()
    exported = load_file("then/model.safetensors")
    assert all(torch.equal(exported[name], weight) for name, weight in supervised.items())


@pytest.mark.parametrize("extra", ["", "--algorithm ppo --lora-rank 2 --kl 0.1"])
def test_a_run_killed_in_either_phase_or_between_them_ends_with_the_same_weights(line, extra):
    line = f"{line} {extra} --deterministic --prioritize-tasks --steps 12 --save-every 3"
    start(f"{line} --out whole").join()
    last = json.loads(Path("whole/summary.json").read_text())["sft_steps"]
    metrics = Path("run/metrics.jsonl")

    def logged(count):
        return lambda: metrics.exists() and metrics.read_text().count("\n") >= count

    moments = [
        (logged(5), signal.SIGKILL),
        (logged(8), signal.SIGTERM),
        (logged(last), signal.SIGKILL),
        (Path("run/trees/eval_sft-000000.jsonl").exists, signal.SIGKILL),
        (logged(last + 4), signal.SIGKILL),
    ]
    for moment, how in moments:
        process = start(f"{line} --out run --resume")
        wait_for(process, moment)
        process.kill() if how == signal.SIGKILL else process.terminate()
        process.join()
        assert how == signal.SIGTERM or process.exitcode == -how
    start(f"{line} --out run --resume").join()
    assert outcome("run") == outcome("whole")
