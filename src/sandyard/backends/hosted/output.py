"""A finished command's output as one log, whose cursors mean the same to every server: its stderr, then its stdout."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from sandyard.model.plane import ProcessState
from sandyard.model.process import ProcessStatus, Stream

START = 32 << 10  # of each stream comes with the result
PIECE = 1 << 20
RUNNING = ProcessState(ProcessStatus.RUNNING, None, None, False, 0, 0, None)


@dataclass(frozen=True)
class Span:
    stream: Stream
    offset: int  # in that stream
    length: int
    cursor: int  # in the log, where it starts


@dataclass(frozen=True)
class Finished:
    status: ProcessStatus
    exit_code: int | None
    signal: int | None
    ended_at: float
    max_output: int
    sizes: dict[Stream, int]
    starts: dict[Stream, bytes]

    @property
    def state(self) -> ProcessState:
        out, err, ended_at = self.sizes["stdout"], self.sizes["stderr"], min(self.ended_at, time.time())
        return ProcessState(self.status, self.exit_code, self.signal, out + err > self.max_output, out, err, ended_at)

    def spans(self, cursor: int) -> Iterator[Span]:
        """Like a guest's log, it has the first half of `max_output` and the last half."""
        border, total = self.sizes["stderr"], sum(self.sizes.values())
        head = min(self.max_output // 2, total)
        for start, end in ((0, head), (max(head, total - (self.max_output - head)), total)):
            position = max(start, cursor)
            while position < end:
                if position < border:
                    span = Span("stderr", position, min(end, border, position + PIECE) - position, position)
                else:
                    span = Span("stdout", position - border, min(end - position, PIECE), position)
                yield span
                position += span.length

    def at_hand(self, span: Span) -> bytes | None:
        data = self.starts[span.stream][span.offset : span.offset + span.length]
        return data if len(data) == span.length else None
