"""Keeps the folders that outlive sandboxes as an engine's volumes, and enters them through helper containers."""

import tarfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import IO

from sandyard.backends.contained import guest_unreachable
from sandyard.backends.contract import Volumes, refused
from sandyard.backends.docker.attributes import FileReport, is_settable
from sandyard.backends.docker.changes import Copier
from sandyard.backends.docker.container import FOLDER_PREFIX, specification
from sandyard.backends.docker.engine import TAR, Engine, attach
from sandyard.backends.docker.images import EngineImages
from sandyard.backends.statuses import suppress_status
from sandyard.concurrency import KeyedLock, convert
from sandyard.guest.client import GuestPlane
from sandyard.images.archives import DAMAGE, END, Encoder, entry, header, renamed
from sandyard.images.members import add_xattrs, is_unusual, mtime_of, set_mtime, stored_data, xattrs_of
from sandyard.images.tar_reader import members, open_stream
from sandyard.model.attributes import ACLS
from sandyard.model.image import Image
from sandyard.model.plane import Context, Folder, Instance, PlaneLostError
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB
from sandyard.model.validation import normalize_arch

Start = Callable[[str, SandboxRequest, Image | str | None, Sequence[Folder]], Awaitable[Instance]]

_PARTIAL = ".partial"  # while there is such a volume, the other is not whole
_POINT = "/data"
_HELPER = SandboxRequest(ttl=3600)  # its guest ends by itself after that long, if the server has died


