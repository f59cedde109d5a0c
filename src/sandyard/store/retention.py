"""Forgets what need not be kept any longer."""

from sqlalchemy import Connection, delete, func, select, update

from sandyard.model.sandbox import RETENTION, Cleanup
from sandyard.store.database import remembered
from sandyard.store.tables import approvals, events, keys, operations, output, processes, sandboxes

_AT_ONCE = 50  # other transactions wait for this one
MOST_REFUSALS = 10_000  # of each tenant


def prune(db: Connection, now: float) -> bool:
    """Request IDs, processes and output. Says whether there may be more."""
    due = list(db.scalars(select(sandboxes.c.id).where(sandboxes.c.forget_at < now).limit(_AT_ONCE)))
    if due:
        for table in (operations, processes, output):
            db.execute(delete(table).where(table.c.sandbox_id.in_(due)))
        db.execute(delete(events).where(events.c.sandbox_id.in_(due), events.c.process_id.is_not(None)))
        db.execute(update(sandboxes).where(sandboxes.c.id.in_(due)).values(forget_at=None))
    db.execute(delete(operations).where(operations.c.sandbox_id.is_(None), operations.c.created_at < now - RETENTION))
    return len(due) == _AT_ONCE


def purge(db: Connection, before: float) -> bool:
    """All that is left of what ended by then, but for the tallies. Says whether there may be more."""
    over = sandboxes.c.cleanup == Cleanup.CONFIRMED.value, sandboxes.c.ended_at < before
    due = list(db.scalars(select(sandboxes.c.id).where(*over).limit(_AT_ONCE)))
    if due:
        db.execute(delete(sandboxes).where(sandboxes.c.id.in_(due)))
        remembered(db).clear()
    if len(due) == _AT_ONCE:
        return True
    db.execute(delete(approvals).where(approvals.c.expires_at < before))
    db.execute(delete(keys).where((keys.c.expires_at < before) | (keys.c.revoked_at < before)))
    alone = events.c.sandbox_id.is_(None)
    db.execute(delete(events).where(alone, events.c.time < before))
    refusal = alone & events.c.policy_decision.in_(("denied", "quota_exceeded"))
    crowded = select(events.c.tenant).where(refusal).group_by(events.c.tenant).having(func.count() > MOST_REFUSALS)
    for tenant in db.scalars(crowded).all():
        theirs = select(events.c.serial).where(refusal, events.c.tenant == tenant)
        db.execute(
            delete(events).where(events.c.serial.in_(theirs.order_by(events.c.serial.desc()).offset(MOST_REFUSALS)))
        )
    return False
