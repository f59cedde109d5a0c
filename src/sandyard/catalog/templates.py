"""Templates: a pinned image with defaults, in revisions. Each is tried in a sandbox before it is ready."""

import asyncio
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant
from sandyard.catalog import lookup
from sandyard.catalog.helpers import Helpers
from sandyard.catalog.images import Images
from sandyard.catalog.readback import read_back
from sandyard.concurrency import Tasks
from sandyard.images.cache import ImageCache
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.requests import Change, Intent
from sandyard.lifecycle.router import Fleet
from sandyard.model.access import Caller
from sandyard.model.catalog import Defaults, TemplateInfo, TemplateRequest
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.image import Image, Reference
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import moment
from sandyard.store import catalog
from sandyard.store.catalog import TemplateRecord
from sandyard.store.database import Database
from sandyard.store.images import ImageRecord
from sandyard.store.records import Supplies


def _with(record: TemplateRecord, *lines: str, **changes: object) -> TemplateRecord:
    return replace(record, info=record.info.model_copy(update={**changes, "log": [*record.info.log, *lines]}))


def _add(db: Connection, change: Change, intent: Intent, wanted: TemplateRequest, fleet: Fleet) -> TemplateRecord:
    caller, tenancy = change.caller, fleet.tenants[intent.tenant]
    snapshot = lookup.snapshot(db, caller.tenant, wanted.snapshot) if wanted.snapshot else None
    earlier = catalog.find_templates(db, tenant=caller.tenant, name=wanted.name)
    lookup.check_count(len(earlier), f"revisions of {wanted.name}")
    lookup.check_templates(db, tenancy, not earlier)
    stated = wanted.model_dump(include={*Defaults.model_fields}, exclude_defaults=True)
    defaults = Defaults.model_validate(stated | {"env": (snapshot.env if snapshot else {}) | wanted.env})
    shown: dict[str, Any] = defaults.model_dump(mode="json", exclude_defaults=True) | (
        {"env": [*defaults.env]} if defaults.env else {}
    )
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
    lookup.done(db, intent, info)
    return record


