"""Gives a sandbox the folders that it mounts, and commits or discards its work once it has ended."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.concurrency import Tasks
from sandyard.model.errors import SandyardError
from sandyard.model.mounts import MountInfo, Work
from sandyard.model.plane import Folder
from sandyard.model.sandbox import Cleanup, FailureCategory, SandboxInfo
from sandyard.model.storage import StorageLimits
from sandyard.server.control import dataset_work, transitions
from sandyard.server.control.catalog.data_quota import DataQuota
from sandyard.server.control.catalog.datasets import Datasets
from sandyard.server.control.catalog.folders import Folders, key_of
from sandyard.server.control.catalog.versions import Draft, Writer
from sandyard.server.store import datasets, uses
from sandyard.server.store.database import Database
from sandyard.server.store.datasets import DatasetRecord, FolderRecord
from sandyard.server.store.records import SandboxRecord

_log = logging.getLogger(__name__)


def _folders_of(record: SandboxRecord) -> list[tuple[MountInfo, FolderRecord]]:
    driver, options = (record.placement.driver, record.placement.options) if record.placement else ("", {})
    return [
        (mount, FolderRecord(key_of(record.id, position, mount), driver, options))
        for position, mount in enumerate(record.mounts)
    ]


def _move(db: Connection, /, sandbox_id: str, old: Work, new: Work, **more: object) -> SandboxRecord:
    return dataset_work.move(db, transitions.load(db, sandbox_id), old, new, lambda _: more)


class Mounts:
    def __init__(self, database: Database, folders: Folders, kept: Datasets, quota: DataQuota, tasks: Tasks) -> None:
        self._database, self._folders, self._datasets, self._quota = database, folders, kept, quota
        self._tasks = tasks
        self.settling: dict[str, asyncio.Task[None]] = {}

    async def provide(self, record: SandboxRecord) -> list[Folder]:
        provided = []
        for mount, folder in _folders_of(record):
            if mount.kind == "dataset" and not mount.pending:
                used = replace(folder, used_at=time.time())
                try:
                    await self._datasets.provide(used, mount.source_id, mount.version, writable=bool(mount.work))
                except (SandyardError, BackendError) as error:
                    message = f"dataset {mount.name} cannot be mounted: {error}"
                    raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none") from None
            provided.append(Folder(key=folder.key, path=mount.path, writable=mount.mode == "write"))
        return provided

    def _publish_all(
        self, db: Connection, sandbox_id: str, drafts: dict[str, tuple[DatasetRecord, Draft]], limits: StorageLimits
    ) -> dict[str, int]:
        record, numbers = transitions.load(db, sandbox_id), {}
        for key, (dataset, draft) in drafts.items():
            numbers[key] = self._datasets.publish(db, key, draft, limits, record.owner, record.id)
            datasets.change(db, key, untidy=dataset.untidy)
        dataset_work.move(
            db, record, "committing", "committed", lambda mount: {"produced_version": numbers[mount.source_id]}
        )
        return numbers

    async def _commit(self, record: SandboxRecord) -> None:
        written = [(mount.source_id, folder) for mount, folder in _folders_of(record) if mount.work]
        drafts: dict[str, tuple[DatasetRecord, Draft]] = {}
        try:
            async with AsyncExitStack() as holds:
                reservation = await holds.enter_async_context(self._quota.reserve(record.tenant))
                for key, folder in written:
                    [dataset] = await self._database.run(datasets.find, id=key)
                    await holds.enter_async_context(self._datasets.writing(dataset))
                    async with aclosing(self._folders.read(folder)) as archive:
                        drafts[key] = dataset, await self._datasets.draft(dataset, archive, Writer.read_archive)
                numbers = await self._database.run(self._publish_all, record.id, drafts, reservation.limits)
        except (BackendError, SandyardError) as error:
            await self._database.run(_move, record.id, "committing", "awaiting_decision", problem=str(error))
            return
        for key, folder in written:
            await self._datasets.copy_ahead(drafts[key][0], numbers[key], folder)

    async def _settle(self, sandbox_id: str) -> None:
        """Commit or discard a sandbox's work, once nothing in the sandbox can write any more."""
        while True:
            record = await self._database.run(lambda db: dataset_work.lapse(db, transitions.load(db, sandbox_id)))
            if record.cleanup != Cleanup.CONFIRMED or not record.info().settling:
                return
            if any(mount.work == "committing" for mount in record.mounts):
                await self._commit(record)
                continue
            try:
                for mount, folder in _folders_of(record):
                    if mount.work and not await self._database.run(uses.users, f"{mount.source_id}/{folder.key}"):
                        await self._folders.remove(folder.key)  # or else it goes after its last reader
            except BackendError as error:
                _log.info("the work of %s is not removed yet: %s", sandbox_id, error)
                return
            await self._database.run(_move, sandbox_id, "discarding", "discarded")

    def _advance(self, sandbox_id: str) -> asyncio.Task[None]:
        if sandbox_id not in self.settling:
            self.settling[sandbox_id] = self._tasks.spawn(self._settle(sandbox_id), expected=SandyardError)
            self.settling[sandbox_id].add_done_callback(lambda _: self.settling.pop(sandbox_id))
        return self.settling[sandbox_id]

    async def settled(self, info: SandboxInfo, wait: float) -> SandboxInfo:
        """Return the sandbox once its decision is carried out, or as it is after `wait` seconds."""
        if not (info.state.final and any(mount.unsettled for mount in info.mounts)):
            return info
        began = time.monotonic()
        await asyncio.wait([self._advance(info.id)], timeout=wait)
        info = (await self._database.run(transitions.load, info.id)).info()
        if info.settling:  # its backend is down, and a client would ask again at once
            await asyncio.sleep(min(began + wait - time.monotonic(), 1))
        return info

    async def resume(self) -> None:
        for sandbox_id in await self._database.run(uses.unsettled):
            self._advance(sandbox_id)
