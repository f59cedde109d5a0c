"""What sandboxes hold now, and the time and money that they have used."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Literal

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from sandyard.server.store import queries
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.records import SandboxRecord
from sandyard.server.store.tables import intervals, labels, processes, sandboxes, tallies

DAY = 86400

Timed = Literal["starts", "commands"]


@dataclass(frozen=True)
class Allocation:
    sandboxes: int
    cpus: float
    memory: int
    disk: int


@dataclass(frozen=True)
class TimeSpan:
    """A stretch of time that is reserved, and may have begun."""

    start: float
    end: float
    rate: str | None = None
    unit: str | None = None
    count: int = 1  # of the sandboxes that are up for it; `rate` is that of them all


@dataclass
class Tally:
    seconds: float = 0
    amounts: dict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))


@dataclass(frozen=True)
class Interval:
    sandbox_id: str
    tenant: str
    backend: str
    start: float
    end: float
    billable: bool
    amount: Decimal | None
    unit: str | None
    settled: bool

    def within(self, start: float, end: float) -> "Interval":
        """Return the part of this interval between two times, with that share of its amount."""
        if start <= self.start and self.end <= end:
            return self
        start, end = max(start, self.start), min(end, self.end)
        share = Decimal(end - start) / Decimal(self.end - self.start)
        return replace(self, start=start, end=end, amount=self.amount and self.amount * share)

    def by_day(self) -> Iterator[tuple[int, "Interval"]]:
        first = int(self.start // DAY)
        for day in range(first, max(math.ceil(self.end / DAY), first + 1)):
            yield day, self.within(day * DAY, (day + 1) * DAY)


_OTHERS = sandboxes.c.held_for == bindparam("tenant"), sandboxes.c.id != bindparam("but")
_SUMS = (func.sum(sandboxes.c[name]).label(name) for name in ("slots", "cpus", "memory", "disk"))
_HELD = Prepared(select(*_SUMS).where(*_OTHERS))
_SPAN = sandboxes.c.up_since, sandboxes.c.reserved, sandboxes.c.rate, sandboxes.c.unit
_SPANS = Prepared(select(*_SPAN).where(*_OTHERS, sandboxes.c.reserved.is_not(None)))
_PRICE = sandboxes.c.rate, sandboxes.c.unit
_RESERVED = Prepared(select(func.sum(sandboxes.c.reserved).label("seconds"), *_PRICE).where(*_OTHERS).group_by(*_PRICE))
_DAYS = tallies.c.tenant == bindparam("tenant"), tallies.c.day >= bindparam("first"), tallies.c.day < bindparam("end")
_TALLIES = Prepared(select(tallies.c.unit, tallies.c.seconds, tallies.c.amount).where(*_DAYS))
_KEY = [tallies.c[name] == bindparam(f"of_{name}") for name in ("tenant", "day", "unit")]
_TALLY = Prepared(select(tallies.c.seconds, tallies.c.amount).where(*_KEY))
_SET_TALLY, _NEW_TALLY = Prepared(update(tallies).where(*_KEY)), Prepared(insert(tallies))
_INSERT = Prepared(insert(intervals))


def held(db: Connection, tenant: str, except_id: str = "") -> Allocation:
    [row] = _HELD.all(db, {"tenant": tenant, "but": except_id})
    return Allocation(row["slots"] or 0, round(row["cpus"] or 0, 6), int(row["memory"] or 0), int(row["disk"] or 0))


def spans(db: Connection, tenant: str, now: float, except_id: str = "") -> list[TimeSpan]:
    """Return the reserved time of each sandbox. One that is not up yet is taken to start now."""
    found = []
    for row in _SPANS.all(db, {"tenant": tenant, "but": except_id}):
        start = row["up_since"] or now
        found.append(TimeSpan(start, start + row["reserved"], row["rate"], row["unit"]))
    return found


def reserved(db: Connection, tenant: str, except_id: str = "") -> list[TimeSpan]:
    """Return the reserved time as one sum for each price, with no real start. This is far quicker than `spans`."""
    rows = _RESERVED.all(db, {"tenant": tenant, "but": except_id})
    return [TimeSpan(0, row["seconds"] or 0, row["rate"], row["unit"]) for row in rows]


def tallied(db: Connection, tenant: str, start: float, end: float) -> Tally:
    """Return a tenant's total of closed intervals between two midnights."""
    total = Tally()
    for row in _TALLIES.all(db, {"tenant": tenant, "first": int(start // DAY), "end": int(end // DAY)}):
        total.seconds += row["seconds"]
        if row["unit"]:
            total.amounts[row["unit"]] += Decimal(row["amount"])
    return total


def tenants(db: Connection) -> set[str]:
    return set(db.scalars(select(tallies.c.tenant).distinct()))


def _tally(db: Connection, interval: Interval, sign: int) -> None:
    for day, part in interval.by_day():
        key = {"tenant": interval.tenant, "day": day, "unit": interval.unit or ""}
        where = {f"of_{name}": value for name, value in key.items()}
        before = _TALLY.first(db, where) or {"seconds": 0, "amount": 0}
        after = {
            "seconds": before["seconds"] + sign * (part.end - part.start),
            "amount": str(Decimal(before["amount"]) + sign * (part.amount or 0)),
        }
        if not _SET_TALLY.change(db, where | after):
            _NEW_TALLY.change(db, key | after)


def add(db: Connection, interval: Interval) -> None:
    _INSERT.change(db, vars(interval) | {"amount": None if interval.amount is None else str(interval.amount)})
    _tally(db, interval, 1)


def open_interval(record: SandboxRecord, at: float) -> Interval:
    assert record.up_since and record.placement
    placement, seconds = record.placement, record.up_for(at)
    price = placement.price if placement.billable else None
    amount, unit = (price.of(seconds), price.unit) if price else (None, None)
    when = record.up_since, record.up_since + seconds
    return Interval(record.id, record.tenant, placement.backend, *when, placement.billable, amount, unit, False)


def restate(db: Connection, whole: Interval) -> None:
    """Spread a provider's bill over a sandbox's intervals, in place of the amounts from its price."""
    ours = intervals.c.sandbox_id == whole.sandbox_id
    before = queries.load(db, Interval, select(intervals).where(ours))
    db.execute(delete(intervals).where(ours))
    left = whole.amount or Decimal(0)
    seconds = sum(each.end - each.start for each in before)
    for interval in before:
        _tally(db, interval, -1)
    for interval in before[:-1]:
        share = round((whole.amount or 0) * Decimal((interval.end - interval.start) / (seconds or 1)), 9)
        add(db, replace(whole, start=interval.start, end=interval.end, amount=share))
        left -= share
    last = before[-1] if before else whole
    add(db, replace(whole, start=last.start, end=last.end, amount=left))


def page(
    db: Connection, tenant: str | None, start: float, end: float, keys: Sequence[str], after: int, limit: int
) -> list[Row[Any]]:
    """Return the intervals that overlap this time, each with its owner and task, and last the labels in `keys`."""
    own = select(labels.c.value).where(labels.c.sandbox_id == intervals.c.sandbox_id)
    values = (own.where(labels.c.key == key) for key in keys)
    query = select(intervals, sandboxes.c.owner, sandboxes.c.task_id, *(each.scalar_subquery() for each in values))
    query = query.select_from(intervals.join(sandboxes)).where(intervals.c.end > start, intervals.c.start < end)
    query = query.where(intervals.c.tenant == tenant) if tenant else query
    return queries.page(db, query, after=after, limit=limit)[0]


def timings(db: Connection, subject: Timed, before: int | None, limit: int) -> list[Row[Any]]:
    """Return how long sandboxes took to start, or commands to end, newest first.

    They are of all tenants, so that a page is as quick for a tenant with few.
    """
    table, end = (sandboxes, sandboxes.c.ready_at) if subject == "starts" else (processes, processes.c.ended_at)
    query = select(table.c.serial, table.c.tenant, table.c.created_at.label("began"), end.label("ended"))
    return queries.page(db, query, after=before, limit=limit, newest_first=True)[0]
