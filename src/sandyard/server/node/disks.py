"""Makes a sandbox's disk larger."""

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.model.catalog import Storage
from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.sandbox import State
from sandyard.model.units import format_size
from sandyard.server.control import transitions
from sandyard.server.control.admission import quota
from sandyard.server.control.admitting import Admission
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.node.inspecting import measure_storage, space_of
from sandyard.server.node.runners import Runners
from sandyard.server.store import ledger
from sandyard.server.store.ledger import Allocation
from sandyard.server.store.records import SandboxRecord


def _check(record: SandboxRecord, size: int, maximum: int | None) -> None:
    if record.state != State.READY or not (record.instance and record.placement):
        raise record.info().unusable()
    if not (record.offers("resize") and (now := record.instance.limits.disk)):
        cannot = f"backend {record.placement.backend} cannot do that"
        why = cannot if record.instance.limits.disk else "it has no limit on its disk"
        hint = Hint(action="inspect", command=f"sandyard storage inspect {record.id}")
        message = f"sandbox {record.id} cannot be resized: {why}"
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message, hint=hint)
    if size < (least := max(now, record.placement.size.disk or 0)):
        raise invalid(f"a disk can only grow, and that of {record.id} is {format_size(least)}", "cannot_shrink")
    if size > (maximum or 0):
        raise invalid(f"backend {record.placement.backend} can give at most {format_size(maximum or 0)} of disk")


async def resize(runners: Runners, context: RequestContext, reference: str, size: int, fleet: Fleet) -> Storage:
    """Hold the quota, and then grow the disk. That can be done again, so a repeat finishes what was cut short."""
    connection = await runners.connect(context.caller, reference)
    admission = Admission(context)

    def reserve(db: Connection, maximum: int | None) -> None:
        record = admission.record = transitions.load(db, connection.record.id)
        _check(record, size, maximum)
        held = ledger.held(db, context.tenant, record.id)
        quota.check_size(fleet.tenants[context.tenant], held, Allocation(0, 0, 0, size))
        transitions.set_disk(db, record.id, size, context.request_id, applied=False)
        context.record(db, record.id, "pending")

    def withdraw(db: Connection, sandbox_id: str) -> None:
        if (instance := transitions.load(db, sandbox_id).instance) and instance.limits.disk:
            transitions.set_disk(db, sandbox_id, instance.limits.disk, context.request_id, applied=False)
        context.release(db)

    def conclude(db: Connection, sandbox_id: str) -> None:
        transitions.set_disk(db, sandbox_id, size, context.request_id, applied=True)
        context.record(db, sandbox_id)

    runner = runners.of(connection.record.id)
    async with runners.using(connection), runner.leased() as leased:
        await admission.run(reserve, await leased.largest_disk())
        try:
            whole = await leased.grow_disk(size)
        except BackendError as error:
            if error.effect != "none":
                raise error.as_refusal().after_acting() from None
            await leased.lease.run(withdraw)
            raise error.as_refusal() from None
        if (seen := await space_of(connection, "/")) and seen.capacity >= whole:
            await leased.lease.run(conclude)
    return await measure_storage(runners, context.caller, connection.record.id)
