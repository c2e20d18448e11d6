"""A step of `short` on hybrids of real shapes, with random weights, in ramet and then in TRL.

    python benchmarks/hybrids.py [--shapes lfm2-350m qwen3.5-0.8b] [--micro-batches 8]

A figure is the median of the steps after a warm-up, and TRL is judged by its fastest setting. The
exit status is 1 unless ramet is 4 times as fast, with a `logprob_gap` under 1e-4 in float32.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import compare
import random_model
import torch

from ramet.model.device import Device


def meets_target(shape: str, args: argparse.Namespace) -> bool:
    dtype, device = Device.named().dtype(args.dtype), Device.named().torch
    run = partial(compare.measure, partial(compare.peak_flops, dtype, device), sys.executable)

    def show(label: str, found: dict) -> float:
        print(
            f"{shape:<14}{label:<22}{found['sample_seconds']:7.1f}{found['seconds']:8.1f}"
            f"{found['peak_bytes'] / 1e9:6.1f}{found['flops'] / 1e9:9.0f}",
            flush=True,
        )
        return found["seconds"]

    with tempfile.TemporaryDirectory() as folder:
        random_model.save(shape, device, dtype, Path(folder))
        flags = ["short", f"--model={folder}", f"--dtype={str(dtype).removeprefix('torch.')}"]
        flags += [f"--steps={1 + args.repeats}"] + [f"--tasks={args.tasks}"] * bool(args.tasks)
        ours = run("ramet", flags, {})
        show(f"ramet (gap {ours['logprob_gap']:.0e})", ours)
        fastest = min(
            show(
                f"trl, {size} at once",
                run("trl", [*flags, f"--micro-batch={size}"], compare.KEEP_MEMORY),
            )
            for size in args.micro_batches
        )
    print(f"{shape:<14}{fastest / ours['seconds']:.1f} times as fast", flush=True)
    return fastest >= 4 * ours["seconds"] and (dtype != torch.float32 or ours["logprob_gap"] < 1e-4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shapes", nargs="+", choices=random_model.SHAPES, default=["lfm2-350m", "qwen3.5-0.8b"])
    add("--micro-batches", type=int, nargs="+", default=[8], help="sizes to try for TRL")
    add("--tasks", type=int, help="in place of 8, where memory is short")
    add("--repeats", type=int, default=1, help="of a step")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    args = parser.parse_args()
    print(f"{'':<36} sample    step    GB  GFLOP/s", flush=True)
    return int(not all([meets_target(shape, args) for shape in args.shapes]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
