# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""HTTP/1.1 to the private server's socket, parsed by httptools.

httpx2 adds a tenth to a command's round trip, and over 100 ms of imports to every `sandyard` command. None of
what it is good for (TLS, proxies, redirects, other people's servers) applies here.
"""

import os
import socket
import weakref
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path

import httptools

from sandyard.client.wire import BrokenStreamError, Head, NoConnectionError
from sandyard.home import socket_address

from . import runtime

_MOST_IDLE = 32
_PIECE = 1 << 18
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


class _Parsed:
    """httptools calls these."""

    def __init__(self) -> None:
        self.has_headers = False
        self.is_complete = False
        self.body: list[bytes] = []
        self.on_body = self.body.append

    def on_headers_complete(self) -> None:
        self.has_headers = True

    def on_message_complete(self) -> None:
        self.is_complete = True


class SocketAnswer:
    def __init__(self, connection: socket.socket, head: Head, idle: list[socket.socket]) -> None:
        self._connection: socket.socket | None = connection
        self._head = head
        self._idle = idle
        self._parsed = _Parsed()
        self._parser = httptools.HttpResponseParser(self._parsed)
        self._reusable = True
        self.status = 0

    def _wait(self, timeout: float | None, *, writing: bool) -> socket.socket:
        if not self._connection:
            raise BrokenStreamError("the answer was closed")
        if not runtime.ready(self._connection, timeout, writing=writing):
            raise BrokenStreamError(f"silent for {timeout:g} seconds", hopeless=True)
        return self._connection

    def _write(self, data: bytes) -> None:
        view, connection = memoryview(data), self._connection
        while view and connection:
            try:
                view = view[connection.send(view, _NO_SIGNAL) :]
            except BlockingIOError:
                self._wait(self._head.write_timeout, writing=True)
            except OSError as error:
                raise BrokenStreamError(error) from error

    def _read(self) -> None:
        self._take(self._wait(self._head.read_timeout, writing=False))

    def _take(self, connection: socket.socket) -> None:
        try:
            if not (data := connection.recv(_PIECE)):
                raise BrokenStreamError("the server closed the connection")
            self._parser.feed_data(data)
        except BlockingIOError:
            pass
        except (OSError, httptools.HttpParserError) as error:
            raise BrokenStreamError(error) from error

    def _is_answered(self) -> bool:
        if self._connection:
            self._take(self._connection)
        return self._parsed.has_headers

    def _write_chunks(self, content: Iterable[bytes]) -> None:
        """Stops at an answer that comes early, such as a refusal."""
        self._reusable = False
        try:
            for piece in content:
                if self._is_answered():
                    return
                if piece:
                    self._write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self._write(b"0\r\n\r\n")
            self._reusable = True
        except BrokenStreamError:
            if not self._is_answered():
                raise

    def ask(self, content: bytes | Iterable[bytes]) -> None:
        head = self._head
        lines = [f"{head.method} {head.target} HTTP/1.1", "Host: sandyard", *map(": ".join, head.headers.items())]
        start = "\r\n".join(lines).encode("ascii")
        if isinstance(content, bytes):
            self._write(b"%s\r\nContent-Length: %d\r\n\r\n%s" % (start, len(content), content))
        else:
            self._write(start + b"\r\nTransfer-Encoding: chunked\r\n\r\n")
            self._write_chunks(content)
        while not self._parsed.has_headers:
            self._read()
        self.status = self._parser.get_status_code()

    def pieces(self) -> Generator[bytes]:
        parsed = self._parsed
        while parsed.body or not parsed.is_complete:
            if parsed.body:
                piece = b"".join(parsed.body)
                parsed.body.clear()
                yield piece
            else:
                self._read()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        sound = self._reusable and self._parsed.is_complete and self.status < 400
        if connection and sound and len(self._idle) < _MOST_IDLE:
            self._idle.append(connection)
        elif connection:
            connection.close()


def _is_open(connection: socket.socket) -> bool:
    """An idle connection with anything to read has been closed by the server."""
    with suppress(OSError):
        try:
            connection.recv(1, socket.MSG_PEEK)
        except BlockingIOError:
            return True
    return False


def _close_all(connections: list[socket.socket]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()


class SocketWire:
    """Threads and tasks can share it: each request has a connection to itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._idle: list[socket.socket] = []
        self._owner = os.getpid()
        weakref.finalize(self, _close_all, self._idle)

    def _connect(self) -> socket.socket:
        if self._owner != os.getpid():  # a forked child must not share connections
            self._owner = os.getpid()
            _close_all(self._idle)
        with suppress(IndexError):
            while not _is_open(connection := self._idle.pop()):
                connection.close()
            return connection
        connection = socket.socket(socket.AF_UNIX)
        connection.setblocking(False)
        try:
            with socket_address(self._path) as address:
                connection.connect(address)
        except OSError as error:
            connection.close()
            raise NoConnectionError(error) from error
        return connection

    def send(self, head: Head, content: bytes | Iterable[bytes]) -> SocketAnswer:
        answer = SocketAnswer(self._connect(), head, self._idle)
        try:
            answer.ask(content)
        except BaseException:
            answer.close()
            raise
        return answer

    def close(self) -> None:
        _close_all(self._idle)
