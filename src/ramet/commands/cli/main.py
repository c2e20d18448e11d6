"""The `ramet` command. It exits with 0, with 2 for bad input, and with 1 for anything else."""

import io
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from ramet.commands import api
from ramet.commands.cli.completion import SHELLS, script
from ramet.commands.cli.flags import Parser, pairs
from ramet.config.load import RECIPES, recipes
from ramet.core.boundary import stdout_to_stderr
from ramet.core.errors import InputError, Lost, OutOfMemory, StorageError, is_out_of_memory, suggest
from ramet.core.signals import sigterm_as_interrupt
from ramet.core.store import dump_tree
from ramet.core.version import VERSION
from ramet.data.pairs.file import USUAL_COUNT
from ramet.runs.display import console, print_lines, printable

_SOURCE = "A recipe's name, a TOML file, or a run's folder. Flags override it."
_SCORING = (
    *("reward", "reward_options", "add_rewards", "penalty", "columns", "step_timeout"),
    *("db", "db_root", "match", "sql", "max_new_tokens", "allow_unsandboxed"),
)
_NOT_STORED = ("resume", "stored", "compare", "host", "port", "max_request_mb", "corrections")
_MAKING = (
    *("db", "sql", "task_seed", "model", "engine", "base_url", "api", "generation_options"),
    *("template_options", "max_new_tokens", "device", "dtype", "trust_remote_code"),
)
_EXPORTS = {
    "model": {"out", "adapter", "checkpoint", "dtype", "trust_remote_code", "gguf"},
    "format": {"format", "out", "include_wrong"},
    "tensors": {"tensors", "pad_id"},
}


def train(arguments: list[str]) -> None:
    """Train a model."""
    parser = Parser("train [RECIPE | run.toml]", "Train a model.")
    about = "Go on from the newest checkpoint of this run, or of the one in --out."
    _add_resume(parser, about)
    _run_job(parser, arguments, api.train)


def evaluate(arguments: list[str]) -> None:
    """Measure a model on tasks."""
    about = "Measure a model on every row of --data, or else on the held-out tasks."
    parser = Parser("eval [RECIPE | run.toml | RUN]", about)
    _add_resume(parser)
    about = "More models, runs or TOML files, to measure on the same tasks and seeds."
    parser.add_argument("--compare", nargs="+", default=[], metavar="MODEL", help=about)
    _run_job(parser, arguments, api.evaluate)


def sample(arguments: list[str]) -> None:
    """Sample or search a tree for each task."""
    parser = Parser("sample [RECIPE | run.toml | RUN]", "Grow and store a tree for each task.")
    _add_resume(parser)
    parser.add_argument("--stored", metavar="RUN", help="Rank its trees again, and sample nothing.")
    _run_job(parser, arguments, api.sample)


def ask(arguments: list[str]) -> None:
    """Put a new question to a trained model."""
    parser = Parser(
        "ask RUN [QUESTION]", "Ask a run's model, with the run's prompt and environment."
    )
    parser.add_argument("source", metavar="RUN", help=_SOURCE)
    about = "Without one, it stays open, and takes a question on each line."
    parser.add_argument("question", nargs="?", metavar="QUESTION", help=about)
    parser.add_argument(
        "--task-data", nargs="+", default=[], metavar="KEY=VALUE", help="Such as db_id=singer."
    )
    parser.add_options()
    args, options = parser.read(arguments)
    data = pairs("--task-data", args.task_data)
    from ramet.commands.ask import terminal
    from ramet.runtime.job.job import Job

    terminal.ask(Job.load(args.source, options), args.question, data, as_json=args.json)


def serve(arguments: list[str]) -> None:
    """Serve OpenAI's and Anthropic's APIs, and record each call."""
    about = "Serve a model through OpenAI's and Anthropic's APIs, and record each call as a turn."
    parser = Parser("serve [RECIPE | run.toml | RUN]", about)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="Any but loopback needs a token in RAMET_TOKEN.")
    add("--port", type=int, default=8000, help="0 is any that is free. [8000]")
    add(
        "--max-request-mb", type=float, default=8, metavar="MB", help="Larger ones are refused. [8]"
    )
    about = "For the pairs that are marked on the page. By default, RUN/corrections.csv."
    add("--corrections", metavar="FILE", help=about)
    _run_job(parser, arguments, api.serve)


def make_pairs(arguments: list[str]) -> None:
    """Make questions and queries from a database."""
    about = "Make pairs from a database. With --model, that model words the questions."
    parser = Parser("pairs --db DB", about)
    parser.add_argument("--out", default="pairs.csv", metavar="FILE", help="[pairs.csv]")
    parser.add_argument("--count", type=int, default=USUAL_COUNT, metavar="N", help="[%(default)s]")
    parser.add_options(_MAKING)
    args, options = parser.read(arguments)
    db = options.pop("db", None)
    _run(args.json, lambda: api.make_pairs(db, args.out, count=args.count, **options))


