"""Turns a provider command's stdin and stdout into the byte stream that a guest needs."""

import asyncio
from contextlib import aclosing

from e2b.envd.process.process_pb import ProcessEvent

from sandyard.backends.envd.client import Envd, output_in
from sandyard.backends.hosted.calls import CallError

_MAX_WRITE = 512 << 10


class CommandStream:
    """Writes are sent one at a time, each with all that has gathered. One that may have arrived is never sent again:
    the stream ends, and the guest protocol resumes its work on the next."""

    def __init__(self, envd: Envd, argv: list[str]) -> None:
        self._envd, self._argv = envd, argv
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._closed = asyncio.Event()
        self._pid = 0
        self.source = asyncio.StreamReader()
        self.stderr = b""
        self.exit_code: int | None = None
        self.failure: CallError | None = None

    async def carry(self) -> None:
        """Move data both ways until either direction ends, or the stream is closed."""
        ways = [asyncio.create_task(way) for way in (self._receive(), self._send(), self._closed.wait())]
        try:
            await asyncio.wait(ways, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for way in ways:
                way.cancel()
            self.source.feed_eof()
            endings = await asyncio.gather(*ways, return_exceptions=True)
        for ending in endings:
            if isinstance(ending, Exception):
                raise ending

    async def _receive(self) -> None:
        try:
            async with aclosing(self._envd.start(self._argv, stdin=True)) as events:
                async for event in events:
                    if isinstance(event, ProcessEvent.StartEvent):
                        self._pid = event.pid
                    elif isinstance(event, ProcessEvent.EndEvent):
                        self.exit_code = event.exit_code
                    stdout, stderr = output_in(event)
                    self.source.feed_data(stdout)
                    self.stderr = (self.stderr + stderr)[:1000]
                    await asyncio.sleep(0)  # so that the reader keeps up with a flood
        except CallError as error:
            self.failure = self.failure or error

    async def _send(self) -> None:
        try:
            while await self._has_unsent.wait():
                while piece := bytes(self._unsent[:_MAX_WRITE]):
                    await self._envd.write(self._pid, piece)
                    del self._unsent[: len(piece)]
                self._has_unsent.clear()
        except CallError as error:
            self.failure = self.failure or error

    def write(self, data: bytes, /) -> None:
        self._unsent += data
        self._has_unsent.set()

    def get_write_buffer_size(self) -> int:
        return len(self._unsent)

    def close(self) -> None:
        self._closed.set()
