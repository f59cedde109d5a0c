"""Time and cost, added up by group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from sandyard.accounting.intervals import visit_all
from sandyard.model.accounts import Usage, UsageRow
from sandyard.model.base import suggest
from sandyard.model.errors import invalid
from sandyard.model.money import Cost, format_amount
from sandyard.store.database import Database
from sandyard.store.ledger import Interval

MOST_GROUPS = 100_000

_LABEL = "label:"
_GROUPS = "tenant", "owner", "task", "backend", "sandbox"


@dataclass
class _Sum:
    sandboxes: set[str] = field(default_factory=set)
    seconds: float = 0
    amount: Decimal = Decimal(0)
    settled: bool = True


class _Adder:
    def __init__(self, by: list[str], start: float, end: float) -> None:
        self._by, self._start, self._end = by, start, end
        self._sums: dict[tuple[tuple[str | None, ...], bool, str | None], _Sum] = {}

    def add(self, interval: Interval, owner: str, task: str | None, labels: Mapping[str, str | None]) -> None:
        if interval.end <= self._start or interval.start >= self._end:
            return
        part = interval.within(self._start, self._end)
        known = dict(zip(_GROUPS, (part.tenant, owner, task, part.backend, part.sandbox_id), strict=True))
        group = tuple(known[name] if name in known else labels.get(name.removeprefix(_LABEL)) for name in self._by)
        total = self._sums.setdefault((group, part.billable, part.unit), _Sum())
        if len(self._sums) > MOST_GROUPS:
            raise invalid(f"that gives more than {MOST_GROUPS:,} rows; group by less, or take a shorter time")
        total.sandboxes.add(part.sandbox_id)
        total.seconds += part.end - part.start
        total.amount += part.amount or 0
        total.settled &= part.settled

    def rows(self) -> list[UsageRow]:
        return [
            UsageRow(
                group=dict(zip(self._by, group, strict=True)),
                sandboxes=len(total.sandboxes),
                usage_seconds=round(total.seconds, 3),
                billable=billable,
                cost=Cost(amount=format_amount(total.amount), unit=unit, settled=total.settled) if unit else None,
            )
            for (group, billable, unit), total in sorted(
                self._sums.items(), key=lambda item: ([name or "" for name in item[0][0]], item[0][2] or "")
            )
        ]


async def usage(
    database: Database, tenant: str | None, by: list[str], since: datetime | None, until: datetime | None
) -> Usage:
    for name in by:
        if name not in _GROUPS and not (name.startswith(_LABEL) and name != _LABEL):
            raise invalid(f"usage cannot be grouped by {name[:80]!r}; {suggest(name, [*_GROUPS, f'{_LABEL}KEY'])}")
    if since and until and since >= until:
        raise invalid("since must be before until")
    by = [*dict.fromkeys(by)]
    keys = [name.removeprefix(_LABEL) for name in by if name.startswith(_LABEL)]
    start, end = since.timestamp() if since else 0, until.timestamp() if until else math.inf
    adder = _Adder(by, start, end)
    await visit_all(database, tenant, start, end, keys, adder.add)
    return Usage(by=by, since=since, until=until, items=adder.rows())
