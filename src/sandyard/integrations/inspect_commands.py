"""Runs a command as Inspect's Docker sandbox does."""

from contextlib import aclosing, suppress
from itertools import takewhile

import anyio
from inspect_ai.util import SandboxEnvironmentLimits

from sandyard import AsyncProcess, AsyncSandbox, ProcessStatus, SandyardError
from sandyard.model.process import DEFAULT_MAX_OUTPUT, MAX_INLINE_STDIN, MAX_OUTPUT, ProcessInfo, Stream

_KILL_AFTER = 5  # seconds from a timeout's TERM to its KILL


class Command:
    """Runs one command with the output limit and the timeout of Inspect's Docker sandbox."""

    def __init__(self, box: AsyncSandbox, user: str | int | None, timeout: int | None) -> None:
        self._box, self._user, self._timeout = box, user, timeout
        self._limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE  # for each of the two streams
        self._tails: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._failure: SandyardError | None = None
        self.timed_out = False

    def append(self, stream: Stream, data: bytes) -> None:
        tail = self._tails[stream]
        tail += data
        if (cut := len(tail) - self._limit) > 0:
            # Half a character would decode to more bytes than it has, and Inspect would find the text over its limit.
            cut += len(list(takewhile(lambda byte: byte & 0xC0 == 0x80, tail[cut : cut + 3])))
            del tail[:cut]

    def text(self, stream: Stream) -> str:
        return self._tails[stream].decode(errors="replace")

    async def run(
        self, argv: list[str], stdin: str | bytes | None, cwd: str | None, env: dict[str, str] | None
    ) -> ProcessInfo:
        """Run it to its end. Cancelling this call kills it, with all that it started."""
        stdin = stdin or b""
        is_long = len(stdin) > MAX_INLINE_STDIN // 4  # `spawn` would wait, past any timeout, until it had been read
        process = await self._box.spawn(
            argv,
            stdin=None if is_long else stdin,
            cwd=cwd,
            env=env,
            user=self._user,
            timeout=self._timeout and self._timeout + 3 * _KILL_AFTER,  # for what no signal to its group ends
            max_output=min(max(4 * self._limit, DEFAULT_MAX_OUTPUT), MAX_OUTPUT),
        )
        try:
            async with anyio.create_task_group() as group:
                if self._timeout:
                    group.start_soon(self._end_after, process, self._timeout)
                if is_long:
                    group.start_soon(self._feed, process, stdin, group.cancel_scope)
                try:
                    await self._read(process)
                except SandyardError as error:
                    self._failure = self._failure or error  # raised from here, it would come wrapped in a group
                group.cancel_scope.cancel()
            if self._failure:
                raise self._failure
        except BaseException:
            with anyio.move_on_after(_KILL_AFTER, shield=True), suppress(SandyardError):
                await process.kill()
            raise
        return process.latest

    async def _feed(self, process: AsyncProcess, stdin: str | bytes, whole_run: anyio.CancelScope) -> None:
        try:
            await process.feed(stdin)
        except SandyardError as error:
            self._failure = error.after_acting()
            whole_run.cancel()

    async def _read(self, process: AsyncProcess) -> None:
        received = 0
        async with aclosing(process.stream(allow_gaps=True)) as chunks:
            async for chunk in chunks:
                received += len(chunk.data)
                self.append(chunk.stream, chunk.data)
        ended = process.latest
        if ended.exit_code is not None and ended.is_loss(missing := ended.output_size - received, ended.output_size):
            raise ended.output_lost_error(missing, ended.output_size)

    async def _end_after(self, process: AsyncProcess, timeout: int) -> None:
        """Do as `timeout -k 5s` does: signal only the process group, so that a daemon which has left it lives on."""
        await anyio.sleep(timeout)
        for signal in ("TERM", "KILL"):
            with suppress(SandyardError):  # the reader reports a sandbox that has failed
                if (await process.info()).status != ProcessStatus.RUNNING:
                    return
                self.timed_out = True
                if not await self._signal_group(process, signal):
                    await process.kill(signal)
            await anyio.sleep(_KILL_AFTER)

    async def _signal_group(self, process: AsyncProcess, signal: str) -> bool:
        """Return False if that cannot be done, as with no shell in the image or no room for another process."""
        if not (leader := process.latest.pid):
            return False
        script = f"kill -{signal} -{leader}; kill -CONT -{leader}; exit 0"  # the group may have just ended
        with suppress(SandyardError):
            return (await self._box.exec(["/bin/sh", "-c", script], cwd="/", user=self._user, timeout=_KILL_AFTER)).ok
        return False
