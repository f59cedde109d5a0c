"""Exports a stored image as an archive that `docker load` accepts."""

import asyncio
import gzip
import json
from collections.abc import AsyncGenerator
from pathlib import Path

from sandyard.images.archives import END, entry, header, open_blob, opener_for, padding
from sandyard.images.blobs import blob_path
from sandyard.model.image import Image
from sandyard.model.units import MIB


async def archive(image: Image, tag: str | None, blobs: Path) -> AsyncGenerator[bytes]:
    config = blob_path(blobs, image.config_digest)
    names = [f"{blob_path(blobs, layer.digest).name}.tar" for layer in image.layers]
    saved = {"Config": f"{config.name}.json", "RepoTags": [tag] if tag else [], "Layers": names}
    for name, data in (("manifest.json", json.dumps([saved]).encode()), (f"{config.name}.json", config.read_bytes())):
        yield header(entry(name, size=len(data))) + data + padding(len(data))
    for name, layer in dict(zip(names, image.layers, strict=True)).items():
        with open_blob(blob_path(blobs, layer.digest)) as stored:
            opener = opener_for(stored.read(16))
            stored.seek(0)
            as_it_is = opener is gzip.open  # older engines know no other
            size = layer.size if as_it_is else layer.unpacked_size
            yield header(entry(name, size=size))
            with opener(stored, "rb") if opener and not as_it_is else stored as file:
                while piece := await asyncio.to_thread(file.read, MIB):
                    yield piece
        yield padding(size)
    yield END
