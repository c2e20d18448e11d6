"""Time a step in ramet and its peers, each in a process of its own, one after the other.

    python benchmarks/compare.py --spider DATA/spider --vllm .venv-vllm/bin/python
    python benchmarks/compare.py --workloads short --methods lora kl ppo-lora

A figure is the median of the steps after a warm-up. A peer is judged by its fastest setting. The
limit is the time that a step's matmuls alone would take at the machine's peak. The exit status is 1
unless every step has its lead over TRL in bfloat16, or reaches 85% of that limit in float32.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import torch
import workload
from transformers import AutoConfig

from ramet.model.device import Device
from ramet.model.patches.matmul import linear

# ramet tunes glibc's allocator in this way by itself, so the peers get the same.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# Left alone, vLLM keeps one of the cores from its threads.
VLLM = {
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
}
MICRO_BATCH = {"short": 8, "schema": 1, "turns": 4, "no-sharing": 2}
"""In episodes. `--micro-batches` tries others."""
LEAD_OF_OTHER_METHODS = 6
SHARE_OF_LIMIT = 0.85


def peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """By ramet's product or torch's, whichever is faster here."""
    size = 8192 if device.type == "cuda" else 2048
    a, best = torch.randn(size, size, dtype=dtype, device=device), 0.0
    own = linear if device.type == "cpu" else torch.nn.functional.linear
    for multiply in (own, torch.nn.functional.linear) * 15:
        start = time.perf_counter()
        float(multiply(a, a)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - start))
    return best


def matmul_flops(method: str, tokens: int, sampled: int, reused: int) -> tuple[float, float]:
    """Those of the linear layers, in sampling and in learning. Attention and LoRA are left out."""
    c, options = AutoConfig.from_pretrained(workload.MODEL), workload.METHODS[method]
    output = c.num_hidden_layers * c.hidden_size * c.num_attention_heads * c.head_dim
    rest = 2 * c.num_key_value_heads * c.head_dim + 3 * c.intermediate_size
    wide = output + c.num_hidden_layers * c.hidden_size * rest
    layers = 2.0 * tokens * (wide + output)
    forward = layers + 2.0 * sampled * c.vocab_size * c.hidden_size
    # A frozen weight has no gradient of its own.
    learning = forward * (2 if "lora_rank" in options else 3)
    if method == "ppo-lora":  # Two epochs, after a pass for the values.
        learning = 2 * learning + layers
    return forward, learning + forward * ("kl" in options) - 2.0 * reused * wide


def measure(peak: Callable, python: str, peer: str, flags: list[str], env: dict) -> dict:
    script = Path(__file__).with_name(f"run_{peer}.py")
    return measure_command(peak, [python, str(script), *flags], env)


def measure_command(peak: Callable, command: list[str], env: dict) -> dict:
    """A shared machine's speed drifts, so its peak is taken on both sides of each run."""
    env = os.environ | env | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    before = peak()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"peak_bytes"')]
    if not lines:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    found = json.loads(lines[-1]) | {"flops": (before + peak()) / 2}
    timed = {key: steps[1:] or steps for key, steps in found.items() if key.endswith("seconds")}
    return found | {key: statistics.median(steps) for key, steps in timed.items()}


def compare(
    name: str, method: str, args: argparse.Namespace, flags: list[str], run: Callable
) -> bool:
    shape, flags = workload.SHAPES[name], [name, f"--method={method}", *flags]
    sampled = shape.tasks * shape.samples * shape.new_tokens * shape.turns
    ours = run(sys.executable, "ramet", [*flags, f"--steps={1 + max(3, args.repeats)}"], {})
    flags.append(f"--steps={1 + args.repeats}")
    title = name if method == "grpo" else f"{name}, {method}"

    def flops(found: dict) -> tuple[float, float]:
        tokens = found.get("tokens", ours["tokens_flat"])
        return matmul_flops(method, tokens, sampled, found.get("tokens_reused", 0))

    def show(label: str, found: dict) -> None:
        line = f"{title:<17}{label:<27}{found['sample_seconds']:7.1f}"
        if step := found.get("seconds"):
            learning = step - found["sample_seconds"]
            line += f"{learning:8.1f}{step:8.1f}{step / ours['seconds']:7.1f}x"
            line += f"{flops(found)[1] / learning / found['flops']:9.0%}"
        print(f"{line:<85}{found['peak_bytes'] / 1e9:6.1f}{found['flops'] / 1e9:9.0f}", flush=True)

    show(f"ramet (gap {ours['logprob_gap']:.0e})", ours)
    limit = sum(flops(ours)) / ours["flops"]
    print(f"{title:<17}{'its limit':<42}{limit:8.1f}{limit / ours['seconds']:8.0%}", flush=True)
    peers = [p for p in args.peers if method == "grpo" or (p == "trl" and method != "ppo-lora")]
    theirs = []
    for peer in peers:
        for size, kind in product(args.micro_batches or [MICRO_BATCH[name]], args.attention):
            own = [f"--micro-batch={size}", f"--attention={kind}"]
            found = run(sys.executable, peer, [*flags, *own], KEEP_MEMORY)
            show(f"{peer}, {kind}, {size} at once", found)
            theirs += [found["seconds"]] * (peer == "trl")
    for mode in args.vllm_modes if args.vllm and method == "grpo" else ():
        path = {"PATH": f"{Path(args.vllm).parent}{os.pathsep}{os.environ['PATH']}"}
        show(f"vllm, {mode}", run(args.vllm, "vllm", [*flags, f"--attention={mode}"], VLLM | path))
    if "--dtype=float32" in flags:
        return limit / ours["seconds"] >= SHARE_OF_LIMIT
    lead = shape.target if method == "grpo" else LEAD_OF_OTHER_METHODS
    return method == "ppo-lora" or min(theirs, default=0) >= lead * ours["seconds"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", nargs="+", choices=workload.SHAPES, default=list(workload.SHAPES))
    add("--methods", nargs="+", choices=workload.METHODS, default=["grpo"])
    add("--peers", nargs="*", choices=["trl", "flat"], default=["trl", "flat"])
    add("--repeats", type=int, default=2, help="of a step; ramet's has at least 3")
    add("--dtype", default="auto", choices=["auto", "float32", "bfloat16"])
    add("--micro-batches", type=int, nargs="+", help="sizes to try for each peer")
    add("--attention", nargs="+", choices=["eager", "sdpa"], help="kinds to try for each peer")
    add("--spider", help="Spider's folder, without which `schema` is left out")
    add("--vllm", help="the Python of an environment that has vLLM")
    add("--vllm-modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    args = parser.parse_args()

    dtype, device = Device.named().dtype(args.dtype), Device.named().torch
    # On a CPU, torch's fused attention is slow in bfloat16.
    eager = device.type == "cpu" and dtype == torch.bfloat16
    args.attention = args.attention or ["eager" if eager else "sdpa"]
    flags = [f"--dtype={str(dtype).removeprefix('torch.')}", f"--spider={args.spider}"]
    run = partial(measure, partial(peak_flops, dtype, device))
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
    print(f"{device}, {torch.get_num_threads()} threads, {dtype}; {versions}")
    print(f"{'workload':<44}sample   learn    step  ratio  of peak     GB  GFLOP/s", flush=True)
    names = [name for name in args.workloads if args.spider or name != "schema"]
    return int(not all([compare(*own, args, flags, run) for own in product(names, args.methods)]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
