import itertools
import subprocess
import sys
import threading
import time

import pytest
import tiny
from files import read_rows, write_rows

import ramet
from ramet.commands.score.parallel import in_order

GOOD = [{"question": f"q{i}", "answer": 5, "response": f"#### {4 + i % 2}"} for i in range(10)]


def test_each_row_is_written_again_in_order_with_its_verdict(command):
    write_rows("in.jsonl", GOOD)
    outcome = command("score in.jsonl --reward gsm8k --out out.jsonl --json")
    scored = read_rows("out.jsonl")
    assert [{name: row[name] for name in GOOD[0]} for row in scored] == GOOD
    assert [(row["reward"], row["success"]) for row in scored] == [(0.1, False), (1.1, True)] * 5
    assert (scored[0]["reason"], scored[0]["parts"]["format"]) == ("answered 4, not 5", 1)
    summary = outcome.json()
    assert summary["success_interval"] == pytest.approx([0.2366, 0.7634], abs=1e-4)
    half = 1.96 * 0.52705 / 10**0.5
    assert summary["reward_interval"] == pytest.approx([0.6 - half, 0.6 + half], abs=1e-4)
    assert "23.7% to 76.3%" in outcome.err


def test_a_row_that_cannot_be_judged_is_named_and_costs_no_other(command):
    bad = ["{oops", {"answer": 5}, {"response": "5"}, {"answer": 5, "response": None}, "7"]
    write_rows("in.jsonl", [GOOD[1], *bad, GOOD[1]])
    outcome = command("score in.jsonl --reward gsm8k --out out.jsonl --json")
    assert [outcome.json()[key] for key in ("rows", "failed", "success")] == [7, 5, 1]
    causes = ["not valid JSON", "no 'response'", "no gold", "the response is null", "a row must"]
    for line, (row, cause) in enumerate(zip(read_rows("out.jsonl")[1:], causes, strict=False), 2):
        assert (row["success"], row["reward"]) == (None, None)
        assert row["reason"].startswith(f"in.jsonl, line {line}: {cause}")
        assert row["reason"] in outcome.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give a --reward"),
        ("--reward gsm8", "Did you mean 'gsm8k'"),
        ("--reward ifeval --out out.jsonl", "none of the 10 rows"),
        ("--reward gsm8k --reward-options fromat=1", "Did you mean 'format'"),
        ("--reward gsm8k --out in.jsonl", "is the file being scored"),
        ("--reward gsm8k --out notes.txt", "not a scored file"),
        ("--reward gsm8k --workers 0", "--workers"),
    ],
)
def test_a_refusal_changes_no_file(command, here, flags, message):
    write_rows("in.jsonl", GOOD)
    write_rows("notes.txt", ["mine"])
    before = {file: file.read_bytes() for file in here.iterdir()}
    assert message in command(f"score in.jsonl {flags}").refusal()
    assert {file: file.read_bytes() for file in here.iterdir()} == before


def test_odd_values_come_out_as_strict_json_and_never_reach_the_terminal(command):
    row = '{"answer": 5, "response": "\\ud83d \\u2028 5", "x": NaN, "kind": "\\u001b[2J[red]"}'
    write_rows("in.jsonl", [row])
    outcome = command("score in.jsonl --reward gsm8k --out out.jsonl --by kind")
    (scored,) = read_rows("out.jsonl")
    assert (scored["response"], scored["x"], scored["success"]) == ("\ud83d \u2028 5", None, True)
    assert "\\x1b[2J[red]" in outcome.err


def test_messages_and_token_ids_are_scored_without_torch(here, model_folder):
    responses = [
        tiny.tokenizer().encode("#### 5<|im_end|>"),
        [{"role": "assistant", "content": "5"}],
    ]
    write_rows("in.jsonl", [{"answer": 5, "response": response} for response in responses])
    script = (
        "import sys, ramet, ramet.commands.cli.main, ramet.rewards\n"
        f"assert ramet.score('in.jsonl', reward='math', model={model_folder!r})['success'] == 1\n"
        "ramet.commands.cli.main.main(['--help'])\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_a_users_async_trl_and_added_rewards(command, here):
    (here / "mine.py").write_text(
        "async def size(task, episode, scale): return scale * len(episode.reply)\n"
        "def trl(prompts, completions, answer, **rest): return answer\n"
    )
    write_rows("in.jsonl", GOOD)
    flags = "--reward mine.py:size --reward-options scale=2 --add-rewards mine.py:trl=0.1"
    summary = command(f"score in.jsonl {flags} --penalty.format 1 --json").json()
    assert summary["reward"] == pytest.approx(2 * 6 + 0.5 - 1)


def test_a_reward_that_hangs_on_one_row_costs_only_that_row():
    release = threading.Event()

    def reward(task, episode):
        return release.wait() if task.prompt == "q3" else 1

    summary = ramet.score(GOOD, reward=reward, step_timeout=1, quiet=True)
    release.set()
    assert (summary["failed"], summary["success"]) == (1, 1)


def test_a_stream_is_mapped_in_order_in_parallel_and_is_not_read_ahead():
    together, source = threading.Barrier(3, timeout=20), itertools.count()

    def double(number):
        if number < 3:
            together.wait()
            time.sleep(0.01 * (3 - number))
        return 2 * number

    assert list(itertools.islice(in_order(double, source, 3), 5000)) == list(range(0, 10000, 2))
    assert next(source) < 6000
