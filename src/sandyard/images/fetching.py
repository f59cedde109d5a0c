"""From a source to a verified image, whether the source is a registry or an archive."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from sandyard.images import manifests
from sandyard.images.blobs import Blobs, Claim, Source, measure_unpacked
from sandyard.images.manifests import MAX_DOCUMENT, Config, Descriptor, Manifest, Settings, digest_of
from sandyard.model.image import Image, ImageError, Layer, Progress, variables_of, workdir_of
from sandyard.model.units import format_size
from sandyard.model.validation import MAX_ARGUMENT_BYTES

_AT_ONCE = 3
_MOST_INDEXES = 4


async def _manifest(source: Source, pinned: str | None, arch: str) -> tuple[str, Descriptor, list[Descriptor]]:
    """The digest of what the name stands for, which may be an index; and this architecture's config and layers."""
    wanted, top = pinned, None
    for _ in range(_MOST_INDEXES):
        data = await source.manifest(top and wanted)
        if wanted and digest_of(data) != wanted:
            raise ImageError("corrupt", f"manifest {wanted} does not match its digest")
        top = top or digest_of(data)
        manifest = manifests.read(Manifest, data, "manifest")
        if manifest.manifests is not None:
            wanted = manifests.choose(manifest.manifests, arch).digest
        elif manifest.config and "image" in (manifest.config.media_type or "image"):
            return top, manifest.config, manifest.layers or []
        else:
            break
    raise ImageError("unsupported", "it is not a container image, or is in Docker's retired schema 1")


class Fetching:
    """Its blobs are held until `holds` is closed. `known` has the layers that were verified before, by digest."""

    def __init__(
        self,
        source: Source,
        blobs: Blobs,
        claim: Claim,
        holds: ExitStack,
        known: Mapping[str, Layer],
        most: int,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._source = source
        self._blobs = blobs
        self._claim = claim
        self._holds = holds
        self._known = known
        self._most = most
        self._on_progress = on_progress
        self._sizes: dict[str, int] = {}
        self.digests: list[str] = []
        self._total = 0
        self._turns = asyncio.Semaphore(_AT_ONCE)

    async def _layer(self, blob: Descriptor, diff_id: str) -> Layer:
        def on_size(size: int) -> None:
            self._sizes[blob.digest] = size
            self._on_progress(Progress(phase="downloading", done=sum(self._sizes.values()), total=self._total))

        if "encrypted" in blob.media_type:
            raise ImageError("unsupported", "its layers are encrypted")
        async with self._turns:
            path = await self._blobs.add(self._source, blob, on_size, self._claim)
            if not (layer := self._known.get(blob.digest)):
                found, size = await measure_unpacked(path, self._most)
                layer = Layer(digest=blob.digest, diff_id=found, size=path.stat().st_size, unpacked_size=size)
        if layer.diff_id != diff_id:
            raise ImageError("corrupt", f"layer {blob.digest} does not hold what the image's config says")
        return layer

    async def image(self, pinned: str | None, arch: str) -> Image:
        digest, config_blob, blobs = await _manifest(self._source, pinned, arch)
        self._total = sum({blob.digest: blob.size for blob in blobs}.values())
        if self._total > self._most:
            sizes = f"{format_size(self._total)}, and the cache holds {format_size(self._most)}"
            raise ImageError("no_room", f"it is {sizes}; raise [images] max_size")
        self.digests = [blob.digest for blob in (config_blob, *blobs)]
        self._holds.enter_context(self._blobs.holding(self.digests))
        if config_blob.size > MAX_DOCUMENT:
            raise ImageError("corrupt", "its config is larger than 8 MiB")
        with (await self._blobs.add(self._source, config_blob, lambda _: None, self._claim)).open("rb") as file:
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
            arch=arch,
            layers=[layer.result() for layer in layers],
            env=variables_of(settings.env),
            user=settings.user or "0",
            workdir=workdir_of(settings.workdir),
        )
