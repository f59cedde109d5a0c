"""Runs cells and manages their contexts. Each call is one command, which talks to the sandbox's kernel manager."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from sandyard.cells.calls import INTERRUPT, INTERRUPT_DELAYS, Call, Outcome, Output, Reader, Setup
from sandyard.model.access import Caller
from sandyard.model.errors import SandyardError
from sandyard.model.process import MAX_STDIN_WRITE, Chunk, Kill, ProcessInfo
from sandyard.model.validation import parse
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.node.processes import Processes, unless_sandbox_ended
from sandyard.server.node.runners import Runners
from sandyard.server.store.idempotency import IdempotencyRecord
from sandyard.server.store.processes import ProcessRecord


def _after_start(error: SandyardError, process: ProcessRecord, setup: Setup) -> SandyardError:
    error.about(request_id=process.request_id, sandbox_id=process.sandbox_id, process_id=process.id)
    return error.after_acting() if setup.reports_start else error


class Cells:
    def __init__(self, runners: Runners, processes: Processes) -> None:
        self._runners = runners
        self._processes = processes

    async def start(
        self, context: RequestContext, reference: str, call: Call, setup: Setup, earlier: IdempotencyRecord | None
    ) -> ProcessRecord:
        """Start a call's command or, for a repeat, find the one that `earlier` started."""
        if earlier:
            sandbox_id = str(earlier.sandbox_id)
        else:
            sandbox_id = (await self._runners.connect(context.caller, reference)).record.id
        command = call.command(sandbox_id, setup)
        process = await self._processes.start(context, sandbox_id, command, earlier)
        if process.running and command.keep_stdin_open:
            try:
                await self._feed(context, process, call.stdin)
            except SandyardError as error:
                if error.subtype != "stdin_closed":  # it has all of it already, or its result says why it has ended
                    raise _after_start(error, process, setup) from None
        return process

    async def _feed(self, context: RequestContext, process: ProcessRecord, stdin: bytes) -> None:
        """Write a long request. Each piece has its offset, so a repeat adds only what the first did not get to."""
        with unless_sandbox_ended():
            for start in range(0, len(stdin), MAX_STDIN_WRITE):
                end = start + MAX_STDIN_WRITE
                await self._processes.write(
                    context, process.sandbox_id, process.id, stdin[start:end], offset=start, close=end >= len(stdin)
                )

    async def read(
        self, caller: Caller, call: Call, setup: Setup, process: ProcessRecord, outcome: type[Outcome]
    ) -> AsyncGenerator[Output | Outcome | None]:
        """Yield all of a call's outputs from the first, and last its outcome. None says only that it was accepted."""
        reader = Reader(call)
        try:
            async with aclosing(self._processes.read(caller, process, 0, follow=True)) as items:
                while isinstance(item := await anext(items), Chunk):
                    for output in reader.feed(item):
                        yield output
                    if reader.is_accepted:
                        yield None
        except SandyardError as error:
            raise _after_start(error, process, setup) from None
        yield reader.outcome(item, outcome)

    async def interrupt(self, context: RequestContext, reference: str, process_id: str) -> ProcessInfo:
        """Signal a cell's command until it ends or the tries are used up, and return it as it is then."""
        signal = parse(Kill, {"signal": INTERRUPT}).signal
        for delay in INTERRUPT_DELAYS:
            await self._processes.kill(context, reference, process_id, signal)
            process = await self._processes.describe(context.caller, reference, process_id, delay)
            if process.ended_at:
                break
            context = context.step("kill")
        return process
