# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""HTTP/1.1 to the private server's socket, parsed by httptools.

httpx2 adds a tenth to a command's round trip, and over 100 ms of imports to every `sandyard` command. None of
what it is good for (TLS, proxies, redirects, other people's servers) applies here.
"""

import _socket
from collections.abc import Generator, Iterable
from pathlib import Path

import httptools

from sandyard.client.connections import ConnectionPool, Parsed, receive
from sandyard.client.http import BrokenStreamError, RequestHead

from . import runtime

_NO_SIGNAL = getattr(_socket, "MSG_NOSIGNAL", 0)


class SocketResponse:
    def __init__(self, pool: ConnectionPool, head: RequestHead) -> None:
        self._connection = pool.take()
        self._head = head
        self._pool = pool
        self._parsed = Parsed()
        self._parser = httptools.HttpResponseParser(self._parsed)
        self._reusable = True
        self._is_closed = False
        self.status = 0

    def _wait(self, timeout: float | None, *, writing: bool) -> None:
        if self._is_closed:  # another request may have the connection by now
            raise BrokenStreamError("the answer was closed")
        if not runtime.ready(self._connection, timeout, writing=writing):
            raise BrokenStreamError(f"silent for {timeout:g} seconds", permanent=True)

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            try:
                view = view[self._connection.send(view, _NO_SIGNAL) :]
            except BlockingIOError:
                self._wait(self._head.write_timeout, writing=True)
            except OSError as error:
                raise BrokenStreamError(error) from error

    def _read(self) -> None:
        self._wait(self._head.read_timeout, writing=False)
        receive(self._connection, self._parser)

    def _is_answered(self) -> bool:
        receive(self._connection, self._parser)
        return self._parsed.has_headers

    def _write_chunks(self, content: Iterable[bytes]) -> None:
        """Send a chunked body, and stop if the response comes early, as a refusal does."""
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

    def send(self, content: bytes | Iterable[bytes]) -> None:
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
        if not self._is_closed:
            self._is_closed = True
            reusable = self._reusable and self._parsed.is_complete and self.status < 400
            self._pool.release(self._connection, reusable=reusable)


class SocketClient:
    def __init__(self, path: Path) -> None:
        self._pool = ConnectionPool(path)

    def send(self, head: RequestHead, content: bytes | Iterable[bytes]) -> SocketResponse:
        response = SocketResponse(self._pool, head)
        try:
            response.send(content)
        except BaseException:
            response.close()
            raise
        return response

    def close(self) -> None:
        self._pool.close()
