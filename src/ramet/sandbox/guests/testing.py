"""What every kind of test shares: its way to the solution, and its report to ramet.

ramet is sent `["begin", label]` before each step, `["passed"]` or `["failed", why]` after a test,
`["total", count]` where the count was not known, and `["done"]` or `["gone"]` in the end.
"""

import os
import re
import reprlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from ramet.sandbox.channel import Channel
from ramet.sandbox.guests.bridge import Bridge, is_theirs, said
from ramet.sandbox.guests.proxy import Proxy, name_of

_LONGEST = 200
_MISSING = re.compile(r"(?:cannot import )?name '(\w+)'")


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlist = self.maxtuple = self.maxset = self.maxdict = 20
        self.maxstring = self.maxother = self.maxlong = _LONGEST

    def repr_Proxy(self, proxy: Proxy, level: int) -> str:
        return name_of(proxy)


def clipped(text: str) -> str:
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}..."


def brief(value: Any) -> str:
    return clipped(_Brief().repr(value))


def call_text(name: str, arguments: Any, keywords: dict[str, Any]) -> str:
    named = (f"{key}={brief(value)}" for key, value in keywords.items())
    return clipped(f"{name}({', '.join([*map(brief, arguments), *named])})")


class Solution(Bridge):
    """The tests' end of the bridge. It repeats what the solution prints, and notes each call."""

    def __init__(self, channel: Channel, output: str) -> None:
        super().__init__(channel, guarded=True)
        self._output = Path(output).open(errors="replace")  # noqa: SIM115
        self.last_call: tuple[str, Any] | None = None
        """As it would be written, and what it returned."""

    def ask(self, operation: str, *operands: Any) -> Any:
        # It is written out first, as the call may change its arguments.
        text = operation == "call" and call_text(name_of(operands[0]), *operands[1:])
        try:
            result = super().ask(operation, *operands)
        finally:
            sys.stdout.write(self._output.read())
        if text:
            self.last_call = text, result
        return result


class Run:
    """One solution's way through the tests."""

    def __init__(self, host: Channel, solution: Channel) -> None:
        self._host = host
        self.job = host.receive()
        self.solution = Solution(solution, self.job["output"])

    def load(self) -> None:
        with self.step("the code"):
            self.solution.ask("load", self.job["preamble"], self.job["solution"])

    def missing(self, error: BaseException) -> str:
        """The failure, if `error` is the tests' own for a name that the solution lacks."""
        if is_theirs(error) or not isinstance(error, NameError | ImportError):
            return ""
        found = _MISSING.match(str(error))
        is_wanted = found and found[1] in self.job.get("wanted", ())
        return f"the code does not define `{found[1]}`" if found and is_wanted else ""

    def begin(self, label: str) -> None:
        self.solution.last_call = None
        self.report("begin", label)

    @contextmanager
    def step(self, label: str) -> Iterator[None]:
        """A step that is not a test. If it fails, no test runs after it."""
        self.begin(label)
        try:
            yield
        except BaseException as error:
            self.report("failed", self.missing(error) or f"{label} raised {said(error)}")
            self.end()

    def report(self, *message: Any) -> None:
        if self.solution.gone:
            self._host.send(["gone"])
            os._exit(0)
        self._host.send(message)

    def end(self) -> NoReturn:
        self.report("done")
        # The solution ends with this process, and its warden has yet to take a last look at it.
        with suppress(EOFError):
            self._host.receive()
        os._exit(0)
