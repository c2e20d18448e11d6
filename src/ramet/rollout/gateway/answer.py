"""A reply as an OpenAI client expects it: reasoning, content and calls apart."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ramet.core.message import Message
from ramet.rollout.gateway.request import Request
from ramet.tools.calls import Call, parse_calls
from ramet.tools.tool import with_types

_OPEN, _CLOSE = "<think>", "</think>"
_CALL = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<[|\uff5c]|to=functions\.|\A\s*[\[{]")
"""Where calls may begin, in any family's form."""


@dataclass
class Answer:
    reasoning: str = ""
    content: str = ""
    calls: list[tuple[str, Any]] = field(default_factory=list)
    ids: list[str] = field(default_factory=list)
    finish: str = "stop"
    prompt_tokens: int = 0
    tokens: int = 0

    @classmethod
    def of(cls, text: str, request: Request, ids: Iterator[str]) -> "Answer":
        """A call that cannot be read stays text, so that the agent sees what the model wrote."""
        calls = parse_calls(text) if request.calls_tools else []
        text = text[: min((at for s in request.stop if (at := text.find(s)) >= 0), default=None)]
        reasoning, content = _split(text)
        if not calls or any(call.problem for call in calls):
            return cls(reasoning, content)
        found = [(call.name, _arguments(call, request)) for call in calls]
        return cls(
            reasoning, _before_calls(content), found, [next(ids) for _ in calls], "tool_calls"
        )

    @classmethod
    def so_far(cls, text: str, request: Request) -> "Answer":
        """The part of an unfinished reply that no later token can change."""
        unsure = max(len(mark) for mark in ("to=functions.", *request.stop))
        reasoning, content = _split(text[:-unsure])
        if not reasoning and _OPEN.startswith(content.lstrip()):
            return cls()
        if not content:
            return cls(reasoning[: -len(_CLOSE)].rstrip())
        if request.calls_tools:
            # A marker may have begun in what is sure, and end in what is not.
            content = content[: len(_before_calls(_split(text)[1]))]
        return cls(reasoning, content.rstrip())

    def message(self, sent: "Answer | None" = None) -> Message:
        """After `sent`, only what is new."""
        calls = [
            {"index": n, "id": id_, "type": "function"}
            | {"function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}}
            for n, (id_, (name, arguments)) in enumerate(zip(self.ids, self.calls, strict=True))
        ]
        if sent is None:
            message = {"role": "assistant", "content": self.content or (None if calls else "")}
            calls = [{k: v for k, v in call.items() if k != "index"} for call in calls]
            more = {"reasoning_content": self.reasoning, "tool_calls": calls}
        else:
            message = {}
            more = {"reasoning_content": self.reasoning[len(sent.reasoning) :], "tool_calls": calls}
            more["content"] = self.content[len(sent.content) :]
        return message | {name: value for name, value in more.items() if value}


def _split(text: str) -> tuple[str, str]:
    if not text.lstrip().startswith(_OPEN):
        return "", text
    reasoning, _, content = text.lstrip().removeprefix(_OPEN).partition(_CLOSE)
    return reasoning.strip(), content.lstrip()


def _before_calls(content: str) -> str:
    return content[: found.start() if (found := _CALL.search(content)) else None].rstrip()


def _arguments(call: Call, request: Request) -> dict[str, Any]:
    if not call.as_text:
        return call.arguments
    tool: Any = next(
        (t["function"] for t in request.tools if t["function"]["name"] == call.name), {}
    )
    return with_types(call.arguments, tool.get("parameters") or {})
