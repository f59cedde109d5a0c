"""What differs between the sync SDK and the async one. Each has its own copy, written by hand."""

import select
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from time import sleep
from typing import TypeVar

__all__ = ["closing", "in_thread", "is_cancellation", "iterate", "opener", "ready", "shielded", "sleep"]

_T = TypeVar("_T")

shielded = nullcontext


def in_thread(work: Callable[[], _T]) -> _T:
    return work()


def iterate(pieces: Iterator[bytes]) -> Iterator[bytes]:
    return pieces


def ready(connection: socket.socket, timeout: float | None, *, writing: bool) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(None if timeout is None else min(timeout, 2_000_000) * 1000))


def is_cancellation(error: BaseException) -> bool:
    return False


def opener(function: _T) -> _T:
    return function
