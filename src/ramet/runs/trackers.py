"""TensorBoard and Weights & Biases. They write from a thread, so none can stop or hold up a run."""

import hashlib
import html
import logging
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from ramet.core.errors import InputError, describe
from ramet.core.message import clip
from ramet.core.tree import Tree

log = logging.getLogger(__name__)

COLUMNS = ("step", "task", "reward", "success", "status", "conversation")
_TABLE_EVERY, _ROWS, _LAST_WAIT = 10, 8, 120.0


class _Tracker(Protocol):
    def log(
        self, step: int, numbers: dict[str, float], name: str, rows: list[list[Any]]
    ) -> None: ...

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, run: Path, settings: Mapping[str, Any], step: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := run / "tensorboard").mkdir(exist_ok=True)
        file = folder / f"events.out.tfevents.{time.time_ns()}.ramet"
        self._writer, self._event = RecordWriter(file.open("wb")), event_pb2.Event
        self._write(file_version="brain.Event:2")
        # It has TensorBoard forget the steps that a resumed run takes again.
        self._write(step=step + bool(step), session_log={"status": "START"})

    def log(self, step: int, numbers: dict[str, float], name: str, rows: list[list[Any]]) -> None:
        values: list[Any] = [{"tag": tag, "simple_value": n} for tag, n in numbers.items()]
        if rows:
            cells = [
                f"<pre>{html.escape(str(cell))}</pre>" for row in [COLUMNS, *rows] for cell in row
            ]
            shape = {"dim": [{"size": len(rows) + 1}, {"size": len(COLUMNS)}]}
            texts = [cell.encode(errors="replace") for cell in cells]
            tensor = {"dtype": "DT_STRING", "tensor_shape": shape, "string_val": texts}
            about = {"plugin_data": {"plugin_name": "text"}}
            values.append({"tag": name, "tensor": tensor, "metadata": about})
        self._write(step=step, summary={"value": values})

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()


class _Wandb:
    """Its own WANDB_ variables choose the project, the account and the mode."""

    def __init__(self, run: Path, settings: Mapping[str, Any], step: int) -> None:
        import wandb

        # That folder is as old as the run, so a resumed run goes on under the same id.
        born = (run / "checkpoints").stat().st_ino, str(settings.get("date"))
        self._table = wandb.Table
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "ramet"),
            name=os.environ.get("WANDB_NAME", run.name),
            id=hashlib.sha256(repr((run.resolve(), born)).encode()).hexdigest()[:16],
            resume="allow" if step else None,
            dir=run.resolve(),  # Its service keeps the working folder of the first run.
            config=dict(settings),
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True, login_timeout=1),
        )
        # Its own step may never go back, and a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float], name: str, rows: list[list[Any]]) -> None:
        table = {name: self._table(columns=list(COLUMNS), data=rows)} if rows else {}
        self._run.log({"step": step, **numbers, **table})

    def close(self) -> None:
        self._run.finish()


_KINDS: dict[str, Callable[..., _Tracker]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}


def check_trackers(names: Sequence[str]) -> None:
    for name in (name for name in names if not find_spec(name)):
        raise InputError(f"--trackers {name} needs its package: pip install {name}")


class Trackers:
    def __init__(
        self, names: Sequence[str], run: Path, settings: Mapping[str, Any], step: int
    ) -> None:
        self._lines = {name: queue.Queue[Any](1000) for name in names}
        self._threads = [
            threading.Thread(target=self._feed, args=(name, run, settings, step), daemon=True)
            for name in self._lines
        ]
        for thread in self._threads:
            thread.start()

    def log(self, kind: str, step: int, row: Mapping[str, Any], trees: Sequence[Tree]) -> None:
        """`kind` is train, sft, eval, eval_sft or validation."""
        for line in (line for line in self._lines.values() if not line.full()):
            due = kind != "train" or step == 1 or step % _TABLE_EVERY == 0
            rows = _rows(step, trees) if due else []
            line.put((step, dict(_numbers(kind, row)), f"{kind}/episodes_table", rows))

    def close(self) -> None:
        for line in (line for line in self._lines.values() if not line.full()):
            line.put(None)
        for thread in self._threads:
            thread.join(_LAST_WAIT)

    def _feed(self, name: str, *arguments: Any) -> None:
        try:
            tracker = _KINDS[name](*arguments)
            try:
                while entry := self._lines[name].get():
                    tracker.log(*entry)
            finally:
                tracker.close()
        except (Exception, SystemExit) as error:
            cause = describe(error).replace(os.environ.get("WANDB_API_KEY") or "\0", "[key]")
            log.warning("%s has failed, and the run goes on without it: %s", name, cause)


def _numbers(prefix: str, row: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, Mapping):
            yield from _numbers(f"{prefix}/{name}", value)
        elif isinstance(value, int | float) and math.isfinite(value) and name != "step":
            yield f"{prefix}/{name}", float(value)


def _rows(step: int, trees: Sequence[Tree]) -> list[list[Any]]:
    rows = []
    for tree in trees[:_ROWS]:
        for episode in tree.episodes()[:1]:
            said = (f"{m['role']}: {clip(m['content'], 2000)}" for m in episode.messages)
            reward, text = episode.score and episode.score.value, clip("\n\n".join(said), 10_000)
            rows.append([step, tree.task.id, reward, episode.success, episode.status, text])
    return rows
