"""The unit that every reader yields."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """One record of a file. A bad one is still yielded, so that it does not cost the others."""

    origin: str
    """The file and line, as a message names them."""
    value: Any = None
    problem: str = ""
