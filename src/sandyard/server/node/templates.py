"""Templates: a pinned image with defaults, in revisions. Each is tried in a sandbox before it is ready."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.model.access import Caller
from sandyard.model.catalog import Defaults, TemplateInfo, TemplateRequest
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Image, Reference
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import moment
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog import lookup
from sandyard.server.control.catalog.image_cache import ImageCache
from sandyard.server.control.catalog.images import Images
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.node.helpers import Helpers
from sandyard.server.node.inspecting import read_back
from sandyard.server.store import catalog
from sandyard.server.store.catalog import TemplateRecord
from sandyard.server.store.database import Database
from sandyard.server.store.images import ImageRecord
from sandyard.server.store.records import ResolvedSources


def _with(record: TemplateRecord, *lines: str, **changes: object) -> TemplateRecord:
    return replace(record, info=record.info.model_copy(update={**changes, "log": [*record.info.log, *lines]}))


def _add(db: Connection, context: RequestContext, wanted: TemplateRequest, fleet: Fleet) -> TemplateRecord:
    caller, tenancy = context.caller, fleet.tenants[context.tenant]
    snapshot = lookup.snapshot(db, caller.tenant, wanted.snapshot) if wanted.snapshot else None
    earlier = catalog.find_templates(db, tenant=caller.tenant, name=wanted.name)
    lookup.check_count(len(earlier), f"revisions of {wanted.name}")
    lookup.check_templates(db, tenancy, not earlier)
    stated = wanted.model_dump(include={*Defaults.model_fields}, exclude_defaults=True)
    defaults = Defaults.model_validate(stated | {"env": (snapshot.env if snapshot else {}) | wanted.env})
    shown = defaults.model_dump(mode="json", exclude_defaults=True)
    if defaults.env:
        shown["env"] = [*defaults.env]
    info = TemplateInfo(
        name=wanted.name,
        revision=catalog.next_revision(db, caller.tenant, wanted.name),
        status="preparing",
        image=wanted.image,
        snapshot=snapshot.info.id if snapshot else None,
        image_digest=snapshot.digest if snapshot else None,
        defaults=shown,
        created_by=caller.owner,
        created_at=moment(time.time()),
    )
    record = TemplateRecord(caller.tenant, info, defaults, snapshot.origin if snapshot else wanted.image)
    catalog.add_template(db, record)
    context.finish(db, info)
    return record


class Templates:
    def __init__(self, database: Database, cache: ImageCache, images: Images, helpers: Helpers, tasks: Tasks) -> None:
        self._database, self._cache, self._images, self._helpers = database, cache, images, helpers
        self._tasks = tasks
        self.preparing: dict[str, asyncio.Task[None]] = {}

    async def _check_image(self, caller: Caller, name: Reference, fleet: Fleet) -> None:
        Entitlements.of(caller, fleet.tenants[caller.tenant]).check_image(name)
        if name.tag == "latest":
            digest = await self._images.digest_now(caller.tenant, name, fleet)
            unknown = "use a version's tag or a digest (its own could not be found)"
            instead = f"use {name.name}@{digest}" if digest else unknown
            message = f"a template does not take {name}, which can mean another image tomorrow; {instead}"
            error = invalid(message, "unpinned_image")
            error.details["digest"] = digest
            raise error

    async def create(
        self, context: RequestContext, wanted: TemplateRequest, fleet: Fleet, *, confirm: bool
    ) -> TemplateInfo:
        """Record a template, or the next revision of one that is there, and begin to prepare it."""
        fleet.network.check_groups(wanted.allow or [])
        if wanted.image:
            await self._check_image(context.caller, Reference.parse(wanted.image), fleet)
        added = await Admission(context).run(_add, context, wanted, fleet)
        self.preparing[added.key] = self._tasks.spawn(self._prepare(context, added, fleet, confirm=confirm))
        self.preparing[added.key].add_done_callback(lambda _: self.preparing.pop(added.key))
        return added.info

    async def _try(
        self, context: RequestContext, record: TemplateRecord, image: Image, fleet: Fleet, *, confirm: bool
    ) -> TemplateRecord:
        """Try a template in a sandbox. A limit that no backend enforces does not fail it, since a sandbox may go
        without, or get another backend."""
        resolved = ResolvedSources(origin=record.origin, serves="template").with_image(image)
        request = SandboxRequest(**record.defaults.model_dump(exclude_defaults=True))
        for attempt in (request, request.model_copy(update={"limits": "best_effort"})):
            try:
                async with self._helpers.running(context, attempt, resolved, fleet, confirm=confirm) as connection:
                    applied, uncertain = await read_back(connection, record.defaults)
                break
            except SandyardError as error:
                if error.subtype != "no_backend" or attempt is not request:
                    raise
                line = f"{error.message}; it is tried with best_effort, which its sandboxes will need too"
                record = _with(record, line)
        backend = connection.record.info().backend
        lines = [f"started on {backend}, as {connection.record.id}", *(f"{key} was not confirmed" for key in uncertain)]
        return _with(record, *lines, status="ready", backend=backend, applied=applied, uncertain=uncertain)

    async def _prepare(self, context: RequestContext, record: TemplateRecord, fleet: Fleet, *, confirm: bool) -> None:
        tenant, said = record.tenant, list[str]()
        try:
            with ExitStack() as holds:
                image = await self._cache.take_first(holds, tenant=tenant, digest=record.info.image_digest or "")
                if not image:
                    name = Reference.parse(record.info.image or "")
                    image = await self._images.obtain_for_template(context.caller, name, fleet, holds, said.append)
                record = _with(record, *said, f"pinned {image.digest}", image_digest=image.digest)
                said = []
                await self._database.run(catalog.save_template, record)
                ready = await self._try(context, record, image, fleet, confirm=confirm)
                kept = ImageRecord(tenant, record.key, "template", image)
                limits, _ = await self._cache.quota.limits_and_usage(tenant)
                await self._cache.keep(kept, limits, lambda db: catalog.save_template(db, ready))
        except (SandyardError, PlaneLostError) as error:
            await self._fail(_with(record, *said), str(error))

    async def _fail(self, record: TemplateRecord, why: str) -> None:
        failed = _with(record, why, status="failed", error=why, image_digest=None)
        await self._database.run(catalog.save_template, failed)

    async def fail_leftovers(self, node: str) -> None:
        for record in await self._database.run(catalog.find_templates, status="preparing", node=node):
            await self._fail(record, "the server stopped while it was being prepared; create it again")

    async def describe(self, caller: Caller, reference: str, wait: float) -> TemplateInfo:
        """Describe a revision, by default the newest."""
        record = await self._database.run(lookup.template, caller.tenant, reference)
        if wait and record.info.status == "preparing":
            if task := self.preparing.get(record.key):
                await asyncio.wait([task], timeout=wait)
            else:  # another server has it, and a client would ask again at once
                await asyncio.sleep(min(wait, 0.2))
            revision = f"{record.info.name}:{record.info.revision}"
            record = await self._database.run(lookup.template, caller.tenant, revision)
        return record.info

    async def search(self, caller: Caller) -> list[TemplateInfo]:
        return [record.info for record in await self._database.run(catalog.find_templates, tenant=caller.tenant)]

    async def delete(self, context: RequestContext, reference: str) -> TemplateInfo:
        """Delete one revision or all, and return the newest of them."""

        def remove(db: Connection) -> TemplateInfo:
            newest = lookup.template(db, context.tenant, reference)
            for record in lookup.revisions(db, context.tenant, reference):
                lookup.check_unused(db, record.key, "template", f"{record.info.name}:{record.info.revision}")
                if record.info.status == "preparing":
                    message = f"template {record.info.name} is still being prepared; wait for that"
                    raise SandyardError(ErrorCode.CONFLICT, "template_preparing", message, retryable=True)
                catalog.remove_template(db, record)
            return context.finish(db, newest.info)

        info = await self._database.run(remove)
        await self._cache.collect()
        return info
