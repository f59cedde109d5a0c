"""Datasets. A version exists from the one transaction that follows the storing of all its chunks."""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

from sqlalchemy import Connection

from sandyard.admission.identity import authorize
from sandyard.backends.contract import BackendError
from sandyard.catalog import lookup, tokens, versions
from sandyard.catalog.folders import Folders, copy_key
from sandyard.catalog.shelves import DatasetSettings, FolderShelf, Place, S3Shelf, Shelf
from sandyard.catalog.versions import Draft, Writer
from sandyard.concurrency import KeyedLock, consume, in_thread, produce
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.model.access import Caller, Permission
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.mounts import DatasetInfo, VersionInfo
from sandyard.model.sandbox import moment
from sandyard.store import datasets, operations, uses
from sandyard.store.database import Database
from sandyard.store.datasets import DatasetRecord, FolderRecord, VersionRecord

_log = logging.getLogger(__name__)


def _info(db: Connection, record: DatasetRecord) -> DatasetInfo:
    return DatasetInfo(
        name=record.name or "",
        current=current.info if (current := datasets.version(db, record.id)) else None,
        needs_token=bool(record.token),
        writer=uses.writer(db, record.id),
        store="s3" if Place.model_validate(record.place).is_s3 else "folder",
        created_at=moment(record.created_at),
    )


def publish(db: Connection, dataset_id: str, draft: Draft, owner: str, sandbox_id: str | None) -> int:
    [record] = datasets.find(db, id=dataset_id)
    about = {"dataset": record.name, "version": record.last_version + 1, "created_by": owner, "sandbox_id": sandbox_id}
    info = VersionInfo.model_validate(vars(draft) | about | {"created_at": moment(time.time())})
    datasets.add_version(db, dataset_id, VersionRecord(info, draft.listing))
    return info.version


