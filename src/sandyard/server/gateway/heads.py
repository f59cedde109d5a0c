"""The head of one HTTP request or answer. What follows it is passed on unread, and its connection serves no other."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus

import h11

from sandyard.streams import Stream, Wrapped

CONSOLE_COOKIE = b"sandyard_console"  # how its name starts

_MAX_HEAD, _TIMEOUT = 64 * 1024, 10


async def read_head(stream: Stream, data: bytes = b"") -> tuple[bytes, bytes]:
    """Return an HTTP head, and the bytes that came after it."""
    while (end := data.find(b"\r\n\r\n", 0, _MAX_HEAD)) < 0:
        if len(data) >= _MAX_HEAD or not (more := await stream.read()):
            raise ConnectionError("it sent no HTTP head, or one of more than 64 KiB")
        data += more
    return data[: end + 4], data[end + 4 :]


@dataclass
class Request:
    method: bytes
    target: bytes
    headers: list[tuple[bytes, bytes]]
    rest: Stream

    @classmethod
    async def read(cls, stream: Stream) -> "Request":
        head, rest = await asyncio.wait_for(read_head(stream), _TIMEOUT)
        parser = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD)
        parser.receive_data(head)
        with suppress(h11.ProtocolError):
            if isinstance(event := parser.next_event(), h11.Request) and event.target.startswith(b"/"):
                return cls(event.method, event.target, event.headers.raw_items(), Wrapped(stream, rest))
        raise ConnectionError("it sent no valid HTTP request")

    def values(self, name: bytes) -> list[bytes]:
        return [value for key, value in self.headers if key.lower() == name]

    def set(self, name: bytes, value: bytes | None) -> None:
        self.headers = [(key, old) for key, old in self.headers if key.lower() != name.lower()]
        if value is not None:
            self.headers.append((name, value))

    async def send(self, stream: Stream) -> None:
        """Send the head, without the console's cookie, which a browser sends to every port of its host."""
        cookies = [each.strip() for line in self.values(b"cookie") for each in line.split(b";")]
        if len(others := [each for each in cookies if not each.startswith(CONSOLE_COOKIE)]) < len(cookies):
            self.set(b"Cookie", b"; ".join(others) or None)
        self.set(b"Connection", b"Upgrade" if self.values(b"upgrade") else b"close")
        lines = b"%s %s HTTP/1.1" % (self.method, self.target), *map(b": ".join, self.headers)
        await stream.write(b"\r\n".join(lines) + b"\r\n\r\n")


class Answer(Wrapped):
    """Adds header lines to the answer that it reads, and tells the client not to use the connection again."""

    def __init__(self, inner: Stream, *lines: bytes) -> None:
        super().__init__(inner)
        self._lines: tuple[bytes, ...] | None = lines
        self._rest, self._failed = b"", False

    async def read(self) -> bytes:
        if self._lines is None:
            return b"" if self._failed else await self.inner.read()
        try:
            head, self._rest = await read_head(self.inner, self._rest)
        except OSError:
            self._lines, self._failed = None, True
            return _refusal(502, "the server closed the connection without an HTTP answer")
        first, *lines = head[:-4].split(b"\r\n")
        if (status := first[9:12]).startswith(b"1") and status != b"101":
            return head
        if status != b"101":
            lines = [line for line in lines if not line.lower().startswith((b"connection:", b"keep-alive:"))]
            lines.append(b"Connection: close")
        head, self._lines = b"\r\n".join([first, *lines, *self._lines, b"", b""]), None
        return head + self._rest


def _refusal(status: int, message: str) -> bytes:
    body = f"sandyard: {message}\n".encode(errors="replace")
    head = (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nContent-Type: text/plain; charset=utf-8\r\n"
        f"X-Content-Type-Options: nosniff\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    )
    return head.encode() + body


async def refuse(stream: Stream, status: int, message: str) -> None:
    with suppress(OSError):
        async with asyncio.timeout(2):
            await stream.write(_refusal(status, message))
            await stream.finish()
            while await stream.read():  # or its client would see a reset, and not the answer
                pass
            await stream.settle()
