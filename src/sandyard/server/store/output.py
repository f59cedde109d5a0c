"""The copy of processes' output that outlives their sandboxes."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection, bindparam, delete, func, insert, select

from sandyard.model.process import Chunk, Stream
from sandyard.model.units import KIB
from sandyard.server.store.prepared import Prepared
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.tables import output

HEAD = TAIL = 512 * KIB

_PIECE = struct.Struct("<BI")
_OF_PROCESS = output.c.sandbox_id == bindparam("of_sandbox"), output.c.process_id == bindparam("of_process")
_INSERT = Prepared(insert(output))
_SELECT = Prepared(select(output.c.start, output.c.end, output.c.data).where(*_OF_PROCESS).order_by(output.c.start))


@dataclass
class Segment:
    """A stretch of output with no gap in it."""

    start: int
    end: int
    data: bytearray = field(default_factory=bytearray)

    def append(self, stream: Stream, data: bytes) -> None:
        self.data += _PIECE.pack(stream == "stderr", len(data)) + data
        self.end += len(data)

    def since(self, position: int) -> "Segment":
        if position <= self.start:
            return self
        rest = Segment(position, position)
        for chunk in chunks([self], position):
            rest.append(chunk.stream, chunk.data)
        return rest


def _key(process: ProcessRecord) -> dict[str, str]:
    return {"of_sandbox": process.sandbox_id, "of_process": process.id}


def add(db: Connection, process: ProcessRecord, segments: Sequence[Segment]) -> None:
    for segment in segments:
        _INSERT.change(db, {"sandbox_id": process.sandbox_id, "process_id": process.id, **vars(segment)})


def not_yet_stored(db: Connection, process: ProcessRecord, segments: Sequence[Segment]) -> list[Segment]:
    end = db.scalar(select(func.max(output.c.end)).where(*_OF_PROCESS), _key(process)) or 0
    return [segment.since(end) for segment in segments if segment.end > end]


def remove(db: Connection, process: ProcessRecord, start: int, end: int) -> None:
    """Remove the output between those offsets. No segment reaches across `start`."""
    begun = *_OF_PROCESS, output.c.start >= start, output.c.start < end
    across = select(output.c.start, output.c.end, output.c.data).where(*begun, output.c.end > end)
    rest = [Segment(*row).since(end) for row in db.execute(across, _key(process))]
    db.execute(delete(output).where(*begun), _key(process))
    add(db, process, rest)


def load(db: Connection, process: ProcessRecord) -> list[Segment]:
    return [Segment(**row) for row in _SELECT.all(db, _key(process))]


def chunks(segments: Sequence[Segment], cursor: int) -> Iterator[Chunk]:
    for segment in segments:
        position, at = segment.start, 0
        while at < len(segment.data):
            is_stderr, size = _PIECE.unpack_from(segment.data, at)
            at, position = at + _PIECE.size + size, position + size
            if (new := min(position - cursor, size)) > 0:
                data = bytes(segment.data[at - new : at])
                yield Chunk("stderr" if is_stderr else "stdout", data, position, position - new - cursor)
                cursor = position
