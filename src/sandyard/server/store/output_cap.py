"""Keeps the stored output within its limits, and gives its room back to the disk."""

from collections import Counter
from collections.abc import Callable, Sequence

from sqlalchemy import ColumnElement, Connection, delete, func, select, update

from sandyard.model.units import GIB, MIB
from sandyard.server.store import output
from sandyard.server.store.database import Database
from sandyard.server.store.output import Segment
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.tables import output as rows
from sandyard.server.store.tables import processes, sandboxes

MAX_PER_SANDBOX = 64 * MIB
STEP = MIB  # SQLite writes all that it deletes to its log, so a nearly full disk allows only this much at once

_DEFAULT, _SHARE_OF_DISK = GIB, 20
_ROW_COST = 512  # so that many short outputs are bounded too
_SIZE = func.length(rows.c.data) + _ROW_COST


def drop_oldest(db: Connection, among: ColumnElement[bool], wanted: int) -> int:
    """Delete rows until `wanted` bytes are gone, and return how many are."""
    oldest = select(rows.c.serial, _SIZE).where(among).order_by(rows.c.serial).limit(wanted // _ROW_COST + 1)
    dropped, last = 0, None
    for serial, size in db.execute(oldest).all():
        if dropped < wanted:
            dropped, last = dropped + size, serial
    if last is not None:
        doomed = among, rows.c.serial <= last
        # The record of a process that was cut short has no size, by which a reader could tell that something is gone.
        of_process = rows.c.sandbox_id == processes.c.sandbox_id, rows.c.process_id == processes.c.id
        ends = select(func.max(rows.c.end)).where(*of_process, rows.c.serial <= last)
        affected = processes.c.id.in_(select(rows.c.process_id).where(*doomed))
        db.execute(update(processes).where(affected).values(output_dropped_to=ends.scalar_subquery()))
        db.execute(delete(rows).where(*doomed))
    return dropped


def _trim(db: Connection, limit: int, maximum: int) -> bool:
    """Delete up to about `maximum` bytes of output, and return whether the rest is still over the limit.

    It takes from the tenant that has the most, so that one cannot push out the output of the others.
    """
    by_sandbox = select(sandboxes.c.tenant, rows.c.sandbox_id, func.sum(_SIZE)).join_from(rows, sandboxes)
    held, allowance = Counter[str](), maximum
    for tenant, sandbox_id, size in db.execute(by_sandbox.group_by(sandboxes.c.tenant, rows.c.sandbox_id)).all():
        held[tenant] += size
        if (excess := min(size - MAX_PER_SANDBOX, allowance)) > 0:
            dropped = drop_oldest(db, rows.c.sandbox_id == sandbox_id, excess)
            held[tenant], allowance = held[tenant] - dropped, allowance - dropped
    while (excess := held.total() - limit) > 0 and allowance > 0:
        [(tenant, _)] = held.most_common(1)
        theirs = rows.c.sandbox_id.in_(select(sandboxes.c.id).where(sandboxes.c.tenant == tenant))
        dropped = drop_oldest(db, theirs, min(excess, allowance, max(maximum // 4, STEP)))
        held[tenant], allowance = held[tenant] - dropped, allowance - dropped
    return allowance <= 0


class OutputCap:
    def __init__(self, database: Database, configured: Callable[[], int | None]) -> None:
        self._database, self._configured = database, configured
        usage = database.disk_usage()
        self._default = min(_DEFAULT, usage[0] // _SHARE_OF_DISK) if usage else _DEFAULT
        self._added = 0  # since the last count
        self._trimmed_to: int | None = None

    @property
    def limit(self) -> int:
        return self._configured() or self._default

    def add(self, db: Connection, process: ProcessRecord, segments: Sequence[Segment]) -> None:
        """Store output. Measuring all stored output is slow, so it is trimmed only once much has been added."""
        output.add(db, process, segments)
        self._added += sum(len(segment.data) + _ROW_COST for segment in segments)
        if self._added > min(self.limit // 16, MAX_PER_SANDBOX // 4):
            _trim(db, self.limit, 2 * self._added)
            self._added = 0

    async def _trim_to(self, limit: int) -> None:
        while await self._database.run(_trim, limit, max(limit // 16, STEP)):
            pass

    async def tidy(self) -> None:
        """Catch up with a limit that is new to this server, and shrink the database."""
        if (limit := self.limit) != self._trimmed_to:
            await self._trim_to(limit)
            self._trimmed_to = limit
        # A database from before the limit shrinks only by being copied, and the disk may be too full for that.
        while not await self._database.shrink() and (limit := limit // 2) > STEP:
            usage = self._database.disk_usage()
            if not usage or limit < usage[1] // 8:  # then it is not the output that is too large
                break
            await self._trim_to(limit)
