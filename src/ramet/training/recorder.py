"""The bookkeeping around the training loop: logs, checkpoints, the model and the summary."""

import json
import logging
import time
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from ramet.config.load import dump_config
from ramet.core.errors import InputError, Lost, StorageError
from ramet.core.signals import uninterrupted
from ramet.core.task import ENV
from ramet.core.tree import Tree
from ramet.learner.batch import flat_tokens
from ramet.learner.filters import spread
from ramet.learner.schedule import Progress, Schedule, SftProgress
from ramet.runs import checkpoints
from ramet.runs.checkpoints import Checkpoint
from ramet.runs.display import Display, clock, with_interval
from ramet.runs.folder import DEMONSTRATIONS, RunFolder, stamped_step
from ramet.runs.health import Collapse, Failures, Signal
from ramet.runs.stats import summarize
from ramet.runs.trackers import Trackers
from ramet.runtime.job.job import Job
from ramet.runtime.job.resume import fingerprint
from ramet.runtime.job.splits import Sets
from ramet.runtime.registry.algorithm import compares_within_groups
from ramet.training.demonstrations import Demonstrations
from ramet.training.logprob_check import MOST_GAP
from ramet.training.model_card import write_card
from ramet.training.step import Trainer
from ramet.training.validation import Standing, Watch

log = logging.getLogger(__name__)


