"""Every change to a sandbox's record, each with its event. These run inside a transaction."""

import time
from dataclasses import replace

from sqlalchemy import Connection

from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.sandbox import TRANSITIONS, Cleanup, Failure, State, moment
from sandyard.store import processes, sandboxes
from sandyard.store.sandboxes import SandboxRecord


class IllegalTransitionError(Exception):
    pass


def load(db: Connection, sandbox_id: str) -> SandboxRecord:
    record = sandboxes.get(db, sandbox_id)
    assert record, f"{sandbox_id} has no record"
    return record


def resolve(db: Connection, tenant: str, reference: str) -> SandboxRecord:
    if record := sandboxes.resolve(db, tenant, reference):
        return record
    hint = Hint(action="list", command="sandyard list")
    raise SandyardError(ErrorCode.NOT_FOUND, "sandbox_not_found", f"there is no sandbox {reference[:80]!r}", hint=hint)


def _save(db: Connection, record: SandboxRecord, kind: str, message: str, request_id: str | None) -> SandboxRecord:
    sandboxes.save(db, record)
    sandboxes.add_event(db, record, kind, message, request_id)
    return record


def _move(db: Connection, old: State, record: SandboxRecord, message: str, request_id: str | None) -> SandboxRecord:
    if record.state not in TRANSITIONS.get(old, ()):
        raise IllegalTransitionError(f"{record.id} cannot go from {old} to {record.state}")
    return _save(db, record, "state", message, request_id)


def request(db: Connection, record: SandboxRecord) -> None:
    if (
        (name := record.request.name)
        and (other := sandboxes.resolve(db, record.tenant, name))
        and not other.state.final
    ):
        message = f"the live sandbox {other.id} is already named {name!r}; use it, delete it or choose another name"
        raise SandyardError(ErrorCode.CONFLICT, "name_in_use", message, details={"holder": other.id})
    sandboxes.add(db, record)
    sandboxes.add_event(db, record, "state", f"requested by {record.owner}", record.request_id)


def provision(db: Connection, record: SandboxRecord) -> SandboxRecord:
    message = f"given to backend {record.placement.backend}"
    return _move(db, record.state, replace(record, state=State.PROVISIONING), message, record.request_id)


def become_ready(db: Connection, sandbox_id: str, instance: Instance) -> SandboxRecord:
    """Does nothing to a sandbox that was ended meanwhile."""
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    started = instance.expires_at - record.request.ttl
    ready = replace(record, state=State.READY, instance=instance, ready_at=started, expires_at=instance.expires_at)
    return _move(db, record.state, ready, f"ready until {_when(instance.expires_at)}", record.request_id)


def extend(db: Connection, sandbox_id: str, deadline: float, request_id: str | None) -> SandboxRecord:
    record = load(db, sandbox_id)
    if record.state.final or deadline <= (record.expires_at or 0):
        return record
    return _save(db, replace(record, expires_at=deadline), "extended", f"extended to {_when(deadline)}", request_id)


def end(
    db: Connection,
    sandbox_id: str,
    state: State,
    message: str,
    *,
    failure: Failure | None = None,
    at: float | None = None,
    request_id: str | None = None,
) -> SandboxRecord:
    """The first ending stands."""
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    # Only a caller's own delete is known to have cut a process short. Otherwise it may have ended unseen.
    status = ProcessStatus.CANCELLED if request_id else ProcessStatus.LOST
    processes.end_all(db, sandbox_id, status, f"its sandbox ended first ({state})")
    ended = replace(
        record, state=state, cleanup=Cleanup.PENDING, failure=failure, ended_at=at or time.time(), busy=False
    )
    return _move(db, record.state, ended, message, request_id)


def note_cleanup(db: Connection, sandbox_id: str, cleanup: Cleanup, message: str) -> SandboxRecord:
    record = load(db, sandbox_id)
    return (
        record if record.cleanup == cleanup else _save(db, replace(record, cleanup=cleanup), "cleanup", message, None)
    )


def _when(timestamp: float) -> str:
    return moment(timestamp).isoformat(timespec="seconds")
