"""A runner's hold on its sandbox's connection. When that closes, the sandbox may have ended."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sandyard.backends.contract import DataPlane, Driver
from sandyard.backends.registry import check_plane
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.retrying import Backoff
from sandyard.server.control import transitions
from sandyard.server.control.leases import Lease
from sandyard.server.node.clocks import Renewal
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.followers import Followers
from sandyard.server.node.hooks.base import Hook
from sandyard.server.store.records import SandboxRecord

_SHORT_LIVED = 5  # seconds; a guest that hangs up this soon, again and again, is called less and less often
_RECONNECT = Backoff(first=0.05, longest=15)
_DRAIN_TIMEOUT = 2


@contextmanager
def _closed_on_error(plane: DataPlane) -> Iterator[None]:
    try:
        yield
    except BaseException:
        plane.close()
        raise


@dataclass
class Link:
    _tasks: Tasks
    _hooks: Sequence[Hook]
    _followers: Followers
    _renewal: Renewal
    _on_close: Callable[[], object]
    _short_lived: int = 0
    latest: SandboxConnection | None = None  # it stays, closed or not, until it is dropped or replaced

    @property
    def connection(self) -> SandboxConnection | None:
        return self.latest if self.latest and not self.latest.plane.closed else None

    @property
    def protocol_error(self) -> str | None:
        """How the guest broke the protocol, if that closed the connection. Nothing that it says is believed then."""
        return self.latest.plane.protocol_error if self.latest and isinstance(self.latest.plane, GuestPlane) else None

    @property
    def holdup(self) -> str:
        """What a start that has run out of time was waiting for, as the end of a sentence."""
        return "".join(f": {why}" for hook in self._hooks if (why := hook.holdup()))

    async def set_up(
        self, record: SandboxRecord, lease: Lease, driver: Driver, boot: tuple[Instance, DataPlane], ttl: float
    ) -> SandboxConnection:
        """Prepare a new boot, and close its data plane if that fails. `become_ready` follows."""
        instance, plane = boot
        connection = SandboxConnection(record, instance, plane, self._renewal.schedule)
        with _closed_on_error(plane):
            check_plane(plane, record.placement.features if record.placement else ())
            for hook in self._hooks:
                await hook.before_ready(connection, driver)
            for hook in self._hooks:
                hook.on_connect(connection, driver)
            for hook in self._hooks:
                await hook.after_connect(connection, lease, ttl)
        return connection

    async def become_ready(self, lease: Lease, connection: SandboxConnection, ttl: float) -> SandboxRecord:
        """Record a new boot as ready, and let calls use it, unless the sandbox was ended meanwhile."""
        with _closed_on_error(connection.plane):
            record = await lease.run(transitions.become_ready, connection.instance, ttl)
        if record.state.final:
            connection.plane.close()
        else:
            self._hold(connection, record)
        return record

    def _hold(self, connection: SandboxConnection, record: SandboxRecord) -> None:
        """Make this the connection that calls use. If a hook has failed, none does, since it might not mask secrets."""
        connection.record = record
        if self.latest:
            self.latest.plane.close()
        self.latest = connection
        connection.touch()
        self._tasks.spawn(self._watch(connection))
        self._renewal.watch(connection)

    async def reopen(self, record: SandboxRecord, driver: Driver, instance: Instance, plane: DataPlane) -> None:
        """Hold a new connection to a boot that is ready already, and pick up its processes."""
        connection = SandboxConnection(record, instance, plane, self._renewal.schedule)
        with _closed_on_error(plane):
            for hook in self._hooks:
                await hook.on_reconnect(connection, driver)
            for hook in self._hooks:
                hook.on_connect(connection, driver)
        self._hold(connection, record)
        await self._followers.resume(connection)

    async def _watch(self, connection: SandboxConnection) -> None:
        began = time.monotonic()
        await connection.plane.wait_closed()
        if self.latest is connection:
            if time.monotonic() - began >= _SHORT_LIVED:
                self._short_lived = 0
            if self._short_lived:
                await asyncio.sleep(_RECONNECT.pause(self._short_lived))
            self._short_lived += 1
            self._on_close()

    async def wind_down(self) -> None:
        if connection := self.connection:
            for hook in self._hooks:
                await hook.before_stop(connection)

    async def drain(self) -> None:
        """Save what is known of the processes, which are about to end. One that has ended already keeps its result."""
        if connection := self.connection:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_TIMEOUT):
                    await self._followers.drain(connection)

    def drop(self) -> None:
        self._short_lived = 0
        if self.latest:
            self.latest.dropped = True
            self.latest.plane.close()
            self.latest = None

    async def drain_and_drop(self) -> None:
        await self.drain()
        self.drop()

    async def end_sandbox(self) -> None:
        """End the sandbox from within, for when its records are gone."""
        if self.latest:
            with suppress(PlaneLostError, TimeoutError):
                await asyncio.wait_for(self.latest.plane.shut_down(), 1)
