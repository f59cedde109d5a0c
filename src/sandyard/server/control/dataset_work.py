"""What becomes of the work in a sandbox's writable datasets. These run inside a transaction."""

import time
from collections.abc import Callable
from dataclasses import replace

from sqlalchemy import Connection

from sandyard.model.errors import ErrorCode, Hint, SandyardError, invalid
from sandyard.model.mounts import Decision, MountInfo, Work
from sandyard.model.sandbox import moment
from sandyard.server.store import events, sandboxes, uses
from sandyard.server.store.records import SandboxRecord


def move(
    db: Connection,
    record: SandboxRecord,
    old: Work,
    new: Work,
    more: Callable[[MountInfo], dict[str, object]] | None = None,
) -> SandboxRecord:
    """Move the work in all of a sandbox's writable datasets from one state to another."""
    if not any(mount.work == old for mount in record.mounts):
        return record
    waits = new == "awaiting_decision"
    until = moment(time.time() + record.grant.supplies.recovery) if waits else None
    mounts = tuple(
        mount.model_copy(update={"work": new, "recover_until": until, **(more(mount) if more else {})})
        if mount.work
        else mount
        for mount in record.mounts
    )
    record = replace(record, mounts=mounts)
    sandboxes.save(db, record)
    for mount in (mount for mount in mounts if mount.work):
        uses.follow(db, record.id, mount)
        message = f"the work in dataset {mount.name} is {new.replace('_', ' ')}"
        if new == "committed":
            message += f" as version {mount.produced_version}"
        if until:
            message += f" until {until.isoformat(timespec='seconds')}"
        events.add(db, record, "dataset", f"{message} ({mount.problem})" if mount.problem else message, None)
    return record


def at_end(db: Connection, record: SandboxRecord) -> SandboxRecord:
    return move(db, record, "open", "awaiting_decision" if record.ready_at else "discarding")


def _lapsed(mount: MountInfo) -> dict[str, object]:
    failed = f"its commit failed, and was not repeated: {mount.problem}"
    return {"problem": failed if mount.problem else "nobody decided in time"}


def lapse(db: Connection, record: SandboxRecord) -> SandboxRecord:
    if any(mount.recover_until and mount.recover_until.timestamp() < time.time() for mount in record.mounts):
        return move(db, record, "awaiting_decision", "discarding", _lapsed)
    return record


def decide(db: Connection, record: SandboxRecord, decision: Decision | None, *, needed: bool) -> None:
    """Record a commit or a discard, before or after the sandbox's end is recorded."""
    record = lapse(db, record)
    mount = next((mount for mount in record.mounts if mount.work), None)
    if decision == "commit" and not (mount and record.ready_at):
        raise invalid(f"sandbox {record.id} has no work in a writable dataset to commit", "nothing_to_commit")
    if not (mount and mount.work) or decision == "later":
        return
    undecided = mount.work in ("open", "awaiting_decision")
    if decision and undecided:
        new: Work = "committing" if decision == "commit" else "discarding"
        move(db, record, mount.work, new, lambda _: {"problem": None})
    elif decision and not mount.work.startswith(decision):
        why = f", since {mount.problem}" if mount.problem else ""
        message = f"the work of {record.id} in dataset {mount.name} is already {mount.work}{why}"
        raise SandyardError(ErrorCode.CONFLICT, "already_decided", message, sandbox_id=record.id)
    elif undecided and needed and record.ready_at:
        message = f"sandbox {record.id} has written to dataset {mount.name}; delete it with --commit or --discard"
        hint = Hint(action="decide", command=f"sandyard delete {record.id} --commit --yes")
        raise SandyardError(ErrorCode.CONFLICT, "decision_required", message, hint=hint, sandbox_id=record.id)
