"""Admits a build, runs its commands in sandboxes, and streams its log."""

import asyncio
import codecs
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Protocol

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant
from sandyard.backends.registry import Drivers
from sandyard.catalog import lookup
from sandyard.catalog.building import dockerfile, views
from sandyard.catalog.building.build import Build, Site
from sandyard.catalog.captures import Capturing
from sandyard.catalog.helpers import Helpers
from sandyard.catalog.images import Images
from sandyard.concurrency import KeyedLock, consume
from sandyard.images.cache import ImageCache, disk_errors
from sandyard.lifecycle.requests import Change, Intent, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.sourcing import preparer
from sandyard.model.access import Caller
from sandyard.model.catalog import BuildRequest, Settings, read_build_request
from sandyard.model.errors import ErrorCode, ErrorInfo, Hint, SandyardError, error_from
from sandyard.model.image import Image, ImageInfo, Reference
from sandyard.model.plane import Context, PlaneLostError
from sandyard.model.process import Chunk, Command, ProcessInfo
from sandyard.model.request import SandboxRequest
from sandyard.store import operations
from sandyard.store.database import Database
from sandyard.store.images import ImageRecord
from sandyard.store.processes import ProcessRecord
from sandyard.store.records import Supplies

KIND = "image build"

_STEP_TIMEOUT = 3600
_MOST_UNREAD, _QUOTED = 256, 2000


class Runner(Protocol):
    async def start(self, change: Change, reference: str, command: Command) -> tuple[ProcessRecord, bool]: ...

    def read(
        self, caller: Caller, record: ProcessRecord, cursor: int, *, follow: bool
    ) -> AsyncGenerator[Chunk | ProcessInfo]: ...


def _cut_short() -> SandyardError:
    message = "this build was cut short, and made no image; build again with a new request ID, from its cached steps"
    return SandyardError(ErrorCode.UNAVAILABLE, "build_interrupted", message, effect="applied")


def _under_way() -> SandyardError:
    message = "another server has had this very build; repeat it with the same request ID once that has ended"
    return SandyardError(ErrorCode.CONFLICT, "build_under_way", message, retryable=True)


def _begin(db: Connection, intent: Intent) -> None:
    if intent.earlier(db):
        raise _under_way()
    intent.record(db, None, "pending")


def _failed(info: ProcessInfo, tail: str) -> SandyardError:
    why = [info.message or f"it exited with code {info.exit_code}"]
    why += [
        f"{denial.message.partition(';')[0]}" + f", so build with {denial.flag}" * bool(denial.flag)
        for denial in info.denials[-1:]
    ]
    hint = Hint(action="inspect", command=f"sandyard process logs {info.sandbox_id} {info.id}")
    details: dict[str, JsonValue] = {"exit_code": info.exit_code, "output": tail}
    return SandyardError(
        ErrorCode.PARTIAL_FAILURE, "step_failed", "; ".join(why), effect="applied", hint=hint, details=details
    )


class _Job:
    def __init__(self, change: Change, request: BuildRequest, fleet: Fleet, *, confirm: bool) -> None:
        self.change, self.request, self.fleet, self.confirm = change, request, fleet, confirm
        self.log: asyncio.Queue[str | None] = asyncio.Queue()
        self.has_run = False


