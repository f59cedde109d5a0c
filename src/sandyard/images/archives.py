"""Opens compressed tar archives, and writes archives. The pack and unpack programs load it, so it imports little."""

import bz2
import copy
import gzip
import lzma
import posixpath
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, cast

from sandyard.images.members import UNUSUAL_XATTR, XATTR, add_xattrs, extents_of, stored_size, xattrs_of
from sandyard.images.thin import ThinBlob, thin_path
from sandyard.model.attributes import ACCESS_ACL, DEFAULT_ACL, EMPTY_ACL, acl_of_mode

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

_OPENERS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    # A zstd stream may start with a skippable frame, as pzstd's do. There are 16 kinds.
    **{bytes([kind]) + b"\x2a\x4d\x18": zstd.open for kind in range(0x50, 0x60)},
    b"\xfd7zXZ\x00": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
MOST_HEADER = 1 << 20

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
OPAQUE_XATTR = "user.overlay.opaque"
# On an unpacked folder whose mode, owner and attributes a sandbox's writable layer starts with. No sandbox sees it.
ROOT_XATTR = "user.overlay.sandyard-root"
END = bytes(2 * tarfile.BLOCKSIZE)

# Tells apt not to download as the user `_apt`, in a sandbox that has no user but root.
APT_AS_ROOT = "/etc/apt/apt.conf.d/00sandyard-only-root"

# A backend writes these at every start, so they are in no snapshot.
NOT_KEPT = (
    "/dev",
    "/proc",
    "/sys",
    "/.sandyard",
    "/run/.containerenv",
    "/etc/hostname",
    "/etc/hosts",
    "/etc/resolv.conf",
    APT_AS_ROOT,
)

# What reading a damaged stream raises, besides an OSError with no errno.
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, ValueError, OverflowError)


def opener_for(start: bytes) -> Callable[..., Any] | None:
    """Return the function that decompresses a stream with these first 16 bytes, if it is compressed."""
    return next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), None)


def opener_of(path: Path) -> Callable[..., Any] | None:
    """Detect a file's compression by its first bytes, since media types are often wrong."""
    with path.open("rb") as file:
        return opener_for(file.read(16))


def open_blob(path: Path) -> IO[bytes]:
    """Open a file as it is stored or, if a thin blob has taken its place, as the uncompressed archive."""
    try:
        return path.open("rb")
    except FileNotFoundError:
        return cast(IO[bytes], ThinBlob(thin_path(path)))


@contextmanager
def decompressed(path: Path) -> Iterator[IO[bytes]]:
    with open_blob(path) as file:
        opener = opener_for(file.read(16))
        file.seek(0)
        with opener(file, "rb") if opener else nullcontext(file) as stream:
            yield stream


def entry(name: str, kind: bytes = tarfile.REGTYPE, mode: int = 0o644, **more: Any) -> tarfile.TarInfo:
    made = tarfile.TarInfo(name)
    for key, value in {"type": kind, "mode": mode, **more}.items():
        setattr(made, key, value)
    return made


def header(member: tarfile.TarInfo) -> bytes:
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def _sparse_header(member: tarfile.TarInfo) -> bytes:
    """Return a header in GNU's sparse format 1.0, with the map that goes before the data."""
    extents = [*extents_of(member), (member.size, 0)]
    layout = (f"{len(extents)}\n" + "".join(f"{start}\n{length}\n" for start, length in extents)).encode()
    layout += padding(len(layout))
    records = {"major": "1", "minor": "0", "name": member.name, "realsize": str(member.size)}
    stored = copy.copy(member)
    stored.name, stored.size = "GNUSparseFile.0/file", len(layout) + stored_size(member)
    stored.pax_headers = {**member.pax_headers, **{f"GNU.sparse.{key}": value for key, value in records.items()}}
    return header(stored) + layout


class Encoder:
    """A writer that turns members into the bytes of one archive. A folder must come before what is in it."""

    def __init__(self) -> None:
        self._with_default_acl: set[str] = set()

    def _cancel_inherited_acls(self, member: tarfile.TarInfo) -> None:
        """State that a member has no ACL, since engines give a folder its default ACL before they fill it."""
        path, xattrs = posixpath.normpath(f"./{member.name}"), xattrs_of(member)
        if (posixpath.dirname(path) or ".") in self._with_default_acl and not (member.issym() or member.islnk()):
            none = {ACCESS_ACL: acl_of_mode(member.mode)} | ({DEFAULT_ACL: EMPTY_ACL} if member.isdir() else {})
            add_xattrs(member, none | xattrs)
        if DEFAULT_ACL in xattrs:
            self._with_default_acl.add(path)

    def encode(self, member: tarfile.TarInfo, data: Iterable[bytes] = ()) -> Iterator[bytes]:
        """Yield a member's header and `data`, which is the file's contents without its holes."""
        self._cancel_inherited_acls(member)
        if sum(len(key) + len(value) + 8 for key, value in member.pax_headers.items()) > MOST_HEADER // 4:
            raise ValueError(f"the extended attributes of /{member.name[:200]} take more than 256 KiB; remove some")
        yield header(member) if member.sparse is None else _sparse_header(member)
        written = 0
        for piece in data:
            written += len(piece)
            yield piece
        if written != stored_size(member):
            raise EOFError(f"{member.name[:200]!r} is shorter than it was")
        yield padding(written)


def renamed(member: tarfile.TarInfo, name: str, **changes: Any) -> tarfile.TarInfo:
    """Return a new member for the same file, with only those records of the old header that describe the file."""
    kept: dict[str, Any] = {key: getattr(member, key) for key in ("mode", "uid", "gid", "mtime", "linkname")}
    kept["pax_headers"] = {
        key: value
        for key, value in member.pax_headers.items()
        if key == "mtime" or key.startswith((XATTR, UNUSUAL_XATTR))
    }
    kept["kind"] = tarfile.REGTYPE if member.isreg() else member.type
    if changes.get("kind", kept["kind"]) == tarfile.REGTYPE:
        kept |= {"size": member.size, "sparse": member.sparse}
    return entry(name, **kept | changes)
