"""Saves a sandbox's files as one more layer: a snapshot, an image, or the start of a fork.

Nothing refers to the layer until one last transaction, which also records the request ID.
"""

import asyncio
import hashlib
import shutil
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import cast

from sqlalchemy import Connection

from sandyard.admission.identity import check_reach
from sandyard.backends.contract import BackendError, Captures, LendsImages
from sandyard.catalog import lookup
from sandyard.catalog.images import Images
from sandyard.concurrency import KeyedLock
from sandyard.images import deriving
from sandyard.images.cache import ImageCache, disk_errors
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.requests import Change, Intent, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.service import Lifecycle, require_feature
from sandyard.lifecycle.sourcing import preparer
from sandyard.model.access import Caller
from sandyard.model.catalog import SnapshotInfo
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Image, ImageInfo, Reference
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import SandboxInfo, State, moment
from sandyard.model.units import format_size
from sandyard.model.validation import parse
from sandyard.store import catalog, operations, uses
from sandyard.store.catalog import SnapshotRecord
from sandyard.store.database import Database
from sandyard.store.images import ImageRecord
from sandyard.store.records import SandboxRecord

_NOT_FORKED = {"name", "template", "image", "snapshot", "datasets", "volumes", "secrets", "inherit_auth", "env"}
_NETWORK = {"network", "allow", "deny"}


def _no_room(subtype: str, message: str) -> SandyardError:
    return SandyardError(ErrorCode.UNAVAILABLE, subtype, f"nothing was saved: {message}", retryable=True)