class Builds:
    def __init__(
        self,
        database: Database,
        drivers: Drivers,
        cache: ImageCache,
        images: Images,
        helpers: Helpers,
        capturing: Capturing,
        runner: Runner,
    ) -> None:
        self._database, self._drivers, self._cache, self._images = database, drivers, cache, images
        self._helpers, self._capturing, self._runner = helpers, capturing, runner
        self._requests = KeyedLock()

    @asynccontextmanager
    async def _run(self, job: _Job, intent: Intent, image: Image, command: Command) -> AsyncIterator[Path]:
        caller, wanted = job.change.caller, job.request
        settings = wanted.model_dump(include={*Settings.model_fields, "backend"}, exclude_none=True)
        ttl = wanted.step_timeout or min(_STEP_TIMEOUT, job.fleet.tenants[caller.tenant].max_ttl)
        request = SandboxRequest(**settings, ttl=ttl)
        supplies = Supplies(image_digest=image.digest, arch=image.arch, serves="build")
        async with self._helpers.running(job.change, request, supplies, job.fleet, confirm=job.confirm) as live:
            if not job.has_run:  # from here on, a repeat could do something twice
                job.has_run = True
                await self._database.run(_begin, intent)
            with suppress(SandyardError, PlaneLostError):  # an earlier step may have removed it
                await live.plane.mkdir(Context("0", "/"), command.cwd or "/", 0o755)
            process, _ = await self._runner.start(Change(caller, new_id("req_")), live.record.id, command)
            decoder, tail = codecs.getincrementaldecoder("utf-8")("replace"), ""
            async with aclosing(self._runner.read(caller, process, 0, follow=True)) as items:
                async for item in items:
                    if isinstance(item, Chunk):
                        job.log.put_nowait(
                            text := "\n[some output is left out]\n" * bool(item.skipped) + decoder.decode(item.data)
                        )
                        tail = (tail + text)[-_QUOTED:]
                        while job.log.qsize() > _MOST_UNREAD:  # noqa: ASYNC110
                            await asyncio.sleep(0.01)
                    elif not item.ok:
                        raise _failed(item, tail)
            job.log.put_nowait("\n" * (tail[-1:] not in ("", "\n")))
            async with self._capturing.layer(caller, live.record.id, job.fleet) as layer:
                yield layer

    async def _build(self, job: _Job, intent: Intent, context: views.View) -> ImageInfo:
        caller, name, say = job.change.caller, Reference.parse(job.request.name), job.log.put_nowait
        applicant = Applicant.of(caller, job.fleet.tenants[caller.tenant])
        applicant.check_pin(job.request.backend)
        job.fleet.network.check_groups(job.request.allow or [])
        await self._images.check_new(job.change, intent, job.fleet, name)
        backend, capabilities = await self._images.target(job.fleet, job.request.backend)

        async def obtain(wanted: Reference) -> Image:
            applicant.check_image(wanted)
            return await self._images.obtain(
                caller.tenant, wanted, capabilities.arch, job.fleet, holds, lambda text: say(text + "\n")
            )

        with ExitStack() as holds:
            site = Site(
                caller.tenant, capabilities.arch, self._cache, holds, say, obtain, partial(self._run, job, intent)
            )
            image = await Build(job.request, context, site).image()
            await preparer(self._drivers.of(backend))(image)
            record = ImageRecord(caller.tenant, str(name), "built", image, time.time(), time.time())
            return await self._images.publish(intent, record, job.fleet)

    async def _once(self, job: _Job, intent: Intent, context: views.View) -> ImageInfo:
        def earlier(db: Connection) -> ImageInfo | None:
            if (operation := intent.earlier(db)) and operation.status != "done":
                if not operation.result and operation.node != self._database.node:
                    raise _under_way()
                raise error_from(ErrorInfo.model_validate(operation.result)) if operation.result else _cut_short()
            return lookup.replay(db, intent, ImageInfo)

        def fail(db: Connection, error: SandyardError) -> None:
            if (operation := intent.earlier(db)) and (operation.status, operation.node) == (
                "pending",
                self._database.node,
            ):
                intent.settle(db, "failed", error.after_acting().info().model_dump(mode="json"))

        async with self._requests((intent.tenant, intent.request_id)):
            if replay := await self._database.run(earlier):
                return replay
            try:
                with disk_errors():
                    info = await self._build(job, intent, context)
            except BaseException as error:
                await self._database.run(fail, error if isinstance(error, SandyardError) else _cut_short())
                raise
        await self._cache.collect()
        return info

    async def build(
        self, change: Change, body: AsyncIterable[bytes], fleet: Fleet, *, confirm: bool
    ) -> AsyncGenerator[str | ImageInfo]:
        """Yields its log, and last the image. It stops when nobody reads on."""

        def receive(stream: IO[bytes]) -> tuple[BuildRequest, views.View, str]:
            dockerfile.read((request := read_build_request(stream)).dockerfile)
            context = views.read_context(spool, room, stream)
            return request, context, views.digest_of([("", context.root)])

        room = await self._cache.room()
        with self._cache.blobs.scratch() as spool:
            with disk_errors():
                request, context, digest = await consume(body, receive)
            yield ""  # the answer begins, and with it the heartbeats
            job = _Job(change, request, fleet, confirm=confirm)
            task = asyncio.create_task(self._once(job, change.intent(KIND, request, digest), context))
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
            for each in operations.pending_of_kind(db, KIND, node):
                operations.settle(
                    db, each.tenant, each.request_id, "failed", _cut_short().info().model_dump(mode="json")
                )

        await self._database.run(fail)
