"""Goes through the time that sandboxes were up, whether that is over or not."""

import time
from collections.abc import Callable, Mapping, Sequence

from sqlalchemy import Connection

from sandyard.store import ledger, sandboxes
from sandyard.store.database import Database
from sandyard.store.ledger import Interval

AT_ONCE = 1000  # other transactions wait for each page

Visit = Callable[[Interval, str, str | None, Mapping[str, str | None]], None]  # with its owner, task and labels


async def visit_all(
    database: Database, tenant: str | None, start: float, end: float, keys: Sequence[str], visit: Visit
) -> None:
    """Those that reach into that time, and all open ones. `keys` are the labels that are wanted."""
    after = 0

    def read(db: Connection) -> bool:
        """Says whether there is more. The open intervals come with the last page, so each is counted once."""
        nonlocal after
        rows = ledger.page(db, tenant, start, end, keys, after, AT_ONCE)
        for row in rows:
            labels = dict(zip(keys, row[len(row) - len(keys) :], strict=True))
            visit(ledger.interval_of(row), row.owner, row.task_id, labels)
            after = row.serial
        for record in sandboxes.up(db, tenant) if len(rows) < AT_ONCE else ():
            request = record.request
            visit(ledger.open_interval(record, time.time()), record.owner, request.task_id, request.labels)
        return len(rows) == AT_ONCE

    while await database.run(read):
        pass
