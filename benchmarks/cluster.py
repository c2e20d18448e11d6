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
SHOP = str(Path(__file__).with_name("shop.toml"))


async def slow(task: ramet.Task, episode: ramet.Episode) -> float:
    """Stands for a sandbox or a remote checker, which answers after fifteen seconds."""
    await asyncio.sleep(15)
    return 0.0


def rows_of(summary: dict) -> list[dict]:
    return list(map(json.loads, Path(summary["out"], "metrics.jsonl").read_text().splitlines()))


def overlap(out: str) -> None:
    options = {"minutes": 4, "lr": 2e-5, "keep_checkpoints": 0, "quiet": True}
    options |= {"add_rewards": {f"{__file__}:slow": 1.0}}
    for staleness in (2, 0):
        # The synchronous run is the quickest that there is: one process, with no weights to send.
        summary = ramet.train(SHOP, staleness=staleness, out=f"{out}/{staleness}", **options)
        rate = sum(row["episodes"] for row in rows_of(summary)) / summary["seconds"]
        print(
            f"staleness {staleness}: {summary['steps']} steps, {rate:.2f} episodes/s; "
            f"{summary['eval_success_before']:.1%} -> {summary['eval_success_after']:.1%}",
            flush=True,
        )


def driver(out: str) -> None:
    """On a model of two small layers, so that the actors take little time."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    small = {"num_hidden_layers": 2, "hidden_size": 18, "intermediate_size": 32, "head_dim": 2}
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(MODEL, **small)).save_pretrained(
        out
    )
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
    """One rank of eight, by itself: torch's stand-in for a group moves no data between ranks."""
    from concurrent.futures import ThreadPoolExecutor

    import torch
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from ramet.model.sharded import ShardedModel
    from ramet.model.source import Source

    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    source, peak = Source(MODEL.replace("135M", "1.7B")), 0
    with ThreadPoolExecutor() as pool:
        loaded = pool.submit(ShardedModel, source, torch.device("cpu"), torch.float32, 512, None)
        while not loaded.done():
            held = psutil.Process().memory_info()
            peak = max(peak, held.rss - held.shared)
            time.sleep(0.01)
    whole = 4 * sum(weight.numel() for weight in loaded.result().module.parameters())
    print(
        f"A rank peaks at {peak / 1e9:.1f} GB beside mapped files, for {whole / 1e9:.1f} GB in all."
    )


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
