"""Collects a process's output in bounded memory."""

from collections import deque
from typing import Literal, NamedTuple

from sandyard.client.http import Json
from sandyard.client.lazy import process

_STREAMS = "stdout", "stderr"


class OutputChunk(NamedTuple):
    """A piece of output, with the same fields as `model.process.Chunk`."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    cursor: int
    skipped: int


def output_size(record: Json) -> int:
    """Return how much a process wrote to both streams, or 0 until it has ended."""
    return int((record["stdout_size"] or 0) + (record["stderr_size"] or 0))


class Collector:
    """Keeps the first and the latest half of `capacity` bytes, as the log in the sandbox does."""

    def __init__(self, capacity: int, cursor: int = 0) -> None:
        self.cursor = cursor
        self._start = cursor
        self.capacity = capacity
        self._head = {stream: bytearray() for stream in _STREAMS}
        self._head_room = capacity // 2
        self._tail: deque[tuple[str, bytes]] = deque()
        self._size = 0
        self._has_gap = False

    def add(self, chunk: "OutputChunk | process.Chunk") -> None:
        if chunk.skipped:  # only one gap is kept, so what came since the head must go too
            self._has_gap, self._head_room = True, 0
            self._size -= sum(len(data) for _, data in self._tail)
            self._tail.clear()
        self.cursor = chunk.cursor
        self._size += len(chunk.data)
        self._head[chunk.stream] += chunk.data[: self._head_room]
        if rest := chunk.data[self._head_room :]:
            self._tail.append((chunk.stream, rest))
        self._head_room = max(self._head_room - len(chunk.data), 0)
        while (excess := self._size - self.capacity) > 0:
            stream, oldest = self._tail.popleft()
            if len(oldest) > excess:
                self._tail.appendleft((stream, oldest[excess:]))
            self._size -= min(len(oldest), excess)
            self._has_gap = True

    def result(self, info: "process.ProcessInfo") -> "process.ProcessResult":
        return process.ProcessResult.model_validate(self.result_fields(vars(info)))

    def result_fields(self, record: Json) -> Json:
        """Add the output to the fields of a `ProcessInfo`, which gives those of a `ProcessResult`."""
        kept = {
            stream: b"".join([self._head[stream], *(data for origin, data in self._tail if origin == stream)])
            for stream in _STREAMS
        }
        total = max(output_size(record), self.cursor)
        gaps = {}
        if self._has_gap or self.cursor < total:
            for stream in _STREAMS:
                size = record[f"{stream}_size"]
                if self._start or size is None or size > len(kept[stream]):
                    gaps[stream] = len(self._head[stream])
        missing = total - self._start - self._size
        is_lost = missing > 0 and process.ProcessInfo.model_validate(record).is_loss(missing, total)
        outcome = {"truncated": bool(gaps), "gap_at": gaps, "output_lost": is_lost}
        return record | outcome | {"stdout_kept": kept["stdout"], "stderr_kept": kept["stderr"]}
