"""Turns a process's stdin and stdout, which an engine's API carries as messages, into a byte stream."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

import aiohttp

from sandyard.guest.connection import BufferedSource

STDERR = 2


class Attachment(BufferedSource):
    """`receive` returns a descriptor's number and some of its bytes, or None at the end of the stream."""

    def __init__(
        self,
        receive: Callable[[], Awaitable[tuple[int, bytes] | None]],
        send: Callable[[bytes], Awaitable[object]],
        close: Callable[[], Awaitable[object]],
    ) -> None:
        self._next_message = receive
        self._unread = bytearray()
        self._unsent: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._writer = asyncio.create_task(self._write(send, close))
        self._unsent_size = 0
        self.stderr = b""
        self.received = 0  # the number of messages so far

    async def _receive(self) -> None:
        try:
            message = await self._next_message()
        except aiohttp.ClientError as error:
            raise EOFError from error
        if message is None:
            raise EOFError
        self.received += 1
        if message[0] == STDERR:
            self.stderr = (self.stderr + message[1])[:1000]
        else:
            self._unread += message[1]

    async def _write(self, send: Callable[[bytes], Awaitable[object]], close: Callable[[], Awaitable[object]]) -> None:
        with suppress(OSError, RuntimeError, AssertionError, aiohttp.ClientError):  # the reader reports a break
            try:
                while (data := await self._unsent.get()) is not None:
                    await send(data)
                    self._unsent_size -= len(data)
            finally:
                await close()

    def write(self, data: bytes, /) -> None:
        self._unsent_size += len(data)
        self._unsent.put_nowait(data)

    def get_write_buffer_size(self) -> int:
        return self._unsent_size

    def close(self) -> None:
        self._unsent.put_nowait(None)
        asyncio.get_running_loop().call_later(1, self._writer.cancel)
