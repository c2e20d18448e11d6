"""A run's files, as the viewer reads them. It may be growing, and of any size.

Nothing is read ahead or indexed: a page of episodes parses only the lines that it shows, and a
filter looks at a line's bytes before it parses that.
"""

import json
import math
import re
import time
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ramet.commands.view.shapes import episode_rows, prompt_of
from ramet.config.load import flattened
from ramet.core.errors import InputError, suggest
from ramet.core.store import check_format, load_tree
from ramet.core.task import ENV
from ramet.core.tree import Tree

_MARKS = {
    "right": b'"success":true',
    "wrong": b'"success":false',
    "failed": b'"status":"failed"',
    "truncated": b'"status":"truncated"',
}
_SECONDS_A_PAGE = 0.5


@dataclass(frozen=True)
class Filter:
    file: str = ""
    env: str = ""
    outcome: str = ""
    text: str = ""

    def may_pass(self, line: bytes) -> bool:
        # Beyond ASCII, a letter and its capital are stored as unlike escapes.
        text = json.dumps(self.text.lower())[1:-1].encode() if self.text.isascii() else b""
        return _MARKS.get(self.outcome, b"") in line and (not text or text in line.lower())

    def rows(self, tree: Tree) -> Iterator[dict[str, Any]]:
        if self.env and tree.task.data.get(ENV) != self.env:
            return
        for row in episode_rows(tree):
            if self.outcome in ("", row["outcome"], row["status"]) and self._says(
                tree, row["leaf"]
            ):
                yield row

    def _says(self, tree: Tree, leaf: int) -> bool:
        if not self.text:
            return True
        episode = tree.episode(leaf)
        texts = [tree.task.id, episode.error, episode.score.reason if episode.score else ""]
        texts += [message["content"] for message in episode.messages]
        return any(self.text.lower() in text.lower() for text in texts)


class Run:
    def __init__(self, path: Path, name: str) -> None:
        self.path, self.name = path.resolve(), name
        check_format(self.config().get("format"), path / "config.toml")

    def file(self, name: str) -> Path | None:
        """A link that leads out of the run is as if it were not there."""
        path = (self.path / name).resolve()
        return path if path.is_relative_to(self.path) and path.is_file() else None

    def config(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self._text("config.toml"))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{self.path / 'config.toml'} is not valid TOML: {error}") from error

    def files(self) -> list[str]:
        """The names in `trees/`, newest first. A step's evaluation comes after that step."""
        names = [path.stem for path in self.path.glob("trees/*.jsonl")]
        return sorted(names, key=lambda n: (step_of(n), not n.startswith("step"), n), reverse=True)

    def stamp(self) -> str:
        """It changes whenever the run does."""
        newest = [f"trees/{name}.jsonl" for name in self.files()[:1]]
        paths = map(self.file, ("metrics.jsonl", "evaluations.jsonl", "summary.json", *newest))
        return "-".join(str(path.stat().st_mtime_ns if path else 0) for path in paths)

    def overview(self) -> dict[str, Any]:
        config, summary = self.config(), {}
        with suppress(ValueError):
            summary = json.loads(self._text("summary.json"))
        return {
            "name": self.name,
            "settings": {k: json.dumps(v, default=str) for k, v in flattened(config).items()},
            "metrics": self._numbers("metrics"),
            "evaluations": self._numbers("evaluations"),
            "summary": _plain(summary),
            "files": self.files(),
            "envs": [*config.get("mix", {}) | config.get("evaluation", {}).get("mix", {})],
        }

    def episodes(self, wanted: Filter, cursor: str = "", count: int = 60) -> dict[str, Any]:
        """A page, and the cursor of the next if there is one. A rare match gives short pages."""
        files, end = (
            [n for n in self.files() if wanted.file in ("", n)],
            time.monotonic() + _SECONDS_A_PAGE,
        )
        first, _, skipped = cursor.rpartition(":")
        rows: list[dict[str, Any]] = []
        for name in files[files.index(first) if first in files else 0 :]:
            for number, line in self._lines(name, int(skipped) if name == first else 0):
                if wanted.may_pass(line) and (tree := _tree(line)):
                    rows += [row | {"file": name, "line": number} for row in wanted.rows(tree)]
                if len(rows) >= count or time.monotonic() > end:
                    return {"rows": rows, "cursor": f"{name}:{number}"}
        return {"rows": rows, "cursor": None}

    def trees(self, name: str, skipped: int = 0) -> Iterator[tuple[int, Tree]]:
        """Each with its line's number. A line that is not a tree is passed over."""
        return ((n, tree) for n, line in self._lines(name, skipped) if (tree := _tree(line)))

    def tree(self, name: str, line: int) -> Tree:
        number, tree = next(self.trees(name, max(line - 1, 0)), (None, None))
        if not tree or number != line:
            raise InputError(f"{name} has no tree on line {line}")
        return tree

    def tasks(self, name: str, most: int | None = None) -> list[dict[str, Any]]:
        """Each task's share of successes, or none if nothing of it was scored."""
        rows = []
        for number, tree in islice(self.trees(name), most):
            won = [episode.success for episode in tree.episodes() if episode.score]
            about = {"task": tree.task.id, "line": number, "prompt": prompt_of(tree)}
            rows.append(about | {"success": sum(won) / len(won) if won else None})
        return rows

    def _lines(self, name: str, skipped: int) -> Iterator[tuple[int, bytes]]:
        if not (path := self.file(f"trees/{name}.jsonl")) or "/" in name:
            return
        # A run that resumes removes the files of the steps that it takes again.
        with suppress(FileNotFoundError), path.open("rb", buffering=2**20) as file:
            yield from islice(enumerate(file, 1), skipped, None)

    def _numbers(self, name: str) -> list[dict[str, Any]]:
        rows = []
        for line in self._text(f"{name}.jsonl").splitlines():
            with suppress(ValueError, AttributeError):
                rows.append(_plain(json.loads(line)))
        return rows

    def _text(self, name: str) -> str:
        return path.read_text("utf-8", "replace") if (path := self.file(name)) else ""


def find_runs(paths: list[Path]) -> list[Run]:
    """A folder of runs, as `--seeds` and `--compare` write, stands for those."""
    found: dict[Path, str] = {}
    for path in paths:
        inner = sorted(config.parent for config in path.glob("*/config.toml"))
        if not (runs := [path] if (path / "config.toml").is_file() else inner):
            near = suggest(path.name, (other.name for other in path.parent.glob("*")))
            why = "it has no config.toml." if path.exists() else f"there is no such folder.{near}"
            raise InputError(f"{path} is not a run: {why}")
        found |= {run: run.resolve().name for run in runs}
    alike = len(set(found.values())) < len(found)
    return [Run(path, str(path) if alike else name) for path, name in found.items()]


def step_of(name: str) -> int:
    return int(found[1]) if (found := re.search(r"-(\d+)$", name)) else 0


def _tree(line: bytes) -> Tree | None:
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        return load_tree(json.loads(line))
    return None


def _plain(row: dict[str, Any]) -> dict[str, Any]:
    numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
    if isinstance(interval := row.get("success_interval"), list) and len(interval) == 2:
        numbers |= _plain({"success_low": interval[0], "success_high": interval[1]})
    return numbers | {key: value for key, value in row.items() if isinstance(value, str)}
