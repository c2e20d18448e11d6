"""Success on people's questions, of a model that was trained on pairs made from the database.

    python benchmarks/made_pairs.py DATA/spider/dev.json --out runs/made [--real 0 20 50]

Each run is `ramet train sql --db DB`. With `--real N`, it also has N of the database's own pairs.
All runs on a database are judged on the questions that none of them trained on.
A name such as `world_1+car_1` joins databases into one file, which then has all their pairs.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

from large_schema import join

import ramet
from ramet.runs.display import with_interval

# The rules were written and tried on Spider's training set alone.
REPORTED = ["concert_singer", "employee_hire_evaluation", "dog_kennels", "tvshow", "world_1"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="in Spider's layout, with its folder `database` beside it")
    add("--out", type=Path, required=True, help="a new folder for the runs")
    add("--databases", nargs="+", default=REPORTED)
    add("--real", type=int, nargs="+", default=[0], help="numbers of real pairs to add")
    add("--model", help="to start from, such as a run of the spider recipe's model/")
    add("--minutes", type=float, help="of training, in place of the recipe's")
    add("--held-out", type=int, help="made pairs to measure on; 0 saves that time")
    given = parser.parse_args()
    rows = json.loads(given.questions.read_text("utf-8"))
    options = {name: getattr(given, name) for name in ("model", "minutes", "held_out")}
    options = {name: value for name, value in options.items() if value is not None}
    shares: dict[int, list[float]] = {count: [] for count in given.real}
    for name in given.databases:
        parts, folder = name.split("+"), given.questions.parent / "database"
        db, *others = [folder / part / f"{part}.sqlite" for part in parts]
        if others:
            given.out.mkdir(parents=True, exist_ok=True)
            join(db, others, db := given.out / f"{name}.sqlite")
        own = [row | {"db_id": name} for row in rows if row["db_id"] in parts]
        random.Random(0).shuffle(own)
        for count in given.real:
            run, start = given.out / f"{name}-{count}", time.monotonic()
            real = (
                {"data": own[:count], "held_out": 0, "sql": {"make_pairs": 2000}} if count else {}
            )
            summary = ramet.train("sql", db=db, out=run, **options | real)
            minutes, unseen = (time.monotonic() - start) / 60, own[max(given.real) :]
            found = ramet.evaluate(run, data=unseen, out=f"{run}-people", quiet=True)
            shares[count].append(found["success"])
            result = f"{with_interval(found)} of {len(unseen)}, in {minutes:.0f} minutes"
            steps = f"{summary['sft_steps']} + {summary['steps']} steps"
            print(f"{name}, {count} real pairs: {result} and {steps}", flush=True)
    for count, own_shares in shares.items():
        print(f"Mean with {count} real pairs: {statistics.fmean(own_shares):.1%}")


if __name__ == "__main__":
    main()
