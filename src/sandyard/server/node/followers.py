"""The followers of one sandbox's processes, which its runner holds."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.guest import results
from sandyard.model.plane import Launch
from sandyard.model.process import Chunk, ProcessStatus
from sandyard.server.control.transitions import advance_process
from sandyard.server.control.vault import Vault
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.follower import Follower, ended, lost
from sandyard.server.node.masking import hidden_values, masked
from sandyard.server.store import output, processes
from sandyard.server.store.database import Database
from sandyard.server.store.output import HEAD, Segment
from sandyard.server.store.output_cap import OutputCap
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord

_LAST_WRITE_TIMEOUT = 5


class Followers:
    def __init__(self, database: Database, cap: OutputCap, vault: Vault, tasks: Tasks) -> None:
        self._database = database
        self._cap = cap
        self._vault = vault
        self._tasks = tasks
        self._running: dict[str, tuple[Follower, asyncio.Task[None]]] = {}
        self._in_use: WeakValueDictionary[str, Follower] = WeakValueDictionary()

    def get(self, process_id: str) -> Follower | None:
        return self._running[process_id][0] if process_id in self._running else None

    def follow(
        self, connection: SandboxConnection, record: ProcessRecord, launch: Launch | None = None, *, new: bool = False
    ) -> Follower:
        """Return a process's follower on this connection. One on an earlier connection is replaced."""
        if record.id in self._running:
            current, task = self._running[record.id]
            if current.connection is connection and (current.launch or not launch):
                return current
            task.cancel()
        follower = Follower(self._database, self._cap, self._tasks, connection, record, launch, is_new=new)
        self._in_use[record.id] = follower
        task = self._tasks.spawn(follower.run())
        entry = self._running[record.id] = follower, task
        task.add_done_callback(lambda _: self._running.get(record.id) is entry and self._running.pop(record.id))
        return follower

    def for_reader(self, connection: SandboxConnection, record: ProcessRecord) -> Follower:
        """Return a follower. A finished one lives on while a reader has it, since the store's copy may be short."""
        if follower := self.get(record.id):
            return follower
        follower = self._in_use.get(record.id)
        if follower and follower.connection is connection and not follower.record.running:
            return follower
        return self.follow(connection, record)

    async def result(self, connection: SandboxConnection, record: ProcessRecord) -> ProcessRecord:
        """Wait until the end is on record."""
        while record.running:
            if record.id not in self._running:
                record = await self._database.run(processes.refreshed, record)
                if not record.running:
                    break
            follower = self.follow(connection, record)
            await follower.answered.wait()
            if not follower.error:
                await follower.done.wait()
            if follower.error:
                raise follower.error
            record = follower.record
        return record

    async def resume(self, connection: SandboxConnection) -> None:
        """Pick up the processes of a sandbox that was out of reach."""
        for record in await self._database.run(processes.unfinished_in, connection.record.id):
            if record.boot_id == connection.plane.boot_id:
                self.follow(connection, record)
            elif record.running:
                await self._database.run(advance_process, lost(record))

    async def drain(self, connection: SandboxConnection) -> None:
        """Save all that is known of the processes of a sandbox that is about to end."""

        def unfinished() -> list[Follower]:
            ours = (follower for follower, _ in self._running.values() if follower.connection is connection)
            return [follower for follower in ours if not follower.done.is_set() or follower.record.output_open]

        due = unfinished()
        while due:
            await asyncio.gather(*(follower.settle() for follower in due))
            due = [follower for follower in unfinished() if follower.ending and not follower.done.is_set()]

    async def recover(self, sandbox: SandboxRecord, read: Callable[[str], Awaitable[bytes]]) -> None:
        """Record what the guest of a sandbox that has ended wrote down, in place of the followers that it lacked."""
        assert sandbox.instance
        if not await self._database.run(processes.unfinished_in, sandbox.id):
            return
        content = await read(sandbox.id)
        if last := [task for _, task in self._running.values()]:
            await asyncio.wait(last, timeout=_LAST_WRITE_TIMEOUT)
        found = await asyncio.to_thread(results.parse, content)
        for record in await self._database.run(processes.unfinished_in, sandbox.id):
            if result := found.get(record.id):
                hidden = hidden_values(self._vault, sandbox, record.boot_id)
                await self._recover_output(record, result, hidden(record))
                if not record.running:
                    await self._database.run(processes.save_late_output, record.with_output(result.state))
                elif result.state.status != ProcessStatus.RUNNING:
                    await self._database.run(advance_process, ended(record, result.state, sandbox.instance.limits, {}))

    async def _recover_output(self, record: ProcessRecord, result: results.Result, secrets: list[bytes]) -> None:
        """Store all of the output, since no caller may have seen it."""

        def add(db: Connection, segment: Segment) -> None:
            self._cap.add(db, record, output.not_yet_stored(db, record, [segment]))

        segments: list[Segment] = []
        async for item in masked(result.output, 0, secrets) if secrets else result.output():
            if isinstance(item, Chunk):
                start = item.cursor - len(item.data)
                if not segments or segments[-1].end != start or len(segments[-1].data) >= HEAD:
                    segments.append(Segment(start, start))
                segments[-1].append(item.stream, item.data)
        # The earlier copy may have a gap, so a whole one replaces it.
        if sum(segment.end - segment.start for segment in segments) == result.state.output_size:
            await self._database.run(output.remove, record, HEAD, result.end)
        for segment in segments:
            await self._database.run(add, segment)