def score(arguments: list[str]) -> None:
    """Score replies that you already have, or a stored run again."""
    parser = Parser("score FILE | RUN", "Score each row's `response`, or a run's episodes.")
    parser.add_argument("source", metavar="FILE", help="Tasks with a response column, or a run.")
    parser.add_argument("--out", metavar="FILE", help="Write each row, with its verdict, as JSONL.")
    parser.add_argument(
        "--by", nargs="+", default=[], metavar="COLUMN", help="Also sum up by these."
    )
    parser.add_argument("--workers", type=int, metavar="N", help="Rows that are judged at once.")
    parser.add_argument("--limit", metavar="N", help="Score only the first N rows.")
    parser.add_argument("--model", help="The tokenizer for responses that are token ids.")
    parser.add_options(_SCORING)
    args, options = parser.read(arguments)
    options |= {
        k: v for k in ("out", "by", "workers", "limit", "model") if (v := vars(args)[k]) is not None
    }
    _run(args.json, lambda: api.score(args.source, **options))


def view(arguments: list[str]) -> None:
    """Read a run's curves, episodes and trees in a browser."""
    parser = Parser("view RUN [RUN ...]", "Serve a page on loopback that follows these runs.")
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="A run, or a folder of runs.")
    add("--html", metavar="FILE", help="Write one file that needs no server or network.")
    add("--max-episodes", type=int, default=2000, metavar="N", help="In that file. [2000]")
    add("--port", type=int, help="By default 8765, or else any that is free.")
    add("--no-browser", action="store_true", help="Do not open the page.")
    args = parser.read(arguments)[0]
    options = {name: vars(args)[name] for name in ("html", "max_episodes", "port")}
    # With no screen, a browser for the terminal would take that over.
    screen = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
    browser = bool(screen) and sys.stderr.isatty() and not args.no_browser
    _run(args.json, lambda: api.view(*args.runs, browser=browser, **options))


def show(arguments: list[str]) -> None:
    """Print one episode, or one task's tree."""
    from ramet.commands.view import source, terminal

    parser = Parser("show RUN", "Print the newest episode that fits, or its task's tree.")
    add = parser.add_argument
    add("source", type=Path, metavar="RUN")
    add("--step", type=int, metavar="N", help="By default, the last.")
    add("--held-out", action="store_true", help="From an evaluation, and not from training.")
    add("--task", metavar="ID", help="By default, the first.")
    add("--episode", type=int, default=1, metavar="N", help="Of that task. [1]")
    add("--tree", action="store_true", help="All of the task's turns, a line each.")
    args = parser.read(arguments)[0]
    run = source.find_runs([args.source.expanduser()])[0]
    name, tree = terminal.find(run, args.step, args.held_out, args.task)
    if args.json:
        print(dump_tree(tree))
        return
    lines = terminal.tree_lines(tree) if args.tree else terminal.episode_lines(tree, args.episode)
    print_lines([(f"{run.name}/trees/{name}.jsonl", "dim"), *lines])


def check(arguments: list[str]) -> None:
    """Try your data, environment and reward before any model loads."""
    about = "Try the data, environment and reward. It takes what `ramet train` takes."
    report = _run_job(Parser("check [RECIPE | run.toml]", about), arguments, api.check)
    if failed := [name for name, found in report["checks"].items() if found["level"] == "problem"]:
        raise InputError(f"these checks found a problem: {', '.join(failed)}")


def export(arguments: list[str]) -> None:
    """Write a run's model or adapter, or its episodes for another trainer."""
    parser = Parser("export RUN", "Write a run's model, its adapter, or its episodes.")
    add = parser.add_argument
    add("source", type=Path, metavar="RUN", help="A run; for episodes, also one file of trees.")
    add("--out", help="By default, RUN/merged, RUN/adapter, RUN/gguf or RUN/FORMAT.jsonl.")
    add("--adapter", action="store_true", help="Only the LoRA adapter, not merged into its base.")
    add("--gguf", action="store_true", help="For llama.cpp, with a Modelfile for Ollama.")
    add("--checkpoint", metavar="STEP|best|sft", help="By default, the newest weights.")
    add("--dtype", choices=["float32", "bfloat16"], help="By default, float32.")
    add("--trust-remote-code", action="store_true", help="Run the code that comes with the model.")
    add("--format", help="Episodes as JSONL: sft, preferences, steps, swift-pairs or swift-mcts.")
    add("--include-wrong", action="store_true", help="For sft: the best episodes, right or not.")
    add("--tensors", type=Path, metavar="FILE", help="Episodes as padded safetensors.")
    add("--pad-id", type=int, metavar="ID", help="For --tensors. By default, the tokenizer's.")
    args = parser.read(arguments)[0]
    kind = "tensors" if args.tensors else "format" if args.format else "model"
    given = {k: v for k, v in vars(args).items() if v and k not in ("source", "json")}
    if odd := sorted(given.keys() - _EXPORTS[kind]):
        what = "a model" if kind == "model" else f"--{kind}"
        raise InputError(f"--{odd[0].replace('_', '-')} does not go with {what}")

    if kind == "model":
        made = _run(args.json, lambda: api.export(args.source, **given))
        _say(f"The {made['kind']} of step {made['step']} is in {made['out']}", "none")
    elif kind == "format":
        folder = args.source if args.source.is_dir() else Path()
        given.setdefault("out", folder / f"{args.format}.jsonl")
        made = _run(args.json, lambda: api.export_data(args.source, **given))
        _say(f"{made['rows']:,} rows from {made['trees']:,} trees are in {made['out']}", "none")
    else:
        from ramet.commands.export.tensors import export_tensors

        made = _run(args.json, lambda: export_tensors(args.source, args.tensors, args.pad_id))
        _say(f"{made['rows']:,} rows of {made['width']:,} tokens are in {made['out']}", "none")


