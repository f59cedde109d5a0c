"""One record for each request ID that has had, or may have had, an effect."""

from dataclasses import dataclass
from typing import Literal

from pydantic import JsonValue
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from sandyard.model.sandbox import Cleanup
from sandyard.server.store import queries
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.tables import operations, sandboxes

Status = Literal["pending", "done", "failed"]


@dataclass(frozen=True)
class IdempotencyRecord:
    tenant: str
    request_id: str
    kind: str
    body_hash: str
    sandbox_id: str | None
    process_id: str | None
    status: Status
    result: JsonValue
    created_at: float
    node: str


_PENDING = operations.c.status == "pending"
_KEY = operations.c.tenant == bindparam("of_tenant"), operations.c.request_id == bindparam("of_request")
_INSERT, _SELECT = Prepared(insert(operations)), Prepared(select(operations).where(*_KEY))
_OF_KIND = operations.c.sandbox_id == bindparam("of"), operations.c.kind == bindparam("of_kind")
_PENDING_IN = Prepared(select(operations).where(*_OF_KIND, _PENDING))
_UPDATE, _DELETE = update(operations).where(*_KEY), delete(operations).where(*_KEY)


def add(db: Connection, operation: IdempotencyRecord) -> None:
    _INSERT.change(db, vars(operation))


def get(db: Connection, tenant: str, request_id: str) -> IdempotencyRecord | None:
    row = _SELECT.first(db, {"of_tenant": tenant, "of_request": request_id})
    return IdempotencyRecord(**row) if row else None


def pending(db: Connection, sandbox_id: str, kind: str) -> list[IdempotencyRecord]:
    return [IdempotencyRecord(**row) for row in _PENDING_IN.all(db, {"of": sandbox_id, "of_kind": kind})]


def settle(db: Connection, tenant: str, request_id: str, status: Status, result: JsonValue) -> None:
    db.execute(_UPDATE, {"of_tenant": tenant, "of_request": request_id, "status": status, "result": result})


def remove(db: Connection, tenant: str, request_id: str) -> None:
    db.execute(_DELETE, {"of_tenant": tenant, "of_request": request_id})


def awaited(db: Connection) -> set[str]:
    """Return the sandboxes with an extension, a stop, a pause or a resume that is not carried out yet."""
    live = select(sandboxes.c.id).where(sandboxes.c.cleanup == Cleanup.NOT_STARTED.value)
    waiting = operations.c.sandbox_id.in_(live), _PENDING, operations.c.kind.in_(("extend", "stop", "pause", "resume"))
    return set(db.scalars(select(operations.c.sandbox_id).where(*waiting)))


def pending_of_kind(db: Connection, kind: str, node: str) -> list[IdempotencyRecord]:
    alone = operations.c.sandbox_id.is_(None), _PENDING, operations.c.kind == kind, operations.c.node == node
    return queries.load(db, IdempotencyRecord, select(operations).where(*alone))
