"""Two RL steps of the demo's task on SmolLM2-1.7B over a 4-bit base, and then the save.

The exit status is 1 if the process ever held more than 6 GB.
"""

import json
import sys
import tempfile
from pathlib import Path

from memory import peak_of_training

LINE = (
    "sql-shop --model HuggingFaceTB/SmolLM2-1.7B-Instruct --load-in-4bit --lora-rank 16 "
    "--no-sft --steps 2 --minutes none --held-out 0"
)


def main() -> int:
    with tempfile.TemporaryDirectory() as out:
        peak = peak_of_training([*LINE.split(), *sys.argv[1:]], out)
        rows = list(map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines()))
    for row in rows:
        print(
            f"step {row['step']}: {row['episodes']} episodes, {row['tokens_computed']} tokens "
            f"computed, {row['seconds']:.0f} s, logprob_gap {row['logprob_gap']}"
        )
    print(f"peak {peak / 1e9:.1f} GB")
    return int(peak > 6e9)


if __name__ == "__main__":
    sys.exit(main())
