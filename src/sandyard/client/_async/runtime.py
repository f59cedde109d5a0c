"""The primitives that differ between the async SDK and the sync one. This file is not generated."""

import _socket
import functools
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, aclosing
from typing import Any, Generic, ParamSpec, TypeVar

import anyio
import anyio.to_thread

__all__ = ["closing", "in_thread", "is_cancellation", "iterate", "opener", "ready", "shielded", "sleep"]

_P = ParamSpec("_P")
_T = TypeVar("_T")
_C = TypeVar("_C", bound=AbstractAsyncContextManager[Any])

closing = aclosing
in_thread = anyio.to_thread.run_sync
sleep = anyio.sleep


async def iterate(pieces: Iterator[_T]) -> AsyncGenerator[_T]:
    """Advance a blocking iterator, such as one that reads a disk, in a worker thread."""
    while (piece := await in_thread(lambda: next(pieces, None))) is not None:
        yield piece


async def ready(connection: _socket.socket, timeout: float | None, *, writing: bool) -> bool:
    with anyio.move_on_after(timeout):
        await (anyio.wait_writable if writing else anyio.wait_readable)(connection)
        return True
    return False


def is_cancellation(error: BaseException) -> bool:
    return isinstance(error, anyio.get_cancelled_exc_class())


def shielded() -> AbstractContextManager[object]:
    """Let cleanup finish in a task that was cancelled."""
    return anyio.CancelScope(shield=True)


class Opening(Coroutine[Any, Any, _C], Generic[_C]):
    """A coroutine that can be awaited, or used in `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, _C]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, _C]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> _C:
        self._opened = await self._coroutine
        await self._opened.__aenter__()
        return self._opened

    def __aexit__(self, *error: Any) -> Awaitable[bool | None]:
        return self._opened.__aexit__(*error)


def opener(function: Callable[_P, Coroutine[Any, Any, _C]]) -> Callable[_P, Opening[_C]]:
    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> Opening[_C]:
        return Opening(function(*args, **kwargs))

    return call
