"""Sandboxes' records and events. Only `lifecycle` calls the functions that write."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from types import SimpleNamespace
from typing import Any

from pydantic import JsonValue
from sqlalchemy import Connection, Row, bindparam, exists, func, insert, select, update

from sandyard.model.base import Model, Page
from sandyard.model.capabilities import CostClass, Price
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.request import ID_PREFIX, Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FINAL_STATES, Cleanup, Event, Failure, SandboxInfo, State, moment
from sandyard.store.prepared import Prepared
from sandyard.store.tables import events, labels, processes, sandboxes


class Placement(Model):
    """The backend that a sandbox was given to, as it was configured then."""

    backend: str
    driver: str
    options: dict[str, JsonValue]
    isolation: Isolation
    arch: str
    cost_class: CostClass
    region: str | None
    price: Price | None
    fallback: bool
    image: str | None  # the one that was asked for, or the backend's `base`
    at: float


class Creation(StrEnum):
    """What is known of the call that makes a sandbox on its backend."""

    NONE = "none"  # it was not made, or made nothing
    SENT = "sent"  # it may yet take effect
    ANSWERED = "answered"


@dataclass(frozen=True)
class SandboxRecord:
    id: str
    tenant: str
    owner: str
    request_id: str
    asked: SandboxRequest
    request: SandboxRequest  # with its class filled in
    created_at: float
    state: State = State.REQUESTED
    placement: Placement | None = None  # the latest
    waiting_for: tuple[str, ...] = ()  # the backends in whose queues it stands
    creation: Creation = Creation.NONE
    cleanup: Cleanup = Cleanup.NOT_STARTED
    failure: Failure | None = None
    instance: Instance | None = None
    ready_at: float | None = None
    expires_at: float | None = None
    ended_at: float | None = None
    busy: bool = False  # it has a live process

    def info(self, *, replayed: bool = False) -> SandboxInfo:
        request, placement = self.request, None if self.state == State.REQUESTED else self.placement
        until = self.ended_at or min(time.time(), self.expires_at or 0)
        return SandboxInfo(
            sandbox_id=self.id,
            name=request.name,
            state=State.RUNNING if self.state == State.READY and self.busy else self.state,
            usable=self.state == State.READY,
            cleanup=self.cleanup,
            failure=self.failure,
            backend=placement.backend if placement else None,
            isolation=placement.isolation if placement else None,
            cost_class=placement.cost_class if placement else None,
            region=placement.region if placement else None,
            environment_class=request.environment_class,
            fallback=bool(placement and placement.fallback),
            template=None if request.image else request.template or "base",
            image=placement.image if placement else request.image,
            image_digest=self.instance.image_digest if self.instance else None,
            network=request.network or Network.NONE,
            limits=self.instance.limits if self.instance else None,
            workdir=self.instance.workdir if self.instance else None,
            labels=request.labels,
            task_id=request.task_id,
            tenant=self.tenant,
            owner=self.owner,
            request_id=self.request_id,
            created_at=moment(self.created_at),
            ready_at=moment(self.ready_at),
            expires_at=moment(self.expires_at),
            ended_at=moment(self.ended_at),
            usage_seconds=round(max(until - self.ready_at, 0), 3) if self.ready_at else 0,
            replayed=replayed,
        )


_BUSY = exists().where(processes.c.sandbox_id == sandboxes.c.id, processes.c.status == ProcessStatus.RUNNING.value)
_ALL = select(sandboxes, _BUSY.label("busy"))
_BY_ID = Prepared(_ALL.where(sandboxes.c.id == bindparam("id")))
_STATE = Prepared(select(sandboxes.c.state).where(sandboxes.c.id == bindparam("id")))
_INSERT, _INSERT_EVENT = Prepared(insert(sandboxes)), Prepared(insert(events))
_UPDATE = Prepared(update(sandboxes).where(sandboxes.c.id == bindparam("of")))
_LIVE_STATES = [state.value for state in State if state not in FINAL_STATES]


def _record(row: Row[Any] | SimpleNamespace) -> SandboxRecord:
    return SandboxRecord(
        id=row.id,
        tenant=row.tenant,
        owner=row.owner,
        request_id=row.request_id,
        request=SandboxRequest.model_validate(row.request),
        asked=SandboxRequest.model_validate(row.asked),
        placement=row.placement and Placement.model_validate(row.placement),
        waiting_for=tuple(row.waiting_for),
        creation=Creation(row.creation),
        state=State(row.state),
        cleanup=Cleanup(row.cleanup),
        failure=row.failure and Failure.model_validate(row.failure),
        instance=row.instance and Instance.model_validate(row.instance),
        created_at=row.created_at,
        ready_at=row.ready_at,
        expires_at=row.expires_at,
        ended_at=row.ended_at,
        busy=bool(row.busy),
    )


def _changing(record: SandboxRecord) -> dict[str, object]:
    takes_place = record.creation != Creation.NONE and record.cleanup != Cleanup.CONFIRMED
    return {
        "live_name": None if record.state.final else record.request.name,
        "request": record.request.model_dump(mode="json", exclude_none=True),
        "placement": record.placement and record.placement.model_dump(mode="json"),
        "backend": record.placement.backend if record.placement and takes_place else None,
        "waiting_for": record.waiting_for,
        "creation": record.creation.value,
        "image_digest": record.instance and record.instance.image_digest,
        "state": record.state.value,
        "cleanup": record.cleanup.value,
        "failure": record.failure and record.failure.model_dump(mode="json"),
        "instance": record.instance and record.instance.model_dump(mode="json"),
        "ready_at": record.ready_at,
        "expires_at": record.expires_at,
        "ended_at": record.ended_at,
    }


def add(db: Connection, record: SandboxRecord) -> None:
    request = record.request
    fixed = {
        "id": record.id,
        "tenant": record.tenant,
        "owner": record.owner,
        "name": request.name,
        "task_id": request.task_id,
        "request_id": record.request_id,
        "asked": record.asked.model_dump(mode="json", exclude_none=True),
        "created_at": record.created_at,
    }
    _INSERT.change(db, fixed | _changing(record))
    if request.labels:
        db.execute(insert(labels), [{"sandbox_id": record.id, "key": k, "value": v} for k, v in request.labels.items()])


def save(db: Connection, record: SandboxRecord) -> None:
    _UPDATE.change(db, {"of": record.id, **_changing(record)})


def get(db: Connection, sandbox_id: str) -> SandboxRecord | None:
    row = _BY_ID.first(db, {"id": sandbox_id})
    return _record(SimpleNamespace(**row)) if row else None


def is_ready(db: Connection, sandbox_id: str) -> bool:
    return _STATE.first(db, {"id": sandbox_id}) == {"state": State.READY}


def resolve(db: Connection, tenant: str, reference: str) -> SandboxRecord | None:
    """By ID, or else the latest of that name, which is the live one if there is one."""
    if reference.startswith(ID_PREFIX):
        record = get(db, reference)
        return record if record and record.tenant == tenant else None
    named = _ALL.where(sandboxes.c.tenant == tenant, sandboxes.c.name == reference)
    row = db.execute(named.order_by(sandboxes.c.serial.desc()).limit(1)).first()
    return _record(row) if row else None


def unsettled(db: Connection) -> dict[str, State]:
    """Those that are live, or whose cleanup is not confirmed."""
    open_cleanups = [cleanup.value for cleanup in Cleanup if cleanup != Cleanup.CONFIRMED]
    rows = db.execute(select(sandboxes.c.id, sandboxes.c.state).where(sandboxes.c.cleanup.in_(open_cleanups)))
    return {row.id: State(row.state) for row in rows}


def count_on(db: Connection, backend: str) -> int:
    """A sandbox keeps its place until its cleanup is confirmed."""
    return db.execute(select(func.count()).where(sandboxes.c.backend == backend)).scalar_one()


def count_waiting(db: Connection, backend: str, before: float) -> int:
    queued = sandboxes.c.cleanup == Cleanup.NOT_STARTED.value, sandboxes.c.state == State.REQUESTED.value
    rows = db.execute(select(sandboxes.c.waiting_for).where(*queued, sandboxes.c.created_at < before))
    return sum(backend in row.waiting_for for row in rows)


def count_live(db: Connection) -> int:
    return db.execute(select(func.count()).where(sandboxes.c.cleanup == Cleanup.NOT_STARTED.value)).scalar_one()


def search(
    db: Connection,
    tenant: str,
    *,
    states: Sequence[State],
    include_ended: bool,
    with_labels: Mapping[str, str],
    before: int | None,
    limit: int,
) -> Page[SandboxInfo]:
    """Newest first."""
    query = _ALL.where(sandboxes.c.tenant == tenant).order_by(sandboxes.c.serial.desc()).limit(limit + 1)
    if states:
        query = query.where(sandboxes.c.state.in_({State.READY if s == State.RUNNING else s for s in states}))
        if (State.READY in states) != (State.RUNNING in states):
            query = query.where((sandboxes.c.state != State.READY) | (_BUSY if State.RUNNING in states else ~_BUSY))
    elif not include_ended:
        query = query.where(sandboxes.c.state.in_(_LIVE_STATES))
    for key, value in with_labels.items():
        labelled = select(labels.c.sandbox_id).where(labels.c.key == key, labels.c.value == value)
        query = query.where(sandboxes.c.id.in_(labelled))
    if before is not None:
        query = query.where(sandboxes.c.serial < before)
    rows = db.execute(query).all()
    next_page = str(rows[limit - 1].serial) if len(rows) > limit else None
    return Page[SandboxInfo](items=[_record(row).info() for row in rows[:limit]], next_page=next_page)


def add_event(db: Connection, record: SandboxRecord, kind: str, message: str, request_id: str | None) -> None:
    values = {
        "sandbox_id": record.id,
        "time": time.time(),
        "type": kind,
        "state": record.state.value,
        "cleanup": record.cleanup.value,
        "failure_category": record.failure and record.failure.category.value,
        "message": message.encode(errors="replace").decode(),
        "request_id": request_id,
    }
    _INSERT_EVENT.change(db, values)


def list_events(db: Connection, tenant: str, sandbox_id: str | None, after: int, limit: int) -> Page[Event]:
    """Oldest first."""
    query = select(events).join(sandboxes).where(sandboxes.c.tenant == tenant, events.c.serial > after)
    if sandbox_id:
        query = query.where(events.c.sandbox_id == sandbox_id)
    rows = db.execute(query.order_by(events.c.serial).limit(limit + 1)).all()
    items = [Event.model_validate({**row._mapping, "event_id": row.serial, "time": moment(row.time)}) for row in rows]
    return Page[Event](items=items[:limit], next_page=str(rows[limit - 1].serial) if len(rows) > limit else None)
