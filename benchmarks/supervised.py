"""Time supervised steps of the `spider` recipe, and TRL's `SFTTrainer` on the very same tokens.

    python benchmarks/supervised.py DATA/spider-train/train.json [--micro-batches 1 4]

A figure is the sum of the steps after a warm-up, and TRL is judged by its fastest setting.
"""

import argparse
import json
import random
import sys
import tempfile
from functools import partial
from pathlib import Path

import compare
import workload

from ramet.model.device import Device

DATABASES = 24


def time_ramet(args: argparse.Namespace) -> list[float]:
    """It leaves each step's examples in `args.batches`, for the peer."""
    import ramet

    seconds, batches = [], []

    class Keep(ramet.Callback):
        def on_step(self, step: int, metrics: dict, trees: list[ramet.Tree]) -> None:
            seconds.append(metrics["seconds"])
            batches.append([(t.sequence(0), len(t.turns[0].sampled_ids)) for t in trees])
            if len(batches) == args.steps:
                raise ramet.StopTraining

    rows = json.loads(args.questions.read_text("utf-8"))
    names = random.Random(0).sample(sorted({row["db_id"] for row in rows}), DATABASES)
    with tempfile.TemporaryDirectory() as out:
        ramet.train(
            "spider",
            data=[row for row in rows if row["db_id"] in names],
            db_root=args.questions.parent / "database",
            held_out=0,
            steps=0,
            dtype=args.dtype,
            callbacks=[Keep()],
            keep_checkpoints=0,
            out=out,
        )
    args.batches.write_text(json.dumps(batches))
    return seconds


def time_trl(args: argparse.Namespace) -> list[float]:
    from datasets import Dataset
    from run_trl import Stopwatch, common_settings
    from trl import SFTConfig, SFTTrainer

    batches, stopwatch, (size,) = (
        json.loads(args.batches.read_text()),
        Stopwatch(),
        args.micro_batches,
    )
    # In order of length, a micro-batch has next to no padding.
    rows = [
        {"input_ids": ids, "labels": [-100] * (len(ids) - reply) + ids[-reply:]}
        for batch in batches
        for ids, reply in sorted(batch, key=lambda example: len(example[0]))
    ]
    with tempfile.TemporaryDirectory() as out:
        config = SFTConfig(
            **common_settings(args, out),
            per_device_train_batch_size=size,
            gradient_accumulation_steps=len(batches[0]) // size,
            train_sampling_strategy="sequential",
            max_length=None,
            max_steps=len(batches),
        )
        dataset = Dataset.from_list(rows)
        SFTTrainer(workload.MODEL, config, train_dataset=dataset, callbacks=[stopwatch]).train()
    return stopwatch.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", type=Path, help="in Spider's layout, with its folder `database` beside it")
    add("--steps", type=int, default=4, help="the first is a warm-up")
    add("--micro-batches", type=int, nargs="+", default=[1, 4], help="sizes to try for TRL")
    add("--attention", default="sdpa", choices=["eager", "sdpa"], help="TRL's")
    add("--dtype", default=str(Device.named().dtype()).removeprefix("torch."))
    add("--side", choices=["ramet", "trl"], help=argparse.SUPPRESS)
    add("--batches", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        workload.report(steps={"ramet": time_ramet, "trl": time_trl}[args.side](args))
        return

    device = Device.named()
    peak = partial(compare.peak_flops, device.dtype(args.dtype), device.torch)
    with tempfile.TemporaryDirectory() as folder:
        flags = [*sys.argv[1:], f"--batches={folder}/batches.json"]
        sides = {"ramet": ["--side=ramet"]}
        sides |= {
            f"trl, {n} at once": ["--side=trl", f"--micro-batches={n}"] for n in args.micro_batches
        }
        totals = []
        for label, own in sides.items():
            command = [sys.executable, __file__, *flags, *own]
            found = compare.measure_command(peak, command, compare.KEEP_MEMORY)
            totals.append(sum(found["steps"][1:]))
            print(
                f"{label:<16}{totals[-1]:7.1f} s{totals[-1] / totals[0]:6.1f}x"
                f"{found['peak_bytes'] / 1e9:6.1f} GB{found['flops'] / 1e9:6.0f} GFLOP/s",
                flush=True,
            )


if __name__ == "__main__":
    main()
