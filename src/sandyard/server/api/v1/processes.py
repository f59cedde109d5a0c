"""Running commands, and reading, feeding and killing their processes."""

import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from sandyard.model.access import Permission
from sandyard.model.base import Page, to_json
from sandyard.model.files import Changed
from sandyard.model.lines import OutputLine, ProcessEndLine, ProcessLine
from sandyard.model.process import MAX_STDIN_WRITE, Chunk, Command, Kill, ProcessInfo, StdinInfo, TerminalSize
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import PageSize, PageToken, Upload, Wait
from sandyard.server.api.operation import Operations, Replay
from sandyard.server.api.outputs import CREATED, Lines, line, stream_of_lines
from sandyard.server.control.idempotency import result_of
from sandyard.server.node.follower import SHORT_OUTPUT
from sandyard.server.node.processes import unless_sandbox_ended
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.processes import ProcessRecord

operations = Operations("processes")

_SHORT_COMMAND = 0.01  # most commands are over this soon, and say little

RawOutput = Annotated[
    bool, Field(description="An `output` line has `size` in place of `data`, and that many bytes follow it.")
]
Position = Annotated[int, Field(ge=0, lt=1 << 62)]
Pace = Annotated[
    int | None,
    Field(
        ge=0, lt=1 << 62, description="The process waits for this reader only up to this cursor; by default, always."
    ),
]
UntilClosed = Annotated[
    bool, Field(description="Read on past the process's end, while something that it left running can write.")
]


@dataclass(frozen=True)
class ProcessOutput:
    """`items` yields the output, and last the process. It is not read if `is_exhausted` says that there is no more."""

    process: ProcessInfo
    items: AsyncGenerator[Chunk | ProcessInfo]
    is_exhausted: bool
    is_short: bool  # the process has ended, and its output fits one piece
    raw: bool


def _output_line(chunk: Chunk, *, raw: bool) -> bytes:
    """Write an `OutputLine` by hand, since large output makes very many."""
    start = b'{"type":"output","stream":"%s","cursor":%d' % (chunk.stream.encode(), chunk.cursor)
    if raw:
        return b'%s,"size":%d}\n%s' % (start, len(chunk.data), chunk.data)
    return b'%s,"data":"%s"}\n' % (start, base64.b64encode(chunk.data))


async def _lines(output: ProcessOutput) -> AsyncGenerator[bytes]:
    first = to_json(output.process).encode()
    yield b'{"type":"process","process":%s}\n' % first
    async with aclosing(output.items):
        if output.is_exhausted:
            yield b'{"type":"end","process":%s}\n' % first
            return
        async for item in output.items:
            if isinstance(item, Chunk):
                yield _output_line(item, raw=output.raw)
            else:
                yield line(ProcessEndLine(process=item.model_copy(update={"replayed": output.process.replayed})))


class _ProcessLines(Lines):
    def respond(self, value: ProcessOutput, call: Call) -> Response:
        return stream_of_lines(_lines(value), call, in_one_piece=value.is_short)


_OUTPUT = _ProcessLines(
    "A `process` line comes first, then `output` lines, and last an `end` or an `error`.",
    kinds=(ProcessLine, OutputLine, ProcessEndLine),
)


def _output(
    call: Call,
    record: ProcessRecord,
    cursor: int,
    *,
    raw: bool,
    pace: int | None,
    follow: bool = True,
    until_closed: bool = False,
) -> ProcessOutput:
    size = None if record.output_open else record.output_size
    return ProcessOutput(
        record.info(replayed=bool(call.earlier)),
        call.services.processes.read(call.caller, record, cursor, follow=follow, until_closed=until_closed, pace=pace),
        is_exhausted=size is not None and cursor >= size,
        is_short=size is not None and size <= SHORT_OUTPUT,
        raw=raw,
    )


def _same_command(sandbox: str, body: Command) -> list[object]:
    """How much output is kept does not make it another command."""
    return [sandbox, body.model_dump(exclude_defaults=True, exclude={"max_output"})]


_START_ONCE = Replay("exec", _same_command, records_first=True, reruns=True)


@operations.add("POST /v1/sandboxes/{sandbox}/exec", Permission.EXEC, output=_OUTPUT, replay=_START_ONCE)
async def run_command(
    call: Call, sandbox: str, body: Command, raw: RawOutput = False, pace: Pace = None
) -> ProcessOutput:
    """Start a process, and follow its output.

    The process runs on if the connection breaks.
    """
    record = await call.services.processes.start(call.context, sandbox, body, call.earlier)
    if not call.earlier:
        record = await call.services.processes.linger(record, _SHORT_COMMAND)
    return _output(call, record, 0, raw=raw, pace=pace)


