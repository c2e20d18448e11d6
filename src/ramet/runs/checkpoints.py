"""Checkpoints on disk: written whole, verified before use, and pruned (see docs/formats.md)."""

import json
import logging
import os
import re
import shutil
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.core.errors import InputError
from ramet.core.store import FORMAT, check_format
from ramet.runs.folder import RunFolder

log = logging.getLogger(__name__)

BEST = "checkpoints/best"


class Damaged(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    state: dict[str, Any]

    @classmethod
    def verified(cls, path: Path) -> "Checkpoint":
        name = "state.json"
        try:
            record = json.loads((path / name).read_text("utf-8"))
            check_format(max(record["format"], 1), path / name)
            if record.pop("crc32") != zlib.crc32(json.dumps(record).encode()):
                raise ValueError("its checksum is wrong")
            for name, crc in record["files"].items():
                if _crc32(path / name) != crc:
                    raise ValueError("its checksum is wrong")
            return cls(path, record["step"], record["state"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise Damaged(f"{path} is damaged ({name}: {cause})") from error


def stored(run: Path) -> dict[int, Path]:
    """By step, oldest first."""
    folders = (p for p in run.glob("checkpoints/step-*") if re.fullmatch(r"step-\d+", p.name))
    return dict(sorted((int(folder.name.removeprefix("step-")), folder) for folder in folders))


def newest_whole(run: RunFolder) -> Checkpoint | None:
    faults = []
    for path in reversed(stored(run.path).values()):
        try:
            checkpoint = Checkpoint.verified(path)
        except Damaged as error:
            faults.append(str(error))
            continue
        for fault in faults:
            log.warning("%s, so step %d is used.", fault, checkpoint.step)
        return checkpoint
    if faults:
        raise InputError(f"{faults[0]}, and no earlier checkpoint is whole")
    return None


def write(
    run: RunFolder, step: int, state: Mapping[str, Any], tensors: Callable[[Path], None], keep: int
) -> None:
    """Older checkpoints go only once this one is whole."""

    def fill(folder: Path) -> None:
        tensors(folder)
        files = {file.name: _crc32(file) for file in sorted(folder.iterdir())}
        # The best model may be replaced before the next checkpoint, and a resume must undo that.
        if (run.path / BEST).is_dir():
            _link(run.path / BEST, folder / "best")
        record = {"format": FORMAT, "step": step, "files": files, "state": state}
        record["crc32"] = zlib.crc32(json.dumps(record).encode())
        (folder / "state.json").write_text(json.dumps(record) + "\n", encoding="utf-8")

    run.flush()
    run.save(f"checkpoints/step-{step:06}", fill)
    for old in list(stored(run.path).values())[:-keep]:
        run.remove(old)


def roll_back(run: RunFolder, checkpoint: Checkpoint | None) -> None:
    """Make the folder what it was at the checkpoint. `model/` stays until there is a new one."""
    step = checkpoint.step if checkpoint else 0
    (run.path / "summary.json").unlink(missing_ok=True)
    run.keep_rows("metrics", step)
    run.keep_rows("evaluations", checkpoint.state["evaluations"] if checkpoint else 0)
    kept = {f"{row['set']}-{row['step']:06}" for row in run.rows("evaluations")}
    kept |= {f"step-{number:06}" for number in range(1, step + 1)}
    for file in run.path.glob("trees/*.jsonl"):
        if re.fullmatch(r"(step|eval|validation)-\d+", file.stem) and file.stem not in kept:
            file.unlink()
    run.clear_drafts()
    for later in (path for number, path in stored(run.path).items() if number > step):
        run.remove(later.with_suffix(".damaged"))
        later.rename(later.with_suffix(".damaged"))
    if checkpoint and (checkpoint.path / "best").is_dir():
        run.save(BEST, lambda folder: _link(checkpoint.path / "best", folder))
    else:
        run.remove(run.path / BEST)


def _link(source: Path, target: Path) -> None:
    """Hard links take no space. A file system that has none gets copies."""
    target.mkdir(exist_ok=True)
    for file in source.iterdir():
        try:
            os.link(file, target / file.name)
        except OSError:
            shutil.copy(file, target / file.name)


def _crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return crc
