"""The owner of one sandbox: it holds the lease, the connection, the timers, the processes and the hooks.

Only a runner calls a driver about its sandbox. A request and a recovery after a crash both go through `advance`,
which brings the sandbox to what its record says.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from sandyard.backends.contract import Alive, BackendError, Driver, Ended
from sandyard.backends.registry import Drivers
from sandyard.concurrency import Tasks
from sandyard.model.capabilities import Assurances
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.image import Progress
from sandyard.model.plane import PlaneLostError
from sandyard.model.sandbox import Cleanup, Failure, FailureCategory
from sandyard.retrying import Backoff
from sandyard.server.control import transitions
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.leases import Lease, LeaseLostError, Leases
from sandyard.server.control.vault import Vault
from sandyard.server.node import clocks, desired_state
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.drivers import driver_of, is_elsewhere
from sandyard.server.node.followers import Followers
from sandyard.server.node.hooks.base import Hook, Owner
from sandyard.server.node.leased import LeasedSandbox
from sandyard.server.node.link import Link
from sandyard.server.node.provisioning import Provisioning, Start
from sandyard.server.store import idempotency
from sandyard.server.store.database import Database
from sandyard.server.store.output_cap import OutputCap
from sandyard.server.store.records import Creation, SandboxRecord

_log = logging.getLogger(__name__)

_H = TypeVar("_H", bound=Hook)

_CONNECT_TIMEOUT = 30
_RETRY = Backoff(first=0.02, longest=0.1, tries=3)  # within one pass; the reconciler makes another pass later
_NO_ANSWER = BackendError, PlaneLostError, TimeoutError


@dataclass(frozen=True)
class Shared:
    """What all of a server's runners share. `hooks` makes one runner's hooks, in their order."""

    database: Database
    config: ConfigFile
    drivers: Drivers
    leases: Leases
    vault: Vault
    output_cap: OutputCap
    provisioning: Provisioning
    hooks: Callable[[Owner], Sequence[Hook]]


def unreachable(record: SandboxRecord, cause: str) -> SandyardError:
    if not record.state.up:
        return record.info().unusable()
    message = f"sandbox {record.id} cannot be reached just now ({cause}); try again"
    return SandyardError(ErrorCode.UNAVAILABLE, "sandbox_unreachable", message, retryable=True, sandbox_id=record.id)


class Runner:
    def __init__(self, sandbox_id: str, shared: Shared, tasks: Tasks) -> None:
        self.id = sandbox_id
        self.tasks = tasks
        self.lock = asyncio.Lock()  # held for each call of a driver, so that no two overlap
        self._shared = shared
        self.followers = Followers(shared.database, shared.output_cap, shared.vault, tasks)
        self._hooks = shared.hooks(self)
        self.renewal = clocks.Renewal(shared.database, shared.config, tasks, self.advance)
        self.link = Link(tasks, self._hooks, self.followers, self.renewal, self.advance)
        self._new_record: SandboxRecord | None = None
        self._next_pass: asyncio.Task[SandboxRecord] | None = None
        self._start: Start | None = None
        self._fence: asyncio.Timeout | None = None
        self._alarm: asyncio.TimerHandle | None = None
        self.alarm_at = math.inf

    def hook(self, kind: type[_H]) -> _H:
        return next(hook for hook in self._hooks if isinstance(hook, kind))

    def _driver(self, record: SandboxRecord) -> Driver:
        return driver_of(self._shared.drivers, record)

    @property
    def progress(self) -> Progress | None:
        return self._start.progress if self._start else None

    def assurances(self, record: SandboxRecord) -> Assurances | None:
        if not (record.instance and record.placement):
            return None
        return self._driver(record).assurances(record.instance, record.placement.isolation)

    def adopt(self, record: SandboxRecord) -> None:
        """Start a sandbox that this server has just recorded, and so cannot have sent to a backend yet."""
        self._new_record = record
        self.advance()

    def interrupt(self) -> None:
        """Abandon what is under way for a sandbox whose end is on record."""
        if self._start:
            self._start.interrupt()
        self._release_hooks()

    def advance(self) -> asyncio.Task[SandboxRecord]:
        """Do all that can be done for the sandbox now. The work goes on whether or not anyone waits for it.

        Callers share a pass that has not begun, so that polling a sandbox in the queue piles nothing up.
        """
        if not self._next_pass:
            self._next_pass = self.tasks.spawn(self._advance(), expected=SandyardError)
        return self._next_pass

    async def settled(self, wait: float) -> SandboxRecord:
        """Return the record after a pass, or as it is after `wait` seconds."""
        next_pass = self.advance()
        await asyncio.wait([next_pass], timeout=max(wait, 0))
        if next_pass.done() and not isinstance(next_pass.exception(), SandyardError):
            return next_pass.result()
        return await self._shared.database.run(transitions.load, self.id)

    async def connect(self) -> SandboxConnection:
        """Return the sandbox's connection for a call, or raise the error that says why it has none."""
        if not (connection := self.link.connection):
            record = await self._shared.database.run(transitions.load, self.id)
            if record.state.up and not self.link.connection:
                record = await self.settled(_CONNECT_TIMEOUT)
            if not (record.state.up and (connection := self.link.connection)):
                raise unreachable(record, "its backend does not answer")
        if connection.thawed:
            await connection.thawed.wait()
        connection.note_call()
        return connection

    async def explain_loss(self, cause: str) -> SandyardError:
        """Return the error that says what happened to a sandbox whose connection broke."""
        return unreachable(await self.settled(_CONNECT_TIMEOUT), cause)

    async def take_lease(self) -> tuple[SandboxRecord, Lease | None]:
        record, has_moved = await self._shared.leases.take(self.id)
        if has_moved:
            for hook in self._hooks:
                hook.on_takeover()
        return record, self._shared.leases.of(record)

    @asynccontextmanager
    async def _fenced(self, record: SandboxRecord) -> AsyncIterator[None]:
        """Raise `LeaseLostError` in the block as soon as another server could have taken the sandbox."""
        if record.pinned or not self._shared.database.is_shared:
            yield
            return
        try:
            async with asyncio.timeout(None) as fence:
                self._fence = fence
                yield
        except TimeoutError:
            if fence.expired():
                raise LeaseLostError(record.id) from None
            raise
        finally:
            self._fence = None

    def doubt_lease(self) -> None:
        """Cut short what is being done under a lease that may have run out. A pass then begins again."""
        if self._fence and not self._fence.expired():
            self._fence.reschedule(0)

    @asynccontextmanager
    async def leased(self) -> AsyncIterator[LeasedSandbox]:
        """Hold the sandbox between two passes, for a caller's own work on it, such as a snapshot."""
        async with self.lock:
            record, lease = await self.take_lease()
            try:
                if not (lease and record.placement):
                    raise LeaseLostError(self.id)
                async with self._fenced(record):
                    yield LeasedSandbox(record, lease, self._driver(record), self.link.connection)
            except LeaseLostError:
                raise unreachable(record, "another server may have taken it over") from None

    @asynccontextmanager
    async def deleted_first(self, record: SandboxRecord) -> AsyncIterator[None]:
        """Delete the sandbox with no lease, which a full disk cannot record. Only a lone server may do that."""
        async with self.lock:
            with suppress(BackendError):
                await self._driver(record).delete(self.id)
            yield

    async def _advance(self) -> SandboxRecord:
        async with self.lock:
            self._next_pass = None
            while True:
                new, self._new_record = self._new_record, None
                record, lease = (new, self._shared.leases.of(new)) if new else await self.take_lease()
                if not lease:
                    self.release()
                    return record
                try:
                    async with self._fenced(record):
                        record = await self._reconcile(record, lease, is_new=bool(new))
                except (LeaseLostError, SandyardError) as error:
                    await self.link.drain_and_drop()  # the record may not show what the connection does
                    if isinstance(error, SandyardError):
                        raise
                else:
                    self._set_alarm(record)
                    return record

    async def _reconcile(self, record: SandboxRecord, lease: Lease, *, is_new: bool) -> SandboxRecord:
        if record.state.starting:
            self._start = Start(self._shared.provisioning, lease, self._hooks, self.link)
            try:
                record = await self._start.run(record, is_new=is_new)
            finally:
                self._start = None
        elif record.state.up:
            record = await self._look_after(record, lease)
        alarm = clocks.next_alarm(record, self.link.connection, time.time())
        if alarm and alarm[0] <= time.time():
            record = await lease.run(transitions.expire_by_clock, *alarm)
        if record.desired_state:
            record = await self._reach_desired_state(record, lease)
        if record.state.final and record.cleanup != Cleanup.CONFIRMED:
            record = await self._clean_up(record, lease)
        return record

    async def _look_after(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        """Connect to a sandbox that is up, and tell its backend of any later deadline that is on record."""
        if record.is_stopping:  # its end would be no news, and no failure
            return record
        if violation := self.link.protocol_error:
            failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=violation)
            return await lease.run(transitions.note_end, Ended(None, failure))
        if not self.link.connection:
            record = await self._reconnect(record, lease)
        asked = await self._shared.database.run(idempotency.pending, record.id, "extend")
        deadline = max([record.renewal or 0, *(each.result for each in asked if isinstance(each.result, float))])
        if record.instance and deadline:
            try:
                await self._driver(record).extend(record.id, record.instance, deadline)
            except BackendError:  # it stays on record, and holds once the sandbox can be reached
                return await self._check_for_end(record, lease)
            if asked:
                record = await lease.run(transitions.finish_extensions, deadline)
            if record.renewal:
                record = await lease.run(transitions.finish_renewal, deadline)
        return record

    async def _record_end_if_over(self, record: SandboxRecord, lease: Lease) -> SandboxRecord | None:
        driver = self._driver(record)
        await desired_state.check_host(driver, record)
        found = await driver.find(record.id)
        if isinstance(found, Alive):
            return None
        if not found and driver.forgets_ended and time.time() >= (record.expires_at or math.inf):
            found = Ended(None, None)
        if found:
            await self.followers.recover(record, driver.results)
        return await lease.run(transitions.note_end, found)

    async def _reconnect(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        """Connect again, or record why that cannot be done. A backend that cannot say changes nothing."""
        driver = self._driver(record)

        async def attempt() -> SandboxRecord:
            assert record.instance
            if ended := await self._record_end_if_over(record, lease):
                return ended
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                plane = await driver.connect(record.id, record.instance)
            await self.link.reopen(record, driver, record.instance, plane)
            return record

        try:
            return await _RETRY.retrying(_NO_ANSWER)(attempt)
        except _NO_ANSWER as error:
            _log.info("%s cannot be reached: %s", record.id, error)
            return record

    async def _check_for_end(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        """Find out whether a call failed because the sandbox has ended, which can take a moment to show."""

        async def attempt() -> SandboxRecord:
            if ended := await self._record_end_if_over(record, lease):
                return ended
            raise TimeoutError

        with suppress(*_NO_ANSWER):
            return await _RETRY.retrying(_NO_ANSWER)(attempt)
        return record

    async def _reach_desired_state(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        provisioning = self._shared.provisioning
        try:
            record = await _RETRY.retrying(BackendError)(
                desired_state.reach, record, lease, self._driver(record), self.link, provisioning.pooled
            )
        except BackendError as error:
            _log.info("%s: %s", record.id, error)
            if not record.is_stopping:
                record = await self._check_for_end(record, lease)
                if record.is_stopping:  # it had ended, and its files are to be kept
                    return await self._reach_desired_state(record, lease)
        else:
            provisioning.wake_queue()
        return record

    async def _clean_up(self, record: SandboxRecord, lease: Lease) -> SandboxRecord:
        if record.member and record.member.leaves_files:
            await self.link.wind_down()
        await self.link.drain()
        self.release()
        try:
            outcome = await self._remove(record)
            for hook in self._hooks if outcome[0] == Cleanup.CONFIRMED else ():
                await hook.after_removal(record)
        except (BackendError, SandyardError) as error:
            outcome = Cleanup.UNKNOWN, f"{error}; this will be tried again", None
        record = await lease.run(transitions.note_cleanup, *outcome)
        self._shared.provisioning.wake_queue()
        return record

    async def _remove(self, record: SandboxRecord) -> tuple[Cleanup, str, Creation | None]:
        if record.creation == Creation.NONE:
            return Cleanup.CONFIRMED, "nothing was made", None
        driver = self._driver(record)
        if time.time() < (record.expires_at or 0):
            await desired_state.check_host(driver, record)
        if not await driver.delete(record.id):
            if await is_elsewhere(driver, record):
                return Cleanup.UNKNOWN, "its backend leads to another machine or engine now", Creation.BEYOND_REACH
            if record.creation == Creation.SENT and time.time() < (record.ended_at or 0) + driver.late_create:
                return Cleanup.UNKNOWN, "its backend never answered, and may yet make it; this is watched", None
        if (attached := record.grant.supplies.attached) and not record.deletes_attached:
            return Cleanup.CONFIRMED, f"it is detached, and {attached.resource.id} is left as it is", None
        return Cleanup.CONFIRMED, "nothing is left", None

    def _cancel_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = None
        self.alarm_at = math.inf

    def _set_alarm(self, record: SandboxRecord) -> None:
        self._cancel_alarm()
        if alarm := clocks.next_alarm(record, self.link.connection, time.time()):
            self.alarm_at = alarm[0]
            delay = self.alarm_at - time.time()
            self._alarm = asyncio.get_running_loop().call_later(delay if delay > 0 else 1, self.advance)

    def _release_hooks(self) -> None:
        for hook in self._hooks:
            hook.on_release()

    def release(self) -> None:
        """Let go of all that is held for the sandbox. If it lives, it lives on."""
        self._cancel_alarm()
        self.renewal.cancel()
        self.link.drop()
        self._release_hooks()
