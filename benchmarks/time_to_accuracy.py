"""Held-out success against time: the `sql` recipe, and TRL's `SFTTrainer` and then `GRPOTrainer`.

    python benchmarks/time_to_accuracy.py DATA/spider-train --out runs/race

Both get the same pairs, prompts, gold queries and reward. The clock runs from the start of each
side's process, and stands still while a snapshot is saved. All snapshots are judged afterwards, by
`ramet eval`. TRL has ramet's rates, batches and numbers of steps unless it is given its own. Choose
those with `--validation`, which judges on a quarter of the training pairs in place of the unseen.
If TRL never comes near the better final score, all of its time is counted, and no more.
If ramet never does, that seed's ratio is zero.
"""

import argparse
import csv
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable
from pathlib import Path

from one_database import write_pairs

import ramet
from ramet.rewards import SqlReward

WITHIN = 0.02
"""Of the better side's final success."""
Curve = list[tuple[float, float]]


class Snapshots:
    """Each is a folder that is named for the clock's seconds."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.folder, self.start = args.out / "snapshots", args.start
        self.step_ended = time.time()

    def end_step(self) -> None:
        self.step_ended = time.time()

    def take(self, write: Callable[[Path], object]) -> None:
        if not (folder := self.folder / f"{self.step_ended - self.start:.2f}").exists():
            write(folder)
        self.start += time.time() - self.step_ended
        self.end_step()


def train_ramet(args: argparse.Namespace) -> None:
    snapshots, run = Snapshots(args), args.out / "run"

    class Snapshot(ramet.Callback):
        def on_step(self, *row: object) -> None:
            snapshots.end_step()

        def on_save(self, step: int, folder: Path) -> None:
            if folder.parent.name == "checkpoints":
                snapshots.take(lambda out: ramet.export(run, out))

    ramet.train(
        "sql",
        **{"model": args.model} if args.model else {},
        **{"minutes": args.minutes} if args.minutes else {},
        db=args.db,
        data=args.data,
        held_out=0,
        seed=args.seeds[0],
        save_every=args.every,
        keep_checkpoints=1,
        callbacks=[Snapshot()],
        out=run,
    )
    shutil.rmtree(run / "checkpoints")


def train_trl(args: argparse.Namespace) -> None:
    """It reads its settings, prompts and golds from ramet's run of the same seed."""
    from datasets import Dataset
    from run_trl import common_settings
    from transformers import AutoTokenizer, GenerationConfig, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    from ramet.model.device import Device

    args.dtype = str(Device.named().dtype()).removeprefix("torch.")
    snapshots, run = Snapshots(args), args.out.with_name(f"ramet-{args.seeds[0]}") / "run"
    ours = tomllib.loads((run / "config.toml").read_text("utf-8"))
    summary = json.loads((run / "summary.json").read_text("utf-8"))
    tokenizer, prefill = AutoTokenizer.from_pretrained(ours["model"]), ours["prefill"]
    tasks = {task.id: task for task in ramet.read_tasks(args.data)}
    judge = SqlReward(args.db, error=ours["sql"]["reward_error"])
    prompts, examples = [], []
    for row in map(json.loads, (run / "demonstrations.jsonl").read_text("utf-8").splitlines()):
        *chat, gold = row["messages"]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        prompts.append({"prompt": text + prefill, "task": row["id"]})
        asked = tokenizer.encode(text + prefill)
        reply = tokenizer.encode(gold["content"].removeprefix(prefill))
        examples.append({"input_ids": asked + reply, "labels": [-100] * len(asked) + reply})

    def reward(completions: list[str], task: list[str], **columns: object) -> list[float]:
        replies = ([{"role": "assistant", "content": prefill + text}] for text in completions)
        episodes = map(ramet.Episode.of, replies)
        return [judge(tasks[n], own).value for n, own in zip(task, episodes, strict=True)]

    # A snapshot must not keep GRPO's end tokens below: "';" would lose its quote when judged.
    generation = GenerationConfig.from_pretrained(ours["model"])

    class Snapshot(TrainerCallback):
        def __init__(self, every: int) -> None:
            self.every = every

        def on_step_end(self, settings, state, control, model, **others) -> None:
            snapshots.end_step()
            if state.global_step % self.every == 0 or state.global_step == state.max_steps:
                parts = model, tokenizer, generation
                snapshots.take(lambda out: [part.save_pretrained(out) for part in parts])

    def settings(batch: int, lr: float, steps: int, warmup: int, decay: float) -> dict:
        return common_settings(args, str(args.out / "run")) | {
            "per_device_train_batch_size": args.trl_micro_batch,
            "gradient_accumulation_steps": batch // args.trl_micro_batch,
            "learning_rate": lr,
            "max_steps": steps,
            "warmup_steps": warmup,
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"num_decay_steps": math.ceil(decay * steps)},
            "seed": args.seeds[0],
        }

    lr, steps = args.trl_sft_lr or 10 * ours["lr"], args.trl_sft_steps or summary["sft_steps"]
    batch = args.trl_sft_batch or ours["sft_batch_size"]
    config = SFTConfig(**settings(batch, lr, steps, 3, 1 / 3), max_length=None)
    if args.trl_float32_weights:
        config.model_init_kwargs["dtype"] = "float32"
    # Both sides have a snapshot after the same numbers of examples.
    callbacks = [Snapshot(args.every * ours["sft_batch_size"] // batch)]
    dataset = Dataset.from_list(examples)
    supervised = SFTTrainer(ours["model"], config, train_dataset=dataset, callbacks=callbacks)
    supervised.train()
    if not (steps := summary["steps"] if args.trl_steps is None else args.trl_steps):
        return

    model, episodes = supervised.model, ours["tasks_per_step"] * ours["group_size"]
    del supervised
    # TRL has no stop strings, so each token that holds one ends a reply.
    stops = [n for n in range(len(tokenizer)) if ";" in tokenizer.decode(n)]
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, *stops]
    rates = args.trl_lr or ours["lr"], steps, ours["warmup_steps"], ours["lr_decay"]
    config = GRPOConfig(
        **settings(episodes, *rates) | {"model_init_kwargs": None},
        num_generations=ours["group_size"],
        max_completion_length=ours["max_new_tokens"],
        loss_type="dr_grpo",
        scale_rewards="none",
    )
    dataset, callbacks = Dataset.from_list(prompts), [Snapshot(args.every)]
    GRPOTrainer(
        model, reward, config, dataset, processing_class=tokenizer, callbacks=callbacks
    ).train()


def curve(args: argparse.Namespace, side: str, seed: int, data: dict[str, str]) -> Curve:
    """One that is there already is read, so that a side can be run again with other settings."""
    from compare import KEEP_MEMORY

    out = args.out / f"{side}-{seed}"
    if (stored := out / "curve.json").exists():
        return json.loads(stored.read_text())
    own = {"side": side, "seeds": seed, "out": out, "db": data["db"], "data": data["data"]}
    flags = [f"--{name}={value}" for name, value in (own | {"start": time.time()}).items()]
    command = [sys.executable, __file__, *sys.argv[1:], *flags]
    subprocess.run(command, env=os.environ | KEEP_MEMORY, stdout=sys.stderr, check=True)
    points = []
    for folder in sorted((out / "snapshots").iterdir(), key=lambda path: float(path.name)):
        options = {"db": data["db"], "data": data["eval_data"], "out": folder / "eval"}
        found = ramet.evaluate("sql", model=folder, quiet=True, **options)
        points.append((float(folder.name), found["success"]))
        shutil.rmtree(folder)
    stored.write_text(json.dumps(points))
    return points


def for_validation(data: dict[str, str]) -> dict[str, str]:
    with Path(data["data"]).open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    for option, part in (("eval_data", rows[: len(rows) // 4]), ("data", rows[len(rows) // 4 :])):
        with Path(data[option]).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *part])
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("spider_train", type=Path)
    add("--out", type=Path, required=True)
    add("--database", default="college_1")
    add("--validation", action="store_true")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--every", type=int, default=8, help="steps between snapshots")
    add("--model", help="in place of the recipe's")
    add("--minutes", type=float, help="ramet's, in place of the recipe's")
    for name in ("--trl-sft-lr", "--trl-lr"):
        add(name, type=float)
    for name in ("--trl-sft-batch", "--trl-sft-steps", "--trl-steps"):
        add(name, type=int)
    add("--trl-micro-batch", type=int, default=4)
    add("--trl-float32-weights", action="store_true", help="so that no small update rounds away")
    add("--attention", default="sdpa", choices=["eager", "sdpa"], help="TRL's")
    for name, kind in (("--side", str), ("--db", str), ("--data", str), ("--start", float)):
        add(name, type=kind, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        {"ramet": train_ramet, "trl": train_trl}[args.side](args)
        return

    data, ratios = write_pairs(args.spider_train, args.database, args.out), []
    data = for_validation(data) if args.validation else data
    for seed in args.seeds:
        curves = {side: curve(args, side, seed, data) for side in ("ramet", "trl")}
        goal, reached = max(points[-1][1] for points in curves.values()) - WITHIN, {}
        for side, points in curves.items():
            reached[side] = next((at for at, success in points if success >= goal), math.inf)
            shown = ", ".join(f"{at:.0f} s {success:.1%}" for at, success in points)
            when = "never" if math.isinf(reached[side]) else f"after {reached[side]:.0f} s"
            print(f"seed {seed}, {side}: {goal:.1%} {when}. {shown}", flush=True)
        ratios.append(min(reached["trl"], curves["trl"][-1][0]) / reached["ramet"])
    if median := statistics.median(ratios):
        print(f"TRL takes {median:.1f} times as long, as the median of the seeds.")
    else:
        print(f"On most seeds, ramet is never within {100 * WITHIN:.0f} points of TRL's score.")


if __name__ == "__main__":
    main()
