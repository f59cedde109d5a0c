"""Two-way byte streams, whatever carries them, and the pump between two."""

import asyncio
import socket
import ssl
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol, TypeVar

_T = TypeVar("_T")

_PIECE = 1 << 18
_HALF_OPEN = 300  # seconds of silence, once the other direction has ended


class Stream(Protocol):
    """A two-way byte stream. Every failure is an `OSError`."""

    async def read(self) -> bytes:
        """Return the next bytes, or none at the end of the stream."""

    async def write(self, data: bytes) -> None: ...

    async def finish(self) -> None:
        """Tell the peer that no more will be written."""

    async def settle(self) -> None:
        """Mark a stream that has ended both ways as complete, so that `close` loses nothing."""

    def close(self) -> None:
        """Close the stream. Unless it has settled, the peer sees a reset, and cannot mistake a cut for an end."""


class SocketStream:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._loop = asyncio.get_running_loop()
        connection.setblocking(False)
        self._set_abrupt(True)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _set_abrupt(self, abrupt: bool) -> None:
        with suppress(OSError):
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", abrupt, 0))

    async def read(self) -> bytes:
        try:
            data = self._socket.recv(_PIECE)
        except BlockingIOError:
            return await self._loop.sock_recv(self._socket, _PIECE)
        await asyncio.sleep(0)  # or a fast peer would have the loop to itself
        return data

    async def write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def finish(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def settle(self) -> None:
        self._set_abrupt(False)

    def close(self) -> None:
        self._socket.close()


class TransportStream:
    """A stream that takes an asyncio transport over from its current protocol."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._reader = asyncio.StreamReader(_PIECE)
        transport.set_protocol(protocol := asyncio.StreamReaderProtocol(self._reader))
        protocol.connection_made(transport)
        self._writer = asyncio.StreamWriter(transport, protocol, self._reader, asyncio.get_running_loop())
        self._settled = False

    async def read(self) -> bytes:
        return await self._reader.read(_PIECE)

    async def write(self, data: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(data)
        await self._writer.drain()

    async def finish(self) -> None:
        if self._writer.can_write_eof() and not self._writer.is_closing():
            self._writer.write_eof()
        else:  # TLS cannot end one direction alone
            self._writer.close()

    async def settle(self) -> None:
        self._settled = True

    def close(self) -> None:
        if self._settled:
            self._writer.close()
        else:
            self._writer.transport.abort()


class Wrapped:
    """A stream that delegates to `inner`, except where a subclass overrides. It returns `ahead` first."""

    def __init__(self, inner: Stream, ahead: bytes = b"") -> None:
        self.inner, self._ahead = inner, ahead

    async def read(self) -> bytes:
        data, self._ahead = self._ahead, b""
        return data or await self.inner.read()

    async def write(self, data: bytes) -> None:
        await self.inner.write(data)

    async def finish(self) -> None:
        await self.inner.finish()

    async def settle(self) -> None:
        await self.inner.settle()

    def close(self) -> None:
        self.inner.close()


class Tls(Wrapped):
    """TLS over another stream: the client's end with a `host`, and otherwise the server's."""

    def __init__(self, inner: Stream, context: ssl.SSLContext, host: str | None) -> None:
        super().__init__(inner)
        self._in, self._out, self._sending = ssl.MemoryBIO(), ssl.MemoryBIO(), asyncio.Lock()
        self.session = context.wrap_bio(self._in, self._out, server_side=host is None, server_hostname=host)

    async def _flush(self) -> None:
        if self._out.pending:
            async with self._sending:
                await self.inner.write(self._out.read())

    async def _drive(self, step: Callable[[], _T]) -> _T:
        while True:
            try:
                result = step()
            except ssl.SSLWantReadError:
                await self._flush()
                if data := await self.inner.read():
                    self._in.write(data)
                else:
                    self._in.write_eof()
            else:
                await self._flush()
                return result

    async def handshake(self) -> None:
        await self._drive(self.session.do_handshake)

    async def read(self) -> bytes:
        try:
            return await self._drive(lambda: self.session.read(_PIECE))
        except (ssl.SSLEOFError, ssl.SSLZeroReturnError):  # many servers just close, and HTTP has its own framing
            return b""

    async def write(self, data: bytes) -> None:
        await self._drive(lambda: self.session.write(data))

    async def finish(self) -> None:
        if self.session.server_side:  # a server would take its client's notice as the end of both directions
            with suppress(OSError):
                self.session.unwrap()
            await self._flush()
            await self.inner.finish()


class _Direction:
    def __init__(self, source: Stream, sink: Stream) -> None:
        self.moved = False
        self.task = asyncio.create_task(self._copy(source, sink))

    async def _copy(self, source: Stream, sink: Stream) -> bool | None:
        """Return True at a clean end, False on an error, and None if the sink is closed but may still send."""
        try:
            while data := await source.read():
                self.moved = True
                try:
                    await sink.write(data)
                except OSError:
                    return None
            await sink.finish()
        except OSError:
            return False
        return True


async def pump(one: Stream, other: Stream) -> None:
    """Copy both ways until both have ended or one breaks. The caller closes the streams."""
    ways = _Direction(one, other), _Direction(other, one)
    try:
        await asyncio.wait([way.task for way in ways], return_when=asyncio.FIRST_COMPLETED)
        first, last = ways if ways[0].task.done() else ways[::-1]
        last.moved = first.task.result() is not False
        while last.moved and not last.task.done():
            last.moved = False
            await asyncio.wait([last.task], timeout=_HALF_OPEN)
        if last.task.done() and first.task.result() and last.task.result():
            with suppress(OSError):
                await one.settle()
                await other.settle()
    finally:
        if running := [way.task for way in ways if way.task.cancel()]:
            await asyncio.wait(running)  # so that the loop has let go of their sockets
