"""Follows one process in its sandbox, whether or not a client is listening. It alone writes that process's result and
output to the store."""

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.model.errors import SandyardError
from sandyard.model.network import Denial
from sandyard.model.plane import Launch, PlaneLostError, ProcessLostError, ProcessState, Reading, UnknownProcessError
from sandyard.model.process import Chunk, ProcessStatus
from sandyard.model.sandbox import Limits
from sandyard.model.units import format_duration, format_size
from sandyard.retrying import Backoff
from sandyard.server.control.transitions import advance_process
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hints import SCANNED_BYTES, hint_for
from sandyard.server.store import events, idempotency, output, processes
from sandyard.server.store.database import Database
from sandyard.server.store.output import HEAD, TAIL, Segment
from sandyard.server.store.output_cap import OutputCap
from sandyard.server.store.processes import ProcessRecord, ProcessResult

SHORT_OUTPUT = 65536
OUT_OF_REACH = (PlaneLostError, UnknownProcessError, SandyardError)

_COPY_INTERVAL = 1
_STORE_RETRY = Backoff(first=1, longest=1)  # without end, since the store may get room again
_PAST_THE_END = 1 << 62

# A short command ends within this time, and then one write records both its start and its end.
_START_WRITE_DELAY = 0.05

# How long a command that was recorded, but never sent, waits for its request to be repeated.
UNSENT_GRACE = 60


class Transcript:
    """Holds the first and the last bytes of a process's output, until its follower writes them to the store."""

    def __init__(self, connection: SandboxConnection, record: ProcessRecord) -> None:
        self._connection, self._record = connection, record
        # A part that a command cuts out of a build's secret is not masked, and no record may hold it.
        self._is_confidential = connection.record.grant.supplies.has_unstored_secrets
        self.cursor = 0  # all output before this has been taken or passed over
        self.last = b""  # the end of what has been taken
        self._growing: list[Segment] = []
        self._unsaved: list[Segment] = []  # these no longer change, so the store's thread can read them

    def _take(self, chunk: Chunk, end: int) -> None:
        begins = chunk.cursor - len(chunk.data)
        if (start := max(begins, self.cursor)) < (end := min(chunk.cursor, end)):
            if not self._growing or self._growing[-1].end != start or start == HEAD:
                self._growing.append(Segment(start, start))
            data = chunk.data[start - begins : end - begins]
            self._growing[-1].append(chunk.stream, b"*" * len(data) if self._is_confidential else data)
            self.last = (self.last + data[-SCANNED_BYTES:])[-SCANNED_BYTES:]
            self.cursor = end

    def offer(self, chunk: Chunk) -> None:
        """Take what a reader was sent, since the sandbox may end before it can be asked for that again."""
        if chunk.cursor - len(chunk.data) <= self.cursor:
            self._take(chunk, HEAD)

    async def _fetch(self, start: int, end: int) -> None:
        async with aclosing(self._connection.output(self._record, start, Reading(follow=False))) as items:
            async for item in items:
                if isinstance(item, Chunk):
                    self._take(item, end)
                if not isinstance(item, Chunk) or item.cursor >= end:
                    break
        self.cursor = max(self.cursor, end)

    async def catch_up(self, state: ProcessState) -> None:
        """Fetch what is new. If the sandbox does not answer, the copy stays short, which its readers are told."""
        total = state.output_size
        with suppress(*OUT_OF_REACH):
            for start, end in ((0, min(total, HEAD)), (max(total - TAIL, HEAD), total)):
                if (start := max(start, self.cursor)) < end:
                    await self._fetch(start, end)

    def unsaved(self) -> list[Segment]:
        segments = (*self._unsaved, *self._growing)
        self._unsaved = [segment for segment in segments if segment.start < HEAD or segment.end > self.cursor - TAIL]
        self._growing = []
        return self._unsaved

    def mark_saved(self) -> None:
        """Drop the output that `unsaved` last returned."""
        self._unsaved = []


def _on_reaching_memory(limits: Limits) -> str:
    memory = limits.memory or limits.watched_memory
    limit = f"the sandbox's memory limit of {format_size(memory)}" if memory else "the end of the host's memory"
    return f"on reaching {limit}; ask for more memory"


def _hint(state: ProcessState, limits: Limits, last_output: bytes) -> str | None:
    if state.memory_kills and state.status != ProcessStatus.OUT_OF_MEMORY:
        return f"a process was killed {_on_reaching_memory(limits)}"
    return hint_for(last_output) if state.exit_code else None


