"""Reads and writes sandboxes' records. Only `lifecycle` calls the functions that write."""

from collections.abc import Callable, Collection
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Select,
    bindparam,
    exists,
    func,
    insert,
    or_,
    select,
    true,
    update,
)

from sandyard.model.base import Page
from sandyard.model.mounts import MountInfo
from sandyard.model.names import is_sandbox_id
from sandyard.model.plane import Instance
from sandyard.model.process import ProcessStatus
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import (
    FINAL_STATES,
    RETENTION,
    Cleanup,
    Failure,
    Limits,
    SandboxInfo,
    Selection,
    State,
)
from sandyard.store.database import own_node, remembered
from sandyard.store.prepared import Prepared
from sandyard.store.records import Charges, Creation, Goal, Grant, Origin, Placement, SandboxRecord
from sandyard.store.tables import labels, processes, sandboxes, uses

_BUSY = exists().where(processes.c.sandbox_id == sandboxes.c.id, processes.c.status == ProcessStatus.RUNNING.value)
_ALL = select(sandboxes, _BUSY.label("busy"))
_BY_ID = Prepared(_ALL.where(sandboxes.c.id == bindparam("id")))
_ANY_RUNNING = Prepared(
    select(processes.c.id)
    .where(processes.c.sandbox_id == bindparam("id"), processes.c.status == ProcessStatus.RUNNING.value)
    .limit(1)
)
_STATE = Prepared(select(sandboxes.c.state).where(sandboxes.c.id == bindparam("id")))
_EPOCH = Prepared(select(sandboxes.c.epoch).where(sandboxes.c.id == bindparam("id")))
_INSERT = Prepared(insert(sandboxes))
_UPDATE = Prepared(update(sandboxes).where(sandboxes.c.id == bindparam("of")))
_PLAIN = (
    *("ready_at", "expires_at", "up_since", "used", "ttl_left", "retained_until", "expired_by", "ended_at"),
    *("promised_until", "bill_at"),
)
_MOST_REMEMBERED = 256
_LIVE_STATES = [state.value for state in State if state not in FINAL_STATES]


def _record(row: Row[Any] | SimpleNamespace) -> SandboxRecord:
    return SandboxRecord(
        id=row.id,
        tenant=row.tenant,
        owner=row.owner,
        request_id=row.request_id,
        request=SandboxRequest.model_validate(row.request),
        asked=SandboxRequest.model_validate(row.asked),
        origin=Origin.model_validate(row.origin),
        placement=row.placement and Placement.model_validate(row.placement),
        waiting_for=tuple(row.waiting_for),
        creation=Creation(row.creation),
        state=State(row.state),
        cleanup=Cleanup(row.cleanup),
        failure=row.failure and Failure.model_validate(row.failure),
        instance=row.instance and Instance.model_validate(row.instance),
        goal=row.goal and Goal.model_validate(row.goal),
        grant=Grant.model_validate(row.grant),
        charges=Charges.model_validate(row.charges),
        mounts=tuple(map(MountInfo.model_validate, row.mounts)),
        busy=bool(row.busy),
        **{name: getattr(row, name) for name in ("created_at", "node", "holder", "epoch", *_PLAIN)},
    )


def _held(record: SandboxRecord) -> dict[str, object]:
    """A stopped one holds only its disk, and an ended one all that it did until its cleanup is confirmed."""
    placement = record.placement or record.grant.offer
    size, price = placement.size if placement else Limits(), placement and placement.billable and placement.price
    slots = int(record.state.starting or record.takes_place)
    return {
        "held_for": None if record.cleanup == Cleanup.CONFIRMED else record.tenant,
        "slots": slots,
        "cpus": size.cpus if slots else None,
        "memory": size.memory if slots else None,
        "disk": size.disk,
        "reserved": record.reserved,
        "rate": str(price.per_hour) if price else None,
        "unit": price.unit if price else None,
    }


_PARTS: dict[str, Callable[[Any], object]] = {
    "grant": lambda part: part.model_dump(mode="json", exclude_defaults=True),
    "charges": lambda part: part.model_dump(mode="json", exclude_defaults=True),
    "mounts": lambda parts: [part.model_dump(mode="json") for part in parts],
    "request": lambda part: part.model_dump(mode="json", exclude_none=True),
    **dict.fromkeys(("placement", "failure", "instance", "goal"), lambda part: part and part.model_dump(mode="json")),
}


def _scalars(record: SandboxRecord) -> dict[str, object]:
    return {
        **_held(record),
        "live_name": None if record.state.final else record.request.name,
        "backend": record.placement.backend if record.placement and record.takes_place else None,
        "waiting_for": record.waiting_for,
        "creation": record.creation.value,
        "pinned": record.pinned,
        "image_digest": record.instance.image_digest if record.instance else record.grant.supplies.image_digest,
        "state": record.state.value,
        "cleanup": record.cleanup.value,
        "forget_at": (record.ended_at or 0) + RETENTION if record.cleanup == Cleanup.CONFIRMED else None,
        **{name: getattr(record, name) for name in _PLAIN},
    }


