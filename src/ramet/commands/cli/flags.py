"""Command-line flags made from the config schema. Values stay text; the schema converts them."""

import argparse
import json
import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Literal, NoReturn, get_args, get_origin

from pydantic import BaseModel

from ramet.config.schema import Config
from ramet.core.errors import InputError, suggest

HEADINGS = {
    "model": "the run",
    "eval_data": "tasks, environment and reward",
    "system": "episodes",
    "search": "search",
    "steps": "training",
    "sft": "the supervised phase",
    "algorithm": "the algorithm",
    "lora_rank": "LoRA",
    "engine": "the machine",
}
"""The option that opens each part of the help."""

_TEXT = (
    "system",
    "prefill",
    "first_prefill",
    "stop",
    "step_separator",
    "sql.prompt",
    "judge.prompt",
    "judge.step_token",
)


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        usage = f"ramet {command} [options]"
        super().__init__("ramet", usage=usage, description=description, allow_abbrev=False)
        self._converters: dict[str, Callable[[Any], Any]] = {}
        self.add_argument("--json", action="store_true", help="Print a summary object on stdout.")

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def add_options(self, only: Collection[str] | None = None) -> None:
        """A flag for each field of `Config`, or for those named."""
        group: Any = self
        for name, field in Config.model_fields.items():
            if only is None and name in HEADINGS:
                group = self.add_argument_group(HEADINGS[name])
            if only is not None and name not in only:
                continue
            if isinstance(field.default, BaseModel):
                section = self.add_argument_group(name, field.default.__doc__)
                for inner, inner_field in type(field.default).model_fields.items():
                    self._add(section, f"{name}.{inner}", inner_field)
            else:
                self._add(group, name, field)

    def read(self, arguments: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """The command's own arguments, and the config options that were given, and only those."""
        space, unknown = self.parse_known_intermixed_args([_dashed(a) for a in arguments])
        if unknown:
            word = next((a for a in unknown if a.startswith("-")), unknown[0]).partition("=")[0]
            kind = "unknown option" if word.startswith("-") else "unexpected argument"
            raise InputError(f"{kind} {word}.{suggest(word, self._option_string_actions)}")
        options: dict[str, Any] = {}
        for key, convert in self._converters.items():
            if key in space:
                section, _, name = key.rpartition(".")
                target = options.setdefault(section, {}) if section else options
                target[name] = convert(getattr(space, key))
        return space, options

    def _add(self, group: Any, key: str, field: Any) -> None:
        flag, kind = f"--{key.replace('_', '-')}", get_origin(field.annotation)
        shown = field.default not in (None, "", "\n", (), {}) or field.default == 0
        default = f" [{field.default}]" if shown and field.annotation is not bool else ""
        spec: dict[str, Any] = {"metavar": key.rpartition(".")[2].rpartition("_")[2].upper()}
        convert: Callable[[Any], Any] = _unescaped if key in _TEXT else _as_given
        if field.annotation is bool:
            spec = {"action": argparse.BooleanOptionalAction}
        elif kind is dict:
            spec = {"nargs": "+", "action": "extend", "metavar": "KEY=VALUE"}
            typed = get_args(field.annotation)[1] is Any
            convert = partial(pairs, flag, typed=typed)
        elif kind is tuple:
            spec |= {"nargs": "*", "action": "extend"}
        elif kind is Literal:
            spec["metavar"] = "|".join(get_args(field.annotation))
        if type(None) in get_args(field.annotation):
            convert = partial(_or_none, convert)
        help_ = (" ".join(field.description.split()) + default).replace("%", "%%")
        group.add_argument(flag, dest=key, default=argparse.SUPPRESS, help=help_, **spec)
        self._converters[key] = convert


def pairs(flag: str, items: list[str], *, typed: bool = True) -> dict[str, Any]:
    """`key=value` words. When `typed`, a value that is valid JSON is read as JSON."""
    values = {}
    for item in items:
        key, equals, text = item.partition("=")
        if not (key and equals):
            raise InputError(f"{flag} takes KEY=VALUE, not {item!r}")
        try:
            values[key] = (
                json.loads(text.lower() if text in ("True", "False") else text) if typed else text
            )
        except ValueError:
            values[key] = text
    return values


def _dashed(argument: str) -> str:
    """`--max_turns` is `--max-turns`."""
    name, equals, value = argument.partition("=")
    is_flag = name.startswith("--") and " " not in name
    return name.replace("_", "-") + equals + value if is_flag else argument


def _unescaped(value: Any) -> Any:
    """A newline is hard to type, so `\\n` stands for one, except in a word like `\\neq`."""
    if isinstance(value, list):
        return [_unescaped(item) for item in value]
    return re.sub(r"\\n(?![a-z])", "\n", value)


def _or_none(convert: Callable[[str], Any], text: str) -> Any:
    return None if text.lower() == "none" else convert(text)


def _as_given(value: Any) -> Any:
    return value
