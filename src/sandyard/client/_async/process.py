"""A process in a sandbox."""

import signal as signals
from collections.abc import AsyncGenerator, Callable
from itertools import chain

from sandyard.client.endpoint import derived_id, request_id_or_new
from sandyard.client.sending import Data, pieces_of
from sandyard.model.errors import invalid
from sandyard.model.files import Changed
from sandyard.model.process import MAX_STDIN_WRITE, Chunk, Kill, ProcessInfo, ProcessResult, TerminalSize
from sandyard.model.validation import parse

from . import runtime
from .handle import ProcessHandle
from .transport import AsyncTransport


class AsyncProcess:
    """A process in a sandbox. It keeps running whether or not anyone reads its output."""

    def __init__(self, transport: AsyncTransport, handle: ProcessHandle) -> None:
        self._transport = transport
        self._handle = handle
        self.id = handle.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} in {self.latest.sandbox_id}>"

    @property
    def latest(self) -> ProcessInfo:
        """The state that the server last reported. Reading it makes no call."""
        return self._handle.info()

    async def info(self) -> ProcessInfo:
        """Fetch the process's current state."""
        await self._handle.refresh()
        return self.latest

    async def stream(
        self, cursor: int | None = None, *, follow: bool = True, until_closed: bool = False, allow_gaps: bool = False
    ) -> AsyncGenerator[Chunk]:
        """Yield output from `cursor` until the process ends or, without `follow`, until there is no more yet.

        With `until_closed`, continue for as long as something that the process left running can write.

        The process waits for this reader, as it would on a pipe. If output was lost before it could be read, this
        yields the rest and then raises. With `allow_gaps` it does not raise, and each chunk's `skipped` shows the gaps.

        A broken connection is resumed where it broke. If that fails, this raises: it never just stops.
        """
        if not isinstance(cursor or 0, int) or (cursor or 0) < 0:
            raise invalid(f"{cursor!r} is not a cursor; pass the `cursor` of the last chunk that you read")
        output = self._handle.stream(cursor or 0, follow=follow, until_closed=until_closed, allow_gaps=allow_gaps)
        async with runtime.closing(output) as chunks:
            async for chunk in chunks:
                yield Chunk(*chunk)

    async def wait(self, *, check: bool = False) -> ProcessResult:
        """Wait for the process to end, and return its result with its output. `check` raises unless it is `ok`."""
        result = ProcessResult.model_validate(await self._handle.collect())
        return result.check() if check else result

    async def write(self, data: Data, *, request_id: str | None = None) -> None:
        """Write to stdin, waiting while the pipe is full. Raise `BrokenPipeError` if stdin is closed."""
        request_id = request_id_or_new(request_id)
        count = 0
        async for piece in runtime.iterate(pieces_of(data, MAX_STDIN_WRITE)):
            await self._handle.write(piece, derived_id(request_id, count) if count else request_id, close=False)
            count += 1

    async def feed(self, data: Data, *, on_match: Callable[[], object] | None = None) -> None:
        """Write `data` as the whole of stdin, and close stdin. The process may end without reading all of it.

        Repeating this, from any client, sends only what the process has not received yet. If it has received other
        bytes, this raises a `CONFLICT`. `on_match` is called once it is clear that it has not.
        """
        pieces = ((piece, False) for piece in pieces_of(data, MAX_STDIN_WRITE))
        await self._handle.feed(chain(pieces, [(b"", True)]), on_match or (lambda: None))

    async def close_stdin(self, *, request_id: str | None = None) -> None:
        """Close stdin or, on a terminal, type Ctrl-D."""
        await self._handle.write(b"", request_id_or_new(request_id), close=True)

    async def resize(self, rows: int, cols: int, *, request_id: str | None = None) -> None:
        """Change the size of the process's terminal."""
        body = parse(TerminalSize, {"rows": rows, "cols": cols})
        await self._transport.change(Changed, "POST", f"{self._handle.path}/resize", request_id, body=body)

    async def kill(self, signal: int | str | signals.Signals = "KILL", *, request_id: str | None = None) -> ProcessInfo:
        """Signal the process and all that it started. After the default, SIGKILL, they are gone on return."""
        await self._handle.kill(request_id_or_new(request_id), parse(Kill, {"signal": signal}).signal)
        return self.latest
