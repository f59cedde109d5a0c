"""Usage and latency over time, in equal steps."""

import math
import time
from collections import defaultdict
from decimal import Decimal

from sandyard.model.accounts import Latency, Series, Step
from sandyard.model.money import format_amount
from sandyard.model.sandbox import moment
from sandyard.server.control.accounting.intervals import PAGE_SIZE, visit_all
from sandyard.server.store import ledger
from sandyard.server.store.database import Database
from sandyard.server.store.ledger import Interval

MAX_TIMINGS = 100_000  # of each kind, the newest


def _latency(timed: list[float | None]) -> Latency:
    known = sorted(max(seconds, 0) for seconds in timed if seconds is not None)
    p50, p95 = (round(known[math.ceil(share * len(known)) - 1], 4) if known else None for share in (0.5, 0.95))
    return Latency(count=len(timed), p50=p50, p95=p95)


class _Steps:
    def __init__(self, tenant: str | None, step: int, count: int) -> None:
        self._tenant, self._step, self._count = tenant, step, count
        self._end = (time.time() // step + 1) * step
        self._start = self._end - step * count
        self._seconds = [defaultdict[str, float](float) for _ in range(count)]
        self._amounts = [defaultdict[str, Decimal](Decimal) for _ in range(count)]
        self._unpriced = [0.0] * count
        self._timed: dict[tuple[ledger.Timed, int], list[float | None]] = defaultdict(list)
        self._truncated = False

    def _index(self, at: float) -> int:
        return int((at - self._start) // self._step)

    def _add(self, interval: Interval, *_: object) -> None:
        for index in range(max(self._index(interval.start), 0), min(self._index(interval.end) + 1, self._count)):
            begins = self._start + index * self._step
            part = interval.within(begins, begins + self._step)
            self._seconds[index][part.backend] += part.end - part.start
            if part.unit:
                self._amounts[index][part.unit] += part.amount or 0
            elif part.billable:
                self._unpriced[index] += part.end - part.start

    async def _read_timings(self, database: Database, subject: ledger.Timed) -> None:
        before = None
        for _ in range(MAX_TIMINGS // PAGE_SIZE):
            rows = await database.run(ledger.timings, subject, before, PAGE_SIZE)
            for row in (row for row in rows if self._tenant in (None, row.tenant)):
                self._timed[subject, self._index(row.began)].append(row.ended and row.ended - row.began)
            if len(rows) < PAGE_SIZE or rows[-1].began < self._start:
                return
            before = rows[-1].serial
        self._truncated = True

    def _sum(self, indexes: range) -> Step:
        seconds, amounts = defaultdict[str, float](float), defaultdict[str, Decimal](Decimal)
        for index in indexes:
            for backend, more in self._seconds[index].items():
                seconds[backend] += more
            for unit, amount in self._amounts[index].items():
                amounts[unit] += amount
        return Step(
            start=moment(self._start + indexes[0] * self._step),
            usage_seconds={backend: round(total, 3) for backend, total in seconds.items()},
            cost={unit: format_amount(amount) for unit, amount in amounts.items()},
            unpriced_seconds=round(sum(self._unpriced[index] for index in indexes), 3),
            starts=_latency([each for index in indexes for each in self._timed["starts", index]]),
            commands=_latency([each for index in indexes for each in self._timed["commands", index]]),
        )

    async def read(self, database: Database) -> Series:
        await visit_all(database, self._tenant, self._start, self._end, (), self._add)
        await self._read_timings(database, "starts")
        await self._read_timings(database, "commands")
        items = [self._sum(range(index, index + 1)) for index in range(self._count)]
        return Series(step=self._step, items=items, total=self._sum(range(self._count)), truncated=self._truncated)


async def series(database: Database, tenant: str | None, step: int, count: int) -> Series:
    return await _Steps(tenant, step, count).read(database)