class _VolumeImport:
    """Rewrites an archive for an engine, and sets aside the attributes and times that only the guest can set.

    Podman reaches a volume only by its path. Docker, if given that path, passes over the entry for the folder itself,
    and drops the setuid bit of a file with a hard link.
    """

    def __init__(self, *, is_podman: bool) -> None:
        self._is_podman = is_podman
        self._symlinks: dict[str, str] = {}
        self.path, self._folder = (_POINT, ".") if is_podman else ("/", _POINT[1:])
        self.xattrs: list[tuple[str, str, bytes]] = []
        self.times: list[tuple[str, int]] = []

    def _moved(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        inner = member.name.removeprefix(".")
        moved = renamed(member, self._folder + inner, pax_headers={})
        set_mtime(moved, mtime := mtime_of(member))
        if not is_settable(mtime) or (self._is_podman and mtime % 1000):  # Podman rounds to microseconds
            self.times.append((_POINT + inner, mtime))
        if member.islnk() and member.linkname in self._symlinks:
            moved.type, moved.linkname = tarfile.SYMTYPE, self._symlinks[member.linkname]
        elif member.islnk():
            moved.linkname = self._folder + member.linkname.removeprefix(".")
        elif member.issym() and self._is_podman:  # it would follow one that a hard link names
            self._symlinks[member.name] = member.linkname
        for name, value in xattrs_of(member).items():
            if name in ACLS or is_unusual(name, value):
                self.xattrs.append((_POINT + inner, name, value))
            else:
                add_xattrs(moved, {name: value})
        return moved

    def rewritten(self, source: IO[bytes]) -> Iterator[bytes]:
        encoder = Encoder()
        with open_stream(source) as archive:
            for member in members(archive):
                yield from encoder.encode(self._moved(member), stored_data(member, archive))
        yield END


def _completed(report: FileReport, source: IO[bytes]) -> Iterator[bytes]:
    copier = Copier(report, _POINT)
    yield from copier.top_folder(_POINT)
    try:
        yield from copier.contents(_POINT, source)
    except DAMAGE as error:
        raise ValueError(f"its archive is damaged ({error})") from None
    while source.read(MIB):  # the engine fails, if it does, only at its answer's end
        pass
    report.check_count(copier.count)
    yield END


class Folders(Volumes):
    def __init__(self, engine: Engine, images: EngineImages, start: Start) -> None:
        self._engine = engine
        self._images = images
        self._start = start
        self._locks = KeyedLock()

    def _name(self, key: str) -> str:
        return f"{FOLDER_PREFIX}{self._engine.mark}-{key}"

    async def _was_there(self, method: str, volume: str) -> bool:
        with suppress_status(404):
            async with self._engine.client._query(f"volumes/{volume}", method):
                return True
        return False

    async def _remove_helper(self, name: str) -> None:
        with suppress_status(404):
            await self._engine.container(name).delete(force=True)

    async def _is_whole(self, name: str) -> bool:
        return await self._was_there("GET", name) and not await self._was_there("GET", name + _PARTIAL)

    async def volume_of(self, key: str) -> str:
        """Return the volume's name, or fail if it is gone. At a start, the engine would silently make an empty one."""
        async with self._engine.calling("a volume could not be looked up"):
            if not await self._is_whole(name := self._name(key)):
                raise refused(f"the engine no longer has the volume {name}")
        return name

    @asynccontextmanager
    async def _helper(self, name: str, *, writable: bool) -> AsyncIterator[None]:
        """Make a container that mounts the volume, and has its name, for as long as the block lasts."""
        await self._remove_helper(name)
        async with self._images.of_files(header(entry("empty")) + END) as tag:
            volumes = [(name, Folder(key=name, path=_POINT, writable=writable))]
            helper = specification(_HELPER, Limits(), image=tag, engine={}, volumes=volumes)
            await self._engine.client.containers.create(helper | {"Labels": self._engine.labels}, name=name)
            try:
                yield
            finally:
                await self._engine.discard(name)

    @asynccontextmanager
    async def _guest_in(self, name: str) -> AsyncIterator[GuestPlane]:
        engine, container = self._engine, self._engine.container(name)
        await engine.add_guest(name, normalize_arch((await engine.client.system.info())["Architecture"]))
        with closing(await attach(container.attach(stdin=True, stdout=True, stderr=True))) as streams:
            await container.start()
            try:
                with closing(await GuestPlane.open(streams, streams)) as plane:
                    yield plane
            except PlaneLostError as loss:
                raise guest_unreachable(loss) from loss

    async def _remove(self, name: str) -> None:
        await self._remove_helper(name)
        for volume in (name, name + _PARTIAL):
            await self._was_there("DELETE", volume)

    async def _fill(self, name: str, archive: AsyncIterable[bytes]) -> None:
        client = self._engine.client
        volume_import = _VolumeImport(is_podman="BuildahVersion" in await client.system.info())
        failures: list[Exception] = []

        async def contents() -> AsyncIterator[bytes]:
            try:
                async for piece in convert(archive, volume_import.rewritten):
                    yield piece
            except Exception as error:  # it is no failure of the engine
                failures.append(error)

        async with self._helper(name, writable=True):
            route, where = f"containers/{name}/archive", {"path": volume_import.path}
            try:
                async with client._query(route, "PUT", params=where, data=contents(), headers=TAR):
                    pass
            finally:
                for failure in failures:
                    raise failure
            if volume_import.xattrs or volume_import.times:
                async with self._guest_in(name) as plane:
                    for attribute in volume_import.xattrs:
                        await plane.set_xattr(Context("0", "/"), *attribute)
                    await plane.set_times(_POINT, volume_import.times)

    async def make_folder(self, key: str, archive: AsyncIterable[bytes], room: int) -> None:
        name = self._name(key)
        async with self._locks(key), self._engine.calling("a volume could not be made", timeout=None) as client:
            if await self._is_whole(name):
                return
            await self._remove(name)
            for each in (name + _PARTIAL, name):
                await client.volumes.create({"Name": each, "Labels": self._engine.labels})  # type: ignore[no-untyped-call]
            await self._fill(name, archive)
            await self._was_there("DELETE", name + _PARTIAL)

    async def read_folder(self, key: str) -> AsyncGenerator[bytes]:
        name, report = await self.volume_of(key), FileReport()
        calling = self._engine.calling("a volume could not be read", timeout=None)
        async with self._locks(key), calling, self._helper(name, writable=False):
            async with self._guest_in(name) as plane:
                await report.add(_POINT, plane)
            pieces = self._engine.archive_of(name, _POINT)
            async with aclosing(pieces), aclosing(convert(pieces, partial(_completed, report))) as completed:
                async for piece in completed:
                    yield piece

    async def folder_size(self, key: str) -> int:
        name = await self.volume_of(key)
        async with self._engine.calling("a volume could not be measured", timeout=600) as client:
            usage = await client._query_json("system/df", params={"type": "volume"})
        for volume in usage.get("Volumes") or []:
            if volume["Name"] == name and (size := (volume.get("UsageData") or {}).get("Size", -1)) >= 0:
                return int(size)
        raise refused(f"the engine gives no size for {name}")

    async def remove_folder(self, key: str) -> None:
        async with self._locks(key), self._engine.calling("a volume could not be removed", timeout=600):
            await self._remove(self._name(key))

    async def create_mounting(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, folders: Sequence[Folder]
    ) -> Instance:
        return await self._start(sandbox_id, request, image, folders)
