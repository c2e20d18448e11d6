"""Which thread runs what.

Episodes run on an event loop in the background. The model runs on the thread that called ramet,
so Ctrl-C reaches it at once and torch keeps a single pool of workers. Each episode's plain `def`
methods run on a thread of its own, so one that sleeps holds up nobody.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from ramet.core.env import is_async

T = TypeVar("T")


class _Jobs(Executor):
    """Calls that wait in a queue for whichever thread runs `serve`."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        self._queue.put((future, partial(fn, *args, **kwargs)))
        return future

    def serve(self) -> None:
        while job := self._queue.get():
            future, call = job
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)

    def stop(self) -> None:
        self._queue.put(None)


class Loop:
    """An event loop for synchronous callers. It works in a notebook, whose own loop is busy."""

    def __init__(self) -> None:
        self.caller = _Jobs()
        """An executor whose jobs run on the thread that is waiting in `run`."""
        self._loop, self._closing = asyncio.new_event_loop(), False
        self._last: Callable[[], Coroutine[Any, Any, None]] | None = None
        self._thread = threading.Thread(target=self._spin, name="ramet-loop", daemon=True)
        self._thread.start()

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        """From any thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.wait(self.start(coroutine))

    def wait(self, future: Future[T]) -> T:
        future.add_done_callback(lambda _: self.caller.stop())
        self.caller.serve()
        return future.result()

    def close(self, last: Callable[[], Coroutine[Any, Any, None]] | None = None) -> None:
        """Cancel what is left, giving environments a moment to close; and then run `last`."""
        if self._thread.is_alive() and not self._closing:
            self._closing, self._last = True, last
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(30 if last else 5)

    def _spin(self) -> None:
        self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):
            for task in tasks:
                task.cancel()
            self._loop.run_until_complete(asyncio.wait(tasks, timeout=2))
        if self._last:
            self._loop.run_until_complete(self._last())
        self._loop.close()


class UserCode:
    """Calls one episode's environment and reward, whether they are `def` or `async def`.

    Plain calls all use one thread, because objects such as a SQLite connection insist on that. It
    is a daemon, so a call that hangs cannot keep the process alive.
    """

    def __init__(self, timeout: float | None = None, advice: str = " (--step-timeout)") -> None:
        self.timeout, self._advice = timeout, advice
        self._jobs: _Jobs | None = None

    async def __call__(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            async with asyncio.timeout(self.timeout) as limit:
                if is_async(function):
                    return await function(*args)
                if self._jobs is None:
                    self._jobs = _Jobs()
                    threading.Thread(target=self._jobs.serve, daemon=True).start()
                result = await asyncio.wrap_future(self._jobs.submit(_guarded, function, *args))
                return await result if inspect.isawaitable(result) else result
        except TimeoutError:
            if not limit.expired():
                raise
            self.close()  # Its thread is stuck, so later calls get a new one.
            raise TimeoutError(f"no answer in {self.timeout:g} s{self._advice}") from None

    def close(self) -> None:
        if self._jobs:
            self._jobs.stop()
        self._jobs = None


def _guarded(function: Callable[..., T], *args: Any) -> T:
    """A future cannot carry these two, and the episode would wait for ever."""
    try:
        return function(*args)
    except (StopIteration, SystemExit) as error:
        raise RuntimeError(repr(error)).with_traceback(error.__traceback__) from error
