"""Defines the few calls that a provider must offer. Each file call takes a batch, since a round trip is slow."""

import asyncio
import posixpath
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from sandyard.model.errors import SandyardError, file_error
from sandyard.model.files import FileEntry, Kind
from sandyard.model.plane import Launch, ProcessState
from sandyard.model.process import ProcessStatus, Stream
from sandyard.model.sandbox import moment

START = 32 << 10  # this many bytes of each stream come with the result
_MAX_SPAN = 1 << 20
_LAST_TIME = 253_402_214_400  # the end of the year 9999


@dataclass(frozen=True)
class Node:
    below: str  # its path under the root of the walk
    kind: Kind
    mode: int
    uid: int
    gid: int
    size: int
    mtime_ns: int
    inode: int
    target: str

    def path(self, root: str) -> str:
        return posixpath.join(root, self.below) if self.below else root

    def entry(self, root: str) -> FileEntry:
        return FileEntry(
            name=posixpath.basename(self.path(root).rstrip("/")) or "/",
            path=self.path(root),
            type=self.kind,
            size=self.size,
            mode=self.mode,
            uid=self.uid,
            gid=self.gid,
            modified_at=moment(min(max(self.mtime_ns, 0), _LAST_TIME * 10**9) / 1e9),
            target=self.target or None,
        )


@dataclass(frozen=True)
class Piece:
    path: str
    offset: int
    length: int


@dataclass(frozen=True)
class Step:
    """
    folder   makes `path` and its parents, unless it is a folder; a new one gets `mode`
    stamp    gives it `mode` and `mtime_ns`
    append   adds `data` to the file `other`, which is to become `path`
    publish  checks `other` against `sha256`, stamps it and renames it; with no `mode` it keeps that of `path`
    link     puts a link to `other` in the place of any file or link
    move     renames it to `other`
    remove   removes a file, a link or an empty folder
    erase    removes it with all that is in it, if it is there
    """

    action: Literal["folder", "stamp", "append", "publish", "link", "move", "remove", "erase"]
    path: str
    other: str = ""
    mode: int | None = None
    mtime_ns: int | None = None
    sha256: str = ""
    data: bytes = b""


@dataclass(frozen=True)
class Span:
    stream: Stream
    offset: int  # in that stream
    length: int
    cursor: int  # in the log, where it starts


@dataclass(frozen=True)
class Finished:
    """Presents a finished command's stderr and then its stdout as one log, whose cursors suit every server."""

    status: ProcessStatus
    exit_code: int | None
    signal: int | None
    ended_at: float
    max_output: int
    sizes: dict[Stream, int]
    starts: dict[Stream, bytes]

    @property
    def state(self) -> ProcessState:
        out = self.sizes["stdout"]
        err = self.sizes["stderr"]
        ended_at = min(self.ended_at, time.time())
        return ProcessState(self.status, self.exit_code, self.signal, out + err > self.max_output, out, err, ended_at)

    def spans(self, cursor: int) -> Iterator[Span]:
        """Yield the log from `cursor`. Like a guest's, it has the first half of `max_output` and the last half."""
        border, total = self.sizes["stderr"], sum(self.sizes.values())
        head = min(self.max_output // 2, total)
        for start, end in ((0, head), (max(head, total - (self.max_output - head)), total)):
            position = max(start, cursor)
            while position < end:
                if position < border:
                    span = Span("stderr", position, min(end, border, position + _MAX_SPAN) - position, position)
                else:
                    span = Span("stdout", position - border, min(end - position, _MAX_SPAN), position)
                yield span
                position += span.length

    def at_hand(self, span: Span) -> bytes | None:
        data = self.starts[span.stream][span.offset : span.offset + span.length]
        return data if len(data) == span.length else None


class Remote(Protocol):
    """A driver implements this for one sandbox. Its calls raise errors as a data plane's do. Paths are absolute,
    and `walk` and `read` raise a `FileError`."""

    gone: asyncio.Event
    """It sets this on learning that the sandbox has ended."""

    async def look(self) -> None:
        """Ask the provider whether the sandbox has ended, and if so set `gone`."""

    async def end(self) -> None: ...

    async def start(self, process_id: str, launch: Launch | None) -> None:
        """Start the process, unless any server may have done so before. Return once it is known to have started."""

    async def wait(self, process_id: str) -> Finished: ...

    async def kill(self, process_id: str) -> None:
        """Kill the process and its descendants, and wait until they are gone."""

    async def output(self, process_id: str, span: Span) -> bytes: ...

    async def walk(self, path: str, depth: int, pattern: str | None, limit: int, *, follow: bool) -> list[Node]:
        """Return `path` itself, or with `follow` its target, and then up to `limit` nodes below it, in any order. With
        a `pattern`, return only those that match, and skip what cannot be read."""

    async def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        """Read the pieces. Each is short only at the end of its file."""

    async def apply(self, steps: Sequence[Step]) -> tuple[list[bool], str | None]:
        """Apply the steps once. Return whether each changed anything, and the errno's name if the last failed."""


def in_sandbox(errno: str, path: str) -> SandyardError:
    return file_error(errno, path, "in the sandbox")
