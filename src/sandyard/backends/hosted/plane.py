"""Implements a data plane that is neither `interactive` nor `watches`. All its state is at the provider."""

import asyncio
import posixpath
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import suppress
from dataclasses import dataclass, field

from sandyard.backends.hosted import trees
from sandyard.backends.hosted.remote import Finished, Remote, Step, in_sandbox
from sandyard.backends.hosted.trees import change, needed_folder
from sandyard.model.errors import ErrorCode, Hint, SandyardError, file_error
from sandyard.model.files import FileEntry, FileEvent
from sandyard.model.plane import Context, Launch, PlaneLostError, ProcessLostError, ProcessState, UnknownProcessError
from sandyard.model.process import SIGKILL, Chunk, ProcessStatus
from sandyard.model.tree import MAX_DEPTH

_RUNNING = ProcessState(ProcessStatus.RUNNING, None, None, False, 0, 0, None)
_HEARTBEAT = 30
_MAX_FINISHED = 32  # the others are asked for again


def _not_offered(feature: str, advice: str) -> SandyardError:
    hint = Hint(action="list", command="sandyard backends")
    message = f"this sandbox's backend does not offer {feature}; {advice}"
    return SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message, hint=hint)


def _absolute(context: Context, path: str) -> str:
    """Make a path absolute. `..` is left for the sandbox to resolve, since what comes before it may be a link."""
    return "/" + "/".join(part for part in posixpath.join(context.cwd, path).split("/") if part not in ("", "."))


