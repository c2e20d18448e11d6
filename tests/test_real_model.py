"""A few short runs of SmolLM2-135M-Instruct. Learning curves and speed are in benchmarks/."""

import pytest
from files import read_rows

import ramet

pytestmark = pytest.mark.real_model


@pytest.mark.parametrize(("dtype", "gap"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_the_sampler_and_the_learner_agree(here, dtype, gap):
    # Small, as bfloat16 is emulated on many CPUs.
    size = {"steps": 1, "tasks_per_step": 1, "group_size": 6, "max_new_tokens": 16, "held_out": 0}
    ramet.train("sql-shop", dtype=dtype, sft=False, out="run", quiet=True, **size)
    (row,) = read_rows("run/metrics.jsonl")
    assert row["logprob_gap"] < gap
    assert row["tokens_computed"] < row["tokens_flat"] / 2


def test_a_users_database_and_sheet_over_several_turns(command, here, db):
    pairs = [
        ("How many pets?", "SELECT COUNT(*) FROM pets"),
        ("Owners?", "SELECT name FROM owners"),
    ]
    (here / "pairs.csv").write_text("Question;SQL\n" + "".join(f"{q};{s}\n" for q, s in pairs))
    size = "--steps 1 --tasks-per-step 2 --group-size 2 --max-turns 2 --max-new-tokens 16"
    size += " --sft-epochs 1"
    command(f"train sql --db {db} --data pairs.csv {size} --out run --json").json()
    for tree in ramet.read_trees("run"):
        for episode in tree.episodes():
            assert episode.turns[1].inputs[0]["content"].startswith(("Result", "Error"))
    answer = command("ask run 'How many owners are there?'")
    assert answer.status == 0 and answer.out.startswith("SELECT")