class Datasets:
    """`settings` also gives the room that must stay free."""

    def __init__(
        self, database: Database, folders: Folders, folder: Path, settings: Callable[[], tuple[DatasetSettings, int]]
    ) -> None:
        self._database, self._folders, self._folder, self._settings = database, folders, folder, settings
        self._locks = KeyedLock()
        self._busy: list[str] = []

    def _shelf(self, record: DatasetRecord) -> Shelf:
        place = Place.model_validate(record.place)
        if place.is_s3:
            return S3Shelf(place, record.id)
        return FolderShelf(Path(place.store or self._folder, record.id), self._settings()[1])

    @asynccontextmanager
    async def writing(self, record: DatasetRecord, *, is_new: bool = False) -> AsyncIterator[None]:
        """Whatever is stored within the block, and not published, is removed later."""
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
        before, most = await self._database.run(datasets.version, record.id), self._settings()[0].max_size

        def write(stream: IO[bytes]) -> Draft:
            with Writer(self._shelf(record), before.listing if before else [], most) as writer:
                read(writer, stream)
                return writer.finish()

        return await consume(pieces, write)

    async def provide(self, folder: FolderRecord, dataset_id: str, number: int | None, *, writable: bool) -> None:
        """With no `number`, it is empty."""

        def find(db: Connection) -> tuple[DatasetRecord, VersionRecord | None]:
            found = datasets.find(db, id=dataset_id) or [lookup.dataset(db, "", dataset_id)]
            return found[0], lookup.version(db, found[0], number) if number else None

        async def archive() -> AsyncGenerator[bytes]:
            pieces = versions.as_archive(self._shelf(record), version.listing if version else [], writable=writable)
            async with aclosing(produce(pieces)) as batches:
                async for batch in batches:
                    yield batch

        record, version = await self._database.run(find)
        room = 2 * version.info.size + self._settings()[1] if version else 0  # an archive, and its files
        async with self._folders.made(folder, archive(), room):
            pass

    async def unfold(self, record: DatasetRecord, number: int, backend: FolderRecord) -> None:
        """Spares a new version's first reader the wait. One in S3 may never be read on this host."""
        await self._folders.tidy()
        try:
            if not Place.model_validate(record.place).is_s3:
                await self.provide(replace(backend, key=copy_key(record.id, number)), record.id, number, writable=False)
        except (BackendError, SandyardError) as error:
            _log.warning("version %d of %s is left for its first mount to copy: %s", number, record.id, error)

    def check_no_upload(self, dataset_id: str, name: object) -> None:
        if dataset_id in self._busy:
            message = f"dataset {name} has one writer at a time, and a version is being written; try again after that"
            raise SandyardError(ErrorCode.CONFLICT, "dataset_busy", message, retryable=True)

    async def create(
        self, change: Change, name: str, tree: AsyncIterable[bytes] | None, fleet: Fleet, *, protect: bool
    ) -> DatasetInfo:
        """Adds a version to one that is there. With `protect`, a new one demands the caller's token from then on."""
        caller = change.caller
        if protect and len(caller.dataset_tokens) != 1:
            raise invalid("give one token for the dataset to demand")

        def look(db: Connection) -> DatasetRecord | None:
            found = next(iter(datasets.find(db, tenant=caller.tenant, name=name)), None)
            if operations.get(db, caller.tenant, change.request_id):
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

        def add(db: Connection, record: DatasetRecord, draft: Draft | None) -> DatasetInfo:
            intent = change.intent("dataset create", name, draft and draft.digest, protect)
            if earlier := lookup.replay(db, intent, DatasetInfo):
                return earlier
            if look(db) is None and record.name:
                lookup.dataset(db, caller.tenant, name)  # it was deleted meanwhile
            datasets.change(db, record.id, name=name, untidy=record.untidy and bool(record.name))
            if draft:
                publish(db, record.id, draft, caller.owner, None)
            return lookup.done(db, intent, _info(db, replace(record, name=name)))

        async with self._locks((caller.tenant, name)):
            if record := await self._database.run(look):
                await tokens.check(caller, record)
            else:
                token = await tokens.hashed(caller.dataset_tokens[0]) if protect else None
                place = self._settings()[0].model_dump(include={*Place.model_fields}, exclude_defaults=True)
                record = DatasetRecord(
                    new_id("ds_"), caller.tenant, None, token, place, time.time(), self._database.node
                )
            async with self.writing(record, is_new=not record.name):
                await self._database.run(look)  # from now on, no writer can come between
                draft = await self.draft(record, tree, Writer.read_tree) if tree else None
                info = await self._database.run(add, record, draft)
        if info.current and not info.replayed and (backend := await self._folders.first_backend(fleet)):
            await self.unfold(record, info.current.version, FolderRecord("", backend.terms.driver, backend.options))
        return info

    async def search(self, caller: Caller) -> list[DatasetInfo]:
        return await self._database.run(
            lambda db: [_info(db, record) for record in datasets.find(db, tenant=caller.tenant) if record.name]
        )

    async def versions(self, caller: Caller, name: str) -> list[VersionInfo]:
        found = await self._database.run(
            lambda db: datasets.versions_of(db, lookup.dataset(db, caller.tenant, name).id)
        )
        return [record.info for record in found]

    async def download(self, caller: Caller, name: str, number: int | None) -> AsyncGenerator[bytes]:
        await tokens.check(caller, record := await self._database.run(lookup.dataset, caller.tenant, name))
        version = await self._database.run(lookup.version, record, number)
        async with aclosing(produce(versions.as_tree(self._shelf(record), version.listing))) as pieces:
            async for piece in pieces:
                yield piece

    async def delete(self, change: Change, name: str, number: int | None, *, force: bool) -> DatasetInfo:
        """With `force`, an admin can delete what nobody has the token for."""
        intent = change.intent("dataset delete", name, number)

        def remove(db: Connection, record: DatasetRecord) -> DatasetInfo:
            if earlier := lookup.replay(db, intent, DatasetInfo):
                return earlier
            if number:
                lookup.version(db, record, number)
                lookup.check_unused(db, f"{record.id}/{number}", "version", f"{number} of {name}")
            else:
                lookup.check_unused(db, record.id, "dataset", name)
                datasets.change(db, record.id, name=None)
            datasets.remove_versions(db, record.id, number)
            return lookup.done(db, intent, _info(db, record))

        if earlier := await self._database.run(lookup.replay, intent, DatasetInfo):
            return earlier
        record = await self._database.run(lookup.dataset, intent.tenant, name)
        if force:
            authorize(change.caller, Permission.ADMIN)
        else:
            await tokens.check(change.caller, record)
        self.check_no_upload(record.id, name)
        async with self._locks(record.id):
            info = await self._database.run(remove, record)
        await self.tidy()
        await self._folders.tidy()
        return info

    def _sweep(self, record: DatasetRecord, kept: list[VersionRecord]) -> None:
        shelf = self._shelf(record)
        unneeded = {*shelf.names()}
        for version in kept:
            unneeded -= versions.chunks_of(shelf, version.listing)
        shelf.remove([*unneeded])

    async def _tidy_one(self, dataset_id: str) -> None:
        for record in await self._database.run(datasets.find, id=dataset_id, untidy=True):
            await in_thread(partial(self._sweep, record, await self._database.run(datasets.versions_of, record.id)))
            if record.name:
                await self._database.run(datasets.change, record.id, untidy=False)
            else:
                await self._database.run(datasets.remove, record.id)

    async def tidy(self) -> None:
        """Removes the chunks that no version needs."""
        for record in await self._database.run(datasets.find, untidy=True, node=self._database.node):
            if record.id not in self._busy:
                try:
                    async with self._locks(record.id):
                        await self._tidy_one(record.id)
                except SandyardError as error:
                    _log.info("dataset %s is not tidied yet: %s", record.id, error)
