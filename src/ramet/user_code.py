"""Finding a user's own code by name: `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.core.errors import InputError, describe, suggest

IN_MEMORY = "python object: "
"""How a stored config names something that was passed from a script and cannot be imported."""


def name_of(thing: Any) -> str:
    """How to find `thing` again, if it can be imported without running the user's script."""
    name = getattr(thing, "__qualname__", type(thing).__name__)
    module = sys.modules.get(getattr(thing, "__module__", ""))
    if module and module.__name__ != "__main__" and getattr(module, name, None) is thing:
        file = getattr(module, "__file__", None)
        return f"{file if file and not module.__package__ else module.__name__}:{name}"
    return IN_MEMORY + name


def load_object(flag: str, spec: str, built_in: Iterable[str]) -> Any:
    if spec.startswith(IN_MEMORY):
        raise InputError(f"{flag} was a {spec}, which no file holds; give it again")
    where, colon, name = spec.rpartition(":")
    if not colon:
        raise InputError(
            f"{flag} {spec}: use {', '.join(built_in)}, module:name or file.py:name."
            f"{suggest(spec, built_in)}"
        )
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"{flag} {spec}: {where} does not exist")
    try:
        module = _import_file(Path(where).resolve()) if where.endswith(".py") else _import(where)
    except Exception as error:
        raise InputError(f"{flag} {spec}: importing it failed: {describe(error)}") from error
    if not hasattr(module, name):
        raise InputError(f"{flag} {spec}: {where} has no {name!r}.{suggest(name, vars(module))}")
    return getattr(module, name)


def _import(name: str) -> ModuleType:
    # As `python -m` does. An installed command does not look in the working folder by itself.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    """Once for each version of the file, so that an environment and a reward in it share state."""
    name = f"ramet_user_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