class Record:
    """Leaving its `with` block by an error or a signal keeps what was learnt."""

    def __init__(
        self,
        job: Job,
        sets: Sets,
        trainer: Trainer,
        display: Display,
        run: RunFolder | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.config, self.sets, self.trainer, self.display = job.config, sets, trainer, display
        config, text = job.config, dump_config(job.config)
        state = checkpoint.state if checkpoint else {}
        self.progress = at = Progress(**state.get("progress", {"kl": config.kl}))
        self.sft = SftProgress(**state.get("sft", {}))
        if run:
            checkpoints.roll_back(run, checkpoint)
            run.write_text("config.toml", text)
        self.run = run or RunFolder.create(config.out, job.name, text, resume=job.resume)
        standing = Standing(**state.get("standing", {}))
        (self.run.path / "checkpoints").mkdir(exist_ok=True)
        self.trackers = Trackers(config.trackers, self.run.path, tomllib.loads(text), at.step)
        self.watch = Watch(
            sets, trainer.sampler, self.run, display, standing, self.trackers, self.sft
        )
        self.summary: dict[str, Any] = state.get("summary", {"steps": 0, "seconds": 0.0})
        self.summary |= {"out": str(self.run.path)}
        self._failures = Failures(max(64, config.tasks_per_step * config.group_size))
        self._signal = Signal(advise_sft=not config.sft)
        self._collapse = Collapse(self.run.rows("metrics")[self.sft.step :])
        self._saved, self._epochs, self._epoch_save_due = self._position, self._epoch, 0.0
        self._mid_step = self._warned_of_gap = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error:
                self._abandon(error)
        finally:
            self.trackers.close()
            self.run.close()

    def begin(self) -> None:
        sets, begun = self.sets, self.progress.step or self.sft.step
        self.run.add_rows("metrics")
        self.trainer.sampler.keep_tokenizer(self.run)
        if self.config.keep_checkpoints:
            self.trainer.learner.check_sees(self.run.path / "checkpoints")
        doing = f"going on from {self._label(self._position)} in" if begun else "writing to"
        self.display.say(
            f"{self.trainer.sampler}; {len(sets.training):,} training tasks, "
            f"{len(sets.held_out):,} held out; {doing} {self.run.path}"
        )
        if sets.held_out and not begun:
            before = self.watch.held_out(0, "before")
            self.summary |= {"eval_success_before": before["success"], "eval_before": before}

    def begin_sft(self, demonstrations: Demonstrations) -> None:
        rows = (
            {"id": tree.task.id, "messages": tree.episodes()[0].messages}
            for tree in demonstrations.trees
        )
        self.run.write_text(DEMONSTRATIONS, "".join(f"{json.dumps(row)}\n" for row in rows))
        self.summary |= demonstrations.counts()
        self.display.say(f"Supervised phase, on {len(demonstrations.trees):,} demonstrations")

    def sft_step(
        self, trees: list[Tree], metrics: Mapping[str, Any], examples: int, schedule: Schedule
    ) -> str:
        """Log one supervised step, and return a note for the progress bar."""
        at = self.sft
        at.advance(metrics["seconds"], metrics["tokens_trained"], len(trees))
        row = {"sft_step": at.step, "epoch": at.tasks / examples, **metrics}
        self.run.add_rows("metrics", row)
        self.trackers.log("sft", at.step, row, [])
        self.summary |= {"sft_steps": at.step, "sft_seconds": at.seconds, "seconds": at.seconds}
        if row["grad_norm"] is None:
            log.warning("Supervised step %d had a gradient that was not finite.", at.step)
        return self.display.sft_step(row, schedule.seconds_left(at))

    def between_sft_steps(self) -> None:
        if self.config.save_every and self.sft.step % self.config.save_every == 0:
            self._checkpoint()

    def end_sft(self) -> None:
        """The phase is saved before it is evaluated, which may take long."""
        self._checkpoint()

    def evaluate_after_sft(self) -> None:
        """A run that resumes from the phase's last checkpoint has this still to do."""
        if self.sft.step and self.sets.held_out and not self.progress.step:
            result = self.watch.held_out(0, "after the supervised phase")
            self.summary |= {"eval_success_after_sft": result["success"], "eval_after_sft": result}

    def check(self, trees: list[Tree]) -> None:
        self._failures.note(trees)
        self._failures.judge()

    @contextmanager
    def whole_step(self) -> Iterator[Callable[[], None]]:
        """Yields what to call before the weights change. From then on, signals wait for the end."""
        with ExitStack() as stack:

            def changing() -> None:
                if not self._mid_step:
                    stack.enter_context(uninterrupted())
                    self._mid_step = True

            yield changing
            self._mid_step = False

    def step(
        self, trees: list[Tree], drawn: int, metrics: Mapping[str, Any], schedule: Schedule
    ) -> str:
        """Log one step, and return a note for the progress bar."""
        stats, at = summarize(trees), self.progress
        at.advance(metrics["seconds"], stats["tokens_sampled"], drawn)
        del stats["success_interval"]
        if self.config.only_conversations:
            stats |= dict.fromkeys(("reward", "success", "solved"))  # Nothing was played.
        elif self.config.mix:
            stats["by_env"] = summarize(trees, [ENV])["by"][ENV]
        varied = sum(spread(tree) > 0 for tree in trees)
        row = {"step": at.step, **stats, **metrics, "tokens_flat": sum(map(flat_tokens, trees))}
        row |= {
            "groups": len(trees),
            "groups_with_signal": varied,
            "learners": self.config.learners,
        }
        self.run.add_trees(f"step-{at.step:06}", trees)
        self.run.add_rows("metrics", row)
        self.trackers.log("train", at.step, row, trees)
        skipped = self.summary.get("updates_skipped", 0) + row["updates_skipped"]
        self.summary |= {"steps": at.step, "seconds": self.sft.seconds + at.seconds}
        self.summary |= {"tokens_sampled": at.tokens}
        self.summary |= {key: row[key] for key in ("reward", "success")}
        self.summary |= {"updates_skipped": skipped}

        supervised = self.config.credit == "best"
        note = self.display.step(row, schedule.seconds_left(at), loss=supervised)
        rewards = {e.score.value for tree in trees for e in tree.episodes() if e.score}
        signal = varied if compares_within_groups(self.config) else len(rewards) > 1
        self._signal.note(trees, bool(row["updates"] if supervised else signal))
        self._collapse.note(row)
        gap = 0 if self.config.staleness else row["logprob_gap"] or 0
        if self.config.external and gap > MOST_GAP and not self._warned_of_gap:
            self._warned_of_gap = True
            log.warning(
                "logprob_gap is %.2f: the engine may not have taken all of the weights.", gap
            )
        if row["updates_skipped"]:
            log.warning("Step %d had a gradient that was not finite, and skipped it.", at.step)
        return note

    def between_steps(self) -> str | None:
        """Evaluate and save, where those are due. Says why training should stop, if it should."""
        config, at = self.config, self.progress
        every, patience = config.evaluation.every, config.evaluation.patience
        if every and at.step % every == 0:
            self.watch.validate(at.step, self._write_model)
        epoch_ended = self._epoch > self._epochs and at.seconds >= self._epoch_save_due
        if epoch_ended or (config.save_every and at.step % config.save_every == 0):
            self._checkpoint()
        self._epochs = self._epoch
        return "no improvement" if patience and self.watch.standing.stale >= patience else None

    def finish(self, reason: str) -> dict[str, Any]:
        summary, steps, say = self.summary, self.progress.step, self.display.say
        self._checkpoint()
        self.run.save("model", self._write_model)
        summary["ended"], outcome = reason, ""
        if self.sets.held_out:
            after = self.watch.held_out(steps, "after")
            summary |= {"eval_success_after": after["success"], "eval_after": after}
            stages = ("before", "after_sft", "after") if steps else ("before", "after")
            shares = [
                with_interval(summary[key]) for s in stages if (key := f"eval_{s}") in summary
            ]
            self._write_card(self.run.path / "model")
            outcome = f"\nHeld-out success: {' -> '.join(shares)}."
        if self.config.evaluation.every:
            self.watch.validate(steps, self._write_model)
            summary["best"] = self.watch.standing.best
        summary |= self.trainer.sampler.usage()
        # The first step also warms up.
        profiles = [row["profile"] for row in self.run.rows("metrics") if "profile" in row]
        if self.config.profile and (profiles := profiles[1:] or profiles):
            parts = sorted({part for each in profiles for part in each})
            summary["profile"] = {
                part: fmean(each.get(part, 0) for each in profiles) for part in parts
            }
            self.display.profile(summary["profile"])
        self.run.write_summary(summary)

        if self.sets.held_out:
            self.watch.compare(steps)
        ended = "" if reason == "finished" else f" ({reason})"
        taken = f"{self.sft.step} supervised and {steps} RL" if self.sft.step else steps
        say(f"\n{taken} steps in {clock(summary['seconds'])}{ended}.{outcome}", "bold")
        if best := summary.get("best"):
            say(f"The best model, from step {best['step']}, is in {checkpoints.BEST}.")
        asks = (self.sets.held_out or self.sets.training)[0].messages and not (
            self.config.mix or self.config.agent
        )
        command = f'ask {self.run.path} "your question"' if asks else f"eval {self.run.path}"
        say(f"See what it did: ramet view {self.run.path}\nTry the model:   ramet {command}")
        return summary

    @property
    def _epoch(self) -> int:
        return self.progress.tasks // len(self.sets.training)

    @property
    def _position(self) -> tuple[int, int, bool]:
        return self.progress.step, self.sft.step, self.sft.ended

    @staticmethod
    def _label(position: tuple[int, int, bool]) -> str:
        return checkpoints.step_label(*position[:2])

    def _checkpoint(self) -> None:
        at, keep, start = self.progress, self.config.keep_checkpoints, time.perf_counter()
        if self._position == self._saved or not keep:
            return
        state = {"progress": asdict(at), "standing": asdict(self.watch.standing)}
        state |= {"sft": asdict(self.sft)} if self.sft.step else {}
        more = {"evaluations": len(self.watch.results), "tasks": fingerprint(self.sets)}
        tensors = self.trainer.learner.save
        with uninterrupted():
            checkpoints.write(
                self.run,
                at.step,
                state | more | {"summary": self.summary},
                tensors,
                keep,
                keep_sft=bool(self.config.kl),
            )
            self._saved = self._position
        # With few tasks every step ends an epoch, and a large model would do little but save.
        took = time.perf_counter() - start
        self._epoch_save_due = at.seconds + 10 * took if took > 1 else 0.0

    def _abandon(self, error: BaseException) -> None:
        step, path = self.progress.step, self.run.path
        begun = step or self.sft.step
        if isinstance(error, Lost):
            error.run = path
            return
        if isinstance(error, InputError) and not begun:
            self.trackers.close()
            self.run.discard()
            return
        with uninterrupted():
            if begun and not (self._mid_step or isinstance(error, StorageError)):
                try:
                    self._checkpoint()
                    if not step or stamped_step(path / "model") != step:
                        self.run.save("model", self._write_model)
                except (StorageError, Lost) as fault:
                    log.warning("%s", fault)
            with suppress(StorageError):
                ended = "interrupted" if isinstance(error, KeyboardInterrupt) else "error"
                self.run.write_summary(self.summary | {"ended": ended})
        if any(self._saved):
            self.display.say(
                f"Stopped. To go on from {self._label(self._saved)}: ramet train {path} --resume"
            )

    def _write_model(self, folder: Path) -> None:
        self.trainer.learner.write_model(folder, self.trainer.sampler.renderer, self.progress.step)
        self._write_card(folder)

    def _write_card(self, folder: Path) -> None:
        write_card(
            folder, self.config, self.run.path, self.trainer.sampler.renderer, self.progress.step
        )