def list_recipes(arguments: list[str]) -> None:
    """List the built-in recipes, or print one."""
    parser = Parser("recipes [NAME]", "List the built-in recipes, or print one.")
    parser.add_argument("name", nargs="?", metavar="NAME")
    args, known = parser.read(arguments)[0], recipes()
    if args.name and args.name not in known:
        raise InputError(f"there is no recipe {args.name!r}.{suggest(args.name, known)}")
    if args.name:
        text = (RECIPES / f"{args.name}.toml").read_text("utf-8")
        print(json.dumps({args.name: text}) if args.json else text.rstrip())
    else:
        lines = (f"{name:<14} {about}" for name, about in known.items())
        print(json.dumps(known) if args.json else "\n".join(lines))


def completion(arguments: list[str]) -> None:
    """Print a script that completes commands and flags in your shell."""
    about = 'In bash or zsh: eval "$(ramet completion bash)". In fish, pipe it to source.'
    parser = Parser("completion bash|zsh|fish", about)
    parser.add_argument("shell", choices=SHELLS)
    shell, helps = parser.read(arguments)[0].shell, {}
    for name, command in COMMANDS.items():
        with redirect_stdout(io.StringIO()) as text, suppress(SystemExit):
            command(["--help", "all"])
        helps[name] = text.getvalue()
    firsts = dict.fromkeys(
        ("train", "eval", "sample", "check", "serve", "recipes"), tuple(recipes())
    )
    print(script(shell, helps, firsts | {"completion": SHELLS}))


COMMANDS: dict[str, Callable[[list[str]], None]] = {
    "train": train,
    "eval": evaluate,
    "sample": sample,
    "view": view,
    "show": show,
    "ask": ask,
    "serve": serve,
    "score": score,
    "check": check,
    "pairs": make_pairs,
    "export": export,
    "recipes": list_recipes,
    "completion": completion,
}


def main(arguments: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help", "--version"):
        print(f"ramet {VERSION}" if command == "--version" else _overview())
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may write any character, whatever the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("ramet"), _Notices()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        if command not in COMMANDS:
            hint = suggest(command, COMMANDS) or f" The commands are {', '.join(COMMANDS)}."
            raise InputError(f"unknown command {command!r}.{hint}")
        with sigterm_as_interrupt():
            COMMANDS[command](rest)
    except (StorageError, Lost, OutOfMemory) as error:
        _say(f"error: {error}", "red")
        return 1
    except InputError as error:
        _say(f"error: {error}", "red")
        return 2
    except (MemoryError, RuntimeError, OSError) as error:
        if not is_out_of_memory(error):
            raise
        _say(f"error: {OutOfMemory()}", "red")
        return 1
    except KeyboardInterrupt:
        _say("interrupted", "yellow")
        return 1
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno > logging.INFO:
            _say(f"warning: {record.getMessage()}", "yellow")
        else:
            _say(record.getMessage(), "dim")


def _say(text: str, style: str) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def _add_resume(
    parser: Parser, about: str = "Go on where this run stopped, or the one in --out."
) -> None:
    parser.add_argument("--resume", nargs="?", const=True, default=False, metavar="RUN", help=about)


def _run_job(
    parser: Parser, arguments: list[str], run: Callable[..., dict[str, Any]]
) -> dict[str, Any]:
    parser.add_argument("source", nargs="?", metavar="RECIPE", help=_SOURCE)
    parser.add_options()
    args, options = parser.read(arguments)
    options |= {name: vars(args)[name] for name in _NOT_STORED if name in args}
    return _run(args.json, lambda: run(args.source, **options))


def _run(as_json: bool, command: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    # Whatever a user's reward prints must not spoil the JSON.
    with stdout_to_stderr() if as_json else nullcontext():
        summary = command()
    if as_json:
        print(json.dumps(summary))
    return summary


def _overview() -> str:
    commands = "\n".join(f"  {name:<11} {run.__doc__}" for name, run in COMMANDS.items())
    return (
        "usage: ramet COMMAND [options]\n\n"
        "Train language-model agents by reinforcement learning on rewards that a program can "
        f"check.\n\n{commands}\n\n"
        "`ramet COMMAND --help` lists a command's options. Start with: ramet train sql-shop"
    )
