"""Takes a sandbox from `requested` to `ready` or `failed`, for its runner: the queue, the hooks and the backend."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from sandyard.backends.contract import Alive, BackendError, Driver, Ended
from sandyard.backends.registry import Drivers, capabilities_of, required
from sandyard.model.capabilities import Verdict
from sandyard.model.errors import RefusalError, SandyardError, internal_error
from sandyard.model.image import Image, ImageError, Progress
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.sandbox import BUG, Failure, FailureCategory, State
from sandyard.model.units import format_duration
from sandyard.retrying import Backoff
from sandyard.server.control import transitions
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.routing import explain
from sandyard.server.control.catalog.image_search import ImageFinder, ImageSearch, identify
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.leases import Lease, LeaseLostError
from sandyard.server.control.router import Route, Router
from sandyard.server.control.startup import LONGEST_PULL, StartupClock
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.drivers import driver_of
from sandyard.server.node.hooks.base import CreateSpec, Hook, SetupError
from sandyard.server.node.link import Link
from sandyard.server.node.pooled import PooledSandboxes
from sandyard.server.store.records import Creation, SandboxRecord

_log = logging.getLogger(__name__)

# A backend that is making a sandbox gets this long to answer after a cancel, so that the cleanup can be certain.
_CANCEL_GRACE = 5
_ASK_AGAIN = Backoff(first=0.5, longest=15)  # a backend whose slots are not counted here cannot announce a free one
_END_SHOWS_WITHIN = 0, 0.01, 0.1, 1  # a guest's connection closes a moment before its backend shows its end


def is_transient(error: Exception) -> bool:
    """Return whether a start that raised this can be taken up again, by this server or another."""
    return isinstance(error, LeaseLostError) or (
        isinstance(error, SandyardError) and error.subtype in ("database", "changed")
    )


def unexpected_failure(error: Exception) -> Failure:
    """Return the failure of a start that raised what no driver should. Trying again would only raise it again."""
    if isinstance(error, SandyardError):
        return Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=error.message)
    _log.error("a sandbox's start hit a bug", exc_info=error)
    return Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=internal_error(error).message, native=BUG)


def _with_cause(failure: Failure) -> Failure:
    if failure.category != FailureCategory.IMAGE_FAILURE:
        return failure
    return failure.model_copy(update={"native": {"cause": "unusable", "native": failure.native}})


@dataclass(frozen=True)
class Provisioning:
    """What all of a server's starts share."""

    config: ConfigFile
    drivers: Drivers
    router: Router
    images: ImageFinder
    pooled: PooledSandboxes
    waiting: set[asyncio.Event] = field(default_factory=set)

    def wake_queue(self) -> None:
        """Have each sandbox in the queue look for a slot again."""
        for event in self.waiting:
            event.set()


