"""An admin's answer to a request that waits for approval."""

import time
from dataclasses import replace
from typing import Literal

from sqlalchemy import Connection

from sandyard.lifecycle.requests import Change
from sandyard.model.access import Approval, Caller
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.store import approvals, events, sandboxes
from sandyard.store.approvals import ApprovalRecord
from sandyard.store.events import Decision


def find(db: Connection, caller: Caller, approval_id: str) -> ApprovalRecord:
    if (record := approvals.get(db, approval_id)) and caller.scope in (None, record.tenant):
        return record
    hint = Hint(action="list", command="sandyard approval list")
    raise SandyardError(
        ErrorCode.NOT_FOUND, "approval_not_found", f"there is no approval {approval_id[:80]!r}", hint=hint
    )


def rule(
    db: Connection, change: Change, approval_id: str, status: Literal["approved", "denied"], note: str | None
) -> Approval:
    """A ruling can be reversed until the request has gone through."""
    intent, caller = change.intent(f"approval {status}", approval_id, note), change.caller
    earlier, record = intent.earlier(db), find(db, caller, approval_id)
    if earlier:
        return record.info(replayed=True)
    if record.status in ("used", "expired"):
        advice = "its request has gone through" if record.status == "used" else "its request must be made again"
        raise SandyardError(
            ErrorCode.CONFLICT, f"approval_{record.status}", f"{approval_id} is {record.status}: {advice}"
        )
    record = replace(
        record, status=status, decided_by=caller.owner, note=note, expires_at=time.time() + approvals.LASTS
    )
    approvals.save(db, record)
    intent.record(db, None, "done")
    events.add_decision(
        db,
        Decision("approval_granted" if status == "approved" else "approval_denied", ", ".join(record.rules)),
        f"{record.kind}: {caller.owner} {status} {approval_id}" + f" ({note})" * bool(note),
        sandboxes.get(db, record.sandbox_id) if record.sandbox_id else None,
        **{name: getattr(record, name) for name in ("tenant", "owner", "task_id", "request_id")},
    )
    return record.info()
