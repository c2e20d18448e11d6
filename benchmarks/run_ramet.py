"""Time `ramet.train` on the workload, and print one JSON object."""

import argparse
import json
import resource
import tempfile
from pathlib import Path

import workload
from transformers import AutoTokenizer

import ramet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args()

    # One step's tasks, used at every step, so that shuffling cannot put two alike in one batch.
    prompts = workload.prompts(AutoTokenizer.from_pretrained(workload.MODEL))
    with tempfile.TemporaryDirectory() as out:
        ramet.train(
            model=workload.MODEL,
            data=[{"prompt": prompt} for prompt in prompts],
            reward=lambda task, episode: workload.reward(episode.reply),
            held_out=0,
            steps=args.steps,
            tasks_per_step=workload.TASKS,
            group_size=workload.SAMPLES,
            max_new_tokens=workload.NEW_TOKENS,
            ignore_eos=True,
            lr=workload.LEARNING_RATE,
            device="cpu",
            dtype=args.dtype,
            keep_checkpoints=0,
            out=out,
            quiet=True,
        )
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    for row in rows:
        assert row["tokens_sampled"] == workload.TASKS * workload.SAMPLES * workload.NEW_TOKENS
        assert row["groups_with_signal"] == workload.TASKS
    names = ("seconds", "sample_seconds", "tokens_flat", "tokens_computed", "logprob_gap")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(json.dumps({name: [row[name] for row in rows] for name in names} | {"peak_bytes": peak}))


if __name__ == "__main__":
    main()
