"""Admits a build, runs its commands in sandboxes, and streams its log."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, ExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, ProviderBuilds
from sandyard.backends.registry import Drivers
from sandyard.concurrency import consume
from sandyard.model.access import Caller
from sandyard.model.catalog import BuildRequest, ImageDryRun, Settings, read_build_request
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.image import Image, ImageInfo, Reference
from sandyard.model.plane import Context, PlaneLostError
from sandyard.model.process import Chunk, Command, ProcessInfo
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.model.storage import Reservation, StorageLimits
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog.image_cache import ImageCache, disk_errors, prepare
from sandyard.server.control.catalog.images import Images, check_new_name
from sandyard.server.control.config import Fleet
from sandyard.server.control.emulation import can_emulate
from sandyard.server.control.idempotency import RepeatedRequestError, RequestContext, result_of
from sandyard.server.control.router import Route
from sandyard.server.control.scheduler import Scheduler
from sandyard.server.node.builds import at_provider, dockerfile, views
from sandyard.server.node.builds.build import Build, BuildHost
from sandyard.server.node.helpers import Helpers
from sandyard.server.node.processes import Processes
from sandyard.server.node.snapshots import Snapshots
from sandyard.server.store import idempotency
from sandyard.server.store.database import Database
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.images import ImageRecord
from sandyard.server.store.records import ResolvedSources

KIND = "image build"

_STEP_TIMEOUT = 3600
_MAX_UNREAD, _QUOTED = 256, 2000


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


def _failed(info: ProcessInfo, tail: str) -> SandyardError:
    why = [info.message or f"it exited with code {info.exit_code}"]
    for denial in info.denials[-1:]:
        why.append(f"{denial.without_advice}, so build with {denial.flag}" if denial.flag else denial.message)
    hint = Hint(action="inspect", command=f"sandyard process logs {info.sandbox_id} {info.id}")
    details: dict[str, JsonValue] = {"exit_code": info.exit_code, "output": tail}
    return SandyardError(
        ErrorCode.PARTIAL_FAILURE, "step_failed", "; ".join(why), effect="applied", hint=hint, details=details
    )


async def _reserved(pieces: AsyncIterable[bytes], reservation: Reservation) -> AsyncIterator[bytes]:
    """Reserve storage as a build's context arrives, since it stays on the disk for the whole build."""
    size = 0
    async for piece in pieces:
        size += len(piece)
        too_large = reservation.limits.shortage(reservation.stored, size, is_image=False)
        if shortage := too_large or reservation.grow(len(piece)):
            raise shortage.as_image_error()
        yield piece


def _step_request(wanted: BuildRequest) -> SandboxRequest:
    """With no `step_timeout`, the ttl counts as not stated, so that it is cut to what the backend and policy allow."""
    settings = wanted.model_dump(include={*Settings.model_fields, "backend"}, exclude_none=True)
    request = SandboxRequest(**settings, ttl=wanted.step_timeout or _STEP_TIMEOUT, renew_ttl=False)
    if wanted.step_timeout:
        return request
    return SandboxRequest.model_construct(request.model_fields_set - {"ttl"}, **dict(request))


@dataclass
class _Job:
    context: RequestContext
    request: BuildRequest
    fleet: Fleet
    limits: StorageLimits
    confirm: bool
    log: asyncio.Queue[str | None] = field(default_factory=asyncio.Queue)
    has_run: bool = False


