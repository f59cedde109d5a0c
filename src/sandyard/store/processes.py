"""Processes' records."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from sandyard.model.base import Model, Page
from sandyard.model.network import Denial
from sandyard.model.process import ProcessInfo, ProcessStatus
from sandyard.model.sandbox import moment
from sandyard.store.prepared import Prepared
from sandyard.store.tables import processes


class Ending(Model):
    """`known` is false where nobody saw how the process ended."""

    known: bool
    message: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    truncated: bool = False
    stdout_size: int | None = None
    stderr_size: int | None = None
    denials: list[Denial] = []


_NOT_ENDED = Ending(known=False)


@dataclass(frozen=True)
class ProcessRecord:
    id: str
    sandbox_id: str
    tenant: str
    task_id: str | None
    boot_id: str
    request_id: str
    command: str | list[str]
    user: str
    secrets: list[str]
    terminal: bool
    timeout: float | None
    max_output: int
    created_at: float
    status: ProcessStatus = ProcessStatus.RUNNING
    start_confirmed: bool = False
    result: Ending | None = None
    ended_at: float | None = None
    pid: int | None = None

    @property
    def running(self) -> bool:
        return self.status == ProcessStatus.RUNNING

    @property
    def output_size(self) -> int | None:
        """None until its end has been seen."""
        result = self.result or _NOT_ENDED
        return (result.stdout_size or 0) + (result.stderr_size or 0) if result.known else None

    def cut_short(self, status: ProcessStatus, why: str) -> "ProcessRecord":
        return replace(self, status=status, result=Ending(known=False, message=why), ended_at=time.time())

    def info(self, *, replayed: bool = False) -> ProcessInfo:
        result = self.result or _NOT_ENDED
        return ProcessInfo(
            process_id=self.id,
            sandbox_id=self.sandbox_id,
            request_id=self.request_id,
            pid=self.pid,
            command=self.command,
            user=self.user,
            terminal=self.terminal,
            status=self.status,
            exit_code=result.exit_code,
            signal=result.signal,
            message=result.message,
            start_confirmed=self.start_confirmed,
            result_known=result.known,
            truncated=result.truncated,
            max_output=self.max_output,
            stdout_size=result.stdout_size,
            stderr_size=result.stderr_size,
            denials=result.denials,
            started_at=moment(self.created_at),
            ended_at=moment(self.ended_at),
            replayed=replayed,
        )


_RUNNING = processes.c.status == ProcessStatus.RUNNING.value
_INSERT = Prepared(insert(processes))
_BY_ID = select(processes).where(processes.c.id == bindparam("id"))
_UPDATE_RUNNING = Prepared(update(processes).where(processes.c.id == bindparam("of"), _RUNNING))
_RUNNING_IN = select(processes).where(processes.c.sandbox_id == bindparam("of"), _RUNNING)


def _record(row: Row[Any]) -> ProcessRecord:
    fields = {name: value for name, value in row._mapping.items() if name != "serial"}
    fields.update(status=ProcessStatus(row.status), result=row.result and Ending(**row.result))
    return ProcessRecord(**fields)


def add(db: Connection, record: ProcessRecord) -> None:
    _INSERT.change(db, vars(record))


def get(db: Connection, process_id: str) -> ProcessRecord | None:
    row = db.execute(_BY_ID, {"id": process_id}).first()
    return _record(row) if row else None


def by_ids(db: Connection, ids: Collection[str]) -> dict[str, ProcessRecord]:
    return {row.id: _record(row) for row in db.execute(select(processes).where(processes.c.id.in_(ids)))} if ids else {}


def refreshed(db: Connection, record: ProcessRecord) -> ProcessRecord:
    return get(db, record.id) or record


def save(db: Connection, record: ProcessRecord) -> bool:
    """Says whether it did: an ending that is already recorded stands."""
    values = {
        "of": record.id,
        "status": record.status.value,
        "start_confirmed": record.start_confirmed,
        "result": record.result and record.result.model_dump(exclude_defaults=True),
        "ended_at": record.ended_at,
        "pid": record.pid,
    }
    return bool(_UPDATE_RUNNING.change(db, values))


def remove(db: Connection, process_id: str) -> None:
    db.execute(delete(processes).where(processes.c.id == process_id))


def running_in(db: Connection, sandbox_id: str) -> list[ProcessRecord]:
    return [_record(row) for row in db.execute(_RUNNING_IN, {"of": sandbox_id})]


def search(
    db: Connection, sandbox_id: str, *, running: bool, after: int, limit: int, newest_first: bool = False
) -> Page[ProcessInfo]:
    """`after` is where the last page ended, in either order, or 0."""
    serial = processes.c.serial
    query = select(processes).where(processes.c.sandbox_id == sandbox_id)
    query = query.where(serial < after if newest_first and after else serial > after)
    query = query.order_by(serial.desc() if newest_first else serial).limit(limit + 1)
    rows = db.execute(query.where(_RUNNING) if running else query).all()
    next_page = str(rows[limit - 1].serial) if len(rows) > limit else None
    return Page[ProcessInfo](items=[_record(row).info() for row in rows[:limit]], next_page=next_page)
