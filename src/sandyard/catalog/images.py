"""What callers do to images."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress

from sqlalchemy import Connection

from sandyard.admission import quota
from sandyard.admission.applicant import Applicant
from sandyard.admission.routing import ranked
from sandyard.backends.contract import BackendError, RunsImages
from sandyard.backends.registry import Drivers
from sandyard.binaries import host_arch
from sandyard.concurrency import KeyedLock
from sandyard.images.blobs import measure
from sandyard.images.cache import ImageCache, Prepare
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.provisioning import preparer
from sandyard.lifecycle.requests import Change, Intent
from sandyard.lifecycle.router import Fleet
from sandyard.model.access import Caller
from sandyard.model.base import Page
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError
from sandyard.model.image import Image, ImageInfo, Progress, Reference
from sandyard.store import images
from sandyard.store.database import Database
from sandyard.store.events import Decision
from sandyard.store.images import ImageRecord

_PROGRESS_INTERVAL = 0.1
_COLLECT_PATIENCE = 5


async def _nothing(_: Image) -> None:
    pass


async def keep_only(drivers: Drivers, fleet: Fleet, kept: list[Image]) -> None:
    """A backend that is down or slow is tidied the next time."""

    async def tidy(driver: RunsImages) -> None:
        with suppress(BackendError, TimeoutError):
            await asyncio.wait_for(driver.keep_only_images(kept), _COLLECT_PATIENCE)

    await asyncio.gather(
        *(tidy(driver) for driver in map(drivers.of, fleet.backends) if isinstance(driver, RunsImages))
    )


def _delete(db: Connection, intent: Intent, name: Reference) -> list[ImageInfo]:
    if (earlier := intent.earlier(db)) and isinstance(earlier.result, list):
        return [ImageInfo.model_validate(item).model_copy(update={"replayed": True}) for item in earlier.result]
    if not (records := images.named(db, intent.tenant, name)):
        hint = Hint(action="list", command="sandyard image list")
        raise SandyardError(ErrorCode.NOT_FOUND, "image_not_found", f"there is no image {name}", hint=hint)
    for record in records:
        images.remove(db, record)
    left = {record.image.digest for record in images.everything(db, intent.tenant)}
    gone = {record.image.digest for record in records} - left
    for user in images.users(db):
        if user.tenant == intent.tenant and user.image_digest in gone:
            hint = Hint(action="delete", command=f"sandyard delete {user.id}")
            raise SandyardError(ErrorCode.CONFLICT, "image_in_use", f"sandbox {user.id} uses {name}", hint=hint)
    deleted = [record.info() for record in records]
    intent.record(db, None, "done", result=[info.model_dump(mode="json") for info in deleted])
    return deleted


class Images:
    """A pull or an import that is cut short changes nothing, so its request ID is recorded only at its end."""

    def __init__(self, database: Database, drivers: Drivers, cache: ImageCache) -> None:
        self._database = database
        self._drivers = drivers
        self._cache = cache
        self._requests = KeyedLock()

    async def _target(self, fleet: Fleet, arch: str | None) -> tuple[str, Prepare]:
        """The backend that a plain request for the image would get."""
        for _, backend in ranked(fleet.backends, None):
            capabilities = await self._drivers.capabilities(backend)
            if capabilities.images and not capabilities.problem and arch in (None, capabilities.arch):
                return capabilities.arch, preparer(self._drivers.of(backend))
        return arch or host_arch(), _nothing

    async def _replay(self, intent: Intent) -> ImageInfo | None:
        earlier = await self._database.run(intent.earlier)
        return ImageInfo.model_validate(earlier.result).model_copy(update={"replayed": True}) if earlier else None

    async def _done(self, intent: Intent, record: ImageRecord) -> ImageInfo:
        await self._database.run(intent.record, None, "done", result=record.info().model_dump(mode="json"))
        return record.info()

    async def _admit(self, change: Change, intent: Intent, fleet: Fleet, name: Reference | None) -> None:
        applicant = Applicant.of(change.caller, fleet.tenants[intent.tenant])
        admission = Admission(change, intent)

        def decide(db: Connection) -> None:
            applicant.check_image(name)
            if rules := [rule for rule in applicant.in_force().split(", ") if rule.endswith(".images")]:
                admission.note(db, Decision("allowed", ", ".join(rules)), f"{intent.kind} {name or ''}".strip())

        await admission.run(self._database, decide)

    async def pull(
        self, change: Change, name: Reference, arch: str | None, fleet: Fleet
    ) -> AsyncGenerator[Progress | ImageInfo]:
        """Yields progress, and last the image."""
        intent = change.intent("image pull", str(name), arch)
        async with self._requests((intent.tenant, intent.request_id)):
            if replay := await self._replay(intent):
                yield replay
                return
            await self._admit(change, intent, fleet, name)
            with self._cache.pulling(
                intent.tenant, name, *await self._target(fleet, arch), fleet.origin.environment
            ) as pull:
                shown = None
                while not pull.task.done():
                    if pull.progress != shown:
                        yield (shown := pull.progress)
                    await asyncio.wait([pull.task], timeout=_PROGRESS_INTERVAL)
                yield await self._done(intent, pull.task.result())

    async def add_archive(
        self, change: Change, pieces: AsyncIterable[bytes], name: Reference | None, arch: str | None, fleet: Fleet
    ) -> ImageInfo:
        def admit(db: Connection) -> None:
            quota.check_templates(fleet.tenants[change.caller.tenant], images.count_imported(db, change.caller.tenant))

        await self._admit(change, change.intent("image import"), fleet, None)
        async with self._cache.received(pieces, name) as path:
            with path.open("rb") as file:
                intent = change.intent("image import", name and str(name), arch, await measure(file, 1 << 62))
            async with self._requests((intent.tenant, intent.request_id)):
                if replay := await self._replay(intent):
                    return replay
                try:
                    record = await self._cache.add_archive(
                        intent.tenant, path, name, *await self._target(fleet, arch), admit
                    )
                except RefusalError as refusal:
                    await self._database.run(Admission(change, intent).note_refusal, refusal)
                    raise
                return await self._done(intent, record)

    async def search(self, caller: Caller) -> Page[ImageInfo]:
        records = await self._database.run(images.everything, caller.tenant)
        return Page[ImageInfo](items=[record.info() for record in records])

    async def delete(self, change: Change, name: Reference) -> Page[ImageInfo]:
        deleted = await self._database.run(_delete, change.intent("image delete", str(name)), name)
        await self._cache.collect()
        return Page[ImageInfo](items=deleted)