class Capturing:
    def __init__(
        self, database: Database, lifecycle: Lifecycle, reconciler: Reconciler, cache: ImageCache, images: Images
    ) -> None:
        self._database, self._lifecycle, self._reconciler = database, lifecycle, reconciler
        self._cache, self._images = cache, images
        self._requests = KeyedLock()
        self._forking: list[str] = []

    async def _check_room(self, size: int | None, path: Path, fleet: Fleet) -> None:
        """It is stored once as an archive, and once unpacked."""
        if size is None:
            raise _no_room("size_unknown", "its backend cannot say how much it has written, and so whether that fits")
        needed = f"its {format_size(size)} of changes need {format_size(2 * size)}"
        if 2 * size > (free := max(shutil.disk_usage(path.parent).free - fleet.min_free_disk, 0)):
            raise _no_room("disk_full", f"{needed}, and the state folder's disk can spare {format_size(free)}")
        if 2 * size > (room := max(await self._cache.room(), 0)):
            message = f"{needed}, and [images] max_size leaves {format_size(room)}; delete a snapshot or an image"
            raise SandyardError(ErrorCode.QUOTA_EXCEEDED, "no_room", f"nothing was saved: {message}", retryable=True)

    @asynccontextmanager
    async def layer(self, caller: Caller, sandbox_id: str, fleet: Fleet) -> AsyncIterator[Path]:
        with self._cache.blobs.scratch() as path:
            async with self._reconciler.locks(sandbox_id):
                record = await self._lifecycle.resolve(caller, sandbox_id)
                if record.state.final or not record.instance:
                    raise record.info().unusable()
                driver, live = cast(Captures, self._reconciler.driver(record)), self._reconciler.planes.get(record.id)
                if record.state != State.READY and not driver.captures_at_rest:
                    raise record.info().unusable()
                still = asyncio.Event()
                try:
                    await self._check_room(await driver.changes_size(record.id), path, fleet)
                    if live:
                        live.still = still
                    await driver.capture(record.id, record.instance, path)
                except BackendError as error:
                    raise error.as_refusal().about(sandbox_id=record.id) from None
                finally:
                    still.set()
                    if live:
                        live.touch()
            yield path

    async def _parent(self, record: SandboxRecord, holds: ExitStack) -> Image:
        assert record.instance and record.placement
        if own := record.instance.own_image:
            lender = cast(LendsImages, self._reconciler.driver(record))
            return await self._images.borrow(record.tenant, lender, own, record.placement.arch, holds)
        if not (digest := record.instance.image_digest):
            return deriving.nothing(record.placement.arch, record.placement.driver)
        if not (image := await self._cache.take_first(holds, tenant=record.tenant, digest=digest)):
            raise SandyardError(ErrorCode.NOT_FOUND, "image_not_found", f"its image {digest} is no longer in the store")
        return image

    @asynccontextmanager
    async def _saved(self, caller: Caller, reference: str, fleet: Fleet) -> AsyncIterator[tuple[SandboxRecord, Image]]:
        record = await self._lifecycle.current(caller, reference)
        if record.state.final or record.state.starting:
            raise record.info().unusable()
        check_reach(caller, record.id, record.request)
        require_feature(record, "snapshots")
        try:
            with disk_errors(), ExitStack() as holds:
                parent = await self._parent(record, holds)
                settings = deriving.settings_of(parent, self._cache.blobs)
                async with self.layer(caller, record.id, fleet) as layer:
                    image = await deriving.derive(self._cache.blobs, parent, layer, settings, holds)
                await preparer(self._reconciler.driver(record))(await self._cache.hold(image, holds))
                yield record, image
        except SandyardError:
            await self._cache.collect()
            raise

    async def _snapshot(
        self, caller: Caller, reference: str, fleet: Fleet, snapshot_id: str, name: str | None, intent: Intent | None
    ) -> SnapshotInfo:
        """With no `intent`, it is for a fork."""

        def check(db: Connection) -> None:
            if name and catalog.find_snapshots(db, tenant=caller.tenant, name=name):
                raise lookup.name_in_use("snapshot", name)
            lookup.check_count(len(catalog.find_snapshots(db, tenant=caller.tenant)), "snapshots")

        await self._database.run(check)
        async with self._saved(caller, reference, fleet) as (record, image):
            now, origin = time.time(), record.grant.supplies.origin or record.request.image
            info = SnapshotInfo(
                snapshot_id=snapshot_id,
                name=name,
                sandbox_id=record.id,
                size=image.layers[-1].unpacked_size,
                arch=image.arch,
                only_on=image.over,
                created_by=caller.owner,
                created_at=moment(now),
            )

            def add(db: Connection) -> None:
                check(db)
                made = SnapshotRecord(caller.tenant, info, image.digest, record.request.env, origin, not intent)
                catalog.add_snapshot(db, made)
                if intent:
                    lookup.done(db, intent, info)

            await self._cache.keep(ImageRecord(caller.tenant, snapshot_id, "snapshot", image, now, now), add)
        return info

    async def snapshot(self, change: Change, reference: str, name: str | None, fleet: Fleet) -> SnapshotInfo:
        intent = change.intent("snapshot", reference, name)
        if name and name.startswith("snap_"):
            raise invalid("a snapshot's name cannot start with snap_, as its ID does")
        async with self._requests((intent.tenant, intent.request_id)):
            return await self._database.run(lookup.replay, intent, SnapshotInfo) or await self._snapshot(
                change.caller, reference, fleet, new_id("snap_"), name, intent
            )

    async def commit(self, change: Change, reference: str, name: Reference, fleet: Fleet) -> ImageInfo:
        intent = change.intent("image commit", reference, str(name))
        async with self._requests((intent.tenant, intent.request_id)):
            if earlier := await self._database.run(lookup.replay, intent, ImageInfo):
                return earlier
            await self._images.check_new(change, intent, fleet, name)
            async with self._saved(change.caller, reference, fleet) as (_, image):
                record = ImageRecord(intent.tenant, str(name), "committed", image, time.time(), time.time())
                info = await self._images.publish(intent, record, fleet)
        await self._cache.collect()
        return info

    async def fork(
        self,
        change: Change,
        reference: str,
        changes: SandboxRequest,
        fleet: Callable[[], Fleet],
        wait: float,
        *,
        confirm: bool,
    ) -> SandboxInfo:
        """It is a create from a snapshot, whose ID follows from the request ID."""
        caller, intent = change.caller, change.intent("fork", reference, changes)
        if changes.image or changes.template or changes.snapshot:
            raise invalid("a fork starts from its sandbox's files, and takes no image, template or snapshot")
        snapshot_id = "snap_" + hashlib.sha256(f"{caller.tenant} {change.request_id}".encode()).hexdigest()[:16]
        stated = changes.model_dump(exclude_unset=True)
        self._forking.append(snapshot_id)
        try:
            async with self._requests((caller.tenant, change.request_id)):
                request = SandboxRequest()
                if not await self._database.run(operations.get, caller.tenant, change.request_id):
                    source = await self._lifecycle.resolve(caller, reference)
                    left_out = _NOT_FORKED | (_NETWORK if stated.keys() & {"network", "allow"} else set())
                    settings = source.request.model_dump(exclude=left_out, exclude_none=True) | stated
                    settings["labels"] = source.request.labels | changes.labels
                    request = parse(SandboxRequest, settings | {"snapshot": snapshot_id})
                    await self._forget_forks(snapshot_id)
                    await self._snapshot(caller, source.id, fleet(), snapshot_id, None, None)
                return await self._lifecycle.create(change, request, fleet, wait, confirm=confirm, intent=intent)
        finally:
            self._forking.remove(snapshot_id)

    async def _forget_forks(self, *also: str) -> bool:
        def forget(db: Connection) -> bool:
            made = catalog.find_snapshots(db, for_fork=True, node=self._database.node)
            free = [each for each in made if each.info.id in also or each.info.id not in self._forking]
            for record in (unused := [each for each in free if not uses.users(db, each.info.id)]):
                catalog.remove_snapshot(db, record)
            return bool(unused)

        return await self._database.run(forget)

    async def tidy(self) -> None:
        if await self._forget_forks():
            await self._cache.collect()

    async def search(self, caller: Caller) -> list[SnapshotInfo]:
        found = await self._database.run(catalog.find_snapshots, tenant=caller.tenant, for_fork=False)
        return [record.info for record in found]

    async def delete(self, change: Change, reference: str) -> SnapshotInfo:
        intent = change.intent("snapshot delete", reference)

        def remove(db: Connection) -> SnapshotInfo:
            if earlier := lookup.replay(db, intent, SnapshotInfo):
                return earlier
            record = lookup.snapshot(db, intent.tenant, reference)
            lookup.check_unused(db, record.info.id, "snapshot", reference)
            lookup.check_no_template(db, intent.tenant, record.info.id, "snapshot", reference)
            catalog.remove_snapshot(db, record)
            return lookup.done(db, intent, record.info)

        info = await self._database.run(remove)
        await self._cache.collect()
        return info