def _changes(old: SandboxRecord | None, new: SandboxRecord) -> dict[str, object]:
    """Leaving out what is the same saves encoding it, and rewriting each index that has it."""
    before, parts = _scalars(old) if old else {}, vars(old) if old else {}
    changed = {name: value for name, value in _scalars(new).items() if not old or before[name] != value}
    return changed | {
        name: dump(part) for name, dump in _PARTS.items() if (part := vars(new)[name]) is not parts.get(name, ...)
    }


def _remember(db: Connection, record: SandboxRecord) -> SandboxRecord:
    known = remembered(db)
    known[record.id] = record
    if len(known) > _MOST_REMEMBERED:
        del known[next(iter(known))]
    return record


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
        "origin": record.origin.model_dump(),
        "created_at": record.created_at,
        "node": record.node,
        "holder": record.holder,
        "epoch": record.epoch,
    }
    _INSERT.change(db, fixed | _changes(None, record))
    _remember(db, record)
    if request.labels:
        db.execute(insert(labels), [{"sandbox_id": record.id, "key": k, "value": v} for k, v in request.labels.items()])


def save(db: Connection, record: SandboxRecord) -> None:
    if changes := _changes(old := remembered(db).get(record.id), record):
        _UPDATE.change(db, {"of": record.id, **changes})
    if old and (old.node, old.holder, old.epoch) == (record.node, record.holder, record.epoch):
        _remember(db, record)
    else:
        remembered(db).pop(record.id, None)


def get(db: Connection, sandbox_id: str) -> SandboxRecord | None:
    known: SandboxRecord | None = remembered(db).get(sandbox_id)
    if known:
        busy = _ANY_RUNNING.first(db, {"id": sandbox_id}) is not None
        return known if busy == known.busy else replace(known, busy=busy)
    row = _BY_ID.first(db, {"id": sandbox_id})
    return _remember(db, _record(SimpleNamespace(**row))) if row else None


def epoch_of(db: Connection, sandbox_id: str) -> int | None:
    if known := remembered(db).get(sandbox_id):
        return int(known.epoch)
    row = _EPOCH.first(db, {"id": sandbox_id})
    return row["epoch"] if row else None


def hand_over(db: Connection, record: SandboxRecord) -> None:
    lease = {"node": record.node, "holder": record.holder, "epoch": record.epoch}
    db.execute(update(sandboxes).where(sandboxes.c.id == record.id).values(lease))
    remembered(db).pop(record.id, None)


def is_ready(db: Connection, sandbox_id: str) -> bool:
    if known := remembered(db).get(sandbox_id):
        return known.state is State.READY
    return _STATE.first(db, {"id": sandbox_id}) == {"state": State.READY}


def resolve(db: Connection, tenant: str, reference: str) -> SandboxRecord | None:
    """By ID, or else the latest of that name, which is the live one if there is one."""
    if is_sandbox_id(reference):
        record = get(db, reference)
        return record if record and record.tenant == tenant else None
    named = _ALL.where(sandboxes.c.tenant == tenant, sandboxes.c.name == reference)
    row = db.execute(named.order_by(sandboxes.c.serial.desc()).limit(1)).first()
    return _record(row) if row else None


_AT_REST = (sandboxes.c.state == State.STOPPED.value) & sandboxes.c.backend.is_(None)


_OPEN = sandboxes.c.cleanup.in_([cleanup.value for cleanup in Cleanup if cleanup != Cleanup.CONFIRMED])


def unsettled(db: Connection, horizon: float, alive: Collection[str]) -> dict[str, State]:
    """Those that are live or not cleaned up, but for the stopped ones that are kept beyond `horizon`.

    They are this node's, or can be taken from a node that is not `alive`."""
    whose = (sandboxes.c.node == own_node(db)) | (~sandboxes.c.pinned & sandboxes.c.node.not_in(alive))
    due = _OPEN, whose, ~_AT_REST | (sandboxes.c.retained_until < horizon)
    rows = db.execute(select(sandboxes.c.id, sandboxes.c.state).where(*due))
    return {row.id: State(row.state) for row in rows}


def just_ended(db: Connection) -> list[str]:
    """This node's whose cleanup has not been tried."""
    waiting = sandboxes.c.cleanup == Cleanup.PENDING.value, sandboxes.c.node == own_node(db)
    return [*db.scalars(select(sandboxes.c.id).where(*waiting))]


def held_by(db: Connection, node: str) -> list[SandboxRecord]:
    """Those that are not history."""
    undecided = sandboxes.c.id.in_(select(uses.c.sandbox_id).where(uses.c.unsettled))
    return [*map(_record, db.execute(_ALL.where(_OPEN | undecided, sandboxes.c.node == node)))]


