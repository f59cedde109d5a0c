"""Writes a container's changes as a layer. An engine gives them only within a whole image, and with gaps."""

import json
import posixpath
import tarfile
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from sandyard.backends.contract import Snapshots
from sandyard.backends.docker.attributes import FileReport
from sandyard.backends.docker.container import FOLDER_PREFIX, name_of
from sandyard.backends.docker.engine import Engine
from sandyard.backends.docker.images import EngineImages
from sandyard.concurrency import consume, in_thread, save
from sandyard.guest.client import GuestPlane
from sandyard.images.archives import DAMAGE, END, NOT_KEPT, OPAQUE, Encoder, entry, renamed
from sandyard.images.members import SAVED_ROOT, stored_data
from sandyard.images.tar_reader import members, open_stream
from sandyard.model.plane import Instance


class Copier:
    """Turns an engine's archives into parts of one archive whose root is the container's folder `root`."""

    def __init__(self, report: FileReport, root: str) -> None:
        self._report = report
        self._root = root
        self._encoder = Encoder()
        self.count = 0  # of the entries that it has copied

    def _name(self, path: str) -> str:
        return posixpath.relpath(path, self._root)

    def top_folder(self, path: str) -> Iterator[bytes]:
        if member := self._report.top_folder(path, self._name(path)):
            if path == self._root:
                member.pax_headers = {**member.pax_headers, SAVED_ROOT: "1"}
            yield from self._encoder.encode(member)

    def emptied(self, path: str) -> Iterator[bytes]:
        return self._encoder.encode(entry(f"{self._name(path)}/{OPAQUE}"))

    def contents(self, folder: str, source: IO[bytes]) -> Iterator[bytes]:
        with open_stream(source) as archive:
            for member in members(archive):
                path = posixpath.normpath(posixpath.join(folder, member.name.lstrip("/")))
                if not self._report.leaves_out(path) and not self._is_described(path, folder):
                    kept = renamed(member, self._name(path))
                    if member.islnk():
                        kept.linkname = self._name(posixpath.join(folder, member.linkname.lstrip("/")))
                    self._report.complete(kept, path)
                    self.count += 1
                    yield from self._encoder.encode(kept, stored_data(member, archive))

    def _is_described(self, path: str, folder: str) -> bool:
        return path == self._root or (path == folder and self._report.top_folder(path, "") is not None)


def _copy_top_layer(saved: Path, layer: IO[bytes], copier: Copier) -> None:
    try:
        with tarfile.open(saved) as image:
            manifest = image.extractfile("manifest.json")
            top = image.extractfile(json.load(manifest)[0]["Layers"][-1]) if manifest else None
            assert top
            layer.writelines(chain(copier.top_folder("/"), copier.contents("/", top)))
    except (*DAMAGE, LookupError) as error:
        raise ValueError(f"its image is damaged ({error})") from None


def _copy_volume(point: str, layer: IO[bytes], copier: Copier, source: IO[bytes]) -> None:
    layer.writelines(chain(copier.top_folder(point), copier.emptied(point), copier.contents(point, source)))


@dataclass
class Changes(Snapshots):
    at_rest = False  # only the guest can read the extended attributes

    engine: Engine
    images: EngineImages
    guest_of: Callable[[str], AbstractAsyncContextManager[GuestPlane]]

    async def changes_size(self, sandbox_id: str) -> int | None:
        """Measure the writable layer. That always holds the guest, so 0 means that the engine does not know."""
        async with self.engine.calling("it could not be measured", timeout=600):
            size = (await self.engine.container(name_of(sandbox_id)).show(size="1")).get("SizeRw")
        return size if isinstance(size, int) and size > 0 else None

    async def _commit(self, sandbox_id: str, tag: str) -> None:
        repository, _, version = tag.rpartition(":")
        wanted = {"container": name_of(sandbox_id), "repo": repository, "tag": version, "pause": "1"}
        async with AsyncExitStack() as hold:  # so that the engine's freeze does not use up commands' timeouts
            async with self.guest_of(sandbox_id) as plane:
                await hold.enter_async_context(plane.held_still())
            await self.engine.client._query_json("commit", "POST", params=wanted, data={})

    async def capture(self, sandbox_id: str, instance: Instance, layer: Path) -> None:
        """Write a container's changes. Its image's VOLUMEs are included, though a commit leaves them out."""
        engine, container, saved = self.engine, name_of(sandbox_id), layer.with_suffix(".saved")
        async with engine.calling("its files could not be read", timeout=None), self.images.temporary_tag() as tag:
            mounts = (await engine.container(container).show())["Mounts"] or []
            volumes = {each["Destination"]: each["Name"] for each in mounts if each.get("Type") == "volume"}
            left_out = [*NOT_KEPT, *(point for point, name in volumes.items() if name.startswith(FOLDER_PREFIX))]
            own_volumes, report = sorted(volumes.keys() - left_out), FileReport(left_out)
            for folder in ("/", *own_volumes):
                async with self.guest_of(sandbox_id) as plane:
                    await report.add(folder, plane)
            report.prepare_for_layer()
            await self._commit(sandbox_id, tag)
            try:
                async with aclosing(self.images.export_image(tag)) as pieces:
                    await save(pieces, saved)
                with layer.open("wb") as file:
                    await in_thread(partial(_copy_top_layer, saved, file, copier := Copier(report, "/")))
                    for point in own_volumes:
                        async with aclosing(engine.archive_of(container, point)) as pieces:
                            await consume(pieces, partial(_copy_volume, point, file, copier))
                    file.write(END)
            finally:
                saved.unlink(missing_ok=True)
