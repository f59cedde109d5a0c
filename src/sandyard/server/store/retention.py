"""Forgets what need not be kept any longer."""

from sqlalchemy import Connection, delete, func, select, update

from sandyard.model.sandbox import RETENTION, Cleanup
from sandyard.server.store import output_cap
from sandyard.server.store.database import loaded
from sandyard.server.store.tables import approvals, events, keys, operations, output, processes, sandboxes

_BATCH_SIZE = 50  # other transactions wait for this one
MAX_REFUSALS = 10_000  # of each tenant


def prune(db: Connection, now: float) -> bool:
    """Delete old request IDs, processes and output. Return whether there may be more."""
    due = list(db.scalars(select(sandboxes.c.id).where(sandboxes.c.forget_at < now).limit(_BATCH_SIZE)))
    if due:
        if output_cap.drop_oldest(db, output.c.sandbox_id.in_(due), output_cap.STEP) >= output_cap.STEP:
            return True
        for table in (operations, processes):
            db.execute(delete(table).where(table.c.sandbox_id.in_(due)))
        db.execute(delete(events).where(events.c.sandbox_id.in_(due), events.c.process_id.is_not(None)))
        db.execute(update(sandboxes).where(sandboxes.c.id.in_(due)).values(forget_at=None))
    db.execute(delete(operations).where(operations.c.sandbox_id.is_(None), operations.c.created_at < now - RETENTION))
    return len(due) == _BATCH_SIZE


def purge(db: Connection, before: float) -> bool:
    """Delete all that ended before this time, except its tallies. Return whether there may be more."""
    over = sandboxes.c.cleanup == Cleanup.CONFIRMED.value, sandboxes.c.ended_at < before
    due = list(db.scalars(select(sandboxes.c.id).where(*over).limit(_BATCH_SIZE)))
    if due:
        db.execute(delete(sandboxes).where(sandboxes.c.id.in_(due)))
        loaded(db).clear()
    if len(due) == _BATCH_SIZE:
        return True
    db.execute(delete(approvals).where(approvals.c.expires_at < before))
    db.execute(delete(keys).where((keys.c.expires_at < before) | (keys.c.revoked_at < before)))
    alone = events.c.sandbox_id.is_(None)
    db.execute(delete(events).where(alone, events.c.time < before))
    refusal = alone & events.c.policy_decision.in_(("denied", "quota_exceeded"))
    crowded = select(events.c.tenant).where(refusal).group_by(events.c.tenant).having(func.count() > MAX_REFUSALS)
    for tenant in db.scalars(crowded).all():
        theirs = select(events.c.serial).where(refusal, events.c.tenant == tenant)
        surplus = theirs.order_by(events.c.serial.desc()).offset(MAX_REFUSALS)
        db.execute(delete(events).where(events.c.serial.in_(surplus)))
    return False
