"""A few steps of two larger models on the shop's SQL task, each in a process of its own.

The exit status is 1 if either needs more than 16 GB.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LIMIT = 16e9
SHOP = str(Path(__file__).with_name("shop.toml"))
RUNS = {
    "granite-4.0-350m, all weights": "--model ibm-granite/granite-4.0-350m --lr 1e-5",
    "SmolLM2-1.7B, LoRA": "--model HuggingFaceTB/SmolLM2-1.7B-Instruct --lora-rank 16 --lr 1e-4",
}


def main() -> int:
    peaks = []
    for label, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as out:
            line = f"{flags} --steps 3 --minutes none --held-out 0"
            command = [sys.executable, "-m", "ramet", "train", SHOP, *line.split(), "--out", out]
            process = subprocess.Popen(command)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit(f"failed: {line}")
            rows = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
        peaks.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        seconds = statistics.fmean(row["seconds"] for row in rows)
        gap = max(row["logprob_gap"] for row in rows)
        print(
            f"{label}: {seconds:.0f} s a step, {peaks[-1] / 1e9:.1f} GB, gap {gap:.1g}", flush=True
        )
    return 0 if max(peaks) <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
