"""What the commands do, as functions. Options are the flags' names, with underscores.

Heavy imports wait until they are needed, so `import ramet` does not load torch, and most bad
input is refused before the seconds that torch takes to load.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack

from ramet.core.errors import InputError
from ramet.core.tree import Episode, Tree
from ramet.data.pairs.file import USUAL_COUNT

if TYPE_CHECKING:
    from ramet.config.options import Options


def train(
    source: str | Path | None = None,
    /,
    *,
    resume: bool | str | Path = False,
    quiet: bool = False,
    **options: "Unpack[Options]",
) -> dict[str, Any]:
    """Train a model, and write the run to `out`.

    Args:
        source: A recipe's name, a TOML file, or a run, whose model and settings are then used.
        resume: Go on with the run in `out`, or in the folder that this names.
        quiet: Print no progress.
        **options: Any option, by its flag's name with underscores. They override `source`. One that
            names code, such as `reward`, `env` or `search`, also takes the object itself. `data`
            also takes rows, tasks or a `datasets.Dataset`, and `model` and `tokenizer` take
            loaded ones.

    Returns:
        The run's summary, with `out`, `steps`, `eval_success_before` and `eval_success_after`.

    Raises:
        InputError: For bad input. It names the file, row or option.
    """
    from ramet.commands.folds import over_folds
    from ramet.commands.train import train
    from ramet.runs.display import Display
    from ramet.runtime.job.job import Job
    from ramet.runtime.job.objects import copy_weights_back, is_object
    from ramet.runtime.job.pairs import with_made_pairs
    from ramet.runtime.job.resume import resumed_job

    job = resumed_job(source, options, resume) if resume else Job.load(source, options)
    job = with_made_pairs(job.for_training(), display := Display(quiet), stored=True)
    summary = over_folds(job, lambda each: train(each, display), display)
    if is_object(model := options.get("model")) and "runs" not in summary:
        copy_weights_back(model, Path(summary["out"], "model"))
    return summary


def evaluate(
    source: str | Path | None = None,
    /,
    *,
    resume: bool | str | Path = False,
    compare: Sequence[str | Path] = (),
    quiet: bool = False,
    **options: "Unpack[Options]",
) -> dict[str, Any]:
    """Measure a model on every row of `data` if that is given, or else on the held-out tasks.

    Args:
        source: A recipe's name, a TOML file, or a run, whose model and settings are then used.
        resume: Go on with the run in `out`, or in the folder that this names.
        compare: More models, runs or TOML files, to measure on the same tasks and seeds.
        quiet: Print no progress.
        **options: Any option, by its flag's name with underscores. They override `source`.

    Returns:
        The summary, with `success`, `success_interval`, `episodes` and `failed`.
    """
    from ramet.commands import compare as comparing
    from ramet.commands.multi_seed import over_seeds
    from ramet.runs.display import Display
    from ramet.runtime import evaluation
    from ramet.runtime.job.job import Job
    from ramet.runtime.job.resume import resumed_job
    from ramet.runtime.job.splits import evaluation_set

    split: Literal["all", "held-out"] = "all" if "data" in options else "held-out"
    if options.get("search", "independent") != "independent":
        if compare:
            raise InputError("--compare plays independent episodes, so leave out --search")
        options.setdefault("split", split)
        return sample(source, resume=resume, quiet=quiet, **options)
    # The stored run must say which tasks it is on, for when it is resumed.
    if "data" in options or not resume:
        options["split"] = split
    job = resumed_job(source, options, resume) if resume else Job.load(source, options)
    display, spec = Display(quiet), job.episode_spec()
    tasks = evaluation_set(job, spec, every_row=job.config.split == "all")

    def measure(each: Job) -> dict[str, Any]:
        return evaluation.evaluate(each, spec, tasks, display)

    if compare:
        others = [compare] if isinstance(compare, str | Path) else compare
        return comparing.compare(job, list(map(str, others)), measure, display)
    return over_seeds(job, measure, display)


def sample(
    source: str | Path | None = None,
    /,
    *,
    resume: bool | str | Path = False,
    stored: str | Path | None = None,
    quiet: bool = False,
    **options: "Unpack[Options]",
) -> dict[str, Any]:
    """Grow a tree for each task by `search`, and write each to `out` as it ends.

    Args:
        source: A recipe's name, a TOML file, or a run, whose model and settings are then used.
        resume: Go on with the run in `out`, or in the folder that this names.
        stored: A run whose trees are to be ranked again. No model samples then.
        quiet: Print no progress.
        **options: Any option, by its flag's name with underscores. They override `source`.

    Returns:
        The summary, with `out`, `success`, `solved` and `tokens_sampled`.
    """
    from ramet.commands import sample as sampling
    from ramet.commands.multi_seed import over_seeds
    from ramet.runs.display import Display
    from ramet.runtime.job.job import Job
    from ramet.runtime.job.resume import resumed_job

    display = Display(quiet)
    if stored:
        return sampling.rank_again(Path(stored).expanduser(), source, options, display)
    if "data" in options:
        options.setdefault("split", "all")
    job = resumed_job(source, options, resume) if resume else Job.load(source, options)
    return over_seeds(job, lambda seeded: sampling.sample(seeded, display), display)


def serve(
    source: str | Path | None = None,
    /,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    max_request_mb: float = 8,
    corrections: str | Path | None = None,
    quiet: bool = False,
    **options: "Unpack[Options]",
) -> dict[str, Any]:
    """Answer requests in OpenAI's and Anthropic's APIs until Ctrl-C, and record each call in `out`.

    `/ask` answers a question with the run's own prompt. A run on a database also has a page for it.

    Args:
        source: A recipe's name, a TOML file, or a run, whose model and settings are then used.
        host: Any but loopback needs a token in `RAMET_TOKEN`.
        port: 0 is any that is free.
        max_request_mb: Larger requests are refused.
        corrections: A CSV file for that page's pairs. By default, `corrections.csv` in the run.
        quiet: Print no progress.
        **options: Any option, by its flag's name with underscores. They override `source`.

    Returns:
        A summary of the calls.
    """
    from ramet.commands import serve as serving
    from ramet.config.load import read_options
    from ramet.runs.display import Display
    from ramet.runs.folder import CORRECTIONS
    from ramet.runtime.job.job import Job

    if not 0 < max_request_mb <= 1024:
        raise InputError(f"--max-request-mb is {max_request_mb}, but it should be from 0 to 1024")
    # A client that names no limit expects a whole answer.
    layers = [{"max_new_tokens": 4096}, read_options(source) if source else {}]
    job = Job.load(source, options, layers).changed(deterministic=False)
    if not corrections and source and Path(source, "config.toml").expanduser().is_file():
        corrections = Path(source, CORRECTIONS)
    kept = Path(corrections).expanduser() if corrections else None
    return serving.serve(job, host, port, int(max_request_mb * 2**20), kept, Display(quiet))


def ask(
    source: str | Path | None,
    question: str,
    /,
    *,
    task_data: dict[str, Any] | None = None,
    **options: "Unpack[Options]",
) -> Episode:
    """Put a new question to a run's model, with that run's prompt and environment.

    Args:
        source: A recipe's name, a TOML file, or a run, whose model and settings are then used.
        question: The user's message.
        task_data: Columns that the environment needs, such as `db_id`.
        **options: Any option, by its flag's name with underscores. They override `source`.

    Returns:
        The episode. Its `reply` is the model's last message.
    """
    from ramet.commands.ask.asker import Asker, as_task, asking
    from ramet.runtime.job.job import Job
    from ramet.runtime.samplers import open_sampler

    job, task = Job.load(source, options), as_task(question, task_data or {})
    job, spec = asking(job)
    with open_sampler(job, spec, [task]) as sampler:
        return sampler.loop.run(Asker(job, sampler).answer(task)).episode


def make_pairs(
    db: str | Path,
    /,
    out: str | Path = "pairs.csv",
    *,
    count: int = USUAL_COUNT,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Make questions and queries from a database, and write them to a CSV file.

    Args:
        db: A SQLite or DuckDB file, a server's URL, or a folder of CSV and Parquet files.
        out: A file that does not exist yet.
        count: How many to make.
        quiet: Print no progress.
        **options: `sql` and `task_seed`. With `model`, and any options of its engine, that model
            words the questions.

    Returns:
        The number of `pairs`, how many were `worded_by_model`, and `out`.
    """
    from ramet.commands.pairs import make_pairs
    from ramet.runs.display import Display
    from ramet.runtime.job.job import Job

    if not 0 < count <= 10**6:
        raise InputError(f"--count is {count}, but it should be from 1 to 1,000,000")
    job = Job.load(None, options | {"db": db}, [{"evaluation": {"temperature": 0.7}}])
    return make_pairs(job, Path(out).expanduser(), count, Display(quiet))


