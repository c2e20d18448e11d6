"""A run's folder. Each write leaves it readable (see docs/formats.md)."""

import datetime
import itertools
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from ramet.core.errors import InputError
from ramet.core.store import FORMAT, dump_tree
from ramet.core.tree import Tree


def check_free(out: str | None) -> None:
    """Refuse, before any work is done, a folder that already holds something."""
    if out is None:
        return
    path = Path(out).expanduser()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"--out {out} already exists, and is never overwritten; choose another")
    if not (parent := next(p for p in path.absolute().parents if p.exists())).is_dir():
        raise InputError(f"--out {out}: {parent} is not a folder")


def new_folder(out: str | None, name: str) -> Path:
    """Where several runs are to go."""
    check_free(out)
    return Path(out).expanduser() if out else _fresh(name)


class RunFolder:
    def __init__(self, out: str | None, name: str, config: str) -> None:
        check_free(out)
        try:
            self.path = Path(out).expanduser() if out else _fresh(name)
            self._existed = bool(out) and self.path.exists()
            # Creating trees/ is the claim: of two runs that start together, one fails here.
            (self.path / "trees").mkdir(parents=True)
            (self.path / "config.toml").write_text(config, encoding="utf-8")
        except OSError as error:
            raise InputError(f"--out {out or 'runs'} cannot be written: {error}") from error

    def add_trees(self, name: str, trees: Iterable[Tree]) -> None:
        self._append(f"trees/{name}.jsonl", map(dump_tree, trees))

    def add_rows(self, name: str, *rows: Mapping[str, Any]) -> None:
        self._append(f"{name}.jsonl", (json.dumps({**row, "format": FORMAT}) for row in rows))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        text = json.dumps({**summary, "format": FORMAT}, indent=2) + "\n"
        (self.path / "summary.json").write_text(text, encoding="utf-8")

    def save(self, name: str, write: Callable[[Path], None]) -> None:
        """Have `write` fill a folder, which takes the name only once it is whole."""
        target = self.path / name
        draft, old = target.with_suffix(".partial"), target.with_suffix(".old")
        draft.mkdir(parents=True, exist_ok=True)
        write(draft)
        if target.exists():
            target.rename(old)
        draft.rename(target)
        shutil.rmtree(old, ignore_errors=True)

    def discard(self) -> None:
        """Undo a run that bad input stopped before it did anything, which frees `--out` again."""
        for name in ("config.toml", "metrics.jsonl", "evaluations.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        for name in ("trees", "checkpoints"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        if not self._existed and not any(self.path.iterdir()):
            self.path.rmdir()

    def _append(self, name: str, lines: Iterable[str]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in lines)


def _fresh(name: str) -> Path:
    stem = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    for number in itertools.count(1):
        path = Path("runs") / (stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            continue
        break
    return path
