"""Volumes: folders of one backend that outlive its sandboxes."""

import tarfile
import time
from collections.abc import AsyncGenerator

from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant
from sandyard.backends.contract import BackendError
from sandyard.catalog import lookup
from sandyard.catalog.folders import Folders
from sandyard.images.archives import END, entry, header
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.mounts import VolumeInfo, VolumeRequest
from sandyard.model.sandbox import moment
from sandyard.store import datasets, uses
from sandyard.store.database import Database
from sandyard.store.datasets import FolderRecord, VolumeRecord


async def _empty() -> AsyncGenerator[bytes]:
    yield header(entry(".", tarfile.DIRTYPE, 0o777, mtime=int(time.time()))) + END


def _info(db: Connection, record: VolumeRecord) -> VolumeInfo:
    more = {"used_by": uses.users(db, record.id), "created_at": moment(record.created_at)}
    return VolumeInfo.model_validate(vars(record) | more)


class Volumes:
    def __init__(self, database: Database, folders: Folders) -> None:
        self._database, self._folders = database, folders

    async def create(self, change: Change, wanted: VolumeRequest, fleet: Fleet) -> VolumeInfo:
        intent, caller = change.intent("volume create", wanted), change.caller

        def add(db: Connection, record: VolumeRecord | None) -> VolumeInfo | None:
            if earlier := lookup.replay(db, intent, VolumeInfo):
                return earlier
            if wanted.name in (names := [each.name for each in datasets.find_volumes(db, tenant=caller.tenant)]):
                raise lookup.name_in_use("volume", wanted.name)
            lookup.check_count(len(names), "volumes")
            if record:
                datasets.add_volume(db, record)
            return lookup.done(db, intent, _info(db, record)) if record else None

        if earlier := await self._database.run(add, None):
            return earlier
        Applicant.of(caller, fleet.tenants[caller.tenant]).check_pin(wanted.backend)
        if not (backend := await self._folders.first_backend(fleet, wanted.backend)):
            message = f"{f'backend {wanted.backend} does not' if wanted.backend else 'no backend can'} keep volumes now"
            hint = Hint(action="list", command="sandyard backends")
            raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message, hint=hint)
        record = VolumeRecord(
            new_id("vol_"), caller.tenant, wanted.name, backend.name, caller.owner, time.time(), self._database.node
        )
        try:
            async with self._folders.made(FolderRecord(record.id, backend.terms.driver, backend.options), _empty()):
                added = await self._database.run(add, record)
        except BackendError as error:
            raise error.as_refusal() from None
        assert added
        return added

    async def search(self, caller: Caller) -> list[VolumeInfo]:
        return await self._database.run(
            lambda db: [_info(db, record) for record in datasets.find_volumes(db, tenant=caller.tenant)]
        )

    async def delete(self, change: Change, name: str) -> VolumeInfo:
        intent = change.intent("volume delete", name)

        def remove(db: Connection) -> tuple[VolumeInfo, str]:
            if earlier := lookup.replay(db, intent, VolumeInfo):
                return earlier, ""
            record = lookup.volume(db, intent.tenant, name)
            lookup.check_unused(db, record.id, "volume", name)
            datasets.remove_volume(db, record.id)
            return lookup.done(db, intent, _info(db, record)), record.id

        info, key = await self._database.run(remove)
        try:
            await self._folders.remove(key)
        except BackendError as error:
            message = f"volume {name} is deleted, but its files are still there ({error}); the server keeps trying"
            raise SandyardError(ErrorCode.PARTIAL_FAILURE, "cleanup", message, effect="applied") from None
        return info
