"""Connects over one of a machine's serial ports. native/init/port.h is the other end, and has the rules."""

import asyncio
import secrets
import struct
from pathlib import Path

from sandyard.backends.linux.launcher import open_socket
from sandyard.guest.connection import BufferedSource
from sandyard.model.plane import PlaneLostError, ProtocolError
from sandyard.model.units import MIB

CONNECT, START, _DATA, _END = b"c", b"s", b"d", b"e"
_HEADER, _LAST = struct.Struct("<cH"), b"\xff"
_MAX_PAYLOAD = 16 * 1024
_FILLER = bytes(_HEADER.size + _MAX_PAYLOAD + len(_LAST))
_MAX_STALE = 256 * MIB
_LONGEST_ANSWER = 2000


def _record(kind: bytes, payload: bytes) -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload + _LAST


async def _skip_past(reader: asyncio.StreamReader, nonce: bytes) -> None:
    skipped = 0
    while skipped < _MAX_STALE:
        try:
            await reader.readuntil(nonce)
        except asyncio.LimitOverrunError as overrun:
            skipped += len(await reader.readexactly(overrun.consumed))
        else:
            return
    raise ProtocolError("its machine sends what nobody asked for")


class SerialStream(BufferedSource):
    """Implements `ByteSource` and `ByteSink`."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._unread = bytearray()
        self._ended = False
        self._writer = writer
        self.transport = writer.transport

    @classmethod
    async def open(cls, port: Path, kind: bytes, payload: bytes = b"") -> "SerialStream":
        """Connect, waiting for as long as the port has another connection, or the machine is starting."""
        reader, writer = await open_socket(port)
        try:
            writer.write(_FILLER + _record(kind, (nonce := secrets.token_bytes(16)) + payload))
            await _skip_past(reader, nonce)
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, EOFError | ConnectionError):
                raise PlaneLostError("its machine has ended") from error
            raise
        return cls(reader, writer)

    async def _receive(self) -> None:
        if self._ended:
            raise EOFError
        kind, size = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
        record = await self._reader.readexactly(size + 1)
        if (kind, bool(size)) not in ((_DATA, True), (_END, False)) or not record.endswith(_LAST):
            raise ProtocolError("its machine sent a record that cannot be")
        self._unread += memoryview(record)[:-1]
        self._ended = kind == _END

    async def answer(self) -> str:
        """Read a launcher's one line, or return nothing if the stream ends first."""
        try:
            while b"\n" not in self._unread and len(self._unread) < _LONGEST_ANSWER:
                await self._receive()
        except (EOFError, ConnectionError):
            return ""
        return self._unread[:_LONGEST_ANSWER].partition(b"\n")[0].decode(errors="replace")

    def write(self, data: bytes, /) -> None:
        starts = range(0, len(data), _MAX_PAYLOAD)
        self._writer.write(b"".join(_record(_DATA, data[start : start + _MAX_PAYLOAD]) for start in starts))

    def finish(self) -> None:
        self._writer.write(_record(_END, b""))

    def close(self) -> None:
        self.transport.abort()
