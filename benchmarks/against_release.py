"""Start-up, a step of the demo's size and a step of PPO, in this tree and in an earlier commit.

    python benchmarks/against_release.py 39b8163

Each run is a process of its own, and the two sides take turns. A step's figure is the median of
those after the first. The median of the runs is printed, with the least and the most.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
REWARD = """
import zlib

def reward(task, episode):
    return zlib.crc32(episode.reply.encode()) / 2**32
"""
SIZES = {
    "the demo's size": {"tasks-per-step": 4, "group-size": 4, "max-new-tokens": 16, "steps": 9},
    "PPO with LoRA": {"tasks-per-step": 8, "group-size": 8, "max-new-tokens": 48, "steps": 3}
    | {"algorithm": "ppo", "lora-rank": 16},
}


def run(source: Path, options: dict, folder: Path) -> tuple[float, float]:
    """The seconds from the command to the end of its first step, and those of a later step."""
    flags = [f"--{name}={value}" for name, value in options.items()]
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "ramet", "train", *flags, "--ignore-eos", f"--out={out}"]
        env, metrics = os.environ | {"PYTHONPATH": str(source)}, Path(out, "metrics.jsonl")
        start = time.perf_counter()
        with subprocess.Popen(command, env=env, cwd=folder, stdout=sys.stderr) as own:
            while own.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.05)
            first = time.perf_counter() - start
        if own.returncode:
            sys.exit(f"{' '.join(command)} failed")
        rows = list(map(json.loads, metrics.read_text().splitlines()))
    return first, statistics.median(row["seconds"] for row in rows[1:])


def spread(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main() -> None:
    import workload

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--runs", type=int, default=3, help="of each side")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = subprocess.check_output(["git", "archive", args.commit, "src"], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True)
        (folder / "hashed.py").write_text(REWARD)
        chats = workload.Workload("short").chats
        (folder / "tasks.json").write_text(json.dumps([{"prompt": chat} for chat in chats]))
        common = {"model": workload.MODEL, "data": "tasks.json", "reward": "hashed.py:reward"}
        common |= {"held-out": 0, "keep-checkpoints": 0, "lr": workload.LEARNING_RATE}
        sides = {args.commit: folder / "src", "this tree": ROOT / "src"}
        for source in sides.values():  # Python's files and the kernels are compiled once.
            run(source, common | {"tasks-per-step": 1, "max-new-tokens": 1, "steps": 2}, folder)
        for size in args.sizes:
            turns = [
                {side: run(source, common | SIZES[size], folder) for side, source in sides.items()}
                for _ in range(args.runs)
            ]
            for side in sides:
                first, step = map(spread, zip(*(turn[side] for turn in turns), strict=True))
                print(f"{size}, {side}: first step done after {first}, then each in {step}")


if __name__ == "__main__":
    main()
