"""The images that this installation has: pulled once however many ask, and kept within each tenant's room."""

import asyncio
import errno
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Collection, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, Driver
from sandyard.concurrency import Tasks
from sandyard.images.archives import decompressed, opener_of
from sandyard.images.blobs import Blobs, Source, measure
from sandyard.images.fetching import ImageFetch
from sandyard.images.importing import Archive
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Image, ImageError, Progress, Reference
from sandyard.model.sandbox import FailureCategory
from sandyard.model.storage import Reservation, StorageLimits, Stored
from sandyard.server.control.catalog.provider_images import ProviderImageStore
from sandyard.server.control.catalog.registries import Registries, Requester
from sandyard.server.control.catalog.storage_quota import StorageQuota
from sandyard.server.store import images, storage
from sandyard.server.store.database import Database
from sandyard.server.store.images import ImageRecord

# Has the last word in the transaction that adds an image.
Admit = Callable[[Connection], None]


@dataclass
class Pull:
    task: asyncio.Task[ImageRecord] = field(init=False)
    progress: Progress = field(default_factory=lambda: Progress(phase="resolving"))
    waiting: int = 0


async def prepare(driver: Driver | None, image: Image) -> None:
    """Unpack an image on a backend, which proves it sound. One that is down is passed over, and `create` reports it."""
    try:
        if driver and driver.images and not image.at_provider:
            await driver.images.prepare_image(image)
    except BackendError as error:
        if error.failure.category == FailureCategory.IMAGE_FAILURE:
            raise ImageError("corrupt", str(error), str(error.failure.native)) from error


def _blobs_of(image: Image) -> list[str]:
    return [] if image.at_provider else [image.config_digest, *(layer.digest for layer in image.layers)]


def _evict(db: Connection, limits: StorageLimits, held: Collection[str], stored: Stored | None = None) -> None:
    """Drop the tenant's own pulled and cached images, least lately used first, until the rest fits."""
    stored = stored or storage.stored(db, limits.tenant)
    if sum(stored.image_parts.values()) <= (maximum := limits.for_images(stored)):
        return
    kept, busy = images.find(db, tenant=limits.tenant), {*held, *images.in_use(db, limits.tenant)}
    for old in sorted(kept, key=lambda record: record.used_at):
        if storage.size_of(kept) <= maximum:
            break
        if storage.can_be_dropped(old, busy):
            images.remove(db, old)
            kept.remove(old)


def _add_record(db: Connection, new: ImageRecord, limits: StorageLimits, held: set[str]) -> None:
    """Record an image, and evict others to make room. The digests in `held`, the new one among them, must stay."""
    before = storage.stored(db, new.tenant, held)
    for old in images.find(db, tenant=new.tenant, name=new.name, arch=new.image.arch):
        images.remove(db, old)
        # A snapshot of a sandbox that runs the old one would need its layers.
        if old.image.digest in images.in_use(db, new.tenant) - {new.image.digest}:
            name = f"held/{old.image.digest}"
            images.remove_named(db, old.tenant, name)
            images.add(db, replace(old, name=name, source="held"))
    images.add(db, new)
    after = storage.stored(db, new.tenant, held)
    added = after.images + after.snapshots - before.images - before.snapshots
    if added > 0 and (shortage := limits.shortage(before, added, is_image=True)):
        raise shortage.as_image_error()
    _evict(db, limits, held, after)


def _put_record(db: Connection, new: ImageRecord, limits: StorageLimits, held: set[str], admit: Admit | None) -> None:
    same = images.find(db, tenant=new.tenant, name=new.name, arch=new.image.arch, source=new.source)
    if same and same[0].image == new.image:  # it takes no more room, so nothing need be added up
        images.remove(db, same[0])
        images.add(db, new)
    else:
        _add_record(db, new, limits, held)
    if admit:
        admit(db)


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ImageError("no_room", "the state folder's disk is full; free some room") from error


@contextmanager
def _about(name: object) -> Iterator[None]:
    try:
        with disk_errors():
            yield
    except ImageError as error:
        error.message = f"image {name}: {error.message}" if name else f"the image: {error.message}"
        raise


