"""What callers do to images."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial

from sqlalchemy import Connection

from sandyard.backends import contract
from sandyard.backends.contract import BackendError, Driver, ExportableImages
from sandyard.backends.registry import Backend, Drivers
from sandyard.binaries import host_arch
from sandyard.images import deriving
from sandyard.images.blobs import measure
from sandyard.images.exporting import archive
from sandyard.images.manifests import digest_of
from sandyard.model.access import Caller
from sandyard.model.base import Page
from sandyard.model.capabilities import Capabilities
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError, invalid
from sandyard.model.image import Image, ImageError, ImageInfo, Progress, Reference
from sandyard.model.image_details import ImageDetails
from sandyard.model.storage import StorageLimits
from sandyard.server.control.admission.entitlements import Entitlements, refuse_any
from sandyard.server.control.admission.routing import ranked
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog import lookup
from sandyard.server.control.catalog.image_cache import ImageCache, Pull
from sandyard.server.control.catalog.image_origins import Origins
from sandyard.server.control.catalog.image_search import requester_of
from sandyard.server.control.catalog.registries import Requester
from sandyard.server.control.config import Fleet
from sandyard.server.control.emulation import NATIVE_BUILD_FAILED, can_emulate, native_or_emulated
from sandyard.server.control.errors import not_found, unsupported
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.store import images
from sandyard.server.store.database import Database
from sandyard.server.store.events import Decision
from sandyard.server.store.images import ImageRecord

_PROGRESS_INTERVAL = 0.1
_COLLECT_TIMEOUT = 5

Say = Callable[[str], object]  # takes a line for a log


async def keep_only(drivers: Drivers, fleet: Fleet, kept: list[Image]) -> None:
    """Have each backend remove all other images. One that is down or slow does so the next time."""

    async def tidy(driver: contract.Images) -> None:
        with suppress(BackendError, TimeoutError):
            await asyncio.wait_for(driver.keep_only_images(kept), _COLLECT_TIMEOUT)

    await asyncio.gather(*(tidy(driver.images) for driver in map(drivers.of, fleet.backends) if driver.images))


def _forget_steps(db: Connection, tenant: str) -> None:
    """Drop a tenant's cached build steps, except those that an image rests on."""
    needed = {name for record in images.visible(db, tenant) for name in record.image.chain()}
    for record in images.find(db, tenant=tenant, source="cached"):
        if not needed.issuperset(record.image.chain()):
            images.remove(db, record)


def _not_found(name: Reference) -> SandyardError:
    return not_found("image_not_found", f"there is no image {name}", "sandyard image list")


def _delete(db: Connection, context: RequestContext, name: Reference) -> list[ImageInfo]:
    if not (records := images.named(db, context.tenant, name)):
        raise _not_found(name)
    for record in records:
        images.remove(db, record)
    left = {record.image.digest for record in images.visible(db, context.tenant)}
    gone = {record.image.digest for record in records} - left
    for user in images.users(db):
        if user.tenant == context.tenant and user.image_digest in gone:
            hint = Hint(action="delete", command=f"sandyard delete {user.id}")
            raise SandyardError(ErrorCode.CONFLICT, "image_in_use", f"sandbox {user.id} uses {name}", hint=hint)
    for digest in gone:
        lookup.check_no_template(db, context.tenant, digest, "image", name)
    _forget_steps(db, context.tenant)
    deleted = [record.info() for record in records]
    context.record(db, result=[info.model_dump(mode="json") for info in deleted])
    return deleted


def check_portable(image: Image, name: object, done: str) -> None:
    """Raise unless the store has all of an image's files."""
    if image.at_provider:
        why = f"is kept by the provider of backend {image.at_provider.backend}"
    elif image.over:
        why = "lies on this host's own programs, as the template base does"
    else:
        return
    message = f"{name} {why}, so it cannot be {done}; start from an image instead"
    raise SandyardError(ErrorCode.UNSUPPORTED, "not_an_image", message)


def check_new_name(db: Connection, caller: Caller, fleet: Fleet, name: Reference) -> None:
    """Raise unless the caller may build or commit an image of this name. This leaves no event."""
    if name.digest:
        raise invalid(f"{name} has a digest; name a new image NAME or NAME:TAG")
    tenancy = fleet.tenants[caller.tenant]
    Entitlements.of(caller, tenancy).check_image(None)
    is_new = not any(record.source != "pulled" for record in images.named(db, caller.tenant, name))
    lookup.check_templates(db, tenancy, is_new)


