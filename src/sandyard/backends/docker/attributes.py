"""Adds what an engine's archives leave out of a file, and refuses what an engine cannot restore."""

import posixpath
import struct
import tarfile
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from sandyard.backends.contract import failed, refused
from sandyard.concurrency import in_thread
from sandyard.guest.client import GuestPlane
from sandyard.images.archives import WHITEOUT, decompressed, entry
from sandyard.images.blobs import blob_path
from sandyard.images.members import (
    OVERLAY_PREFIX,
    SAVED_ROOT,
    UNUSUAL_XATTR,
    add_xattrs,
    mtime_of,
    set_mtime,
    stored_size,
    xattrs_of,
)
from sandyard.images.tar_reader import members
from sandyard.images.unpack import MOST_ENTRIES
from sandyard.model.attributes import Xattrs
from sandyard.model.errors import SandyardError
from sandyard.model.image import Image
from sandyard.model.mounts import is_within
from sandyard.model.plane import Context
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import GIB, MIB, format_size

_STATUS = struct.Struct("<5q")  # seconds, nanoseconds, mode, user, group
_MAX_XATTR_BYTES = 64 * MIB
_MAX_HOLES = GIB


class FileReport:
    """Holds the guest's account of the files below some folders, by their paths in the container."""

    def __init__(self, left_out: Sequence[str] = ()) -> None:
        self._left_out = left_out
        self._statuses: dict[str, bytes] = {}
        self._xattrs: dict[str, Xattrs] = {}
        self._size = self._count = 0

    def leaves_out(self, path: str) -> bool:
        return any(is_within(path, each) for each in self._left_out)

    async def add(self, folder: str, plane: GuestPlane) -> None:
        async for path, name, value in plane.attributes(folder):
            if self.leaves_out(path):
                continue
            if name == "status" and len(value) == _STATUS.size:
                self._statuses[path] = value
                self._size += max(len(path) - 256, 0)
            elif name == "count":
                self._count = int.from_bytes(value[:8], "little")
            else:
                self._xattrs.setdefault(path, {})[name] = value
                self._size += len(path) + len(name) + len(value) + 100
            if self._size > _MAX_XATTR_BYTES or len(self._statuses) > MOST_ENTRIES:
                limits = f"{MOST_ENTRIES:,} files, or {format_size(_MAX_XATTR_BYTES)} of extended attributes"
                raise refused(f"it has more than {limits}")

    def prepare_for_layer(self) -> None:
        """Refuse what a layer cannot hold, and drop the marks that overlays have left on the image's files."""
        for path in self._statuses:
            if posixpath.basename(path).startswith(WHITEOUT):
                raise refused(f"a layer cannot hold a name that starts with {WHITEOUT}; rename {path[:200]}")
        for path, xattrs in self._xattrs.items():
            self._xattrs[path] = {name: value for name, value in xattrs.items() if not name.startswith(OVERLAY_PREFIX)}
            add_xattrs(member := entry(path.lstrip("/")), self._xattrs[path])
            if problem := _unrestorable(member):
                raise refused(problem)

    def check_count(self, count: int) -> None:
        """Refuse a short archive. Podman ends one at a file that it cannot add, as if that were all."""
        if count < self._count:
            odd = (path for path, xattrs in self._xattrs.items() if any("=" in name for name in xattrs))
            path = next(odd, "")
            why = f"; it cannot read the attribute with = in its name on {path[:200]}" if path else ""
            raise refused(f"the engine gave only {count:,} of its {self._count:,} files{why}")

    def complete(self, member: tarfile.TarInfo, path: str) -> None:
        """Add attributes and the exact time to an archive's member. A file written since the report keeps its time."""
        add_xattrs(member, self._xattrs.get(path, {}))
        if status := self._statuses.get(path):
            seconds, nanoseconds, *_ = _STATUS.unpack(status)
            if mtime_of(member) in (seconds * 10**9, (seconds + (nanoseconds >= 10**9 // 2)) * 10**9):
                set_mtime(member, seconds * 10**9 + nanoseconds)

    def top_folder(self, path: str, name: str) -> tarfile.TarInfo | None:
        """Return the member for one of the reported folders. A guest of release 0.1.0 does not describe those."""
        if not (status := self._statuses.get(path)):
            return None
        seconds, nanoseconds, mode, uid, gid = _STATUS.unpack(status)
        member = entry(name, tarfile.DIRTYPE, mode, uid=uid, gid=gid)
        set_mtime(member, seconds * 10**9 + nanoseconds)
        add_xattrs(member, self._xattrs.get(path, {}))
        return member


def is_settable(mtime_ns: int) -> bool:
    """Return whether an engine can give a file this time. It gives any other the start of 1970."""
    return 0 <= mtime_ns < 1 << 63


def _unrestorable(member: tarfile.TarInfo) -> str | None:
    """Say what an engine would drop or change of this file without a word, if anything."""
    if unusual := next((key for key in member.pax_headers if key.startswith(UNUSUAL_XATTR)), None):
        name = unusual.removeprefix(UNUSUAL_XATTR)
        what = f"its attribute {name}, which is empty, has = in its name, or is named as an overlay's"
        return _explained(member, what)
    if not is_settable(mtime_of(member)):
        return _explained(member, "its time, which is before 1970 or after 2261")
    return None


def _explained(member: tarfile.TarInfo, what: str) -> str:
    path = posixpath.normpath("/" + member.name)[:200]
    return f"it has {path}, and an engine cannot restore {what}; change that, or use the backend `local`"


def _check_layer(entries: Iterable[tarfile.TarInfo]) -> None:
    holes = 0
    for member in entries:
        problem = _unrestorable(member)
        if member.sparse is not None and (holes := holes + member.size - stored_size(member)) > _MAX_HOLES:
            problem = _explained(member, f"its holes, for which it would write over {format_size(_MAX_HOLES)} of zeros")
        if problem:
            raise refused(problem, FailureCategory.IMAGE_FAILURE)


def _saved_root(layer: Path, *, check: bool = False) -> tarfile.TarInfo | None:
    """Return a layer's top folder, if Sandyard saved that layer."""
    with decompressed(layer) as archive:
        if not (first := next(entries := members(archive), None)) or SAVED_ROOT not in first.pax_headers:
            return None
        if check:
            _check_layer(chain([first], entries))
        return first


async def check_image(image: Image, blobs: Path) -> None:
    await in_thread(lambda: [_saved_root(blob_path(blobs, layer.digest), check=True) for layer in image.layers])


async def restore_root(image: Image, blobs: Path, plane: GuestPlane) -> None:
    """Set the owner and mode of `/`. An engine does not take them from the image, nor Docker 29 from an archive."""
    roots = (_saved_root(blob_path(blobs, layer.digest)) for layer in reversed(image.layers))
    root = await in_thread(lambda: next(filter(None, roots), None)) if image.layers else None
    if not root or (root.mode, root.uid, root.gid, xattrs_of(root)) == (0o755, 0, 0, {}):
        return
    try:
        await plane.set_access("/", root.mode, root.uid, root.gid)
        for name, value in xattrs_of(root).items():
            await plane.set_xattr(Context("0", "/"), "/", name, value)
    except SandyardError as error:
        raise failed(f"its top folder could not be set up: {error.message}") from error