@dataclass
class ImageCache:
    _database: Database
    blobs: Blobs
    registries: Registries
    quota: StorageQuota
    at_providers: ProviderImageStore
    _peers: Source | None
    _on_collect: Callable[[list[Image]], Awaitable[None]]
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._pulls: dict[tuple[Requester, Reference, str], Pull] = {}
        self._held: list[tuple[str, Image]] = []  # each with its tenant
        self._changing = asyncio.Lock()  # so that nothing is collected between being found and being held
        self._collecting = asyncio.Lock()  # so that nothing new is unpacked while backends remove what is not wanted

    def _hold(self, tenant: str, image: Image, holds: ExitStack) -> None:
        self._held.append((tenant, image))
        holds.callback(self._held.remove, (tenant, image))
        if image.at_provider:
            self.at_providers.hold(image.at_provider.key, holds)

    def _held_by(self, tenant: str) -> dict[str, Image]:
        return {image.digest: image for holder, image in self._held if holder == tenant}

    async def _with_all_blobs(self, image: Image, source: images.Source | None) -> Image | None:
        """Fetch the blobs that only other servers have. Return None if that fails and the image can be had again."""
        try:
            with disk_errors():
                if self._peers:
                    for digest in _blobs_of(image):
                        await self.blobs.restore(self._peers, digest)
        except ImageError:
            if source not in ("pulled", "cached"):
                raise
            return None
        return image

    async def take(self, tenant: str, name: Reference, arch: str, holds: ExitStack) -> Image | None:
        """Return an image that is in the store, and keep it there until `holds` is closed."""
        async with self._changing:
            records = await self._database.run(images.named, tenant, name)
            if found := next((record for record in records if record.image.arch == arch), None):
                self._hold(tenant, found.image, holds)
        if found:
            return await self._with_all_blobs(found.image, found.source)
        if other := next((record for record in records if record.source != "pulled"), None):
            message = f"image {name}: it was {other.source} for {other.image.arch}, and {arch} is needed"
            raise ImageError("wrong_architecture", message)
        return None

    async def take_first(self, holds: ExitStack, tenant: str, **wanted: str) -> Image | None:
        """Do as `take`, but match any columns. A digest also finds an image that is only held."""
        async with self._changing:
            image, source = self._held_by(tenant).get(wanted.get("digest", "")), None
            if not image:
                if not (found := await self._database.run(images.find, tenant=tenant, **wanted)):
                    return None
                image, source = found[0].image, found[0].source
            self._hold(tenant, image, holds)
        return await self._with_all_blobs(image, source)

    async def hold(self, tenant: str, image: Image, holds: ExitStack) -> Image:
        """Keep a new image, whose blobs are held already, until `holds` is closed."""
        async with self._collecting:
            self._hold(tenant, image, holds)
        return image

    async def keep(self, record: ImageRecord, limits: StorageLimits, admit: Admit | None = None) -> None:
        """Record an image, or raise `ImageError` if its tenant has no room for it."""
        async with self._changing:
            held = {record.image.digest, *self._held_by(record.tenant)}
            await self._database.run(_put_record, record, limits, held, admit)

    async def trim(self, tenant: str) -> None:
        """Give back the room that the tenant's datasets and volumes have taken from its cache."""
        limits, _ = await self.quota.limits_and_usage(tenant)
        async with self._changing:
            await self._database.run(_evict, limits, {*self._held_by(tenant)})
        await self.collect()

    async def collect(self) -> None:
        """Remove the blobs and layers that no image needs."""
        async with self._collecting:
            async with self._changing:
                await self._database.run(images.forget_held)
                rooms = {}
                for tenant in self.blobs.tenants_with_remains():
                    limits, stored = await self.quota.limits_and_usage(tenant)
                    rooms[tenant] = limits.for_images(stored) - sum(stored.image_parts.values())
                kept = [record.image for record in await self._database.run(images.find)]
                kept += [image for _, image in self._held]
                self.blobs.remove_all_but({digest for image in kept for digest in _blobs_of(image)}, rooms)
            await self._on_collect([image for image in kept if not image.at_provider])
        await self.at_providers.tidy()

    async def _add(
        self,
        source: Source,
        reservation: Reservation,
        name: Reference,
        arch: str,
        origin: images.Source,
        driver: Driver | None,
        on_progress: Callable[[Progress], None],
        admit: Admit | None = None,
    ) -> ImageRecord:
        tenant = reservation.limits.tenant
        stored = await self._database.run(images.find)
        own = [record for record in stored if record.tenant == tenant]
        replaced = [record for record in own if (record.name, record.image.arch) == (str(name), arch)]
        if origin == "pulled" and any(record.source != "pulled" for record in replaced):
            message = f"{name} was imported or made here, and could not be had again; delete it first"
            raise SandyardError(ErrorCode.CONFLICT, "image_imported", message)
        known = {layer.digest: layer for record in stored for layer in record.image.layers}
        owned = {digest for record in own for digest in _blobs_of(record.image)}
        fetching = ImageFetch(source, self.blobs, owned, known, reservation, on_progress)
        try:
            with _about(name), ExitStack() as holds:
                image = await fetching.image(name.digest, arch, holds)
                await self.hold(tenant, image, holds)
                size = images.size_of([image])
                on_progress(Progress(phase="unpacking", done=size, total=size))
                await prepare(driver, image)
                record = ImageRecord(tenant, str(name), origin, image)
                await self.keep(record, reservation.limits, admit)
        except SandyardError as error:
            self.blobs.note_unfinished(tenant, fetching.digests, worth_keeping=error.retryable)
            await self.collect()
            raise
        except asyncio.CancelledError:
            self.blobs.note_unfinished(tenant, fetching.digests, worth_keeping=origin == "pulled")
            self._tasks.spawn(self.collect())
            raise
        self.blobs.note_unfinished(tenant, fetching.digests, worth_keeping=False)
        await self.collect()
        return record

    @contextmanager
    def pulling(self, who: Requester, name: Reference, arch: str, driver: Driver | None) -> Iterator[Pull]:
        """Start a pull, or join the same tenant's. It stops when the last one who waits for it leaves."""

        async def run(pull: Pull) -> ImageRecord:
            async with self.quota.reserve(who.tenant) as reservation, self.registries.open(who, name) as registry:
                on_progress = partial(setattr, pull, "progress")
                return await self._add(registry, reservation, name, arch, "pulled", driver, on_progress)

        key = who, name, arch
        if not (pull := self._pulls.get(key)) or pull.task.done():
            pull = self._pulls[key] = Pull()
            pull.task = self._tasks.spawn(run(pull), expected=SandyardError)
        pull.waiting += 1
        try:
            yield pull
        finally:
            pull.waiting -= 1
            if not pull.waiting:
                pull.task.cancel()
                if self._pulls.get(key) is pull:
                    del self._pulls[key]

    @asynccontextmanager
    async def received(
        self, pieces: AsyncIterable[bytes], name: Reference | None, reservation: Reservation
    ) -> AsyncIterator[Path]:
        """Yield an upload as a decompressed file."""
        with self.blobs.scratch() as sent, self.blobs.scratch() as plain:
            with _about(name):
                with sent.open("wb") as file:
                    async for piece in pieces:
                        reservation.grow_image(len(piece), whole=file.tell() + len(piece))
                        await asyncio.to_thread(file.write, piece)
                if opener_of(sent):
                    with decompressed(sent) as stream, plain.open("wb") as copy:
                        await measure(
                            stream, copy=copy, on_step=lambda size: reservation.grow_image(size, whole=copy.tell())
                        )
                    plain.replace(sent)
            yield sent

    async def add_archive(
        self,
        reservation: Reservation,
        path: Path,
        name: Reference | None,
        arch: str,
        driver: Driver | None,
        admit: Admit | None,
        origin: images.Source = "imported",
    ) -> ImageRecord:
        if name and name.digest:
            raise invalid(f"{name} has a digest; an imported image is named NAME or NAME:TAG")
        with ExitStack() as closing:
            archive = Archive(path, closing)
            with _about(name):
                name = await archive.open(name, arch)
            return await self._add(archive, reservation, name, arch, origin, driver, lambda _: None, admit)
