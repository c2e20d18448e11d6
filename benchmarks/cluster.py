"""What Ray's actors gain and cost.

    python benchmarks/cluster.py overlap   # a slow environment, with and without staleness
    python benchmarks/cluster.py driver    # the driver's time and memory, by episodes a step
    python benchmarks/cluster.py loading   # the memory in which a rank loads its share
"""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import ramet

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def slow(task: ramet.Task, episode: ramet.Episode) -> float:
    """Stands for a sandbox or a remote checker, which answers after ten seconds."""
    await asyncio.sleep(10)
    return 0.0


def rows_of(summary: dict) -> list[dict]:
    return list(map(json.loads, Path(summary["out"], "metrics.jsonl").read_text().splitlines()))


def overlap(out: str) -> None:
    options = {"steps": 16, "minutes": None, "limit": 128, "keep_checkpoints": 0, "quiet": True}
    options |= {"add_rewards": {f"{__file__}:slow": 1.0}}
    for staleness in (0, 2):
        # The synchronous run is the quickest that there is: one process, with no weights to send.
        summary = ramet.train("sql-shop", staleness=staleness, out=f"{out}/{staleness}", **options)
        rate = sum(row["episodes"] for row in rows_of(summary)) / summary["seconds"]
        print(
            f"staleness {staleness}: {rate:.2f} episodes a second; held-out success "
            f"{summary['eval_success_before']:.1%} -> {summary['eval_success_after']:.1%}",
            flush=True,
        )


def driver(out: str) -> None:
    """On a model of two small layers, so that the actors take little time."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    small = {"num_hidden_layers": 2, "hidden_size": 18, "intermediate_size": 32, "head_dim": 2}
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **small)).save_pretrained(out)
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(out)
    for episodes in (1000, 3000, 10_000):
        subprocess.run([sys.executable, __file__, "driver", "--of", out, str(episodes)], check=True)


def one_driver(model: str, episodes: int) -> None:
    from ramet.runs.display import Display

    marks, step = [], Display.step
    Display.step = lambda *args, **more: marks.append(time.process_time()) or step(*args, **more)
    ramet.train(
        model=model,
        data=[{"prompt": f"Question {number}"} for number in range(1000)],
        reward=lambda task, episode: len(episode.reply),
        **{"tasks_per_step": episodes // 10, "group_size": 10, "max_new_tokens": 4, "steps": 2},
        **{"learners": 2, "held_out": 0, "keep_checkpoints": 0, "dtype": "float32", "quiet": True},
        out=f"{model}/{episodes}",
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{episodes:>6,} episodes: {marks[1] - marks[0]:.2f} s of CPU a step, peak {peak:.0f} MB")


def loading(out: str) -> None:
    """Memory that is not a map of a file, in each of four ranks, for LoRA on a 1.7B model."""
    from concurrent.futures import ThreadPoolExecutor

    from ramet.cluster.group import Group
    from ramet.cluster.layout import Cluster
    from ramet.cluster.parcel import Parcel
    from ramet.job import Job

    options = {"model": MODEL.replace("135M", "1.7B"), "lora_rank": 8, "dtype": "float32"}
    job, peak = Job.load(None, options | {"learners": 4}), 0
    with Cluster(job.config, True) as cluster, ThreadPoolExecutor() as pool:
        started = pool.submit(Group, Parcel.of(job), cluster, 512)
        while not started.done():
            for child in psutil.Process().children(recursive=True):
                if child.is_running() and child.name().startswith("ray::Learner"):
                    held = child.memory_info()
                    peak = max(peak, held.rss - held.shared)
            time.sleep(0.05)
        started.result()
    print(f"A rank peaks at {peak / 1e9:.1f} GB. The whole model is 6.8 GB in float32.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["overlap", "driver", "loading"])
    parser.add_argument("--of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.of:
        one_driver(args.of[0], int(args.of[1]))
    else:
        with tempfile.TemporaryDirectory() as folder:
            globals()[args.name](folder)
