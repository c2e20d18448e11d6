"""Train each algorithm on the shop's SQL task, for the same number of sampled tokens.

All get `shop.toml`'s prompt, reward and learning rate, and only their own preset besides.
"""

import argparse
import tempfile
from pathlib import Path

import ramet
from ramet.config.presets import PRESETS

SHOP = str(Path(__file__).with_name("shop.toml"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=12_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--algorithms", nargs="+", default=[name for name in PRESETS if name != "sft"]
    )
    args = parser.parse_args()

    print("| Algorithm | Steps | Tokens sampled | Before | After | 95% interval |")
    print("|---|---|---|---|---|---|")
    for name in args.algorithms:
        with tempfile.TemporaryDirectory() as out:
            limits = {"minutes": None, "total_tokens": args.tokens, "keep_checkpoints": 0}
            run = ramet.train(SHOP, algorithm=name, seed=args.seed, out=out, quiet=True, **limits)
        low, high = run["eval_after"]["success_interval"]
        print(
            f"| `{name}` | {run['steps']} | {run['tokens_sampled']:,} "
            f"| {run['eval_success_before']:.1%} | {run['eval_success_after']:.1%} "
            f"| {low:.0%} to {high:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
