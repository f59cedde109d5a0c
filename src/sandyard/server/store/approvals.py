"""Requests that wait for an admin, and what the admin said."""

import time
from dataclasses import dataclass, replace
from typing import Any

from pydantic import JsonValue
from sqlalchemy import ColumnElement, Connection, Row, delete, insert, select, update

from sandyard.model.access import Approval, ApprovalStatus
from sandyard.model.base import Page
from sandyard.model.sandbox import moment
from sandyard.server.store import queries
from sandyard.server.store.tables import approvals

TTL = 86400  # how long one waits for its decision, and a decision holds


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

    def info(self) -> Approval:
        times = {"created_at": moment(self.created_at), "expires_at": moment(self.expires_at)}
        return Approval.model_validate(vars(self) | times | {"approval_id": self.id})


def _record(row: Row[Any]) -> ApprovalRecord:
    record = queries.decode(ApprovalRecord, row._mapping)
    has_lapsed = record.status in ("pending", "approved") and record.expires_at <= time.time()
    return replace(record, status="expired") if has_lapsed else record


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
    return queries.count(db, approvals.c.tenant == tenant, _pending())


def search(db: Connection, tenant: str | None, *, decided: bool, after: int, limit: int) -> Page[Approval]:
    """Return a page of approvals, oldest first."""
    query = select(approvals).filter_by(tenant=tenant) if tenant else select(approvals)
    rows, next_page = queries.page(db, query if decided else query.where(_pending()), after=after, limit=limit)
    return Page[Approval](items=[_record(row).info() for row in rows], next_page=next_page)
