"""Small asyncio helpers for the server's side."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Hashable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

_T = TypeVar("_T")
_log = logging.getLogger(__name__)


class KeyedLock:
    """A lock for each key, kept only while it is held or wanted."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, tuple[asyncio.Lock, int]] = {}

    @asynccontextmanager
    async def __call__(self, key: Hashable) -> AsyncIterator[None]:
        lock, users = self._locks.get(key) or (asyncio.Lock(), 0)
        self._locks[key] = lock, users + 1
        try:
            async with lock:
                yield
        finally:
            users = self._locks.pop(key)[1] - 1
            if users:
                self._locks[key] = lock, users


class Tasks:
    """Owns background tasks: logs the ones that crash and cancels the rest on close."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, _T], expected: type[Exception] | None = None) -> asyncio.Task[_T]:
        """An `expected` error is for whoever awaits the task."""

        def forget(task: asyncio.Task[Any]) -> None:
            self._running.discard(task)
            if not task.cancelled() and (error := task.exception()) and not isinstance(error, expected or ()):
                _log.error("a background task failed", exc_info=error)

        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(forget)
        return task

    async def close(self) -> None:
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)