def score(
    source: str | Path | Iterable[Any],
    /,
    *,
    workers: int | None = None,
    by: Sequence[str] = (),
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Score replies that you already have. This never imports torch.

    Args:
        source: Tasks with a `response` column, as a file or as rows; or a stored run.
        workers: How many rows are judged at once.
        by: Columns to also sum up by.
        quiet: Print no progress.
        **options: `reward` and its options. With `out`, each row is written there with its verdict.

    Returns:
        The summary, with `success` and `reward`.
    """
    from ramet.commands.score.score import score
    from ramet.runs.display import Display

    by = [by] if isinstance(by, str) else by
    return score(source, options, Display(quiet), workers=workers, by=by)


def view(
    *runs: str | Path,
    html: str | Path | None = None,
    port: int | None = None,
    max_episodes: int = 2000,
    browser: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Serve a page on loopback that follows these runs, until Ctrl-C.

    Args:
        *runs: Runs, or folders of runs.
        html: Write the page to this one file, and serve nothing.
        port: By default 8765, or else any that is free.
        max_episodes: The most that `html` holds.
        browser: Open the page.
        quiet: Print no progress.

    Returns:
        What was served or written.
    """
    from ramet.commands.view.opening import view
    from ramet.runs.display import Display

    return view(list(runs), html, port, max_episodes, browser, Display(quiet))


def check(
    source: str | Path | None = None, /, *, quiet: bool = False, **options: "Unpack[Options]"
) -> dict[str, Any]:
    """Try the data, the environment and the reward, and estimate the memory, with no weights.

    Args:
        source: A recipe's name, a TOML file, or a run, whose model and settings are then used.
        quiet: Print no progress.
        **options: Those of `train`.

    Returns:
        The report: `ok` is the verdict, and `checks` has each finding.
    """
    from ramet.commands.check import check
    from ramet.runs.display import Display
    from ramet.runtime.job.job import Job

    return check(Job.load(source, options), Display(quiet))


def export(
    run: str | Path,
    /,
    out: str | Path | None = None,
    *,
    adapter: bool = False,
    checkpoint: int | str | None = None,
    dtype: str | None = None,
    trust_remote_code: bool = False,
    gguf: bool = False,
) -> dict[str, Any]:
    """Write a run's model, with any adapter merged in.

    Args:
        run: The run's folder.
        out: By default `merged`, `adapter` or `gguf`, in that folder.
        adapter: Write the LoRA adapter alone.
        checkpoint: A step, "best" or "sft". By default, the newest weights.
        dtype: "float32", which is the default, or "bfloat16".
        trust_remote_code: Run the code that comes with the model.
        gguf: Write a GGUF file for llama.cpp, and a Modelfile for Ollama.

    Returns:
        The `kind` that was written, its `step` and `out`.
    """
    from ramet.commands.export.model import export_model

    return export_model(
        Path(run).expanduser(),
        Path(out).expanduser() if out else None,
        adapter=adapter,
        checkpoint=checkpoint,
        dtype=dtype,
        trust=trust_remote_code,
        gguf=gguf,
    )


def export_data(
    run: str | Path, /, out: str | Path, *, format: str, include_wrong: bool = False
) -> dict[str, Any]:
    """Write a run's trees as JSONL, for another trainer.

    Args:
        run: The run's folder, or one file of trees.
        out: The file to write.
        format: sft, preferences, steps, swift-pairs or swift-mcts.
        include_wrong: For sft, take each tree's best episodes, right or not.

    Returns:
        The counts of `rows` and `trees`, and `out`.
    """
    from ramet.commands.export.data import export_data

    return export_data(Path(run).expanduser(), Path(out).expanduser(), format, include_wrong)


def padded(trees: Iterable[Tree], pad_id: int) -> dict[str, Any]:
    """Lay trees out as tensors, one row per episode.

    Args:
        trees: Trees that have token ids.
        pad_id: What prompts are padded with on the left, and responses on the right.

    Returns:
        The torch tensors, by name.
    """
    import torch

    from ramet.runs.padded import padded_arrays

    return {name: torch.from_numpy(array) for name, array in padded_arrays(trees, pad_id).items()}
