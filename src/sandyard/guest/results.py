"""Reads the file that a guest leaves behind when its sandbox ends. Like all that a guest says, it is not trusted."""

import io
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field

from sandyard.guest.client import read_state
from sandyard.model.plane import ProcessState, ProtocolError
from sandyard.model.process import Chunk, Stream
from sandyard.model.units import MIB

MAX_SIZE = 33 * MIB

_MAX_LINE = 400
_MAX_RECORDS = 200_000


@dataclass
class Result:
    state: ProcessState
    chunks: list[Chunk] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.chunks[-1].cursor if self.chunks else 0

    async def output(self, _cursor: int = 0) -> AsyncGenerator[Chunk | ProcessState]:
        """Yield all the output and then the state, as a data plane would."""
        for chunk in self.chunks:
            yield chunk
        yield self.state


def parse(content: bytes) -> dict[str, Result]:
    """Return the results by process ID. Stop at the first record that is cut short or malformed."""
    source = io.BytesIO(content)
    results: dict[str, Result] = {}
    with suppress(ValueError, KeyError, ProtocolError):
        for _ in range(_MAX_RECORDS):
            line = source.readline(_MAX_LINE).decode()
            match line.split() if line.endswith("\n") else []:
                case ["state", process_id, encoded]:
                    results[process_id] = Result(read_state(bytes.fromhex(encoded)))
                case ["output", process_id, ("0" | "1") as is_stderr, *span]:
                    result = results[process_id]
                    offset, size = map(int, span)
                    if not (result.end <= offset < offset + size <= min(result.state.output_size, offset + MIB)):
                        break
                    if data := source.read(size):
                        stream: Stream = "stderr" if is_stderr == "1" else "stdout"
                        result.chunks.append(Chunk(stream, data, offset + len(data), offset - result.end))
                case _:
                    break
    return results
