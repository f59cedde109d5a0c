"""Requests that wait for an admin, and what the admin said."""

import time
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from sandyard.model.access import Approval, ApprovalStatus
from sandyard.model.base import Page
from sandyard.model.sandbox import moment
from sandyard.store.tables import approvals

LASTS = 86400  # how long one waits for its ruling, and a ruling holds

_LAPSING = "pending", "approved"


@dataclass(frozen=True)
class ApprovalRecord:
    id: str
    tenant: str
    owner: str
    request_id: str
    kind: str
    sandbox_id: str | None
    task_id: str | None
    request: dict[str, JsonValue]
    rules: list[str]
    reason: str
    status: ApprovalStatus
    created_at: float
    expires_at: float
    decided_by: str | None = None
    note: str | None = None

    def info(self, *, replayed: bool = False) -> Approval:
        times = {"created_at": moment(self.created_at), "expires_at": moment(self.expires_at)}
        return Approval.model_validate(vars(self) | times | {"approval_id": self.id, "replayed": replayed})


def _record(row: Row[Any]) -> ApprovalRecord:
    fields = {name: value for name, value in row._mapping.items() if name != "serial"}
    if row.status in _LAPSING and row.expires_at <= time.time():
        fields["status"] = "expired"
    return ApprovalRecord(**fields)


def put(db: Connection, record: ApprovalRecord) -> None:
    db.execute(delete(approvals).where(approvals.c.id == record.id))
    db.execute(insert(approvals), vars(record))


def save(db: Connection, record: ApprovalRecord) -> None:
    db.execute(update(approvals).where(approvals.c.id == record.id), vars(record))


def get(db: Connection, approval_id: str) -> ApprovalRecord | None:
    row = db.execute(select(approvals).where(approvals.c.id == approval_id)).first()
    return _record(row) if row else None


def _pending() -> ColumnElement[bool]:
    return (approvals.c.status == "pending") & (approvals.c.expires_at > time.time())


def count_pending(db: Connection, tenant: str) -> int:
    return db.execute(select(func.count()).where(approvals.c.tenant == tenant, _pending())).scalar_one()


def search(db: Connection, tenant: str | None, *, decided: bool, after: int, limit: int) -> Page[Approval]:
    """Oldest first."""
    query = select(approvals).where(approvals.c.serial > after).order_by(approvals.c.serial).limit(limit + 1)
    query = query.where(approvals.c.tenant == tenant) if tenant else query
    rows = db.execute(query if decided else query.where(_pending())).all()
    next_page = str(rows[limit - 1].serial) if len(rows) > limit else None
    return Page[Approval](items=[_record(row).info() for row in rows[:limit]], next_page=next_page)
