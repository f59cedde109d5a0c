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
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from sandyard.images.archives import END, OPAQUE, OPAQUE_XATTR, WHITEOUT, XATTR, append, entry

_MOST_DEPTH = 255


@contextmanager
def _opened(name: str, parent: int | None, flags: int) -> Iterator[int]:
    descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK | flags, dir_fd=parent)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _xattrs(descriptor: int) -> dict[str, bytes]:
    with suppress(OSError):
        return {name: os.getxattr(descriptor, name) for name in os.listxattr(descriptor) if name.startswith("user.")}
    return {}


class Packer:
    """With no `archive` it only adds up `size`. `first_id` is the ID that the sandbox's root has here."""

    def __init__(self, archive: IO[bytes] | None, first_id: int, left_out: set[str], *, is_layer: bool) -> None:
        self._archive, self._first_id, self._left_out, self._is_layer = archive, first_id, left_out, is_layer
        self._linked: dict[tuple[int, int], str] = {}
        self.size = 0

    def _add(self, member: tarfile.TarInfo, contents: IO[bytes] | None = None) -> None:
        self.size += tarfile.BLOCKSIZE + member.size
        if self._archive and member.name:
            append(self._archive, member, contents)

    def _member(self, path: str, kind: bytes, status: os.stat_result, xattrs: dict[str, bytes]) -> tarfile.TarInfo:
        uid, gid = (max(number - self._first_id, 0) for number in (status.st_uid, status.st_gid))
        names = (key for key in xattrs if not key.startswith("user.overlay.") and "=" not in key)
        kept = {XATTR + key: os.fsdecode(xattrs[key]) for key in names}
        mode = stat.S_IMODE(status.st_mode)
        return entry(path, kind, mode, uid=uid, gid=gid, mtime=status.st_mtime, pax_headers=kept)

    def _file(self, parent: int, name: str, path: str) -> None:
        with _opened(name, parent, os.O_NOFOLLOW) as descriptor:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise ValueError(f"/{path} changed while it was read")
            member = self._member(path, tarfile.REGTYPE, status, _xattrs(descriptor))
            if status.st_nlink > 1 and (first := self._linked.setdefault((status.st_dev, status.st_ino), path)) != path:
                member.type, member.linkname = tarfile.LNKTYPE, first
            else:
                member.size = status.st_size
            with open(descriptor, "rb", closefd=False) as contents:
                self._add(member, contents)

    def _child(self, parent: int, name: str, folder: str) -> None:
        path, status = os.path.join(folder, name), os.lstat(name, dir_fd=parent)
        if name.startswith(WHITEOUT) and self._is_layer and self._archive:
            raise ValueError(f"a layer cannot hold a name that starts with {WHITEOUT}; rename /{path}")
        if stat.S_ISDIR(status.st_mode):
            self.folder(parent, name, path)
        elif stat.S_ISREG(status.st_mode):
            self._file(parent, name, path)
        elif stat.S_ISLNK(status.st_mode):
            (member := self._member(path, tarfile.SYMTYPE, status, {})).linkname = os.readlink(name, dir_fd=parent)
            self._add(member)
        elif stat.S_ISFIFO(status.st_mode):
            self._add(self._member(path, tarfile.FIFOTYPE, status, {}))
        elif self._is_layer:  # a whiteout; or a socket, which is not kept, but may have replaced a file
            self._add(entry(os.path.join(folder, WHITEOUT + name), mode=0))

    def folder(self, parent: int, name: str, path: str) -> None:
        if path.count("/") >= _MOST_DEPTH:
            raise ValueError(f"folders are nested more than {_MOST_DEPTH} deep, at /{path[:200]}")
        with _opened(name, parent, os.O_DIRECTORY | os.O_NOFOLLOW) as descriptor:
            xattrs = _xattrs(descriptor)
            self._add(self._member(path, tarfile.DIRTYPE, os.fstat(descriptor), xattrs))
            if self._is_layer and xattrs.get(OPAQUE_XATTR) == b"y":
                self._add(entry(os.path.join(path, OPAQUE), mode=0))
            for child in sorted(os.listdir(descriptor)):
                if "/" + os.path.join(path, child) not in self._left_out:
                    with suppress(*[FileNotFoundError] * (not self._archive)):
                        self._child(descriptor, child, path)


def main(job: str) -> None:
    """The archive, or its size, goes to stdout, and a failure to stderr."""
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    order = json.loads(job)
    archive = None if order["measure"] else sys.stdout.buffer
    try:
        with _opened(order["holder"], None, os.O_DIRECTORY) as holder:
            left_out = {*order["left_out"], *order["folders"].values()}
            packer = Packer(archive, os.fstat(holder).st_uid, left_out, is_layer=order["is_layer"])
            for name, path in order["folders"].items():
                packer.folder(holder, name, path.strip("/"))
    except (OSError, ValueError, EOFError) as error:
        sys.exit(str(error))
    sys.stdout.buffer.write(END if archive else b"%d" % packer.size)


if __name__ == "__main__":
    main(sys.argv[1])
