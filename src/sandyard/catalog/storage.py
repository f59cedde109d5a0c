"""How full a sandbox's disk is, and making it larger."""

from contextlib import suppress
from functools import partial
from typing import cast

from sqlalchemy import Connection

from sandyard.admission import quota
from sandyard.backends.contract import BackendError, Captures, Resizes
from sandyard.catalog.readback import space_of
from sandyard.lifecycle import transitions
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.requests import Change
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.service import Lifecycle
from sandyard.model.access import Caller
from sandyard.model.catalog import Storage
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.sandbox import State
from sandyard.model.units import format_size
from sandyard.store import ledger
from sandyard.store.database import Database
from sandyard.store.ledger import Held
from sandyard.store.records import SandboxRecord


def _can_grow(record: SandboxRecord) -> bool:
    return bool(record.placement and "resize" in record.placement.features)


def _check(record: SandboxRecord, size: int, most: int | None) -> None:
    if record.state != State.READY or not (record.instance and record.placement):
        raise record.info().unusable()
    if not (_can_grow(record) and (now := record.instance.limits.disk)):
        why = (
            f"backend {record.placement.backend} cannot do that"
            if record.instance.limits.disk
            else "it has no limit on its disk"
        )
        hint = Hint(action="inspect", command=f"sandyard storage inspect {record.id}")
        raise SandyardError(
            ErrorCode.UNSUPPORTED, "no_capability", f"sandbox {record.id} cannot be resized: {why}", hint=hint
        )
    if size < (least := max(now, record.placement.size.disk or 0)):
        raise invalid(f"a disk can only grow, and that of {record.id} is {format_size(least)}", "cannot_shrink")
    if size > (most or 0):
        raise invalid(f"backend {record.placement.backend} can give at most {format_size(most or 0)} of disk")


class Disks:
    def __init__(self, database: Database, lifecycle: Lifecycle, reconciler: Reconciler) -> None:
        self._database, self._lifecycle, self._reconciler = database, lifecycle, reconciler

    async def inspect(self, caller: Caller, reference: str) -> Storage:
        live = await self._lifecycle.attach(caller, reference)
        async with self._lifecycle.using(live):
            space = await space_of(live, "/")
        record = await self._lifecycle.resolve(caller, live.record.id)
        limit, used = record.instance.limits.disk if record.instance else None, space.used if space else None
        why = None if space else "the sandbox did not say, as when it is paused or can start no process"
        if not limit:
            used, why = (
                None,
                why or "it has no disk of its own, so the capacity and the free room are shared with others",
            )
            with suppress(BackendError):
                if isinstance(driver := self._reconciler.driver(record), Captures):
                    used = await driver.changes_size(record.id)
        return Storage(
            sandbox_id=record.id,
            limit=limit,
            capacity_bytes=space.capacity if space else None,
            used_bytes=used,
            free_bytes=space.free if space else None,
            free_files=space.free_files if space else None,
            complete=not why,
            why_incomplete=why,
            can_grow=_can_grow(record),
            status="pending" if limit and record.placement and record.placement.size.disk != limit else "ready",
        )

    async def resize(self, change: Change, reference: str, size: int, fleet: Fleet) -> Storage:
        """The quota is held first. Growing to a size can be done again, so a repeat finishes what was cut short."""
        intent = change.intent("storage resize", reference, size)
        admission, caller = Admission(change, intent), change.caller

        def reserve(db: Connection, most: int | None) -> bool:
            """Says whether it is done already."""
            if (earlier := intent.earlier(db)) and earlier.status == "done":
                return True
            _check(record := transitions.load(db, live.record.id), size, most)
            admission.record = record
            held = ledger.held(db, caller.tenant, record.id)
            quota.check_size(fleet.tenants[caller.tenant], held, Held(0, 0, 0, size))
            transitions.set_disk(db, record.id, size, change.request_id, applied=False)
            if not earlier:
                intent.record(db, record.id, "pending")
            return False

        def withdraw(db: Connection) -> None:
            if (instance := transitions.load(db, live.record.id).instance) and instance.limits.disk:
                transitions.set_disk(db, live.record.id, instance.limits.disk, change.request_id, applied=False)
            intent.release(db)

        def conclude(db: Connection) -> None:
            transitions.set_disk(db, live.record.id, size, change.request_id, applied=True)
            intent.settle(db, "done", None)

        live = await self._lifecycle.attach(caller, reference)
        driver = self._reconciler.driver(live.record)
        async with self._lifecycle.using(live), self._reconciler.locks(live.record.id):
            if not (
                replayed := await admission.run(
                    self._database, partial(reserve, most=(await driver.capabilities()).max_limits.disk)
                )
            ):
                try:
                    whole = await cast(Resizes, driver).grow_disk(live.record.id, size)
                except BackendError as error:
                    if error.effect == "none":
                        await self._database.run(withdraw)
                    raise error.as_refusal() if error.effect == "none" else error.as_refusal().after_acting() from None
                if (seen := await space_of(live, "/")) and seen.capacity >= whole:
                    await self._database.run(conclude)
        return (await self.inspect(caller, live.record.id)).model_copy(update={"replayed": replayed})
