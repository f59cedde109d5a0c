"""Turns overlays' upper folders into a layer. A program: `python -m sandyard.images.pack JOB`.

It runs apart from the server so that it can be root in a user namespace. A sandbox may be changing those folders, so
every name is opened from its parent's descriptor, and no link is followed.
"""

import ctypes
import json
import os
import signal
import stat
import sys
import tarfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import IO

from sandyard.images.archives import END, OPAQUE, OPAQUE_XATTR, WHITEOUT, Encoder, entry
from sandyard.images.members import SAVED_ROOT, add_xattrs, extents_of, set_mtime, shown_by_overlay, stored_size
from sandyard.images.owners import in_sandbox, plain_capabilities
from sandyard.model.attributes import FILE_CAPABILITIES, Xattrs, find_extents, map_acl_ids, read_xattrs

_MOST_DEPTH, _PIECE = 255, 1 << 20


@contextmanager
def _opened(name: str, parent: int | None, flags: int) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _xattrs(parent: int, name: str) -> Xattrs:
    return read_xattrs(f"/proc/self/fd/{parent}/{name}", also=FILE_CAPABILITIES)


def _data(descriptor: int, member: tarfile.TarInfo) -> Iterator[bytes]:
    for start, length in extents_of(member):
        for offset in range(start, start + length, _PIECE):
            yield os.pread(descriptor, min(start + length - offset, _PIECE), offset)


class Packer:
    """A writer of a layer. With no `archive` it only adds up `size`. `first_id` is the sandbox root's ID here."""

    def __init__(self, archive: IO[bytes] | None, first_id: int, left_out: set[str], *, is_layer: bool) -> None:
        self._archive, self._first_id, self._left_out, self._is_layer = archive, first_id, left_out, is_layer
        self._encoder = Encoder()
        self._linked: dict[tuple[int, int], str] = {}
        self.size = 0

    def _add(self, member: tarfile.TarInfo, data: Iterable[bytes] = ()) -> None:
        self.size += tarfile.BLOCKSIZE + stored_size(member)
        if self._archive:
            self._archive.writelines(self._encoder.encode(member, data))

    def _sandbox_id(self, number: int) -> int:
        return in_sandbox(number, self._first_id)

    def _member(self, path: str, kind: bytes, status: os.stat_result, xattrs: Xattrs) -> tarfile.TarInfo:
        """Describe a file. If the archive has it already under another name, the member is a hard link."""
        uid, gid = self._sandbox_id(status.st_uid), self._sandbox_id(status.st_gid)
        member = entry(path or ".", kind, stat.S_IMODE(status.st_mode), uid=uid, gid=gid)
        set_mtime(member, status.st_mtime_ns)
        if (capabilities := xattrs.pop(FILE_CAPABILITIES, None)) and self._is_layer:
            xattrs[FILE_CAPABILITIES] = plain_capabilities(capabilities)
        add_xattrs(member, map_acl_ids(shown_by_overlay(xattrs) if self._is_layer else xattrs, self._sandbox_id))
        is_shared = status.st_nlink > 1 and kind != tarfile.DIRTYPE
        if is_shared and (first := self._linked.setdefault((status.st_dev, status.st_ino), path)) != path:
            member.type, member.linkname = tarfile.LNKTYPE, first
        return member

    def _file(self, parent: int, name: str, path: str) -> None:
        with _opened(name, parent, os.O_NOFOLLOW) as descriptor:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise ValueError(f"/{path} changed while it was read")
            if (member := self._member(path, tarfile.REGTYPE, status, _xattrs(parent, name))).isreg():
                member.size = status.st_size
                member.sparse = find_extents(descriptor, status.st_size)  # type: ignore[assignment]
            self._add(member, _data(descriptor, member))

    def _child(self, parent: int, name: str, folder: str) -> None:
        path, status = os.path.join(folder, name), os.lstat(name, dir_fd=parent)
        if name.startswith(WHITEOUT) and self._is_layer and self._archive:
            raise ValueError(f"a layer cannot hold a name that starts with {WHITEOUT}; rename /{path}")
        if stat.S_ISDIR(status.st_mode):
            self.folder(parent, name, path)
        elif stat.S_ISREG(status.st_mode):
            self._file(parent, name, path)
        elif stat.S_ISLNK(status.st_mode):
            if (member := self._member(path, tarfile.SYMTYPE, status, {})).issym():
                member.linkname = os.readlink(name, dir_fd=parent)
            self._add(member)
        elif stat.S_ISFIFO(status.st_mode):
            self._add(self._member(path, tarfile.FIFOTYPE, status, _xattrs(parent, name)))
        elif self._is_layer:  # a whiteout; or a socket, which is not kept, but may have replaced a file
            self._add(entry(os.path.join(folder, WHITEOUT + name), mode=0))

    def folder(self, parent: int, name: str, path: str, *, is_root: bool = False) -> None:
        if path.count("/") >= _MOST_DEPTH:
            raise ValueError(f"folders are nested more than {_MOST_DEPTH} deep, at /{path[:200]}")
        with _opened(name, parent, os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            xattrs = _xattrs(parent, name)
            member = self._member(path, tarfile.DIRTYPE, os.fstat(descriptor), xattrs)
            if is_root:
                member.pax_headers = {**member.pax_headers, SAVED_ROOT: "1"}
            self._add(member)
            if self._is_layer and xattrs.get(OPAQUE_XATTR) == b"y":
                self._add(entry(os.path.join(path, OPAQUE), mode=0))
            for child in sorted(os.listdir(descriptor)):
                if "/" + os.path.join(path, child) not in self._left_out:
                    with nullcontext() if self._archive else suppress(FileNotFoundError):
                        self._child(descriptor, child, path)


def main(job: str) -> None:
    """Write the archive, or its size, to stdout, and a failure to stderr."""
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    order = json.loads(job)
    archive = None if order["measure"] else sys.stdout.buffer
    try:
        with _opened(order["holder"], None, os.O_DIRECTORY) as holder:
            left_out = {*order["left_out"], *order["folders"].values()}
            first_id = os.fstat(holder).st_uid if order["is_layer"] else order["first_id"]
            packer = Packer(archive, first_id, left_out, is_layer=order["is_layer"])
            for name, path in order["folders"].items():
                packer.folder(holder, name, path.strip("/"), is_root=True)
    except (OSError, ValueError, EOFError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(END if archive else b"%d" % packer.size)


if __name__ == "__main__":
    main(sys.argv[1])
