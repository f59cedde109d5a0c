"""Fetches and verifies an image, from a registry or an archive."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandyard.images import manifests
from sandyard.images.archives import decompressed
from sandyard.images.blobs import Blobs, Source, fetch_verified, measure
from sandyard.images.manifests import MAX_DOCUMENT, Config, Descriptor, Manifest, Settings, digest_of
from sandyard.model.base import Bounded
from sandyard.model.image import Image, ImageError, Layer, Progress, variables_of, workdir_of
from sandyard.model.startup import Startup
from sandyard.model.storage import Reservation
from sandyard.model.validation import MAX_ARGUMENT_BYTES

_PARALLEL_DOWNLOADS = 3
_MOST_INDEXES = 4


class _Document(Bounded):
    config: Any = None


async def _manifest(source: Source, pinned: str | None, arch: str) -> tuple[str, Descriptor, list[Descriptor]]:
    """Return the digest of the named manifest or index, and this architecture's config and layers."""
    wanted, top = pinned, None
    for _ in range(_MOST_INDEXES):
        data = await source.manifest(top and wanted)
        manifests.check_digest(data, wanted)
        top = top or digest_of(data)
        manifest = manifests.read(Manifest, data, "manifest")
        if manifest.manifests is not None:
            wanted = manifests.choose(manifest.manifests, arch).digest
        elif manifest.config and "image" in (manifest.config.media_type or "image"):
            return top, manifest.config, manifest.layers or []
        else:
            break
    raise ImageError("unsupported", "it is not a container image, or is in Docker's retired schema 1")


async def read_startup(source: Source, pinned: str | None, arch: str, blobs: Blobs) -> tuple[str, Startup]:
    """Return an image's digest and what it starts, and fetch none of its layers."""
    digest, config, _ = await _manifest(source, pinned, arch)
    if config.size > MAX_DOCUMENT:
        raise ImageError("corrupt", "its config is larger than 8 MiB")
    with blobs.scratch() as path:
        await fetch_verified(source, config, path, lambda _: None)
        document = manifests.read(_Document, path.read_bytes(), "config")
    try:
        return digest, Startup.read(document.config or {})
    except ValueError as error:
        raise ImageError("corrupt", f"its image cannot be started: {error}") from None


@dataclass
class ImageFetch:
    """One fetch of an image. `digests` names its blobs once its manifest is read, even if the fetch then fails."""

    _source: Source
    _blobs: Blobs
    _owned: Collection[str]  # the digests that the tenant's images have already
    _known: Mapping[str, Layer]  # verified layers, by digest
    _reservation: Reservation
    _on_progress: Callable[[Progress], None]

    def __post_init__(self) -> None:
        self.digests: list[str] = []
        self._sizes: dict[str, int] = {}
        self._total = self._unpacked = 0
        self._download_slots = asyncio.Semaphore(_PARALLEL_DOWNLOADS)

    async def _blob(self, blob: Descriptor, on_size: Callable[[int], None]) -> Path:
        return await self._blobs.add(self._source, blob, on_size, self._reservation.limits.tenant, self._owned)

    async def _layer(self, blob: Descriptor, diff_id: str) -> Layer:
        def on_size(size: int) -> None:
            self._sizes[blob.digest] = size
            self._on_progress(Progress(phase="downloading", done=sum(self._sizes.values()), total=self._total))

        if "encrypted" in blob.media_type:
            raise ImageError("unsupported", "its layers are encrypted")
        async with self._download_slots:
            path = await self._blob(blob, on_size)
            if not (layer := self._known.get(blob.digest)):
                stored_size = path.stat().st_size
                with decompressed(path) as stream:
                    found, size = await measure(stream, self._reservation.largest_image)
                layer = Layer(digest=blob.digest, diff_id=found, size=stored_size, unpacked_size=size)
        self._unpacked += layer.unpacked_size
        self._reservation.grow_image(layer.unpacked_size, whole=self._total + self._unpacked)
        if layer.diff_id != diff_id:
            raise ImageError("corrupt", f"layer {blob.digest} does not hold what the image's config says")
        return layer

    async def image(self, pinned: str | None, arch: str, holds: ExitStack) -> Image:
        """Fetch the image. Its blobs are held until `holds` is closed."""
        digest, config_blob, blobs = await _manifest(self._source, pinned, arch)
        self._total = sum({blob.digest: blob.size for blob in blobs}.values())
        self._reservation.grow_image(self._total, whole=self._total)
        self.digests = [blob.digest for blob in (config_blob, *blobs)]
        holds.enter_context(self._blobs.holding(self.digests))
        if config_blob.size > MAX_DOCUMENT:
            raise ImageError("corrupt", "its config is larger than 8 MiB")
        config_path = await self._blob(config_blob, lambda _: None)
        with config_path.open("rb") as file:
            config = manifests.read(Config, file.read(MAX_DOCUMENT), "config")
        if not config.runs_on(arch):
            raise manifests.wrong_architecture([config], arch)
        diff_ids = config.rootfs.diff_ids or []
        if len(diff_ids) != len(blobs):
            raise ImageError("corrupt", f"its manifest lists {len(blobs)} layers, and its config {len(diff_ids)}")
        try:
            async with asyncio.TaskGroup() as group:
                layers = [group.create_task(self._layer(*pair)) for pair in zip(blobs, diff_ids, strict=True)]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        settings = config.config or Settings()
        if any(len(entry.encode(errors="replace")) > MAX_ARGUMENT_BYTES for entry in settings.env or []):
            raise ImageError("unsupported", "one of its variables is longer than the 128 KiB that Linux allows")
        return Image(
            digest=digest,
            config_digest=config_blob.digest,
            config_size=config_path.stat().st_size,
            arch=arch,
            layers=[layer.result() for layer in layers],
            env=variables_of(settings.env),
            user=settings.user or "0",
            workdir=workdir_of(settings.workdir),
        )
