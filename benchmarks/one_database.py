"""The `sql` recipe on each of Spider train's largest databases, as a user would run it.

A quarter of the pairs are set aside as unseen questions. Spider often asks for one query in two
wordings, so success is also given for the questions whose query is in no training pair.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import ramet

DATABASES = ["college_2", "college_1", "hr_1", "store_1"]


def write_pairs(spider: Path, name: str, out: Path, unseen: float = 0.25) -> dict[str, str]:
    """Write the training and test files, and return the options that name them."""
    rows = json.loads((spider / "train.json").read_text("utf-8"))
    pairs = [(row["question"], row["query"]) for row in rows if row["db_id"] == name]
    random.Random(0).shuffle(pairs)
    options = {"db": str(spider / "database" / name / f"{name}.sqlite")}
    out.mkdir(parents=True, exist_ok=True)
    count = int(len(pairs) * unseen)
    for option, part in (("eval_data", pairs[:count]), ("data", pairs[count:])):
        options[option] = str(out / f"{name}-{option}.csv")
        with Path(options[option]).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("question", "query"), *part])
    return options


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spider_train", type=Path)
    parser.add_argument("--databases", nargs="+", default=DATABASES)
    parser.add_argument("--out", type=Path, default=Path("runs/one-database"))
    args = parser.parse_args()

    print("| Database | Pairs | Unseen | Start | Supervised | Then RL | New queries | Clock |")
    print("|---|---|---|---|---|---|---|---|")
    for name in args.databases:
        options, start = write_pairs(args.spider_train, name, args.out), time.monotonic()
        flags = [f"--{option}={value}" for option, value in options.items()]
        line = [sys.executable, "-m", "ramet", "train", "sql", *flags, f"--out={args.out / name}"]
        run = json.loads(subprocess.check_output([*line, "--json"]))
        minutes = (time.monotonic() - start) / 60
        seen = [task.data["query"] for task in ramet.read_tasks(options["data"])]
        trees = ramet.read_trees(args.out / name / f"trees/eval-{run['steps']:06}.jsonl")
        new = [t.episodes()[0].success for t in trees if t.task.data["query"] not in seen]
        shares = [f"{run[f'eval_success_{when}']:.1%}" for when in ("before", "after_sft", "after")]
        print(
            f"| `{name}` | {len(seen)} | {run['eval_after']['episodes']} | {' | '.join(shares)} "
            f"| {sum(new)} of {len(new)} | {minutes:.1f} min |",
            flush=True,
        )


if __name__ == "__main__":
    main()
