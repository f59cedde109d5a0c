"""The folders that outlive sandboxes, as an engine's volumes. A container that never starts is the way into one."""

import tarfile
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import aiodocker

from sandyard.backends.contained import MARK_LABEL
from sandyard.backends.contract import BackendError
from sandyard.backends.docker.changes import archive_of
from sandyard.backends.docker.container import FOLDER_PREFIX
from sandyard.backends.docker.engine import NO_TIMEOUT, translated
from sandyard.backends.docker.images import EngineImages
from sandyard.concurrency import KeyedLock
from sandyard.images.archives import END, entry, header
from sandyard.model.sandbox import FailureCategory

_PARTIAL = ".partial"  # while there is such a volume, the other is not whole
_POINT = "/data"
_TAR = {"Content-Type": "application/x-tar"}


class Folders:
    def __init__(self, client: aiodocker.Docker, images: EngineImages, mark: str) -> None:
        self._client, self._images, self._mark, self._locks = client, images, mark, KeyedLock()

    def _name(self, key: str) -> str:
        return f"{FOLDER_PREFIX}{self._mark}-{key}"

    async def _was_there(self, method: str, path: str) -> bool:
        try:
            async with self._client._query(path, method, timeout=NO_TIMEOUT):
                return True
        except aiodocker.DockerError as error:
            if error.status != 404:
                raise
        return False

    async def _is_whole(self, name: str) -> bool:
        return await self._was_there("GET", f"volumes/{name}") and not await self._was_there(
            "GET", f"volumes/{name}{_PARTIAL}"
        )

    async def volume_of(self, key: str) -> str:
        """Asked before a start, at which an engine would make an empty one."""
        async with translated("a volume could not be looked up"):
            if not await self._is_whole(self._name(key)):
                message = f"the engine no longer has the volume {self._name(key)}"
                raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none")
        return self._name(key)

    @asynccontextmanager
    async def _entered(self, name: str) -> AsyncIterator[None]:
        await self._was_there("DELETE", f"containers/{name}")
        async with self._images.passing() as tag:
            wanted, nothing = {"fromSrc": "-", "repo": tag}, header(entry("empty")) + END
            async with self._client._query("images/create", "POST", params=wanted, data=nothing, headers=_TAR) as made:
                await made.read()
            host = {"Binds": [f"{name}:{_POINT}:nocopy"], "NetworkMode": "none"}
            specification = {"Image": tag, "Cmd": ["/empty"], "Labels": {MARK_LABEL: self._mark}, "HostConfig": host}
            await self._client.containers.create(specification, name=name)  # type: ignore[arg-type]
            try:
                yield
            finally:
                with suppress(aiodocker.DockerError):
                    await self._was_there("DELETE", f"containers/{name}")

    async def _remove(self, name: str) -> None:
        for path in (f"containers/{name}", f"volumes/{name}", f"volumes/{name}{_PARTIAL}"):
            await self._was_there("DELETE", path)

    async def _put(self, name: str, path: str, data: bytes | AsyncIterator[bytes]) -> None:
        route, where = f"containers/{name}/archive", {"path": path}
        async with self._client._query(route, "PUT", params=where, data=data, headers=_TAR, timeout=NO_TIMEOUT):
            pass

    async def make(self, key: str, archive: AsyncIterable[bytes]) -> None:
        name, failures = self._name(key), list[Exception]()

        async def contents() -> AsyncIterator[bytes]:
            try:
                async for piece in archive:
                    yield piece
            except Exception as error:  # it is no failure of the engine
                failures.append(error)

        async with self._locks(key), translated("a volume could not be made", patience=None):
            if await self._is_whole(name):
                return
            await self._remove(name)
            for each in (name + _PARTIAL, name):
                await self._client.volumes.create({"Name": each, "Labels": {MARK_LABEL: self._mark}})  # type: ignore[no-untyped-call]
            try:
                async with self._entered(name):
                    await self._put(name, _POINT, contents())
                    # Docker passes over the entry for the folder itself. Whether it is read-only is up to the mount.
                    await self._put(name, "/", header(entry(_POINT[1:], tarfile.DIRTYPE, 0o777)) + END)
            finally:
                for failure in failures:
                    raise failure
            await self._was_there("DELETE", f"volumes/{name}{_PARTIAL}")

    async def read(self, key: str) -> AsyncGenerator[bytes]:
        name = await self.volume_of(key)
        pieces, doing = archive_of(self._client, name, _POINT), "a volume could not be read"
        async with self._locks(key), translated(doing, patience=None), self._entered(name), aclosing(pieces):
            async for piece in pieces:
                yield piece

    async def remove(self, key: str) -> None:
        async with self._locks(key), translated("a volume could not be removed", patience=600):
            await self._remove(self._name(key))
