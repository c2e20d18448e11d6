"""An assistant's message, with its reasoning and tool calls, as the text that a model writes."""

import json
from collections.abc import Iterator
from typing import Any

from ramet.core.errors import InputError
from ramet.core.message import Message, split_reasoning
from ramet.rollout.template import Template

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def with_parsed_calls(message: Message) -> Message:
    """With tool calls as templates take them. OpenAI's have their arguments as JSON text."""
    calls = []
    for call in message.get("tool_calls") or ():
        try:
            function = call.get("function", call)
            name, arguments = function["name"], function.get("arguments") or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        except (AttributeError, KeyError, ValueError) as error:
            raise InputError(
                f"a tool call needs a name and JSON arguments, not {call!r:.120}"
            ) from error
        calls.append(
            call | {"type": "function", "function": {"name": name, "arguments": arguments}}
        )
    return message | {"tool_calls": calls} if calls else message


def reply_text(template: Template, message: Message, *, reasoning_apart: bool) -> str:
    """What `template` makes of `message`, unless it would leave a part of it out.

    That part is then written as ramet reads it: in `<think>` or `<tool_call>` tags.
    `reasoning_apart` is for templates that take the reasoning only as a field of its own.
    """
    content, calls = message["content"], message.get("tool_calls", [])
    inline, answer = split_reasoning(content)
    apart = next((message[name] for name in _REASONING_FIELDS if message.get(name)), "")
    reasoning = inline or apart.strip()
    if reasoning_apart and inline:
        message = message | {"content": answer, "thinking": inline}
    elif apart:
        message = message | dict.fromkeys(_REASONING_FIELDS, apart)
        content = f"<think>\n{reasoning}\n</think>\n\n{content}"
    parts = [reasoning, answer, *(call["function"]["name"] for call in calls)]
    for text in map(template.last_reply, _spellings(message)):
        if text and all(part in text for part in parts):
            return text
    tagged = (
        f"<tool_call>{json.dumps(call['function'], ensure_ascii=False)}</tool_call>"
        for call in calls
    )
    return "\n".join(filter(None, [content, *tagged]))


def _spellings(message: Message) -> Iterator[Message]:
    """Mistral's templates want ids of nine characters, and DeepSeek's arguments as text."""
    yield message
    if calls := message.get("tool_calls"):
        yield message | {"tool_calls": [c | {"id": f"call{n:05}"} for n, c in enumerate(calls)]}
        yield message | {
            "content": message["content"] or None,
            "tool_calls": list(map(_as_text, calls)),
        }


def _as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
