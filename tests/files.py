"""JSON Lines, in and out."""

import json
from pathlib import Path


def write_rows(path, rows):
    """A row that is text is written as it stands."""
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def read_rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]
