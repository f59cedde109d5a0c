"""Brings each sandbox to what its record says. Requests and recovery both go through `advance`."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended
from sandyard.backends.registry import Backend, Drivers
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.lifecycle import transitions
from sandyard.lifecycle.provisioning import Provisioner
from sandyard.model.errors import SandyardError
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.sandbox import Cleanup, Failure, FailureCategory, State
from sandyard.store import operations, sandboxes
from sandyard.store.database import Database
from sandyard.store.sandboxes import Creation, SandboxRecord

_log = logging.getLogger(__name__)

_CONNECT_TIMEOUT = 30
_CONNECT_TRIES = 3
_CATCH_UP_TIMEOUT = 5


@dataclass(frozen=True)
class Live:
    """A ready sandbox with an open data plane. `record` is as it was when the plane was opened."""

    record: SandboxRecord
    instance: Instance
    plane: DataPlane


class Reconciler:
    def __init__(self, database: Database, drivers: Drivers, provisioner: Provisioner) -> None:
        self._database = database
        self._drivers = drivers
        self._provisioner = provisioner
        self._began = time.time()
        self._tasks = Tasks()
        self._live: dict[str, Live] = {}
        self._next_turns: dict[str, asyncio.Task[SandboxRecord]] = {}
        self._caught_up = asyncio.Event()
        self.locks = KeyedLock()
        self.on_reconnect: list[Callable[[Live], Awaitable[None]]] = []

    def driver(self, record: SandboxRecord) -> Driver:
        assert record.placement
        return self._drivers.get(record.placement.driver, record.placement.options)

    def live(self, sandbox_id: str) -> Live | None:
        live = self._live.get(sandbox_id)
        return live if live and not live.plane.closed else None

    def advance(self, sandbox_id: str) -> asyncio.Task[SandboxRecord]:
        """Does all that can be done for a sandbox now. The work goes on whether or not anyone waits for it.

        Callers share a turn that has not begun, so that polling a sandbox in the queue piles nothing up.
        """
        if sandbox_id not in self._next_turns:
            self._next_turns[sandbox_id] = self._tasks.spawn(self._advance(sandbox_id))
        return self._next_turns[sandbox_id]

    async def _advance(self, sandbox_id: str) -> SandboxRecord:
        async with self.locks(sandbox_id):
            del self._next_turns[sandbox_id]
            record = await self._database.run(transitions.load, sandbox_id)
            if record.state.starting:
                record = await self._provision(record)
            if record.state == State.READY and not self.live(sandbox_id):
                record = await self._reconnect(record)
            if record.state.final and record.cleanup != Cleanup.CONFIRMED:
                record = await self._clean_up(record)
            return record

    async def _fail(self, record: SandboxRecord, failure: Failure, at: float | None = None) -> SandboxRecord:
        return await self._database.run(
            transitions.end, record.id, State.FAILED, failure.message, failure=failure, at=at
        )

    async def _provision(self, record: SandboxRecord) -> SandboxRecord:
        fresh = not record.placement or record.placement.at >= self._began
        record, plane = await self._provisioner.run(record, fresh=fresh)
        if plane and record.instance:
            self._hold(Live(record, record.instance, plane))
        elif plane:
            plane.close()
        return record

    def _hold(self, live: Live) -> None:
        async def watch() -> None:
            await live.plane.wait_closed()
            if self._live.get(live.record.id) is live:
                del self._live[live.record.id]
                self.advance(live.record.id)

        if earlier := self._live.get(live.record.id):
            earlier.plane.close()
        self._live[live.record.id] = live
        self._tasks.spawn(watch())

    async def _reconnect(self, record: SandboxRecord) -> SandboxRecord:
        """Finds out why there is no connection. A backend that cannot say leaves the record as it is."""
        driver, instance = self.driver(record), record.instance
        assert instance
        for attempt in range(_CONNECT_TRIES):
            try:
                found = await driver.find(record.id)
                if not isinstance(found, Alive):
                    return await self._note_end(record, found)
                async with asyncio.timeout(_CONNECT_TIMEOUT):
                    live = Live(record, instance, await driver.connect(record.id, instance))
            except (BackendError, PlaneLostError, TimeoutError) as error:
                _log.info("%s cannot be reached: %s", record.id, error)
                await asyncio.sleep(0.01 * 10**attempt)
                continue
            self._hold(live)
            for listener in self.on_reconnect:
                await listener(live)
            with suppress(BackendError):
                return await self.enforce_extensions(record)
            break
        return record

    async def enforce_extensions(self, record: SandboxRecord) -> SandboxRecord:
        """Gives the backend the latest deadline that is on record. The caller holds the sandbox's lock."""
        asked = await self._database.run(operations.pending, record.id, "extend")
        deadline = max((each.result for each in asked if isinstance(each.result, float)), default=0)
        if deadline and record.instance:
            await self.driver(record).extend(record.id, record.instance, deadline)
        return await self._database.run(transitions.finish_extensions, record.id, deadline)

    async def _note_end(self, record: SandboxRecord, ended: Ended | None) -> SandboxRecord:
        if ended is None:
            failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="its backend no longer has it")
            return await self._fail(record, failure)
        if ended.failure:
            return await self._fail(record, ended.failure, ended.at)
        at = ended.at or min(record.expires_at or math.inf, time.time())
        return await self._database.run(transitions.end, record.id, State.EXPIRED, "its ttl ran out", at=at)

    async def _clean_up(self, record: SandboxRecord) -> SandboxRecord:
        if live := self._live.pop(record.id, None):
            live.plane.close()
        cleanup, message = Cleanup.CONFIRMED, "nothing is left"
        try:
            if record.creation == Creation.NONE:
                message = "nothing was made"
            elif not await self.driver(record).delete(record.id) and self._may_yet_appear(record):
                cleanup, message = Cleanup.UNKNOWN, "its backend never answered, and may yet make it; this is watched"
        except (BackendError, SandyardError) as error:
            cleanup, message = Cleanup.UNKNOWN, f"{error}; this will be tried again"
        record = await self._database.run(transitions.note_cleanup, record.id, cleanup, message)
        self._provisioner.wake_queue()
        return record

    def _may_yet_appear(self, record: SandboxRecord) -> bool:
        return (
            record.creation == Creation.SENT and time.time() < (record.ended_at or 0) + self.driver(record).late_create
        )

    async def reconcile(self) -> None:
        """One pass over whatever an open connection does not already watch."""
        unsettled = await self._database.run(sandboxes.unsettled)
        watched = {
            sandbox_id for sandbox_id, state in unsettled.items() if state == State.READY and self.live(sandbox_id)
        }
        turns = {sandbox_id: self.advance(sandbox_id) for sandbox_id in unsettled.keys() - watched}
        if work := [turn for sandbox_id, turn in turns.items() if unsettled[sandbox_id] != State.REQUESTED]:
            await asyncio.wait(work, timeout=_CATCH_UP_TIMEOUT)
        self._caught_up.set()

    async def caught_up(self) -> None:
        """Waits, after a start, until the records show what happened while no server was there."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._caught_up.wait(), _CATCH_UP_TIMEOUT)

    async def sweep(self, backends: Iterable[Backend]) -> None:
        """Removes what carries our mark, has no record that wants it, and has ended, as all do at their deadline."""
        for driver in map(self._drivers.of, backends):
            with suppress(BackendError):
                for sandbox_id in await driver.owned():
                    if sandbox_id not in self._live:
                        await self._sweep_one(driver, sandbox_id)

    async def _sweep_one(self, driver: Driver, sandbox_id: str) -> None:
        async with self.locks(sandbox_id):
            record = await self._database.run(sandboxes.get, sandbox_id)
            if record and record.cleanup != Cleanup.CONFIRMED:
                return
            if isinstance(await driver.find(sandbox_id), Ended):
                _log.warning("removing %s, which no record accounts for", sandbox_id)
                await driver.delete(sandbox_id)

    async def close(self, *, end_sandboxes: bool = False) -> None:
        await self._tasks.close()
        for live in self._live.values():
            if end_sandboxes:
                with suppress(PlaneLostError, TimeoutError):
                    await asyncio.wait_for(live.plane.shut_down(), 1)
            live.plane.close()
