"""Takes a sandbox from `requested` to an open data plane or a failure: the queue, its image, and its backend."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import cast

from sandyard.admission.applicant import Applicant
from sandyard.admission.routing import explain
from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended, KeepsFolders
from sandyard.backends.registry import Drivers
from sandyard.lifecycle import transitions
from sandyard.lifecycle.leases import Lease
from sandyard.lifecycle.router import Fleet, Router
from sandyard.lifecycle.sourcing import ImageSearch, Sourcer, identify
from sandyard.lifecycle.spares import Spares
from sandyard.model.capabilities import Verdict
from sandyard.model.errors import RefusalError, SandyardError
from sandyard.model.image import Image, ImageError, Progress
from sandyard.model.plane import Folder, Instance, PlaneLostError
from sandyard.model.sandbox import Failure, FailureCategory, State
from sandyard.model.units import format_duration
from sandyard.store.records import Creation, Origin, SandboxRecord

# A backend that is making a sandbox gets this long to answer after a cancel, so that the cleanup can be certain.
_CANCEL_GRACE = 5
_LONGEST_PAUSE = 15

# Gives a boot what it needs before it is ready. It raises `BackendError` or `PlaneLostError`, and can be done again.
Furnish = Callable[[SandboxRecord, Driver, Instance, DataPlane], Awaitable[None]]


class FurnishError(BackendError):
    """Its backend works, but it could not be given its datasets, its network or its secrets."""


def _with_cause(failure: Failure) -> Failure:
    if failure.category != FailureCategory.IMAGE_FAILURE:
        return failure
    return failure.model_copy(update={"native": {"cause": "unusable", "native": failure.native}})


@dataclass
class _Start:
    """One sandbox on its way."""

    lease: Lease
    passed_over: dict[str, Verdict] = field(default_factory=dict)
    last_failure: Failure | None = None
    rounds: int = 0
    ended: bool = False
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    limit: asyncio.Timeout | None = None
    search: ImageSearch | None = None
    creation: Creation = Creation.NONE


class Provisioner:
    def __init__(
        self, drivers: Drivers, router: Router, sourcer: Sourcer, spares: Spares, fleet: Callable[[Origin], Fleet]
    ) -> None:
        self._drivers = drivers
        self._router = router
        self._sourcer = sourcer
        self.spares = spares
        self._fleet = fleet
        self._starts: dict[str, _Start] = {}
        self.furnishers: list[Furnish] = []
        self.folders: Callable[[SandboxRecord], Awaitable[list[Folder]]] | None = None  # makes those that it mounts
        self.untouched: set[str] = set()  # recorded by this server, and not sent to a backend yet

    async def open(self, record: SandboxRecord, driver: Driver, instance: Instance) -> DataPlane:
        """The data plane of a new boot."""
        return await self._furnished(record, driver, instance, await driver.connect(record.id, instance))

    async def _furnished(
        self, record: SandboxRecord, driver: Driver, instance: Instance, plane: DataPlane
    ) -> DataPlane:
        try:
            for furnish in self.furnishers:
                await furnish(record, driver, instance, plane)
        except BaseException:
            plane.close()
            raise
        return plane

    def progress(self, sandbox_id: str) -> Progress | None:
        start = self._starts.get(sandbox_id)
        return start.search.pull.progress if start and start.search and start.search.pull else None

    def wake_queue(self) -> None:
        for start in self._starts.values():
            start.wake.set()

    def interrupt(self, sandbox_id: str) -> None:
        """For a sandbox whose end is on record."""
        if start := self._starts.get(sandbox_id):
            start.ended = True
            start.wake.set()
            if start.limit and not start.limit.expired():
                soon = asyncio.get_running_loop().time() + _CANCEL_GRACE * (start.creation != Creation.NONE)
                start.limit.reschedule(min(soon, start.limit.when() or soon))

    async def run(self, record: SandboxRecord, lease: Lease) -> tuple[SandboxRecord, DataPlane | None]:
        creation = Creation.NONE if record.id in self.untouched else record.creation
        self.untouched.discard(record.id)
        start = self._starts[record.id] = _Start(lease, creation=creation)
        plane = None
        try:
            while record.state.starting:
                if record.state == State.REQUESTED:
                    record = await self._place(record, start)
                else:
                    record, plane = await self._attempt(record, start)
        finally:
            del self._starts[record.id]
        return record, plane

    async def _place(self, record: SandboxRecord, start: _Start) -> SandboxRecord:
        """Gives it a backend, fails it, or waits a while."""
        if not start.ended:
            start.wake.clear()
        try:
            fleet = self._fleet(record.origin)
            applicant = Applicant(fleet.tenants[record.tenant], record.grant, admitted=True)
            route = await self._router.route(
                record.asked, fleet, applicant, asked_at=record.created_at, passed_over=start.passed_over
            )
            if not (route.offer or start.last_failure) and isinstance(refusal := route.refusal(), RefusalError):
                raise refusal
        except RefusalError as error:
            return await start.lease.run(transitions.turn_away, error)
        except SandyardError as error:  # the config has changed
            failure = Failure(category=FailureCategory.CAPACITY_UNAVAILABLE, message=error.message)
            return await start.lease.run(transitions.give_up, failure, Creation.NONE)
        if route.placement:
            placed = await start.lease.run(transitions.provision, route)
            if placed.state == State.PROVISIONING:
                self.wake_queue()
            return placed
        patience = record.asked.queue_timeout
        left = record.created_at + patience - time.time()
        if left <= 0 or not route.waiting_for:
            waited = f" within its queue_timeout of {format_duration(patience)}" if patience else ""
            message = f"no backend could take it{waited}: {explain(route.verdicts)}"
            failure = start.last_failure or Failure(category=FailureCategory.CAPACITY_UNAVAILABLE, message=message)
            if failure.category != FailureCategory.IMAGE_FAILURE:
                failure = failure.model_copy(update={"message": message})
            return await start.lease.run(transitions.give_up, failure, Creation.NONE)
        if route.waiting_for != record.waiting_for:
            record = await start.lease.run(transitions.enqueue, route)
        # Only a backend that we count can tell us of room. The others are asked again, less and less often.
        start.rounds += bool(start.passed_over)
        with suppress(TimeoutError):
            await asyncio.wait_for(start.wake.wait(), min(left, 0.5 * 2 ** min(start.rounds, 8), _LONGEST_PAUSE))
        start.passed_over = {name: why for name, why in start.passed_over.items() if why.outcome == "unsuitable"}
        return await start.lease.run(transitions.load)

    @asynccontextmanager
    async def _bounded(self, start: _Start, until: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(until - time.time()) as start.limit:
                yield
        finally:
            start.limit = None

    async def _from_pool(
        self, record: SandboxRecord, driver: Driver, image: Image | str | None, start: _Start
    ) -> tuple[Instance, DataPlane] | None:
        """With None, the spare that it had claimed was of no use, and is gone."""
        if boot := self.spares.take(record.id, record.tenant, await identify(driver, image)):
            (instance, plane), deadline = boot, time.time() + record.request.ttl
            try:
                await driver.extend(record.id, instance, deadline)
                instance = instance.model_copy(update={"expires_at": deadline})
                return instance, await self._furnished(record, driver, instance, plane)
            except BaseException as error:
                plane.close()
                if isinstance(error, FurnishError) or not isinstance(error, BackendError | PlaneLostError):
                    raise
        await driver.delete(record.id)
        await start.lease.run(transitions.leave_pool)
        start.creation = Creation.NONE
        return None

    async def _start(
        self, record: SandboxRecord, start: _Start, search: ImageSearch, holds: ExitStack
    ) -> tuple[Instance, DataPlane]:
        assert record.placement
        driver = self._drivers.get(record.placement.driver, record.placement.options)
        image = None if start.ended else await self._sourcer.image(search, record.placement, holds)
        if record.placement.pool and not start.ended and (boot := await self._from_pool(record, driver, image, start)):
            return boot
        await self.spares.give_way(record.placement)
        folders = await self.folders(record) if record.mounts and self.folders and not start.ended else []
        if start.ended:
            raise TimeoutError
        if start.creation == Creation.SENT and not (
            driver.repeats_create or isinstance(await driver.find(record.id), Alive)
        ):
            message = "its create was cut short, and its backend would take a second one for another sandbox"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="unknown")
        earlier, start.creation = start.creation, Creation.SENT
        try:
            if folders:
                instance = await cast(KeepsFolders, driver).create_mounting(record.id, record.request, image, folders)
            else:
                instance = await driver.create(record.id, record.request, image)
        except BackendError as error:
            start.creation = {"none": earlier, "applied": Creation.ANSWERED, "unknown": Creation.SENT}[error.effect]
            raise
        start.creation = Creation.ANSWERED
        try:
            return instance, await self.open(record, driver, instance)
        except FurnishError:
            raise
        except (BackendError, PlaneLostError) as error:
            for delay in (0, 0.01, 0.1, 1):  # a guest's connection closes a moment before its end shows
                await asyncio.sleep(delay)
                if not isinstance(ended := await driver.find(record.id), Alive):
                    break
            if isinstance(ended, Ended) and (cause := ended.failure):
                raise BackendError(cause.category, cause.message, cause.native) from error
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, f"its guest did not answer: {error}") from error

    async def _attempt(self, record: SandboxRecord, start: _Start) -> tuple[SandboxRecord, DataPlane | None]:
        assert record.placement
        patience = record.request.startup_timeout
        backend_works = False
        search = start.search = ImageSearch(
            record.tenant, record.request, record.grant.supplies, record.origin, start.passed_over
        )
        with ExitStack() as holds:
            try:
                async with self._bounded(start, record.placement.at + patience):
                    instance, plane = await self._start(record, start, search, holds)
            except TimeoutError:
                doing = ", and its image was still being pulled" if search.pull else ""
                message = f"it was not ready within its startup_timeout of {format_duration(patience)}{doing}"
                failure = Failure(category=FailureCategory.STARTUP_TIMEOUT, message=message)
            except BackendError as error:
                failure, backend_works = _with_cause(error.failure), isinstance(error, FurnishError)
            except ImageError as error:
                failure = Failure(category=FailureCategory.IMAGE_FAILURE, message=error.message, native=error.details)
            else:
                try:
                    return await start.lease.run(transitions.become_ready, instance, record.request.ttl), plane
                except BaseException:
                    plane.close()
                    raise
        search.pull = None
        if not backend_works and await self._may_move_on(record, start, failure):
            start.last_failure = failure
            return await start.lease.run(transitions.take_back, failure), None
        return await start.lease.run(transitions.give_up, failure, start.creation), None

    async def _may_move_on(self, record: SandboxRecord, start: _Start, failure: Failure) -> bool:
        """Only once it is certain that this backend has nothing of the sandbox."""
        assert record.placement
        name, full = record.placement.backend, failure.category == FailureCategory.CAPACITY_UNAVAILABLE
        if full and start.creation == Creation.ANSWERED:
            with suppress(BackendError):
                await self._drivers.get(record.placement.driver, record.placement.options).delete(record.id)
                start.creation = Creation.NONE
        if start.creation != Creation.NONE or failure.category == FailureCategory.STARTUP_TIMEOUT:
            return False
        if failure.category == FailureCategory.IMAGE_FAILURE:
            return await self._another_holds_image(record, start)
        reasons = [f"{'is full' if full else 'does not work'}: {failure.message}"]
        start.passed_over[name] = Verdict(backend=name, outcome="full" if full else "down", reasons=reasons)
        return full or failure.category == FailureCategory.INFRASTRUCTURE_ERROR

    async def _another_holds_image(self, record: SandboxRecord, start: _Start) -> bool:
        assert start.search and record.placement
        holders = await self._sourcer.holders(start.search, record.placement, built_there=False)
        for name in [backend.name for backend in self._fleet(record.origin).backends] if holders else []:
            if name not in holders:
                start.passed_over[name] = Verdict(
                    backend=name, outcome="unsuitable", reasons=["does not have the image"]
                )
        return bool(holders)
