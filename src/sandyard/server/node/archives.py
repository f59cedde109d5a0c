"""Converts between tar archives and tree streams, in a thread, with file contents on disk and never in memory.

Both directions need a scratch file. A tar may list its members in any order and link back to any of them, while a
tree stream goes depth first. A tar states a file's size before its contents, and a tree stream only after them.
"""

import asyncio
import posixpath
import shutil
import tarfile
import tempfile
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from sandyard.concurrency import consume, convert, produce
from sandyard.images.archives import DAMAGE, END, MOST_HEADER, entry, header, padding
from sandyard.images.members import extents_of, mtime_of, set_mtime, stored_data
from sandyard.images.tar_reader import members, open_stream
from sandyard.model.attributes import placed, with_holes
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import Kind
from sandyard.model.storage import Reservation
from sandyard.model.tree import MAX_DEPTH, Entry, FileEnd, TreeDecoder, TreeEncoder
from sandyard.model.units import GIB, MIB, format_size
from sandyard.model.validation import MAX_PATH_BYTES, raw, unraw
from sandyard.server.control.catalog.storage_quota import StorageQuota
from sandyard.server.control.config import ConfigFile

MAX_SIZE = 8 * GIB  # of an upload once it is unpacked, and of each file in a download
MAX_MEMBERS = 250_000  # of an upload, whose names are all held in memory

_MAX_NAME = 255
_MAX_PAX_RECORDS = 1000
_IN_MEMORY = 4 * MIB  # a scratch file goes to disk once it is larger
_TAR_TYPES = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}


class _Scratch:
    """A file with no name, so that a crash leaves nothing behind. It never takes the disk's last `min_free` bytes.

    Its largest size so far is reserved, so that one tenant's conversions cannot take the room of the others.
    """

    def __init__(self, folder: Path, min_free: int, reservation: Reservation) -> None:
        self._reservation = reservation
        self._reserved = 0
        self._folder = folder
        self._min_free = min_free
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(folder))  # noqa: SIM115
        self._unchecked = 0  # bytes written since the last look at the disk
        self.size = 0

    def append(self, data: bytes) -> None:
        if (more := self.size + len(data) - self._reserved) > 0:
            if shortage := self._reservation.grow(more):
                raise shortage.as_refusal()
            self._reserved += more
        self._unchecked += len(data)
        try:
            if self._unchecked >= MIB and self.size + len(data) > _IN_MEMORY:
                self._unchecked = 0
                if shutil.disk_usage(self._folder).free < self._min_free + len(data):
                    raise OSError("it would have less than [server] min_free_disk")
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            message = f"the server's disk has no room to convert the archive ({error}); use /files/tree"
            raise SandyardError(ErrorCode.UNAVAILABLE, "disk_full", message) from None
        self.size += len(data)

    def read(self, offset: int, size: int) -> Iterator[bytes]:
        self._file.seek(offset)
        for done in range(0, size, MIB):
            yield self._file.read(min(MIB, size - done))

    def clear(self) -> None:
        self._file.seek(0)
        self._file.truncate()
        self.size = 0

    def close(self) -> None:
        with suppress(OSError):  # a write that has failed, and was reported, is tried again
            self._file.close()


@dataclass(slots=True)
class _Node:
    """One member of an upload. A file's contents, or a link's target, are at `offset` in the scratch file."""

    kind: Kind
    mode: int | None = None
    mtime_ns: int | None = None
    offset: int = 0
    size: int = 0
    children: dict[bytes, "_Node"] = field(default_factory=dict)


def _bad_member(member: tarfile.TarInfo, why: str) -> SandyardError:
    return invalid(f"the archive's member {member.name[:200]!r} {why}; nothing was written", "bad_archive")


def _too_large(what: str) -> SandyardError:
    return invalid(f"{what} is larger than the limit of {format_size(MAX_SIZE)}; use /files/tree", "too_large")


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except SandyardError:
        raise
    except (*DAMAGE, OSError) as error:
        message = f"the body is not a whole tar archive: {str(error)[:200]}; nothing was written"
        raise invalid(message, "bad_archive") from None


