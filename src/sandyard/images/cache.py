"""The images that this installation has: pulled once however many ask, and kept within a size."""

import asyncio
import errno
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.images.archives import compression_of, decompressed
from sandyard.images.blobs import Blobs, Claim, Source, measure
from sandyard.images.fetching import Fetching
from sandyard.images.importing import Archive
from sandyard.model.base import Input
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Image, ImageError, Progress, Reference
from sandyard.model.units import GIB, Size, format_size
from sandyard.store import images
from sandyard.store.database import Database
from sandyard.store.images import ImageRecord

if TYPE_CHECKING:
    from sandyard.images.registry import Registry

# Gets an image ready on a backend, and so proves that it can be unpacked.
Prepare = Callable[[Image], Awaitable[None]]

# Has the last word in the transaction that adds an image.
Admit = Callable[[Connection], None]


class ImageSettings(Input):
    max_size: Size = 20 * GIB
    insecure_registries: list[str] = []


@dataclass
class Pull:
    task: asyncio.Task[ImageRecord] = field(init=False)
    progress: Progress = field(default_factory=lambda: Progress(phase="resolving"))
    waiting: int = 0


def _make_room(db: Connection, new: ImageRecord, most: int, held: set[str], admit: Admit | None) -> None:
    """Drops pulled and cached images, least lately used first. The others cannot be had again, so they stay."""
    in_use = images.in_use(db)
    for old in images.find(db, tenant=new.tenant, name=new.name, arch=new.image.arch):
        images.remove(db, old)
        if old.image.digest in in_use - {new.image.digest}:  # a snapshot of its sandbox would need its layers
            images.remove_named(db, old.tenant, name := f"held/{old.image.digest}")
            images.add(db, replace(old, name=name, source="held"))
    kept, busy = [*images.everything(db), new], held | in_use | {new.image.digest}
    for old in sorted(kept, key=lambda record: record.used_at):
        if images.size_of(record.image for record in kept) <= most:
            break
        if old.source in ("pulled", "cached", "held") and old.image.digest not in busy:
            images.remove(db, old)
            kept.remove(old)
    if (size := images.size_of(record.image for record in kept)) > most:
        sizes = (
            f"{format_size(size)} with those that were not pulled or are in use, and its limit is {format_size(most)}"
        )
        raise ImageError(
            "no_room", f"the cache would hold {sizes}; delete an image or a snapshot, or raise [images] max_size"
        )
    images.add(db, new)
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


