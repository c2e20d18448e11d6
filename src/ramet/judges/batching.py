"""Calls that come at about the same time, answered by one call of a function of many."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class Batcher(Generic[T, R]):
    """The function runs on another thread, one batch at a time, while the next batch gathers."""

    def __init__(self, function: Callable[[list[T]], list[R]], size: int) -> None:
        self._function, self._size = function, size
        self._waiting: list[tuple[T, asyncio.Future[R]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, item: T) -> R:
        self._waiting.append((item, future := asyncio.get_running_loop().create_future()))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await future

    async def _work(self) -> None:
        await asyncio.sleep(0.005)
        while self._waiting:
            batch, self._waiting = self._waiting[: self._size], self._waiting[self._size :]
            try:
                results = await asyncio.to_thread(self._function, [item for item, _ in batch])
            except Exception as error:
                for future in (future for _, future in batch if not future.done()):
                    future.set_exception(error)
                continue
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
