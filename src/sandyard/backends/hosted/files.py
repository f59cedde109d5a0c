"""The few file calls that a provider must offer. Each takes a batch, since a round trip is dear."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from sandyard.model.errors import ErrorCode, SandyardError, file_error
from sandyard.model.files import FileEntry, Kind
from sandyard.model.sandbox import moment

BATCH_BYTES = 2 << 20
BATCH_ITEMS = 200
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


class FileCalls(Protocol):
    """Paths are absolute. `walk` and `read` raise a `FileError`."""

    async def walk(self, path: str, depth: int, pattern: str | None, limit: int, *, follow: bool) -> list[Node]:
        """`path` itself, or with `follow` what it leads to; then up to `limit` that lie below it, in any order.
        With a `pattern` those that match, and what cannot be read is passed over."""

    async def read(self, pieces: Sequence[Piece]) -> list[bytes]:
        """Each is short only at the end of its file."""

    async def apply(self, steps: Sequence[Step]) -> tuple[list[bool], str | None]:
        """Gets one attempt. Returns whether each step changed anything, and the errno's name if the last failed."""


def in_sandbox(errno: str, path: str) -> SandyardError:
    return file_error(errno, path, "in the sandbox")


class Changes:
    """Applies the steps of one call, and knows whether a failure leaves a trace."""

    def __init__(self, calls: FileCalls) -> None:
        self._calls = calls
        self._waiting: list[Step] = []
        self._size = 0
        self._changed = False
        self.made: set[str] = set()  # folders

    async def add(self, step: Step) -> None:
        if len(self._waiting) >= BATCH_ITEMS or self._size + len(step.data) > BATCH_BYTES:
            await self.flush()
        self._waiting.append(step)
        self._size += len(step.data)

    async def flush(self) -> None:
        steps, self._waiting, self._size = self._waiting, [], 0
        if not steps:
            return
        changed, errno = await self._calls.apply(steps)
        done = [step for step, did in zip(steps, changed, strict=False) if did and step.action != "append"]
        self._changed |= bool(done)
        self.made |= {step.path for step in done if step.action == "folder"}
        if errno:
            step = steps[len(changed) - 1]
            if errno == "EEXIST" and step.action == "folder" and step.other:
                errno = "ENOTDIR"
            raise in_sandbox(errno, step.other if step.action == "move" else step.path)

    def explain(self, error: SandyardError) -> SandyardError:
        if self._changed:
            error.code, error.effect, error.retryable = ErrorCode.PARTIAL_FAILURE, "applied", False
            error.message += "; what was changed before that stays changed"
        return error


def needed_folder(path: str, mode: int = 0o755) -> Step:
    """One that is only the way to something else, so that a file in its place is ENOTDIR."""
    return Step("folder", path, other=path, mode=mode)


async def change(calls: FileCalls, *steps: Step) -> None:
    changes = Changes(calls)
    try:
        for step in steps:
            await changes.add(step)
        await changes.flush()
    except SandyardError as error:
        raise changes.explain(error) from None
