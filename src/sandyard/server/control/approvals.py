"""An admin's decision on a request that waits for approval. These functions run inside a transaction."""

import time
from dataclasses import replace
from typing import Literal

from sqlalchemy import Connection

from sandyard.model.access import Approval, Caller
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.store import approvals, events, sandboxes
from sandyard.server.store.approvals import ApprovalRecord
from sandyard.server.store.events import Decision


def find(db: Connection, caller: Caller, approval_id: str) -> ApprovalRecord:
    if (record := approvals.get(db, approval_id)) and caller.scope in (None, record.tenant):
        return record
    raise not_found("approval_not_found", f"there is no approval {approval_id[:80]!r}", "sandyard approval list")


def decide(
    db: Connection, context: RequestContext, approval_id: str, status: Literal["approved", "denied"], note: str | None
) -> Approval:
    """Approve or deny a request. That can be reversed until the request has gone through."""
    admin = context.caller.owner
    record = find(db, context.caller, approval_id)
    if record.status == "used":
        raise SandyardError(ErrorCode.CONFLICT, "approval_used", f"{approval_id} is used: its request has gone through")
    if record.status == "expired":
        message = f"{approval_id} is expired: its request must be made again"
        raise SandyardError(ErrorCode.CONFLICT, "approval_expired", message)
    record = replace(record, status=status, decided_by=admin, note=note, expires_at=time.time() + approvals.TTL)
    approvals.save(db, record)
    context.record(db)
    message = f"{record.kind}: {admin} {status} {approval_id}"
    events.add_decision(
        db,
        Decision("approval_granted" if status == "approved" else "approval_denied", ", ".join(record.rules)),
        f"{message} ({note})" if note else message,
        sandboxes.get(db, record.sandbox_id) if record.sandbox_id else None,
        **{name: getattr(record, name) for name in ("tenant", "owner", "task_id", "request_id")},
    )
    return record.info()
