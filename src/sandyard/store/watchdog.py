"""Cuts the connection to a PostgreSQL that has stopped answering while its machine still takes packets."""

import os
import socket
import threading
import time
from contextlib import suppress


class Watchdog:
    def __init__(self, patience: float) -> None:
        self._patience, self._lock, self._closed = patience, threading.Lock(), threading.Event()
        self._socket: socket.socket | None = None
        self.waiting_since: float | None = None  # for the answer to a statement
        self.cut_after: float | None = None  # what that was, if this connection has been cut
        threading.Thread(target=self._keep_watch, name="store watchdog", daemon=True).start()

    def watch(self, descriptor: int | None) -> None:
        """It keeps a copy, since libpq may close its own at any time."""
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket = None if descriptor is None else socket.socket(fileno=os.dup(descriptor))
            self.cut_after = None

    def _keep_watch(self) -> None:
        while not self._closed.wait(self._patience / 10):
            with self._lock, suppress(OSError):
                if self._socket and (since := self.waiting_since) and time.monotonic() > since + self._patience:
                    self.cut_after = since
                    self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._closed.set()
