"""Handles commands and files in one sandbox behind the bridge, which starts each process ID once."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Literal, TypeVar

from pydantic import Base64Bytes, BaseModel, Field, NonNegativeInt

from sandyard.backends.cloudflare.bridge import Bridge, FileCallError, Nothing
from sandyard.backends.hosted.calls import CallError
from sandyard.backends.hosted.remote import START, Finished, Node, Piece, Span, Step, in_sandbox
from sandyard.model.errors import FileError, file_error
from sandyard.model.files import Kind
from sandyard.model.plane import Launch, PlaneLostError, ProcessLostError, UnknownProcessError
from sandyard.model.process import SIGKILL, ProcessStatus, Stream

_M = TypeVar("_M", bound=BaseModel)
_LONG_POLL = 20


class Life(BaseModel):
    left: float | None  # seconds, so that the two clocks need not agree


class _Node(BaseModel):
    below: str
    kind: Kind
    mode: int
    size: int
    mtime: int
    inode: int
    target: str


class _Walked(BaseModel):
    nodes: list[_Node] = Field(min_length=1)


class _Read(BaseModel):
    data: list[Base64Bytes]


class _Applied(BaseModel):
    changed: list[bool] = Field(min_length=1)
    errno: str | None


class _Output(BaseModel):
    data: Base64Bytes


class _Process(BaseModel):
    status: Literal["running", "lost", "exited", "timed_out", "cancelled"]
    exit_code: int | None = Field(default=None, alias="exitCode")
    ended_at: float = Field(default=0, alias="endedAt")
    max_output: NonNegativeInt = Field(default=0, alias="maxOutput")
    sizes: dict[Stream, NonNegativeInt] = {}
    starts: dict[Stream, Base64Bytes] = {}


def _script(command: str | list[str]) -> str:
    """Turn a command into a script. Every word is quoted, so none is taken for a keyword or an assignment."""
    if isinstance(command, str):
        return command
    return " ".join("'" + word.replace("'", "'\\''") + "'" for word in command)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


class Isolate:
    """Implements `sandyard.backends.hosted.remote.Remote`."""

    def __init__(self, bridge: Bridge, sandbox_id: str) -> None:
        self._bridge = bridge
        self._id = sandbox_id
        self.gone = asyncio.Event()

    async def _ask(self, kind: type[_M], call: str, *, repeatable: bool = True, **body: object) -> _M:
        try:
            return await self._bridge.call(kind, f"{self._id}/{call}", repeatable=repeatable, **body)
        except FileCallError as error:
            raise in_sandbox(error.code, error.path) from None
        except CallError as error:
            if error.code == "unknown_process":
                raise UnknownProcessError from None
            if error.code == "gone":
                self.gone.set()
                raise PlaneLostError(str(error)) from None
            raise error.for_plane() from None

    async def look(self) -> None:
        if ((await self._ask(Life, "find")).left or 0) <= 0:
            self.gone.set()

    async def end(self) -> None:
        await self._ask(Nothing, "delete")

    async def start(self, process_id: str, launch: Launch | None) -> None:
        told = launch and {
            "command": _script(launch.command),
            "cwd": launch.context.cwd,
            "env": launch.env,
            "stdin": _text(launch.stdin),
            "timeout": launch.timeout,
            "maxOutput": launch.max_output,
        }
        try:
            await self._ask(Nothing, "start", process=process_id, launch=told)
        except FileError as error:
            errno, path = (str(error.details[name]) for name in ("errno", "path"))
            raise file_error(errno, path, "cannot be the working folder") from None

    async def wait(self, process_id: str) -> Finished:
        end = _Process(status="running")
        while end.status == "running":
            end = await self._ask(_Process, "wait", process=process_id, seconds=_LONG_POLL, start=START)
        if end.status == "lost":
            raise ProcessLostError("Cloudflare restarted its isolate while it ran")
        status, signal = ProcessStatus(end.status), None if end.status == "exited" else SIGKILL
        return Finished(status, end.exit_code, signal, end.ended_at, end.max_output, end.sizes, end.starts)

    async def kill(self, process_id: str) -> None:
        await self._ask(Nothing, "kill", process=process_id)

    async def output(self, process_id: str, span: Span) -> bytes:
        where = {"stream": span.stream, "offset": span.offset, "length": span.length}
        return (await self._ask(_Output, "output", repeatable=True, process=process_id, **where)).data

    async def walk(self, path: str, depth: int, pattern: str | None, limit: int, *, follow: bool) -> list[Node]:
        walked = await self._ask(_Walked, "walk", path=path, depth=depth, pattern=pattern, limit=limit, follow=follow)
        return [Node(n.below, n.kind, n.mode, 0, 0, n.size, n.mtime * 10**6, n.inode, n.target) for n in walked.nodes]

    async def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        return (await self._ask(_Read, "read", pieces=[vars(piece) for piece in pieces])).data

    async def apply(self, steps: Sequence[Step]) -> tuple[list[bool], str | None]:
        told = [vars(s) | {"data": _text(s.data), "mtime": s.mtime_ns and s.mtime_ns // 10**6} for s in steps]
        applied = await self._ask(_Applied, "apply", repeatable=False, steps=told)
        return applied.changed, applied.errno
