"""Reads and writes sandboxes' records. Only `control` calls the functions that write."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection, Row, Select, bindparam, exists, func, insert, or_, select, true, update

from sandyard.model.base import Page
from sandyard.model.names import is_sandbox_id
from sandyard.model.process import ProcessStatus
from sandyard.model.sandbox import FINAL_STATES, RETENTION, Cleanup, Limits, SandboxInfo, Selection, State
from sandyard.server.store import queries
from sandyard.server.store.database import loaded, own_node
from sandyard.server.store.erasing import erasable, without_variables
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.records import SandboxRecord
from sandyard.server.store.tables import labels, processes, sandboxes, uses

NOT_CLEANED_UP = sandboxes.c.cleanup.in_([cleanup.value for cleanup in Cleanup if cleanup != Cleanup.CONFIRMED])
_STOPPED = (sandboxes.c.state == State.STOPPED.value) & sandboxes.c.backend.is_(None)
_RUNNING = (processes.c.status == ProcessStatus.RUNNING.value) & ~processes.c.main
_BUSY = exists().where(processes.c.sandbox_id == sandboxes.c.id, _RUNNING)
_ALL = select(sandboxes, sandboxes.c.goal.label("desired_state"), _BUSY.label("busy"))
_BY_ID = Prepared(_ALL.where(sandboxes.c.id == bindparam("id")))
_ANY_RUNNING = Prepared(select(processes.c.id).where(processes.c.sandbox_id == bindparam("id"), _RUNNING).limit(1))
_STATE = Prepared(select(sandboxes.c.state).where(sandboxes.c.id == bindparam("id")))
_EPOCH = Prepared(select(sandboxes.c.epoch).where(sandboxes.c.id == bindparam("id")))
_INSERT = Prepared(insert(sandboxes))
_UPDATE = Prepared(update(sandboxes).where(sandboxes.c.id == bindparam("of")))
_FIXED = "id", "tenant", "owner", "request_id", "created_at", "node", "holder", "epoch"  # `save` leaves these alone
_PLAIN = (
    *("ready_at", "expires_at", "up_since", "used", "ttl_left", "retained_until", "expired_by", "ended_at"),
    *("promised_until", "bill_at"),
)
_LIVE_STATES = [state.value for state in State if state not in FINAL_STATES]


def _held(record: SandboxRecord) -> dict[str, object]:
    """Return the quota columns. A stopped sandbox holds only its disk, and an ended one all until its cleanup."""
    placement = record.placement or record.grant.offer
    size = placement.size if placement else Limits()
    price = placement and placement.billable and placement.price
    slots = int(record.state.starting or record.holds_slot)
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


_COLUMN_NAMES = {"desired_state": "goal"}
_PARTS: dict[str, Callable[[Any], object]] = {
    **dict.fromkeys(("grant", "charges"), lambda part: part.model_dump(mode="json", exclude_defaults=True)),
    "mounts": lambda parts: [part.model_dump(mode="json") for part in parts],
    "request": lambda part: erasable(part.model_dump(mode="json", exclude_none=True), part.env),
    **dict.fromkeys(
        ("placement", "failure", "instance", "desired_state"), lambda part: part and part.model_dump(mode="json")
    ),
}


def _scalars(record: SandboxRecord) -> dict[str, object]:
    return {
        **_held(record),
        "live_name": None if record.state.final else record.request.name,
        "backend": record.placement.backend if record.placement and record.holds_slot else None,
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
    """Return the columns that differ. Skipping the rest saves encoding them and rewriting their indexes."""
    before = _scalars(old) if old else {}
    changed = {name: value for name, value in _scalars(new).items() if not old or before[name] != value}
    for name, dump in _PARTS.items():
        if not old or getattr(new, name) is not getattr(old, name):
            changed[_COLUMN_NAMES.get(name, name)] = dump(getattr(new, name))
    return changed


def add(db: Connection, record: SandboxRecord) -> None:
    request = record.request
    fixed = {
        **{name: getattr(record, name) for name in _FIXED},
        "name": request.name,
        "task_id": request.task_id,
        "stack_id": record.member and record.member.stack_id,
        "stack_name": record.member and record.member.stack_name,
        "asked": _PARTS["request"](record.asked),
        "origin": record.origin.model_dump(),
    }
    _INSERT.change(db, fixed | _changes(None, record))
    loaded(db)[record.id] = record
    if request.labels:
        db.execute(insert(labels), [{"sandbox_id": record.id, "key": k, "value": v} for k, v in request.labels.items()])


def save(db: Connection, record: SandboxRecord) -> None:
    record = without_variables(db, record)
    old = loaded(db).get(record.id)
    if changes := _changes(old, record):
        _UPDATE.change(db, {"of": record.id, **changes})
    if old and (old.node, old.holder, old.epoch) == (record.node, record.holder, record.epoch):
        loaded(db)[record.id] = record
    else:
        loaded(db).pop(record.id, None)


def get(db: Connection, sandbox_id: str) -> SandboxRecord | None:
    known: SandboxRecord | None = loaded(db).get(sandbox_id)
    if known:
        busy = _ANY_RUNNING.first(db, {"id": sandbox_id}) is not None
        return known if busy == known.busy else replace(known, busy=busy)
    if not (row := _BY_ID.first(db, {"id": sandbox_id})):
        return None
    record = loaded(db)[sandbox_id] = queries.decode(SandboxRecord, row)
    return record


def epoch_of(db: Connection, sandbox_id: str) -> int | None:
    row = _EPOCH.first(db, {"id": sandbox_id})
    return row["epoch"] if row else None


def hand_over(db: Connection, record: SandboxRecord) -> None:
    lease = {"node": record.node, "holder": record.holder, "epoch": record.epoch}
    db.execute(update(sandboxes).where(sandboxes.c.id == record.id).values(lease))
    loaded(db).pop(record.id, None)


def is_ready(db: Connection, sandbox_id: str) -> bool:
    return _STATE.first(db, {"id": sandbox_id}) == {"state": State.READY}


def resolve(db: Connection, tenant: str, reference: str) -> SandboxRecord | None:
    """Find a sandbox by ID, or else the latest of that name, which is the live one if there is one."""
    if is_sandbox_id(reference):
        record = get(db, reference)
        return record if record and record.tenant == tenant else None
    named = _ALL.where(sandboxes.c.tenant == tenant, sandboxes.c.name == reference)
    return queries.first(db, SandboxRecord, named.order_by(sandboxes.c.serial.desc()).limit(1))


def unsettled(db: Connection, horizon: float, alive: Collection[str]) -> dict[str, State]:
    """Return the sandboxes that are live or not cleaned up, except stopped ones that are kept beyond `horizon`. They
    are this node's, or can be taken from a node that is not `alive`."""
    whose = (sandboxes.c.node == own_node(db)) | (~sandboxes.c.pinned & sandboxes.c.node.not_in(alive))
    due = NOT_CLEANED_UP, whose, ~_STOPPED | (sandboxes.c.retained_until < horizon)
    rows = db.execute(select(sandboxes.c.id, sandboxes.c.state).where(*due))
    return {row.id: State(row.state) for row in rows}


