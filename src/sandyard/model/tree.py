"""The tree stream: a file or a folder as verified bytes. docs/protocol.md has the format.

An entry carries a depth and one name, never a path, so a stream cannot speak of anything outside its root.
"""

import hashlib
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass

from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.files import KINDS, Kind
from sandyard.model.validation import MAX_PATH_BYTES

MEDIA_TYPE = "application/vnd.sandyard.tree"
MAX_DEPTH = 255
MAX_ENTRIES = 1_000_000
DIGEST_SIZE = 32

# A download travels in records, so that an error can follow any part of it.
RECORD = struct.Struct("<BI")
RECORD_DATA, RECORD_ERROR = 0, 1

_HEADER = struct.Struct("<BIIqHH")
_LENGTH = struct.Struct("<I")
_END = ord("e")
_KEEP_MODE = 0xFFFFFFFF
_TIME_NOW = -(1 << 63)
_CODES = {kind: code for code, kind in KINDS.items()}


@dataclass(frozen=True)
class Entry:
    kind: Kind
    depth: int = 0
    name: bytes = b""
    mode: int | None = None  # None keeps that of the file being replaced
    mtime_ns: int | None = None
    target: bytes = b""


@dataclass(frozen=True)
class FileEnd:
    """Follows a file's contents, once their hash has been checked."""

    size: int
    sha256: str


def corrupt(reason: str) -> SandyardError:
    return SandyardError(ErrorCode.UNAVAILABLE, "corrupt_transfer", f"the transfer was refused: {reason}")


class TreeEncoder:
    """Each call returns the next bytes of the stream."""

    def __init__(self) -> None:
        self._whole = hashlib.sha256()
        self._file = hashlib.sha256()
        self._size = 0
        self.digest = ""

    def entry(self, entry: Entry) -> bytes:
        mode = _KEEP_MODE if entry.mode is None else entry.mode
        mtime = _TIME_NOW if entry.mtime_ns is None else max(min(entry.mtime_ns, -_TIME_NOW - 1), _TIME_NOW + 1)
        header = _HEADER.pack(_CODES[entry.kind], entry.depth, mode, mtime, len(entry.name), len(entry.target))
        header += entry.name + entry.target
        self._whole.update(header)
        self._file, self._size = hashlib.sha256(), 0
        return header

    def contents(self, data: bytes) -> bytes:
        self._file.update(data)
        self._size += len(data)
        return _LENGTH.pack(len(data)) + data if data else b""

    def end_file(self) -> tuple[bytes, FileEnd]:
        digest = self._file.digest()
        self._whole.update(digest)
        return _LENGTH.pack(0) + digest, FileEnd(self._size, digest.hex())

    def end(self) -> bytes:
        header = _HEADER.pack(_END, 0, 0, 0, 0, 0)
        self._whole.update(header)
        self.digest = self._whole.hexdigest()
        return header + self._whole.digest()


Item = Entry | bytes | FileEnd


class TreeDecoder:
    """Turns a stream from an untrusted sender into entries, contents and file ends.

    The first entry is a file or a folder. Every other has a plain name and lies in a folder that came before it.
    """

    def __init__(self) -> None:
        self._data = b""
        self._position = 0
        self._whole = hashlib.sha256()
        self._finished = False
        self._parser = self._parse()

    def feed(self, data: bytes) -> Iterator[Item]:
        self._data, self._position = self._data[self._position :] + data, 0
        while (item := next(self._parser, None)) is not None:
            yield item
        if self._finished and self._position < len(self._data):
            raise corrupt("data follows its end")

    def close(self) -> None:
        if not self._finished:
            raise corrupt("it stops before its end")

    def _take(self, size: int) -> Generator[None, None, bytes]:
        while len(self._data) - self._position < size:
            yield None
        self._position += size
        return self._data[self._position - size : self._position]

    def _parse(self) -> Iterator[Item | None]:
        deepest = 0
        for count in range(MAX_ENTRIES + 1):
            header = yield from self._take(_HEADER.size)
            code, depth, mode, mtime, name_size, target_size = _HEADER.unpack(header)
            name = yield from self._take(name_size)
            target = yield from self._take(target_size)
            self._whole.update(header + name + target)
            if code == _END and count > 0:
                if (yield from self._take(DIGEST_SIZE)) != self._whole.digest():
                    raise corrupt("its digest does not match")
                self._finished = True
                return
            if code not in KINDS:
                raise corrupt("it holds an unknown kind of entry")
            entry = Entry(
                KINDS[code],
                depth,
                name,
                None if mode == _KEEP_MODE else mode & 0o7777,
                None if mtime == _TIME_NOW else mtime,
                target,
            )
            _check_entry(entry, is_root=count == 0, deepest=deepest)
            deepest = depth + (entry.kind == "directory")
            yield entry
            if entry.kind == "file":
                yield from self._parse_contents()
        raise corrupt(f"it has more than {MAX_ENTRIES:,} entries")

    def _parse_contents(self) -> Iterator[Item | None]:
        digest, size = hashlib.sha256(), 0
        while left := _LENGTH.unpack((yield from self._take(_LENGTH.size)))[0]:
            size += left
            while left:
                if not (available := min(left, len(self._data) - self._position)):
                    yield None
                    continue
                piece = yield from self._take(available)
                digest.update(piece)
                left -= available
                yield piece
        if (yield from self._take(DIGEST_SIZE)) != digest.digest():
            raise corrupt("a file's SHA-256 does not match its contents")
        self._whole.update(digest.digest())
        yield FileEnd(size, digest.hexdigest())


def _check_entry(entry: Entry, *, is_root: bool, deepest: int) -> None:
    name = entry.name
    if is_root:
        if entry.depth or name or entry.kind not in ("file", "directory"):
            raise corrupt("it does not start with a file or a folder")
    elif not 1 <= entry.depth <= min(deepest, MAX_DEPTH):
        raise corrupt(f"{name[:80]!r} is not in one of its folders")
    elif name in (b"", b".", b"..") or b"/" in name or b"\0" in name or len(name) > 255:
        raise corrupt(f"{name[:80]!r} is not a plain name")
    if (entry.kind == "symlink") != bool(entry.target) or b"\0" in entry.target or len(entry.target) > MAX_PATH_BYTES:
        raise corrupt(f"{name[:80]!r} has a bad link target")
