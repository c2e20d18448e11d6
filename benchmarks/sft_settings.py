"""The `sql` recipe's supervised phase, with other batch sizes and lengths than its own.

    python benchmarks/sft_settings.py DATA/spider-train

It uses databases on which nothing else is reported, each with a seed of its own. Every run has one
thread, and as many run at once as there are cores. A run that has finished is read, not repeated.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from one_database import write_pairs

DATABASES = ["soccer_2", "allergy_1", "movie_1", "game_1", "music_2", "dorm_1"]
SETTINGS = {
    "default": [],
    "4-for-7-epochs": ["--sft-batch-size=4", "--sft-epochs=7"],
    "8-for-5-epochs": ["--sft-batch-size=8", "--sft-epochs=5"],
    "16-for-5-epochs": ["--sft-epochs=5"],
}
UNSEEN = 0.4


def ramet(*arguments: str) -> dict:
    command = [sys.executable, "-m", "ramet", *arguments, "--json"]
    return json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def measure(out: Path, data: dict[str, str], flags: list[str]) -> dict:
    if not (stored := out.with_suffix(".json")).exists():
        shutil.rmtree(out, ignore_errors=True)
        flags = [*flags, f"--db={data['db']}", f"--data={data['data']}", "--steps=0"]
        run = ramet("train", "sql", *flags, "--held-out=0", "--keep-checkpoints=0", f"--out={out}")
        judged = ramet("eval", str(out), f"--data={data['eval_data']}", f"--out={out / 'eval'}")
        stored.write_text(json.dumps(judged | {"seconds": run["sft_seconds"]}))
        shutil.rmtree(out / "model")
    return json.loads(stored.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spider_train", type=Path)
    parser.add_argument("--databases", nargs="+", default=DATABASES)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--out", type=Path, default=Path("runs/sft-settings"))
    args = parser.parse_args()
    data = {name: write_pairs(args.spider_train, name, args.out, UNSEEN) for name in args.databases}

    def run(job: tuple[str, str]) -> dict:
        name, setting = job
        flags = [*SETTINGS[setting], f"--seed={args.databases.index(name)}"]
        return measure(args.out / f"{name}-{setting}", data[name], flags)

    jobs = list(product(args.databases, args.settings))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = dict(zip(jobs, pool.map(run, jobs), strict=True))
    print(f"| Setting | {' | '.join(args.databases)} | Mean | Seconds |")
    for setting in args.settings:
        runs = [found[name, setting] for name in args.databases]
        shares = " | ".join(f"{run['success']:.1%}" for run in runs)
        success, seconds = (statistics.mean(r[key] for r in runs) for key in ("success", "seconds"))
        print(f"| {setting} | {shares} | {success:.1%} | {seconds:.0f} |")


if __name__ == "__main__":
    main()
