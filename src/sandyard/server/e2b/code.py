"""The code interpreter's API, on the same hub as our own `run_code`."""

import asyncio
import base64
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from fastapi import Response
from pydantic import JsonValue

from sandyard.cells import calls
from sandyard.model.access import Permission
from sandyard.model.base import Model
from sandyard.model.code import Cell, CodeContext, CodeError, Display, NewContext, Printed
from sandyard.model.errors import SandyardError
from sandyard.model.process import MAX_INLINE_STDIN, MAX_STDIN_WRITE, Chunk, Command, Kill, ProcessInfo
from sandyard.model.validation import parse
from sandyard.server.e2b import rpc
from sandyard.server.e2b.addressing import INTERPRETER
from sandyard.server.e2b.calls import E2bCall, answer, router_at
from sandyard.server.e2b.visits import USER, Visit
from sandyard.server.responses import JSON_LINES, Stream, json_line
from sandyard.server.routes.common import needs
from sandyard.store.processes import ProcessRecord

router = router_at(INTERPRETER)

_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/x-columns+json": "data",
}


class _Execution(Model):
    code: str
    language: str | None = None
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


class _NewContext(Model):
    language: str | None = None
    cwd: str | None = None


async def _start(call: E2bCall, visit: Visit, hub: calls.Call) -> ProcessRecord:
    """As the image's own user, like E2B's. Root shares the home, the packages and its new files with `user`."""
    processes, inline = call.services.processes, len(hub.stdin) <= MAX_INLINE_STDIN
    shares = visit.user == USER and USER in visit.boot.groups.values() and visit.live.instance.user in ("0", "root")
    command = Command(
        command=["/bin/sh", "-c", 'umask 002; exec "$@"', "sh", *hub.argv] if shares else hub.argv,
        user=f"0:{USER}" if shares else None,
        env={"PYTHONUSERBASE": f"{visit.home}/.local"} if shares or visit.boot.has_one_id else {},
        cwd=visit.home,
        timeout=hub.timeout,
        max_output=hub.max_output,
        stdin_base64=base64.b64encode(hub.stdin).decode() if inline else "",
        keep_stdin_open=not inline,
    )
    record, _ = await processes.start(call.step(), visit.id, command)
    with suppress(BrokenPipeError):  # its result says why
        for start in () if inline else range(0, len(hub.stdin), MAX_STDIN_WRITE):
            piece, last = hub.stdin[start : start + MAX_STDIN_WRITE], start + MAX_STDIN_WRITE >= len(hub.stdin)
            await processes.write(call.step(), visit.id, record.id, piece, offset=start, close=last)
    return record


async def _outputs(
    call: E2bCall, record: ProcessRecord, reader: calls.Reader
) -> AsyncGenerator[calls.Output | ProcessInfo | None]:
    """None says only that it was not refused."""
    async with aclosing(call.services.processes.read(call.caller, record, 0, follow=True)) as items:
        async for item in items:
            for output in reader.feed(item) if isinstance(item, Chunk) else [item]:
                yield output
            if reader.is_accepted:
                yield None


def _result(display: Display) -> bytes:
    fields: dict[str, JsonValue] = {_FORMATS[kind]: data for kind, data in display.formats.items() if kind in _FORMATS}
    if (text := display.text) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]  # E2B shows a string without its quotes
    extra = {kind: data for kind, data in display.formats.items() if kind not in _FORMATS}
    return json_line("result", **fields, is_main_result=display.main, extra=extra or None)


def _line(output: calls.Output) -> bytes:
    if isinstance(output, Printed):
        return json_line(output.stream, text=output.text, timestamp=time.time_ns())
    return json_line("error", **dict(output)) if isinstance(output, CodeError) else _result(output)


async def _interrupt(call: E2bCall, record: ProcessRecord) -> None:
    number = parse(Kill, {"signal": calls.INTERRUPT}).signal
    with suppress(SandyardError):
        for delay in calls.INTERRUPT_DELAYS:
            if (await call.services.processes.kill(call.step(), record.sandbox_id, record.id, number)).ended_at:
                return
            await asyncio.sleep(delay)


async def _lines(call: E2bCall, record: ProcessRecord, reader: calls.Reader) -> AsyncGenerator[bytes]:
    """A client that goes away, as at its timeout, interrupts its cell."""
    ended = False
    try:
        async with aclosing(_outputs(call, record, reader)) as outputs:
            async for output in outputs:
                if not isinstance(output, ProcessInfo):
                    yield _line(output) if output else b""
                    continue
                ended, ending = True, reader.ending(output)
                if ending.truncated:
                    yield _line(Printed(stream="stderr", text="\n[sandyard: the rest of its output is left out]\n"))
                yield json_line("number_of_executions", execution_count=ending.execution_count)
                yield json_line("end_of_execution")
    finally:
        if not ended:
            call.e2b.tasks.spawn(_interrupt(call, record))


@router.post("/execute")
@needs(Permission.EXEC)
async def execute(call: E2bCall, sandbox: str) -> Response:
    """It has no heartbeat, since the Python SDK's timeout is one of silence. A failure midway cuts the connection."""
    asked, visit = await rpc.message(call, _Execution), await call.e2b.visits.enter(call, sandbox)
    fields = {"code": asked.code, "language": asked.language, "context": asked.context_id, "env": asked.env_vars or {}}
    hub = calls.run(visit.id, parse(Cell, fields))
    return Stream(_lines(call, await _start(call, visit, hub), calls.Reader(hub)), JSON_LINES)


async def _manage(call: E2bCall, sandbox: str, hub: calls.Call) -> list[CodeContext]:
    record, reader = await _start(call, await call.e2b.visits.enter(call, sandbox), hub), calls.Reader(hub)
    [end] = [output async for output in _outputs(call, record, reader) if isinstance(output, ProcessInfo)]
    return reader.contexts(end)


@router.post("/contexts")
@needs(Permission.EXEC)
async def create_context(call: E2bCall, sandbox: str) -> Response:
    wanted = parse(NewContext, (await rpc.message(call, _NewContext)).model_dump(exclude_none=True))
    return answer((await _manage(call, sandbox, calls.create(sandbox, wanted)))[0])


@router.get("/contexts")
@needs(Permission.EXEC)
async def list_contexts(call: E2bCall, sandbox: str) -> Response:
    return answer(await _manage(call, sandbox, calls.manage(sandbox, "list")))


@router.post("/contexts/{context}/restart")
@needs(Permission.EXEC)
async def restart_context(call: E2bCall, sandbox: str, context: str) -> Response:
    return answer((await _manage(call, sandbox, calls.manage(sandbox, "restart", context)))[0])


@router.delete("/contexts/{context}")
@needs(Permission.EXEC)
async def remove_context(call: E2bCall, sandbox: str, context: str) -> Response:
    return answer((await _manage(call, sandbox, calls.manage(sandbox, "remove", context)))[0])
