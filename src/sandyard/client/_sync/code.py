# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Code that keeps its state from one call to the next."""

import builtins
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from sandyard.cells import calls
from sandyard.client.endpoint import request_id_or_new
from sandyard.model.code import Cell, CodeContext, CodeError, CodeResult, Display, NewContext, Printed
from sandyard.model.errors import SandyardError
from sandyard.model.process import ProcessInfo
from sandyard.model.validation import parse

from . import runtime
from .process import Process

if TYPE_CHECKING:
    from .sandbox import Sandbox


def _interrupt(process: Process) -> None:
    with runtime.shielded(), suppress(SandyardError):
        for delay in calls.INTERRUPT_DELAYS:
            if (process.kill(calls.INTERRUPT)).ended_at:
                return
            runtime.sleep(delay)


def _call(
    box: "Sandbox",
    call: calls.Call,
    user: str | int | None,
    request_id: str | None,
    on_output: Callable[[calls.Output], object] = lambda _: None,
) -> tuple[calls.Reader, ProcessInfo]:
    reader, request_id = calls.Reader(call), request_id_or_new(request_id)
    process = box.spawn(
        call.argv, stdin=call.stdin, user=user, timeout=call.timeout, max_output=call.max_output, request_id=request_id
    )
    try:
        with runtime.closing(process.stream()) as chunks:
            for chunk in chunks:
                for output in reader.feed(chunk):
                    on_output(output)
    except BaseException as error:
        if not isinstance(error, SandyardError):
            _interrupt(process)
        raise
    return reader, process.latest


def run_cell(
    box: "Sandbox",
    cell: Cell,
    user: str | int | None,
    on_output: Callable[[calls.Output], object] | None,
    request_id: str | None,
) -> CodeResult:
    outputs: list[calls.Output] = []

    def keep(output: calls.Output) -> None:
        outputs.append(output)
        if on_output:
            on_output(output)

    reader, process = _call(box, calls.run(box.id, cell), user, request_id, keep)
    printed = [output for output in outputs if isinstance(output, Printed)]
    return CodeResult(
        **dict(reader.ending(process)),
        process_id=process.id,
        stdout="".join(each.text for each in printed if each.stream == "stdout"),
        stderr="".join(each.text for each in printed if each.stream == "stderr"),
        results=[output for output in outputs if isinstance(output, Display)],
        error=next((output for output in outputs if isinstance(output, CodeError)), None),
    )


def id_of(context: CodeContext | str) -> str:
    return context.id if isinstance(context, CodeContext) else context


class Contexts:
    """Each has an interpreter of its own, and belongs to the `user` who made it."""

    def __init__(self, box: "Sandbox") -> None:
        self._box = box

    def _manage(self, call: calls.Call, user: str | int | None, request_id: str | None) -> list[CodeContext]:
        reader, process = _call(self._box, call, user, request_id)
        return reader.contexts(process)

    def create(
        self,
        language: str = "python",
        *,
        cwd: str | None = None,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> CodeContext:
        call = calls.create(self._box.id, parse(NewContext, {"language": language, "cwd": cwd}))
        return (self._manage(call, user, request_id))[0]

    def restart(
        self, context: CodeContext | str = "python", *, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Forgets its state, and ends a cell that is running."""
        self._manage(calls.manage(self._box.id, "restart", id_of(context)), user, request_id)

    def remove(
        self, context: CodeContext | str, *, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        self._manage(calls.manage(self._box.id, "remove", id_of(context)), user, request_id)

    def list(self, *, user: str | int | None = None) -> builtins.list[CodeContext]:
        return self._manage(calls.manage(self._box.id, "list"), user, None)
