"""What happened to sandboxes, and the commands that they ran, in one order."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Connection, delete, func, insert, select

from sandyard.model.base import Page
from sandyard.model.process import ProcessInfo
from sandyard.model.sandbox import Cleanup, Event, State, moment
from sandyard.server.store import processes, queries
from sandyard.server.store.database import announce
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord
from sandyard.server.store.sandboxes import get as get_sandbox
from sandyard.server.store.tables import events, sandboxes

STARTED, ENDED = "command_started", "command_ended"

_INSERT = Prepared(insert(events))
_BLANK = dict.fromkeys(column.name for column in events.c if column.name != "serial") | {"message": ""}


@dataclass(frozen=True)
class Decision:
    verdict: str
    rule: str


@dataclass(frozen=True)
class EventAdded:
    """Announces a new event to the database's observers, with the record that it is about."""

    row: Mapping[str, Any]
    subject: SandboxRecord | ProcessRecord | None


def _add(
    db: Connection, subject: SandboxRecord | ProcessRecord | None, decision: Decision | None, **values: object
) -> None:
    row = _BLANK | {"time": time.time()} | values
    row["message"] = str(row["message"]).encode(errors="replace").decode().replace("\0", "?")
    if decision:
        row |= {"policy_decision": decision.verdict, "policy_rule": decision.rule}
    _INSERT.change(db, row)
    announce(db, EventAdded(row, subject))


def _facts(record: SandboxRecord) -> dict[str, object]:
    return {"sandbox_id": record.id, "state": record.state.value, "cleanup": record.cleanup.value}


def add(
    db: Connection,
    record: SandboxRecord,
    kind: str,
    message: str,
    request_id: str | None,
    decision: Decision | None = None,
) -> None:
    failure = record.failure and record.failure.category.value
    values = {"tenant": record.tenant, "type": kind, "request_id": request_id, "failure_category": failure}
    _add(db, record, decision, message=message, **values, **_facts(record))


def add_decision(
    db: Connection, decision: Decision, message: str, record: SandboxRecord | None, **who: str | None
) -> None:
    """Record a decision that changes no sandbox. `who` gives the tenant, owner, task_id and request_id."""
    _add(db, record, decision, type="admission", message=message, **who, **(_facts(record) if record else {}))


def add_command(db: Connection, process: ProcessRecord) -> None:
    _add(
        db,
        process,
        None,
        type=STARTED if process.running else ENDED,
        sandbox_id=process.sandbox_id,
        tenant=process.tenant,
        request_id=process.request_id,
        process_id=process.id,
        state=State.RUNNING.value,
        cleanup=Cleanup.NOT_STARTED.value,
    )


def remove_command(db: Connection, process: ProcessRecord) -> None:
    db.execute(delete(events).where(events.c.sandbox_id == process.sandbox_id, events.c.process_id == process.id))


def is_end(row: Mapping[Any, Any]) -> bool:
    return bool(row["type"] == "state" and State(row["state"]).final)


def account_of(ended: SandboxRecord) -> dict[str, object]:
    now = time.time()
    return {"usage_seconds": round(ended.usage(now), 3), "cost": ended.cost(now)}


def last_serial(db: Connection) -> int:
    return db.scalar(select(func.max(events.c.serial))) or 0


def _event(db: Connection, row: Mapping[Any, Any], process: ProcessInfo | None) -> Event:
    fields = {**row, "event_id": row["serial"], "time": moment(row["time"]), "process": process}
    if process:
        fields["message"] = f"{'started' if row['type'] == STARTED else process.ending}: {process.command_line[:200]}"
    if is_end(row) and (record := get_sandbox(db, row["sandbox_id"])):
        fields |= account_of(record)
    return Event.model_validate(fields)


def search(
    db: Connection,
    tenant: str,
    sandbox_id: str | None,
    task_id: str | None,
    *,
    commands: bool,
    after: int,
    limit: int,
    kind: str | None = None,
    newest_first: bool = False,
) -> Page[Event]:
    """Return a page of events. `after` is where the last page ended, in either order, or 0."""
    shared = [func.coalesce(events.c[name], sandboxes.c[name]).label(name) for name in ("owner", "task_id")]
    query = select(*(column for column in events.c if column.name not in ("owner", "task_id")), *shared)
    query = query.select_from(events.outerjoin(sandboxes))
    if kind is not None:
        query = query.where(events.c.type == kind)
    if sandbox_id:
        query = query.where(events.c.sandbox_id == sandbox_id, sandboxes.c.tenant == tenant)
    if task_id is not None:  # put so that neither half reads all of the tenant's events
        of_task = select(sandboxes.c.id).where(sandboxes.c.tenant == tenant, sandboxes.c.task_id == task_id)
        refused = events.c.sandbox_id.is_(None) & (events.c.task_id == task_id) & (events.c.tenant + "" == tenant)
        query = query.where(events.c.sandbox_id.in_(of_task) | refused)
    elif not sandbox_id:
        query = query.where(events.c.tenant == tenant)
    if not commands:
        query = query.where(events.c.process_id.is_(None))
    rows, next_page = queries.page(db, query, after=after or None, limit=limit, newest_first=newest_first)
    named = processes.by_ids(db, {row.process_id for row in rows if row.process_id})
    items = [_event(db, row._mapping, named[row.process_id].info() if row.process_id else None) for row in rows]
    return Page[Event](items=items, next_page=next_page)
