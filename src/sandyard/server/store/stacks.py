"""Finds stacks. A stack has no row of its own: it is the sandboxes that carry its ID, so the two cannot disagree."""

import time
from dataclasses import dataclass
from decimal import Decimal

from sqlalchemy import Connection, bindparam, func, select

from sandyard.model.base import Page
from sandyard.model.money import Cost, format_amount
from sandyard.model.sandbox import FINAL_STATES, Cleanup, SandboxInfo, State
from sandyard.model.stack import WITH_STACK, ServiceInfo, StackInfo, is_stack_id
from sandyard.server.store import idempotency, sandboxes, tables
from sandyard.server.store.database import announce
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.records import SandboxRecord

_TABLE = tables.sandboxes.c
_IDS = Prepared(select(_TABLE.id).where(_TABLE.stack_id == bindparam("id")).order_by(_TABLE.serial))
_WORST_FIRST = Cleanup.UNKNOWN, Cleanup.PENDING, Cleanup.NOT_STARTED, Cleanup.CONFIRMED


@dataclass(frozen=True)
class ChangedTogether:
    """Announces that these sandboxes' records have changed because another service's did."""

    ids: list[str]
    have_ended: bool = False


def members(db: Connection, stack_id: str) -> list[SandboxRecord]:
    """Return a stack's sandboxes, in the order in which they start."""
    return [record for row in _IDS.all(db, {"id": stack_id}) if (record := sandboxes.get(db, row["id"]))]


def others(db: Connection, record: SandboxRecord) -> list[SandboxRecord]:
    """Return the other services of a sandbox's stack, or none if it is in no stack."""
    return [each for each in members(db, record.member.stack_id) if each.id != record.id] if record.member else []


def time_left(records: list[SandboxRecord]) -> float | None:
    """Return the ttl with which a service that resumes ends together with these, or None if none of them runs."""
    now = time.time()
    running = [record.deadline - now for record in records if record.state.up]
    booting = [record.reserved for record in records if record.state == State.STOPPED and record.reserved]
    return max(*running, *booting, 1) if running or booting else None


def announce_change(db: Connection, changed: list[SandboxRecord], *, have_ended: bool = False) -> None:
    if changed:
        announce(db, ChangedTogether([record.id for record in changed], have_ended))


def resolve(db: Connection, tenant: str, reference: str) -> list[SandboxRecord]:
    """Find a stack by ID, or else the latest of that name, which is the live one if there is one."""
    if not is_stack_id(reference):
        named = select(_TABLE.stack_id).where(_TABLE.tenant == tenant, _TABLE.stack_name == reference)
        reference = db.scalar(named.order_by(_TABLE.serial.desc()).limit(1)) or ""
    return [record for record in members(db, reference) if record.tenant == tenant]


def awaits_extension(db: Connection, stack_id: str) -> bool:
    return any(idempotency.pending(db, record.id, "extend") for record in members(db, stack_id))


def _total(costs: list[Cost | None]) -> Cost | None:
    known = [cost for cost in costs if cost]
    if len(known) < len(costs):
        return None
    amount = sum((Decimal(cost.amount) for cost in known), Decimal(0))
    return Cost(amount=format_amount(amount), unit=known[0].unit, settled=all(cost.settled for cost in known))


def _state_of(infos: list[SandboxInfo], cause: SandboxInfo | None) -> State:
    states = [info.state for info in infos]
    if states[0].final:
        return cause.state if cause else states[0]
    if any(state.starting for state in states):
        return State.PROVISIONING
    return State.STOPPED if set(states) == {State.STOPPED} else State.READY


def info_of(records: list[SandboxRecord]) -> StackInfo:
    services = {
        member.service: ServiceInfo(
            sandbox=record.info(),
            addresses={each.network: each.address.ip for each in member.interfaces},
            has_way_out=member.has_way_out,
            ports=member.container.ports,
            stack_volumes=[each.name for each in member.container.stack_volumes],
        )
        for record in records
        if (member := record.member)
    }
    infos, first = [each.sandbox for each in services.values()], records[0].member
    assert first
    failed = [info for info in infos if info.failure and info.failure.native != WITH_STACK]
    failure = None
    if (cause := next(iter(failed), None)) and cause.failure:
        failure = cause.failure.model_copy(update={"message": f"the service {cause.service}: {cause.failure.message}"})
    return StackInfo(
        stack_id=first.stack_id,
        name=first.stack_name,
        state=_state_of(infos, cause),
        pending=next((info.pending for info in infos if info.pending), None),
        cleanup=min((info.cleanup for info in infos), key=_WORST_FIRST.index),
        failure=failure,
        backend=infos[0].backend,
        services=services,
        request_id=infos[0].request_id,
        created_at=infos[0].created_at,
        expires_at=min((info.expires_at for info in infos if info.expires_at), default=None),
        cost=_total([info.cost for info in infos]),
    )


def search(db: Connection, tenant: str, *, include_ended: bool, before: int | None, limit: int) -> Page[StackInfo]:
    """List stacks, newest first. `before` is the `next_page` of the page before this one."""
    first = func.min(_TABLE.serial)
    live = _TABLE.held_for == tenant, _TABLE.state.not_in([state.value for state in FINAL_STATES])
    query = select(_TABLE.stack_id, first).where(_TABLE.stack_id.is_not(None)).group_by(_TABLE.stack_id)
    query = query.where(_TABLE.tenant == tenant) if include_ended else query.where(*live)
    if before is not None:
        query = query.having(first < before)
    rows = db.execute(query.order_by(first.desc()).limit(limit + 1)).all()
    items = [info_of(members(db, row[0])) for row in rows[:limit]]
    return Page[StackInfo](items=items, next_page=str(rows[limit - 1][1]) if len(rows) > limit else None)
