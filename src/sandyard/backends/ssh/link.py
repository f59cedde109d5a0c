"""Multiplexes streams over one SSH session, so that neither MaxSessions nor MaxStartups limits sandboxes.

native/launcher/multiplexer.h describes the other end.
"""

import asyncio
import itertools
import os
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

import asyncssh

from sandyard.guest.connection import BufferedSource
from sandyard.model.units import MIB

_HEADER = struct.Struct("<III")
_GREETING = re.compile(rb"\nsandyard-switchboard (\d{1,10})\n")
MAX_PLAN = MIB
_WINDOW, _PIECE = MIB, 1 << 16
_MAX_UNREAD = 64 * MIB
_MISSED_KEEPALIVES = 3


class _Kind(IntEnum):
    RUN, CONNECT, DATA, TAKEN, CLOSE, PING = range(6)


class LinkLostError(Exception):
    """The connection was lost. Whatever was under way may or may not have happened."""


class Stream(BufferedSource):
    """Implements `ByteSource` and `ByteSink`. One that is not read from holds up no other."""

    def __init__(self, link: "Link", number: int) -> None:
        self._link, self._number = link, number
        self._unread, self._unsent = bytearray(), bytearray()
        self._credit = _WINDOW
        self._arrived, self._taken = asyncio.Event(), asyncio.Event()
        self.ended = False
        self.errno = 0  # why it could not be opened

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == _Kind.DATA:
            self._unread += payload
            self._arrived.set()
            if len(self._unread) > _MAX_UNREAD:
                self.close()
        elif kind == _Kind.TAKEN:
            self._credit += int.from_bytes(payload, "little")
            self.write(b"")
            self._taken.set()
        else:
            self.errno = int.from_bytes(payload[:2], "little")
            self.end()

    def end(self) -> None:
        self.ended = True
        self._link.streams.pop(self._number, None)
        self._unsent.clear()
        self._arrived.set()
        self._taken.set()

    async def _receive(self) -> None:
        if self.ended:
            raise EOFError
        self._arrived.clear()
        await self._arrived.wait()

    async def readline(self) -> bytes:
        while (end := self._unread.find(b"\n")) < 0:
            await self._receive()
        return await self.readexactly(end + 1)

    def write(self, data: bytes, /) -> None:
        if not self.ended:
            self._unsent += data
        while size := min(len(self._unsent), self._credit, _PIECE):
            self._credit -= size
            self._link.send(self._number, _Kind.DATA, self._unsent[:size])
            del self._unsent[:size]

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    async def drain(self) -> None:
        while self._unsent:
            self._taken.clear()
            await self._taken.wait()

    def close(self) -> None:
        if not self.ended:
            self._link.send(self._number, _Kind.CLOSE)
            self.end()


class Link(asyncssh.SSHClientSession[bytes]):
    """A link carries the streams. `loss` says why it is closed. `hang_up` closes the connections under it."""

    def __init__(self, keepalive: float, hang_up: Callable[[], None]) -> None:
        self._keepalive, self._hang_up = keepalive, hang_up
        self._channel: asyncssh.SSHClientChannel[bytes] | None = None
        self._received, self._last_output = bytearray(), b""
        self._numbers = itertools.count(1)
        self._missed = 0
        self._timer: asyncio.TimerHandle | None = None
        self.answered = asyncio.Event()
        self.streams: dict[int, Stream] = {}
        self.pid: int | None = None  # of the launcher at the other end
        self.exit_status: int | None = None
        self.loss: str | None = None

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def exit_status_received(self, status: int) -> None:
        self.exit_status = status

    def connection_lost(self, exc: Exception | None) -> None:
        self.close(self._last_output.decode(errors="replace").strip() or str(exc or "the connection closed"))

    def data_received(self, data: bytes, datatype: asyncssh.DataType) -> None:
        if datatype is not None:
            self._last_output = b"" if self.pid else (self._last_output + data)[-300:]
            return
        self._missed = 0
        self._received += data
        if not self.pid:
            if not (greeting := _GREETING.search(self._received)):
                del self._received[:-100]  # what the shell's start-up files print
                return
            self.pid, self._last_output = int(greeting[1]), b""
            self._received = self._received[greeting.end() :]
            self._timer = asyncio.get_running_loop().call_later(self._keepalive, self._ping)
            self.answered.set()
        while len(self._received) >= _HEADER.size and not self.loss:
            size, number, kind = _HEADER.unpack_from(self._received)
            if size > _PIECE:
                self.close("the multiplexer sent a frame that is too long")
            elif len(self._received) < (end := _HEADER.size + size):
                break
            else:
                if stream := self.streams.get(number):
                    stream.deliver(kind, bytes(self._received[_HEADER.size : end]))
                del self._received[:end]

    def _ping(self) -> None:
        """Send a keepalive. Count pings and not seconds, so that a busy server does not blame the other end."""
        if self._missed == _MISSED_KEEPALIVES:
            self.close(f"it left {_MISSED_KEEPALIVES} keepalives unanswered")
            return
        self._missed += 1
        self.send(0, _Kind.PING)
        self._timer = asyncio.get_running_loop().call_later(self._keepalive, self._ping)

    def send(self, number: int, kind: _Kind, payload: bytes | bytearray = b"") -> None:
        if self._channel and not self.loss:
            with suppress(BrokenPipeError):  # its loss is about to be reported
                self._channel.write(_HEADER.pack(len(payload), number, kind) + payload)

    def check(self) -> None:
        if self.loss:
            raise LinkLostError(self.loss)

    def _open(self, kind: _Kind, payload: bytes) -> Stream:
        self.check()
        number = next(self._numbers) % (1 << 32) or next(self._numbers) % (1 << 32)
        stream = self.streams[number] = Stream(self, number)
        self.send(number, kind, payload)
        return stream

    def launch(self, plan: bytes) -> Stream:
        return self._open(_Kind.RUN, plan)

    def connect(self, socket: Path) -> Stream:
        return self._open(_Kind.CONNECT, os.fsencode(f"{socket.parent}\0{socket.name}\0"))

    def close(self, why: str = "it was closed") -> None:
        if self.loss:
            return
        self.loss = why
        if self._timer:
            self._timer.cancel()
        self._hang_up()
        self.answered.set()
        for stream in list(self.streams.values()):
            stream.end()
