"""Frames and flow-controlled channels over a byte stream to a guest, which is not trusted."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from sandyard.guest.protocol import (
    FRAME_COST,
    HEADER,
    MAX_PAYLOAD,
    VERSION,
    WINDOW,
    Frame,
    Operation,
    Reader,
    u8,
    u32,
)
from sandyard.model.plane import NonsenseError, PlaneLostError

# What a guest may still send on a channel that we have cancelled, and on all of them together.
_LATE, _MOST_LATE = 2 * WINDOW, 64 * WINDOW
_MOST_UNSENT = 256 * WINDOW


class ByteSource(Protocol):
    async def readexactly(self, n: int, /) -> bytes: ...


class ByteSink(Protocol):
    def write(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...


class RefusedError(Exception):
    """The guest ended a channel with FAIL."""

    def __init__(self, payload: bytes) -> None:
        message = Reader(payload)
        self.subject, self.changed = message.number(1), bool(message.number(1))
        self.errno, self.detail = message.number(4), message.text()


class Channel:
    """One request. It holds at most a window of unread data, so a slow reader holds up only itself."""

    def __init__(self, connection: "Connection", number: int) -> None:
        self._connection = connection
        self._number = number
        self._unread: deque[bytes] = deque()
        self._their_credit = WINDOW
        self._owed = 0
        self._our_credit = WINDOW
        self._changed = asyncio.Event()
        self._ending: bytes | Exception | None = None

    @property
    def ended(self) -> bool:
        return self._ending is not None

    def deliver(self, kind: int, payload: bytes) -> None:
        if kind == Frame.DATA:
            self._their_credit -= len(payload) + FRAME_COST
            self._unread.append(payload)
        elif kind == Frame.CREDIT:
            self._our_credit += Reader(payload).number(4) or WINDOW + 1  # endless empty ones would be a flood
        elif kind in (Frame.DONE, Frame.FAIL):
            self.end(payload if kind == Frame.DONE else RefusedError(payload))
        else:
            raise NonsenseError(f"the guest sent a frame of unknown type {kind}")
        if self._their_credit < 0 or self._our_credit > WINDOW:
            raise NonsenseError("the guest ignored flow control")
        self._changed.set()

    def end(self, ending: bytes | Exception) -> None:
        if self._ending is None:
            self._ending = ending
        self._changed.set()

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def send(self, data: bytes) -> None:
        """Returns early if the guest has ended the channel; `result` says why."""
        view = memoryview(data)
        while view and not self.ended:
            if not (size := min(len(view), self._our_credit, MAX_PAYLOAD)):
                await self._wait_for_change()
                continue
            self._our_credit -= size
            self._connection.send(self._number, Frame.DATA, view[:size])
            view = view[size:]

    def finish_sending(self) -> None:
        self._connection.send(self._number, Frame.END)

    async def receive(self) -> bytes | None:
        """The next DATA frame, or None after the last one. Raises if the channel failed."""
        while not self._unread:
            if isinstance(self._ending, Exception):
                raise self._ending
            if self.ended:
                return None
            await self._wait_for_change()
        payload = self._unread.popleft()
        self._owed += len(payload) + FRAME_COST
        if self._owed >= WINDOW // 4 and not self.ended:
            self._connection.send(self._number, Frame.CREDIT, u32(self._owed))
            self._their_credit += self._owed
            self._owed = 0
        return payload

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (payload := await self.receive()) is not None:
            yield payload

    async def result(self) -> bytes:
        """All that is left, with the DONE frame's payload. For answers that are short."""
        data = b""
        async for payload in self:
            if len(data := data + payload) > MAX_PAYLOAD:
                raise NonsenseError("the guest's answer is too long")
        assert isinstance(self._ending, bytes)
        return data + self._ending


async def _read_frame(source: ByteSource) -> tuple[int, int, bytes]:
    try:
        size, number, kind = HEADER.unpack(await source.readexactly(HEADER.size))
        if size > MAX_PAYLOAD:
            raise NonsenseError("the guest sent a frame that is too long")
        return number, kind, await source.readexactly(size)
    except (OSError, EOFError) as error:
        raise PlaneLostError("the connection to the sandbox closed") from error


class Connection:
    def __init__(self, source: ByteSource, sink: ByteSink, boot_id: str) -> None:
        self.boot_id = boot_id
        self._sink = sink
        self._channels: dict[int, Channel] = {}
        self._numbers = itertools.count(1)
        self._loss: str | None = None
        self._late = 0
        self._unsent: Callable[[], int] = getattr(getattr(sink, "transport", sink), "get_write_buffer_size", int)
        self.nonsense: str | None = None
        self._reading = asyncio.create_task(self._read(source))

    @classmethod
    async def open(cls, source: ByteSource, sink: ByteSink) -> "Connection":
        """Takes over the stream, and waits for the guest's greeting."""
        try:
            _, kind, payload = await _read_frame(source)
            hello = Reader(payload)
            if kind != Frame.HELLO or hello.number(4) != VERSION:
                raise NonsenseError("the guest speaks another version of the protocol")
            boot_id = hello.text()
            if not (boot_id.isascii() and boot_id.isalnum() and len(boot_id) <= 64):
                raise NonsenseError("the guest sent a bad boot ID")
        except BaseException:
            sink.close()
            raise
        return cls(source, sink, boot_id)

    @property
    def closed(self) -> bool:
        return self._loss is not None

    async def _read(self, source: ByteSource) -> None:
        try:
            while True:
                number, kind, payload = await _read_frame(source)
                if (channel := self._channels.get(number)) and not channel.ended:
                    channel.deliver(kind, payload)
                elif (late := self._late - HEADER.size - len(payload)) >= 0:
                    self._late = late
                else:
                    raise NonsenseError("the guest sends what nobody asked for")
        except PlaneLostError as error:
            self.lose(error)

    def lose(self, error: PlaneLostError) -> None:
        if isinstance(error, NonsenseError) and not self.closed:
            self.nonsense = str(error)
        self.close(str(error))

    def send(self, number: int, kind: Frame, payload: bytes | memoryview = b"") -> None:
        # The transport raises once it knows of a broken stream; the reader reports that.
        if not self.closed:
            with suppress(OSError, RuntimeError):
                self._sink.write(HEADER.pack(len(payload), number, kind) + payload)

    @contextmanager
    def channel(self, operation: Operation, *fields: bytes) -> Iterator[Channel]:
        if not self.closed and self._unsent() > _MOST_UNSENT:
            self.close("the guest has stopped reading")
        if self._loss is not None:
            raise PlaneLostError(self._loss)
        number = next(self._numbers) % (1 << 32)
        channel = self._channels[number] = Channel(self, number)
        self.send(number, Frame.OPEN, b"".join((u8(operation), *fields)))
        try:
            yield channel
        finally:
            del self._channels[number]
            if not channel.ended:
                self._late = min(self._late + _LATE, _MOST_LATE)
                self.send(number, Frame.CANCEL)

    def close(self, reason: str = "the connection to the sandbox was closed") -> None:
        if self.closed:
            return
        self._loss = reason
        getattr(getattr(self._sink, "transport", None), "abort", self._sink.close)()  # or it would wait to be read
        self._reading.cancel()
        for channel in self._channels.values():
            channel.end(PlaneLostError(reason))

    async def wait_closed(self) -> None:
        await asyncio.wait([self._reading])
