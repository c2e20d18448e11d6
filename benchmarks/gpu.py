"""Measure ramet on a GPU, in ten minutes, with no network and no model files.

    python benchmarks/gpu.py --out gpu-results

The models are random ones of Qwen3's shapes. Each measurement has a process and a time limit of its
own, and adds to its part's JSON file as soon as it has a result. The folder holds nothing of yours,
so it can be sent with a report. `--rehearse` runs every part on a tiny model, also with no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LIMITS = {"model": 40, "exactness": 90, "memory": 70, "sampling": 60, "learning": 40, "step": 300}
"""In seconds. What one part does not use is left to those after it."""
ON_REQUEST = {"recipes": 300}
"""These need 80 GB, and run only if `--parts` names them."""
TARGETS = {"short": 3, "schema": 5}
"""How many times as fast as TRL a step is meant to be."""
MEASUREMENTS = {
    "model": ["model"],
    "exactness": ["exactness"],
    "memory": ["memory", "memory --lora"],
    "recipes": ["recipes --recipe math-24gb", "recipes --recipe math-80gb"],
    "sampling": ["sampling"],
    "learning": ["learning"],
    "step": [f"step --trainer {trainer}" for trainer in ("ramet", "trl", "flat")],
}


def results(out: Path, part: str) -> list[dict]:
    path = out / f"{part}.json"
    return json.loads(path.read_text()) if path.exists() else []


def record(out: Path, part: str, row: dict) -> None:
    (out / f"{part}.json").write_text(json.dumps([*results(out, part), row], indent=2) + "\n")
    print(part, json.dumps(row), file=sys.__stdout__, flush=True)


def measure(line: str, seconds: float, flags: list[str], out: Path) -> bool:
    script = Path(__file__).with_name("gpu_parts.py")
    command = [sys.executable, "-u", str(script), *line.split(), *flags, f"--out={out}"]
    with (out / "log.txt").open("a") as log:
        try:
            env = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}
            status = subprocess.run(command, stderr=log, env=env, timeout=seconds).returncode
            failure = f"exit status {status}; see log.txt" if status else None
        except subprocess.TimeoutExpired:
            failure = f"it was stopped after {seconds:.0f} s"
    if failure:
        record(out, line.split()[0], {"measurement": line, "failure": failure})
    return not failure


def ratios(out: Path) -> dict[str, dict[str, float]]:
    """For each workload, how many times as fast ramet is as each peer's fastest setting."""
    best: dict[str, dict[str, float]] = {}
    for row in results(out, "step"):
        if "trainer" in row and "seconds" in row:
            own = best.setdefault(row["workload"], {})
            own[row["trainer"]] = min(row["seconds"], own.get(row["trainer"], row["seconds"]))
    return {
        name: {peer: round(own[peer] / own["ramet"], 2) for peer in own if peer != "ramet"}
        for name, own in best.items()
        if "ramet" in own
    }


def main() -> int:
    parser, limits = argparse.ArgumentParser(description=__doc__), LIMITS | ON_REQUEST
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--parts", nargs="+", choices=list(limits)[1:], default=list(LIMITS)[1:])
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for name in ("log.txt", *(f"{part}.json" for part in limits)):
        (args.out / name).unlink(missing_ok=True)

    fine, deadline = True, time.monotonic()
    with tempfile.TemporaryDirectory() as model:
        flags = [f"--model={model}", *["--rehearse"] * args.rehearse]
        for part in ("model", *args.parts):
            deadline += limits[part] * (5 if args.rehearse else 1)
            for line in MEASUREMENTS[part]:
                fine &= measure(line, max(deadline - time.monotonic(), 1), flags, args.out)
            if part == "model" and not fine:
                sys.exit((args.out / "log.txt").read_text())
    found = ratios(args.out)
    print(json.dumps({"times_as_fast": found}))
    if "step" in args.parts and not args.rehearse:
        fine &= all(found.get(name, {}).get("trl", 0) >= TARGETS[name] for name in TARGETS)
    return 0 if fine else 1


if __name__ == "__main__":
    sys.exit(main())
