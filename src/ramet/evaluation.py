"""Measuring a model on tasks, and asking it a new question."""

from typing import Any

from ramet.core.errors import InputError
from ramet.core.task import Task
from ramet.core.tree import Episode, Tree
from ramet.job import Job
from ramet.rollout.episode import Rules
from ramet.runs.display import Display
from ramet.runs.folder import RunFolder, check_free
from ramet.runs.health import Failures
from ramet.runs.stats import summarize
from ramet.sampler import Sampler
from ramet.settings import dump_config


def evaluate(job: Job, rules: Rules, tasks: list[Task], display: Display) -> dict[str, Any]:
    check_free(job.config.out)
    with Sampler(job, rules, tasks) as sampler:
        run = RunFolder(job.config.out, f"eval-{job.name}", dump_config(job.config))
        display.say(f"{sampler}; {len(tasks):,} tasks")
        try:
            trees, summary = measure(sampler, tasks, run, display, "eval")
        except InputError:
            run.discard()
            raise
    summary["out"] = str(run.path)
    run.write_summary(summary)
    display.answers({"reply": trees}, 3)
    display.breakdown({"result": summary})
    display.say()
    display.evaluation("result", summary)
    display.say(f"The episodes are in {run.path / 'trees'}")
    return summary


def ask(job: Job, question: str, data: dict[str, Any]) -> Episode:
    """One episode with the job's prompt and environment, and no reward: there is no gold."""
    if not question.strip():
        raise InputError("the question is empty")
    task = Task("question", question, data, origin="the question")
    job = job.changed(evaluation=job.config.evaluation.model_copy(update={"samples": 1}))
    with Sampler(job, job.rules(scored=False), [task]) as sampler:
        (episode,) = sampler.for_evaluation([task], lambda tree: None)[0].episodes()
    if episode.error:
        raise InputError(episode.error)
    return episode


def measure(
    sampler: Sampler, tasks: list[Task], run: RunFolder, display: Display, name: str
) -> tuple[list[Tree], dict[str, Any]]:
    """Play `tasks` with the evaluation settings, writing each tree to `trees/NAME.jsonl`."""
    settings = sampler.config.evaluation
    failures, done = Failures(len(tasks) * settings.samples), 0
    with display.bar("evaluating") as progress:

        def each(tree: Tree) -> None:
            nonlocal done
            done += 1
            run.add_trees(name, [tree])
            progress(done / len(tasks), f"{done} of {len(tasks)} tasks")
            failures.note([tree])
            if failures.hopeless():
                failures.judge()

        trees = sampler.for_evaluation(tasks, each)
    failures.judge()
    return trees, summarize(trees, settings.by)
