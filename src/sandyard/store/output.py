"""The copy of processes' output that outlives their sandboxes."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from sandyard.model.process import Chunk, Stream
from sandyard.model.units import KIB, MIB
from sandyard.store.prepared import Prepared
from sandyard.store.processes import ProcessRecord
from sandyard.store.tables import output

HEAD = TAIL = 512 * KIB
MOST_OF_A_SANDBOX = 64 * MIB

_PIECE = struct.Struct("<BI")
_OF_PROCESS = output.c.sandbox_id == bindparam("of_sandbox"), output.c.process_id == bindparam("of_process")
_INSERT = Prepared(insert(output))
_SELECT = Prepared(select(output.c.start, output.c.end, output.c.data).where(*_OF_PROCESS).order_by(output.c.start))


@dataclass
class Run:
    """Output with no gap in it."""

    start: int
    end: int
    data: bytearray = field(default_factory=bytearray)

    def append(self, stream: Stream, data: bytes) -> None:
        self.data += _PIECE.pack(stream == "stderr", len(data)) + data
        self.end += len(data)

    def extend_head(self, chunk: Chunk) -> None:
        """Takes as much of it as follows on without a gap and lies in the head."""
        if chunk.cursor - len(chunk.data) == self.end < HEAD:
            self.append(chunk.stream, chunk.data[: HEAD - self.end])

    def since(self, position: int) -> "Run":
        if position <= self.start:
            return self
        rest = Run(position, position)
        for chunk in chunks([self], position):
            rest.append(chunk.stream, chunk.data)
        return rest


def _key(process: ProcessRecord) -> dict[str, str]:
    return {"of_sandbox": process.sandbox_id, "of_process": process.id}


def add(db: Connection, process: ProcessRecord, runs: Sequence[Run]) -> None:
    for run in runs:
        _INSERT.change(db, {"sandbox_id": process.sandbox_id, "process_id": process.id, **vars(run)})
    if runs and runs[-1].end > HEAD + TAIL:
        middle = output.c.start >= HEAD, output.c.end <= runs[-1].end - TAIL
        db.execute(delete(output).where(*_OF_PROCESS, *middle), _key(process))


def trim(db: Connection, sandbox_id: str) -> None:
    """The oldest gives way."""
    ours, size = output.c.sandbox_id == sandbox_id, 0
    sizes = select(output.c.serial, func.length(output.c.data)).where(ours).order_by(output.c.serial.desc())
    for serial, length in db.execute(sizes).all():
        if (size := size + length) > MOST_OF_A_SANDBOX:
            db.execute(delete(output).where(ours, output.c.serial <= serial))
            return


def load(db: Connection, process: ProcessRecord) -> list[Run]:
    return [Run(**row) for row in _SELECT.all(db, _key(process))]


def end_of(db: Connection, process: ProcessRecord) -> int:
    return db.scalar(select(func.max(output.c.end)).where(*_OF_PROCESS), _key(process)) or 0


def chunks(runs: Sequence[Run], cursor: int) -> Iterator[Chunk]:
    for run in runs:
        position, at = run.start, 0
        while at < len(run.data):
            is_stderr, size = _PIECE.unpack_from(run.data, at)
            at, position = at + _PIECE.size + size, position + size
            if (new := min(position - cursor, size)) > 0:
                data = bytes(run.data[at - new : at])
                yield Chunk("stderr" if is_stderr else "stdout", data, position, position - new - cursor)
                cursor = position
