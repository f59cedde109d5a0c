"""Goes through the time that sandboxes were up, whether that is over or not."""

import time
from collections.abc import Callable, Mapping, Sequence

from sqlalchemy import Connection

from sandyard.server.store import ledger, queries, sandboxes
from sandyard.server.store.database import Database
from sandyard.server.store.ledger import Interval

PAGE_SIZE = 1000  # other transactions wait for each page

Visit = Callable[[Interval, str, str | None, Mapping[str, str | None]], None]  # with its owner, task and labels


async def visit_all(
    database: Database, tenant: str | None, start: float, end: float, keys: Sequence[str], visit: Visit
) -> None:
    """Call `visit` for each interval that overlaps this time, and each open one, with the labels in `keys`."""
    after = 0

    def read(db: Connection) -> bool:
        """Visit a page, and return whether more follow. Open intervals come with the last, so each counts once."""
        nonlocal after
        rows = ledger.page(db, tenant, start, end, keys, after, PAGE_SIZE)
        for row in rows:
            labels = dict(zip(keys, row[len(row) - len(keys) :], strict=True))
            visit(queries.decode(Interval, row._mapping), row.owner, row.task_id, labels)
            after = row.serial
        for record in sandboxes.up(db, tenant) if len(rows) < PAGE_SIZE else ():
            request = record.request
            visit(ledger.open_interval(record, time.time()), record.owner, request.task_id, request.labels)
        return len(rows) == PAGE_SIZE

    while await database.run(read):
        pass
