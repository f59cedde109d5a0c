"""The folders that backends keep for mounts. Each is on record before it is made, and removed once nothing needs it."""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Container
from contextlib import aclosing, asynccontextmanager

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, Volumes
from sandyard.backends.registry import Backend, Drivers, required
from sandyard.concurrency import KeyedLock
from sandyard.model.errors import SandyardError
from sandyard.model.mounts import MountInfo
from sandyard.server.control.admission.routing import ranked
from sandyard.server.control.config import Fleet
from sandyard.server.store import datasets, sandboxes, uses
from sandyard.server.store.database import Database
from sandyard.server.store.datasets import FolderRecord

_log = logging.getLogger(__name__)

_COPY_TTL = 86400  # that of an older version, after its last use


def copy_key(dataset_id: str, version: int) -> str:
    return f"{dataset_id}-{version}"


def key_of(sandbox_id: str, position: int, mount: MountInfo) -> str:
    if mount.kind == "volume" or mount.pending:
        return mount.pending or mount.source_id
    return f"{sandbox_id}-{position}" if mount.work else copy_key(mount.source_id, mount.version or 0)


def _is_needed(db: Connection, folder: FolderRecord) -> bool:
    owner, _, number = folder.key.rpartition("-")  # a sandbox's ID has a dash of its own
    if not owner:
        return bool(datasets.find_volumes(db, id=folder.key))
    if record := sandboxes.get(db, owner):
        mount = record.mounts[int(number)]
        return mount.unsettled or bool(uses.users(db, f"{mount.source_id}/{folder.key}"))
    if not (datasets.version(db, owner, int(number)) and (current := datasets.version(db, owner))):
        return False
    recent = folder.used_at > time.time() - _COPY_TTL
    return recent or current.info.version == int(number) or bool(uses.users(db, f"{owner}/{number}"))


class Folders:
    def __init__(self, database: Database, drivers: Drivers) -> None:
        self._database = database
        self._drivers = drivers
        self._locks = KeyedLock()
        self._making: list[str] = []

    def _driver(self, folder: FolderRecord) -> Volumes:
        return required(self._drivers.get(folder.driver, folder.options).volumes)

    async def first_backend(self, fleet: Fleet, name: str | None = None, *, but: Container[str] = ()) -> Backend | None:
        for _, backend in ranked(fleet.backends, name):
            if backend.name in but:
                continue
            if (capabilities := await self._drivers.capabilities(backend)).mounts and not capabilities.problem:
                return backend
        return None

    @asynccontextmanager
    async def made(self, folder: FolderRecord, archive: AsyncGenerator[bytes], room: int = 0) -> AsyncIterator[None]:
        """Make a folder, and keep it for as long as the block lasts, within which its owner can be recorded."""
        self._making.append(folder.key)
        try:
            async with self._locks(folder.key), aclosing(archive):
                await self._database.run(datasets.put_folder, folder)
                await self._driver(folder).make_folder(folder.key, archive, room)
            yield
        finally:
            self._making.remove(folder.key)

    def read(self, folder: FolderRecord) -> AsyncGenerator[bytes]:
        return self._driver(folder).read_folder(folder.key)

    async def _remove(self, folder: FolderRecord) -> None:
        await self._driver(folder).remove_folder(folder.key)
        await self._database.run(datasets.remove_folder, folder)

    async def remove(self, key: str) -> None:
        """Remove a folder from every backend, or raise `BackendError`."""
        async with self._locks(key):
            for folder in await self._database.run(datasets.find_folders, key=key):
                await self._remove(folder)

    async def tidy(self) -> None:
        """Remove the folders that nothing needs. A backend that is down is tidied the next time."""

        def unneeded(db: Connection, /, **wanted: str) -> list[FolderRecord]:
            return [folder for folder in datasets.find_folders(db, **wanted) if not _is_needed(db, folder)]

        for key in {folder.key for folder in await self._database.run(unneeded)}:
            if key not in self._making:
                async with self._locks(key):
                    try:
                        for folder in await self._database.run(unneeded, key=key):
                            await self._remove(folder)
                    except (BackendError, SandyardError) as error:
                        _log.info("the folder %s stays for now: %s", key, error)
