"""The content-addressed store of verified blobs."""

import asyncio
import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Protocol

from sandyard.concurrency import KeyedLock
from sandyard.images.archives import DAMAGE
from sandyard.images.manifests import Descriptor
from sandyard.images.thin import thin_path
from sandyard.model.access import DEFAULT_TENANT
from sandyard.model.image import ImageError
from sandyard.model.units import MIB, format_size


class Source(Protocol):
    """A registry or an archive that an image comes from. Nothing that it gives is trusted."""

    async def manifest(self, digest: str | None) -> bytes:
        """Return the manifest with this digest, or with None the one that the image's name points to."""

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        """Complete the file at `path`, which may already hold the blob's start."""


async def measure(
    stream: IO[bytes], most: int = 1 << 62, copy: IO[bytes] | None = None, on_step: Callable[[int], None] | None = None
) -> tuple[str, int]:
    """Return a stream's digest and size. It reads in steps, to be cancellable, and tells `on_step` their sizes."""
    digest, size = hashlib.sha256(), 0

    def step() -> int:
        data = stream.read(MIB)
        digest.update(data)
        if copy:
            copy.write(data)
        return len(data)

    try:
        while count := await asyncio.to_thread(step):
            if on_step:
                on_step(count)
            if (size := size + count) > most:
                message = f"it unpacks to more than the {format_size(most)} that there is room for"
                raise ImageError("no_room", f"{message}; see `sandyard quota`")
    except (*DAMAGE, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ImageError("corrupt", f"it is damaged or cut short ({error})") from None
    return f"sha256:{digest.hexdigest()}", size


async def fetch_verified(source: Source, blob: Descriptor, partial: Path, on_size: Callable[[int], None]) -> None:
    """Complete the file `partial`. What an earlier try left is used if it turns out right, and fetched anew if not."""
    while True:
        resumed = partial.exists()  # noqa: ASYNC240
        await source.fetch(blob, partial, on_size)
        with partial.open("rb") as file:
            found, _ = await measure(file, os.fstat(file.fileno()).st_size)
            await asyncio.to_thread(os.fsync, file.fileno())
        if found == blob.digest:
            return
        os.unlink(partial)
        if not resumed:
            raise ImageError("corrupt", f"blob {blob.digest} does not match its digest", f"got {found}")


def blob_path(folder: Path, digest: str) -> Path:
    return folder / digest.removeprefix("sha256:")


class Blobs:
    def __init__(self, folder: Path, incoming: Path) -> None:
        self.folder = folder
        self._incoming = incoming
        self._locks = KeyedLock()
        self._worth_keeping: dict[tuple[str, str], bool] = {}  # by blob and tenant
        self._fetched_by: dict[str, set[str]] = {}  # by which tenants it was fetched whole, while no image has it
        self._held: Counter[str] = Counter()

    def path(self, digest: str) -> Path:
        return blob_path(self.folder, digest)

    @contextmanager
    def holding(self, digests: Iterable[str]) -> Iterator[None]:
        """Keep these blobs from being removed while the context lasts."""
        names = Counter(self.path(digest).name for digest in digests)
        self._held += names
        try:
            yield
        finally:
            self._held -= names

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        self._incoming.mkdir(parents=True, exist_ok=True)
        path = self._incoming / f"upload-{secrets.token_hex(8)}"
        try:
            with self.holding([path.name]):
                yield path
        finally:
            path.unlink(missing_ok=True)

    async def adopt(self, path: Path, holds: ExitStack) -> tuple[str, int]:
        """Move a scratch file that this server wrote into the store, and return its digest and size."""
        with path.open("rb") as file:
            digest, size = await measure(file)
            holds.enter_context(self.holding([digest]))
            if not self.path(digest).exists():
                await asyncio.to_thread(os.fsync, file.fileno())
                self.folder.mkdir(exist_ok=True)
                path.replace(self.path(digest))  # noqa: ASYNC240
        return digest, size

    async def add(
        self, source: Source, blob: Descriptor, on_size: Callable[[int], None], tenant: str, owned: Collection[str]
    ) -> Path:
        """Fetch a blob unless the tenant has it. `owned` has the digests in the tenant's images.

        A digest is no secret, so another tenant's copy does not count.
        """
        path = self.path(blob.digest)
        # Named by tenant, so that no tenant can resume, corrupt or delay another's download.
        partial = self._incoming / (path.name if tenant == DEFAULT_TENANT else f"{path.name}.{tenant}")
        async with self._locks(partial):
            for folder in (self.folder, self._incoming):
                folder.mkdir(parents=True, exist_ok=True)
            is_own = blob.digest in owned or tenant in self._fetched_by.get(path.name, ())
            is_thin = blob.digest in owned and thin_path(path).exists()
            if not (is_thin or (is_own and path.exists())):
                await fetch_verified(source, blob, partial, on_size)
                partial.replace(path)
            self._fetched_by.setdefault(path.name, set()).add(tenant)
        on_size(blob.size)
        return path

    async def restore(self, source: Source, digest: str) -> None:
        """Fetch a blob that belongs to a recorded image, if this server lacks it."""
        async with self._locks(digest):
            if not (self.path(digest).exists() or thin_path(self.path(digest)).exists()):
                self.folder.mkdir(parents=True, exist_ok=True)
                with self.scratch() as copy:
                    await fetch_verified(source, Descriptor(digest=digest, size=0), copy, lambda _: None)
                    copy.replace(self.path(digest))

    def note_unfinished(self, tenant: str, digests: Iterable[str], *, worth_keeping: bool) -> None:
        """Record whether the blobs of an unfinished pull are worth keeping for its next try."""
        self._worth_keeping.update(((self.path(digest).name, tenant), worth_keeping) for digest in digests)

    def _wanted_by(self, path: Path) -> list[str]:
        """Return the tenants whose next pull could reuse this file."""
        blob, _, tenant = path.name.partition(".")
        if path.parent == self.folder and path.name != blob:  # a thin one is of no use without its image
            return []
        if path.parent == self.folder:
            return [each for each in self._fetched_by.get(blob, ()) if self._worth_keeping.get((blob, each))]
        tenant = tenant or DEFAULT_TENANT
        return [tenant] if not blob.startswith("upload-") and self._worth_keeping.get((blob, tenant), True) else []

    def tenants_with_remains(self) -> set[str]:
        """Return the tenants for which `remove_all_but` might keep part of an unfinished pull."""
        partial = (tenant for path in self._incoming.glob("*") for tenant in self._wanted_by(path))
        return {*partial, *(tenant for (_, tenant), worth in self._worth_keeping.items() if worth)}

    def remove_all_but(self, digests: Iterable[str], rooms: Mapping[str, int]) -> None:
        """Remove all other blobs, except the newest of unfinished pulls that fit into their tenant's room."""
        needed, left = {self.path(digest) for digest in digests}, {**rooms}
        needed |= set(map(thin_path, needed))
        others = [
            path
            for path in (*self.folder.glob("*"), *self._incoming.glob("*"))
            if path not in needed and path.name.partition(".")[0] not in self._held
        ]
        kept = set(self._held)
        for path in sorted(others, key=lambda path: -path.stat().st_mtime):
            size = path.stat().st_size
            if tenant := next((each for each in self._wanted_by(path) if left.get(each, 0) >= size), None):
                left[tenant] -= size
                kept.add(path.name.partition(".")[0])
            else:
                path.unlink()
        self._fetched_by = {name: by for name, by in self._fetched_by.items() if name in kept}
        self._worth_keeping = {key: worth for key, worth in self._worth_keeping.items() if key[0] in kept}