class Templates:
    def __init__(self, database: Database, cache: ImageCache, images: Images, helpers: Helpers) -> None:
        self._database, self._cache, self._images, self._helpers = database, cache, images, helpers
        self._tasks = Tasks()
        self.preparing: dict[str, asyncio.Task[None]] = {}

    async def _check_image(self, caller: Caller, name: Reference, fleet: Fleet) -> None:
        Applicant.of(caller, fleet.tenants[caller.tenant]).check_image(name)
        if name.tag == "latest":
            digest = await self._images.digest_now(caller.tenant, name, fleet)
            instead = (
                f"use {name.name}@{digest}"
                if digest
                else "use a version's tag or a digest (its own could not be found)"
            )
            error = invalid(
                f"a template does not take {name}, which can mean another image tomorrow; {instead}", "unpinned_image"
            )
            error.details["digest"] = digest
            raise error

    async def create(
        self, change: Change, wanted: TemplateRequest, fleet: Fleet, wait: float, *, confirm: bool
    ) -> TemplateInfo:
        """With the name of one that is there, it makes that one's next revision."""
        intent = change.intent("template create", wanted)
        if not (info := await self._database.run(lookup.replay, intent, TemplateInfo)):
            fleet.network.check_groups(wanted.allow or [])
            if wanted.image:
                await self._check_image(change.caller, Reference.parse(wanted.image), fleet)
            added = await Admission(change, intent).run(
                self._database,
                lambda db: lookup.replay(db, intent, TemplateInfo) or _add(db, change, intent, wanted, fleet),
            )
            if isinstance(added, TemplateRecord):
                self.preparing[key := added.key] = self._tasks.spawn(
                    self._prepare(change, added, fleet, confirm=confirm)
                )
                self.preparing[key].add_done_callback(lambda _: self.preparing.pop(key))
            info = added.info if isinstance(added, TemplateRecord) else added
        now = await self.describe(change.caller, f"{info.name}:{info.revision}", wait)
        return now.model_copy(update={"replayed": info.replayed})

    async def _try(
        self, change: Change, record: TemplateRecord, image: Image, fleet: Fleet, *, confirm: bool
    ) -> TemplateRecord:
        """What no backend can enforce does not fail it, since a sandbox may go without, or get another backend."""
        supplies = Supplies(
            image_digest=image.digest, origin=record.origin, arch=image.arch, driver=image.over, serves="template"
        )
        request = SandboxRequest(**record.defaults.model_dump(exclude_defaults=True))
        for attempt in (request, request.model_copy(update={"limits": "best_effort"})):
            try:
                async with self._helpers.running(change, attempt, supplies, fleet, confirm=confirm) as live:
                    applied, uncertain = await read_back(live, record.defaults)
                break
            except SandyardError as error:
                if error.subtype != "no_backend" or attempt is not request:
                    raise
                record = _with(
                    record, f"{error.message}; it is tried with best_effort, which its sandboxes will need too"
                )
        backend = live.record.info().backend
        lines = [f"started on {backend}, as {live.record.id}", *(f"{key} was not confirmed" for key in uncertain)]
        return _with(record, *lines, status="ready", backend=backend, applied=applied, uncertain=uncertain)

    async def _prepare(self, change: Change, record: TemplateRecord, fleet: Fleet, *, confirm: bool) -> None:
        tenant, said = record.tenant, list[str]()
        try:
            with ExitStack() as holds:
                image = await self._cache.take_first(holds, tenant=tenant, digest=record.info.image_digest or "")
                if not image:
                    name, arch = Reference.parse(record.info.image or ""), (await self._images.target(fleet))[1].arch
                    image = await self._images.obtain(tenant, name, arch, fleet, holds, said.append)
                record, said = _with(record, *said, f"pinned {image.digest}", image_digest=image.digest), []
                await self._database.run(catalog.save_template, record)
                ready = await self._try(change, record, image, fleet, confirm=confirm)
                kept = ImageRecord(tenant, record.key, "template", image, time.time(), time.time())
                await self._cache.keep(kept, lambda db: catalog.save_template(db, ready))
        except (SandyardError, PlaneLostError) as error:
            await self._fail(_with(record, *said), str(error))

    async def _fail(self, record: TemplateRecord, why: str) -> None:
        await self._database.run(
            catalog.save_template, _with(record, why, status="failed", error=why, image_digest=None)
        )

    async def fail_leftovers(self, node: str) -> None:
        for record in await self._database.run(catalog.find_templates, status="preparing", node=node):
            await self._fail(record, "the server stopped while it was being prepared; create it again")

    async def describe(self, caller: Caller, reference: str, wait: float) -> TemplateInfo:
        """By default its newest revision."""
        record = await self._database.run(lookup.template, caller.tenant, reference)
        if wait and record.info.status == "preparing":
            if task := self.preparing.get(record.key):
                await asyncio.wait([task], timeout=wait)
            else:  # another server has it, and a client would ask again at once
                await asyncio.sleep(min(wait, 0.2))
            record = await self._database.run(
                lookup.template, caller.tenant, f"{record.info.name}:{record.info.revision}"
            )
        return record.info

    async def search(self, caller: Caller) -> list[TemplateInfo]:
        return [record.info for record in await self._database.run(catalog.find_templates, tenant=caller.tenant)]

    async def delete(self, change: Change, reference: str) -> TemplateInfo:
        """One revision, or all. Answers with the newest of them."""
        intent = change.intent("template delete", reference)

        def remove(db: Connection) -> TemplateInfo:
            if earlier := lookup.replay(db, intent, TemplateInfo):
                return earlier
            newest = lookup.template(db, intent.tenant, reference)
            for record in lookup.revisions(db, intent.tenant, reference):
                lookup.check_unused(db, record.key, "template", f"{record.info.name}:{record.info.revision}")
                if record.info.status == "preparing":
                    message = f"template {record.info.name} is still being prepared; wait for that"
                    raise SandyardError(ErrorCode.CONFLICT, "template_preparing", message, retryable=True)
                catalog.remove_template(db, record)
            return lookup.done(db, intent, newest.info)

        info = await self._database.run(remove)
        await self._cache.collect()
        return info

    async def close(self) -> None:
        await self._tasks.close()
