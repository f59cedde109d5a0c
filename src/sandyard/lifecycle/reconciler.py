"""Brings each sandbox to what its record says. Requests and recovery both go through `advance`."""

import asyncio
import logging
import math
import time
from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection

from sandyard.backends.contract import Alive, BackendError, Bills, Driver, Ended
from sandyard.backends.registry import Backend, Drivers
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.lifecycle import clocks, goals, transitions
from sandyard.lifecycle.leases import Lease, LeaseLostError, Leases
from sandyard.lifecycle.planes import Live, Planes
from sandyard.lifecycle.provisioning import Provisioner
from sandyard.model.errors import SandyardError
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import Cleanup, Failure, FailureCategory, State
from sandyard.store import nodes, operations, retention, sandboxes, spares
from sandyard.store.database import Database
from sandyard.store.records import Creation, SandboxRecord

_log = logging.getLogger(__name__)

INTERVAL = 15
_CONNECT_TIMEOUT = 30
_CATCH_UP_TIMEOUT = 5
_PAUSES = (0, 0.01, 0.1)  # before each try of a call that failed


class Reconciler:
    def __init__(self, database: Database, drivers: Drivers, provisioner: Provisioner) -> None:
        self._database = database
        self._drivers = drivers
        self._provisioner = provisioner
        self._tasks = Tasks()
        self._next_turns: dict[str, asyncio.Task[SandboxRecord]] = {}
        self._alarms: dict[str, tuple[float, asyncio.TimerHandle]] = {}
        self._fences: set[asyncio.Timeout] = set()
        self._caught_up = asyncio.Event()
        self.leases = Leases(database)
        self.swept = 0  # how many that no record accounted for
        self.locks = KeyedLock()
        self.planes = Planes(self.advance)

    def driver(self, record: SandboxRecord) -> Driver:
        assert record.placement
        return self._drivers.get(record.placement.driver, record.placement.options)

    def advance(self, sandbox_id: str) -> asyncio.Task[SandboxRecord]:
        """Does all that can be done for a sandbox now. The work goes on whether or not anyone waits for it.

        Callers share a turn that has not begun, so that polling a sandbox in the queue piles nothing up.
        """
        if sandbox_id not in self._next_turns:
            self._next_turns[sandbox_id] = self._tasks.spawn(self._advance(sandbox_id), expected=SandyardError)
        return self._next_turns[sandbox_id]

    async def _advance(self, sandbox_id: str) -> SandboxRecord:
        async with self.locks(sandbox_id):
            del self._next_turns[sandbox_id]
            while True:
                record, lease = await self.leases.take(sandbox_id)
                if not lease:
                    return await self._let_go(record)
                try:
                    record = await self._fenced_turn(record, lease)
                    self._set_alarm(record)
                    return record
                except (LeaseLostError, SandyardError) as error:  # the record may not show what the plane does
                    await self.planes.drop(sandbox_id)
                    if isinstance(error, SandyardError):
                        raise

    async def _let_go(self, record: SandboxRecord) -> SandboxRecord:
        if alarm := self._alarms.pop(record.id, None):
            alarm[1].cancel()
        await self.planes.drop(record.id, settle=False)
        return record

    async def _fenced_turn(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        if record.pinned or not self._database.is_shared:
            return await self._turn(record, lease)
        try:
            async with asyncio.timeout(None) as fence:
                self._fences.add(fence)
                return await self._turn(record, lease)
        except TimeoutError:
            if fence.expired():
                raise LeaseLostError(record.id) from None
            raise
        finally:
            self._fences.remove(fence)

    def stand_back(self) -> None:
        """This node's leases may have run out, so each turn on a sandbox that another could take begins again."""
        for fence in self._fences:
            if not fence.expired():
                fence.reschedule(0)

    async def check_leases(self) -> None:
        """After a lapse: lets go of what other servers have taken meanwhile."""
        held = self.planes.held()
        kept = {record.id for record in await self._database.run(sandboxes.held_by, self._database.node)}
        for sandbox_id in (each for each in held if each not in kept):
            await self.planes.drop(sandbox_id, settle=False)
            self.advance(sandbox_id)
        for listener in self.leases.on_move:
            listener()

    def attend(self, ended: Iterable[str]) -> None:
        """For what other servers have recorded."""
        self._provisioner.wake_queue()
        for sandbox_id in ended:
            self._provisioner.interrupt(sandbox_id)
            self.advance(sandbox_id)

    async def _turn(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        if record.state.starting:
            record, plane = await self._provisioner.run(record, lease)
            if plane and record.instance:
                self.planes.hold(Live(record, record.instance, plane))
            elif plane:
                plane.close()
        elif record.state.up:
            record = await self._look_after(record, lease)
        record = await self._mind_clocks(record, lease)
        if record.goal:
            record = await self._pursue(record, lease)
        if record.state.final and record.cleanup != Cleanup.CONFIRMED:
            record = await self._clean_up(record, lease)
        return record

    async def _look_after(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        if record.goal and record.goal.action == "stop":  # its end would be no news, and no failure
            return record
        if nonsense := self.planes.nonsense(record.id):
            failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=nonsense)
            return await lease.run(transitions.note_end, Ended(None, failure))
        if not self.planes.get(record.id):
            record = await self._reconnect(record, lease)
        asked = await self._database.run(operations.pending, record.id, "extend")
        if record.instance and (
            deadline := max((each.result for each in asked if isinstance(each.result, float)), default=0)
        ):
            try:
                await self.driver(record).extend(record.id, record.instance, deadline)
            except BackendError:  # it stays on record, and holds once the sandbox can be reached
                return await self._reconnect(record, lease, suspect=True)
            return await lease.run(transitions.finish_extensions, deadline)
        return record

    async def _reconnect(self, record: SandboxRecord, lease: Lease, *, suspect: bool = False) -> SandboxRecord:
        """Finds out why there is no connection, or why a call failed. A backend that cannot say changes nothing."""
        driver, instance = self.driver(record), record.instance
        assert instance
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            try:
                await goals.check_host(driver, record)
                if not isinstance(found := await driver.find(record.id), Alive):
                    if not found and driver.forgets_ended and time.time() >= (record.expires_at or math.inf):
                        found = Ended(None, None)
                    return await lease.run(transitions.note_end, found)
                if suspect:
                    continue
                async with asyncio.timeout(_CONNECT_TIMEOUT):
                    live = Live(record, instance, await driver.connect(record.id, instance))
            except (BackendError, PlaneLostError, TimeoutError) as error:
                _log.info("%s cannot be reached: %s", record.id, error)
                continue
            self.planes.hold(live)
            for listener in self.planes.on_reconnect:
                await listener(live)
            break
        return record

    async def _pursue(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        for pause in _PAUSES:
            await asyncio.sleep(pause)
            try:
                record = await goals.pursue(record, lease, self.driver(record), self.planes, self._provisioner)
            except BackendError as error:
                _log.info("%s: %s", record.id, error)
            else:
                self._provisioner.wake_queue()
                return record
        if record.goal and record.goal.action != "stop":
            record = await self._reconnect(record, lease, suspect=True)
            if record.goal and record.goal.action == "stop":  # its ttl had run out
                return await self._pursue(record, lease)
        return record

    async def _mind_clocks(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        alarm = clocks.next_alarm(record, self.planes.get(record.id), time.time())
        return await lease.run(transitions.run_out, *alarm) if alarm and alarm[0] <= time.time() else record

    def _set_alarm(self, record: SandboxRecord) -> None:
        if earlier := self._alarms.pop(record.id, None):
            earlier[1].cancel()
        if alarm := clocks.next_alarm(record, self.planes.get(record.id), time.time()):
            delay = alarm[0] - time.time()
            self._alarms[record.id] = (
                alarm[0],
                asyncio.get_running_loop().call_later(delay if delay > 0 else 1, self.advance, record.id),
            )

    async def _clean_up(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        await self.planes.drop(record.id)
        try:
            outcome = (
                await self._remove(record)
                if record.creation != Creation.NONE
                else (Cleanup.CONFIRMED, "nothing was made", None)
            )
        except (BackendError, SandyardError) as error:
            outcome = Cleanup.UNKNOWN, f"{error}; this will be tried again", None
        record = await lease.run(transitions.note_cleanup, *outcome)
        self._provisioner.wake_queue()
        return record

    async def _remove(self, record: SandboxRecord) -> tuple[Cleanup, str, Creation | None]:
        driver = self.driver(record)
        if time.time() < (record.expires_at or 0):
            await goals.check_host(driver, record)
        if not await driver.delete(record.id):
            if await goals.is_elsewhere(driver, record):
                return Cleanup.UNKNOWN, "its backend leads to another machine or engine now", Creation.BEYOND_REACH
            if record.creation == Creation.SENT and time.time() < (record.ended_at or 0) + driver.late_create:
                return Cleanup.UNKNOWN, "its backend never answered, and may yet make it; this is watched", None
        return Cleanup.CONFIRMED, "nothing is left", None

    async def reconcile(self) -> None:
        """One pass over all that is not settled, and that no open connection watches."""

        def look(db: Connection) -> tuple[dict[str, State], set[str]]:
            return sandboxes.unsettled(db, time.time() + 2 * INTERVAL, nodes.alive(db)), operations.awaited(db)

        unsettled, pending = await self._database.run(look)
        # A timer stands still while the machine is suspended.
        pending |= {name for name, (moment, _) in self._alarms.items() if moment <= time.time()}
        due = [name for name, state in unsettled.items() if not (state.up and self.planes.get(name)) or name in pending]
        turns = {sandbox_id: self.advance(sandbox_id) for sandbox_id in due}
        if work := [turn for sandbox_id, turn in turns.items() if unsettled[sandbox_id] != State.REQUESTED]:
            await asyncio.wait(work, timeout=_CATCH_UP_TIMEOUT)
        self._caught_up.set()
        while await self._database.run(retention.prune, time.time()):
            pass

    async def collect_bills(self) -> None:
        for record in await self._database.run(sandboxes.to_bill, time.time()):
            bill = None
            with suppress(BackendError, SandyardError, TimeoutError):
                if isinstance(driver := self.driver(record), Bills):
                    bill = await asyncio.wait_for(driver.bill(record.id), _CATCH_UP_TIMEOUT)
            await self._database.run(transitions.note_bill, record.id, bill)

    async def caught_up(self) -> None:
        """Waits, after a start, until the records show what happened while no server was there."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._caught_up.wait(), _CATCH_UP_TIMEOUT)

    async def sweep(self, backends: Iterable[Backend]) -> None:
        """Removes what carries our mark, has no record that wants it, and is past its own deadline."""
        for driver in map(self._drivers.of, backends):
            with suppress(BackendError):
                for sandbox_id in await driver.owned():
                    if not self.planes.get(sandbox_id):
                        with suppress(BackendError):  # one that is out of reach must not shield the rest
                            await self._sweep_one(driver, sandbox_id)

    async def _sweep_one(self, driver: Driver, sandbox_id: str) -> None:
        """A record never comes back to life, so this needs no lock."""
        record, is_spare = await self._database.run(
            lambda db: (sandboxes.get(db, sandbox_id), spares.exists(db, sandbox_id))
        )
        if is_spare or (record and record.cleanup != Cleanup.CONFIRMED):
            return
        found = await driver.find(sandbox_id)
        if isinstance(found, Ended) and (record or found.keep_until < time.time()):
            _log.warning("removing %s, which no record accounts for", sandbox_id)
            self.swept += await driver.delete(sandbox_id)

    async def close(self, *, end_sandboxes: bool = False) -> None:
        for _, timer in self._alarms.values():
            timer.cancel()
        await self._tasks.close()
        await self.planes.close(end_sandboxes=end_sandboxes)
        await self._tasks.close()
