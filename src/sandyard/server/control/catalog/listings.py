"""The listing of a dataset's version: a line of JSON for each entry, in the order of a walk.

A line holds the path's parts, the kind, the time in seconds, the size, and the chunks or the link's target. Lines
that release 0.1.0 wrote end there. Later ones go on with the mode, the nanoseconds, the owner and the details.
"""

import json
import tarfile
from typing import Literal, NamedTuple

from sandyard.images.archives import entry
from sandyard.images.members import add_xattrs, set_mtime
from sandyard.model.tree import NO_DETAILS, Details

_TYPES = {"folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE, "fifo": tarfile.FIFOTYPE}
_BILLION = 10**9


class Item(NamedTuple):
    """A file's chunks hold its data without its holes. Each name of a hard-linked file is a whole item."""

    parts: tuple[str, ...]
    kind: Literal["folder", "file", "program", "link", "fifo"]  # only 0.1.0 wrote "program"
    mtime_ns: int = 0
    size: int = 0
    content: tuple[str, ...] = ()
    mode: int | None = None  # None if it was not stored
    owner: tuple[int, int] = (0, 0)
    details: Details = NO_DETAILS

    @property
    def path(self) -> str:
        return "/".join(self.parts)

    @property
    def chunks(self) -> tuple[str, ...]:
        return () if self.kind == "link" else self.content

    def mode_in_copy(self, *, writable: bool = False) -> int:
        """Return its mode in a copy. An item with no stored mode is open to every user in a writable copy."""
        if self.mode is not None:
            return self.mode
        mode = 0o644 if self.kind == "file" else 0o755
        return mode | 0o022 if writable else mode

    def to_line(self) -> bytes:
        seconds, nanoseconds = divmod(self.mtime_ns, _BILLION)
        row = self.parts, self.kind, seconds, self.size, self.content, self.mode, nanoseconds, self.owner
        return json.dumps([*row, self.details.to_json()]).encode() + b"\n"

    @classmethod
    def from_line(cls, line: bytes) -> "Item":
        parts, kind, seconds, size, content, *rest = json.loads(line)
        mode, nanoseconds, (uid, gid), details = rest or (None, 0, (0, 0), {})
        mtime = seconds * _BILLION + nanoseconds
        return cls(tuple(parts), kind, mtime, size, tuple(content), mode, (uid, gid), Details.from_json(details))

    def to_member(self, *, writable: bool) -> tarfile.TarInfo:
        (uid, gid), mode = self.owner, self.mode_in_copy(writable=writable)
        member = entry("/".join([".", *self.parts]), _TYPES.get(self.kind, tarfile.REGTYPE), mode, uid=uid, gid=gid)
        set_mtime(member, self.mtime_ns)
        add_xattrs(member, self.details.xattrs)
        if self.details.link:
            member.type, member.linkname = tarfile.LNKTYPE, f"./{self.details.link}"
        elif self.kind == "link":
            member.linkname = self.content[0]
        else:
            member.size, member.sparse = self.size, self.details.extents  # type: ignore[assignment]
        return member
