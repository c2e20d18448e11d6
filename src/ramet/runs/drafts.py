"""A file for `--out` that takes its name only once it is whole."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from ramet.core.errors import InputError


@contextmanager
def whole_file(out: str | Path, flag: str = "--out") -> Iterator[TextIO]:
    path = Path(out).expanduser().resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Half of a surrogate pair has no UTF-8 form, and its escape happens to be valid JSON.
        with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        draft.replace(path)
    except OSError as error:
        raise InputError(f"{flag} {out} cannot be written: {error.strerror}") from error
    finally:
        if draft.exists():
            draft.unlink()
