"""Measuring a model on tasks, and asking it a new question."""

import logging
import time
from contextlib import closing
from typing import Any

from ramet.core.errors import InputError, describe
from ramet.core.task import ENV, Task
from ramet.core.tree import Episode, Tree
from ramet.envs.games.baselines import baselines
from ramet.job import Job
from ramet.plugins.envs import game_of
from ramet.rollout.rules import Rules
from ramet.runs.display import Display
from ramet.runs.folder import RunFolder, check_free
from ramet.runs.health import Failures
from ramet.runs.stats import summarize
from ramet.samplers import open_sampler
from ramet.samplers.sampler import Sampler
from ramet.settings import dump_config

log = logging.getLogger(__name__)


def evaluate(job: Job, rules: Rules, tasks: list[Task], display: Display) -> dict[str, Any]:
    check_free(job.config.out)
    name, text = f"eval-{job.name}", dump_config(job.config)
    with (
        open_sampler(job.config, rules, tasks) as sampler,
        closing(RunFolder.create(job.config.out, name, text)) as run,
    ):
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
    with open_sampler(job.config, job.rules(scored=False), [task]) as sampler:
        (episode,) = sampler.for_evaluation([task], lambda tree: None)[0].episodes()
    if episode.error:
        raise InputError(episode.error)
    return episode


def measure(
    sampler: Sampler,
    tasks: list[Task],
    run: RunFolder,
    display: Display,
    name: str,
    *,
    with_baselines: bool = True,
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

        # One environment after another, so that each has a time of its own.
        trees, by_env = [], {}
        for env in sampler.rules.variants or [""]:
            if own := [task for task in tasks if not env or task.data[ENV] == env]:
                start = time.perf_counter()
                trees += (grown := sampler.for_evaluation(own, each))
                by_env[env] = summarize(grown, settings.by) | {
                    "seconds": time.perf_counter() - start
                }
                if with_baselines:
                    by_env[env] |= _baselines(sampler, own)
    failures.judge()
    if "" in by_env:
        return trees, by_env[""]
    seconds = sum(summary["seconds"] for summary in by_env.values())
    return trees, summarize(trees, settings.by) | {"seconds": seconds, "by_env": by_env}


def _baselines(sampler: Sampler, tasks: list[Task]) -> dict[str, Any]:
    rules = sampler.rules.of(tasks[0])
    if not (make := game_of(rules.make_env)):
        return {}
    seeded = [(task, sampler.seed_of(task, "eval")) for task in tasks]
    try:
        return {"baselines": baselines(make, seeded, rules.max_turns)}
    except Exception as error:
        log.warning("There are no baselines, as the game raised %s", describe(error))
        return {}
