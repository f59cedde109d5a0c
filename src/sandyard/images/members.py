"""Reads and writes the metadata of a tar member that `tarfile` rounds or leaves raw: time, attributes and holes.

All of it is in the PAX records that Docker and GNU tar read, but for two of Sandyard's own, which others pass over.
"""

import math
import os
import re
import tarfile
from collections.abc import Iterator
from typing import IO
from urllib.parse import quote, unquote_to_bytes

from sandyard.images.owners import plain_capabilities
from sandyard.model.attributes import (
    ACCESS_ACL,
    DEFAULT_ACL,
    EMPTY_ACL,
    FILE_CAPABILITIES,
    Extents,
    Xattrs,
    acl_of_mode,
    check_extents,
    is_saved,
    placed,
)

XATTR = "SCHILY.xattr."
# For an attribute that `is_unusual`: its name quoted, and its value in hex.
UNUSUAL_XATTR = "SANDYARD.xattr."
# On the top folder of what Sandyard saved. Other archives' top folders often have a chance mode, which engines ignore.
SAVED_ROOT = "SANDYARD.root"

OVERLAY_PREFIX = "user.overlay."
_ESCAPED_PREFIX = "user.overlay.overlay."
_BILLION, _PIECE = 10**9, 1 << 20
_DECIMAL = re.compile(r"(-?)(\d{1,18})(?:\.(\d*))?", re.ASCII)


def mtime_of(member: tarfile.TarInfo) -> int:
    """Return its time in nanoseconds. `member.mtime` is a float, which holds only about seven of the nine digits."""
    if match := _DECIMAL.fullmatch(member.pax_headers.get("mtime", "")):
        sign, seconds, fraction = match.groups("")
        return int(sign + seconds + fraction[:9].ljust(9, "0"))
    return int(min(max(member.mtime, -1e18), 1e18)) * _BILLION if math.isfinite(member.mtime) else 0


def set_mtime(member: tarfile.TarInfo, nanoseconds: int) -> None:
    seconds, fraction = divmod(abs(nanoseconds), _BILLION)
    member.mtime = nanoseconds // _BILLION
    member.pax_headers = {key: value for key, value in member.pax_headers.items() if key != "mtime"}
    if fraction:
        member.pax_headers["mtime"] = f"{'-' if nanoseconds < 0 else ''}{seconds}.{fraction:09}"


def xattrs_of(member: tarfile.TarInfo) -> Xattrs:
    """Return its `user.*` attributes and its ACLs, without what an overlay left on it where it was built."""
    found = {}
    for key, value in member.pax_headers.items():
        if key.startswith(XATTR) and not key.startswith(XATTR + OVERLAY_PREFIX):
            found[key.removeprefix(XATTR)] = value.encode(errors="surrogateescape")
        elif key.startswith(UNUSUAL_XATTR):
            found[os.fsdecode(unquote_to_bytes(key.removeprefix(UNUSUAL_XATTR)))] = bytes.fromhex(value[2:])
    if len(found.get(ACCESS_ACL, b"")) <= len(acl_of_mode(0)):
        found.pop(ACCESS_ACL, None)
    if found.get(DEFAULT_ACL) == EMPTY_ACL:
        del found[DEFAULT_ACL]
    return {name: value for name, value in found.items() if is_saved(name)}


def capabilities_of(member: tarfile.TarInfo) -> Xattrs:
    """Return the attribute that holds its file capabilities, if it has any."""
    value = member.pax_headers.get(XATTR + FILE_CAPABILITIES, "").encode(errors="surrogateescape")
    return {FILE_CAPABILITIES: plain_capabilities(value)} if value and member.isreg() else {}


def is_unusual(name: str, value: bytes) -> bool:
    """Return whether the usual record cannot hold an attribute, or an engine would drop it or obey it."""
    return not value or "=" in name or name.startswith(OVERLAY_PREFIX)


def add_xattrs(member: tarfile.TarInfo, xattrs: Xattrs) -> None:
    member.pax_headers = records = dict(member.pax_headers)
    for name, value in xattrs.items():
        if is_unusual(name, value):
            records[UNUSUAL_XATTR + quote(os.fsencode(name))] = f"0x{value.hex()}"
        else:
            records[XATTR + name] = value.decode(errors="surrogateescape")


def escape_for_overlay(xattrs: Xattrs) -> Xattrs:
    """Rename a file's own `user.overlay.*` attributes as an overlay stores them, so that it does not obey them."""
    return {
        _ESCAPED_PREFIX + name.removeprefix(OVERLAY_PREFIX) if name.startswith(OVERLAY_PREFIX) else name: value
        for name, value in xattrs.items()
    }


def shown_by_overlay(xattrs: Xattrs) -> Xattrs:
    """Return the attributes of a file in an overlay's layer as a sandbox sees them."""
    return {
        OVERLAY_PREFIX + name.removeprefix(_ESCAPED_PREFIX) if name.startswith(_ESCAPED_PREFIX) else name: value
        for name, value in xattrs.items()
        if name.startswith(_ESCAPED_PREFIX) or not name.startswith(OVERLAY_PREFIX)
    }


def extents_of(member: tarfile.TarInfo) -> Extents:
    """Return where its file has data. The archive holds those runs one after another."""
    if member.sparse is None:
        has_contents = member.isreg() or member.type not in tarfile.SUPPORTED_TYPES
        return [(0, member.size)] if member.size and has_contents else []
    stated: Extents = member.sparse  # type: ignore[assignment]
    check_extents(extents := [(start, length) for start, length in stated if length], member.size)
    return extents


def stored_size(member: tarfile.TarInfo) -> int:
    return sum(length for _, length in extents_of(member))


def stored_data(member: tarfile.TarInfo, archive: IO[bytes]) -> Iterator[bytes]:
    """Yield its file's data, without the holes, from the stream that the member was read from."""
    if left := stored_size(member):
        archive.seek(member.offset_data)
    while left:
        if not (piece := archive.read(min(left, _PIECE))):
            raise EOFError(f"{member.name[:200]!r} is cut short")
        left -= len(piece)
        yield piece


def extract(member: tarfile.TarInfo, archive: IO[bytes], file: IO[bytes]) -> None:
    """Write its contents to an empty file, and leave its holes unwritten."""
    for offset, piece in placed(stored_data(member, archive), extents_of(member)):
        file.seek(offset)
        file.write(piece)
    if member.sparse is not None:
        file.truncate(member.size)
