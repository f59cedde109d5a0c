"""A command that the model comes back to."""

import codecs
from contextlib import aclosing

import anyio
from agents.sandbox.session.pty_types import PtyExecUpdate, truncate_text_by_tokens

from sandyard import AsyncProcess
from sandyard.integrations.common import exit_status, why_ended
from sandyard.model.units import MIB

MAX_UPDATE = MIB  # of one look's output; the latest is kept


class Running:
    def __init__(self, process: AsyncProcess) -> None:
        self.process = process
        self._cursor = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._turn = anyio.Lock()

    async def look(self, number: int, milliseconds: int, max_tokens: int | None) -> PtyExecUpdate:
        """What it prints until it ends or the time is up. The update has its `number` only if it still runs."""
        async with self._turn:
            output, missed, ended, cursor = bytearray(), 0, False, self._cursor
            with anyio.move_on_after(milliseconds / 1000):
                async with aclosing(self.process.stream(cursor)) as chunks:
                    async for chunk in chunks:
                        output += chunk.data
                        missed += chunk.skipped + max(len(output) - MAX_UPDATE, 0)
                        del output[:-MAX_UPDATE]
                        cursor = chunk.cursor
                ended = True
            self._cursor = cursor
            text = self._decoder.decode(output, final=ended)
        if missed:
            text = f"[sandyard: {missed:,} bytes left out]\n{text}"
        info = self.process.latest
        text, tokens = truncate_text_by_tokens(text + (why_ended(info) if ended else ""), max_tokens)
        return PtyExecUpdate(None if ended else number, text.encode(), exit_status(info) if ended else None, tokens)
