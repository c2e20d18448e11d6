"""`ramet sample`: a tree for each task, written in order as it ends."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from ramet.config.load import dump_config
from ramet.core.errors import InputError
from ramet.core.store import learnable_trees
from ramet.core.threads import Loop
from ramet.core.tree import Tree
from ramet.runs.display import Display, percent
from ramet.runs.folder import RunFolder, check_free
from ramet.runs.health import Failures
from ramet.runs.stats import is_known, wilson
from ramet.runtime.job.job import Job
from ramet.runtime.job.resume import reopened, started, trees_so_far
from ramet.runtime.job.splits import sampling_set
from ramet.runtime.placement import open_sampler
from ramet.runtime.registry.search import RolloutStrategy

_RANKED_AT_ONCE = 64


def sample(job: Job, display: Display) -> dict[str, Any]:
    with ExitStack() as stack:
        job, old = stack.enter_context(reopened(job, "sample", ("limit", "range")))
        spec = job.episode_spec(scored=job.has_reward)
        (tasks, broken), totals = sampling_set(job, spec), _Totals()
        for tree in trees_so_far(old, "samples", tasks) if old else ():
            totals.add(tree)
        strategy = RolloutStrategy(job.with_database, job.objects)
        sampler = stack.enter_context(open_sampler(job, spec, tasks[totals.tasks :]))
        run = stack.enter_context(started(job, old, "sample"))
        done = f", {totals.tasks:,} of them done" if old else ""
        sampler.introduce(display, f"{len(tasks):,} tasks{done}; writing to {run.path}")
        with _writer(run, totals, len(tasks), display, broken) as write:
            sampler.keep_tokenizer(run)
            sampler.loop.run(sampler.search(strategy, tasks, "sample", write, totals.tasks))
        return _finish(run, totals, strategy, display, sampler.usage(), judged=job.has_reward)


def rank_again(
    stored: Path, source: str | Path | None, options: Mapping[str, Any], display: Display
) -> dict[str, Any]:
    if not (stored / "config.toml").is_file():
        raise InputError(f"--stored {stored} is not a run")
    job = Job.load(source or stored / "config.toml", options)
    check_free(job.config.out)
    strategy, totals, trees = (
        RolloutStrategy(job.with_database, job.objects),
        _Totals(),
        learnable_trees(stored),
    )
    text = dump_config(job.config)

    async def ranked(batch: list[Tree]) -> list[Tree]:
        for turn in (turn for tree in batch for turn in tree.turns):
            turn.search.pop("rank", None)
        return await asyncio.gather(*map(strategy.ranking, batch))

    with closing(RunFolder.create(job.config.out, "ranked", text)) as run, closing(Loop()) as loop:
        with _writer(run, totals, None, display) as write:
            while batch := list(itertools.islice(trees, _RANKED_AT_ONCE)):
                for tree in loop.run(ranked(batch)):
                    write(tree)
        return _finish(run, totals, strategy, display, {}, judged=job.has_reward)


class _Totals:
    def __init__(self) -> None:
        self.start, self.tasks = time.perf_counter(), 0
        self.sums: Counter[str] = Counter()
        self.stops: Counter[str] = Counter()
        self.reward = 0.0

    def add(self, tree: Tree) -> None:
        episodes = tree.episodes()
        scores = [episode.score for episode in episodes if episode.score]
        successes = sum(bool(score.success) for score in scores)
        self.tasks += 1
        self.reward += sum(score.value for score in scores)
        self.sums.update(episodes=len(episodes), scored=len(scores), successes=successes)
        self.sums.update(known=is_known(episodes), solved=successes > 0, tokens=tree.tokens)
        self.sums.update(picked="kept" in tree.search, kept=len(tree.search.get("kept", ())))
        self.sums.update(chosen=tree.search.get("chosen_success", False))
        self.stops.update([tree.search["stop"]] if "stop" in tree.search else [])

    def summary(self) -> dict[str, Any]:
        sums = self.sums
        scored, known = sums["scored"], sums["known"]
        summary = {
            "tasks": self.tasks,
            "tasks_failed": self.tasks - known,
            "episodes": sums["episodes"],
            "failed": sums["episodes"] - scored,
            "success": sums["successes"] / scored if scored else 0.0,
            "reward": self.reward / scored if scored else None,
            "solved": sums["solved"] / known if known else 0.0,
            "solved_interval": wilson(sums["solved"] / known, known) if known else None,
            "tokens_sampled": sums["tokens"],
            "stops": dict(self.stops.most_common()),
            "seconds": time.perf_counter() - self.start,
        }
        picks: dict[str, Any] = {
            "chosen_success": sums["chosen"] / max(known, 1),
            "kept": sums["kept"],
        }
        picks["chosen_interval"] = wilson(sums["chosen"] / known, known) if known else None
        return summary | (picks if sums["picked"] else {})


@contextmanager
def _writer(
    run: RunFolder,
    totals: _Totals,
    count: int | None,
    display: Display,
    broken: Container[str] = (),
) -> Iterator[Callable[[Tree], None]]:
    """Trees that hold only failures wait for one that does not.

    So when a server goes down, the run stops with those tasks still to do, rather than marked done.
    Tasks that were known to be `broken` are no sign of that.
    """
    failures, held = Failures(64), list[Tree]()

    def flush() -> None:
        run.add_trees("samples", held)
        while held:
            failures.note(held[:1])
            failures.show()
            totals.add(held.pop(0))
        done = f"{totals.tasks:,} tasks, {totals.sums['solved']:,} solved"
        progress(totals.tasks / (count or totals.tasks or 1), done)

    def write(tree: Tree) -> None:
        held.append(tree)
        if is_known(tree.episodes()) and "error" not in tree.search:
            flush()
        elif len(unexpected()) >= 32:
            raise hopeless()

    def unexpected() -> list[Tree]:
        return [tree for tree in held if tree.task.id not in broken]

    def hopeless() -> InputError:
        failed = unexpected()
        cause = failed[0].search.get("error") or failed[0].episodes()[0].error
        return InputError(f"{failed[0].task.origin}: {cause} ({len(failed)} tasks in a row failed)")

    try:
        with display.bar("sampling") as progress:
            yield write
            if unexpected() and not totals.tasks:
                raise hopeless()
            flush()
    except (InputError, KeyboardInterrupt):
        if not totals.tasks:
            run.discard()
        elif count:
            display.say(f"Stopped after {totals.tasks:,} tasks: ramet sample {run.path} --resume")
        raise


def _finish(
    run: RunFolder,
    totals: _Totals,
    strategy: RolloutStrategy,
    display: Display,
    usage: dict[str, Any],
    *,
    judged: bool,
) -> dict[str, Any]:
    summary = totals.summary() | usage
    summary |= {"sees_verdicts": strategy.sees_verdicts, "out": str(run.path)}
    run.write_summary(summary)
    failed = f", {summary['failed']:,} failed" if summary["failed"] else ""
    display.say(
        f"{summary['tasks']:,} tasks, {summary['episodes']:,} episodes{failed}, "
        f"{summary['tokens_sampled']:,} tokens sampled, in {summary['seconds']:.0f} s"
    )
    display.usage(summary)
    if stops := summary["stops"]:
        display.say("Stopped: " + ", ".join(f"{reason} {n:,}" for reason, n in stops.items()))
    if judged:
        shares = percent(summary["solved"]), percent(summary["success"])
        display.say(
            "{} of tasks have a success, and {} of episodes are one".format(*shares), "bold"
        )
        if strategy.sees_verdicts:
            display.say("The search saw the checker's verdicts: this is data making, not accuracy.")
        elif "chosen_success" in summary:
            right = percent(summary["chosen_success"])
            low, high = map(percent, summary["chosen_interval"] or (None, None))
            picked = f"Picked without the checker, {right} of the answers are right"
            display.say(f"{picked} (95% interval {low} to {high})", "bold")
    wrong = "" if judged else " --include-wrong"
    display.say(f"For training data: ramet export {run.path} --format sft{wrong}")
    return summary
