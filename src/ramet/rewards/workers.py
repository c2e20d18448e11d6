"""Worker processes, for checks that are slow in Python or may never end.

A worker is a fresh interpreter that answers one line of JSON with another. So nothing is pickled or
forked, the user's script is not imported again, and a call may come from any thread.
"""

import atexit
import faulthandler
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

_MEMORY_BYTES = 2**31
_MOST_WORKERS = 16


class OverLimit(Exception):
    """The call ran out of time or memory, and its worker is gone."""


def cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


class Workers:
    """Runs the functions of one module. A worker starts when a call finds none idle."""

    def __init__(self, module: str) -> None:
        self.module = module
        self._forget()
        atexit.register(self.close)
        if sys.platform != "win32":
            # A forked child, as in `datasets.map`, must not talk to its parent's workers.
            os.register_at_fork(after_in_child=self._forget)

    def call(self, function: str, *arguments: Any, seconds: float) -> Any:
        """`seconds` is of the worker's CPU time, so a busy machine does not change a verdict."""
        with self._room:
            worker = self._take()
            assert worker.stdin and worker.stdout
            try:
                worker.stdin.write(json.dumps([function, arguments, seconds]) + "\n")
                worker.stdin.flush()
                line = worker.stdout.readline()
            except BaseException:
                _stop(worker)
                raise
            if not line:
                _stop(worker)
                raise OverLimit
            self._idle.append(worker)
        error, result = json.loads(line)
        if error:
            raise RuntimeError(error)
        return result

    def close(self) -> None:
        while self._idle:
            _stop(self._idle.pop())

    def _forget(self) -> None:
        self._idle: list[subprocess.Popen[str]] = []
        self._room = threading.Semaphore(min(cores(), _MOST_WORKERS))

    def _take(self) -> subprocess.Popen[str]:
        with suppress(IndexError):
            while (worker := self._idle.pop()).poll() is not None:
                _stop(worker)
            return worker
        worker = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({self.module!r})"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            # Ctrl-C is the parent's to handle. A worker ends when its input closes.
            start_new_session=True,
        )
        assert worker.stdout
        if (greeting := worker.stdout.readline().strip()) != "ready":
            _stop(worker)
            raise RuntimeError(f"a worker for {self.module} did not start: {greeting}")
        return worker


def _stop(worker: subprocess.Popen[str]) -> None:
    worker.kill()
    with suppress(OSError), worker:
        pass


def serve(name: str) -> None:
    """A worker's whole life."""
    replies, sys.stdout = sys.stdout, sys.stderr
    try:
        module = importlib.import_module(name)
    except Exception as error:
        print(repr(error), file=replies, flush=True)
        return
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        function, arguments, seconds = json.loads(line)
        _die_after(seconds)
        try:
            reply = None, getattr(module, function)(*arguments)
        except MemoryError:
            return
        except Exception as error:
            reply = repr(error), None  # type: ignore[assignment]
        _die_after(0)
        print(json.dumps(reply), file=replies, flush=True)


def _die_after(seconds: float) -> None:
    """Neither way needs the interpreter, which one huge multiplication can hold for ever."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        faulthandler.dump_traceback_later(seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()
