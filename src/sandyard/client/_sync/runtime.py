"""The primitives that differ between the async SDK and the sync one. This file is not generated."""

import _socket
import select
from contextlib import closing, nullcontext
from operator import call
from time import sleep
from typing import TypeVar

__all__ = ["closing", "in_thread", "is_cancellation", "iterate", "opener", "ready", "shielded", "sleep"]

_T = TypeVar("_T")

in_thread = call
iterate = iter
shielded = nullcontext


def ready(connection: _socket.socket, timeout: float | None, *, writing: bool) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLOUT if writing else select.POLLIN)
    return bool(poll.poll(None if timeout is None else min(timeout, 2_000_000) * 1000))


def is_cancellation(error: BaseException) -> bool:
    return False


def opener(function: _T) -> _T:
    return function
