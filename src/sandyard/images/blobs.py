"""The folder of verified blobs, and the way into it."""

import asyncio
import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Protocol

from sandyard.concurrency import KeyedLock
from sandyard.images.archives import DAMAGE, decompressed
from sandyard.images.manifests import Descriptor
from sandyard.model.image import ImageError
from sandyard.model.units import MIB, format_size


class Source(Protocol):
    """Where an image comes from. Nothing that it gives is trusted."""

    async def manifest(self, digest: str | None) -> bytes:
        """With None, the one that was asked for."""

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        """Completes the file at `path`, which may hold the blob's start."""


@dataclass(frozen=True)
class Claim:
    """Who wants blobs, and by digest the tenants whose images have each."""

    tenant: str
    owners: Mapping[str, set[str]]


async def measure(stream: IO[bytes], most: int, copy: IO[bytes] | None = None) -> tuple[str, int]:
    """The digest and size of a stream, read in steps so that this can be cancelled."""
    digest, size = hashlib.sha256(), 0

    def step() -> int:
        data = stream.read(MIB)
        digest.update(data)
        if copy:
            copy.write(data)
        return len(data)

    try:
        while count := await asyncio.to_thread(step):
            if (size := size + count) > most:
                message = f"it unpacks to more than the cache's {format_size(most)}; raise [images] max_size"
                raise ImageError("no_room", message)
    except (*DAMAGE, OSError) as error:
        if getattr(error, "errno", None):
            raise
        raise ImageError("corrupt", f"it is damaged or cut short ({error})") from None
    return f"sha256:{digest.hexdigest()}", size


async def measure_unpacked(path: Path, most: int) -> tuple[str, int]:
    with decompressed(path) as stream:
        return await measure(stream, most)


def blob_path(folder: Path, digest: str) -> Path:
    return folder / digest.removeprefix("sha256:")


class Blobs:
    def __init__(self, folder: Path, incoming: Path) -> None:
        self.folder = folder
        self._incoming = incoming
        self._locks = KeyedLock()
        self._spare: dict[str, bool] = {}
        self._brought: dict[str, set[str]] = {}  # by which tenants, also where no image has it yet
        self._held: Counter[str] = Counter()

    def path(self, digest: str) -> Path:
        return blob_path(self.folder, digest)

    @contextmanager
    def holding(self, digests: Iterable[str]) -> Iterator[None]:
        """Keeps them from being removed."""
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
        """Takes in a scratch file that was written here."""
        with path.open("rb") as file:
            digest, size = await measure(file, 1 << 62)
            holds.enter_context(self.holding([digest]))
            if not self.path(digest).exists():
                await asyncio.to_thread(os.fsync, file.fileno())
                self.folder.mkdir(exist_ok=True)
                path.replace(self.path(digest))  # noqa: ASYNC240
        return digest, size

    async def _fetch(self, source: Source, blob: Descriptor, partial: Path, on_size: Callable[[int], None]) -> None:
        """What an earlier try left is used if it turns out right, and fetched anew if not."""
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

    async def add(self, source: Source, blob: Descriptor, on_size: Callable[[int], None], claim: Claim) -> Path:
        """A digest is no secret, so a tenant gets a blob that another brought only by bringing it too."""
        path, partial = self.path(blob.digest), blob_path(self._incoming, blob.digest)
        async with self._locks(blob.digest):
            for folder in (self.folder, self._incoming):
                folder.mkdir(parents=True, exist_ok=True)
            owners = claim.owners.get(blob.digest, set()) | self._brought.get(path.name, set())
            if owners and claim.tenant not in owners and (path.exists() or partial.exists()):
                with self.scratch() as proof:
                    await self._fetch(source, blob, proof, on_size)
                    proof.replace(path)
            self._brought.setdefault(path.name, set()).add(claim.tenant)
            if not path.exists():
                self._brought[path.name] = {claim.tenant}
                await self._fetch(source, blob, partial, on_size)
                partial.rename(path)
        on_size(blob.size)
        return path

    async def restore(self, source: Source, digest: str) -> None:
        """One that an image on record has, and that this home lacks."""
        async with self._locks(digest):
            if not self.path(digest).exists():
                self.folder.mkdir(parents=True, exist_ok=True)
                with self.scratch() as copy:
                    await self._fetch(source, Descriptor(digest=digest, size=0), copy, lambda _: None)
                    copy.replace(self.path(digest))

    def spare(self, digests: Iterable[str], *, worth_keeping: bool) -> None:
        """Says whether what an unfinished pull has fetched may serve its next try."""
        self._spare.update((self.path(digest).name, worth_keeping) for digest in digests)

    def remove_all_but(self, digests: Iterable[str], room: int) -> None:
        """The newest remains of unfinished pulls stay too, as far as they fit into `room`."""
        needed = {self.path(digest).name for digest in digests}
        others = [
            path
            for path in (*self.folder.glob("*"), *self._incoming.glob("*"))
            if path.name not in needed and path.stem not in self._held
        ]
        for path in sorted(others, key=lambda path: -path.stat().st_mtime):
            partial = path.parent == self._incoming and not path.name.startswith("upload-")
            if not self._spare.get(path.name, partial) or (room := room - path.stat().st_size) < 0:
                path.unlink()
        kept = {path.name for path in others if path.exists()}
        self._brought = {name: by for name, by in self._brought.items() if name in kept or name in self._held}
        self._spare = {name: worth for name, worth in self._spare.items() if name in kept or name in self._held}
