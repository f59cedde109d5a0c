"""Connections to the private server's socket, and the responses that arrive on them. Nothing here waits."""

import _socket  # `socket` takes 2 ms to import, and adds nothing that is used here
import os
import weakref
from contextlib import suppress
from pathlib import Path

import httptools

from sandyard.client.http import BrokenStreamError, NoConnectionError
from sandyard.home import socket_address

_MAX_IDLE = 32
_PIECE = 1 << 18


class Parsed:
    """The callbacks for httptools, and what they have gathered."""

    def __init__(self) -> None:
        self.has_headers = False
        self.is_complete = False
        self.body: list[bytes] = []
        self.on_body = self.body.append

    def on_headers_complete(self) -> None:
        self.has_headers = True

    def on_message_complete(self) -> None:
        self.is_complete = True


def receive(connection: _socket.socket, parser: httptools.HttpResponseParser) -> None:
    """Parse what has arrived, if anything has."""
    try:
        if not (data := connection.recv(_PIECE)):
            raise BrokenStreamError("the server closed the connection")
        parser.feed_data(data)
    except BlockingIOError:
        pass
    except (OSError, httptools.HttpParserError) as error:
        raise BrokenStreamError(error) from error


def _is_open(connection: _socket.socket) -> bool:
    """Check an idle connection. If it has anything to read, the server has closed it."""
    with suppress(OSError):
        try:
            connection.recv(1, _socket.MSG_PEEK)
        except BlockingIOError:
            return True
    return False


def _close_all(connections: list[_socket.socket]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


class ConnectionPool:
    """A pool that threads and tasks can share. Each request has a connection to itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle: list[_socket.socket] = []
        self._owner = os.getpid()
        weakref.finalize(self, _close_all, self._idle)

    def take(self) -> _socket.socket:
        if self._owner != os.getpid():  # a forked child must not share connections
            self._owner = os.getpid()
            _close_all(self._idle)
        with suppress(IndexError):
            while not _is_open(connection := self._idle.pop()):
                connection.close()
            return connection
        connection = _socket.socket(_socket.AF_UNIX)
        connection.setblocking(False)
        try:
            with socket_address(self._path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise NoConnectionError(error) from error
        return connection

    def release(self, connection: _socket.socket, *, reusable: bool) -> None:
        if reusable and len(self._idle) < _MAX_IDLE:
            self._idle.append(connection)
        else:
            connection.close()

    def close(self) -> None:
        _close_all(self._idle)
