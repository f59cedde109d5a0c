"""What differs between the sync SDK and the async one. Each has its own copy, written by hand."""

from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from time import sleep
from typing import TypeVar

__all__ = ["closing", "in_thread", "iterate", "opener", "shielded", "sleep"]

_T = TypeVar("_T")

shielded = nullcontext


def in_thread(work: Callable[[], _T]) -> _T:
    return work()


def iterate(pieces: Iterator[bytes]) -> Iterator[bytes]:
    return pieces


def opener(function: _T) -> _T:
    return function