def _split(member: tarfile.TarInfo, path: str) -> list[bytes]:
    """Return the names in a member's own path, or in the path that it is a hard link to."""
    names = [name for name in raw(path).split(b"/") if name not in (b"", b".")]
    if path.startswith("/") or b".." in names:
        raise _bad_member(member, "leads outside the destination")
    if len(names) > MAX_DEPTH:
        raise _bad_member(member, f"is nested more than {MAX_DEPTH} deep")
    if any(len(name) > _MAX_NAME or b"\0" in name for name in names):
        raise _bad_member(member, f"has a name with a NUL, or of more than {_MAX_NAME} bytes")
    return names


class _Upload:
    """An archive's members, arranged as a tree."""

    def __init__(self, scratch: _Scratch) -> None:
        self._scratch = scratch
        self._root = _Node("directory")
        self._count = 0
        self._size = 0

    def read(self, stream: IO[bytes]) -> None:
        with _reporting_damage(), open_stream(stream) as archive:
            for member in members(archive, needs_end=True):
                self._check_length(archive)
                self._add(member, archive)
            while archive.read(MIB):  # a compressed stream's checksum is at its end
                self._check_length(archive)

    def _check_length(self, archive: IO[bytes]) -> None:
        if archive.tell() > MAX_SIZE:
            raise _too_large("the decompressed archive")

    def _admit(self, size: int) -> None:
        """Count one more entry against the limits."""
        self._count += 1
        self._size += size
        if self._count > MAX_MEMBERS:
            raise invalid(f"the archive has more than {MAX_MEMBERS:,} members; send it in parts", "too_many_entries")
        if self._size > MAX_SIZE:
            raise _too_large("the unpacked archive")

    def _add(self, member: tarfile.TarInfo, archive: IO[bytes]) -> None:
        records = member.pax_headers  # global records add up from one member to the next
        if len(records) > _MAX_PAX_RECORDS or sum(len(key) + len(records[key]) for key in records) > MOST_HEADER:
            raise _bad_member(member, "has too many extended headers")
        names = _split(member, member.name)
        node = self._node_for(member, archive)
        folder = self._folder_for(member, names[:-1])
        earlier = folder.children.get(names[-1]) if names else self._root
        if earlier and earlier.kind == node.kind == "directory":
            earlier.mode, earlier.mtime_ns = node.mode, node.mtime_ns
        elif earlier and (earlier.children or not names):
            raise _bad_member(member, "would replace a folder")
        else:
            folder.children[names[-1]] = node  # as with tar, the last member of a name wins

    def _folder_for(self, member: tarfile.TarInfo, names: list[bytes]) -> _Node:
        """Return the folder at `names`, and add the folders that have no member of their own yet."""
        folder = self._root
        for name in names:
            if name not in folder.children:
                self._admit(0)
                folder.children[name] = _Node("directory")
            folder = folder.children[name]
            if folder.kind == "symlink":
                raise _bad_member(member, "lies below a symbolic link, which may lead outside the destination")
            if folder.kind == "file":
                raise _bad_member(member, "lies below a file")
        return folder

    def _node_for(self, member: tarfile.TarInfo, archive: IO[bytes]) -> _Node:
        if member.islnk():
            return self._linked(member)
        if member.isdir():
            return self._store(member, "directory", 0, [])
        if member.isreg():
            data = placed(stored_data(member, archive), extents_of(member))
            return self._store(member, "file", member.size, with_holes(data, member.size))
        if not member.issym():
            raise _bad_member(member, "is a device, a pipe or another special file")
        target = raw(member.linkname)
        if not 0 < len(target) <= MAX_PATH_BYTES or b"\0" in target:
            raise _bad_member(member, "is a symbolic link whose target is no path")
        return self._store(member, "symlink", len(target), [target])

    def _store(self, member: tarfile.TarInfo, kind: Kind, size: int, contents: Iterable[bytes]) -> _Node:
        self._admit(size)
        node = _Node(kind, member.mode & 0o7777, mtime_of(member), self._scratch.size, size)
        for piece in contents:
            self._scratch.append(piece)
        return node

    def _linked(self, member: tarfile.TarInfo) -> _Node:
        """Return what a hard link refers to. A tree stream has no hard links, so it is sent again as a copy."""
        node: _Node | None = self._root
        for name in _split(member, member.linkname):
            node = node.children.get(name) if node else None
        if not node or node.kind == "directory":
            raise _bad_member(member, f"is a hard link to {member.linkname[:200]!r}, which is no earlier file")
        self._admit(node.size)
        return node

    def tree(self) -> Iterator[bytes]:
        encoder = TreeEncoder()
        waiting = [(0, b"", self._root)]
        while waiting:
            depth, name, node = waiting.pop()
            stored = self._scratch.read(node.offset, node.size)
            target = b"".join(stored) if node.kind == "symlink" else b""
            yield encoder.entry(Entry(node.kind, depth, name, node.mode, node.mtime_ns, target))
            if node.kind == "file":
                yield from map(encoder.contents, stored)
                yield encoder.end_file()[0]
            waiting += [(depth + 1, child, node.children[child]) for child in sorted(node.children, reverse=True)]
        yield encoder.end()


