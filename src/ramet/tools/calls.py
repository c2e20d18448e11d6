"""Tool calls in a reply. Each family of models has markers of its own, so all can be looked for."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ramet.core.answers import visible

_DECODER = json.JSONDecoder(strict=False)
_HARMONY = re.compile(r"to=functions\.([\w.-]{1,100}).{0,100}?<\|message\|>", re.DOTALL)
_MISTRAL = re.compile(r"\s*([\w.-]{1,100})(?:\[CALL_ID\](\w{1,100}))?\[ARGS\]")
_DEEPSEEK_CALL, _DEEPSEEK_SEP = (f"<\uff5ctool\u2581{t}\uff5c>" for t in ("call\u2581begin", "sep"))
_SHAPE = 'a call is {"name": NAME, "arguments": {...}}'


@dataclass(frozen=True)
class Call:
    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    as_text: bool = False
    """The format has no types, so every argument is text."""
    problem: str = ""


def parse_calls(reply: str, limit: int = 32) -> list[Call]:
    """A call that was begun but cannot be read has a `problem`. Reasoning holds no calls."""
    return list(itertools.islice(_calls(reply), limit))


def _calls(reply: str) -> Iterator[Call]:
    # gpt-oss goes from its reasoning straight to a call, with nothing that closes the thought.
    for found in _HARMONY.finditer(reply):
        yield _named(found[1], reply[found.end() :])
    text = visible(reply)
    if "<tool_call>" in text:
        for block in text.split("<tool_call>")[1:]:
            yield from _tagged(block.strip())
    elif "[TOOL_CALLS]" in text:
        for piece in text.split("[TOOL_CALLS]")[1:]:
            if head := _MISTRAL.match(piece):
                yield replace(_named(head[1], piece[head.end() :]), id=head[2] or "")
            else:
                yield from _objects(piece)
    elif _DEEPSEEK_CALL in text:
        for piece in text.split(_DEEPSEEK_CALL)[1:]:
            name, _, rest = piece.partition(_DEEPSEEK_SEP)
            if name == "function":
                name, _, rest = rest.partition("\n")
            yield _named(name.strip(), rest.strip().removeprefix("```json"))
    elif "<|tool_call|>" in text:
        yield from _objects(text.partition("<|tool_call|>")[2])
    else:
        # Llama writes bare JSON, which is a call only if it has the shape of one.
        text = text.removeprefix("<|python_tag|>").lstrip()
        if re.match(r'\[?\s*\{\s*"(?:name|type)"', text) and re.search(
            r'"(?:parameters|arguments)"', text
        ):
            yield from _objects(text)


def _tagged(block: str) -> Iterator[Call]:
    """JSON (Qwen, Granite, SmolLM), or a tag for each argument (Qwen 3.5 and Qwen Coder)."""
    if not block.startswith("<function="):
        yield from _objects(block)
        return
    head, *pieces = block.partition("</function>")[0].split("<parameter=")
    arguments = {}
    for piece in pieces:
        name, _, value = piece.partition(">")
        arguments[name] = value.partition("</parameter>")[0].removeprefix("\n").removesuffix("\n")
    yield Call(head.removeprefix("<function=").partition(">")[0][:100], arguments, as_text=True)


def _objects(text: str) -> Iterator[Call]:
    """One object, a list of them, or several with semicolons between."""
    rest, first = text.strip(), True
    while first or rest.startswith("{"):
        try:
            value, end = _DECODER.raw_decode(rest)
        except (ValueError, RecursionError) as error:
            yield Call(problem=f"not valid JSON ({getattr(error, 'msg', error)}); {_SHAPE}")
            return
        for item in value if isinstance(value, list) and value else [value]:
            if isinstance(item, dict) and isinstance(item.get("name"), str):
                call = _named(item["name"], item.get("arguments", item.get("parameters")) or {})
                yield replace(call, id=str(item.get("id", "")))
            else:
                yield Call(problem=_SHAPE)
        rest, first = rest[end:].lstrip(" ;,\n"), False


def _named(name: str, arguments: Any) -> Call:
    if isinstance(arguments, str):
        try:
            arguments = _DECODER.raw_decode(arguments.lstrip())[0]
        except (ValueError, RecursionError):
            return Call(name[:100], problem="the arguments are not valid JSON")
    if not isinstance(arguments, dict):
        return Call(name[:100], problem="the arguments must be a JSON object")
    return Call(name[:100], arguments)
