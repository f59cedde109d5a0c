"""The tools that run commands and code."""

import base64
from contextlib import aclosing, suppress
from typing import Annotated, Literal

import anyio
from mcp.types import CallToolResult
from pydantic import Field

from sandyard.client.output import Collector
from sandyard.integrations.mcp import replies
from sandyard.integrations.mcp.replies import MOST_TEXT, CodeOutput, Output, clipped, reply, whole_characters
from sandyard.integrations.mcp.sandboxes import RequestId, Sandboxes, SandboxName
from sandyard.model.code import CodeResult
from sandyard.model.errors import SandyardError
from sandyard.model.process import MAX_INLINE_STDIN, ProcessInfo, ProcessStatus

# Many clients give up on a call after a minute.
Wait = Annotated[float, Field(ge=0, le=3600, description="How many seconds to wait for its end")]
Timeout = Annotated[float, Field(gt=0, le=86400)]
# Characters that travel with the command. More would be written after it, and block for as long as it does not read.
_MOST_STDIN = MAX_INLINE_STDIN // 4


def _output(info: ProcessInfo, stdout: str, stderr: str, cursor: int, more: list[str]) -> CallToolResult:
    if info.status == ProcessStatus.RUNNING:
        more = [*more, f"It is still running: call read_output with cursor {cursor} to wait for more."]
    elif info.output_open:
        more = [*more, f"Something that it left running can still write: read_output gives that from cursor {cursor}."]
    if info.hint:
        more = [*more, f"A hint: {info.hint}."]
    facts = {name: getattr(info, name) for name in ("process_id", "pid", "status", "exit_code", "message")}
    denials = [f"{each.host}{f':{each.port}' if each.port else ''} ({each.reason})" for each in info.denials]
    return reply(
        Output(
            **facts, stdout=stdout, stderr=stderr, cursor=cursor, network_denials=denials, more=" ".join(more) or None
        )
    )


def _pictures(result: CodeResult) -> list[bytes]:
    found = []
    for display in result.results:
        with suppress(ValueError):
            data = base64.b64decode(str(display.formats.get("image/png") or display.formats.get("image/jpeg") or ""))
            if replies.picture_type(data):
                found.append(data)
    return found


class CommandTools:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes

    async def run_command(
        self,
        sandbox: SandboxName,
        command: Annotated[str, Field(description="For the shell. No state is kept between commands")],
        cwd: str | None = None,
        stdin: Annotated[str, Field(max_length=_MOST_STDIN, description="For more, use write_file and <")] = "",
        wait: Wait = 50,
        timeout: Annotated[Timeout | None, Field(description="Kill it after this many seconds")] = None,
        request_id: RequestId = None,
    ) -> Annotated[CallToolResult, Output]:
        """Run a shell command in a sandbox. One that outlasts `wait` goes on in the background, so start a server
        with a short `wait`. Only status `exited` with exit_code 0 is a success."""
        box, collector = await self._sandboxes.use(sandbox, for_seconds=wait), Collector(MOST_TEXT)
        process = await box.spawn(command, cwd=cwd, stdin=stdin, timeout=timeout, request_id=request_id)
        try:
            with anyio.move_on_after(wait):
                async with aclosing(process.stream(allow_gaps=True)) as chunks:
                    async for chunk in chunks:
                        collector.add(chunk)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(SandyardError):
                await process.kill()
            raise
        result = collector.result(process.latest)
        start = min(collector.cursor, MOST_TEXT // 2)
        more = [f"Some output is left out: read_output gives it from cursor {start}."] if result.truncated else []
        return _output(result, result.stdout, result.stderr, collector.cursor, more)

    async def read_output(
        self,
        sandbox: SandboxName,
        process_id: str,
        cursor: Annotated[int, Field(ge=0, description="From an earlier result; 0 is the start")] = 0,
        wait: Wait = 20,
    ) -> Annotated[CallToolResult, Output]:
        """Read the next part of a command's output, and its status. To end it and its children, run `kill -- -PID`."""
        process = await (await self._sandboxes.use(sandbox, for_seconds=wait)).process(process_id)
        kept, room, more = {"stdout": b"", "stderr": b""}, MOST_TEXT, []
        with anyio.move_on_after(wait or None):
            async with aclosing(process.stream(cursor, follow=bool(wait), allow_gaps=True)) as chunks:
                async for chunk in chunks:
                    taken = whole_characters(chunk.data, room)
                    kept[chunk.stream] += b"\n[%d bytes are no longer kept]\n" % chunk.skipped if chunk.skipped else b""
                    kept[chunk.stream] += taken
                    cursor, room = chunk.cursor - len(chunk.data) + len(taken), room - len(taken)
                    if len(taken) < len(chunk.data):
                        more = [f"There is more: call this again with cursor {cursor}."]
                        break
            if not more and (gone := process.latest.output_size - cursor) > 0:
                more = [f"The last {gone} bytes of its output are no longer kept."]
        stdout, stderr = (data.decode(errors="replace") for data in kept.values())
        return _output(process.latest, stdout, stderr, cursor, more)

    async def run_code(
        self,
        sandbox: SandboxName,
        code: str,
        language: Literal["python", "bash", "javascript"] = "python",
        timeout: Annotated[Timeout, Field(description="Interrupt it after this many seconds")] = 50,
        request_id: RequestId = None,
    ) -> CallToolResult:
        """Run code as a notebook's cell: variables and imports are kept for the next call. Gives what it printed,
        the value of its last expression, and matplotlib's figures as images."""
        box = await self._sandboxes.use(sandbox, for_seconds=timeout)
        result = await box.run_code(code, language=language, timeout=timeout, request_id=request_id)
        pictures, shown, more = _pictures(result), list[bytes](), []
        for picture in pictures:
            if replies.has_room_for(picture, shown):
                shown.append(picture)
        if left_out := len(pictures) - len(shown):
            more.append(f"It leaves out {left_out} of its {len(pictures)} pictures: show fewer or smaller ones.")
        error = result.error and (result.error.traceback or f"{result.error.name}: {result.error.value}")
        values = [display.text or "" for display in result.results]
        whole = [result.stdout, result.stderr, "\n".join(values), error or ""]
        if len(values) > 10 or sum(map(len, whole)) > MOST_TEXT:
            share = MOST_TEXT // sum(map(bool, whole)) if any(whole) else 0
            path = f"/tmp/output-{result.process_id}.txt"
            await box.files.write(path, "\n".join(whole).encode(errors="replace"))
            more.append(
                f"Some output is left out: read_file gives {'its start' if result.truncated else 'all'} at {path}."
            )
            values = [clipped(whole[2], share)] if values else []
            whole = [clipped(text, share) for text in whole]
        fields = {"stdout": whole[0], "stderr": whole[1], "error": whole[3] or None, "more": " ".join(more) or None}
        output = CodeOutput.model_validate(
            fields | {"status": result.status, "values": values, "state_lost": result.state_lost}
        )
        return reply(output, *shown)
