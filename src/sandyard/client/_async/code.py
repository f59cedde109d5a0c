"""Code that keeps its state from one call to the next."""

import builtins
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress

from sandyard.client.endpoint import delay_before_resuming, is_unreachable, request_id_or_new, segment
from sandyard.client.http import BrokenStreamError, Json
from sandyard.model.code import Cell, CodeContext, CodeError, CodeResult, Display, Ending, NewContext, Printed
from sandyard.model.errors import SandyardError
from sandyard.model.process import ProcessInfo
from sandyard.model.validation import parse

from . import runtime
from .handle import await_receipt
from .transport import AsyncTransport, Resource

Output = Printed | Display | CodeError

_OUTPUTS: dict[str, type[Output]] = {"printed": Printed, "display": Display, "exception": CodeError}


class CellRun:
    """One cell, from its request to its result."""

    def __init__(self, transport: AsyncTransport, sandbox_id: str, cell: Cell, request_id: str | None) -> None:
        self._transport = transport
        self._sandbox_id = sandbox_id
        self._path = f"/sandboxes/{segment(sandbox_id)}/cells"
        self._cell = cell
        self._request_id = request_id_or_new(request_id)
        self._process_id: str | None = None

    async def _lines(self) -> AsyncGenerator[Json]:
        """Yield the lines up to `end`. Whenever the connection breaks, repeat the request to read on."""
        options = {"body": self._cell.model_dump(exclude_unset=True), "request_id": self._request_id}
        cursor = failures = 0
        has_ended = False
        while True:
            try:
                query = {"cursor": cursor}
                async with self._transport.lines(
                    "POST", self._path, query=query, sent=failures > 0, **options
                ) as lines:
                    async for line in lines:
                        if line["type"] == "process":
                            self._process_id = line["process"]["process_id"]
                            continue
                        cursor = line.get("cursor", cursor)
                        failures = 0
                        has_ended = has_ended or line["type"] == "end"
                        yield line
                cause: Exception = BrokenStreamError("the output stopped before its end")
            except (BrokenStreamError, SandyardError) as error:
                cause = error
            if has_ended:
                return
            ids = {"request_id": self._request_id, "sandbox_id": self._sandbox_id, "process_id": self._process_id}
            if isinstance(cause, SandyardError) and not (self._process_id and is_unreachable(cause)):
                raise cause.about(**ids)
            failures += 1
            await runtime.sleep(delay_before_resuming("the cell", cause, failures, ids))

    async def _interrupt(self) -> None:
        with runtime.shielded(), suppress(SandyardError):
            process_id = self._process_id or (await await_receipt(self._transport, self._request_id)).get("process_id")
            if process_id:
                await self._transport.change(ProcessInfo, "POST", f"{self._path}/{segment(process_id)}/interrupt", None)

    async def result(self, on_output: Callable[[Output], object] | None) -> CodeResult:
        """Run the cell to its end. A cancellation, or an exception from `on_output`, interrupts it."""
        outputs: list[Output] = []
        try:
            async with runtime.closing(self._lines()) as lines:
                async for line in lines:
                    if line["type"] == "end":
                        ending = Ending.model_validate(line)
                    elif line["type"] in _OUTPUTS:
                        outputs.append(_OUTPUTS[line["type"]].model_validate(line))
                        if on_output:
                            on_output(outputs[-1])
        except BaseException as error:
            if not isinstance(error, SandyardError):
                await self._interrupt()
            raise
        printed = [output for output in outputs if isinstance(output, Printed)]
        return CodeResult(
            **dict(ending),
            output_lost=ending.truncated and "max_output" not in self._cell.model_fields_set,
            process_id=str(self._process_id),
            stdout="".join(each.text for each in printed if each.stream == "stdout"),
            stderr="".join(each.text for each in printed if each.stream == "stderr"),
            results=[output for output in outputs if isinstance(output, Display)],
            error=next((output for output in outputs if isinstance(output, CodeError)), None),
        )


def id_of(context: CodeContext | str) -> str:
    return context.id if isinstance(context, CodeContext) else context


class AsyncContexts(Resource):
    """A sandbox's code contexts. Each has an interpreter of its own, and belongs to the `user` who made it."""

    async def create(
        self,
        language: str = "python",
        *,
        cwd: str | None = None,
        user: str | int | None = None,
        request_id: str | None = None,
    ) -> CodeContext:
        body = parse(NewContext, {"language": language, "cwd": cwd, "user": user})
        return await self._transport.change(CodeContext, "POST", self._path, request_id, body=body)

    async def restart(
        self, context: CodeContext | str = "python", *, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        """Drop a context's state, and end a cell that is running in it."""
        path = f"{self._path}/{segment(id_of(context))}/restart"
        await self._transport.change(CodeContext, "POST", path, request_id, query={"user": user})

    async def remove(
        self, context: CodeContext | str, *, user: str | int | None = None, request_id: str | None = None
    ) -> None:
        path = f"{self._path}/{segment(id_of(context))}"
        await self._transport.change(CodeContext, "DELETE", path, request_id, query={"user": user})

    async def list(self, *, user: str | int | None = None) -> builtins.list[CodeContext]:
        return await self._transport.pages(CodeContext, self._path, user=user)
