"""Where a step's time goes, for `--profile`. Otherwise, marking a part costs next to nothing."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _Clock:
    """One part runs at a time, on the thread that runs the model. An inner one stops the outer."""

    def __init__(self, settle: Callable[[], None]) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.part, self._settle, self._since = "other", settle, time.perf_counter()

    def switch(self, part: str) -> str:
        self._settle()
        now, last = time.perf_counter(), self.part
        self.seconds[last] += now - self._since
        self.part, self._since = part, now
        return last


_clock: _Clock | None = None


@contextmanager
def profiled(wanted: bool, settle: Callable[[], None]) -> Iterator[dict[str, float]]:
    """Yields each part's seconds, which are there once the block ends. `settle` waits for a GPU."""
    global _clock
    if not wanted:
        yield {}
        return
    _clock = clock = _Clock(settle)
    try:
        yield clock.seconds
    finally:
        clock.switch("")
        _clock = None


@contextmanager
def timed(part: str) -> Iterator[None]:
    outer = (clock := _clock) and clock.switch(part)
    try:
        yield
    finally:
        if clock and outer:
            clock.switch(outer)
