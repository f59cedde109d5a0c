"""Brings each sandbox to what its record says. Requests and recovery both go through `advance`."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from sandyard.backends.contract import BackendError, DataPlane, Driver, Ended
from sandyard.backends.registry import Backend, Drivers
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.lifecycle import transitions
from sandyard.model.errors import SandyardError
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.sandbox import Cleanup, Failure, FailureCategory, State
from sandyard.model.units import format_duration
from sandyard.store import sandboxes
from sandyard.store.database import Database
from sandyard.store.sandboxes import SandboxRecord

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
    def __init__(self, database: Database, drivers: Drivers) -> None:
        self._database = database
        self._drivers = drivers
        self._tasks = Tasks()
        self._live: dict[str, Live] = {}
        self._caught_up = asyncio.Event()
        self.locks = KeyedLock()
        self.on_reconnect: list[Callable[[Live], Awaitable[None]]] = []

    def driver(self, record: SandboxRecord) -> Driver:
        placement = record.placement
        return self._drivers.of(Backend(placement.backend, placement.driver, placement.options))

    def live(self, sandbox_id: str) -> Live | None:
        live = self._live.get(sandbox_id)
        return live if live and not live.plane.closed else None

    def advance(self, sandbox_id: str) -> asyncio.Task[SandboxRecord]:
        """Does all that can be done for a sandbox now. The work goes on whether or not anyone waits for it."""
        return self._tasks.spawn(self._advance(sandbox_id))

    async def _advance(self, sandbox_id: str) -> SandboxRecord:
        async with self.locks(sandbox_id):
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
        driver, patience = self.driver(record), record.request.startup_timeout
        try:
            async with asyncio.timeout(record.created_at + patience - time.time()):
                instance = await driver.create(record.id, record.request)
                plane = await driver.connect(record.id, instance)
        except TimeoutError:
            message = f"it was not ready within its startup_timeout of {format_duration(patience)}"
            return await self._fail(record, Failure(category=FailureCategory.STARTUP_TIMEOUT, message=message))
        except BackendError as error:
            return await self._fail(record, error.failure)
        except PlaneLostError as error:
            message = f"its guest did not answer: {error}"
            return await self._fail(record, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message))
        self._hold(Live(record, instance, plane))
        return await self._database.run(transitions.become_ready, record.id, instance)

    def _hold(self, live: Live) -> None:
        async def watch() -> None:
            await live.plane.wait_closed()
            if self._live.get(live.record.id) is live:
                del self._live[live.record.id]
                await self._advance(live.record.id)

        if earlier := self._live.get(live.record.id):
            earlier.plane.close()
        self._live[live.record.id] = live
        self._tasks.spawn(watch())

    async def _reconnect(self, record: SandboxRecord) -> SandboxRecord:
        """Finds out why there is no connection. A backend that cannot say leaves the record as it is."""
        driver = self.driver(record)
        for attempt in range(_CONNECT_TRIES):
            try:
                found = await driver.find(record.id)
                if not isinstance(found, Instance):
                    return await self._note_end(record, found)
                async with asyncio.timeout(_CONNECT_TIMEOUT):
                    live = Live(record, found, await driver.connect(record.id, found))
            except (BackendError, PlaneLostError, TimeoutError) as error:
                _log.info("%s cannot be reached: %s", record.id, error)
                await asyncio.sleep(0.01 * 10**attempt)
                continue
            self._hold(live)
            for listener in self.on_reconnect:
                await listener(live)
            return await self._database.run(transitions.extend, record.id, found.expires_at, None)
        return record

    async def _note_end(self, record: SandboxRecord, ended: Ended | None) -> SandboxRecord:
        if ended is None:
            failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="its backend no longer has it")
            return await self._fail(record, failure)
        if ended.failure:
            return await self._fail(record, ended.failure, ended.at)
        return await self._database.run(transitions.end, record.id, State.EXPIRED, "its ttl ran out", at=ended.at)

    async def _clean_up(self, record: SandboxRecord) -> SandboxRecord:
        if live := self._live.pop(record.id, None):
            live.plane.close()
        cleanup, message = Cleanup.CONFIRMED, "nothing is left"
        try:
            await self.driver(record).delete(record.id)
        except (BackendError, SandyardError) as error:
            cleanup, message = Cleanup.UNKNOWN, f"{error}; this will be tried again"
        return await self._database.run(transitions.note_cleanup, record.id, cleanup, message)

    async def reconcile(self) -> None:
        """One pass over whatever an open connection does not already watch."""
        unsettled = await self._database.run(sandboxes.unsettled)
        watched = {
            sandbox_id for sandbox_id, state in unsettled.items() if state == State.READY and self.live(sandbox_id)
        }
        if work := [self.advance(sandbox_id) for sandbox_id in unsettled.keys() - watched]:
            await asyncio.wait(work, timeout=_CATCH_UP_TIMEOUT)
        self._caught_up.set()

    async def caught_up(self) -> None:
        """Waits, after a start, until the records show what happened while no server was there."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._caught_up.wait(), _CATCH_UP_TIMEOUT)

    async def sweep(self, backends: Iterable[Backend]) -> None:
        """Removes what carries our mark, has no record that still wants it, and is past its own deadline."""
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
            found = await driver.find(sandbox_id)
            if isinstance(found, Ended) or (found and found.expires_at < time.time()):
                _log.warning("removing %s, which no record accounts for", sandbox_id)
                await driver.delete(sandbox_id)

    async def close(self, *, end_sandboxes: bool = False) -> None:
        await self._tasks.close()
        for live in self._live.values():
            if end_sandboxes:
                with suppress(PlaneLostError, TimeoutError):
                    await asyncio.wait_for(live.plane.shut_down(), 1)
            live.plane.close()