def _member_for(found: Entry, path: str) -> tarfile.TarInfo:
    usual_mode = 0o644 if found.kind == "file" else 0o755
    mode = usual_mode if found.mode is None else found.mode
    member = entry(path, _TAR_TYPES[found.kind], mode, linkname=unraw(found.target))
    set_mtime(member, time.time_ns() if found.mtime_ns is None else found.mtime_ns)
    return member


def _write_tar(tree: IO[bytes], file_name: str, scratch: _Scratch) -> Iterator[bytes]:
    decoder = TreeDecoder()
    names: list[bytes] = []
    member = tarfile.TarInfo()
    while data := tree.read(MIB):
        for item in decoder.feed(data):
            if isinstance(item, bytes):
                if scratch.size + len(item) > MAX_SIZE:
                    raise _too_large(f"the file {member.name[:200]!r}")
                scratch.append(item)
            elif isinstance(item, FileEnd):
                member.size = item.size
                yield header(member)
                yield from scratch.read(0, item.size)
                yield padding(item.size)
                scratch.clear()
            elif item.depth == 0:
                member = _member_for(item, file_name)
            elif item.kind in _TAR_TYPES:
                names[item.depth - 1 :] = [item.name]
                member = _member_for(item, unraw(b"/".join(names)))
                if item.kind != "file":
                    yield header(member)
    decoder.close()
    yield END


@dataclass
class Archives:
    _folder: Path  # for the scratch files
    _config: ConfigFile
    _quota: StorageQuota

    @asynccontextmanager
    async def _scratch(self, tenant: str) -> AsyncIterator[_Scratch]:
        async with self._quota.reserve(tenant) as reservation:
            scratch = _Scratch(self._folder, self._config.last_good.server.min_free_disk, reservation)
            try:
                yield scratch
            finally:
                await asyncio.to_thread(scratch.close)  # freeing a large file waits for the disk

    async def to_tree(self, tenant: str, archive: AsyncIterable[bytes]) -> AsyncGenerator[bytes]:
        """Yield an archive as the tree stream of a folder. Nothing is yielded until all of it has been checked."""
        async with self._scratch(tenant) as scratch:
            upload = _Upload(scratch)
            await consume(archive, upload.read)
            async with aclosing(produce(upload.tree())) as tree:
                async for piece in tree:
                    yield piece

    async def to_tar(self, tenant: str, tree: AsyncGenerator[bytes], path: str) -> AsyncGenerator[bytes]:
        """Yield the tree stream of `path` as an archive of what is in that folder, or of that one file."""
        async with (
            aclosing(tree),
            self._scratch(tenant) as scratch,
            aclosing(convert(tree, lambda stream: _write_tar(stream, posixpath.basename(path), scratch))) as archive,
        ):
            async for piece in archive:
                yield piece
