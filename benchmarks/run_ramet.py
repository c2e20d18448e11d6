"""Time `ramet.train` on a workload, and print one JSON object."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import workload

import ramet
from ramet.model.trie import TokenTrie


class Again(ramet.Env):
    def step(self, message: ramet.Message) -> ramet.Step:
        return ramet.Step(workload.OBSERVATION)


def run(args: argparse.Namespace, work: workload.Workload) -> dict:
    shape = work.shape
    with tempfile.TemporaryDirectory() as out:
        ramet.train(
            model=work.model,
            # One step's tasks, used at every step, so that no two alike come in one batch.
            data=[{"prompt": chat} for chat in work.chats],
            env=Again if shape.turns > 1 else None,
            reward=lambda task, episode: workload.reward(episode.steps),
            held_out=0,
            steps=args.steps,
            tasks_per_step=len(work.chats),
            group_size=shape.samples,
            max_turns=shape.turns,
            max_new_tokens=shape.new_tokens,
            ignore_eos=True,
            lr=workload.LEARNING_RATE,
            dtype=args.dtype,
            keep_checkpoints=0,
            profile=not args.no_profile,
            out=out,
            **workload.METHODS[args.method],
            **{} if args.reuse_mb is None else {"reuse_mb": args.reuse_mb},
        )
        rows = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        trees = ramet.read_trees(Path(out, f"trees/step-{args.steps:06}.jsonl"))
        paths = [np.array(tree.sequence(leaf)) for tree in trees for leaf in tree.leaves()]
    for row in rows:
        assert row["tokens_sampled"] == len(work.prompts) * shape.new_tokens * shape.turns
        assert row["groups_with_signal"] == len(work.chats)
    return {
        "seconds": [row["seconds"] for row in rows],
        "sample_seconds": [row["sample_seconds"] for row in rows],
        "tokens": len(TokenTrie.merge(paths)),
        "tokens_reused": rows[-1]["tokens_reused"],
        "tokens_flat": rows[-1]["tokens_flat"],
        "logprob_gap": max(row["logprob_gap"] for row in rows),
        "profile": rows[-1].get("profile"),
    }


if __name__ == "__main__":
    workload.report(**run(*workload.arguments(__doc__)))
