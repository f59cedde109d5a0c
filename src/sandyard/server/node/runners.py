"""All the runners of this server, and the way from a caller's reference to a sandbox's connection."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from weakref import WeakValueDictionary

from pydantic import JsonValue

from sandyard.concurrency import Tasks
from sandyard.model.access import Caller
from sandyard.model.errors import Hint, SandyardError, outcome_unknown
from sandyard.model.image import Progress
from sandyard.model.plane import PlaneLostError
from sandyard.model.stack import Copy
from sandyard.server.control import transitions
from sandyard.server.control.admission.identity import check_reach
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.control.leases import silent_owner
from sandyard.server.control.router import Route
from sandyard.server.node import clocks
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.stack import StackHook
from sandyard.server.node.runner import Runner, Shared
from sandyard.server.store import sandboxes
from sandyard.server.store.records import SandboxRecord
from sandyard.server.store.stacks import ChangedTogether

CATCH_UP_TIMEOUT = 5

_POLL_INTERVAL = 0.1  # for what another server is doing


class Runners:
    """This is `control`'s `LocalNode`. A runner lasts for as long as a task, a timer or a call refers to it."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.database = shared.database
        self._tasks = Tasks()
        self._runners: WeakValueDictionary[str, Runner] = WeakValueDictionary()
        self.has_caught_up = asyncio.Event()
        shared.database.subscribe(self._on_announcement)

    def _on_announcement(self, announcement: object) -> None:
        if isinstance(announcement, ChangedTogether):
            for runner in map(self.of, announcement.ids):
                if announcement.have_ended:
                    runner.interrupt()
                runner.advance()

    def __iter__(self) -> Iterator[Runner]:
        return iter([*self._runners.values()])

    def of(self, sandbox_id: str) -> Runner:
        runner = self._runners.get(sandbox_id)
        if not runner:
            runner = self._runners[sandbox_id] = Runner(sandbox_id, self._shared, self._tasks)
        return runner

    def connection(self, sandbox_id: str) -> SandboxConnection | None:
        runner = self._runners.get(sandbox_id)
        return runner.link.connection if runner else None

    def pool_key(self, route: Route) -> str | None:
        return self._shared.provisioning.pooled.key_for(route)

    def adopt(self, record: SandboxRecord) -> None:
        self.of(record.id).adopt(record)

    def adopt_stack(self, records: list[SandboxRecord], copies: Mapping[str, Sequence[Copy]]) -> None:
        for record in records:
            assert record.member
            runner = self.of(record.id)
            runner.hook(StackHook).begin(record.member, copies)
            runner.adopt(record)

    def progress(self, sandbox_id: str) -> Progress | None:
        runner = self._runners.get(sandbox_id)
        return runner.progress if runner else None

    async def advance(self, sandbox_id: str, wait: float) -> SandboxRecord:
        runner = self.of(sandbox_id)
        deadline = time.monotonic() + wait
        while True:
            record = await runner.settled(deadline - time.monotonic())
            if record.node == self.database.node or not record.is_under_way or time.monotonic() > deadline:
                return record
            if await self.database.run(silent_owner, record):
                return record
            await asyncio.sleep(_POLL_INTERVAL)

    async def current(self, record: SandboxRecord) -> SandboxRecord:
        connection = self.connection(record.id)
        alarm = clocks.next_alarm(record, connection, time.time())
        is_stale = (record.state.up and not connection) or (alarm and alarm[0] <= time.time())
        return await self.advance(record.id, CATCH_UP_TIMEOUT) if is_stale else record

    async def caught_up(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.has_caught_up.wait(), CATCH_UP_TIMEOUT)

    async def drain(self, sandbox_id: str) -> None:
        await self.of(sandbox_id).link.drain()

    def interrupt(self, sandbox_id: str) -> None:
        self.of(sandbox_id).interrupt()

    def deleted_first(self, record: SandboxRecord) -> AbstractAsyncContextManager[None]:
        return self.of(record.id).deleted_first(record)

    async def connect(self, caller: Caller, reference: str) -> SandboxConnection:
        """Return the connection of one of the caller's sandboxes, or raise the error that says why it has none."""
        known = self.connection(reference)
        if known and known.record.tenant == caller.tenant:
            record = known.record
        else:
            record = await self.database.run(transitions.resolve, caller.tenant, reference)
        check_reach(caller, record.id, record.request)
        return await self.of(record.id).connect()

    @asynccontextmanager
    async def using(self, connection: SandboxConnection) -> AsyncIterator[None]:
        """Go around a call that only reads, and turn a lost connection into what has happened to the sandbox."""
        sandbox_id = connection.record.id
        try:
            with connection.in_use():
                yield
        except PlaneLostError as loss:
            raise await self.of(sandbox_id).explain_loss(str(loss)) from loss
        except SandyardError as error:
            if error.subtype == "sandbox_paused":
                error.hint = Hint(action="resume", command=f"sandyard resume {sandbox_id}")
            raise error.about(sandbox_id=sandbox_id) from None

    async def change(
        self,
        context: RequestContext,
        reference: str,
        effect: Callable[[SandboxConnection], Awaitable[JsonValue]],
        *,
        process_id: str | None = None,
    ) -> JsonValue:
        """Make a change in a sandbox that the guest cannot deduplicate, at most once, and return its result."""

        async def attempt() -> JsonValue:
            try:
                with connection.in_use():
                    return await effect(connection)
            except PlaneLostError as loss:
                error = await self.of(connection.record.id).explain_loss(str(loss))
                if error.retryable:
                    broke = f"the connection to the sandbox broke during this {context.kind}"
                    error = outcome_unknown("connection_lost", f"{broke}; look before repeating it", context.request_id)
                error.effect = "unknown"
                raise error from loss

        connection = await self.connect(context.caller, reference)
        try:
            return await context.at_most_once(connection.record.id, attempt, process_id=process_id)
        except SandyardError as error:
            raise error.about(sandbox_id=connection.record.id, process_id=process_id) from None

    def attend(self, ended: Iterable[str]) -> None:
        """Act on what other servers have recorded: slots may be free, and these sandboxes have been ended."""
        self._shared.provisioning.wake_queue()
        for runner in map(self.of, ended):
            runner.interrupt()
            runner.advance()

    async def check_leases(self) -> None:
        """Let go of the sandboxes that other servers have taken while this one's leases had lapsed."""
        connected = [runner for runner in self if runner.link.latest]
        kept = {record.id for record in await self.database.run(sandboxes.held_by, self.database.node)}
        for runner in connected:
            if runner.id not in kept:
                runner.release()
                runner.advance()

    async def close(self, *, end_sandboxes: bool) -> None:
        runners = [*self]
        await self._tasks.close()
        for runner in runners:
            if end_sandboxes:
                await runner.link.end_sandbox()
            runner.release()
        await self._tasks.close()
