"""The code interpreter's routes. Each translates to one of our own operations on cells."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated

from pydantic import JsonValue
from starlette.responses import Response

from sandyard.cells.calls import Output, Setup
from sandyard.model.access import Permission
from sandyard.model.base import Bounded, to_json
from sandyard.model.code import MAX_CODE, Cell, CodeError, Display, Ending, NewContext, Printed
from sandyard.model.errors import SandyardError
from sandyard.model.process import ProcessInfo
from sandyard.model.sizes import Limit
from sandyard.model.validation import parse
from sandyard.server.api.e2b.addressing import INTERPRETER, route_prefix
from sandyard.server.api.e2b.calls import E2bCall, answer
from sandyard.server.api.e2b.rpc import Unary
from sandyard.server.api.e2b.users import USER, Acting, UserContext
from sandyard.server.api.operation import Operations
from sandyard.server.api.outputs import JSON_LINES, Stream
from sandyard.server.api.v1 import cells, processes

operations = Operations()

_PREFIX = route_prefix(INTERPRETER)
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


class _Execution(Bounded):
    code: Annotated[str, Limit(characters=MAX_CODE)]
    language: str | None = None
    context_id: str | None = None
    env_vars: dict[str, str] | None = None


class _NewContext(Bounded):
    language: str | None = None
    cwd: str | None = None


def _set_up_as_e2b(call: E2bCall, context: UserContext) -> str | None:
    """Have this call's interpreter run as the image's own user, as E2B does, and return the `user` for that.

    If that is root, it shares the home folder, the packages and its new files with `user`.
    """
    shares = context.user == USER and USER in context.boot.groups.values() and context.boot.info.user in ("0", "root")
    env = {"PYTHONUSERBASE": f"{context.home}/.local"} if shares or context.boot.has_one_uid else {}
    # An E2B client has no request ID to read on with, and an error with an effect would lose its status.
    call.cell_setup = Setup(context.home, env, umask="002" if shares else None, reports_start=False)
    return f"0:{USER}" if shares else None


def _json_line(kind: str, **fields: object) -> bytes:
    return to_json({"type": kind, **fields}).encode() + b"\n"


def _result(display: Display) -> bytes:
    fields: dict[str, JsonValue] = {_FORMATS[kind]: data for kind, data in display.formats.items() if kind in _FORMATS}
    text = display.text
    if text and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]  # E2B shows a string without its quotes
    extra = {kind: data for kind, data in display.formats.items() if kind not in _FORMATS}
    return _json_line("result", **fields, is_main_result=display.main, extra=extra or None)


def _line(output: Output) -> bytes:
    if isinstance(output, Printed):
        return _json_line(output.stream, text=output.text, timestamp=time.time_ns())
    return _json_line("error", **dict(output)) if isinstance(output, CodeError) else _result(output)


async def _interrupt(call: E2bCall, process: ProcessInfo) -> None:
    with suppress(SandyardError):
        if not (await processes.describe_process(call.for_lookup(), process.sandbox_id, process.id)).ended_at:
            await cells.interrupt_cell(call, process.sandbox_id, process.id)


async def _lines(call: E2bCall, cell: cells.CellOutput) -> AsyncGenerator[bytes]:
    """Yield a cell's output as lines. If the client goes away, as it does at its timeout, interrupt the cell."""
    ended = False
    try:
        async with aclosing(cell.items):
            async for output in cell.items:
                if not isinstance(output, Ending):
                    yield _line(output) if output else b""  # so that the answer's head is sent
                    continue
                ended = True
                if output.truncated:
                    yield _line(Printed(stream="stderr", text="\n[sandyard: the rest of its output is left out]\n"))
                yield _json_line("number_of_executions", execution_count=output.execution_count)
                yield _json_line("end_of_execution")
    finally:
        if not ended:
            call.tasks.spawn(_interrupt(call, cell.process))


@operations.add(f"POST {_PREFIX}/execute", Permission.EXEC)
async def execute(call: E2bCall, sandbox: str, request: Unary[_Execution], acting: Acting) -> Response:
    """Run a cell. A failure midway cuts the connection.

    The answer has no heartbeat, since the Python SDK times out only on silence.
    """
    fields = {
        "code": request.code,
        "language": request.language,
        "context": request.context_id,
        "env": request.env_vars or {},
        "user": _set_up_as_e2b(call, acting),
    }
    return Stream(_lines(call, await cells.run_cell(call, sandbox, parse(Cell, fields))), JSON_LINES)


@operations.add(f"POST {_PREFIX}/contexts", Permission.EXEC)
async def create_context(call: E2bCall, sandbox: str, request: Unary[_NewContext], acting: Acting) -> Response:
    wanted = parse(NewContext, request.model_dump(exclude_none=True) | {"user": _set_up_as_e2b(call, acting)})
    return answer(await cells.create_context(call, sandbox, wanted))


@operations.add(f"GET {_PREFIX}/contexts", Permission.EXEC)
async def list_contexts(call: E2bCall, sandbox: str, acting: Acting) -> Response:
    return answer((await cells.list_contexts(call, sandbox, _set_up_as_e2b(call, acting))).items)


@operations.add(f"POST {_PREFIX}/contexts/{{context}}/restart", Permission.EXEC)
async def restart_context(call: E2bCall, sandbox: str, context: str, acting: Acting) -> Response:
    return answer(await cells.restart_context(call, sandbox, context, _set_up_as_e2b(call, acting)))


@operations.add(f"DELETE {_PREFIX}/contexts/{{context}}", Permission.EXEC)
async def remove_context(call: E2bCall, sandbox: str, context: str, acting: Acting) -> Response:
    return answer(await cells.remove_context(call, sandbox, context, _set_up_as_e2b(call, acting)))
