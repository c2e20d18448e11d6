"""The scored file. It takes its name only once it is whole."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ramet.core.errors import InputError
from ramet.runs.drafts import whole_file

_VERDICT = {"reward", "success", "parts", "reason"}
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=str)


@contextmanager
def scored_file(out: str | None, source: object) -> Iterator[Callable[[Mapping[str, Any]], object]]:
    """Yields a function that writes one row. Only an earlier scored file is ever replaced."""
    if out is None:
        yield lambda row: None
        return
    path = Path(out).expanduser()
    if path.exists():
        if isinstance(source, str | Path) and Path(source).resolve() == path.resolve():
            raise InputError(f"--out {out} is the file being scored; choose another name")
        if not _replaceable(path):
            raise InputError(f"--out {out} exists and is not a scored file; choose another name")
    with whole_file(out) as file:
        yield lambda row: file.write(_line(row))


def _replaceable(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        with path.open(encoding="utf-8") as file:
            first = file.readline()
        return not first or json.loads(first).keys() >= _VERDICT
    except (ValueError, AttributeError, OSError):
        return False


def _line(row: Mapping[str, Any]) -> str:
    try:
        text = _ENCODER.encode(row)
    except (ValueError, TypeError):
        text = _ENCODER.encode(_plain(row))
    # Some readers end a line at these.
    for character in "" if text.isascii() else "\x85\u2028\u2029":
        text = text.replace(character, f"\\u{ord(character):04x}")
    return text + "\n"


def _plain(value: Any) -> Any:
    """JSON has no NaN, which is how pandas writes an empty cell, and only text as keys."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
