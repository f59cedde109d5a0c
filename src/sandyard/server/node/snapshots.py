"""Saves a sandbox's files as one more layer: a snapshot, an image, or the start of a fork. These, templates and builds'
steps are all images in one store, so a driver only has to write one layer.

Nothing refers to the layer until one last transaction, which also records the request ID.
"""

import hashlib
import shutil
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from sqlalchemy import Connection

from sandyard.backends.contract import Driver, ExportableImages
from sandyard.backends.registry import Drivers
from sandyard.images import deriving
from sandyard.model.access import Caller
from sandyard.model.capabilities import key_not_confirmed, unconfirmed
from sandyard.model.catalog import ImageDryRun, SnapshotInfo
from sandyard.model.errors import ErrorCode, Hint, SandyardError, Subtype, invalid
from sandyard.model.image import Image, ImageInfo, Reference
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import moment
from sandyard.model.storage import Reservation, StorageLimits
from sandyard.model.units import format_size
from sandyard.model.validation import parse
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.identity import check_reach
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog import lookup
from sandyard.server.control.catalog.image_cache import ImageCache, disk_errors, prepare
from sandyard.server.control.catalog.images import Images, check_new_name
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.control.sandboxes import Sandboxes
from sandyard.server.node.leased import LeasedSandbox
from sandyard.server.node.runners import Runners
from sandyard.server.store import catalog, uses
from sandyard.server.store.catalog import SnapshotRecord
from sandyard.server.store.database import Database
from sandyard.server.store.images import ImageRecord
from sandyard.server.store.records import SandboxRecord

_NOT_FORKED = {
    *("name", "template", "image", "snapshot", "env"),
    *("datasets", "volumes", "mounts", "secrets", "inherit_auth"),
}
_NETWORK = {"network", "allow", "deny"}


def _no_room(subtype: Subtype, message: str) -> SandyardError:
    return SandyardError(ErrorCode.UNAVAILABLE, subtype, f"nothing was saved: {message}", retryable=True)


def _check_new(db: Connection, tenant: str, name: str | None) -> None:
    if name and catalog.find_snapshots(db, tenant=tenant, name=name):
        raise lookup.name_in_use("snapshot", name)
    lookup.check_count(len(catalog.find_snapshots(db, tenant=tenant)), "snapshots")


def _forked(source: SandboxRequest, changes: SandboxRequest, snapshot_id: str) -> SandboxRequest:
    stated = changes.model_dump(exclude_unset=True)
    left_out = {*_NOT_FORKED}
    if stated.keys() & {"network", "allow"}:
        left_out |= _NETWORK
    if "ttl" in stated:
        left_out.add("renew_ttl")
    settings = source.model_dump(exclude=left_out, exclude_none=True) | stated
    return parse(SandboxRequest, settings | {"labels": source.labels | changes.labels, "snapshot": snapshot_id})


def _check_confirmed(
    source: SandboxRecord, fork: SandboxRequest, tenancy: Tenancy, *, confirm: bool, confirm_key: bool
) -> None:
    """Ask for a fork's confirmations before its snapshot is taken, which may itself cost money."""
    placement = source.placement
    if placement and placement.billable and tenancy.on(placement.backend).confirm_billable and not confirm:
        raise unconfirmed(placement.backend, placement.price, fork.ttl, f"fork {source.id}")
    if fork.inherit_auth and not confirm_key:
        raise key_not_confirmed()


