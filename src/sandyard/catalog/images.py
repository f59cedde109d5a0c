"""What callers do to images."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import ExitStack, aclosing, suppress

from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant
from sandyard.admission.routing import ranked
from sandyard.backends.contract import BackendError, LendsImages, RunsImages
from sandyard.backends.registry import Backend, Drivers
from sandyard.binaries import host_arch
from sandyard.catalog import lookup
from sandyard.concurrency import KeyedLock
from sandyard.images.blobs import measure
from sandyard.images.cache import ImageCache, Prepare
from sandyard.images.exporting import archive
from sandyard.images.manifests import digest_of
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.requests import Change, Intent
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.sourcing import preparer
from sandyard.model.access import Caller
from sandyard.model.base import Page
from sandyard.model.capabilities import Capabilities
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError, invalid
from sandyard.model.image import Image, ImageError, ImageInfo, Progress, Reference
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


def _forget_steps(db: Connection, tenant: str) -> None:
    """Those of builds, but for the ones that an image rests on."""
    needed = {name for record in images.visible(db, tenant) for name in record.image.chain()}
    for record in images.find(db, tenant=tenant, source="cached"):
        if not needed.issuperset(record.image.chain()):
            images.remove(db, record)


def _not_found(name: Reference) -> SandyardError:
    hint = Hint(action="list", command="sandyard image list")
    return SandyardError(ErrorCode.NOT_FOUND, "image_not_found", f"there is no image {name}", hint=hint)


def _delete(db: Connection, intent: Intent, name: Reference) -> list[ImageInfo]:
    if (earlier := intent.earlier(db)) and isinstance(earlier.result, list):
        return [ImageInfo.model_validate(item).model_copy(update={"replayed": True}) for item in earlier.result]
    if not (records := images.named(db, intent.tenant, name)):
        raise _not_found(name)
    for record in records:
        images.remove(db, record)
    left = {record.image.digest for record in images.visible(db, intent.tenant)}
    gone = {record.image.digest for record in records} - left
    for user in images.users(db):
        if user.tenant == intent.tenant and user.image_digest in gone:
            hint = Hint(action="delete", command=f"sandyard delete {user.id}")
            raise SandyardError(ErrorCode.CONFLICT, "image_in_use", f"sandbox {user.id} uses {name}", hint=hint)
    for digest in gone:
        lookup.check_no_template(db, intent.tenant, digest, "image", name)
    _forget_steps(db, intent.tenant)
    deleted = [record.info() for record in records]
    intent.record(db, None, "done", result=[info.model_dump(mode="json") for info in deleted])
    return deleted


def on_base(name: object, done: str) -> SandyardError:
    message = f"{name} lies on this host's own programs, as the template base does, so it cannot be {done}"
    return SandyardError(ErrorCode.UNSUPPORTED, "not_an_image", f"{message}; start from an image instead")


class Images:
    """A pull or an import that is cut short changes nothing, so its request ID is recorded only at its end."""

    def __init__(self, database: Database, drivers: Drivers, cache: ImageCache) -> None:
        self._database = database
        self._drivers = drivers
        self._cache = cache
        self._requests = KeyedLock()

    async def _first(self, fleet: Fleet, pin: str | None, arch: str | None) -> tuple[Backend, Capabilities] | None:
        """Of the backends that run the store's images."""
        for _, backend in ranked(fleet.backends, pin):
            found = await self._drivers.capabilities(backend)
            if found.images and found.stored_images and not found.problem and arch in (None, found.arch):
                return backend, found
        return None

    async def target(self, fleet: Fleet, pin: str | None = None) -> tuple[Backend, Capabilities]:
        """The backend that a build or a template is made for."""
        if found := await self._first(fleet, pin, None):
            return found
        hint = Hint(action="list", command="sandyard backends")
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", "no backend can run images now", hint=hint)

    async def _preparation(self, fleet: Fleet, arch: str | None) -> tuple[str, Prepare]:
        """For the backend that a plain request for the image would get, if any, with its architecture."""
        if found := await self._first(fleet, None, arch):
            return found[1].arch, preparer(self._drivers.of(found[0]))
        return arch or host_arch(), _nothing

    async def _done(self, intent: Intent, record: ImageRecord) -> ImageInfo:
        """Another server may have had the same request meanwhile."""
        return await self._database.run(
            lambda db: lookup.replay(db, intent, ImageInfo) or lookup.done(db, intent, record.info())
        )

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
            if replay := await self._database.run(lookup.replay, intent, ImageInfo):
                yield replay
                return
            await self._admit(change, intent, fleet, name)
            with self._cache.pulling(
                intent.tenant, name, *await self._preparation(fleet, arch), fleet.origin.environment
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
            lookup.check_templates(db, fleet.tenants[change.caller.tenant])

        await self._admit(change, change.intent("image import"), fleet, None)
        async with self._cache.received(pieces, name) as path:
            with path.open("rb") as file:
                intent = change.intent("image import", name and str(name), arch, await measure(file, 1 << 62))
            async with self._requests((intent.tenant, intent.request_id)):
                if replay := await self._database.run(lookup.replay, intent, ImageInfo):
                    return replay
                try:
                    record = await self._cache.add_archive(
                        intent.tenant, path, name, *await self._preparation(fleet, arch), admit
                    )
                except RefusalError as refusal:
                    await self._database.run(Admission(change, intent).note_refusal, refusal)
                    raise
                return await self._done(intent, record)

    async def borrow(self, tenant: str, lender: LendsImages, own: str, arch: str, holds: ExitStack) -> Image:
        """Copies one of a backend's own images into the store, unless it is there."""
        name = Reference("backend.invalid", own.rpartition(":")[2], "1", None)
        while not (image := await self._cache.take_first(holds, tenant=tenant, name=str(name), source="cached")):
            try:
                async with aclosing(lender.lend_image(own)) as pieces, self._cache.received(pieces, None) as path:
                    await self._cache.add_archive(tenant, path, name, arch, _nothing, None, "cached")
            except BackendError as error:
                raise error.as_refusal() from None
        return image

    async def _in_backends(self, name: Reference, fleet: Fleet, arch: str) -> tuple[LendsImages, Image] | None:
        for _, backend in ranked(fleet.backends, None):
            if isinstance(driver := self._drivers.of(backend), LendsImages):
                with suppress(BackendError, TimeoutError):
                    if (own := await asyncio.wait_for(driver.own_image(str(name)), 3)) and own.arch in (arch, ""):
                        return driver, own
        return None

    async def obtain(
        self, tenant: str, name: Reference, arch: str, fleet: Fleet, holds: ExitStack, say: Callable[[str], object]
    ) -> Image:
        """From the store, a backend's own images, or its registry."""
        while not (image := await self._cache.take(tenant, name, arch, holds)):
            if found := await self._in_backends(name, fleet, arch):
                return await self.borrow(tenant, found[0], found[1].config_digest, arch, holds)
            say(f"pulling {name}")
            with self._cache.pulling(tenant, name, arch, _nothing, fleet.origin.environment) as pull:
                await asyncio.shield(pull.task)
        return image

    async def digest_now(self, tenant: str, name: Reference, fleet: Fleet) -> str | None:
        """What `obtain` would take the name for, if that can be found out quickly and be asked for by digest."""
        for record in await self._database.run(images.named, tenant, name):
            return record.image.digest
        if found := await self._in_backends(name, fleet, host_arch()):
            return None if found[1].digest == found[1].config_digest else found[1].digest
        with suppress(ImageError, TimeoutError):
            async with asyncio.timeout(10), aclosing(self._cache.registry(name, fleet.origin.environment)) as registry:
                return digest_of(await registry.manifest(None))
        return None

    async def check_new(self, change: Change, intent: Intent, fleet: Fleet, name: Reference) -> None:
        """For one that is to be made here, before any work is done."""
        if name.digest:
            raise invalid(f"{name} has a digest; name a new image NAME or NAME:TAG")
        await self._admit(change, intent, fleet, None)

        def check(db: Connection) -> None:
            is_new = not any(record.source != "pulled" for record in images.named(db, intent.tenant, name))
            lookup.check_templates(db, fleet.tenants[intent.tenant], is_new)

        await Admission(change, intent).run(self._database, check)

    async def publish(self, intent: Intent, record: ImageRecord, fleet: Fleet) -> ImageInfo:
        """The image and its request's receipt are written together."""

        def admit(db: Connection) -> None:
            lookup.check_templates(db, fleet.tenants[intent.tenant])
            intent.release(db)
            lookup.done(db, intent, record.info())

        await self._cache.keep(record, admit)
        return record.info()

    async def export(self, caller: Caller, name: Reference, arch: str | None) -> AsyncGenerator[bytes]:
        records = await self._database.run(images.named, caller.tenant, name)
        records.sort(key=lambda record: record.image.arch != host_arch())
        wanted = next((record for record in records if arch in (None, record.image.arch)), None)
        with ExitStack() as holds:
            if not (wanted and (image := await self._cache.take(caller.tenant, name, wanted.image.arch, holds))):
                raise _not_found(name)
            if image.over:
                raise on_base(name, "exported")
            tag = None if (stored := Reference.parse(wanted.name)).digest else str(stored)
            async with aclosing(archive(image, tag, self._cache.blobs.folder)) as pieces:
                async for piece in pieces:
                    yield piece

    async def search(self, caller: Caller) -> Page[ImageInfo]:
        records = await self._database.run(images.visible, caller.tenant)
        return Page[ImageInfo](items=[record.info() for record in records])

    async def delete(self, change: Change, name: Reference) -> Page[ImageInfo]:
        deleted = await self._database.run(_delete, change.intent("image delete", str(name)), name)
        await self._cache.collect()
        return Page[ImageInfo](items=deleted)
