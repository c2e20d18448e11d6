"""What search gains, in four comparisons with plain sampling. Each prints its own figures.

python benchmarks/search.py sokoban | branch | sparse
python benchmarks/search.py gsm8k --data test.jsonl
"""

import argparse
import json
import random
import statistics
import tempfile
from itertools import count
from pathlib import Path

import ramet
from ramet.envs import FrozenLake


class Runs:
    def __init__(self, folder: str) -> None:
        self.folder, self.numbers = Path(folder), count()

    def __call__(self, command, *source, **options) -> dict:
        out = self.folder / str(next(self.numbers))
        return command(*source, out=out, quiet=True, keep_checkpoints=0, **options)


def report(label: str, summary: dict, key: str = "solved") -> None:
    print(f"{label:<34} {summary[key]:6.1%} {summary['tokens_sampled']:>8,} tokens", flush=True)


def sokoban(run: Runs, args: argparse.Namespace) -> None:
    """MCTS may use no more tokens on any board than independent samples use on the average one."""
    boards = {"limit": args.limit or 100}
    plain = run(ramet.sample, "sokoban", group_size=16, **boards)
    report("16 independent samples", plain)
    budget = plain["tokens_sampled"] // plain["tasks"]
    report("MCTS", run(ramet.sample, "sokoban", search="mcts", **boards))
    capped = run(ramet.sample, "sokoban", search="mcts", token_budget=budget, **boards)
    report(f"MCTS, at most {budget} tokens a board", capped)


def gsm8k(run: Runs, args: argparse.Namespace) -> None:
    """MCTS sees the gold, so its share of solved tasks is data making. A vote's is accuracy."""
    tasks = {"data": args.data, "limit": args.limit or 24}
    plain = run(ramet.sample, "gsm8k", search="majority", group_size=args.samples, **tasks)
    report(f"{args.samples} independent: any right", plain)
    report(f"{args.samples} independent: their vote", plain, "chosen_success")
    options = {"search": "mcts", "step_separator": "\n", "mcts": {"children": 2, "successes": 1}}
    budget = plain["tokens_sampled"] // plain["tasks"]
    report("MCTS: any right", run(ramet.sample, "gsm8k", token_budget=budget, **options, **tasks))


def branch(run: Runs, args: argparse.Namespace) -> None:
    """Held-out success on FrozenLake by tokens sampled, with rewards only at an episode's end."""
    options = {"rewards_at": "end", "steps": None, "total_tokens": args.tokens, "lr_decay": 0}
    options |= {"tasks_per_step": 24, "group_size": 8, "held_out": 150, "evaluation": {"every": 2}}
    for seed in args.seeds:
        for search in ("independent", "branch"):
            out = Path(run(ramet.train, "frozen-lake", search=search, seed=seed, **options)["out"])
            tokens = [row["tokens_sampled"] for row in rows(out / "metrics.jsonl")]
            curve = (
                f"{sum(tokens[: row['step']]):,}: {row['success']:.1%}"
                for row in rows(out / "evaluations.jsonl")
            )
            print(f"seed {seed}, {search:<12}", "  ".join(curve), flush=True)


def sparse(run: Runs, args: argparse.Namespace) -> None:
    """Lakes of 8 by 8 whose goal is at least 9 moves away: GRPO, against search and then SFT."""
    rng, maps = random.Random(0), []
    while len(maps) < 300:
        level = FrozenLake(size=8, holes=0.15).generate(rng)
        (a, b), (c, d) = (divmod("".join(level["map"]).index(mark), 8) for mark in "SG")
        maps += [level] if abs(a - c) + abs(b - d) >= 9 else []
    task = {"data": maps, "held_out": 100, "max_turns": 16}

    settings = {"playout_depth": 0, "successes": 1, "terminals": 0}
    found = run(
        ramet.sample,
        "frozen-lake",
        search="mcts",
        mcts=settings,
        split="training",
        limit=60,
        **task,
    )
    report("MCTS on 60 training maps", found)
    learn = {"algorithm": "sft", "conversations": found["out"], "entropy_bonus": 0, "lr": 5e-5}
    taught = run(ramet.train, "frozen-lake", epochs=2, tasks_per_step=10, **learn, **task)
    before, after = taught["eval_success_before"], taught["eval_success_after"]
    print(f"SFT on its paths, held out: {before:.0%} -> {after:.0%}")

    equal = {"steps": None, "total_tokens": found["tokens_sampled"], "tasks_per_step": 16}
    plain = run(ramet.train, "frozen-lake", **equal, **task)
    steps = rows(Path(plain["out"], "metrics.jsonl"))
    signal = statistics.fmean(row["groups_with_signal"] / 16 for row in steps)
    report("GRPO, held out after", plain, "eval_success_after")
    print(f"{signal:.1%} of its groups had any signal")


def rows(path: Path) -> list[dict]:
    return list(map(json.loads, path.read_text().splitlines()))


def main() -> None:
    comparisons = {function.__name__: function for function in (sokoban, gsm8k, branch, sparse)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=comparisons)
    parser.add_argument("--data", help="GSM8K's test file")
    parser.add_argument("--limit", type=int, help="boards or problems")
    parser.add_argument("--samples", type=int, default=8, help="for each GSM8K problem")
    parser.add_argument("--tokens", type=int, default=5000, help="for each run of branch")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        comparisons[args.comparison](Runs(folder), args)


if __name__ == "__main__":
    main()
