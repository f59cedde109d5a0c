"""The metadata of a file beyond its name and mode: extended attributes, ACLs and holes.

The programs that pack and unpack layers load this, so it imports only the standard library.
"""

import errno
import os
import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
ACLS = ACCESS_ACL, DEFAULT_ACL
FILE_CAPABILITIES = "security.capability"  # only layers keep it: on a caller's own disk it would be a privilege
MAX_EXTENTS = 20_000  # with more, a file's map would be larger than readers of tar accept

# The offset and length of each run of data in a sparse file, in order. The rest of the file is holes.
Extents = list[tuple[int, int]]
Xattrs = dict[str, bytes]

EMPTY_ACL = struct.pack("<I", 2)  # only the format's version
_ACL_ENTRY = struct.Struct("<HHI")  # tag, permissions, ID
_OWNER, _NAMED_USER, _GROUP, _NAMED_GROUP, _OTHERS, _NO_ID = 0x01, 0x02, 0x04, 0x08, 0x20, 0xFFFFFFFF
_PIECE = 1 << 20


def is_saved(name: str) -> bool:
    """Return whether an extended attribute belongs to the file. The others, such as SELinux labels, are its host's."""
    return name.startswith("user.") or name in ACLS


def read_xattrs(path: str, *, only: str | None = None, also: str | None = None) -> Xattrs:
    """Read the saved attributes of a path, without following a link at its end."""
    if not hasattr(os, "listxattr"):
        return {}
    try:
        names = os.listxattr(path, follow_symlinks=False)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return {}
    wanted = (name for name in sorted(names) if (is_saved(name) or name == also) and only in (None, name))
    return {name: os.getxattr(path, name, follow_symlinks=False) for name in wanted}


def _acl_entries(acl: bytes) -> list[tuple[int, int, int]]:
    if not acl.startswith(EMPTY_ACL) or (len(acl) - len(EMPTY_ACL)) % _ACL_ENTRY.size:
        raise ValueError("an ACL is damaged")
    return [*_ACL_ENTRY.iter_unpack(acl[len(EMPTY_ACL) :])]


def map_acl_ids(xattrs: Xattrs, new_id: Callable[[int], int]) -> Xattrs:
    """Return the attributes with the users and groups that their ACLs name renumbered."""

    def mapped(acl: bytes) -> bytes:
        return EMPTY_ACL + b"".join(
            _ACL_ENTRY.pack(tag, permissions, new_id(number) if tag in (_NAMED_USER, _NAMED_GROUP) else number)
            for tag, permissions, number in _acl_entries(acl)
        )

    return {name: mapped(value) if name in ACLS else value for name, value in xattrs.items()}


def check_xattrs(xattrs: Xattrs) -> None:
    for name, value in xattrs.items():
        if not is_saved(name) or "\0" in name or len(os.fsencode(name)) > 255 or len(value) > 1 << 16:
            raise ValueError(f"{name[:80]!r} is not an extended attribute that can be saved")
        if name in ACLS:
            _acl_entries(value)


def acl_of_mode(mode: int) -> bytes:
    """Return the ACL that says no more than a mode. Setting it removes a file's ACL."""
    shifts = (_OWNER, 6), (_GROUP, 3), (_OTHERS, 0)
    return EMPTY_ACL + b"".join(_ACL_ENTRY.pack(tag, mode >> shift & 7, _NO_ID) for tag, shift in shifts)


def mode_without_acl(mode: int, acl: bytes) -> int:
    """Return the mode for a copy that cannot have the ACL. Under an ACL the group's bits are only an upper limit."""
    group = next((permissions for tag, permissions, _ in _acl_entries(acl) if tag == _GROUP), 0)
    return mode & ~((~group & 7) << 3)


def find_extents(descriptor: int, size: int) -> Extents | None:
    """Return where an open file has data, or None if it has no hole. This moves the file's position."""
    extents: Extents = []
    end = 0
    while end < size:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = min(os.lseek(descriptor, start, os.SEEK_HOLE), size)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                break
            return None  # the file system cannot tell
        if start >= end:
            break
        extents.append((start, end - start))
        if len(extents) == 2 * MAX_EXTENTS:
            extents = _joined(extents)
    return None if extents == [(0, size)] or not size else _joined(extents)


def _joined(extents: Extents) -> Extents:
    """Count the smallest holes as data, until at most MAX_EXTENTS are left."""
    if len(extents) <= MAX_EXTENTS:
        return extents
    holes = [(start + length, following) for (start, length), (following, _) in pairwise(extents)]
    kept = sorted(sorted(holes, key=lambda hole: hole[0] - hole[1])[: MAX_EXTENTS - 1])
    edges = [extents[0][0], *(edge for hole in kept for edge in hole), sum(extents[-1])]
    return [(start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True)]


def check_extents(extents: Extents | None, size: int) -> None:
    end = 0
    for start, length in extents or ():
        if start < end or length <= 0 or (end := start + length) > size:
            raise ValueError("the map of a sparse file is damaged")


def without_holes(piece: bytes, offset: int, extents: Extents | None) -> Iterator[tuple[int, bytes]]:
    """Yield the data in a piece of a file's whole contents, each part with its offset. A hole must hold only zeros."""
    if extents is None:
        yield offset, piece
        return
    unexplained = len(piece) - piece.count(0)
    for index in range(bisect_right(extents, offset, key=sum), len(extents)):
        start, length = extents[index]
        if not (part := piece[max(start - offset, 0) : start + length - offset]):
            break
        unexplained -= len(part) - part.count(0)
        yield max(start, offset), part
    if unexplained:
        raise ValueError("a sparse file changed while it was read")


def with_holes(data: Iterable[tuple[int, bytes]], size: int) -> Iterator[bytes]:
    """Yield a file's whole contents, with zeros for its holes."""
    position = 0
    for offset, piece in data:
        yield from _zeros(offset - position)
        yield piece
        position = offset + len(piece)
    yield from _zeros(size - position)


def _zeros(count: int) -> Iterator[bytes]:
    return (bytes(min(left, _PIECE)) for left in range(count, 0, -_PIECE))


def placed(data: Iterable[bytes], extents: Extents) -> Iterator[tuple[int, bytes]]:
    """Yield the pieces of a file's data, which is stored without its holes, each with its offset in the file."""
    pieces, piece = iter(data), b""
    for start, length in extents:
        position, end = start, start + length
        while position < end:
            if not (piece := piece or next(pieces, b"")):
                raise EOFError("a file is cut short")
            part, piece = piece[: end - position], piece[end - position :]
            yield position, part
            position += len(part)