def count_by_node(db: Connection) -> dict[str, int]:
    rows = db.execute(select(sandboxes.c.node, func.count()).where(_OPEN).group_by(sandboxes.c.node))
    return {row.node: row[1] for row in rows}


def up(db: Connection, tenant: str | None) -> list[SandboxRecord]:
    held = sandboxes.c.held_for == tenant if tenant else sandboxes.c.held_for > ""
    return [*map(_record, db.execute(_ALL.where(held, sandboxes.c.up_since.is_not(None))))]


def census(db: Connection) -> list[Row[str, str, int]]:
    """By tenant and state, how many are live or not cleaned up."""
    groups = sandboxes.c.held_for, sandboxes.c.state
    return [*db.execute(select(*groups, func.count()).where(sandboxes.c.held_for > "").group_by(*groups))]


def to_bill(db: Connection, now: float) -> list[SandboxRecord]:
    return [*map(_record, db.execute(_ALL.where(sandboxes.c.bill_at < now).order_by(sandboxes.c.bill_at).limit(50)))]


def _within(db: Connection, host_bound: bool) -> ColumnElement[bool]:
    """Under one name, each node has a host-bound backend of its own."""
    return sandboxes.c.node == own_node(db) if host_bound else true()


def count_on(db: Connection, backend: str, host_bound: bool, tenant: str | None = None) -> int:
    query = select(func.count()).where(sandboxes.c.backend == backend, _within(db, host_bound))
    return db.execute(query.where(sandboxes.c.held_for == tenant) if tenant else query).scalar_one()


def count_waiting(db: Connection, backend: str, host_bound: bool, before: float) -> int:
    queued = sandboxes.c.cleanup == Cleanup.NOT_STARTED.value, sandboxes.c.state == State.REQUESTED.value
    rows = db.execute(
        select(sandboxes.c.waiting_for).where(*queued, _within(db, host_bound), sandboxes.c.created_at < before)
    )
    return sum(backend in row.waiting_for for row in rows)


def count_live(db: Connection, tenant: str | None = None) -> int:
    """This node's, not counting the stopped ones, which need no server."""
    live = sandboxes.c.cleanup == Cleanup.NOT_STARTED.value, ~_AT_REST, sandboxes.c.node == own_node(db)
    query = select(func.count()).where(*live)
    return db.execute(query.where(sandboxes.c.held_for == tenant) if tenant else query).scalar_one()


def _selected(tenant: str, wanted: Selection) -> Select[Any]:
    ended_too = any(state.final for state in wanted.state) if wanted.state else wanted.include_ended
    whose = sandboxes.c.tenant if ended_too else sandboxes.c.held_for  # whose index has no past sandboxes
    query = _ALL.where(whose == tenant)
    if states := wanted.state:
        query = query.where(sandboxes.c.state.in_({State.READY if s == State.RUNNING else s for s in states}))
        if (State.READY in states) != (State.RUNNING in states):
            query = query.where((sandboxes.c.state != State.READY) | (_BUSY if State.RUNNING in states else ~_BUSY))
    elif not wanted.include_ended:
        query = query.where(sandboxes.c.state.in_(_LIVE_STATES))
    for column, given in ((sandboxes.c.task_id, wanted.task_id), (sandboxes.c.owner, wanted.owner)):
        if given is not None:
            query = query.where(column == given)
    for key, value in wanted.labels.items():
        labelled = select(labels.c.sandbox_id).where(labels.c.key == key, labels.c.value == value)
        has_label = labelled.where(labels.c.sandbox_id == sandboxes.c.id).exists()
        query = query.where(sandboxes.c.id.in_(labelled) if ended_too else has_label)
    return query


def page_of(
    db: Connection,
    tenant: str,
    wanted: Selection,
    *,
    past: int | None,
    limit: int,
    oldest_first: bool = False,
    text: str | None = None,
) -> list[tuple[int, SandboxRecord]]:
    """Each with the number that goes on `past` it."""
    serial, query = sandboxes.c.serial, _selected(tenant, wanted)
    if text:
        query = query.where(or_(*(sandboxes.c[name].icontains(text, autoescape=True) for name in ("name", "id"))))
    if past is not None:
        query = query.where(serial > past if oldest_first else serial < past)
    rows = db.execute(query.order_by(serial if oldest_first else serial.desc()).limit(limit))
    return [(row.serial, _record(row)) for row in rows]


def search(
    db: Connection, tenant: str, wanted: Selection, *, before: int | None, limit: int, text: str | None = None
) -> Page[SandboxInfo]:
    """Newest first."""
    found = page_of(db, tenant, wanted, past=before, limit=limit + 1, text=text)
    next_page = str(found[limit - 1][0]) if len(found) > limit else None
    return Page[SandboxInfo](items=[record.info() for _, record in found[:limit]], next_page=next_page)
