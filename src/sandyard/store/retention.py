"""Forgets what need not be kept any longer. A sandbox's own record and events stay."""

from sqlalchemy import Connection, delete, select, update

from sandyard.model.sandbox import RETENTION
from sandyard.store.tables import events, operations, output, processes, sandboxes

_AT_ONCE = 50  # other transactions wait for this one


def prune(db: Connection, now: float) -> bool:
    """Says whether there may be more."""
    due = list(db.scalars(select(sandboxes.c.id).where(sandboxes.c.forget_at < now).limit(_AT_ONCE)))
    if due:
        for table in (operations, processes, output):
            db.execute(delete(table).where(table.c.sandbox_id.in_(due)))
        db.execute(delete(events).where(events.c.sandbox_id.in_(due), events.c.process_id.is_not(None)))
        db.execute(update(sandboxes).where(sandboxes.c.id.in_(due)).values(forget_at=None))
    db.execute(delete(operations).where(operations.c.sandbox_id.is_(None), operations.c.created_at < now - RETENTION))
    return len(due) == _AT_ONCE
