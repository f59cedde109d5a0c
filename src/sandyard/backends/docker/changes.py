"""What a container has changed, as a layer. An engine gives that only within a whole image, and with parts missing."""

import json
import os
import posixpath
import tarfile
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import IO

import aiodocker

from sandyard.backends.docker.container import FOLDER_PREFIX
from sandyard.backends.docker.engine import NO_TIMEOUT, translated
from sandyard.backends.docker.images import EngineImages
from sandyard.concurrency import consume, in_thread, save
from sandyard.images.archives import DAMAGE, END, NOT_KEPT, OPAQUE, XATTR, append, entry, members, renamed
from sandyard.model.mounts import is_within

Xattrs = Mapping[str, Mapping[str, bytes]]


async def archive_of(client: aiodocker.Docker, container: str, path: str) -> AsyncGenerator[bytes]:
    """Of what is in a folder. Engines differ on whether they would name the folder itself."""
    async with client._query(
        f"containers/{container}/archive", params={"path": f"{path}/."}, timeout=NO_TIMEOUT
    ) as answer:
        async for piece in answer.content.iter_any():
            yield piece


def _copy(layer: IO[bytes], folder: str, left_out: list[str], xattrs: Xattrs, source: IO[bytes]) -> None:
    with tarfile.open(fileobj=source, mode="r|*", encoding="utf-8") as archive:
        for member in members(archive):
            path = posixpath.normpath(posixpath.join(folder, member.name.lstrip("/")))
            if path != "/" and not any(is_within(path, each) for each in left_out):
                kept = renamed(member, path[1:])
                if member.islnk():
                    kept.linkname = posixpath.normpath(posixpath.join(folder, member.linkname.lstrip("/")))[1:]
                more = {XATTR + key: os.fsdecode(value) for key, value in xattrs.get(path, {}).items()}
                kept.pax_headers = {**kept.pax_headers, **more}
                append(layer, kept, archive.extractfile(member) if member.isreg() else None)


def _copy_top_layer(saved: Path, layer: IO[bytes], left_out: list[str], xattrs: Xattrs) -> None:
    try:
        with tarfile.open(saved) as image:
            manifest = image.extractfile("manifest.json")
            top = image.extractfile(json.load(manifest)[0]["Layers"][-1]) if manifest else None
            assert top
            _copy(layer, "/", left_out, xattrs, top)
    except (*DAMAGE, LookupError) as error:
        raise ValueError(f"its image is damaged ({error})") from None


async def capture(client: aiodocker.Docker, images: EngineImages, container: str, xattrs: Xattrs, path: Path) -> None:
    """An image's own VOLUMEs are part of a sandbox's files, though not of a container's."""
    async with translated("its files could not be read", patience=None), images.passing() as tag:
        mounts = (await client.containers.container(container).show())["Mounts"] or []
        volumes = {each["Destination"]: each["Name"] for each in mounts if each.get("Type") == "volume"}
        left_out = [*NOT_KEPT, *(point for point, name in volumes.items() if name.startswith(FOLDER_PREFIX))]
        repository, _, version = tag.rpartition(":")
        wanted = {"container": container, "repo": repository, "tag": version, "pause": "1"}
        await client._query_json("commit", "POST", params=wanted, data={}, timeout=NO_TIMEOUT)
        try:
            async with aclosing(images.saved(tag)) as pieces:
                await save(pieces, saved := path.with_suffix(".saved"))
            with path.open("wb") as layer:
                await in_thread(partial(_copy_top_layer, saved, layer, left_out, xattrs))
                for point in sorted(volumes.keys() - left_out):
                    append(layer, entry(f"{point[1:]}/{OPAQUE}"))
                    async with aclosing(archive_of(client, container, point)) as pieces:
                        await consume(pieces, partial(_copy, layer, point, left_out, xattrs))
                layer.write(END)
        finally:
            path.with_suffix(".saved").unlink(missing_ok=True)