class Start:
    """One sandbox on its way."""

    def __init__(self, shared: Provisioning, lease: Lease, hooks: Sequence[Hook], link: Link) -> None:
        self._shared = shared
        self._lease = lease
        self._hooks = hooks
        self._link = link
        self._creation = Creation.NONE
        self._passed_over: dict[str, Verdict] = {}  # by the backend's name
        self._last_failure: Failure | None = None
        self._rounds = 1
        self._is_interrupted = False
        self._wake = asyncio.Event()
        self._clock: StartupClock | None = None
        self._search: ImageSearch | None = None

    @property
    def progress(self) -> Progress | None:
        return self._search.pull.progress if self._search and self._search.pull else None

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._wake.set()
        if self._clock:
            self._clock.end_within(0 if self._creation == Creation.NONE else _CANCEL_GRACE)

    async def run(self, record: SandboxRecord, *, is_new: bool) -> SandboxRecord:
        """A record says that its create may have been sent from the moment that it is placed. `is_new` knows better."""
        if not is_new or (record.placement and record.placement.pool):
            self._creation = record.creation
        self._shared.waiting.add(self._wake)
        try:
            while record.state.starting:
                record = await (self._place(record) if record.state == State.REQUESTED else self._attempt(record))
        except Exception as error:
            if is_transient(error):
                raise
            record = await self._lease.run(transitions.fail, unexpected_failure(error), self._creation)
        finally:
            self._shared.waiting.remove(self._wake)
        return record

    async def _route(self, record: SandboxRecord) -> Route:
        fleet = self._shared.config.fleet_of(record.origin)
        entitlements = Entitlements(fleet.tenants[record.tenant], record.grant, admitted=True)
        route = await self._shared.router.route(
            record.asked, fleet, entitlements, asked_at=record.created_at, passed_over=self._passed_over
        )
        if not (route.offer or self._last_failure) and isinstance(refusal := route.refusal(), RefusalError):
            raise refusal
        return route

    async def _place(self, record: SandboxRecord) -> SandboxRecord:
        """Give the sandbox a backend, fail it, or wait a while."""
        if not self._is_interrupted:
            self._wake.clear()
        try:
            route = await self._route(record)
        except RefusalError as error:
            return await self._lease.run(transitions.reject, error)
        except SandyardError as error:  # the config has changed
            failure = Failure(category=FailureCategory.CAPACITY_UNAVAILABLE, message=error.message)
            return await self._lease.run(transitions.fail, failure, Creation.NONE)
        if route.placement:
            placed = await self._lease.run(transitions.provision, route)
            if placed.state == State.PROVISIONING:
                self._shared.wake_queue()
            return placed
        timeout = record.asked.queue_timeout
        left = record.created_at + timeout - time.time()
        if left <= 0 or not route.waiting_for:
            waited = f" within its queue_timeout of {format_duration(timeout)}" if timeout else ""
            message = f"no backend could take it{waited}: {explain(route.verdicts)}"
            failure = self._last_failure or Failure(category=FailureCategory.CAPACITY_UNAVAILABLE, message=message)
            if failure.category != FailureCategory.IMAGE_FAILURE:
                failure = failure.model_copy(update={"message": message})
            return await self._lease.run(transitions.fail, failure, Creation.NONE)
        if route.waiting_for != record.waiting_for:
            await self._lease.run(transitions.enqueue, route)
        if self._passed_over:
            self._rounds += 1
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), min(left, _ASK_AGAIN.pause(self._rounds)))
        self._passed_over = {name: why for name, why in self._passed_over.items() if why.outcome == "unsuitable"}
        return await self._lease.run(transitions.load)

    @asynccontextmanager
    async def _startup_timeout(self, record: SandboxRecord) -> AsyncIterator[StartupClock]:
        assert record.placement
        elastic = record.grant.elastic_start
        # How long an earlier server spent on its image is not on record, so an elastic start's time begins anew.
        spent = 0 if elastic and record.placement.image else time.time() - record.placement.at
        try:
            async with asyncio.timeout(record.request.startup_timeout - spent) as timeout:
                self._clock = StartupClock(timeout, elastic=elastic)
                yield self._clock
        finally:
            self._clock = None

    def _check_not_interrupted(self) -> None:
        if self._is_interrupted:
            raise TimeoutError

    async def _from_pool(self, spec: CreateSpec, driver: Driver) -> SandboxConnection | None:
        """Return None if the pooled sandbox that was claimed is of no use. It is then gone."""
        record = spec.record
        if boot := self._shared.pooled.take(record.id, record.tenant, await identify(driver, spec.image)):
            instance, plane = boot
            deadline = time.time() + record.request.ttl
            try:
                await driver.extend(record.id, instance, deadline)
                instance = instance.model_copy(update={"expires_at": deadline})
                return await self._link.set_up(record, self._lease, driver, (instance, plane), record.request.ttl)
            except BaseException as error:
                plane.close()
                if isinstance(error, SetupError) or not isinstance(error, BackendError | PlaneLostError):
                    raise
        await driver.delete(record.id)
        await self._lease.run(transitions.leave_pool)
        self._creation = Creation.NONE
        return None

    async def _create(self, spec: CreateSpec, driver: Driver) -> Instance:
        record = spec.record
        if self._creation == Creation.SENT and not driver.repeats_create:
            await capabilities_of(driver)  # which may find that it does
            if not (driver.repeats_create or isinstance(await driver.find(record.id), Alive)):
                message = "its create was cut short, and its backend would take a second one for another sandbox"
                raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="unknown")
        before = self._creation
        self._creation = Creation.SENT
        try:
            if record.member:
                instance = await required(driver.stacks).create_service(
                    record.id, record.request, spec.image, spec.folders, record.member
                )
            elif spec.folders:
                instance = await required(driver.volumes).create_mounting(
                    record.id, record.request, spec.image, spec.folders
                )
            else:
                instance = await driver.create(record.id, record.request, spec.image)
        except BackendError as error:
            self._creation = {"none": before, "applied": Creation.ANSWERED, "unknown": Creation.SENT}[error.effect]
            raise
        self._creation = Creation.ANSWERED
        if isinstance(spec.image, Image) and spec.image.at_provider:  # which must be kept for as long as it is in use
            return instance.model_copy(update={"image_digest": spec.image.digest})
        return instance

    async def _boot(self, spec: CreateSpec, driver: Driver) -> SandboxConnection:
        record = spec.record
        assert record.placement
        for hook in self._hooks:
            self._check_not_interrupted()
            await hook.before_create(spec)
        if record.placement.pool and not self._is_interrupted and (pooled := await self._from_pool(spec, driver)):
            return pooled
        await self._shared.pooled.make_room(record.placement)
        self._check_not_interrupted()
        instance = await self._create(spec, driver)
        try:
            boot = instance, await driver.connect(record.id, instance)
            return await self._link.set_up(record, self._lease, driver, boot, record.request.ttl)
        except SetupError:
            raise
        except (BackendError, PlaneLostError) as error:
            for delay in _END_SHOWS_WITHIN:
                await asyncio.sleep(delay)
                if not isinstance(found := await driver.find(record.id), Alive):
                    break
            if isinstance(found, Ended) and found.failure:
                raise BackendError.of(found.failure) from error
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, f"its guest did not answer: {error}") from error

    def _timed_out(self, record: SandboxRecord, *, was_pulling: bool) -> Failure:
        message = f"it was not ready within its startup_timeout of {format_duration(record.request.startup_timeout)}"
        if was_pulling and record.grant.elastic_start:
            message = f"its image was not pulled within {format_duration(LONGEST_PULL)}; use `sandyard image pull`"
        elif was_pulling:
            message += ", and its image was still being pulled"
        return Failure(category=FailureCategory.STARTUP_TIMEOUT, message=message + self._link.holdup)

    async def _attempt(self, record: SandboxRecord) -> SandboxRecord:
        """Start the sandbox on the backend that it has been given to."""
        assert record.placement
        driver = driver_of(self._shared.drivers, record)
        search = ImageSearch(record.tenant, record.request, record.grant.supplies, record.origin, self._passed_over)
        self._search = search
        backend_works = False
        with ExitStack() as holds:
            try:
                async with self._startup_timeout(record) as search.clock:
                    connection = await self._boot(CreateSpec(record, search, holds), driver)
            except TimeoutError:
                failure = self._timed_out(record, was_pulling=bool(search.pull))
            except BackendError as error:
                failure = _with_cause(error.failure)
                backend_works = isinstance(error, SetupError)
            except ImageError as error:
                failure = Failure(category=FailureCategory.IMAGE_FAILURE, message=error.message, native=error.details)
            else:
                return await self._link.become_ready(self._lease, connection, record.request.ttl)
        search.pull = None
        if not (backend_works or record.member) and await self._may_move_on(record, driver, search, failure):
            self._last_failure = failure
            return await self._lease.run(transitions.requeue, failure)
        return await self._lease.run(transitions.fail, failure, self._creation)

    async def _may_move_on(self, record: SandboxRecord, driver: Driver, search: ImageSearch, failure: Failure) -> bool:
        """Return whether another backend may be tried. That is only once this one surely has nothing of the sandbox."""
        assert record.placement
        name = record.placement.backend
        is_full = failure.category == FailureCategory.CAPACITY_UNAVAILABLE
        if is_full and self._creation == Creation.ANSWERED:
            with suppress(BackendError):
                await driver.delete(record.id)
                self._creation = Creation.NONE
        if self._creation != Creation.NONE or failure.category == FailureCategory.STARTUP_TIMEOUT:
            return False
        if failure.category == FailureCategory.IMAGE_FAILURE:
            return await self._another_holds_image(record, search)
        reasons = [f"{'is full' if is_full else 'does not work'}: {failure.message}"]
        self._passed_over[name] = Verdict(backend=name, outcome="full" if is_full else "down", reasons=reasons)
        return is_full or failure.category == FailureCategory.INFRASTRUCTURE_ERROR

    async def _another_holds_image(self, record: SandboxRecord, search: ImageSearch) -> bool:
        assert record.placement
        holders = await self._shared.images.holders(search, record.placement, built_there=False)
        if not holders:
            return False
        for backend in self._shared.config.fleet_of(record.origin).backends:
            if backend.name not in holders:
                reasons = ["does not have the image"]
                self._passed_over[backend.name] = Verdict(backend=backend.name, outcome="unsuitable", reasons=reasons)
        return True
