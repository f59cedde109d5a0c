"""Finds the sandboxes that need their runner though nobody has called, as after a crash.

It also looks after those that have no runner, since they have no live record: it fetches bills, and removes orphans.
"""

import asyncio
import logging
import time
from collections.abc import Iterable
from contextlib import suppress

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, Driver, Ended
from sandyard.backends.registry import Backend, Drivers, required
from sandyard.model.errors import SandyardError
from sandyard.model.sandbox import Cleanup, State
from sandyard.server.control import transitions
from sandyard.server.node.runners import CATCH_UP_TIMEOUT, Runners
from sandyard.server.store import idempotency, nodes, pooled, retention, sandboxes, stacks
from sandyard.server.store.database import Database

_log = logging.getLogger(__name__)

INTERVAL = 15

_BILL_TIMEOUT = 5


class Reconciler:
    def __init__(self, database: Database, drivers: Drivers, runners: Runners) -> None:
        self._database = database
        self._drivers = drivers
        self._runners = runners
        self.swept = 0  # how many orphans it has removed

    async def reconcile(self) -> None:
        """Advance every sandbox that is not settled, and that no open connection watches."""

        def look(db: Connection) -> tuple[dict[str, State], set[str]]:
            return sandboxes.unsettled(db, time.time() + 2 * INTERVAL, nodes.alive(db)), idempotency.awaited(db)

        unsettled, pending = await self._database.run(look)
        # A timer stands still while the machine is suspended.
        pending |= {runner.id for runner in self._runners if runner.alarm_at <= time.time()}
        passes = []
        for sandbox_id, state in unsettled.items():
            if sandbox_id in pending or not (state.up and self._runners.connection(sandbox_id)):
                next_pass = self._runners.of(sandbox_id).advance()
                if state != State.REQUESTED:  # one in the queue may wait for long
                    passes.append(next_pass)
        if passes:
            await asyncio.wait(passes, timeout=CATCH_UP_TIMEOUT)
        self._runners.has_caught_up.set()
        while await self._database.run(retention.prune, time.time()):
            pass

    async def collect_bills(self) -> None:
        for record in await self._database.run(sandboxes.to_bill, time.time()):
            assert record.placement
            bill = None
            with suppress(BackendError, SandyardError, TimeoutError):
                driver = self._drivers.get(record.placement.driver, record.placement.options)
                if driver.billing:
                    bill = await asyncio.wait_for(driver.billing.bill(record.id), _BILL_TIMEOUT)
            await self._database.run(transitions.note_bill, record.id, bill)

    async def sweep(self, backends: Iterable[Backend]) -> None:
        """Remove what carries this installation's ID, has no record that wants it, and is past its own deadline."""
        for driver in map(self._drivers.of, backends):
            with suppress(BackendError):
                for sandbox_id in await driver.owned():
                    if not self._runners.connection(sandbox_id):
                        with suppress(BackendError):  # one that is out of reach must not shield the rest
                            await self._sweep_one(driver, sandbox_id)
                for stack_id in await driver.stacks.empty_stacks() if driver.stacks else ():
                    records = await self._database.run(stacks.members, stack_id)
                    if all(record.cleanup == Cleanup.CONFIRMED for record in records):
                        await required(driver.stacks).remove_stack(stack_id)

    async def _sweep_one(self, driver: Driver, sandbox_id: str) -> None:
        """A record never comes back to life, so this needs no lock."""
        record, is_pooled = await self._database.run(
            lambda db: (sandboxes.get(db, sandbox_id), pooled.exists(db, sandbox_id))
        )
        if is_pooled or (record and record.cleanup != Cleanup.CONFIRMED):
            return
        found = await driver.find(sandbox_id)
        if isinstance(found, Ended) and (record or found.keep_until < time.time()):
            _log.warning("removing %s, which no record accounts for", sandbox_id)
            self.swept += await driver.delete(sandbox_id)
