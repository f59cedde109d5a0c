"""Tells a failed call by its HTTP status, which drivers' errors and their libraries' all keep in `status`."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def suppress_status(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if getattr(error, "status", None) not in statuses:
            raise