@dataclass
class _Run:
    """All who ask about a process share one conversation with the provider."""

    answered: asyncio.Event = field(default_factory=asyncio.Event)
    done: asyncio.Event = field(default_factory=asyncio.Event)
    outcome: Finished | Exception | None = None

    async def result(self, event: asyncio.Event) -> Finished | None:
        await event.wait()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class HostedPlane:
    """Implements `sandyard.backends.contract.DataPlane`."""

    def __init__(self, remote: Remote, boot_id: str) -> None:
        self.boot_id = boot_id
        self._remote = remote
        self._runs: dict[str, _Run] = {}
        self._tasks: dict[asyncio.Task[None], _Run] = {}

    @property
    def closed(self) -> bool:
        return self._remote.gone.is_set()

    def close(self) -> None:
        self._remote.gone.set()
        for task in self._tasks:
            task.cancel()

    async def wait_closed(self) -> None:
        while not self.closed:
            try:
                await asyncio.wait_for(self._remote.gone.wait(), _HEARTBEAT)
            except TimeoutError:
                with suppress(PlaneLostError, SandyardError):
                    await self._remote.look()

    async def shut_down(self) -> None:
        with suppress(SandyardError):
            await self._remote.end()

    async def _attend(self, run: _Run, process_id: str, launch: Launch | None) -> None:
        try:
            await self._remote.start(process_id, launch)
            run.answered.set()
            run.outcome = await self._remote.wait(process_id)
        except ProcessLostError as error:
            run.outcome = error
        except (SandyardError, PlaneLostError, UnknownProcessError) as error:
            refused = launch and isinstance(error, SandyardError) and not run.answered.is_set()
            del self._runs[process_id]
            if refused or isinstance(error, UnknownProcessError):
                run.outcome = error
            else:  # the next plane picks it up
                run.outcome = PlaneLostError(str(error))
                self._remote.gone.set()

    def _settle(self, task: asyncio.Task[None]) -> None:
        run = self._tasks.pop(task)
        run.outcome = run.outcome or PlaneLostError("the connection was closed")
        run.answered.set()
        run.done.set()
        for name in [name for name, each in self._runs.items() if each.done.is_set()][:-_MAX_FINISHED]:
            del self._runs[name]
        if not task.cancelled():
            task.result()

    def _run(self, process_id: str, launch: Launch | None = None) -> _Run:
        if self.closed:
            raise PlaneLostError("the connection was closed")
        if process_id not in self._runs:
            run = self._runs[process_id] = _Run()
            task = asyncio.create_task(self._attend(run, process_id, launch))
            self._tasks[task] = run
            task.add_done_callback(self._settle)
        return self._runs[process_id]

    async def follow(self, process_id: str, launch: Launch | None) -> AsyncGenerator[ProcessState]:
        if launch and launch.keep_stdin_open:
            advice = 'give up to 64 KiB of stdin with the command, or stdin="" for none, and upload more as a file'
            raise _not_offered("interactive processes", advice)
        while True:
            run = self._run(process_id, launch)
            try:
                finished = await run.result(run.answered)
                break
            except UnknownProcessError:
                if not launch:  # or else that was the answer to a reader who came first
                    raise
        if not finished:
            yield _RUNNING
            finished = await run.result(run.done)
        assert finished
        yield finished.state

    async def output(self, process_id: str, cursor: int, *, follow: bool) -> AsyncGenerator[Chunk | ProcessState]:
        run = self._run(process_id)
        if not (finished := await run.result(run.done if follow else run.answered)):
            yield _RUNNING
            return
        for span in finished.spans(cursor):
            data = finished.at_hand(span) or await self._remote.output(process_id, span)
            if data:
                yield Chunk(span.stream, data, span.cursor + len(data), span.cursor - cursor)
                cursor = span.cursor + len(data)
        yield finished.state

    async def write_stdin(self, process_id: str, data: bytes, *, offset: int | None, close: bool) -> None:
        if data:
            raise file_error("EPIPE", "stdin", "of the process")

    async def signal(self, process_id: str, number: int) -> ProcessState:
        if number != SIGKILL:
            raise _not_offered("interactive processes", "the only signal is KILL")
        run = self._run(process_id)
        await run.result(run.answered)
        await self._remote.kill(process_id)
        finished = await run.result(run.done)
        assert finished
        return finished.state

    async def put(self, context: Context, path: str, tree: AsyncIterable[bytes]) -> str:
        return await trees.put(self._remote, _absolute(context, path) + ("/" if path.endswith("/") else ""), tree)

    def get(self, context: Context, path: str, *, file_only: bool) -> AsyncGenerator[bytes]:
        return trees.get(self._remote, _absolute(context, path), file_only=file_only)

    async def stat(self, context: Context, path: str) -> FileEntry:
        root = _absolute(context, path)
        return (await self._remote.walk(root, 0, None, 0, follow=path.endswith("/")))[0].entry(root)

    async def entries(self, context: Context, path: str, pattern: str | None, limit: int) -> list[FileEntry]:
        path, depth = _absolute(context, path), 1 if pattern is None else MAX_DEPTH
        root, *below = await self._remote.walk(path, depth, pattern, limit, follow=True)
        if root.kind != "directory":
            raise in_sandbox("ENOTDIR", path)
        return [node.entry(path) for node in trees.in_order(below)[:limit]]

    async def mkdir(self, context: Context, path: str, mode: int) -> None:
        await change(self._remote, Step("folder", _absolute(context, path), mode=mode))

    async def move(self, context: Context, path: str, destination: str) -> None:
        await self.stat(context, path)
        path, destination = _absolute(context, path), _absolute(context, destination)
        if destination.startswith(f"{path}/"):
            raise in_sandbox("EINVAL", destination)
        await change(self._remote, needed_folder(posixpath.dirname(destination)), Step("move", path, destination))

    async def remove(self, context: Context, path: str, *, recursive: bool) -> None:
        path = _absolute(context, path)
        if posixpath.basename(path) in ("", ".."):
            raise in_sandbox("EINVAL", path)  # as rm does
        await self.stat(context, path)
        await change(self._remote, Step("erase" if recursive else "remove", path))

    def watch(self, context: Context, path: str, *, recursive: bool) -> AsyncGenerator[FileEvent | None]:
        raise _not_offered("watches", "list the folder from time to time")
