"""The bookkeeping around the training loop: evaluations, logs, the best model and the summary."""

import json
import logging
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ramet.core.errors import InputError
from ramet.core.store import FORMAT
from ramet.core.task import ENV, Task
from ramet.core.tree import Tree
from ramet.evaluation import measure
from ramet.job import Job
from ramet.learn.batch import Batch
from ramet.learn.schedule import Schedule
from ramet.runs.display import Display, clock, percent
from ramet.runs.folder import RunFolder
from ramet.runs.health import Failures, Signal
from ramet.runs.stats import summarize
from ramet.sampler import Sampler
from ramet.sets import Sets
from ramet.settings import dump_config

log = logging.getLogger(__name__)

_Result = tuple[list[Tree], dict[str, Any]]


class Record:
    def __init__(self, job: Job, sets: Sets, sampler: Sampler, display: Display) -> None:
        self.config, self.sets, self.sampler, self.display = job.config, sets, sampler, display
        self.run = RunFolder(job.config.out, job.name, dump_config(job.config))
        self.summary: dict[str, Any] = {"out": str(self.run.path), "steps": 0, "seconds": 0.0}
        self.stale_evaluations = 0
        self._results: dict[tuple[str, int], _Result] = {}
        self._best: tuple[float, float] | None = None
        self._failures = Failures(max(64, job.config.tasks_per_step * job.config.group_size))
        self._signal = Signal()

    def begin(self) -> None:
        self.run.add_rows("metrics")
        (self.run.path / "checkpoints").mkdir()
        sets = self.sets
        self.display.say(
            f"{self.sampler}; {len(sets.training):,} training tasks, {len(sets.held_out):,} held "
            f"out; writing to {self.run.path}"
        )
        if sets.held_out:
            before = self._evaluate("eval", sets.held_out, "held out, before")[1]
            self.summary |= {"eval_success_before": before["success"], "eval_before": before}
        if self.config.evaluation.every:
            self.validate()

    def check(self, trees: list[Tree]) -> None:
        self._failures.note(trees)
        self._failures.judge()

    def step(
        self, trees: list[Tree], batch: Batch, metrics: Mapping[str, Any], schedule: Schedule
    ) -> str:
        """Log one step, and return a note for the progress bar."""
        stats = summarize(trees)
        del stats["success_interval"]
        if self.config.mix:
            stats["by_env"] = summarize(trees, [ENV])["by"][ENV]
        rewards = ({e.score.value for e in tree.episodes() if e.score} for tree in trees)
        varied = sum(len(values) > 1 for values in rewards)
        row = {"step": schedule.step, **stats, **metrics, "tokens_flat": batch.tokens_flat}
        row |= {"groups_with_signal": varied, "learners": 1}
        self.run.add_trees(f"step-{schedule.step:06}", trees)
        self.run.add_rows("metrics", row)
        self.summary |= {"steps": schedule.step, "seconds": schedule.seconds}
        self.summary |= {"reward": row["reward"], "success": row["success"]}
        note = self.display.step(row, schedule.seconds_left)
        self._signal.note(trees, varied)
        if row["grad_norm"] is None:
            log.warning("Step %d's gradient was not finite, so it was dropped.", schedule.step)
        return note

    def validate(self) -> None:
        """Evaluate during training, and keep the model if it is the best so far."""
        step, sets = self.summary["steps"], self.sets
        name, label = ("validation", "validation") if sets.validation else ("eval", "held out")
        result = self._evaluate(name, sets.validation or sets.held_out, f"{label}, step {step}")[1]
        rank = result["success"], result["reward"]
        self.stale_evaluations += 1
        if self._best is None or rank > self._best:
            self._best, self.stale_evaluations = rank, 0
            self.summary["best"] = {"step": step, "success": rank[0], "picked_on": label}
            self.run.save("checkpoints/best", self._write_model)

    def finish(self, reason: str) -> dict[str, Any]:
        steps, every = self.summary["steps"], self.config.evaluation.every
        self.run.save("model", self._write_model)
        self.summary["ended"] = reason
        if self.sets.held_out:
            trees, after = self._evaluate("eval", self.sets.held_out, "held out, after")
            self.summary |= {"eval_success_after": after["success"], "eval_after": after}
        if every and steps % every:
            self.validate()
        self.run.write_summary(self.summary)

        outcome = ""
        if self.sets.held_out:
            first_trees, before = self._results["eval", 0]
            self.display.breakdown({"before": before, "after": after})
            self.display.answers({"before": first_trees, "after": trees})
            outcome = (
                f" Held-out success: {percent(before['success'])} -> {percent(after['success'])}."
            )
        ended = "" if reason == "finished" else f" ({reason})"
        self.display.say(
            f"\n{steps} steps in {clock(self.summary['seconds'])}{ended}.{outcome}", "bold"
        )
        if best := self.summary.get("best"):
            self.display.say(f"The best model, from step {best['step']}, is in checkpoints/best.")
        asks = self.sets.training[0].messages and not self.config.mix
        command = f'ask {self.run.path} "your question"' if asks else f"eval {self.run.path}"
        self.display.say(f"Try the model: ramet {command}")
        return self.summary

    def abandon(self, error: BaseException) -> None:
        """Keep what was learnt, however the run ends."""
        if isinstance(error, InputError) and not self.summary["steps"]:
            self.run.discard()
            return
        interrupted = isinstance(error, KeyboardInterrupt)
        with uninterrupted():
            self.run.write_summary(
                self.summary | {"ended": "interrupted" if interrupted else "error"}
            )
            if steps := self.summary["steps"]:
                if not (self.run.path / "model").exists():
                    self.run.save("model", self._write_model)
                self.display.say(
                    f"Stopped. The model after step {steps} is in {self.run.path}/model"
                )

    def _evaluate(self, name: str, tasks: list[Task], label: str) -> _Result:
        """Once for each set and step, however many callers want it."""
        step = self.summary["steps"]
        if (name, step) not in self._results:
            file, first = f"{name}-{step:06}", step == 0
            result = measure(
                self.sampler, tasks, self.run, self.display, file, with_baselines=first
            )
            self._results = {k: v for k, v in self._results.items() if k[1] in (0, step)}
            self._results[name, step] = result
            self.run.add_rows("evaluations", {"step": step, "set": name, **result[1]})
            self.display.evaluation(label, result[1])
        return self._results[name, step]

    def _write_model(self, folder: Path) -> None:
        renderer = self.sampler.renderer
        self.sampler.model.module.save_pretrained(folder)
        # The model was trained under this template, which may not be the one that it came with.
        renderer.tokenizer.chat_template = renderer.template.source
        renderer.tokenizer.save_pretrained(folder)
        stamp = {"format": FORMAT, "step": self.summary["steps"]}
        (folder / "ramet.json").write_text(json.dumps(stamp) + "\n", encoding="utf-8")


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back to the end of the block, so that the weights and the log stay in step."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    previous = {n: signal.signal(n, lambda number, frame: caught.append(number)) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if caught:
        signal.raise_signal(caught[0])
