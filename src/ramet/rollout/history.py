"""Which earlier turns a model is shown."""

from ramet.core.message import Message
from ramet.core.tree import Turn


def window(earlier: list[Turn], inputs: list[Message], turns: int | None) -> list[Message | Turn]:
    """The opening, the last `turns` replies with what they answered, and `inputs`.

    An opening message marked `"state": True` describes only the start, and leaves with turn 1.
    """
    kept = earlier if turns is None else earlier[max(0, len(earlier) - turns) :]
    first, *later = [turn.inputs for turn in kept] + [inputs]
    if len(kept) < len(earlier):
        first = _joined([m for m in earlier[0].inputs if not m.get("state")], first)
    history: list[Message | Turn] = [*first]
    for turn, observation in zip(kept, later, strict=True):
        history += [turn, *observation]
    return history


def as_text(history: list[Message | Turn], system: str | None) -> list[Message]:
    """A window as messages alone, with `system` first unless it has its own."""
    messages = [
        item if isinstance(item, dict) else {"role": "assistant", "content": item.text}
        for item in history
    ]
    if system is not None and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _joined(opening: list[Message], observation: list[Message]) -> list[Message]:
    """Templates refuse two user messages in a row, and a tool's result with no call before it."""
    messages = list(opening)
    for message in observation:
        if message["role"] == "tool":
            message = {"role": "user", "content": message["content"]}
        if messages and messages[-1]["role"] == message["role"] == "user":
            last = messages.pop()
            message = last | {"content": f"{last['content']}\n\n{message['content']}"}
        messages.append(message)
    return messages
