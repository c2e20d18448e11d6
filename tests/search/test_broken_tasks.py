"""Tasks that are known to be broken, among those that are sampled."""

import json
from pathlib import Path

import ramet


def test_a_long_stretch_of_them_does_not_stop_the_run(command, here, model_folder):
    Path("shop").mkdir()
    Path("shop/a.csv").write_text("x\n1\n")
    tables = ["a"] * 20 + ["missing"] * 33 + ["a"] * 20
    rows = [{"question": f"q{n}", "query": f"SELECT x FROM {t}"} for n, t in enumerate(tables)]
    Path("pairs.json").write_text(json.dumps(rows))
    flags = f"--model {model_folder} --env sql --db shop --data pairs.json --max-new-tokens 1"
    command(f"sample {flags} --group-size 1 --out run --json").json()
    trees = ramet.read_trees("run/trees/samples.jsonl")
    failed = [tree.episodes()[0].status == "failed" for tree in trees]
    assert failed == [table == "missing" for table in tables]
