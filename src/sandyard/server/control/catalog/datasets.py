"""Datasets. A version exists from the one transaction that follows the storing of all its chunks."""

import asyncio
import hashlib
import hmac
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.concurrency import KeyedLock, consume, in_thread, produce
from sandyard.model.access import Caller, Permission
from sandyard.model.errors import ErrorCode, RefusalError, SandyardError, invalid
from sandyard.model.mounts import DatasetInfo, VersionInfo
from sandyard.model.sandbox import moment
from sandyard.model.storage import Reservation, StorageLimits
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.identity import authorize, denied
from sandyard.server.control.catalog import lookup, versions
from sandyard.server.control.catalog.chunk_store import ChunkStore, FolderChunkStore, S3ChunkStore
from sandyard.server.control.catalog.data_quota import DataQuota
from sandyard.server.control.catalog.folders import Folders, copy_key
from sandyard.server.control.catalog.versions import Draft, Writer
from sandyard.server.control.config import ConfigFile, Fleet
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.control.settings import StoreLocation
from sandyard.server.store import datasets, uses
from sandyard.server.store.database import Database
from sandyard.server.store.datasets import DatasetRecord, FolderRecord, VersionRecord

_log = logging.getLogger(__name__)


def _info(db: Connection, record: DatasetRecord) -> DatasetInfo:
    current = datasets.version(db, record.id)
    return DatasetInfo(
        name=record.name or "",
        current=current.info if current else None,
        needs_token=bool(record.token),
        writer=uses.writer(db, record.id),
        store="s3" if StoreLocation.model_validate(record.place).is_s3 else "folder",
        created_at=moment(record.created_at),
    )


async def _hashed(token: str, salt: str | None = None) -> str:
    """Return the salted hash that the store has in place of a dataset's own token."""
    salt = salt or secrets.token_hex(16)
    digest = await asyncio.to_thread(hashlib.scrypt, token.encode(), salt=salt.encode(), n=1 << 14, r=8, p=1)
    return f"{salt}:{digest.hex()}"


async def check_token(caller: Caller, record: DatasetRecord) -> None:
    if not record.token:
        return
    for token in caller.dataset_tokens:
        if hmac.compare_digest(await _hashed(token, record.token.partition(":")[0]), record.token):
            return
    why = "the one that was given is not it" if caller.dataset_tokens else "no key stands in for that"
    message = f"dataset {record.name} needs its own token, and {why}; give --dataset-token-env VARIABLE"
    raise denied("dataset_token", message)


async def _reserved(pieces: AsyncIterable[bytes], reservation: Reservation) -> AsyncIterator[bytes]:
    """Reserve storage as an upload arrives, and refuse it as soon as it exceeds the tenant's whole limit."""
    limits, size = reservation.limits, 0
    async for piece in pieces:
        size += len(piece)
        if limits.total is not None and size > limits.total:
            shortage = limits.shortage(reservation.stored, size, is_image=False)
        else:
            shortage = reservation.grow(len(piece))
        if shortage:
            raise shortage.as_refusal()
        yield piece


