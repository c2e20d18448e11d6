"""Real models' outputs against the official checkers' verdicts. docs/rewards.md has the table."""

import pytest
from files import read_rows

import ramet
from ramet.rewards import Gsm8kReward, IfEvalReward, MathReward, judge


@pytest.mark.parametrize(
    ("name", "count", "options"),
    [
        ("gsm8k_175b_verification", 1319, {"reward": "gsm8k"}),
        ("math_qwen", 799, {"reward": "math"}),
        ("spider_c3_chatgpt", 972, {"reward": "sql", "match": "spider", "db_root": "spider"}),
        ("bird_gpt4", 52, {"reward": "sql", "match": "bird", "db_root": "bird"}),
    ],
)
def test_every_verdict_agrees(public, tmp_path, name, count, options):
    if "db_root" in options:
        options = options | {"db_root": public / options["db_root"]}
    out = tmp_path / "scored.jsonl"
    ramet.score(public / "verdicts" / f"{name}.jsonl", out=out, quiet=True, **options)
    scored = read_rows(out)
    assert len(scored) == count
    assert [row["reason"] for row in scored if row["success"] is not row["expected"]] == []


def test_ifeval_agrees_on_every_instruction(public):
    tasks = ramet.read_tasks(public / "verdicts" / "ifeval_gpt4.jsonl")
    assert len(tasks) == 538
    for task in tasks:
        verdicts = IfEvalReward().verdicts(task, task.data["response"])
        assert [v.strict for v in verdicts] == task.data["expected_strict"], task.origin
        assert [v.loose for v in verdicts] == task.data["expected_loose"], task.origin


def test_the_ifeval_summary_is_the_benchmarks_four_figures(public):
    path = public / "verdicts" / "ifeval_gpt4.jsonl"
    summary = ramet.score(path, reward="ifeval", quiet=True)
    assert summary["success"] == pytest.approx(415 / 538)
    assert summary["parts"]["prompt_loose"] == pytest.approx(429 / 538)
    for kind in ("strict", "loose"):
        each = [verdict for row in read_rows(path) for verdict in row[f"expected_{kind}"]]
        assert summary["parts"][f"instruction_level_{kind}"] == pytest.approx(sum(each) / len(each))


def test_gsm8k_worked_solutions_pass_and_their_neighbours_golds_do_not(public):
    solutions = [row["answer"] for row in read_rows(public / "gsm8k" / "train.jsonl")]
    golds = [int(text.rpartition("####")[2].replace(",", "")) for text in solutions]
    for text, gold, other in zip(solutions, golds, golds[1:], strict=False):
        assert judge(Gsm8kReward(), text, answer=gold).success
        assert judge(Gsm8kReward(), text, answer=other).success == (gold == other)


def test_math_worked_solutions_pass(public):
    for task in ramet.read_tasks(public / "math" / "math500_test.jsonl"):
        assert judge(MathReward(), task.data["solution"], task).success, task.origin
