"""What happened to sandboxes, and the commands that they ran, in one order."""

import time
from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, delete, insert, select

from sandyard.model.base import Page
from sandyard.model.process import ProcessInfo
from sandyard.model.sandbox import Cleanup, Event, State, moment
from sandyard.store import processes
from sandyard.store.database import announce
from sandyard.store.prepared import Prepared
from sandyard.store.processes import ProcessRecord
from sandyard.store.sandboxes import SandboxRecord
from sandyard.store.tables import events, sandboxes

STARTED, ENDED = "command_started", "command_ended"

_INSERT = Prepared(insert(events))
_BLANK = {"failure_category": None, "policy_decision": None, "process_id": None, "message": ""}


def _add(db: Connection, sandbox_id: str, kind: str, request_id: str | None, **values: object) -> None:
    _INSERT.change(
        db, _BLANK | {"sandbox_id": sandbox_id, "time": time.time(), "type": kind, "request_id": request_id} | values
    )
    announce(db)


def add(
    db: Connection, record: SandboxRecord, kind: str, message: str, request_id: str | None, decision: str | None = None
) -> None:
    _add(
        db,
        record.id,
        kind,
        request_id,
        state=record.state.value,
        cleanup=record.cleanup.value,
        failure_category=record.failure and record.failure.category.value,
        policy_decision=decision,
        message=message.encode(errors="replace").decode(),
    )


def add_command(db: Connection, process: ProcessRecord) -> None:
    kind, state, cleanup = STARTED if process.running else ENDED, State.RUNNING.value, Cleanup.NOT_STARTED.value
    _add(db, process.sandbox_id, kind, process.request_id, state=state, cleanup=cleanup, process_id=process.id)


def remove_command(db: Connection, process: ProcessRecord) -> None:
    db.execute(delete(events).where(events.c.sandbox_id == process.sandbox_id, events.c.process_id == process.id))


def _event(row: Mapping[Any, Any], process: ProcessInfo | None) -> Event:
    fields = {**row, "event_id": row["serial"], "time": moment(row["time"]), "process": process}
    if process:
        fields["message"] = f"{'started' if row['type'] == STARTED else process.ending}: {process.command_line[:200]}"
    return Event.model_validate(fields)


def search(
    db: Connection, tenant: str, sandbox_id: str | None, task_id: str | None, *, commands: bool, after: int, limit: int
) -> Page[Event]:
    """Oldest first."""
    query = select(events, sandboxes.c.owner, sandboxes.c.task_id).join(sandboxes)
    query = query.where(sandboxes.c.tenant == tenant, events.c.serial > after)
    if sandbox_id:
        query = query.where(events.c.sandbox_id == sandbox_id)
    if task_id is not None:
        query = query.where(sandboxes.c.task_id == task_id)
    if not commands:
        query = query.where(events.c.process_id.is_(None))
    rows = db.execute(query.order_by(events.c.serial).limit(limit + 1)).all()
    named = processes.by_ids(db, {row.process_id for row in rows if row.process_id})
    items = [_event(row._mapping, named[row.process_id].info() if row.process_id else None) for row in rows[:limit]]
    return Page[Event](items=items, next_page=str(rows[limit - 1].serial) if len(rows) > limit else None)
