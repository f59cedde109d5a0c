"""Multiplexes flow-controlled channels over one byte stream to a guest, which is not trusted."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol, Self

from sandyard.guest.protocol import (
    FRAME_COST,
    HEADER,
    MAX_PAYLOAD,
    UNANNOUNCED_FEATURES,
    VERSION,
    WINDOW,
    Frame,
    Operation,
    Reader,
    u8,
    u32,
)
from sandyard.model.plane import PlaneLostError, ProtocolError

# A guest may still send this much on a cancelled channel, and on all cancelled channels together.
_LATE_BYTES = 2 * WINDOW
_MAX_LATE_BYTES = 64 * WINDOW
_MAX_UNSENT = 256 * WINDOW


class ByteSource(Protocol):
    async def readexactly(self, n: int, /) -> bytes: ...


class BufferedSource(ABC):
    """Implements `ByteSource` for bytes that arrive in pieces."""

    _unread: bytearray

    @abstractmethod
    async def _receive(self) -> None:
        """Wait until `_unread` may have grown, or raise `EOFError`."""

    async def readexactly(self, n: int, /) -> bytes:
        while len(self._unread) < n:
            await self._receive()
        data = bytes(self._unread[:n])
        del self._unread[:n]
        return data


class ByteSink(Protocol):
    def write(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...


class RefusedError(Exception):
    """The guest ended a channel with FAIL."""

    def __init__(self, payload: bytes) -> None:
        message = Reader(payload)
        self.subject, self.changed, self.errno = message.numbers(1, 1, 4)
        self.detail = message.text()


class Channel:
    """Carries one request. It holds at most a window of unread data, so a slow reader holds up only itself."""

    def __init__(self, connection: "Connection", number: int) -> None:
        self._connection = connection
        self._number = number
        self._unread: deque[bytes] = deque()
        self._their_credit = WINDOW
        self._credit_to_return = 0
        self._our_credit = WINDOW
        self._changed = asyncio.Event()
        self._outcome: bytes | Exception | None = None

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == Frame.DATA:
            self._their_credit -= len(payload) + FRAME_COST
            self._unread.append(payload)
        elif kind == Frame.CREDIT:
            credit = Reader(payload).number(4)
            if not credit:  # Nothing else would limit a flood of these.
                raise ProtocolError("the guest ignored flow control")
            self._our_credit += credit
        elif kind in (Frame.DONE, Frame.FAIL):
            self.end(payload if kind == Frame.DONE else RefusedError(payload))
        else:
            raise ProtocolError(f"the guest sent a frame of unknown type {kind}")
        if self._their_credit < 0 or self._our_credit > WINDOW:
            raise ProtocolError("the guest ignored flow control")
        self._changed.set()

    def end(self, outcome: bytes | Exception) -> None:
        if self._outcome is None:
            self._outcome = outcome
        self._changed.set()

    def discard_unread(self) -> None:
        """Free unread data now, since a traceback can keep this channel alive until the next garbage collection."""
        self._unread.clear()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def send(self, data: bytes) -> None:
        """Send data as credit allows. Return early if the guest has ended the channel; `result` then says why."""
        view = memoryview(data)
        while view and not self.ended:
            size = min(len(view), self._our_credit, MAX_PAYLOAD)
            if not size:
                await self._wait_for_change()
                continue
            self._our_credit -= size
            self._connection.send(self._number, Frame.DATA, view[:size])
            view = view[size:]

    def finish_sending(self) -> None:
        self._connection.send(self._number, Frame.END)

    async def receive(self) -> bytes | None:
        """Return the next DATA frame, or None after the last one. Raise if the channel failed."""
        while not self._unread:
            if isinstance(self._outcome, Exception):
                raise self._outcome
            if self.ended:
                return None
            await self._wait_for_change()
        payload = self._unread.popleft()
        self._credit_to_return += len(payload) + FRAME_COST
        if self._credit_to_return >= WINDOW // 4 and not self.ended:
            self._connection.send(self._number, Frame.CREDIT, u32(self._credit_to_return))
            self._their_credit += self._credit_to_return
            self._credit_to_return = 0
        return payload

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (payload := await self.receive()) is not None:
            yield payload

    async def result(self) -> bytes:
        """Return all remaining data, followed by the DONE frame's payload. The answer must be short."""
        data = b""
        async for payload in self:
            data += payload
            if len(data) > MAX_PAYLOAD:
                raise ProtocolError("the guest's answer is too long")
        assert isinstance(self._outcome, bytes)
        return data + self._outcome


