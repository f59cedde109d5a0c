"""Starting commands at most once, and reading, feeding and killing the processes that they become."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from sqlalchemy import Connection

from sandyard.backends.contract import Terminals
from sandyard.model.access import Caller, Permission
from sandyard.model.base import Page
from sandyard.model.errors import ErrorCode, SandyardError, file_error, invalid, outcome_unknown
from sandyard.model.plane import Launch, PlaneLostError, ProcessState, Reading, UnknownProcessError
from sandyard.model.process import SIGKILL, Chunk, Command, ProcessInfo, ProcessStatus, StdinInfo, TerminalSize
from sandyard.model.sandbox import State
from sandyard.server.control import transitions
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.control.vault import Vault
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.follower import OUT_OF_REACH, SHORT_OUTPUT, UNSENT_GRACE, current_state, lost
from sandyard.server.node.followers import Followers
from sandyard.server.node.launching import launch_of, new_process
from sandyard.server.node.runners import Runners
from sandyard.server.store import events, output, processes, sandboxes
from sandyard.server.store.database import Database
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.processes import ProcessRecord

_ALWAYS = 1 << 63


def _find(db: Connection, tenant: str, reference: str, process_id: str) -> ProcessRecord:
    sandbox = transitions.resolve(db, tenant, reference)
    if (record := processes.get(db, process_id)) and record.sandbox_id == sandbox.id:
        return record
    message = f"sandbox {sandbox.id} has no process {process_id[:80]!r}"
    raise not_found("process_not_found", message, f"sandyard process list {sandbox.id}").about(sandbox_id=sandbox.id)


def _never_sent(record: ProcessRecord) -> SandyardError:
    message = (
        "the server stopped before it sent this command; "
        f"repeat it with request ID {record.request_id} within {UNSENT_GRACE} seconds to run it"
    )
    return SandyardError(ErrorCode.UNAVAILABLE, "never_sent", message, retryable=True)


def _gone(record: ProcessRecord) -> SandyardError:
    message = f"{record.id} ended when sandbox {record.sandbox_id} was stopped"
    return SandyardError(ErrorCode.CONFLICT, "sandbox_stopped", message, details={"state": State.STOPPED.value})


def _cut_short(record: ProcessRecord) -> SandyardError:
    why = record.result.message if record.result else None
    error = outcome_unknown("process_lost", f"the result of {record.id} is lost: {why}", record.request_id)
    if record.status == ProcessStatus.CANCELLED:
        error = _gone(record).after_acting()
    return error.about(request_id=record.request_id, sandbox_id=record.sandbox_id, process_id=record.id)


@contextmanager
def unless_sandbox_ended() -> Iterator[None]:
    """Pass over the error that a sandbox has ended, for a kill, which then has nothing left to do."""
    try:
        yield
    except SandyardError as error:
        if "state" not in error.details:
            raise


class Processes:
    def __init__(self, database: Database, vault: Vault, runners: Runners) -> None:
        self._database = database
        self._vault = vault
        self._runners = runners

    def _followers(self, record: ProcessRecord) -> Followers:
        return self._runners.of(record.sandbox_id).followers

    async def _connect(self, caller: Caller, record: ProcessRecord) -> SandboxConnection:
        """Connect to the boot that started a process."""
        connection = await self._runners.connect(caller, record.sandbox_id)
        if connection.plane.boot_id != record.boot_id:
            raise _gone(record)
        return connection

    async def _explain(self, record: ProcessRecord, error: Exception) -> SandyardError:
        if isinstance(error, UnknownProcessError):
            error = _never_sent(record)
        elif not isinstance(error, SandyardError):
            error = await self._runners.of(record.sandbox_id).explain_loss(str(error))
        if error.details.get("state") == State.FAILED or "failure" in error.details:
            message = f"{error.message}; how far the command got is not known"
            error = outcome_unknown("process_lost", message, record.request_id)
        elif "state" in error.details or error.subtype == "sandbox_unreachable":
            error.effect = "applied" if record.start_confirmed else "unknown"
        return error.about(request_id=record.request_id, sandbox_id=record.sandbox_id, process_id=record.id)

    async def _prepare(self, caller: Caller, reference: str, command: Command) -> tuple[SandboxConnection, Launch]:
        connection = await self._runners.connect(caller, reference)
        await connection.wait_for_network()
        return connection, launch_of(command, connection, self._vault.variables(caller.tenant, command.secrets))

    async def _send(
        self, connection: SandboxConnection, record: ProcessRecord, launch: Launch, *, new: bool
    ) -> ProcessRecord:
        """Have the guest start the process, which it does only once, and return when that is confirmed."""
        follower = self._followers(record).follow(connection, record, launch, new=new)
        await follower.answered.wait()
        if isinstance(follower.error, SandyardError) and follower.error.subtype != "database":
            raise follower.error.about(sandbox_id=record.sandbox_id)
        if follower.error and not follower.record.start_confirmed:
            raise await self._explain(follower.record, follower.error)
        return follower.record

    async def start(
        self, context: RequestContext, reference: str, command: Command, earlier: IdempotencyRecord | None = None
    ) -> ProcessRecord:
        """Record a process, start it, and return once its start is confirmed. A repeat gets that of `earlier`."""
        if earlier:
            return await self._start_again(context.caller, earlier, command)
        connection, launch = await self._prepare(context.caller, reference, command)
        sandbox = connection.record
        if command.terminal:
            sandbox.require("terminals")
        new = new_process(new_id("proc_"), context.request_id, command, connection)

        def record_start(db: Connection) -> None:
            if not sandboxes.is_ready(db, sandbox.id):
                raise transitions.load(db, sandbox.id).info().unusable()
            processes.add(db, new)
            events.add_command(db, new)
            context.record(db, sandbox.id, process_id=new.id)

        await self._database.run(record_start)
        return await self._send(connection, new, launch, new=True)

    async def _start_again(self, caller: Caller, earlier: IdempotencyRecord, command: Command) -> ProcessRecord:
        """Return the process that an earlier request recorded. Send it again if it may never have reached the guest."""
        record = await self._database.run(_find, caller.tenant, str(earlier.sandbox_id), str(earlier.process_id))
        if not record.running or record.start_confirmed:
            return record
        try:
            connection, launch = await self._prepare(caller, record.sandbox_id, command)
        except SandyardError as refusal:
            record = await self._database.run(processes.refreshed, record)  # the look at its sandbox may have ended it
            if not record.running:
                return record
            raise await self._explain(record, refusal) from None
        record = await self._database.run(processes.refreshed, record)
        if not record.running:
            return record
        if record.boot_id != connection.plane.boot_id:
            return await self._database.run(transitions.advance_process, lost(record))
        return await self._send(connection, record, launch, new=False)

    async def linger(self, record: ProcessRecord, seconds: float) -> ProcessRecord:
        """Give a process that has just started a moment to end."""
        if not (follower := self._followers(record).get(record.id)):
            return record
        if not follower.done.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await follower.done.wait()
        return follower.record

    async def find(self, caller: Caller, reference: str, process_id: str) -> ProcessRecord:
        record = await self._database.run(_find, caller.tenant, reference, process_id)
        return replace(record, **self._unsaved(record.sandbox_id, process_id)) if record.running else record

    def _unsaved(self, sandbox_id: str, process_id: str) -> dict[str, Any]:
        """Return what is known of a process's start a moment before that is on record."""
        follower = self._runners.of(sandbox_id).followers.get(process_id)
        latest = follower.record if follower else None
        return {"start_confirmed": True, "pid": latest.pid} if latest and latest.start_confirmed else {}

    async def describe(self, caller: Caller, reference: str, process_id: str, wait: float) -> ProcessInfo:
        record = await self.find(caller, reference, process_id)
        if not record.running:
            return record.info()
        # Attaching also catches up on what happened while no server was there.
        with suppress(SandyardError, PlaneLostError, UnknownProcessError, TimeoutError):
            connection = await self._connect(caller, record)
            await asyncio.wait_for(self._followers(record).follow(connection, record).answered.wait(), 5)
            async with asyncio.timeout(wait), self._runners.using(connection):
                await self._followers(record).result(connection, record)
        return (await self.find(caller, reference, process_id)).info()

    async def search(
        self, caller: Caller, reference: str, *, running: bool, after: int, limit: int, newest_first: bool = False
    ) -> Page[ProcessInfo]:
        sandbox = await self._runners.current(await self._database.run(transitions.resolve, caller.tenant, reference))
        page = await self._database.run(
            processes.search, sandbox.id, running=running, after=after, limit=limit, newest_first=newest_first
        )
        items = [info.model_copy(update=self._unsaved(sandbox.id, info.id)) for info in page.items]
        return page.model_copy(update={"items": items})

    async def read(
        self,
        caller: Caller,
        record: ProcessRecord,
        cursor: int,
        *,
        follow: bool,
        until_closed: bool = False,
        pace: int | None = None,
    ) -> AsyncGenerator[Chunk | ProcessInfo]:
        """Yield the output from `cursor`, and last the process, which has ended unless `follow` is false.

        The process waits for this reader until it has read up to `pace`, or for good without that. A caller who may
        not run commands cannot hold one up either."""
        if Permission.EXEC not in caller.permissions:
            pace = 0
        elif pace is None:
            pace = _ALWAYS
        connection = self._runners.connection(record.sandbox_id)
        is_stored_masked = connection and connection.record.grant.supplies.has_unstored_secrets
        is_short = record.output_size is not None and record.output_size <= SHORT_OUTPUT
        if is_short and not (record.output_open or is_stored_masked):
            segments = await self._database.run(output.load, record)
            stored = sum(segment.end - segment.start for segment in segments)
            if stored == record.output_size and not record.info().truncated:
                for chunk in output.chunks(segments, cursor):
                    yield chunk
                yield record.info()
                return
        error = None
        if record.status != ProcessStatus.LOST:
            try:
                async with aclosing(self._relay(caller, record, cursor, Reading(follow, until_closed, pace))) as items:
                    async for item in items:
                        cursor = item.cursor if isinstance(item, Chunk) else cursor
                        yield item
                return
            except OUT_OF_REACH as problem:
                error = await self._explain(record, problem)
        async with aclosing(self._stored(record, cursor, error, follow=follow)) as items:
            async for item in items:
                yield item

    async def _relay(
        self, caller: Caller, record: ProcessRecord, cursor: int, reading: Reading
    ) -> AsyncGenerator[Chunk | ProcessInfo]:
        """Read the log in the sandbox. What a caller is sent must outlive the sandbox, so the follower gets it too."""
        connection = await self._connect(caller, record)
        missed = False
        follower = self._followers(record).for_reader(connection, record)
        try:
            with connection.in_use():
                async with aclosing(connection.output(record, cursor, reading)) as items:
                    async for item in items:
                        if isinstance(item, ProcessState):
                            state = item
                            continue
                        cursor = item.cursor
                        missed = missed or bool(item.skipped)
                        follower.transcript.offer(item)
                        yield item
                if state.status != ProcessStatus.RUNNING:
                    record = await self._followers(record).result(connection, follower.record)
        except OUT_OF_REACH:
            await follower.flush()
            raise
        if state.status == ProcessStatus.RUNNING:
            yield replace(record, start_confirmed=True).info()
            return
        await follower.transcript.catch_up(state)
        await follower.flush()
        if record.output_size is None:  # the sandbox's end was recorded first
            raise await self._runners.of(record.sandbox_id).explain_loss("it has ended")
        yield record.with_output(state).info().model_copy(update={"truncated": missed or cursor < state.output_size})

    async def _stored(
        self, record: ProcessRecord, cursor: int, error: SandyardError | None, *, follow: bool
    ) -> AsyncGenerator[Chunk | ProcessInfo]:
        """Read the store's copy. `error` is why the sandbox cannot be asked."""
        record, segments = await self._database.run(
            lambda db: (processes.refreshed(db, record), output.load(db, record))
        )
        chunks = [*output.chunks(segments, cursor)]
        missing = sum(len(chunk.data) for chunk in chunks) < (record.output_size or 0) - cursor
        if error and error.retryable and (record.running or missing):  # the sandbox may yet give all of it
            raise error
        for chunk in chunks:
            yield chunk
        if record.output_size is None and (follow or record.running):
            stopped_on_request = error and error.subtype == "sandbox_stopped" and record.status != ProcessStatus.LOST
            raise error if error and not error.retryable and not stopped_on_request else _cut_short(record)
        if record.output_size is None and not chunks and (dropped := record.output_dropped_to - cursor) > 0:
            raise record.info().output_lost_error(dropped, record.output_dropped_to)
        yield record.info().model_copy(update={"truncated": missing})

    async def stdin(self, caller: Caller, reference: str, process_id: str) -> StdinInfo:
        record = await self.find(caller, reference, process_id)
        given = record.result and record.result.stdin
        if record.running:
            try:
                given = (await current_state(await self._connect(caller, record), record.id)).stdin
            except OUT_OF_REACH as problem:
                raise await self._explain(record, problem) from None
        return given or StdinInfo(size=0, sha256=None, closed=False)

    async def write(
        self, context: RequestContext, reference: str, process_id: str, data: bytes, *, offset: int | None, close: bool
    ) -> None:
        record = await self.find(context.caller, reference, process_id)

        async def effect(connection: SandboxConnection) -> None:
            if connection.plane.boot_id != record.boot_id:
                raise file_error("EPIPE", "stdin", "of the process")
            try:
                await connection.plane.write_stdin(record.id, data, offset=offset, close=close)
            except UnknownProcessError:
                raise _never_sent(record).about(process_id=record.id) from None

        if offset is not None:  # then it is safe to repeat, and needs no record
            connection = await self._runners.connect(context.caller, record.sandbox_id)
            async with self._runners.using(connection):
                await effect(connection)
            return
        # The hash of a keystroke would give a password away.
        contents = len(data) if record.terminal else hashlib.sha256(data).hexdigest()
        context.identify(reference, record.id, [contents, close])
        await context.claim()
        await self._runners.change(context, record.sandbox_id, effect, process_id=record.id)

    async def resize(self, context: RequestContext, reference: str, process_id: str, size: TerminalSize) -> None:
        record = await self.find(context.caller, reference, process_id)
        if not record.terminal:
            raise invalid(f"{record.id} has no terminal; start it with pty=True", "no_terminal")

        async def effect(connection: SandboxConnection) -> None:
            with suppress(UnknownProcessError):  # like one that has ended, it has no size
                await cast(Terminals, connection.plane).resize(record.id, size)

        await self._runners.change(context, record.sandbox_id, effect, process_id=record.id)

    async def kill(self, context: RequestContext, reference: str, process_id: str, signal: int) -> ProcessInfo:
        record = await self.find(context.caller, reference, process_id)

        async def effect(connection: SandboxConnection) -> None:
            if connection.plane.boot_id != record.boot_id:
                raise _gone(record)
            try:
                state = await connection.plane.signal(record.id, signal)
                if signal == SIGKILL or state.status != ProcessStatus.RUNNING:
                    await self._followers(record).result(connection, record)
            except UnknownProcessError:
                raise _never_sent(record) from None

        with unless_sandbox_ended():
            await self._runners.change(context, record.sandbox_id, effect, process_id=record.id)
        if not context.has_recorded:
            await self._database.run(context.record, record.sandbox_id, process_id=record.id)
        return (await self.find(context.caller, reference, process_id)).info()
