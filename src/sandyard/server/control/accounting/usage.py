"""Time and cost, added up by group."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal

from sandyard.model.accounts import Usage, UsageRow
from sandyard.model.base import suggest
from sandyard.model.errors import invalid
from sandyard.model.money import Cost, format_amount
from sandyard.server.control.accounting.intervals import visit_all
from sandyard.server.store.database import Database
from sandyard.server.store.ledger import Interval

MAX_GROUPS = 100_000

_LABEL = "label:"
_GROUPS = "tenant", "owner", "task", "backend", "sandbox"


@dataclass
class _Sum:
    sandboxes: set[str] = field(default_factory=set)
    seconds: float = 0
    amount: Decimal = Decimal(0)
    settled: bool = True

    def add(self, part: Interval) -> None:
        self.sandboxes.add(part.sandbox_id)
        self.seconds += part.end - part.start
        self.amount += part.amount or 0
        self.settled &= part.settled

    def row(self, group: dict[str, str | None], billable: bool, unit: str | None) -> UsageRow:
        cost = Cost(amount=format_amount(self.amount), unit=unit, settled=self.settled) if unit else None
        seconds = round(self.seconds, 3)
        return UsageRow(group=group, sandboxes=len(self.sandboxes), usage_seconds=seconds, billable=billable, cost=cost)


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
    start = since.timestamp() if since else 0
    end = until.timestamp() if until else math.inf
    sums = defaultdict[tuple[tuple[str | None, ...], bool, str | None], _Sum](_Sum)  # by group, billable and unit

    def add(interval: Interval, owner: str, task: str | None, labels: Mapping[str, str | None]) -> None:
        if interval.end <= start or interval.start >= end:
            return
        part = interval.within(start, end)
        known = dict(zip(_GROUPS, (part.tenant, owner, task, part.backend, part.sandbox_id), strict=True))
        group = tuple(known[name] if name in known else labels.get(name.removeprefix(_LABEL)) for name in by)
        sums[group, part.billable, part.unit].add(part)
        if len(sums) > MAX_GROUPS:
            raise invalid(f"that gives more than {MAX_GROUPS:,} rows; group by less, or take a shorter time")

    await visit_all(database, tenant, start, end, keys, add)
    in_order = sorted(sums.items(), key=lambda item: ([name or "" for name in item[0][0]], item[0][2] or ""))
    rows = [total.row(dict(zip(by, group, strict=True)), billable, unit) for (group, billable, unit), total in in_order]
    return Usage(by=by, since=since, until=until, items=rows)
