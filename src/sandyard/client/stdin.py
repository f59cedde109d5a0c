"""Checks that a repeated request has the same stdin as the first one, and detects a stdin that takes no more."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandyard.client.http import Json
from sandyard.client.lazy import errors


class StdinEndedError(Exception):
    """A process's stdin is closed, or its sandbox is gone."""


@contextmanager
def detecting_end() -> Iterator[None]:
    """Wrap only calls about the process in this, because the source of its stdin may raise the same errors."""
    try:
        yield
    except errors.SandyardError as error:
        if error.subtype == "stdin_closed" or "state" in error.details:
            raise StdinEndedError from error
        raise


class StdinCheck:
    """Compares a stdin, piece by piece, with the `StdinInfo` of what a process has `received` already."""

    def __init__(self, received: Json, ids: Json, on_match: Callable[[], object]) -> None:
        self._received = received
        self._ids = ids
        self._on_match = on_match
        self._hash = hashlib.sha256()
        self._has_matched = False
        self.size = 0
        self.take(b"")

    def _conflict(self) -> Exception:
        message = f"request ID {self._ids['request_id']} was used with other stdin; give this one a new ID"
        return errors.SandyardError(errors.ErrorCode.CONFLICT, "request_id_reused", message).about(**self._ids)

    def _differs_from(self, received: Json) -> bool:
        ours = self.size, self._hash.hexdigest()
        return received["sha256"] is not None and (received["size"], received["sha256"]) != ours

    def _add(self, data: bytes) -> None:
        self._hash.update(data)
        self.size += len(data)

    def take(self, piece: bytes, *, is_last: bool = False) -> bytes:
        """Return the part of `piece` that the process has not received."""
        known = max(self._received["size"] - self.size, 0)
        self._add(piece[:known])
        new = piece[known:]
        if new and self._received["closed"]:
            raise self._conflict()
        if is_last or (self.size == self._received["size"] and not self._received["closed"]):
            self._check_match()
        self._add(new)
        return new

    def _check_match(self) -> None:
        """Raise unless the pieces so far are what the process had received. Only the first call checks."""
        if not self._has_matched:
            if self._differs_from(self._received):
                raise self._conflict()
            self._has_matched = True
            self._on_match()

    def confirm(self, received: Json) -> None:
        """Raise if another caller wrote at the same time. A process that ended early has just received fewer bytes."""
        if (received["closed"] or received["size"] >= self.size) and self._differs_from(received):
            raise self._conflict()
