"""Admits a build, plans it, has it carried out, and streams its log."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import IO

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, ProviderBuilds
from sandyard.backends.registry import Drivers
from sandyard.concurrency import consume
from sandyard.images import deriving
from sandyard.model.access import Caller
from sandyard.model.catalog import BuildRequest, ImageDryRun, read_build_request
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.image import Image, ImageInfo, Reference
from sandyard.model.network import PACKAGE_INDEXES, Network, Target, parse_target
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.model.storage import Reservation
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog.image_cache import ImageCache, disk_errors, prepare
from sandyard.server.control.catalog.images import Images, check_new_name
from sandyard.server.control.config import Fleet
from sandyard.server.control.emulation import can_emulate
from sandyard.server.control.idempotency import RepeatedRequestError, RequestContext, result_of
from sandyard.server.control.router import Route
from sandyard.server.control.scheduler import Scheduler
from sandyard.server.gateway.rules import Rules
from sandyard.server.node.builds import at_provider, dockerfile, views
from sandyard.server.node.builds.build import Build, Site, Workshop
from sandyard.server.node.builds.dockerfile import Instruction, Stage
from sandyard.server.node.builds.job import Job
from sandyard.server.node.builds.plan import Planner, Surroundings
from sandyard.server.node.builds.running import advice_for, step_request
from sandyard.server.store import idempotency, images
from sandyard.server.store.database import Database
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.images import ImageRecord
from sandyard.server.store.records import ResolvedSources

KIND = "image build"

_Read = tuple[list[Instruction], list[Stage]]


def _cut_short() -> SandyardError:
    message = "this build was cut short, and made no image; build again with a new request ID, from its cached steps"
    return SandyardError(ErrorCode.UNAVAILABLE, "build_interrupted", message, effect="applied")


def result_of_build(earlier: IdempotencyRecord, own_node: str) -> ImageInfo:
    """Return the image that an earlier request built, or raise why it has none."""
    if earlier.status != "pending":
        return ImageInfo.model_validate(result_of(earlier))
    if earlier.node == own_node:
        raise _cut_short()
    message = "another server has had this very build; repeat it with the same request ID once that has ended"
    raise SandyardError(ErrorCode.CONFLICT, "build_under_way", message, retryable=True)


async def _reserved(pieces: AsyncIterable[bytes], reservation: Reservation) -> AsyncIterator[bytes]:
    """Reserve storage as a build's context arrives, since it stays on the disk for the whole build."""
    size = 0
    async for piece in pieces:
        size += len(piece)
        too_large = reservation.limits.shortage(reservation.stored, size, is_image=False)
        if shortage := too_large or reservation.grow(len(piece)):
            raise shortage.as_image_error()
        yield piece


def _check_reach(wanted: BuildRequest, fleet: Fleet, target: Target) -> None:
    """Refuse a host that the build's rules clearly do not allow. The gateway has the last word."""
    entries = [entry for name in wanted.allow or () for entry in fleet.network.groups.get(name, [name])]
    rules = Rules(wanted.network or Network.NONE, [*map(parse_target, entries)])
    if PACKAGE_INDEXES not in entries and not rules.allows(target):
        raise ValueError(advice_for(rules.not_allowed(target)))


def _needs_sandbox(step: Instruction) -> bool:
    return step.name == "RUN" or (step.name == "ADD" and any("://" in each or "$" in each for each in step.args[:-1]))


