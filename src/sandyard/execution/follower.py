"""Follows one process in its sandbox, and records how it ends whether or not a client is listening."""

import asyncio
import time
from contextlib import aclosing, suppress
from dataclasses import replace

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.execution.transcript import SHORT_OUTPUT, Transcript
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.transitions import advance_process
from sandyard.model.errors import SandyardError
from sandyard.model.plane import Launch, PlaneLostError, ProcessLostError, ProcessState, UnknownProcessError
from sandyard.model.process import ProcessStatus
from sandyard.model.units import format_duration, format_size
from sandyard.store import events, operations, processes
from sandyard.store.database import Database
from sandyard.store.output import Run
from sandyard.store.processes import Ending, ProcessRecord

# A short command ends within this time, and then one write records both its start and its end.
_START_WRITE_DELAY = 0.05

# How long a command that was recorded, but never sent, waits for its request to be repeated.
UNSENT_GRACE = 60


def _describe(state: ProcessState, record: ProcessRecord, live: Live) -> str | None:
    memory = live.instance.limits.memory
    match state.status:
        case ProcessStatus.SIGNALLED:
            return f"the command was ended by signal {state.signal}"
        case ProcessStatus.TIMED_OUT:
            return f"the command was killed at its timeout of {format_duration(record.timeout or 0)}"
        case ProcessStatus.OUT_OF_MEMORY:
            limit = f"the sandbox's memory limit of {format_size(memory)}" if memory else "the end of the host's memory"
            return f"the command was killed on reaching {limit}; ask for more memory"
        case ProcessStatus.CANCELLED:
            return "the command was killed on request"
    return None


def ended(record: ProcessRecord, state: ProcessState, live: Live) -> ProcessRecord:
    result = Ending(
        known=True,
        message=_describe(state, record, live),
        exit_code=state.exit_code,
        signal=state.signal,
        truncated=state.truncated,
        stdout_size=state.stdout_size,
        stderr_size=state.stderr_size,
        denials=[denial for denial, at in live.denials.items() if at >= record.created_at][-10:],
    )
    return replace(
        record, status=state.status, start_confirmed=True, result=result, ended_at=state.ended_at, pid=state.pid
    )


def lost(record: ProcessRecord, why: str) -> ProcessRecord:
    return record.cut_short(ProcessStatus.LOST, why)


class Follower:
    """`record` is the latest that is known. `error` is why following stopped short of the end."""

    def __init__(
        self, database: Database, tasks: Tasks, live: Live, record: ProcessRecord, launch: Launch | None, *, new: bool
    ) -> None:
        self._database = database
        self._tasks = tasks
        self.live = live
        self.record = record
        self.launch = launch
        self.transcript = Transcript(database, live, record, new=new)
        self._minding: asyncio.Task[None] | None = None
        self.error: Exception | None = None
        self.answered = asyncio.Event()  # it has started, or it is clear that it will not
        self.ending = False  # it has ended, and that is being recorded
        self.done = asyncio.Event()

    async def settle(self) -> None:
        """Brings the store up to what the sandbox knows."""
        if self.ending or await self.transcript.catch_up():
            await self.done.wait()

    async def run(self) -> None:
        try:
            with self.live.writing():
                await self._follow()
        except UnknownProcessError as error:
            self.error = error
            self.answered.set()
            await asyncio.sleep(self.record.created_at + UNSENT_GRACE - time.time())
            if not self.live.plane.closed:  # or else it may have been sent over another connection
                await self._save(
                    lost(self.record, "the server stopped before it sent the command, which never ran"), []
                )
        except ProcessLostError as error:
            await self._save(lost(self.record, str(error)), [])
        except (PlaneLostError, SandyardError) as error:
            self.error = error
        finally:
            self.live.touch()
            self.answered.set()
            self.done.set()

    def _record_end(self, db: Connection, record: ProcessRecord, runs: list[Run]) -> ProcessRecord:
        self.transcript.save(db, runs)
        return advance_process(db, record)

    async def _save(self, record: ProcessRecord, runs: list[Run]) -> None:
        """While the store refuses, those who wait are told so, and this keeps trying."""
        # On a full disk there may be room for the result alone. A shared store that refuses is more likely away.
        tries = [runs] if self._database.is_shared or not runs else [runs, []]
        run = self._database.run if (record.output_size or 0) > SHORT_OUTPUT else self._database.run_brief
        while True:
            for kept in tries:
                try:
                    self.record, self.error = await run(self._record_end, record, kept), None
                    if runs and not kept:
                        self.transcript.mark_unsaved()
                    return
                except SandyardError as error:
                    refusal = error
            self.error = refusal
            self.answered.set()
            self.done.set()
            await asyncio.sleep(1)

    async def _mind(self) -> None:
        with suppress(SandyardError):  # its end will be saved all the same
            await self._database.run(advance_process, self.record)
        await self.transcript.keep_up()

    def _save_start(self) -> None:
        self._minding = self._tasks.spawn(self._mind())

    def _forget(self, db: Connection) -> None:
        events.remove_command(db, self.record)
        processes.remove(db, self.record.id)
        operations.remove(db, self.live.record.tenant, self.record.request_id)

    async def _follow(self) -> None:
        saving = final = None
        try:
            async with aclosing(self.live.plane.follow(self.record.id, self.launch)) as states:
                async for final in states:
                    if final.status == ProcessStatus.RUNNING:
                        self.record = replace(self.record, start_confirmed=True, pid=final.pid)
                        self.answered.set()
                        saving = asyncio.get_running_loop().call_later(_START_WRITE_DELAY, self._save_start)
        except SandyardError:
            if self.launch and not self.record.start_confirmed:  # refused, so it never ran
                await self._database.run(self._forget)
            raise
        finally:
            if saving:
                saving.cancel()
            if self._minding:
                self._minding.cancel()
        assert final
        self.record = replace(self.record, start_confirmed=True, pid=final.pid)
        self.ending = True
        runs = await self.transcript.collect(final)
        if self.live.dropped and not self.transcript.has_all(final):
            raise PlaneLostError("its sandbox was ended in the same instant")
        await self._save(ended(self.record, final, self.live), runs)