def _describe(state: ProcessState, record: ProcessRecord, limits: Limits) -> str | None:
    match state.status:
        case ProcessStatus.SIGNALLED:
            return f"the command was ended by signal {state.signal}"
        case ProcessStatus.TIMED_OUT:
            return f"the command was killed at its timeout of {format_duration(record.timeout or 0)}"
        case ProcessStatus.OUT_OF_MEMORY:
            return f"the command was killed {_on_reaching_memory(limits)}"
        case ProcessStatus.OUT_OF_DISK:
            return (
                "the command was killed because its sandbox was filling the host's disk, which is nearly out of space "
                "or inodes; its files are intact, so remove some before writing more"
            )
        case ProcessStatus.CANCELLED:
            return "the command was killed on request"
    return None


def ended(
    record: ProcessRecord, state: ProcessState, limits: Limits, denials: dict[Denial, float], last_output: bytes = b""
) -> ProcessRecord:
    result = ProcessResult(
        known=True,
        message=_describe(state, record, limits),
        exit_code=state.exit_code,
        signal=state.signal,
        truncated=state.truncated,
        stdout_size=state.stdout_size,
        stderr_size=state.stderr_size,
        denials=[denial for denial, at in denials.items() if at >= record.created_at][-10:],
        hint=_hint(state, limits, last_output),
        memory_kills=state.memory_kills,
        stdin=state.stdin,
    )
    return replace(
        record,
        status=state.status,
        start_confirmed=True,
        result=result,
        ended_at=state.ended_at,
        pid=state.pid,
        output_open=state.output_open,
    )


def lost(record: ProcessRecord, why: str = "its sandbox has restarted since") -> ProcessRecord:
    return record.cut_short(ProcessStatus.LOST, why)


async def current_state(connection: SandboxConnection, process_id: str) -> ProcessState:
    async with aclosing(connection.plane.output(process_id, _PAST_THE_END, follow=False)) as items:
        state = await anext(items)
    if isinstance(state, Chunk):
        raise PlaneLostError("the sandbox sent output from past the end")
    return state