@dataclass
class Builds:
    _database: Database
    _drivers: Drivers
    _cache: ImageCache
    _images: Images
    _helpers: Helpers
    _snapshots: Snapshots
    _processes: Processes
    _scheduler: Scheduler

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
        await self._images.target(caller, fleet, wanted.backend)
        if not (run_steps := sum(step.name == "RUN" for stage in stages for step in stage.steps)):
            return ImageDryRun(name=str(name), backend=None)
        each = await self._scheduler.dry_run(caller, _step_request(wanted), fleet, ResolvedSources(serves="build"))
        return ImageDryRun(
            name=str(name),
            backend=each.backend,
            run_steps=run_steps,
            billable=each.billable,
            max_cost=each.price.at_most(run_steps * each.ttl) if each.billable and each.price else None,
            needs_confirmation=each.needs_confirmation,
            needs_approval=each.needs_approval,
        )

    @asynccontextmanager
    async def _run(self, job: _Job, image: Image, command: Command) -> AsyncIterator[Path]:
        caller = job.context.caller
        request = _step_request(job.request)
        resolved = ResolvedSources(image_digest=image.digest, arch=image.arch, serves="build")
        async with self._helpers.running(job.context, request, resolved, job.fleet, confirm=job.confirm) as connection:
            if not job.has_run:  # from here on, a repeat could do something twice
                job.has_run = True
                await self._database.run(job.context.record, None, "pending")
            with suppress(SandyardError, PlaneLostError):  # an earlier step may have removed it
                await connection.plane.mkdir(Context("0", "/"), command.cwd or "/", 0o755)
            process = await self._processes.start(job.context.step("exec"), connection.record.id, command)
            decoder, tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
            async with aclosing(self._processes.read(caller, process, 0, follow=True)) as items:
                async for item in items:
                    if isinstance(item, Chunk):
                        text = ("\n[some output is left out]\n" if item.skipped else "") + decoder.decode(item.data)
                        job.log.put_nowait(text)
                        tail = (tail + text)[-_QUOTED:]
                        while job.log.qsize() > _MAX_UNREAD:  # noqa: ASYNC110
                            await asyncio.sleep(0.01)
                    elif not item.ok:
                        raise _failed(item, tail)
            job.log.put_nowait("\n" if tail and not tail.endswith("\n") else "")
            async with (
                self._cache.quota.reserve(caller.tenant) as reservation,
                self._snapshots.layer(connection.record.id, job.fleet, reservation) as layer,
            ):
                yield layer

    async def _build_at_provider(self, job: _Job, name: Reference, route: Route) -> ImageInfo:
        assert route.placement
        admission = Admission(job.context, confirms_cost=job.confirm)
        command = f"image build --tag {name}"
        await admission.run(admission.save, route.placement, route.entitlements, command, route.request)
        builder = self._drivers.get(route.placement.driver, route.placement.options).provider_images
        assert isinstance(builder, ProviderBuilds)
        job.has_run = True
        await self._database.run(job.context.record, None, "pending")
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

    async def _build(self, job: _Job, files: views.View) -> ImageInfo:
        caller = job.context.caller
        name = Reference.parse(job.request.name)
        log = job.log.put_nowait
        entitlements = Entitlements.of(caller, job.fleet.tenants[caller.tenant])
        entitlements.check_pin(job.request.backend)
        job.fleet.network.check_groups(job.request.allow or [])
        await self._images.check_new(job.context, job.fleet, name)
        if route := await self._provider_route(caller, job.request, job.fleet):
            return await self._build_at_provider(job, name, route)
        backend, capabilities = await self._images.target(caller, job.fleet, job.request.backend)

        def log_line(text: str) -> None:
            log(text + "\n")

        async def obtain(wanted: Reference, arch: str | None) -> Image:
            entitlements.check_image(wanted)
            if arch:
                return await self._images.obtain(caller.tenant, wanted, arch, job.fleet, holds, log_line)
            return await self._images.obtain_for(backend, caller.tenant, wanted, job.fleet, holds, log_line)

        driver = self._drivers.of(backend)
        run, emulates = partial(self._run, job), partial(can_emulate, driver)
        with ExitStack() as holds:
            host = BuildHost(job.limits, capabilities.arch, self._cache, holds, log, obtain, run, emulates)
            image = await Build(job.request, files, host).image()
            await prepare(driver, image)
            record = ImageRecord(caller.tenant, str(name), "built", image)
            return await self._images.publish(job.context, record, job.limits, job.fleet)

    async def _recorded(self, job: _Job, files: views.View) -> ImageInfo:
        await job.context.claim()
        try:
            with disk_errors():
                info = await self._build(job, files)
        except RepeatedRequestError:
            raise
        except BaseException as error:
            failure = error if isinstance(error, SandyardError) else _cut_short()
            if job.has_run:
                await self._database.run(job.context.fail, failure.after_acting())
            raise
        await self._cache.collect()
        return info

    async def build(
        self, context: RequestContext, body: AsyncIterable[bytes], fleet: Fleet, *, confirm: bool
    ) -> AsyncGenerator[str | ImageInfo]:
        """Yield a build's log, and last the image. The build stops when nobody reads on."""

        def receive(stream: IO[bytes]) -> tuple[BuildRequest, views.View]:
            request = read_build_request(stream)
            dockerfile.read(request.dockerfile)
            files = views.read_context(spool, reservation.left_for_images, stream)
            context.identify(request, views.digest_of([("", files.root)]))
            return request, files

        async with AsyncExitStack() as holds:
            reservation = await holds.enter_async_context(self._cache.quota.reserve(context.tenant))
            spool = holds.enter_context(self._cache.blobs.scratch())
            with disk_errors():
                request, files = await consume(_reserved(body, reservation), receive)
            yield ""  # the answer begins, and with it the heartbeats
            job = _Job(context, request, fleet, reservation.limits, confirm=confirm)
            task = asyncio.create_task(self._recorded(job, files))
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