@dataclass
class Snapshots:
    _database: Database
    _drivers: Drivers
    _sandboxes: Sandboxes
    _runners: Runners
    _cache: ImageCache
    _images: Images
    _forking: list[str] = field(default_factory=list)  # the snapshots of the forks that are under way

    def _check_room(self, size: int | None, path: Path, fleet: Fleet, reservation: Reservation) -> None:
        """Reserve room for a layer, which is stored once as an archive and once unpacked."""
        if size is None:
            raise _no_room("size_unknown", "its backend cannot say how much it has written, and so whether that fits")
        needed = f"its {format_size(size)} of changes need {format_size(2 * size)}"
        if 2 * size > (free := max(shutil.disk_usage(path.parent).free - fleet.min_free_disk, 0)):
            raise _no_room("disk_full", f"{needed}, and the state folder's disk can spare {format_size(free)}")
        too_large = reservation.limits.shortage(reservation.stored, 2 * size, is_image=True)
        if shortage := too_large or reservation.grow(2 * size):
            raise replace(shortage, message=f"nothing was saved: {shortage.message}").as_refusal("no_room")

    @asynccontextmanager
    async def _leased(self, sandbox_id: str) -> AsyncIterator[LeasedSandbox]:
        runner = self._runners.of(sandbox_id)
        if runner.link.connection:
            runner.link.connection.note_call()
            await runner.renewal.renew()  # that cannot be done while the sandbox is held
        async with runner.leased() as leased:
            yield leased

    @asynccontextmanager
    async def layer(self, sandbox_id: str, fleet: Fleet, reservation: Reservation) -> AsyncIterator[Path]:
        """Yield a file that holds the sandbox's changes to its image."""
        with self._cache.blobs.scratch() as path:
            async with self._leased(sandbox_id) as leased:
                await leased.write_layer(path, lambda size: self._check_room(size, path, fleet, reservation))
            yield path

    def _driver(self, record: SandboxRecord) -> Driver:
        """Return the driver, for its images alone. Only the runner may ask it about the sandbox."""
        assert record.placement
        return self._drivers.get(record.placement.driver, record.placement.options)

    async def _parent(self, record: SandboxRecord, holds: ExitStack) -> Image:
        assert record.instance and record.placement
        if own := record.instance.own_image:
            exporter = cast(ExportableImages, self._driver(record).images)
            arch = str(record.instance.handle.get("emulated", record.placement.arch))
            return await self._images.copy_from_backend(record.tenant, exporter, own, arch, holds)
        if not (digest := record.instance.image_digest):
            return deriving.nothing(record.placement.arch, record.placement.driver)
        if not (image := await self._cache.take_first(holds, tenant=record.tenant, digest=digest)):
            raise SandyardError(ErrorCode.NOT_FOUND, "image_not_found", f"its image {digest} is no longer in the store")
        return image

    async def _as_layer(self, record: SandboxRecord, fleet: Fleet, reservation: Reservation, holds: ExitStack) -> Image:
        parent = await self._parent(record, holds)
        settings = deriving.settings_of(parent, self._cache.blobs)
        async with self.layer(record.id, fleet, reservation) as layer:
            image = await deriving.derive(self._cache.blobs, parent, layer, settings, holds)
        await prepare(self._driver(record), await self._cache.hold(record.tenant, image, holds))
        return image

    async def _at_provider(self, record: SandboxRecord, holds: ExitStack) -> Image:
        assert record.placement and record.instance
        size = record.placement.size.model_copy(update=record.instance.limits.model_dump(exclude_none=True))
        placement = record.placement.model_copy(update={"size": size})  # as the provider has confirmed it
        async with self._leased(record.id) as leased:
            image = await self._cache.at_providers.make(placement, leased.save_at_provider, holds)
        return image.model_copy(update={"user": record.instance.user, "workdir": record.instance.workdir})

    @asynccontextmanager
    async def _saved(self, record: SandboxRecord, fleet: Fleet) -> AsyncIterator[tuple[Image, StorageLimits]]:
        async with self._cache.quota.reserve(record.tenant) as reservation:
            try:
                with disk_errors(), ExitStack() as holds:
                    if self._driver(record).provider_images:
                        yield await self._at_provider(record, holds), reservation.limits
                    else:
                        yield await self._as_layer(record, fleet, reservation, holds), reservation.limits
            except SandyardError:
                await self._cache.collect()
                raise

    async def _to_save(self, caller: Caller, reference: str) -> SandboxRecord:
        source = await self._sandboxes.current(caller, reference)
        check_reach(caller, source.id, source.request)
        if source.state.final or source.state.starting:
            raise source.info().unusable()
        source.require("snapshots")
        return source

    async def _admit(
        self, context: RequestContext, source: SandboxRecord, fleet: Fleet, command: str, *, confirm: bool
    ) -> None:
        assert source.placement
        admission = Admission(context, source.request.task_id, source, confirms_cost=confirm)
        entitlements = Entitlements(fleet.tenants[context.tenant], source.grant)
        await admission.run(admission.save, source.placement, entitlements, command)

    async def snapshot(
        self, context: RequestContext, reference: str, name: str | None, fleet: Fleet, *, confirm: bool
    ) -> SnapshotInfo:
        if name and name.startswith("snap_"):
            raise invalid("a snapshot's name cannot start with snap_, as its ID does")
        await self._database.run(_check_new, context.tenant, name)
        source = await self._to_save(context.caller, reference)
        await self._admit(context, source, fleet, f"snapshot create {source.id}", confirm=confirm)
        return await self._take(context, source, name, fleet)

    async def _take(
        self, context: RequestContext, record: SandboxRecord, name: str | None, fleet: Fleet, fork_id: str | None = None
    ) -> SnapshotInfo:
        """Take a snapshot. A fork gives the ID of its own, and records the request itself."""
        caller = context.caller
        async with self._saved(record, fleet) as (image, limits):
            now = time.time()
            origin = record.grant.supplies.origin or record.request.image
            info = SnapshotInfo(
                snapshot_id=fork_id or new_id("snap_"),
                name=name,
                sandbox_id=record.id,
                size=image.layers[-1].unpacked_size if image.layers else 0,
                arch=image.arch,
                only_on=image.over,
                created_by=caller.owner,
                created_at=moment(now),
            )

            def add(db: Connection) -> None:
                _check_new(db, caller.tenant, name)
                made = SnapshotRecord(caller.tenant, info, image.digest, record.request.env, origin, bool(fork_id))
                catalog.add_snapshot(db, made)
                if not fork_id:
                    context.finish(db, info)

            await self._cache.keep(ImageRecord(caller.tenant, info.id, "snapshot", image, now, now), limits, add)
        return info

    async def dry_run_commit(self, caller: Caller, reference: str, name: Reference, fleet: Fleet) -> ImageDryRun:
        await self._database.run(check_new_name, caller, fleet, name)
        placement = (await self._to_save(caller, reference)).placement
        assert placement
        return Entitlements.of(caller, fleet.tenants[caller.tenant]).plan_to_save(name, placement)

    async def commit(
        self, context: RequestContext, reference: str, name: Reference, fleet: Fleet, *, confirm: bool
    ) -> ImageInfo:
        await self._images.check_new(context, fleet, name)
        source = await self._to_save(context.caller, reference)
        await self._admit(context, source, fleet, f"image commit {source.id} {name}", confirm=confirm)
        async with self._saved(source, fleet) as (image, limits):
            record = ImageRecord(context.tenant, str(name), "committed", image)
            info = await self._images.publish(context, record, limits, fleet)
        await self._cache.collect()
        return info

    async def fork(
        self,
        context: RequestContext,
        reference: str,
        changes: SandboxRequest,
        fleet: Fleet,
        *,
        confirm: bool,
        confirm_key: bool,
    ) -> str:
        """Record a sandbox that starts from a snapshot of another, and return its ID."""
        if changes.image or changes.template or changes.snapshot:
            raise invalid("a fork starts from its sandbox's files, and takes no image, template or snapshot")
        # The snapshot's ID follows from the request ID, so that a repeat replaces what a crash has left.
        snapshot_id = "snap_" + hashlib.sha256(f"{context.tenant} {context.request_id}".encode()).hexdigest()[:16]
        source = await self._to_save(context.caller, reference)
        if source.member:
            message = f"sandbox {source.id} is a service, and a fork would lack its user, networks and restrictions"
            hint = Hint(action="fix", command=f"sandyard snapshot create {source.id}")
            raise SandyardError(ErrorCode.CONFLICT, "part_of_stack", message, hint=hint, sandbox_id=source.id)
        request = _forked(source.request, changes, snapshot_id)
        _check_confirmed(source, request, fleet.tenants[context.tenant], confirm=confirm, confirm_key=confirm_key)
        self._forking.append(snapshot_id)
        try:
            await self._forget_forks(snapshot_id)
            await self._database.run(_check_new, context.tenant, None)
            await self._take(context, source, None, fleet, snapshot_id)
            return await self._sandboxes.create(
                context, request, lambda: fleet, confirm=confirm, confirm_key=confirm_key
            )
        finally:
            self._forking.remove(snapshot_id)

    async def _forget_forks(self, *also: str) -> bool:
        def forget(db: Connection) -> bool:
            made = catalog.find_snapshots(db, for_fork=True, node=self._database.node)
            free = [each for each in made if each.info.id in also or each.info.id not in self._forking]
            unused = [each for each in free if not uses.users(db, each.info.id)]
            for record in unused:
                catalog.remove_snapshot(db, record)
            return bool(unused)

        return await self._database.run(forget)

    async def tidy(self) -> None:
        if await self._forget_forks():
            await self._cache.collect()

    async def search(self, caller: Caller) -> list[SnapshotInfo]:
        found = await self._database.run(catalog.find_snapshots, tenant=caller.tenant, for_fork=False)
        return [record.info for record in found]

    async def delete(self, context: RequestContext, reference: str) -> SnapshotInfo:
        def remove(db: Connection) -> SnapshotInfo:
            record = lookup.snapshot(db, context.tenant, reference)
            lookup.check_unused(db, record.info.id, "snapshot", reference)
            lookup.check_no_template(db, context.tenant, record.info.id, "snapshot", reference)
            catalog.remove_snapshot(db, record)
            return context.finish(db, record.info)

        info = await self._database.run(remove)
        await self._cache.collect()
        return info
