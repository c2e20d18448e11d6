"""From rows to tasks. The shapes of well-known data sets are recognised by their columns."""

import ast
import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from ramet.core.errors import InputError, suggest
from ramet.core.message import RENDERED, Message, as_messages
from ramet.core.task import Task
from ramet.data.files import read_rows
from ramet.data.rows import Row

log = logging.getLogger(__name__)

PROMPTS = ("messages", "prompt", "question", "problem")
_IDS = ("id", "key", "question_id", "unique_id")
_STRUCTURED = ("messages", "prompt", "kwargs", "instruction_id_list", "reward_model")
_GOLD = ("answer", "solution", "ground_truth", "gold", "query", "sql")
KNOWN = frozenset({*PROMPTS, *_IDS, *_STRUCTURED, *_GOLD, "response", "db_id", "evidence", "rows"})


def read_tasks(
    source: str | Path | Iterable[Any],
    columns: Mapping[str, str] | None = None,
    *,
    need_prompt: bool = True,
) -> list[Task]:
    """Tasks from a file, a folder, a Hugging Face name, or dicts in memory.

    `columns` maps ramet's names to the source's own: `{"prompt": "Frage"}`. The first bad row
    raises `InputError`, which names it.
    """
    tasks = []
    for task in scan_tasks(source, columns, need_prompt):
        if isinstance(task, str):
            raise InputError(task)
        tasks.append(task)
    return tasks


def scan_tasks(
    source: str | Path | Iterable[Any], columns: Mapping[str, str] | None, need_prompt: bool
) -> Iterator[Task | str]:
    """For each row its task, or else what is wrong with it."""
    name = str(source) if isinstance(source, str | Path) else "the data"
    count = empty = 0
    for row in rows_of(source, columns):
        if row.value == []:
            empty += 1
            continue
        try:
            yield to_task(row, count, columns, need_prompt=need_prompt)
        except ValueError as error:
            yield f"{row.origin}: {error}"
        count += 1
    if empty:
        log.warning("%s: %d lines are empty lists, which hold no task.", name, empty)
    if not count:
        raise InputError(f"{name} holds no tasks")


def rows_of(source: str | Path | Iterable[Any], columns: Mapping[str, str] | None) -> Iterator[Row]:
    if isinstance(source, str | Path):
        return read_rows(str(source), KNOWN | set((columns or {}).values()))
    return (Row(f"the data, row {number}", value) for number, value in enumerate(source, 1))


def to_task(
    row: Row, index: int, columns: Mapping[str, str] | None = None, *, need_prompt: bool = True
) -> Task:
    """Raises `ValueError` with the cause, which does not name the row."""
    if row.problem:
        raise ValueError(row.problem)
    if isinstance(row.value, Task):
        return row.value
    data = _renamed(_as_dict(row.value), columns or {})
    for name in _STRUCTURED:
        if isinstance(data.get(name), str):
            data[name] = parse_cell(data[name], name)
    if isinstance(data.get("reward_model"), dict) and "ground_truth" in data["reward_model"]:
        data.setdefault("answer", data["reward_model"]["ground_truth"])

    mapped = [name for name in PROMPTS if name in (columns or {})]
    column = next(
        (name for name in (*mapped, *PROMPTS) if data.get(name) not in (None, "", [])), ""
    )
    if need_prompt and not column:
        raise ValueError(_no_prompt(data))
    messages = _messages(data, column) if column else []
    id_ = next((data[name] for name in _IDS if data.get(name) not in (None, "")), index)
    return Task(str(id_), messages, data, origin=row.origin)


def _as_dict(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        return {"prompt": value}
    if isinstance(value, list) and value and isinstance(value[0], dict) and "db_path" in value[0]:
        # A MATS line: its prompt has been through a chat template already.
        data = dict(value[0])
        if isinstance(data.get("prompt"), str):
            data["prompt"] = [{"role": RENDERED, "content": data["prompt"]}]
        if data.get("chosen") and isinstance(data["chosen"], list):
            data.setdefault("query", data["chosen"][0])
        return data
    if not isinstance(value, Mapping):
        raise ValueError(f"a row must be an object with named columns, not {value!r:.60}")
    return dict(value)


def _renamed(data: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    for name, spelling in _respelt(tuple(data)):
        data[name] = data.pop(spelling)
    found = {name: _look_up(data, name, source) for name, source in columns.items()}
    return data | found


@lru_cache(maxsize=16)
def _respelt(header: tuple[Any, ...]) -> list[tuple[str, Any]]:
    """Known columns that differ only in case or spaces. Rows mostly share their header."""
    spellings = {str(key).strip().lower(): key for key in header}
    return [(name, spellings[name]) for name in KNOWN & spellings.keys() - set(header)]


def _look_up(data: dict[str, Any], name: str, source: str) -> Any:
    """`source` may reach into nested objects and lists: `meta.answers.0`."""
    value: Any = data
    for step in [source] if source.lower() in map(str.lower, data) else source.split("."):
        if isinstance(value, list) and step.isdigit() and int(step) < len(value):
            value = value[int(step)]
            continue
        keys = {key.lower(): key for key in value} if isinstance(value, dict) else {}
        if step.lower() not in keys:
            raise ValueError(f"--columns {name}={source}: no such column.{suggest(step, keys)}")
        value = value[step] if step in value else value[keys[step.lower()]]
    return value


def parse_cell(cell: str, name: str) -> Any:
    """A list or object that a sheet holds as JSON, or as Python printed it."""
    if not cell.startswith(("[", "{")) or (name == "prompt" and "role" not in cell[:2000]):
        return cell
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell)
            if name == "prompt" and not (isinstance(value, list) and as_messages(value)):
                break
            return value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def _messages(data: dict[str, Any], column: str) -> str | list[Message]:
    value = data.pop(column) if column in ("messages", "prompt") else data[column]
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    try:
        messages = as_messages(value)
    except ValueError as error:
        raise ValueError(f"column {column!r}: {error}") from error
    if messages and messages[-1]["role"] == "assistant":
        # A chat that ends with its answer, as ms-swift's do. The model must never see it.
        gold = messages.pop()["content"]
        data.setdefault("solution" if "answer" in data else "answer", gold)
    if not any(message["content"].strip() for message in messages):
        raise ValueError(f"column {column!r} holds no prompt")
    return value if isinstance(value, str) else messages


def _no_prompt(data: dict[str, Any]) -> str:
    if present := [name for name in PROMPTS if name in data]:
        return f"column {present[0]!r} is empty"
    return (
        f"no 'prompt', 'messages', 'question' or 'problem' column among {list(data)!r:.200}; "
        "name yours with --columns prompt=NAME"
    )