@dataclass
class Builds:
    _database: Database
    _drivers: Drivers
    _images: Images
    _scheduler: Scheduler
    _workshop: Workshop

    @property
    def _cache(self) -> ImageCache:
        return self._workshop.cache

    async def _provider_route(self, caller: Caller, wanted: BuildRequest, fleet: Fleet) -> Route | None:
        """Return the route to the backend that a build names, if its provider does the building."""
        named = (self._drivers.of(each) for each in fleet.backends if each.name == wanted.backend)
        if not any(isinstance(driver.provider_images, ProviderBuilds) for driver in named):
            return None
        request = SandboxRequest(backend=wanted.backend, network=wanted.network)
        resolved = ResolvedSources(image_backend=wanted.backend, serves="build")
        route = await self._scheduler.route(caller, request, fleet, resolved, confirmed=False)
        await asyncio.to_thread(at_provider.check, wanted, route.entitlements.on(str(wanted.backend)))
        return route

    async def dry_run(self, caller: Caller, wanted: BuildRequest, fleet: Fleet) -> ImageDryRun:
        """Check all that needs neither the build's context nor its base images."""
        name, tenancy = Reference.parse(wanted.name), fleet.tenants[caller.tenant]
        _, stages = await asyncio.to_thread(dockerfile.read, wanted.dockerfile)
        Entitlements.of(caller, tenancy).check_pin(wanted.backend)
        fleet.network.check_groups(wanted.allow or [])
        await self._database.run(check_new_name, caller, fleet, name)
        if (route := await self._provider_route(caller, wanted, fleet)) and route.placement:
            return route.entitlements.plan_to_save(name, route.placement, route.request)
        _, capabilities = await self._images.target(caller, fleet, wanted.backend)
        if not (run_steps := sum(_needs_sandbox(step) for stage in stages for step in stage.steps)):
            return ImageDryRun(name=str(name), backend=None)
        request = step_request(wanted, capabilities)
        each = await self._scheduler.dry_run(caller, request, fleet, ResolvedSources(serves="build"))
        return ImageDryRun(
            name=str(name),
            backend=each.backend,
            run_steps=run_steps,
            billable=each.billable,
            max_cost=each.price.at_most(run_steps * each.ttl) if each.billable and each.price else None,
            needs_confirmation=each.needs_confirmation,
            needs_approval=each.needs_approval,
        )

    async def _build_at_provider(self, job: Job, name: Reference, route: Route) -> ImageInfo:
        assert route.placement
        admission = Admission(job.context, confirms_cost=job.confirm)
        command = f"image build --tag {name}"
        await admission.run(admission.save, route.placement, route.entitlements, command, route.request)
        builder = self._drivers.get(route.placement.driver, route.placement.options).provider_images
        assert isinstance(builder, ProviderBuilds)
        await job.note_run(self._database)
        job.has_changed_store = True
        work = partial(builder.build, dockerfile=job.request.dockerfile, log=job.log.put_nowait)
        try:
            with ExitStack() as holds:
                image = await self._cache.at_providers.make(route.placement, work, holds)
                record = ImageRecord(job.context.tenant, str(name), "built", image)
                return await self._images.publish(job.context, record, job.limits, job.fleet)
        except BackendError as error:
            await self._cache.at_providers.tidy()
            if error.failure.category != FailureCategory.IMAGE_FAILURE:
                raise error.as_refusal() from None
            raise SandyardError(ErrorCode.PARTIAL_FAILURE, "step_failed", str(error), effect="applied") from None

    async def _build(self, job: Job, read: _Read, files: views.View) -> ImageInfo:
        caller = job.context.caller
        name = Reference.parse(job.request.name)
        entitlements = Entitlements.of(caller, job.fleet.tenants[caller.tenant])
        entitlements.check_pin(job.request.backend)
        job.fleet.network.check_groups(job.request.allow or [])
        await self._images.check_new(job.context, job.fleet, name)
        if route := await self._provider_route(caller, job.request, job.fleet):
            return await self._build_at_provider(job, name, route)
        backend, capabilities = await self._images.target(caller, job.fleet, job.request.backend)

        async def obtain(wanted: Reference, arch: str | None) -> Image:
            entitlements.check_image(wanted)
            if arch:
                return await self._images.obtain(caller.tenant, wanted, arch, job.fleet, holds, job.say)
            return await self._images.obtain_for(backend, caller.tenant, wanted, job.fleet, holds, job.say)

        driver = self._drivers.of(backend)
        config_of = partial(deriving.settings_of, blobs=self._cache.blobs)
        check_reach = partial(_check_reach, job.request, job.fleet)
        around = Surroundings(capabilities.arch, obtain, config_of, partial(can_emulate, driver), check_reach)
        site = Site(backend.name, capabilities.arch, step_request(job.request, capabilities), driver)
        with ExitStack() as holds:
            planner = Planner(job.request, read, files, around)
            last = await planner.plan()
            image = await Build(job, self._workshop, site, holds, planner.budget.names).image(last)
            await prepare(driver, image)
            await job.sandbox_ended()
            named = await self._database.run(images.find, tenant=caller.tenant, name=str(name))
            job.has_changed_store |= any(each.image != image for each in named)
            record = ImageRecord(caller.tenant, str(name), "built", image)
            return await self._images.publish(job.context, record, job.limits, job.fleet)

    async def _recorded(self, job: Job, read: _Read, files: views.View) -> ImageInfo:
        await job.context.claim()
        try:
            with disk_errors():
                info = await self._build(job, read, files)
        except RepeatedRequestError:
            raise
        except BaseException as error:
            failure = error if isinstance(error, SandyardError) else _cut_short()
            await job.sandbox_ended()
            if job.has_run:
                await self._database.run(job.context.fail, failure.after_acting())
            raise
        if job.has_changed_store:
            await self._cache.collect()
        return info

    async def build(
        self, context: RequestContext, body: AsyncIterable[bytes], fleet: Fleet, *, confirm: bool
    ) -> AsyncGenerator[str | ImageInfo]:
        """Yield a build's log, and last the image. The build stops when nobody reads on."""

        def receive(stream: IO[bytes]) -> tuple[BuildRequest, _Read, views.View]:
            request = read_build_request(stream)
            read = dockerfile.read(request.dockerfile)
            files = views.read_context(spool, reservation.left_for_images, stream)
            context.identify(request.without_secret_values(), views.digest_of([("", files.root)]))
            return request, read, files

        async with AsyncExitStack() as holds:
            reservation = await holds.enter_async_context(self._cache.quota.reserve(context.tenant))
            spool = holds.enter_context(self._cache.blobs.scratch())
            with disk_errors():
                request, read, files = await consume(_reserved(body, reservation), receive)
            yield ""  # the answer begins, and with it the heartbeats
            job = Job(context, request, fleet, reservation.limits, confirm=confirm)
            task = asyncio.create_task(self._recorded(job, read, files))
            task.add_done_callback(lambda _: job.log.put_nowait(None))
            try:
                while (text := await job.log.get()) is not None:
                    yield text
                yield task.result()
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)

    async def fail_leftovers(self, node: str) -> None:
        def fail(db: Connection) -> None:
            for each in idempotency.pending_of_kind(db, KIND, node):
                error = _cut_short().info().model_dump(mode="json")
                idempotency.settle(db, each.tenant, each.request_id, "failed", error)

        await self._database.run(fail)
