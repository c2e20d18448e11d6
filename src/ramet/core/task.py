"""A task: what the model is shown, and what the checker knows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ramet.core.message import Message, as_messages


@dataclass(init=False)
class Task:
    """`messages` open the episode. `data` is for the environment and reward, and is never shown."""

    id: str
    messages: list[Message]
    data: dict[str, Any]

    def __init__(
        self, id: str, messages: str | Sequence[Message] = (), data: dict[str, Any] | None = None
    ) -> None:
        self.id = str(id)
        self.messages = as_messages(messages)
        self.data = dict(data or {})

    @property
    def prompt(self) -> str:
        """The text of the last opening message."""
        return self.messages[-1]["content"] if self.messages else ""