@dataclass
class Datasets:
    _database: Database
    _config: ConfigFile
    _folders: Folders
    _quota: DataQuota
    _folder: Path

    def __post_init__(self) -> None:
        self._locks = KeyedLock()
        self._busy: list[str] = []

    def _chunk_store(self, record: DatasetRecord) -> ChunkStore:
        location = StoreLocation.model_validate(record.place)
        if location.is_s3:
            return S3ChunkStore(location, record.id)
        min_free = self._config.last_good.server.min_free_disk
        return FolderChunkStore(Path(location.store or self._folder, record.id), min_free)

    @asynccontextmanager
    async def writing(self, record: DatasetRecord, *, is_new: bool = False) -> AsyncIterator[None]:
        """Lock a dataset for writing. Chunks that are stored in the block and not published are removed later."""
        self._busy.append(record.id)
        try:
            async with self._locks(record.id):
                if is_new:
                    await self._database.run(datasets.add, record)
                else:
                    await self._database.run(datasets.change, record.id, untidy=True)
                yield
        finally:
            self._busy.remove(record.id)

    async def draft(
        self, record: DatasetRecord, pieces: AsyncIterable[bytes], read: Callable[[Writer, IO[bytes]], None]
    ) -> Draft:
        before = await self._database.run(datasets.version, record.id)
        maximum = self._config.last_good.datasets.max_size

        def write(stream: IO[bytes]) -> Draft:
            with Writer(self._chunk_store(record), before.listing if before else [], maximum) as writer:
                read(writer, stream)
                return writer.finish()

        return await consume(pieces, write)

    def publish(
        self, db: Connection, dataset_id: str, draft: Draft, limits: StorageLimits, owner: str, sandbox_id: str | None
    ) -> int:
        """Make a draft the next version, if its tenant has room for it. Return its number.

        An upload also needs room for its plain copy, in place of the last version's. A sandbox's work has that room.
        """
        [record], last = datasets.find(db, id=dataset_id), datasets.version(db, dataset_id)
        copy = 0 if sandbox_id else draft.size - (last.info.size if last else 0)
        self._quota.check(db, limits, max(draft.chunks_size - (record.size or 0) + copy, 0))
        datasets.change(db, dataset_id, size=draft.chunks_size)
        about = {"dataset": record.name, "version": record.last_version + 1, "sandbox_id": sandbox_id}
        made = {"created_by": owner, "created_at": moment(time.time())}
        info = VersionInfo.model_validate(vars(draft) | about | made)
        datasets.add_version(db, dataset_id, VersionRecord(info, draft.listing))
        return info.version

    async def _claim_room(self, tenant: str, folder: FolderRecord) -> None:
        """Put a new folder on record, if its tenant has room for it. Idle copies of older versions give way."""

        def claim(db: Connection, limits: StorageLimits) -> None:
            if not datasets.has_folder(db, folder):
                self._quota.check(db, limits, folder.size or 0)
                datasets.put_folder(db, folder)

        if await self._database.run(datasets.has_folder, folder):
            return
        async with self._quota.reserve(tenant) as reservation:
            try:
                await self._database.run(claim, reservation.limits)
            except RefusalError:
                await self._database.run(datasets.expire_copies, tenant)
                await self._folders.tidy()
                await self._database.run(claim, reservation.limits)

    async def provide(self, folder: FolderRecord, dataset_id: str, number: int | None, *, writable: bool) -> None:
        """Copy a version into a backend's folder. With no `number`, the folder is empty.

        A writable dataset is a copy and not an overlay, so that it works alike on every backend, and `fsync` and
        renames in it are real.
        """

        def find(db: Connection) -> tuple[DatasetRecord, VersionRecord | None]:
            found = datasets.find(db, id=dataset_id) or [lookup.dataset(db, "", dataset_id)]
            return found[0], lookup.version(db, found[0], number) if number else None

        def archive() -> Iterator[bytes]:  # the store is not opened for a folder that is there already
            listing = version.listing if version else []
            yield from versions.as_archive(self._chunk_store(record), listing, writable=writable)

        record, version = await self._database.run(find)
        folder = replace(folder, source_id=record.id, size=version.info.size if version else 0)
        await self._claim_room(record.tenant, folder)
        # The version needs room twice: as an archive, and as files.
        room = 2 * version.info.size + self._config.last_good.server.min_free_disk if version else 0
        async with self._folders.made(folder, produce(archive()), room):
            pass

    async def copy_ahead(self, record: DatasetRecord, number: int, backend: FolderRecord) -> None:
        """Copy a new version to a backend ahead of its first mount, unless it is in S3 and may never be read here."""
        await self._folders.tidy()
        try:
            if not StoreLocation.model_validate(record.place).is_s3:
                await self.provide(replace(backend, key=copy_key(record.id, number)), record.id, number, writable=False)
        except (BackendError, SandyardError) as error:
            _log.warning("version %d of %s is left for its first mount to copy: %s", number, record.id, error)

    def check_no_upload(self, dataset_id: str, name: object) -> None:
        if dataset_id in self._busy:
            message = f"dataset {name} has one writer at a time, and a version is being written; try again after that"
            raise SandyardError(ErrorCode.CONFLICT, "dataset_busy", message, retryable=True)

    async def create(
        self, context: RequestContext, name: str, tree: AsyncIterable[bytes] | None, fleet: Fleet, *, protect: bool
    ) -> DatasetInfo:
        """Add a version to one that is there. With `protect`, a new one demands the caller's token from then on."""
        caller = context.caller
        if protect and len(caller.dataset_tokens) != 1:
            raise invalid("give one token for the dataset to demand")

        def look(db: Connection) -> DatasetRecord | None:
            found = next(iter(datasets.find(db, tenant=caller.tenant, name=name)), None)
            if context.stored(db):  # whether this is a repeat shows only once its contents are read
                return found
            if not found:
                lookup.check_count(len(datasets.find(db, tenant=caller.tenant)), "datasets")
            elif not tree:
                raise lookup.name_in_use("dataset", name)
            elif found.node != self._database.node:
                raise lookup.changed(f"dataset {name}")
            elif protect and not found.token:
                raise invalid(f"dataset {name} was made without a token, and cannot be given one; make another")
            else:
                lookup.check_no_writer(db, found.id, name)
            return found

        def add(db: Connection, record: DatasetRecord, draft: Draft | None, limits: StorageLimits) -> DatasetInfo:
            context.identify(name, draft and draft.digest, protect)
            context.check(db)
            if look(db) is None and record.name:
                lookup.dataset(db, caller.tenant, name)  # it was deleted meanwhile
            datasets.change(db, record.id, name=name, untidy=record.untidy and bool(record.name))
            if draft:
                self.publish(db, record.id, draft, limits, caller.owner, None)
            return context.finish(db, _info(db, replace(record, name=name)))

        async with self._locks((caller.tenant, name)):
            if record := await self._database.run(look):
                await check_token(caller, record)
            else:
                token = await _hashed(caller.dataset_tokens[0]) if protect else None
                settings = self._config.last_good.datasets
                location = settings.model_dump(include={*StoreLocation.model_fields}, exclude_defaults=True)
                node = self._database.node
                record = DatasetRecord(new_id("ds_"), caller.tenant, None, token, location, time.time(), node)
            try:
                async with self._quota.reserve(caller.tenant) as room, self.writing(record, is_new=not record.name):
                    await self._database.run(look)  # from now on, no writer can come between
                    draft = await self.draft(record, _reserved(tree, room), Writer.read_tree) if tree else None
                    info = await self._database.run(add, record, draft, room.limits)
            except RefusalError:
                await self.tidy()  # or refused uploads could pile up on the disk
                raise
        closed = Entitlements.of(caller, fleet.tenants[caller.tenant]).closed()
        if info.current and (backend := await self._folders.first_backend(fleet, but=closed)):
            await self.copy_ahead(record, info.current.version, FolderRecord("", backend.terms.driver, backend.options))
        return info

    async def search(self, caller: Caller) -> list[DatasetInfo]:
        return await self._database.run(
            lambda db: [_info(db, record) for record in datasets.find(db, tenant=caller.tenant) if record.name]
        )

    async def versions(self, caller: Caller, name: str) -> list[VersionInfo]:
        dataset = await self._database.run(lookup.dataset, caller.tenant, name)
        return [record.info for record in await self._database.run(datasets.versions_of, dataset.id)]

    async def download(self, caller: Caller, name: str, number: int | None, *, details: bool) -> AsyncGenerator[bytes]:
        record = await self._database.run(lookup.dataset, caller.tenant, name)
        await check_token(caller, record)
        version = await self._database.run(lookup.version, record, number)
        tree = versions.as_tree(self._chunk_store(record), version.listing, details=details)
        async with aclosing(produce(tree)) as pieces:
            async for piece in pieces:
                yield piece

    async def delete(self, context: RequestContext, name: str, number: int | None, *, force: bool) -> DatasetInfo:
        """Delete a dataset or one version. With `force`, an admin can delete what nobody has the token for."""

        def remove(db: Connection, record: DatasetRecord) -> DatasetInfo:
            if number:
                lookup.version(db, record, number)
                lookup.check_unused(db, f"{record.id}/{number}", "version", f"{number} of {name}")
            else:
                lookup.check_unused(db, record.id, "dataset", name)
                datasets.change(db, record.id, name=None)
            datasets.remove_versions(db, record.id, number)
            return context.finish(db, _info(db, record))

        record = await self._database.run(lookup.dataset, context.tenant, name)
        if force:
            authorize(context.caller, Permission.ADMIN)
        else:
            await check_token(context.caller, record)
        self.check_no_upload(record.id, name)
        async with self._locks(record.id):
            info = await self._database.run(remove, record)
        await self.tidy()
        await self._folders.tidy()
        return info

    def _sweep(self, record: DatasetRecord, kept: list[VersionRecord]) -> int:
        """Remove the chunks that no kept version needs, and return the size of the rest."""
        store = self._chunk_store(record)
        sizes = store.sizes()
        needed = {name for version in kept for name in versions.chunks_of(store, version.listing)}
        store.remove([name for name in sizes if name not in needed])
        return sum(size for name, size in sizes.items() if name in needed)

    async def _tidy_one(self, dataset_id: str) -> None:
        for record in await self._database.run(datasets.find, id=dataset_id, untidy=True):
            kept = await self._database.run(datasets.versions_of, record.id)
            size = await in_thread(partial(self._sweep, record, kept))
            if record.name:
                await self._database.run(datasets.change, record.id, untidy=False, size=size)
            else:
                await self._database.run(datasets.remove, record.id)

    async def tidy(self) -> None:
        """Remove the chunks that no version needs."""
        for record in await self._database.run(datasets.find, untidy=True, node=self._database.node):
            if record.id not in self._busy:
                try:
                    async with self._locks(record.id):
                        await self._tidy_one(record.id)
                except SandyardError as error:
                    _log.info("dataset %s is not tidied yet: %s", record.id, error)
