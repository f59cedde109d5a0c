"""Volumes: folders of one backend that outlive its sandboxes."""

import tarfile
import time
from collections.abc import AsyncGenerator

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.images.archives import END, entry, header
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.mounts import VolumeInfo, VolumeRequest
from sandyard.model.sandbox import moment
from sandyard.server.control.admission.entitlements import Entitlements, refuse_any
from sandyard.server.control.catalog import lookup
from sandyard.server.control.catalog.data_quota import DataQuota
from sandyard.server.control.catalog.folders import Folders
from sandyard.server.control.config import Fleet
from sandyard.server.control.errors import unsupported
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.store import datasets, uses
from sandyard.server.store.database import Database
from sandyard.server.store.datasets import FolderRecord, VolumeRecord


async def _empty() -> AsyncGenerator[bytes]:
    yield header(entry(".", tarfile.DIRTYPE, 0o777, mtime=int(time.time()))) + END


def _info(db: Connection, record: VolumeRecord) -> VolumeInfo:
    more = {"used_by": uses.users(db, record.id), "created_at": moment(record.created_at)}
    return VolumeInfo.model_validate(vars(record) | more)


class Volumes:
    def __init__(self, database: Database, folders: Folders, quota: DataQuota) -> None:
        self._database, self._folders, self._quota = database, folders, quota

    async def create(
        self, context: RequestContext, wanted: VolumeRequest, fleet: Fleet, archive: AsyncGenerator[bytes] | None = None
    ) -> VolumeInfo:
        """Make a volume, which is empty unless it gets an `archive`."""
        caller = context.caller

        def check(db: Connection) -> None:
            names = [each.name for each in datasets.find_volumes(db, tenant=caller.tenant)]
            if wanted.name in names:
                raise lookup.name_in_use("volume", wanted.name)
            lookup.check_count(len(names), "volumes")

        def add(db: Connection) -> VolumeInfo:
            check(db)
            datasets.add_volume(db, record)
            return context.finish(db, _info(db, record))

        await self._database.run(check)
        entitlements = Entitlements.of(caller, fleet.tenants[caller.tenant])
        entitlements.check_pin(wanted.backend)
        if wanted.backend:
            refuse_any(entitlements.shut_out(wanted.backend))
        await self._quota.check_not_full(caller.tenant)
        if not (backend := await self._folders.first_backend(fleet, wanted.backend, but=entitlements.closed())):
            who = f"backend {wanted.backend} does not" if wanted.backend else "no backend can"
            raise unsupported("no_capability", f"{who} keep volumes now")
        now, node = time.time(), self._database.node
        record = VolumeRecord(new_id("vol_"), caller.tenant, wanted.name, backend.name, caller.owner, now, node)
        driver = backend.terms.driver
        folder = FolderRecord(record.id, driver, backend.options, source_id=record.id, size=0, measured_at=now)
        try:
            async with self._folders.made(folder, archive or _empty()):
                return await self._database.run(add)
        except BackendError as error:
            raise error.as_refusal() from None

    async def search(self, caller: Caller) -> list[VolumeInfo]:
        return await self._database.run(
            lambda db: [_info(db, record) for record in datasets.find_volumes(db, tenant=caller.tenant)]
        )

    async def delete(self, context: RequestContext, name: str) -> VolumeInfo:
        def remove(db: Connection) -> tuple[VolumeInfo, str]:
            record = lookup.volume(db, context.tenant, name)
            lookup.check_unused(db, record.id, "volume", name)
            datasets.remove_volume(db, record.id)
            return context.finish(db, _info(db, record)), record.id

        info, key = await self._database.run(remove)
        try:
            await self._folders.remove(key)
        except BackendError as error:
            message = f"volume {name} is deleted, but its files are still there ({error}); the server keeps trying"
            raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied") from None
        return info