def just_ended(db: Connection) -> list[str]:
    """Return this node's sandboxes whose cleanup has not been tried."""
    waiting = sandboxes.c.cleanup == Cleanup.PENDING.value, sandboxes.c.node == own_node(db)
    return [*db.scalars(select(sandboxes.c.id).where(*waiting))]


def held_by(db: Connection, node: str) -> list[SandboxRecord]:
    """Return a node's sandboxes that are not cleaned up, or that have undecided work in a dataset."""
    undecided = sandboxes.c.id.in_(select(uses.c.sandbox_id).where(uses.c.unsettled))
    return queries.load(db, SandboxRecord, _ALL.where(NOT_CLEANED_UP | undecided, sandboxes.c.node == node))


def count_by_node(db: Connection) -> dict[str, int]:
    rows = db.execute(select(sandboxes.c.node, func.count()).where(NOT_CLEANED_UP).group_by(sandboxes.c.node))
    return {row.node: row[1] for row in rows}


def up(db: Connection, tenant: str | None) -> list[SandboxRecord]:
    held = sandboxes.c.held_for == tenant if tenant else sandboxes.c.held_for > ""
    return queries.load(db, SandboxRecord, _ALL.where(held, sandboxes.c.up_since.is_not(None)))


def count_by_state(db: Connection) -> list[Row[str, str, int]]:
    """Count the sandboxes that are live or not cleaned up, by tenant and state."""
    groups = sandboxes.c.held_for, sandboxes.c.state
    return [*db.execute(select(*groups, func.count()).where(sandboxes.c.held_for > "").group_by(*groups))]


def to_bill(db: Connection, now: float) -> list[SandboxRecord]:
    due = _ALL.where(sandboxes.c.bill_at < now).order_by(sandboxes.c.bill_at)
    return queries.load(db, SandboxRecord, due.limit(50))


def count_live(db: Connection, tenant: str | None = None) -> int:
    """Count this node's live sandboxes, except the stopped ones, which need no server."""
    live = sandboxes.c.cleanup == Cleanup.NOT_STARTED.value, ~_STOPPED, sandboxes.c.node == own_node(db)
    return queries.count(db, *live, sandboxes.c.held_for == tenant if tenant else true())


def _selected(tenant: str, wanted: Selection, text: str | None = None) -> Select[Any]:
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
    if text:
        query = query.where(or_(*(sandboxes.c[name].icontains(text, autoescape=True) for name in ("name", "id"))))
    for key, value in wanted.labels.items():
        labelled = select(labels.c.sandbox_id).where(labels.c.key == key, labels.c.value == value)
        has_label = labelled.where(labels.c.sandbox_id == sandboxes.c.id).exists()
        query = query.where(sandboxes.c.id.in_(labelled) if ended_too else has_label)
    return query


def search(
    db: Connection,
    tenant: str,
    wanted: Selection,
    *,
    before: int | None,
    limit: int,
    text: str | None = None,
    oldest_first: bool = False,
) -> Page[SandboxInfo]:
    """List sandboxes, by default newest first. `before` is the `next_page` of the page before this one."""
    query = _selected(tenant, wanted, text)
    rows, next_page = queries.page(db, query, after=before, limit=limit, newest_first=not oldest_first)
    items = [queries.decode(SandboxRecord, row._mapping).info() for row in rows]
    return Page[SandboxInfo](items=items, next_page=next_page)
