"""An image of Sandyard's store, as the archive that an engine loads."""

import asyncio
import json
import tarfile
from collections.abc import AsyncIterator
from pathlib import Path

from sandyard.images.archives import compression_of, decompressed
from sandyard.images.blobs import blob_path
from sandyard.model.image import Image
from sandyard.model.units import MIB


def repository(mark: str) -> str:
    return f"sandyard.invalid/{mark}"


def tag_of(mark: str, image: Image) -> str:
    return f"{repository(mark)}:{image.config_digest.removeprefix('sha256:')}"


def _header(name: str, size: int) -> bytes:
    entry = tarfile.TarInfo(name)
    entry.size = size
    return entry.tobuf()


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


async def archive(image: Image, tag: str, blobs: Path) -> AsyncIterator[bytes]:
    config = blob_path(blobs, image.config_digest)
    names = [f"{blob_path(blobs, layer.digest).name}.tar" for layer in image.layers]
    manifest = json.dumps([{"Config": f"{config.name}.json", "RepoTags": [tag], "Layers": names}]).encode()
    for name, data in (("manifest.json", manifest), (f"{config.name}.json", config.read_bytes())):
        yield _header(name, len(data)) + data + _padding(len(data))
    for name, layer in dict(zip(names, image.layers, strict=True)).items():
        path = blob_path(blobs, layer.digest)
        as_it_is = compression_of(path) == "gzip"  # older engines know no other
        size = layer.size if as_it_is else layer.unpacked_size
        yield _header(name, size)
        with path.open("rb") if as_it_is else decompressed(path) as file:
            while piece := await asyncio.to_thread(file.read, MIB):
                yield piece
        yield _padding(size)
    yield bytes(2 * tarfile.BLOCKSIZE)