@dataclass
class Follower:
    """Follows one process. `record` is the latest that is known, and `error` is why following stopped early."""

    _database: Database
    _cap: OutputCap
    _tasks: Tasks
    connection: SandboxConnection
    record: ProcessRecord
    launch: Launch | None
    is_new: bool  # its record has only just been written

    def __post_init__(self) -> None:
        self._may_have_output_stored = not self.is_new
        self.transcript = Transcript(self.connection, self.record)
        self._writing = asyncio.Lock()
        self._copying: asyncio.Task[None] | None = None
        self.error: Exception | None = None
        self.answered = asyncio.Event()  # it has started, or it is clear that it will not
        self.ending = False  # it has ended, and that is being recorded
        self.done = asyncio.Event()  # its end is on record, or `error` is set

    async def run(self) -> None:
        try:
            if self.record.running:
                await self._follow_to_end()
        except UnknownProcessError as error:
            self.error = error
            self.answered.set()
            await asyncio.sleep(self.record.created_at + UNSENT_GRACE - time.time())
            if not self.connection.plane.closed:  # or else it may have been sent over another connection
                why = "the server stopped before it sent the command, which never ran"
                await self._record_end(lost(self.record, why))
        except ProcessLostError as error:
            await self._record_end(lost(self.record, str(error)))
        except (PlaneLostError, SandyardError) as error:
            self.error = error
        finally:
            self.connection.touch()
            self.answered.set()
            self.done.set()
        if self.record.output_open:
            await self._keep_copying()
        with suppress(SandyardError):
            await _STORE_RETRY.retrying(SandyardError, only_if=lambda _: not self.connection.plane.closed)(self._store)

    async def _store(self, record: ProcessRecord | None = None) -> None:
        async with self._writing:
            segments = self.transcript.unsaved()
            if segments or record:
                await self._database.run(self._write_progress, record, segments)
                self.transcript.mark_saved()

    async def flush(self, record: ProcessRecord | None = None) -> bool:
        """Store what the transcript holds, with `record` if that is newer. Return False if the store refuses."""
        with suppress(SandyardError):
            await self._store(record)
            return True
        return False

    async def settle(self) -> None:
        """Bring the store up to what the sandbox knows."""
        with suppress(*OUT_OF_REACH):
            if self.ending or (await self._copy_output()).status != ProcessStatus.RUNNING:
                await self.done.wait()

    def _write_output(self, db: Connection, segments: list[Segment]) -> None:
        if segments and self._may_have_output_stored:
            segments = output.not_yet_stored(db, self.record, segments)
        if segments:
            self._may_have_output_stored = True
            if (tail := segments[-1].end - TAIL) > HEAD:
                output.remove(db, self.record, HEAD, tail)
                segments = [
                    segment if segment.start < HEAD else segment.since(tail)
                    for segment in segments
                    if not HEAD < segment.end <= tail
                ]
            self._cap.add(db, self.record, segments)

    def _write_progress(self, db: Connection, record: ProcessRecord | None, segments: list[Segment]) -> None:
        self._write_output(db, segments)
        if record and record.running:
            advance_process(db, record)
        elif record:
            processes.save_late_output(db, record)

    def _write_end(self, db: Connection, record: ProcessRecord, segments: list[Segment]) -> ProcessRecord:
        self._write_output(db, segments)
        return advance_process(db, record)

    async def _store_end(self, record: ProcessRecord) -> None:
        async with self._writing:
            segments = self.transcript.unsaved()
            try:
                self.record = await self._database.run(self._write_end, record, segments)
                self.transcript.mark_saved()
            except SandyardError:
                # On a full disk there may be room for the result alone. A shared store is more likely to be away.
                if self._database.is_shared or not segments:
                    raise
                self.record = await self._database.run(self._write_end, record, [])
            self.error = None

    async def _record_end(self, record: ProcessRecord) -> None:
        """Record the end. While the store refuses, tell those who wait, and keep trying."""

        def report(error: SandyardError) -> bool:
            self.error = error
            self.answered.set()
            self.done.set()
            return True

        await _STORE_RETRY.retrying(SandyardError, only_if=report)(self._store_end, record)

    async def _copy_output(self) -> ProcessState:
        state = await current_state(self.connection, self.record.id)
        await self.transcript.catch_up(state)
        is_late = self.record.output_open and self.transcript.cursor >= state.output_size
        newer = self.record.with_output(state) if is_late else None
        if await self.flush(newer) and newer:
            self.record = newer
        return state

    async def _keep_copying(self) -> None:
        """Copy new output at most once a second, so that a sudden end of the sandbox loses little."""
        copied, was_quiet = 0, True
        with suppress(*OUT_OF_REACH):
            while self.record.running or self.record.output_open:
                if was_quiet:  # or else this wait would only pull a window of output that nobody reads
                    new_output = self.connection.unmasked_output(self.record.id, copied, Reading(until_closed=True))
                    async with aclosing(new_output):
                        await anext(new_output)
                size = (await self._copy_output()).output_size
                copied, was_quiet = size, size == copied
                await asyncio.sleep(_COPY_INTERVAL)

    async def _record_start_and_copy(self) -> None:
        await self.flush(self.record)
        await self._keep_copying()

    def _begin_copying(self) -> None:
        self._copying = self._tasks.spawn(self._record_start_and_copy())

    def _forget(self, db: Connection) -> None:
        events.remove_command(db, self.record)
        processes.remove(db, self.record.id)
        idempotency.remove(db, self.connection.record.tenant, self.record.request_id)

    async def _follow_to_end(self) -> None:
        timer = final = None
        try:
            async with aclosing(self.connection.plane.follow(self.record.id, self.launch)) as states:
                async for final in states:
                    if final.status == ProcessStatus.RUNNING:
                        self.record = replace(self.record, start_confirmed=True, pid=final.pid)
                        self.answered.set()
                        timer = asyncio.get_running_loop().call_later(_START_WRITE_DELAY, self._begin_copying)
        except SandyardError:
            if self.launch and not (self.record.start_confirmed or self.record.main):  # refused, so it never ran
                await self._database.run(self._forget)
            raise
        finally:
            if timer:
                timer.cancel()
            if self._copying:
                self._copying.cancel()
        assert final
        self.record = replace(self.record, start_confirmed=True, pid=final.pid)
        self.ending = True
        await self.transcript.catch_up(final)
        if self.connection.dropped and self.transcript.cursor < final.output_size:
            raise PlaneLostError("its sandbox was ended in the same instant")
        limits, denials = self.connection.instance.limits, self.connection.denials
        await self._record_end(ended(self.record, final, limits, denials, self.transcript.last))
        self.ending = False