class Images:
    """A pull or an import that is cut short changes nothing, so its request ID is recorded only at its end."""

    def __init__(self, database: Database, drivers: Drivers, cache: ImageCache) -> None:
        self._database = database
        self._drivers = drivers
        self._cache = cache
        self._origins = Origins(cache.registries)

    async def _first(
        self, caller: Caller, fleet: Fleet, pin: str | None, arch: str | None
    ) -> tuple[Backend, Capabilities] | None:
        """Return the best working backend that runs the store's images, and serves this tenant."""
        closed = Entitlements.of(caller, fleet.tenants[caller.tenant]).closed()
        for backend in (backend for _, backend in ranked(fleet.backends, pin) if backend.name not in closed):
            found = await self._drivers.capabilities(backend)
            if found.images and found.stored_images and not found.problem and arch in (None, found.arch):
                return backend, found
        return None

    async def target(self, caller: Caller, fleet: Fleet, pin: str | None = None) -> tuple[Backend, Capabilities]:
        """Return the backend that a build or a template is made for."""
        if pin:
            refuse_any(Entitlements.of(caller, fleet.tenants[caller.tenant]).shut_out(pin))
        if found := await self._first(caller, fleet, pin, None):
            return found
        raise unsupported("no_capability", "no backend can run images now")

    async def _added(
        self,
        caller: Caller,
        fleet: Fleet,
        arch: str | None,
        add: Callable[[str, Driver | None], Awaitable[ImageRecord]],
    ) -> ImageRecord:
        """Add an image for the backend that a plain request for it would get, if any."""
        if not (found := await self._first(caller, fleet, None, arch)):
            return await add(arch or host_arch(), None)
        driver = self._drivers.of(found[0])
        return await native_or_emulated(None if arch else driver, found[1].arch, lambda each: add(each, driver))

    async def _admit(self, context: RequestContext, fleet: Fleet, name: Reference | None) -> None:
        entitlements = Entitlements.of(context.caller, fleet.tenants[context.tenant])
        admission = Admission(context)

        def decide(db: Connection) -> None:
            entitlements.check_image(name)
            if rules := [rule for rule in entitlements.in_force().split(", ") if rule.endswith(".images")]:
                admission.note(db, Decision("allowed", ", ".join(rules)), f"{context.kind} {name or ''}".strip())

        await admission.run(decide)

    async def pull(
        self, context: RequestContext, name: Reference, arch: str | None, fleet: Fleet
    ) -> AsyncGenerator[Progress | ImageInfo]:
        """Yield the pull's progress, and last the image."""
        await self._admit(context, fleet, name)
        who = requester_of(context.tenant, name, fleet)
        pulls: list[Pull] = []

        async def add(arch: str, driver: Driver | None) -> ImageRecord:
            with self._cache.pulling(who, name, arch, driver) as pull:
                pulls.append(pull)
                return await asyncio.shield(pull.task)

        adding = asyncio.create_task(self._added(context.caller, fleet, arch, add))
        shown = None
        try:
            while not adding.done():
                progress = pulls[-1].progress if pulls else Progress(phase="resolving")
                if progress != shown:
                    shown = progress
                    yield progress
                await asyncio.wait([adding], timeout=_PROGRESS_INTERVAL)
            yield await self._database.run(context.finish, adding.result().info())
        finally:
            adding.cancel()

    async def add_archive(
        self,
        context: RequestContext,
        pieces: AsyncIterable[bytes],
        name: Reference | None,
        arch: str | None,
        fleet: Fleet,
    ) -> ImageInfo:
        admit = partial(lookup.check_templates, tenancy=fleet.tenants[context.tenant])
        await self._admit(context, fleet, None)
        async with (
            self._cache.quota.reserve(context.tenant) as reservation,
            self._cache.received(pieces, name, reservation) as path,
        ):
            with path.open("rb") as file:
                context.identify(name and str(name), arch, await measure(file))
            await context.claim()
            try:
                add = partial(self._cache.add_archive, reservation, path, name, admit=admit)
                record = await self._added(context.caller, fleet, arch, add)
            except RefusalError as refusal:
                await self._database.run(Admission(context).note_refusal, refusal)
                raise
            return await self._database.run(context.finish, record.info())

    async def copy_from_backend(
        self, tenant: str, exporter: ExportableImages, own: str, arch: str, holds: ExitStack
    ) -> Image:
        """Copy one of a backend's own images into the store, unless it is there."""
        name = Reference("backend.invalid", own.rpartition(":")[2], "1", None)
        while not (image := await self._cache.take_first(holds, tenant=tenant, name=str(name), source="cached")):
            try:
                async with (
                    self._cache.quota.reserve(tenant) as reservation,
                    aclosing(exporter.export_image(own)) as pieces,
                    self._cache.received(pieces, None, reservation) as path,
                ):
                    await self._cache.add_archive(reservation, path, name, arch, None, None, "cached")
            except BackendError as error:
                raise error.as_refusal() from None
        return image

    async def _in_backends(
        self, who: Requester, name: Reference, fleet: Fleet, arch: str | None
    ) -> tuple[ExportableImages, Image] | None:
        for _, backend in ranked(fleet.backends, None) if who.as_server else ():
            if isinstance(driver := self._drivers.of(backend).images, ExportableImages):
                with suppress(BackendError, TimeoutError):
                    own = await asyncio.wait_for(driver.own_image(str(name)), 3)
                    if own and (not arch or own.arch in (arch, "")):
                        return driver, own
        return None

    async def obtain(self, tenant: str, name: Reference, arch: str, fleet: Fleet, holds: ExitStack, say: Say) -> Image:
        """Get an image from the store, from a backend's own images, or from its registry."""
        who = requester_of(tenant, name, fleet)
        while not (image := await self._cache.take(tenant, name, arch, holds)):
            if found := await self._in_backends(who, name, fleet, arch):
                return await self.copy_from_backend(tenant, found[0], found[1].config_digest, arch, holds)
            found = await self._in_backends(who, name, fleet, None)
            if found and await self._origins.was_built_in(found[0], who, str(name)):
                message = f"image {name}: it was built for {found[1].arch}, and {arch} is needed"
                raise ImageError("wrong_architecture", message)
            say(f"pulling {name}")
            with self._cache.pulling(who, name, arch, None) as pull:
                await asyncio.shield(pull.task)
        return image

    async def obtain_for(
        self, backend: Backend, tenant: str, name: Reference, fleet: Fleet, holds: ExitStack, say: Say
    ) -> Image:
        """Obtain an image in the backend's own architecture, or else in one that it emulates."""
        driver = self._drivers.of(backend)
        native = (await self._drivers.capabilities(backend)).arch
        try:
            obtain = partial(self.obtain, tenant, name, fleet=fleet, holds=holds, say=say)
            return await native_or_emulated(driver, native, obtain)
        except ImageError as error:
            if error.cause in NATIVE_BUILD_FAILED:
                raise
            for record in await self._database.run(images.named, tenant, name):  # its registry may be out of reach
                if record.image.arch != native and await can_emulate(driver, record.image.arch):
                    return await self.obtain(tenant, name, record.image.arch, fleet, holds, say)
            raise

    async def obtain_for_template(
        self, caller: Caller, name: Reference, fleet: Fleet, holds: ExitStack, say: Say
    ) -> Image:
        """Obtain an image for the best backend, unless a provider keeps it, which settles the backend."""
        for record in await self._database.run(images.named, caller.tenant, name):
            if record.image.at_provider:
                return await self.obtain(caller.tenant, name, record.image.arch, fleet, holds, say)
        backend, _ = await self.target(caller, fleet)
        return await self.obtain_for(backend, caller.tenant, name, fleet, holds, say)

    async def digest_now(self, tenant: str, name: Reference, fleet: Fleet) -> str | None:
        """Return the digest that `obtain` would get, if that is quick to find and can be pulled by digest."""
        for record in await self._database.run(images.named, tenant, name):
            return record.image.digest
        who = requester_of(tenant, name, fleet)
        if found := await self._in_backends(who, name, fleet, host_arch()):
            built = await self._origins.was_built_in(found[0], who, str(name))
            return None if built else found[1].digest
        with suppress(ImageError, TimeoutError):
            async with asyncio.timeout(10), self._cache.registries.open(who, name) as registry:
                return digest_of(await registry.manifest(None))
        return None

    async def check_new(self, context: RequestContext, fleet: Fleet, name: Reference) -> None:
        """Admit an image that is to be built or committed, before any work is done."""
        await self._admit(context, fleet, None)
        await Admission(context).run(check_new_name, context.caller, fleet, name)

    async def publish(
        self, context: RequestContext, record: ImageRecord, limits: StorageLimits, fleet: Fleet
    ) -> ImageInfo:
        """Record an image and its request's result in one transaction."""

        def admit(db: Connection) -> None:
            lookup.check_templates(db, fleet.tenants[context.tenant])
            context.finish(db, record.info())

        await self._cache.keep(record, limits, admit)
        return record.info()

    async def _take(
        self, caller: Caller, name: Reference, arch: str | None, holds: ExitStack
    ) -> tuple[ImageRecord, Image]:
        """Hold a stored image: with no `arch`, this host's, or else any."""
        records = await self._database.run(images.named, caller.tenant, name)
        records.sort(key=lambda record: record.image.arch != host_arch())
        wanted = next((record for record in records if arch in (None, record.image.arch)), None)
        if not (wanted and (image := await self._cache.take(caller.tenant, name, wanted.image.arch, holds))):
            raise _not_found(name)
        return wanted, image

    async def inspect(self, caller: Caller, name: Reference, arch: str | None) -> ImageDetails:
        with ExitStack() as holds:
            record, image = await self._take(caller, name, arch, holds)
            config = (
                {} if image.at_provider else await asyncio.to_thread(deriving.settings_of, image, self._cache.blobs)
            )
        return ImageDetails.of(replace(record, image=image).info(), image, config)

    async def export(self, caller: Caller, name: Reference, arch: str | None) -> AsyncGenerator[bytes]:
        with ExitStack() as holds:
            wanted, image = await self._take(caller, name, arch, holds)
            check_portable(image, name, "exported")
            stored = Reference.parse(wanted.name)
            tag = None if stored.digest else str(stored)
            async with aclosing(archive(image, tag, self._cache.blobs.folder)) as pieces:
                async for piece in pieces:
                    yield piece

    async def search(self, caller: Caller) -> Page[ImageInfo]:
        records = await self._database.run(images.visible, caller.tenant)
        return Page[ImageInfo](items=[record.info() for record in records])

    async def delete(self, context: RequestContext, name: Reference) -> Page[ImageInfo]:
        deleted = await self._database.run(_delete, context, name)
        await self._cache.collect()
        return Page[ImageInfo](items=deleted)
