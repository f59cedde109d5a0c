"""Processes' records."""

import time
from collections.abc import Collection
from dataclasses import dataclass, replace

from sqlalchemy import Connection, bindparam, delete, insert, select, true, update

from sandyard.model.base import Model, Page
from sandyard.model.network import Denial
from sandyard.model.plane import ProcessState
from sandyard.model.process import ProcessInfo, ProcessStatus, StdinInfo
from sandyard.model.sandbox import moment
from sandyard.server.store import queries
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.tables import processes


class ProcessResult(Model):
    """A process's result. `known` is false if nobody saw how the process ended."""

    known: bool
    message: str | None = None
    exit_code: int | None = None
    signal: int | None = None
    truncated: bool = False
    stdout_size: int | None = None
    stderr_size: int | None = None
    denials: list[Denial] = []
    hint: str | None = None
    memory_kills: int = 0
    stdin: StdinInfo | None = None


_NOT_ENDED = ProcessResult(known=False)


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
    result: ProcessResult | None = None
    ended_at: float | None = None
    pid: int | None = None
    max_output_stated: bool = False
    output_open: bool = False  # it has ended, and something that it left running could still write when last seen
    output_dropped_to: int = 0  # the cursor up to which its stored output has given way to newer
    backend: str | None = None
    main: bool = False

    @property
    def running(self) -> bool:
        return self.status == ProcessStatus.RUNNING

    @property
    def output_size(self) -> int | None:
        """The size of all its output, or None until its end has been seen."""
        result = self.result or _NOT_ENDED
        return (result.stdout_size or 0) + (result.stderr_size or 0) if result.known else None

    def with_output(self, state: ProcessState) -> "ProcessRecord":
        """Return this ended process with the output sizes and the `output_open` of `state`."""
        sizes = {"stdout_size": state.stdout_size, "stderr_size": state.stderr_size, "truncated": state.truncated}
        result = (self.result or _NOT_ENDED).model_copy(update=sizes)
        return replace(self, result=result, output_open=state.output_open)

    def cut_short(self, status: ProcessStatus, why: str) -> "ProcessRecord":
        return replace(self, status=status, result=ProcessResult(known=False, message=why), ended_at=time.time())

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
            main=self.main,
            status=self.status,
            exit_code=result.exit_code,
            signal=result.signal,
            message=result.message,
            start_confirmed=self.start_confirmed,
            result_known=result.known,
            truncated=result.truncated,
            output_open=self.output_open,
            max_output=self.max_output,
            max_output_stated=self.max_output_stated,
            stdout_size=result.stdout_size,
            stderr_size=result.stderr_size,
            denials=result.denials,
            hint=result.hint,
            memory_kills=result.memory_kills,
            started_at=moment(self.created_at),
            ended_at=moment(self.ended_at),
            replayed=replayed,
        )


_RUNNING = processes.c.status == ProcessStatus.RUNNING.value
_INSERT = Prepared(insert(processes))
_BY_ID = select(processes).where(processes.c.id == bindparam("id"))
_UPDATE_RUNNING = Prepared(update(processes).where(processes.c.id == bindparam("of"), _RUNNING))
_RUNNING_IN = select(processes).where(processes.c.sandbox_id == bindparam("of"), _RUNNING)


def add(db: Connection, record: ProcessRecord) -> None:
    _INSERT.change(db, vars(record))


def get(db: Connection, process_id: str) -> ProcessRecord | None:
    return queries.first(db, ProcessRecord, _BY_ID, id=process_id)


def by_ids(db: Connection, ids: Collection[str]) -> dict[str, ProcessRecord]:
    found = queries.load(db, ProcessRecord, select(processes).where(processes.c.id.in_(ids))) if ids else []
    return {record.id: record for record in found}


def refreshed(db: Connection, record: ProcessRecord) -> ProcessRecord:
    return get(db, record.id) or record


def save(db: Connection, record: ProcessRecord) -> bool:
    """Update a running process. Return False, and change nothing, if its end is on record already."""
    values = {
        "of": record.id,
        "status": record.status.value,
        "start_confirmed": record.start_confirmed,
        "result": record.result and record.result.model_dump(exclude_defaults=True),
        "ended_at": record.ended_at,
        "pid": record.pid,
        "output_open": record.output_open,
    }
    return bool(_UPDATE_RUNNING.change(db, values))


def save_late_output(db: Connection, record: ProcessRecord) -> None:
    """Update the output sizes and `output_open` of a process that ended with its output open."""
    assert record.result
    values = {"result": record.result.model_dump(exclude_defaults=True), "output_open": record.output_open}
    db.execute(update(processes).where(processes.c.id == record.id, processes.c.output_open).values(values))


def remove(db: Connection, process_id: str) -> None:
    db.execute(delete(processes).where(processes.c.id == process_id))


def running_in(db: Connection, sandbox_id: str) -> list[ProcessRecord]:
    return queries.load(db, ProcessRecord, _RUNNING_IN, of=sandbox_id)


def unfinished_in(db: Connection, sandbox_id: str) -> list[ProcessRecord]:
    """Return a sandbox's processes that are running, or whose output is still open."""
    query = select(processes).where(processes.c.sandbox_id == sandbox_id, _RUNNING | processes.c.output_open)
    return queries.load(db, ProcessRecord, query)


def search(
    db: Connection, sandbox_id: str, *, running: bool, after: int, limit: int, newest_first: bool = False
) -> Page[ProcessInfo]:
    """Return a page of processes. `after` is where the last page ended, in either order, or 0."""
    query = select(processes).where(processes.c.sandbox_id == sandbox_id, _RUNNING if running else true())
    rows, next_page = queries.page(db, query, after=after or None, limit=limit, newest_first=newest_first)
    items = [queries.decode(ProcessRecord, row._mapping).info() for row in rows]
    return Page[ProcessInfo](items=items, next_page=next_page)
