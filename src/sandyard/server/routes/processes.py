import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import Query, Response

from sandyard.execution.transcript import SHORT_OUTPUT
from sandyard.model.access import Permission
from sandyard.model.base import Page, to_json
from sandyard.model.files import Changed
from sandyard.model.process import MAX_STDIN_WRITE, Chunk, Command, Kill, ProcessInfo, TerminalSize
from sandyard.server.responses import JSON_LINES, json_line, json_response
from sandyard.server.routes.common import (
    Call,
    ChangeCall,
    PageSize,
    PageToken,
    Wait,
    needs,
    new_router,
    streams,
    takes_bytes,
)
from sandyard.store.processes import ProcessRecord

router = new_router("processes")

# Most commands are over this soon, and say little. One piece costs both sides less than a stream.
_SHORT_COMMAND = 0.01

Raw = Annotated[
    bool, Query(description="An `output` line has `size` in place of `data`, and that many bytes follow it")
]
Position = Annotated[int, Query(ge=0, lt=1 << 62)]

_OUTPUT = streams(JSON_LINES, "Lines of type `process`, then `output` and `heartbeat`, and last `end` or `error`")


def _output_line(chunk: Chunk, *, raw: bool) -> bytes:
    start = b'{"type":"output","stream":"%s","cursor":%d' % (chunk.stream.encode(), chunk.cursor)
    if raw:
        return b'%s,"size":%d}\n%s' % (start, len(chunk.data), chunk.data)
    return b'%s,"data":"%s"}\n' % (start, base64.b64encode(chunk.data))


async def _lines(
    call: Call, record: ProcessRecord, cursor: int, *, follow: bool, replayed: bool, raw: bool
) -> AsyncGenerator[bytes]:
    first = to_json(record.info(replayed=replayed).model_dump(mode="json")).encode()
    yield b'{"type":"process","process":%s}\n' % first
    if record.output_size is not None and cursor >= record.output_size:
        yield b'{"type":"end","process":%s}\n' % first
        return
    async with aclosing(call.services.processes.read(call.caller, record, cursor, follow=follow)) as output:
        async for item in output:
            if isinstance(item, Chunk):
                yield _output_line(item, raw=raw)
            else:
                yield json_line("end", process=item.model_copy(update={"replayed": replayed}))


@router.post("/sandboxes/{sandbox}/exec", response_class=Response, responses=_OUTPUT)
@needs(Permission.EXEC)
async def run_command(call: ChangeCall, sandbox: str, command: Command, raw: Raw = False) -> Response:
    """Starts a process and follows its output. It runs on if the connection breaks."""
    record, replayed = await call.services.processes.start(call.change, sandbox, command)
    record = await call.services.processes.linger(record, _SHORT_COMMAND)
    lines = _lines(call, record, 0, follow=True, replayed=replayed, raw=raw)
    if record.output_size is not None and record.output_size <= SHORT_OUTPUT:
        return Response(b"".join([line async for line in lines]), media_type=JSON_LINES)
    return call.json_lines(lines)


@router.post("/sandboxes/{sandbox}/processes", response_model=ProcessInfo, status_code=201)
@needs(Permission.EXEC)
async def start_process(call: ChangeCall, sandbox: str, command: Command) -> Response:
    """Answers once the process has started."""
    record, replayed = await call.services.processes.start(call.change, sandbox, command)
    return json_response(record.info(replayed=replayed), 201)


@router.get("/sandboxes/{sandbox}/processes", response_model=Page[ProcessInfo])
@needs(Permission.READ)
async def list_processes(
    call: Call,
    sandbox: str,
    running: bool = False,
    newest_first: bool = False,
    limit: PageSize = 1000,
    page: PageToken = None,
) -> Response:
    """Oldest first."""
    found = await call.services.processes.search(
        call.caller, sandbox, running=running, after=page or 0, limit=limit, newest_first=newest_first
    )
    return json_response(found)


@router.get("/sandboxes/{sandbox}/processes/{process}", response_model=ProcessInfo)
@needs(Permission.READ)
async def describe_process(call: Call, sandbox: str, process: str, wait: Wait = 0) -> Response:
    return json_response(await call.services.processes.describe(call.caller, sandbox, process, wait))


@router.get("/sandboxes/{sandbox}/processes/{process}/output", response_class=Response, responses=_OUTPUT)
@needs(Permission.READ)
async def read_output(
    call: Call, sandbox: str, process: str, cursor: Position = 0, follow: bool = True, raw: Raw = False
) -> Response:
    record = await call.services.processes.find(call.caller, sandbox, process)
    return call.json_lines(_lines(call, record, cursor, follow=follow, replayed=False, raw=raw))


@router.post(
    "/sandboxes/{sandbox}/processes/{process}/stdin",
    response_model=Changed,
    openapi_extra=takes_bytes("The input"),
)
@needs(Permission.EXEC)
async def write_stdin(
    call: ChangeCall, sandbox: str, process: str, offset: Position | None = None, close: bool = False
) -> Response:
    """Answers once the body, of at most 4 MiB, is in the process's pipe.

    `offset` says where in stdin the body belongs. What the process has been given already is then left out.
    """
    data = await call.body(MAX_STDIN_WRITE)
    replayed = await call.services.processes.write(call.change, sandbox, process, data, offset=offset, close=close)
    return json_response(Changed(request_id=call.change.request_id, replayed=replayed))


@router.post("/sandboxes/{sandbox}/processes/{process}/resize", response_model=Changed)
@needs(Permission.EXEC)
async def resize_terminal(call: ChangeCall, sandbox: str, process: str, size: TerminalSize) -> Response:
    replayed = await call.services.processes.resize(call.change, sandbox, process, size)
    return json_response(Changed(request_id=call.change.request_id, replayed=replayed))


@router.post("/sandboxes/{sandbox}/processes/{process}/kill", response_model=ProcessInfo)
@needs(Permission.EXEC)
async def kill_process(call: ChangeCall, sandbox: str, process: str, kill: Kill | None = None) -> Response:
    """Signals the process and all its descendants. After SIGKILL, the default, answers once they are gone."""
    return json_response(await call.services.processes.kill(call.change, sandbox, process, (kill or Kill()).signal))
