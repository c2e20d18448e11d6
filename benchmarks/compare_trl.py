"""Time one GRPO step in ramet and in TRL, each in a process of its own, one after the other.

TRL is tried at several settings and judged by its fastest. The exit status is 1 unless ramet is at
least five times as fast as that, in no more memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from ramet.model.hardware import pick_device, pick_dtype

TARGET = 5.0
# ramet tunes glibc's allocator in this way by itself, so TRL is offered the same.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run(label: str, script: str, flags: list[str], env: dict[str, str]) -> dict:
    command = [sys.executable, str(Path(__file__).with_name(script)), *flags]
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{label} failed:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    # The first step pays for warming up, in both.
    result |= {"label": label, "step": statistics.median(result["seconds"][1:])}
    steps = ", ".join(f"{seconds:.1f}" for seconds in result["seconds"])
    memory = result["peak_bytes"] / 1e9
    print(f"{label:<48} {result['step']:6.1f} s {memory:5.1f} GB   steps: {steps}", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2, help="for each setting of TRL; at least 2")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[4, 8, 16])
    args = parser.parse_args()
    dtype = str(pick_dtype(args.dtype, pick_device("cpu"))).removeprefix("torch.")

    def trl(size: int, attention: str, tuned: bool) -> dict:
        label = f"TRL, micro-batch {size}, {attention}" + ", tuned allocator" * tuned
        flags = [f"--dtype={dtype}", f"--steps={args.steps}", f"--micro-batch={size}"]
        flags.append(f"--attention={attention}")
        result = run(label, "run_trl.py", flags, KEEP_MEMORY if tuned else {})
        return result | {"size": size}

    ours = run(f"ramet, {dtype}", "run_ramet.py", [f"--dtype={dtype}", "--steps=4"], {})
    tried = [trl(size, "sdpa", True) for size in args.micro_batches]
    size = min(tried, key=lambda result: result["step"])["size"]
    tried += [trl(size, "eager", True), trl(size, "sdpa", False)]
    best = min(tried, key=lambda result: result["step"])

    speed, memory = best["step"] / ours["step"], ours["peak_bytes"] / best["peak_bytes"]
    print(
        f"\nramet computed {ours['tokens_computed'][-1]:,} of {ours['tokens_flat'][-1]:,} tokens, "
        f"with a log-probability gap of {max(ours['logprob_gap']):.2g}.\n"
        f"It is {speed:.1f} times as fast as {best['label']}, in {memory:.0%} of the memory."
    )
    return 0 if speed >= TARGET and memory <= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
