"""Running code as a notebook's cells, and managing the contexts that keep its state."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from starlette.responses import Response

from sandyard.cells import calls
from sandyard.model.access import Permission
from sandyard.model.base import Model, Page
from sandyard.model.code import Cell, CodeContext, CodeError, Display, Ending, NewContext, Printed
from sandyard.model.errors import invalid, outcome_unknown
from sandyard.model.lines import CellEndLine, DisplayLine, ExceptionLine, PrintedLine, ProcessLine
from sandyard.model.process import ProcessInfo
from sandyard.model.validation import User
from sandyard.server.api.call import Call
from sandyard.server.api.operation import Fingerprint, Operations, Replay
from sandyard.server.api.outputs import CREATED, Lines
from sandyard.server.api.v1.processes import killed_before
from sandyard.server.control.idempotency import RequestContext

operations = Operations("code")

_CELLS = "/v1/sandboxes/{sandbox}/cells"
_CONTEXTS = "/v1/sandboxes/{sandbox}/contexts"
_LINE_FOR: dict[type[Model], type[Model]] = {Printed: PrintedLine, Display: DisplayLine, CodeError: ExceptionLine}

Cursor = Annotated[
    int, Field(ge=0, lt=1 << 62, description="For a repeat, the `cursor` of the last line that was read.")
]
Owner = Annotated[User | None, Field(description="The user whose contexts are meant; by default the sandbox's.")]


@dataclass(frozen=True)
class CellOutput:
    process: ProcessInfo
    items: AsyncGenerator[calls.Output | Ending | None]  # None says only that the cell was not refused
    cursor: int  # the caller has read this many outputs already


async def _lines(cell: CellOutput) -> AsyncGenerator[Model]:
    yield ProcessLine(process=cell.process)
    count = 0
    async with aclosing(cell.items):
        async for output in cell.items:
            if isinstance(output, Ending):
                yield CellEndLine(**dict(output))
            elif output:
                count += 1
                if count > cell.cursor:
                    yield _LINE_FOR[type(output)].model_validate(dict(output, cursor=count))


class _CellLines(Lines):
    def respond(self, value: CellOutput, call: Call) -> Response:
        return super().respond(_lines(value), call)


def _once(fingerprint: Fingerprint) -> Replay:
    return Replay("exec", fingerprint, records_first=True, reruns=True)


@operations.add(
    f"POST {_CELLS}",
    Permission.EXEC,
    output=_CellLines(
        "A `process` line comes first, then the cell's outputs, and last an `end` or an `error`.",
        kinds=(ProcessLine, PrintedLine, DisplayLine, ExceptionLine, CellEndLine),
    ),
    replay=_once(lambda sandbox, body: [sandbox, "cell", body]),
)
async def run_cell(call: Call, sandbox: str, body: Cell, cursor: Cursor = 0) -> CellOutput:
    """Run code in a context, and follow its output.

    The cell runs on if the connection breaks. To read on, repeat the request with the same request ID and `cursor`.
    """
    if cursor and not call.earlier:
        raise invalid("no cell has run under this request ID, so there is nothing to read on from; leave out `cursor`")
    request = calls.run(body)
    process = await call.services.cells.start(call.context, sandbox, request, call.cell_setup, call.earlier)
    items = call.services.cells.read(call.caller, request, call.cell_setup, process, Ending)
    return CellOutput(process.info(replayed=bool(call.earlier)), items, cursor)


@operations.add(
    f"POST {_CELLS}/{{process}}/interrupt",
    Permission.EXEC,
    replay=Replay("kill", lambda sandbox, process: [sandbox, process, "interrupt"], killed_before),
)
async def interrupt_cell(call: Call, sandbox: str, process: str) -> ProcessInfo:
    """Interrupt a cell, and keep its context's state.

    The answer is the cell's process, once that has ended or about four seconds have passed. A cell that goes on for
    three seconds is killed with its interpreter.
    """
    return await call.services.cells.interrupt(call.context, sandbox, process)


async def _contexts(call: Call, context: RequestContext, sandbox: str, request: calls.Call) -> list[CodeContext]:
    """Make a call that manages contexts, and return those that it was about."""
    process = await call.services.cells.start(context, sandbox, request, call.cell_setup, call.earlier)
    events = call.services.cells.read(call.caller, request, call.cell_setup, process, calls.Contexts)
    [last] = [event async for event in events if isinstance(event, calls.Contexts)]
    return last.items


async def _one_context(call: Call, sandbox: str, request: calls.Call) -> CodeContext:
    contexts = await _contexts(call, call.context, sandbox, request)
    if len(contexts) != 1:
        raise outcome_unknown("code_lost", "the sandbox's answer made no sense", call.context.request_id)
    return contexts[0]


@operations.add(
    f"POST {_CONTEXTS}",
    Permission.EXEC,
    output=CREATED,
    replay=_once(lambda sandbox, body: [sandbox, "create context", body]),
)
async def create_context(call: Call, sandbox: str, body: NewContext) -> CodeContext:
    """Start an interpreter with state of its own."""
    return await _one_context(call, sandbox, calls.create(body))


@operations.add(f"GET {_CONTEXTS}", Permission.EXEC)
async def list_contexts(call: Call, sandbox: str, user: Owner = None) -> Page[CodeContext]:
    """List a user's contexts. This runs a command in the sandbox."""
    context = call.services.requests.context(call.caller, "exec")
    return Page[CodeContext](items=await _contexts(call, context, sandbox, calls.manage("list", user)))


@operations.add(
    f"POST {_CONTEXTS}/{{context}}/restart",
    Permission.EXEC,
    replay=_once(lambda sandbox, context, user: [sandbox, "restart", context, user]),
)
async def restart_context(call: Call, sandbox: str, context: str, user: Owner = None) -> CodeContext:
    """Replace a context's interpreter, which drops its state and ends a cell that is running."""
    return await _one_context(call, sandbox, calls.manage("restart", user, context))


@operations.add(
    f"DELETE {_CONTEXTS}/{{context}}",
    Permission.EXEC,
    replay=_once(lambda sandbox, context, user: [sandbox, "remove", context, user]),
)
async def remove_context(call: Call, sandbox: str, context: str, user: Owner = None) -> CodeContext:
    """Remove a context, and end its interpreter."""
    return await _one_context(call, sandbox, calls.manage("remove", user, context))
