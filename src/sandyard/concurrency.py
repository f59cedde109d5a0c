"""Small asyncio helpers for the server's side."""

import asyncio
import io
import logging
import shutil
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")
_PIECE = 1 << 20
_log = logging.getLogger(__name__)


class KeyedLock:
    """A lock for each key, kept only while it is held or wanted."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    def __call__(self, key: Hashable) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())


class Tasks:
    """An owner of background tasks, which logs those that crash and cancels the rest on close."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, _T], expected: type[Exception] | None = None) -> asyncio.Task[_T]:
        """Start a task. An `expected` error is not logged, but left to whoever awaits the task."""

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


class _BlockingReader(io.RawIOBase):
    """A blocking file, for another thread, that reads from an async iterator on the event loop."""

    def __init__(self, pieces: AsyncIterable[bytes]) -> None:
        self._pieces = aiter(pieces)
        self._loop = asyncio.get_running_loop()
        self._left = memoryview(b"")
        self._step: asyncio.Task[Any] | None = None
        self._abandoned = False

    def readable(self) -> bool:
        return True

    async def _next(self) -> bytes | None:
        if self._abandoned:
            raise asyncio.CancelledError
        self._step = asyncio.current_task()
        return await anext(self._pieces, None)

    def abandon(self) -> None:
        self._abandoned = True
        if self._step:
            self._step.cancel()

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            if (piece := asyncio.run_coroutine_threadsafe(self._next(), self._loop).result()) is None:
                return 0
            self._left = memoryview(piece)
        size = min(len(buffer), len(self._left))
        buffer[:size], self._left = self._left[:size], self._left[size:]
        return size


async def in_thread(work: Callable[[], _T], on_cancel: Callable[[], object] | None = None) -> _T:
    """Run long `work` in a thread of its own. A cancellation waits for it, so nothing runs on unseen."""
    threads = ThreadPoolExecutor(1)
    running = asyncio.get_running_loop().run_in_executor(threads, work)
    threads.shutdown(wait=False)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        if on_cancel:
            on_cancel()
        await asyncio.gather(running, return_exceptions=True)
        raise


async def consume(pieces: AsyncIterable[bytes], work: Callable[[IO[bytes]], _T]) -> _T:
    """Run blocking `work` in a thread, with a file that reads from `pieces`."""
    source = _BlockingReader(pieces)
    return await in_thread(lambda: work(io.BufferedReader(source, _PIECE)), source.abandon)


async def produce(pieces: Iterator[bytes], on_cancel: Callable[[], object] | None = None) -> AsyncGenerator[bytes]:
    """Iterate a blocking iterator in a thread, and yield its pieces joined into large ones."""

    def some() -> bytes:
        batch = bytearray()
        while len(batch) < _PIECE and (piece := next(pieces, None)) is not None:
            batch += piece
        return bytes(batch)

    while batch := await in_thread(some, on_cancel):
        yield batch


def convert(pieces: AsyncIterable[bytes], work: Callable[[IO[bytes]], Iterator[bytes]]) -> AsyncGenerator[bytes]:
    """Pass a stream through a blocking generator, which reads it as a file."""
    source = _BlockingReader(pieces)
    return produce(work(io.BufferedReader(source, _PIECE)), source.abandon)


async def save(pieces: AsyncIterable[bytes], path: Path) -> None:
    def write(stream: IO[bytes]) -> None:
        with path.open("wb") as file:
            shutil.copyfileobj(stream, file, _PIECE)

    await consume(pieces, write)
