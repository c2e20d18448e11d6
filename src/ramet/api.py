"""What the commands do, as functions. Options are the flags' names, with underscores.

Heavy imports wait until they are needed, so `import ramet` does not load torch.
"""

from pathlib import Path
from typing import Any

from ramet.core.tree import Episode


def train(
    source: str | Path | None = None, /, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Train, and return the run's summary.

    `source` is a recipe, a TOML file, or a run to go on from. `data` and `eval_data` may be lists
    of dicts or tasks, `reward` a function, and `env` a class. Bad input raises `InputError`.
    """
    from ramet.job import Job
    from ramet.runs.display import Display

    job = Job.load(source, options)
    from ramet import training

    return training.train(job, Display(quiet))


def evaluate(
    source: str | Path | None = None, /, *, quiet: bool = False, **options: Any
) -> dict[str, Any]:
    """Measure a model on every row of `data` if that is given, or else on the held-out tasks."""
    from ramet.job import Job
    from ramet.runs.display import Display

    job = Job.load(source, options)
    from ramet import evaluation

    return evaluation.evaluate(job, Display(quiet), every_row="data" in options)


def ask(
    source: str | Path | None,
    question: str,
    /,
    *,
    task_data: dict[str, Any] | None = None,
    **options: Any,
) -> Episode:
    """Put a new question to a run's model, with that run's prompt and environment."""
    from ramet.job import Job

    job = Job.load(source, options)
    from ramet import evaluation

    return evaluation.ask(job, question, task_data or {})