class ImageCache:
    def __init__(
        self,
        database: Database,
        blobs: Blobs,
        settings: Callable[[], ImageSettings],
        on_collect: Callable[[list[Image]], Awaitable[None]],
    ) -> None:
        self._database = database
        self.blobs = blobs
        self.peers: Source | None = None
        self._settings = settings
        self._on_collect = on_collect
        self._tasks = Tasks()
        self._pulls: dict[tuple[str, Reference, str], Pull] = {}
        self._held: list[Image] = []
        self._changing = asyncio.Lock()  # so that nothing is collected between being found and being held
        self._collecting = asyncio.Lock()  # so that nothing new is unpacked while backends remove what is not wanted

    def _hold(self, image: Image, holds: ExitStack) -> None:
        self._held.append(image)
        holds.callback(self._held.remove, image)

    async def _whole(self, image: Image, source: images.Source | None) -> Image | None:
        """Gets the blobs that only other servers have. Without them, one that can be had again is not here."""
        try:
            with disk_errors():
                for digest in (image.config_digest, *(layer.digest for layer in image.layers)) if self.peers else ():
                    await self.blobs.restore(cast(Source, self.peers), digest)
        except ImageError:
            if source not in ("pulled", "cached"):
                raise
            return None
        return image

    async def take(self, tenant: str, name: Reference, arch: str, holds: ExitStack) -> Image | None:
        """An image that is here, and stays until `holds` is closed."""
        async with self._changing:
            records = await self._database.run(images.named, tenant, name)
            if found := next((record for record in records if record.image.arch == arch), None):
                self._hold(found.image, holds)
        if found:
            return await self._whole(found.image, found.source)
        if other := next((record for record in records if record.source != "pulled"), None):
            message = f"image {name}: it was {other.source} for {other.image.arch}, and {arch} is needed"
            raise ImageError("wrong_architecture", message)
        return None

    async def take_first(self, holds: ExitStack, **wanted: str) -> Image | None:
        """Like `take`, by any columns of its record. By its digest, also one that is only held."""
        async with self._changing:
            image, source = next((each for each in self._held if each.digest == wanted.get("digest")), None), None
            if not image:
                if not (found := await self._database.run(images.find, **wanted)):
                    return None
                image, source = found[0].image, found[0].source
            self._hold(image, holds)
        return await self._whole(image, source)

    async def hold(self, image: Image, holds: ExitStack) -> Image:
        """For a new one, whose blobs are held already."""
        async with self._collecting:
            self._hold(image, holds)
        return image

    async def keep(self, record: ImageRecord, admit: Admit | None = None) -> None:
        async with self._changing:
            held = {image.digest for image in self._held}
            await self._database.run(_make_room, record, self._settings().max_size, held, admit)

    async def room(self) -> int:
        """How much more it could hold."""
        records = await self._database.run(images.everything)
        fixed = (record.image for record in records if record.source not in ("pulled", "cached"))
        return self._settings().max_size - images.size_of(fixed)

    async def collect(self) -> None:
        """Removes the blobs and layers that no image needs."""
        async with self._collecting:
            async with self._changing:
                await self._database.run(images.forget_held)
                kept = [record.image for record in await self._database.run(images.everything)] + self._held
                layers = [layer.digest for image in kept for layer in image.layers]
                room = self._settings().max_size - images.size_of(kept)
                self.blobs.remove_all_but([*layers, *(image.config_digest for image in kept)], room)
            await self._on_collect(kept)

    async def _add(
        self,
        source: Source,
        key: tuple[str, Reference, str],
        origin: images.Source,
        prepare: Prepare,
        on_progress: Callable[[Progress], None],
        admit: Admit | None = None,
    ) -> ImageRecord:
        (tenant, name, arch), most = key, self._settings().max_size
        stored = await self._database.run(images.everything)
        if origin == "pulled" and any(
            (old.tenant, old.name, old.image.arch) == (tenant, str(name), arch) and old.source != "pulled"
            for old in stored
        ):
            message = f"{name} was imported or made here, and could not be had again; delete it first"
            raise SandyardError(ErrorCode.CONFLICT, "image_imported", message)
        known = {layer.digest: layer for record in stored for layer in record.image.layers}
        owners: dict[str, set[str]] = {}
        for old in stored:
            for digest in (old.image.config_digest, *(layer.digest for layer in old.image.layers)):
                owners.setdefault(digest, set()).add(old.tenant)
        fetching = Fetching(source, self.blobs, Claim(tenant, owners), holds := ExitStack(), known, most, on_progress)
        try:
            with _about(name), holds:
                image = await fetching.image(name.digest, arch)
                if (size := images.size_of([image])) > most:
                    sizes = f"{format_size(size)} once unpacked, and the cache holds {format_size(most)}"
                    raise ImageError("no_room", f"it takes {sizes}; raise [images] max_size")
                await self.hold(image, holds)
                on_progress(Progress(phase="unpacking", done=size, total=size))
                await prepare(image)
                record = ImageRecord(tenant, str(name), origin, image, time.time(), time.time())
                await self.keep(record, admit)
        except SandyardError as error:
            self.blobs.spare(fetching.digests, worth_keeping=error.retryable)
            await self.collect()
            raise
        except asyncio.CancelledError:
            self.blobs.spare(fetching.digests, worth_keeping=origin == "pulled")
            self._tasks.spawn(self.collect())
            raise
        self.blobs.spare(fetching.digests, worth_keeping=False)
        await self.collect()
        return record

    def registry(self, name: Reference, environment: Mapping[str, str]) -> "Registry":
        from sandyard.images.registry import Registry

        listed = {entry.split("://")[-1].rstrip("/").lower() for entry in self._settings().insecure_registries}
        return Registry(name, environment, insecure=name.registry in listed)

    async def _pull(
        self, key: tuple[str, Reference, str], prepare: Prepare, pull: Pull, environment: Mapping[str, str]
    ) -> ImageRecord:
        async with aclosing(self.registry(key[1], environment)) as registry:
            return await self._add(registry, key, "pulled", prepare, lambda now: setattr(pull, "progress", now))

    @contextmanager
    def pulling(
        self, tenant: str, name: Reference, arch: str, prepare: Prepare, environment: Mapping[str, str]
    ) -> Iterator[Pull]:
        """Starts a pull, or joins it. It stops when the last one who waits for it leaves."""
        key = tenant, name, arch
        if not (pull := self._pulls.get(key)) or pull.task.done():
            pull = self._pulls[key] = Pull()
            pull.task = self._tasks.spawn(self._pull(key, prepare, pull, environment), expected=SandyardError)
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
    async def received(self, pieces: AsyncIterable[bytes], name: Reference | None) -> AsyncIterator[Path]:
        """An upload as a file, with any compression taken off."""
        most = self._settings().max_size
        with self.blobs.scratch() as sent, self.blobs.scratch() as plain:
            with _about(name):
                with sent.open("wb") as file:
                    async for piece in pieces:
                        if file.tell() + len(piece) > most:
                            message = f"it is larger than the cache's {format_size(most)}; raise [images] max_size"
                            raise ImageError("no_room", message)
                        await asyncio.to_thread(file.write, piece)
                if compression_of(sent):
                    with decompressed(sent) as stream, plain.open("wb") as copy:
                        await measure(stream, most, copy)
                    plain.replace(sent)
            yield sent

    async def add_archive(
        self,
        tenant: str,
        path: Path,
        name: Reference | None,
        arch: str,
        prepare: Prepare,
        admit: Admit | None,
        origin: images.Source = "imported",
    ) -> ImageRecord:
        if name and name.digest:
            raise invalid(f"{name} has a digest; an imported image is named NAME or NAME:TAG")
        with ExitStack() as closing:
            archive = Archive(path, closing)
            with _about(name):
                name = await archive.open(name, arch)
            return await self._add(archive, (tenant, name, arch), origin, prepare, lambda _: None, admit)

    async def close(self) -> None:
        await self._tasks.close()