@operations.add("POST /v1/sandboxes/{sandbox}/processes", Permission.EXEC, output=CREATED, replay=_START_ONCE)
async def start_process(call: Call, sandbox: str, body: Command) -> ProcessInfo:
    """Start a process, and answer once it has started."""
    return (await call.services.processes.start(call.context, sandbox, body, call.earlier)).info()


@operations.add("GET /v1/sandboxes/{sandbox}/processes", Permission.READ)
async def list_processes(
    call: Call,
    sandbox: str,
    running: bool = False,
    newest_first: bool = False,
    limit: PageSize = 1000,
    page: PageToken = None,
) -> Page[ProcessInfo]:
    """List a sandbox's processes, oldest first."""
    return await call.services.processes.search(
        call.caller, sandbox, running=running, after=page or 0, limit=limit, newest_first=newest_first
    )


@operations.add("GET /v1/sandboxes/{sandbox}/processes/{process}", Permission.READ)
async def describe_process(call: Call, sandbox: str, process: str, wait: Wait = 0) -> ProcessInfo:
    """Describe a process. With `wait`, the answer waits for its end."""
    return await call.services.processes.describe(call.caller, sandbox, process, wait)


@operations.add("GET /v1/sandboxes/{sandbox}/processes/{process}/output", Permission.READ, output=_OUTPUT)
async def read_output(
    call: Call,
    sandbox: str,
    process: str,
    cursor: Position = 0,
    follow: Annotated[bool, Field(description="Read until the process ends, and not only what there is now.")] = True,
    raw: RawOutput = False,
    pace: Pace = None,
    until_closed: UntilClosed = False,
) -> ProcessOutput:
    """Read a process's output from `cursor`."""
    record = await call.services.processes.find(call.caller, sandbox, process)
    return _output(call, record, cursor, raw=raw, pace=pace, follow=follow, until_closed=until_closed)


@operations.add("GET /v1/sandboxes/{sandbox}/processes/{process}/stdin", Permission.EXEC)
async def describe_stdin(call: Call, sandbox: str, process: str) -> StdinInfo:
    """Say how much stdin a process has been given, and the hash of that.

    Compare this with your own stdin before you write the rest of it to a process that a repeated request found.
    """
    return await call.services.processes.stdin(call.caller, sandbox, process)


@operations.add(
    "POST /v1/sandboxes/{sandbox}/processes/{process}/stdin", Permission.EXEC, replay=Replay("stdin write", None)
)
async def write_stdin(
    call: Call,
    sandbox: str,
    process: str,
    data: Annotated[bytes, Upload("The body is the input, of at most 4 MiB.", MAX_STDIN_WRITE)],
    offset: Position | None = None,
    close: bool = False,
) -> Changed:
    """Write to a process's stdin, and answer once the bytes are in its pipe.

    `offset` says where in stdin the body belongs. What the process has been given already is then left out.
    """
    await call.services.processes.write(call.context, sandbox, process, data, offset=offset, close=close)
    return call.changed()


@operations.add("POST /v1/sandboxes/{sandbox}/processes/{process}/resize", Permission.EXEC, replay=Replay("resize"))
async def resize_terminal(call: Call, sandbox: str, process: str, body: TerminalSize) -> Changed:
    """Change the size of a process's terminal."""
    await call.services.processes.resize(call.context, sandbox, process, body)
    return call.changed()


async def killed_before(call: Call, earlier: IdempotencyRecord, sandbox: str, process: str) -> ProcessInfo:
    with unless_sandbox_ended():
        result_of(earlier)
    return (await call.services.processes.find(call.caller, sandbox, process)).info()


@operations.add(
    "POST /v1/sandboxes/{sandbox}/processes/{process}/kill",
    Permission.EXEC,
    replay=Replay("kill", lambda sandbox, process, body: [sandbox, process, body.signal], killed_before),
)
async def kill_process(call: Call, sandbox: str, process: str, body: Kill) -> ProcessInfo:
    """Signal a process and all its descendants.

    After SIGKILL, which is the default, the answer comes once they are gone.
    """
    return await call.services.processes.kill(call.context, sandbox, process, body.signal)