async def _read_frame(source: ByteSource) -> tuple[int, int, bytes]:
    try:
        size, number, kind = HEADER.unpack(await source.readexactly(HEADER.size))
        if size > MAX_PAYLOAD:
            raise ProtocolError("the guest sent a frame that is too long")
        return number, kind, await source.readexactly(size)
    except (OSError, EOFError) as error:
        raise PlaneLostError("the connection to the sandbox closed") from error


class Connection:
    def __init__(self, source: ByteSource, sink: ByteSink, boot_id: str, features: frozenset[str]) -> None:
        self.boot_id = boot_id
        self.features = features
        self._sink = sink
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count(1)
        self._close_reason: str | None = None
        self._late_allowance = 0
        transport = getattr(sink, "transport", sink)
        self._unsent: Callable[[], int] = getattr(transport, "get_write_buffer_size", lambda: 0)
        self.protocol_error: str | None = None
        self._reading = asyncio.create_task(self._read(source))

    @classmethod
    async def open(cls, source: ByteSource, sink: ByteSink) -> Self:
        """Take over the stream, and wait for the guest's greeting. Any later version of the guest is accepted."""
        try:
            _, kind, payload = await _read_frame(source)
            hello = Reader(payload)
            if kind != Frame.HELLO or hello.number(4) < VERSION:
                raise ProtocolError("the guest did not begin with a greeting")
            boot_id = hello.text()
            if not (boot_id.isascii() and boot_id.isalnum() and len(boot_id) <= 64):
                raise ProtocolError("the guest sent a bad boot ID")
            features = frozenset(hello.texts()) if hello.rest() else UNANNOUNCED_FEATURES
        except BaseException:
            sink.close()
            raise
        return cls(source, sink, boot_id, features)

    @property
    def closed(self) -> bool:
        return self._close_reason is not None

    async def _read(self, source: ByteSource) -> None:
        try:
            while True:
                number, kind, payload = await _read_frame(source)
                channel = self._channels.get(number)
                if channel and not channel.ended:
                    channel.deliver(kind, payload)
                elif HEADER.size + len(payload) <= self._late_allowance:
                    self._late_allowance -= HEADER.size + len(payload)
                else:
                    raise ProtocolError("the guest sends what nobody asked for")
        except PlaneLostError as error:
            self.lose(error)

    def lose(self, error: PlaneLostError) -> None:
        if isinstance(error, ProtocolError) and not self.closed:
            self.protocol_error = str(error)
        self.close(str(error))

    def send(self, number: int, kind: Frame, payload: bytes | memoryview = b"") -> None:
        # The transport raises once it knows of a broken stream; the reader reports that.
        if not self.closed:
            with suppress(OSError, RuntimeError):
                self._sink.write(HEADER.pack(len(payload), number, kind) + payload)

    @contextmanager
    def channel(self, operation: Operation, *fields: bytes) -> Iterator[Channel]:
        if not self.closed and self._unsent() > _MAX_UNSENT:
            self.close("the guest has stopped reading")
        if self._close_reason is not None:
            raise PlaneLostError(self._close_reason)
        number = next(self._numbers) % (1 << 32)
        channel = self._channels[number] = Channel(self, number)
        self.send(number, Frame.OPEN, b"".join((u8(operation), *fields)))
        try:
            yield channel
        finally:
            del self._channels[number]
            channel.discard_unread()
            if not channel.ended:
                self._late_allowance = min(self._late_allowance + _LATE_BYTES, _MAX_LATE_BYTES)
                self.send(number, Frame.CANCEL)

    def close(self, reason: str = "the connection to the sandbox was closed") -> None:
        if self.closed:
            return
        self._close_reason = reason
        # A transport is aborted, since closing it would wait until the guest has read all that is unsent.
        abort = getattr(getattr(self._sink, "transport", None), "abort", self._sink.close)
        abort()
        self._reading.cancel()
        for channel in self._channels.values():
            channel.end(PlaneLostError(reason))

    async def wait_closed(self) -> None:
        await asyncio.wait([self._reading])
