"""Gathers a process's output within a bound, whatever it prints."""

from collections import deque
from typing import Any

from sandyard.model.process import Chunk, ProcessInfo, ProcessResult, Stream

_STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")


class Collector:
    """Like the log in the sandbox, keeps the first half of `capacity` and the latest half."""

    def __init__(self, capacity: int, cursor: int = 0) -> None:
        self.cursor = cursor
        self._from_start = cursor == 0
        self._capacity = capacity
        self._head = {stream: bytearray() for stream in _STREAMS}
        self._head_room = capacity // 2
        self._tail: deque[tuple[Stream, bytes]] = deque()
        self._size = 0
        self._has_gap = False

    def add(self, chunk: Chunk) -> None:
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
        while (excess := self._size - self._capacity) > 0:
            stream, oldest = self._tail.popleft()
            if len(oldest) > excess:
                self._tail.appendleft((stream, oldest[excess:]))
            self._size -= min(len(oldest), excess)
            self._has_gap = True

    def result(self, info: ProcessInfo) -> ProcessResult:
        kept = {
            stream: b"".join([self._head[stream], *(data for origin, data in self._tail if origin == stream)])
            for stream in _STREAMS
        }
        sizes = {"stdout": info.stdout_size, "stderr": info.stderr_size}
        has_gap = self._has_gap or self.cursor < (info.stdout_size or 0) + (info.stderr_size or 0)
        gaps = {
            stream: len(self._head[stream])
            for stream in _STREAMS
            if has_gap and (not self._from_start or (size := sizes[stream]) is None or size > len(kept[stream]))
        }
        fields: dict[str, Any] = vars(info) | {"truncated": bool(gaps)}
        return ProcessResult(**fields, stdout_bytes=kept["stdout"], stderr_bytes=kept["stderr"], gap_at=gaps)
