"""The demo on three seeds, beside the best that supervised training alone gets from its 12 golds.

That best is picked on the held-out tasks themselves, which can only flatter it.
"""

import argparse
import tempfile

import ramet


def run(**options):
    with tempfile.TemporaryDirectory() as out:
        return ramet.train("sql-shop", out=out, keep_checkpoints=0, quiet=True, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    for seed in args.seeds:
        demo = run(seed=seed)
        shares = (
            f"{demo[f'eval_success_{when}']:.1%}" for when in ("before", "after_sft", "after")
        )
        joins = demo["eval_after"]["by"]["kind"]["join"]["success"]
        print(
            f"seed {seed}: {' -> '.join(shares)}, joins {joins:.1%}, in "
            f"{demo['sft_steps']} + {demo['steps']} steps and {demo['seconds']:.0f} s",
            flush=True,
        )
    for rate, epochs in ((5e-5, 16), (1e-4, 8), (1e-4, 24), (2e-4, 8), (4e-4, 16)):
        alone = run(steps=0, sft_lr=rate, sft_epochs=epochs)["eval_success_after"]
        print(f"supervised alone, {epochs} steps at {rate:g}: {alone:.1%}", flush=True)


if __name__ == "__main__":
    main()
