"""Copies the head and the tail of a process's output into the store, where they outlive the sandbox."""

import asyncio
from contextlib import aclosing, suppress

from sqlalchemy import Connection

from sandyard.lifecycle.planes import Live
from sandyard.model.errors import SandyardError
from sandyard.model.plane import PlaneLostError, ProcessState, UnknownProcessError
from sandyard.model.process import Chunk, ProcessStatus
from sandyard.store import output
from sandyard.store.database import Database
from sandyard.store.output import HEAD, TAIL, Run
from sandyard.store.processes import ProcessRecord

SHORT_OUTPUT = 65536
_INTERVAL = 1
_PAST_THE_END = 1 << 62
_TROUBLE = (PlaneLostError, UnknownProcessError, SandyardError)  # the copy is then shorter, which its readers are told


class Transcript:
    def __init__(self, database: Database, live: Live, record: ProcessRecord, *, new: bool) -> None:
        self._database = database
        self._live = live
        self._record = record
        self._cursor = 0 if new else None
        self._unsaved: list[Run] = []
        self._in_doubt: list[Run] = []  # handed out, and not known to be in the store
        self._has_saved = not new
        self._turn = asyncio.Lock()

    async def _position(self) -> int:
        while self._cursor is None:
            try:
                self._cursor = await self._database.run(output.end_of, self._record)
            except SandyardError:  # the sandbox keeps the output until the store is back
                await asyncio.sleep(_INTERVAL)
        return self._cursor

    async def _fetch(self, start: int, end: int) -> None:
        async with aclosing(self._live.output(self._record, start, follow=False)) as items:
            async for item in items:
                if not isinstance(item, Chunk) or (begins := item.cursor - len(item.data)) >= end:
                    break
                if not self._unsaved or self._unsaved[-1].end != begins or begins == HEAD:
                    self._unsaved.append(Run(begins, begins))
                self._unsaved[-1].append(item.stream, item.data[: end - begins])
                self._cursor = min(item.cursor, end)
                if item.cursor >= end:
                    break
        self._cursor = end

    async def collect(self, state: ProcessState) -> list[Run]:
        """What is not known to be in the store, for `save`."""
        total = state.stdout_size + state.stderr_size
        async with self._turn:
            with suppress(*_TROUBLE):
                for start, end in ((0, min(total, HEAD)), (max(total - TAIL, HEAD), total)):
                    if start < end and (cursor := await self._position()) < end:
                        await self._fetch(max(start, cursor), end)
            self._in_doubt, self._unsaved = self._in_doubt + self._unsaved, []
            return self._in_doubt

    def save(self, db: Connection, runs: list[Run]) -> None:
        if runs and self._has_saved:
            end = output.end_of(db, self._record)
            runs = [run.since(end) for run in runs if run.end > end]
        self._has_saved = True
        output.add(db, self._record, runs)
        self._live.output_since_trim += sum(len(run.data) for run in runs)
        if self._live.output_since_trim > output.MOST_OF_A_SANDBOX // 8:
            self._live.output_since_trim = 0
            output.trim(db, self._record.sandbox_id)

    async def keep(self, relayed: Run) -> None:
        """Stores what a reader was sent, for when the sandbox can no longer be asked for it."""

        def follow_on(db: Connection) -> None:
            end = output.end_of(db, self._record)
            if relayed.start <= end < relayed.end:  # a gap before it would never be filled
                self.save(db, [relayed.since(end)])

        if relayed.data:
            with suppress(SandyardError):
                await self._database.run(follow_on)

    async def _first(self, cursor: int, *, follow: bool) -> Chunk | ProcessState:
        async with aclosing(self._live.plane.output(self._record.id, cursor, follow=follow)) as items:
            return await anext(items)

    def has_all(self, state: ProcessState) -> bool:
        return (self._cursor or 0) >= state.stdout_size + state.stderr_size

    def mark_unsaved(self) -> None:
        """The store refused what was collected, so only the store can say how far the copy goes."""
        self._cursor, self._in_doubt = None, []

    async def catch_up(self) -> bool:
        """Says whether the process has ended."""
        with suppress(*_TROUBLE):
            if isinstance(state := await self._first(_PAST_THE_END, follow=False), ProcessState):
                if runs := await self.collect(state):
                    await self._database.run(self.save, runs)
                    self._in_doubt = [run for run in self._in_doubt if run.start >= runs[-1].end]
                return state.status != ProcessStatus.RUNNING
        return False

    async def keep_up(self) -> None:
        """While the process runs, so that a sudden end loses little."""
        with suppress(*_TROUBLE):
            while isinstance(await self._first(await self._position(), follow=True), Chunk):
                await self.catch_up()
                await asyncio.sleep(_INTERVAL)
