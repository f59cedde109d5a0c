"""The tree stream: a file or a folder as verified bytes. docs/protocol.md has the format.

An entry carries a depth and one name, never a path, so a stream cannot speak of anything outside its root.
"""

import base64
import hashlib
import json
import struct
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from sandyard.model.attributes import MAX_EXTENTS, Extents, Xattrs, check_extents, check_xattrs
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
_END, _DETAILS = ord("e"), ord("x")
_MAX_DETAILS, _MAX_DETAILS_IN_ALL = 1 << 20, 128 << 20
_KEEP_MODE = 0xFFFFFFFF
_TIME_NOW = -(1 << 63)
_CODES = {kind: code for code, kind in KINDS.items()}


@dataclass(frozen=True)
class Details:
    """The metadata that datasets and builds keep of a file, and a sandbox's file calls do not."""

    xattrs: Xattrs = field(default_factory=dict)
    extents: Extents | None = None  # None for a file with no hole
    link: str | None = None  # the path of an earlier entry that is the same file
    fifo: bool = False  # for an entry of the kind "other"

    def to_json(self) -> dict[str, Any]:
        xattrs = {name: base64.b64encode(value).decode() for name, value in sorted(self.xattrs.items())}
        stated = {"xattrs": xattrs or None, "extents": self.extents, "link": self.link, "fifo": self.fifo or None}
        return {key: value for key, value in stated.items() if value is not None}

    @classmethod
    def from_json(cls, stated: Any) -> "Details":
        """Raise `ValueError` for anything that `to_json` could not have returned."""
        if stated == {}:
            return NO_DETAILS
        try:
            xattrs = {name: base64.b64decode(value, validate=True) for name, value in stated.get("xattrs", {}).items()}
            extents = (
                [(int(start), int(length)) for start, length in stated["extents"]] if "extents" in stated else None
            )
        except (AttributeError, TypeError, OverflowError) as error:
            raise ValueError(str(error)) from None
        check_xattrs(xattrs)
        check_extents(extents, 1 << 62)
        if len(extents or ()) > MAX_EXTENTS or not isinstance(link := stated.get("link"), str | None):
            raise ValueError("it has too many extents, or a link that is no path")
        return cls(xattrs, extents, link, stated.get("fifo") is True)


NO_DETAILS = Details()


@dataclass(frozen=True)
class Entry:
    kind: Kind
    depth: int = 0
    name: bytes = b""
    mode: int | None = None  # None keeps that of the file being replaced
    mtime_ns: int | None = None
    target: bytes = b""
    details: Details = NO_DETAILS


@dataclass(frozen=True)
class FileEnd:
    """The marker that follows a file's contents, once their hash has been checked."""

    size: int
    sha256: str


def corrupt(reason: str) -> SandyardError:
    return SandyardError(ErrorCode.UNAVAILABLE, "corrupt_transfer", f"the transfer was refused: {reason}")


class TreeEncoder:
    """A writer of a tree stream. Each call returns the next bytes."""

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
        if entry.details != NO_DETAILS:
            details = json.dumps(entry.details.to_json()).encode()
            header = _HEADER.pack(_DETAILS, 0, len(details), 0, 0, 0) + details + header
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
    """A parser that turns a stream from an untrusted sender into entries, contents and file ends.

    The first entry is a file or a folder. Every other has a plain name and lies in a folder that came before it.
    """

    def __init__(self) -> None:
        self._data = b""
        self._position = 0
        self._whole = hashlib.sha256()
        self._finished = False
        self._details_left = _MAX_DETAILS_IN_ALL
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

    def _parse_details(self, header: bytes) -> Generator[None, None, Details]:
        size = _HEADER.unpack(header)[2]
        self._details_left -= size
        if size > _MAX_DETAILS or self._details_left < 0:
            raise corrupt("its files' attributes and holes take more than 1 MiB for one, or 128 MiB for all")
        data = yield from self._take(size)
        self._whole.update(header + data)
        try:
            return Details.from_json(json.loads(data))
        except (ValueError, RecursionError) as error:
            raise corrupt(f"an entry's details are damaged ({str(error)[:200]})") from None

    def _parse(self) -> Iterator[Item | None]:
        deepest = 0
        for count in range(MAX_ENTRIES + 1):
            header, details = (yield from self._take(_HEADER.size)), NO_DETAILS
            if header[0] == _DETAILS:
                details = yield from self._parse_details(header)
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
            permissions = None if mode == _KEEP_MODE else mode & 0o7777
            entry = Entry(KINDS[code], depth, name, permissions, None if mtime == _TIME_NOW else mtime, target, details)
            _check_entry(entry, is_root=count == 0, deepest=deepest)
            deepest = depth + (entry.kind == "directory")
            yield entry
            if entry.kind == "file":
                yield from self._parse_contents(details.extents)
        raise corrupt(f"it has more than {MAX_ENTRIES:,} entries")

    def _parse_contents(self, extents: Extents | None) -> Iterator[Item | None]:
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
        if extents and sum(extents[-1]) > size:
            raise corrupt("a sparse file changed while it was read")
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
