"""Every change to a sandbox's record, each with its event. These run inside a transaction."""

import time
from dataclasses import replace

from sqlalchemy import Connection

from sandyard.admission.routing import explain
from sandyard.lifecycle.router import Route
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.sandbox import TRANSITIONS, Cleanup, Failure, State, moment
from sandyard.store import images, operations, processes, sandboxes
from sandyard.store.sandboxes import Creation, SandboxRecord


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


def check_name(db: Connection, tenant: str, name: str | None) -> None:
    if name and (other := sandboxes.resolve(db, tenant, name)) and not other.state.final:
        message = f"the live sandbox {other.id} is already named {name!r}; use it, delete it or choose another name"
        raise SandyardError(ErrorCode.CONFLICT, "name_in_use", message, details={"holder": other.id})


def request(db: Connection, record: SandboxRecord) -> None:
    check_name(db, record.tenant, record.request.name)
    sandboxes.add(db, record)
    sandboxes.add_event(db, record, "state", f"requested by {record.owner}", record.request_id)


def enqueue(db: Connection, sandbox_id: str, route: Route) -> SandboxRecord:
    record = load(db, sandbox_id)
    if record.state.final:
        return record
    waiting = replace(record, waiting_for=route.waiting_for)
    return _save(db, waiting, "queued", f"waiting: {explain(route.verdicts)}", record.request_id)


def provision(db: Connection, sandbox_id: str, route: Route) -> SandboxRecord:
    """Does nothing if it was ended, or another took the place, meanwhile."""
    record = load(db, sandbox_id)
    return record if record.state.final or not route.still_has_room(db, record.created_at) else place(db, record, route)


def place(db: Connection, record: SandboxRecord, route: Route) -> SandboxRecord:
    assert route.placement
    message = f"given to backend {route.placement.backend}"
    if route.placement.fallback:
        message += f" as its fallback class {route.request.environment_class}"
    if passed_over := explain(route.verdicts):
        message += f" ({passed_over})"
    placed = replace(
        record, state=State.PROVISIONING, request=route.request, placement=route.placement, creation=Creation.SENT
    )
    return _move(db, record.state, placed, message, record.request_id)


def _note_creation(db: Connection, sandbox_id: str, creation: Creation) -> SandboxRecord:
    sandboxes.save(db, record := replace(load(db, sandbox_id), creation=creation))
    return record


def take_back(db: Connection, sandbox_id: str, why: Failure) -> SandboxRecord:
    """From a backend that has nothing of it."""
    record = _note_creation(db, sandbox_id, Creation.NONE)
    if record.state.final:
        return record
    message = f"taken back, with nothing made: {why.message}"
    return _move(db, record.state, replace(record, state=State.REQUESTED), message, record.request_id)


def give_up(db: Connection, sandbox_id: str, failure: Failure, creation: Creation) -> SandboxRecord:
    _note_creation(db, sandbox_id, creation)
    return end(db, sandbox_id, State.FAILED, failure.message, failure=failure)


def become_ready(db: Connection, sandbox_id: str, instance: Instance) -> SandboxRecord:
    """A sandbox that was ended meanwhile stays so."""
    record = load(db, sandbox_id)
    if record.state.final:
        return _note_creation(db, sandbox_id, Creation.ANSWERED)
    if instance.image_digest:
        images.note_use(db, record.tenant, instance.image_digest)
    ready = replace(
        record,
        state=State.READY,
        creation=Creation.ANSWERED,
        instance=instance,
        ready_at=instance.expires_at - record.request.ttl,
        expires_at=instance.expires_at,
    )
    return _move(db, record.state, ready, f"ready until {_when(instance.expires_at)}", record.request_id)


def finish_extensions(db: Connection, sandbox_id: str, enforced: float) -> SandboxRecord:
    """Settles each request for a deadline that the backend now has."""
    for asked in operations.pending(db, sandbox_id, "extend"):
        if isinstance(asked.result, float) and asked.result <= enforced:
            operations.settle(db, asked.tenant, asked.request_id, "done", asked.result)
            extend(db, sandbox_id, asked.result, asked.request_id)
    return load(db, sandbox_id)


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
