"""A sandbox's clocks: when the server must end or stop it by itself, and the renewal of its ttl."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.model.errors import RefusalError, SandyardError
from sandyard.model.sandbox import Clock, State
from sandyard.server.control import admitting, transitions
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.control.config import ConfigFile
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.store import sandboxes, stacks
from sandyard.server.store.database import Database
from sandyard.server.store.records import SandboxRecord

_RENEWALS_IN_A_TTL = 16
_SHORTEST_WAIT = 0.01
_GRACE = 2  # the backend enforces the ttl, and the server steps in only if that has not happened


def next_alarm(record: SandboxRecord, connection: SandboxConnection | None, now: float) -> tuple[float, Clock] | None:
    if record.state == State.STOPPED and record.retained_until:
        return None if record.desired_state else (record.retained_until, "retain")
    if not (record.state.up and record.expires_at) or record.is_stopping:
        return None
    shortened = record.deadline > record.expires_at and not record.renews
    alarms: list[tuple[float, Clock]] = [(record.expires_at + (0 if shortened else _GRACE), "ttl")]
    if connection and (timeout := record.request.idle_timeout):
        alarms.append(((now if record.busy or connection.calls else connection.used_at) + timeout, "idle_timeout"))
    return min(alarms)


def _reserve(db: Connection, sandbox_id: str, tenancy: Tenancy, wanted: float) -> SandboxRecord:
    """Record as much of the time up to `wanted` as the policy, the quota and the backend allow."""
    record = transitions.load(db, sandbox_id)
    if not (record.renews and record.up_since and record.placement and record.instance):
        return record
    allowed = record.up_since + tenancy.on(record.placement.backend).max_ttl - record.used
    more = min(wanted, allowed, record.instance.ends_by or math.inf) - record.deadline
    for part in (more, more / 4, more / _RENEWALS_IN_A_TTL) if more > 0 else ():
        with suppress(RefusalError):
            admitting.check_time(db, tenancy, record.placement, record.deadline, record.deadline + part)
            record = replace(record, promised_until=record.deadline + part)
            sandboxes.save(db, record)
            break
    return record


def _reserve_together(db: Connection, sandbox_id: str, tenancy: Tenancy, wanted: float) -> SandboxRecord:
    """A call to one service renews its whole stack."""
    record = _reserve(db, sandbox_id, tenancy, wanted)
    others = [_reserve(db, other.id, tenancy, wanted) for other in stacks.others(db, record)]
    stacks.announce_change(db, [other for other in others if other.renewal])
    return record


@dataclass
class Renewal:
    """Moves the deadline of a sandbox whose ttl runs from its last call, and so only guards against abandonment.

    A call only sets a timer, so that a busy sandbox is renewed a few times in each ttl, and not at every call.
    `advance` is its runner's, which tells the backend of the deadline that is recorded here.
    """

    _database: Database
    _config: ConfigFile
    _tasks: Tasks
    _advance: Callable[[], Awaitable[SandboxRecord]]
    _connection: SandboxConnection | None = None
    _timer: asyncio.TimerHandle | None = None
    _renewed_until: float = 0

    def watch(self, connection: SandboxConnection) -> None:
        was_due = bool(self._timer)
        self.cancel()  # it may be set for the deadline of an earlier boot
        self._connection = connection if connection.record.renews else None
        self._renewed_until = connection.record.expires_at or 0
        if was_due:
            self.schedule()

    def schedule(self) -> None:
        if self._connection and not self._timer:
            left = self._renewed_until - time.time()
            usual = self._connection.record.request.ttl / _RENEWALS_IN_A_TTL
            wait = max(min(usual, left / 2), _SHORTEST_WAIT if left > 0 else 1)
            self._timer = asyncio.get_running_loop().call_later(wait, self._fire)

    def _fire(self) -> None:
        self._timer = None
        self._tasks.spawn(self.renew())

    async def renew(self) -> None:
        connection = self._connection
        if not connection or connection.plane.closed:
            return
        record = connection.record
        wanted = (time.time() if connection.calls else connection.called_at) + record.request.ttl
        with suppress(SandyardError):
            tenancy = self._config.fleet_of(record.origin).tenants[record.tenant]
            record = await self._database.run(_reserve_together, record.id, tenancy, wanted)
            if record.renewal:
                record = await asyncio.shield(self._advance())
            self._renewed_until = max(self._renewed_until, record.expires_at or 0)
            if not (connection.calls or record.renewal):
                return
        self.schedule()

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._connection = None
