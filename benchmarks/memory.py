"""The memory that `ramet check` foretells, against the peak of a run on word problems.

Each run takes two steps and saves. The exit status is 1 if an estimate is off by more than a fifth.
"""

import json
import os
import subprocess
import sys
import tempfile

RAMET = [sys.executable, "-m", "ramet"]
TASK = "--data word-problems --reward gsm8k --max-new-tokens 64 --tasks-per-step 4"
LORA = " --lora-rank 16"
MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
)
RUNS = [model + how for model in MODELS for how in ("", LORA)]


def peak_of_training(flags: list[str], out: str) -> int:
    """The most bytes that the process held at once, mapped files included."""
    process = subprocess.Popen([*RAMET, "train", *flags, "--out", out])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(flags)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> int:
    errors = []
    for run in RUNS:
        line = f"--model {run} {TASK} --steps 2 --held-out 0 --generated-tasks 64"
        flags = [*line.split(), *sys.argv[1:]]
        report = subprocess.run([*RAMET, "check", *flags, "--json"], capture_output=True).stdout
        with tempfile.TemporaryDirectory() as out:
            peak = peak_of_training(flags, out)
        errors.append((estimate := json.loads(report)["memory_bytes"]) / peak - 1)
        sizes = f"estimate {estimate / 1e9:.1f} GB, peak {peak / 1e9:.1f} GB"
        print(f"{run}: {sizes}, {errors[-1]:+.0%}", flush=True)
    return int(max(map(abs, errors)) > 0.2)


if __name__ == "__main__":
    sys.exit(main())
