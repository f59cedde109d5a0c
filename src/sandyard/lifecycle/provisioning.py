"""Takes a sandbox from `requested` to an open data plane or a failure: the queue, its image, and its backend."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import cast

from sandyard.admission.applicant import Applicant
from sandyard.admission.routing import explain
from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended, KeepsFolders, RunsImages
from sandyard.backends.registry import Drivers
from sandyard.images.cache import ImageCache, Prepare, Pull
from sandyard.lifecycle import transitions
from sandyard.lifecycle.leases import Lease
from sandyard.lifecycle.router import Fleet, Router
from sandyard.model.capabilities import Verdict
from sandyard.model.errors import RefusalError, SandyardError
from sandyard.model.image import Image, ImageError, Progress, Reference
from sandyard.model.plane import Folder, Instance, PlaneLostError
from sandyard.model.sandbox import Failure, FailureCategory, State
from sandyard.model.units import format_duration
from sandyard.store.sandboxes import Creation, Origin, SandboxRecord

# A backend that is making a sandbox gets this long to answer after a cancel, so that the cleanup can be certain.
_CANCEL_GRACE = 5
_LONGEST_PAUSE = 15

# Gives a boot what it needs before it is ready. It raises `BackendError` or `PlaneLostError`, and can be done again.
Furnish = Callable[[SandboxRecord, Driver, Instance, DataPlane], Awaitable[None]]


def preparer(driver: Driver) -> Prepare:
    """A backend that is down says nothing about the image, and `create` will report it."""

    async def prepare(image: Image) -> None:
        try:
            if isinstance(driver, RunsImages):
                await driver.prepare_image(image)
        except BackendError as error:
            if error.failure.category == FailureCategory.IMAGE_FAILURE:
                raise ImageError("corrupt", str(error), str(error.failure.native)) from error

    return prepare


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
    pull: Pull | None = None
    creation: Creation = Creation.NONE


class Provisioner:
    def __init__(self, drivers: Drivers, router: Router, images: ImageCache, fleet: Callable[[Origin], Fleet]) -> None:
        self._drivers = drivers
        self._router = router
        self._images = images
        self._fleet = fleet
        self._starts: dict[str, _Start] = {}
        self.furnishers: list[Furnish] = []
        self.folders: Callable[[SandboxRecord], Awaitable[list[Folder]]] | None = None  # makes those that it mounts
        self.untouched: set[str] = set()  # recorded by this server, and not sent to a backend yet

    async def open(self, record: SandboxRecord, driver: Driver, instance: Instance) -> DataPlane:
        """The data plane of a new boot."""
        plane = await driver.connect(record.id, instance)
        try:
            for furnish in self.furnishers:
                await furnish(record, driver, instance, plane)
        except BaseException:
            plane.close()
            raise
        return plane

    def progress(self, sandbox_id: str) -> Progress | None:
        start = self._starts.get(sandbox_id)
        return start.pull.progress if start and start.pull else None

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

    async def _image(
        self, record: SandboxRecord, driver: Driver, start: _Start, holds: ExitStack
    ) -> Image | str | None:
        """One that was built in the backend comes first, then Sandyard's, the backend's copy, and the registry's."""
        assert record.placement
        if digest := record.grant.supplies.image_digest:
            if image := await self._images.take_first(holds, tenant=record.tenant, digest=digest):
                return image
            raise ImageError("not_found", f"its image {digest} is no longer in the store")
        if not (given := record.placement.image):
            return None
        name, arch = Reference.parse(given), record.placement.arch
        if isinstance(driver, RunsImages) and await driver.holds_image(given, built_there=True):
            return given
        while not (image := await self._images.take(record.tenant, name, arch, holds)):
            if isinstance(driver, RunsImages) and await driver.holds_image(given):
                return given
            if holders := await self._holders(record, start, built_there=True):  # a registry's would be another image
                message = f"image {given} was built in backend {holders[0]}; to run it elsewhere, import it"
                raise ImageError("not_found", message)
            with self._images.pulling(
                record.tenant, name, arch, preparer(driver), record.origin.environment
            ) as start.pull:
                await asyncio.shield(start.pull.task)
            start.pull = None
        return image

    async def _start(self, record: SandboxRecord, start: _Start, holds: ExitStack) -> tuple[Instance, DataPlane]:
        assert record.placement
        driver = self._drivers.get(record.placement.driver, record.placement.options)
        image = None if start.ended else await self._image(record, driver, start, holds)
        if isinstance(image, Image) and image.over not in (None, record.placement.driver):
            raise ImageError("unsupported", f"its image lies on the template base of the driver {image.over}")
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
        with ExitStack() as holds:
            try:
                async with self._bounded(start, record.placement.at + patience):
                    instance, plane = await self._start(record, start, holds)
            except TimeoutError:
                doing = ", and its image was still being pulled" if start.pull else ""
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
        start.pull = None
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

    async def _holders(self, record: SandboxRecord, start: _Start, *, built_there: bool) -> list[str]:
        """The other backends that have its image."""
        assert record.placement
        found = []
        for backend in self._fleet(record.origin).backends if not record.request.backend else []:
            driver = self._drivers.of(backend)
            untried = backend.name != record.placement.backend and backend.name not in start.passed_over
            if untried and record.request.image and isinstance(driver, RunsImages):
                with suppress(BackendError, TimeoutError):
                    if await asyncio.wait_for(driver.holds_image(record.request.image, built_there=built_there), 3):
                        found.append(backend.name)
        return found

    async def _another_holds_image(self, record: SandboxRecord, start: _Start) -> bool:
        holders = await self._holders(record, start, built_there=False)
        for name in [backend.name for backend in self._fleet(record.origin).backends] if holders else []:
            if name not in holders:
                start.passed_over[name] = Verdict(
                    backend=name, outcome="unsuitable", reasons=["does not have the image"]
                )
        return bool(holders)
