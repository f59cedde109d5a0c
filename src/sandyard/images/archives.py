"""Reads tar archives strictly, compressed or not, and writes them. Programs load this too, so it imports little."""

import bz2
import gzip
import io
import lzma
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Self

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_OPENERS: dict[bytes, tuple[str, Callable[..., Any]]] = {
    b"\x1f\x8b": ("gzip", gzip.open),
    b"\x28\xb5\x2f\xfd": ("zstd", zstd.open),
    b"\xfd7zXZ\x00": ("xz", lzma.open),
    **{b"BZh%d1AY&SY" % level: ("bzip2", bz2.open) for level in range(1, 10)},
}
_MOST_HEADER = 1 << 20

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"
XATTR, OPAQUE_XATTR = "SCHILY.xattr.", "user.overlay.opaque"
END = bytes(2 * tarfile.BLOCKSIZE)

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
)

# What reading a damaged stream raises, besides an OSError with no errno.
DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError, ValueError, OverflowError)


def _opener(path: Path) -> tuple[str | None, Callable[..., Any]]:
    with path.open("rb") as file:
        start = file.read(16)
    return next((found for magic, found in _OPENERS.items() if start.startswith(magic)), (None, open))


def compression_of(path: Path) -> str | None:
    """By its first bytes, since media types are often wrong."""
    return _opener(path)[0]


def decompressed(path: Path) -> IO[bytes]:
    stream: IO[bytes] = _opener(path)[1](path, "rb")
    return stream


class _Header(tarfile.TarInfo):
    """tarfile takes a damaged header for the archive's end, and reads a long name of any size into memory."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(f"not a tar archive, or a damaged one ({error})") from None

    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        if self.size < 0 or (self.type in b"LKxXg" and self.size > _MOST_HEADER):
            raise tarfile.ReadError(f"a header claims {self.size:,} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def open_tar(stream: IO[bytes]) -> tarfile.TarFile:
    """Reading it in order never seeks backwards."""
    if isinstance(stream, io.BufferedIOBase) and not stream.peek(1):  # type: ignore[attr-defined]
        stream = io.BytesIO(bytes(1024))  # an empty layer
    return tarfile.TarFile(fileobj=stream, tarinfo=_Header, encoding="utf-8")


def members(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    """Without keeping them all."""
    while member := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]
        yield member


def entry(name: str, kind: bytes = tarfile.REGTYPE, mode: int = 0o644, **more: Any) -> tarfile.TarInfo:
    made = tarfile.TarInfo(name)
    for key, value in {"type": kind, "mode": mode, **more}.items():
        setattr(made, key, value)
    return made


def header(member: tarfile.TarInfo) -> bytes:
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)


def append(archive: IO[bytes], member: tarfile.TarInfo, contents: IO[bytes] | None = None) -> None:
    archive.write(header(member))
    left = member.size
    while left:
        if not (contents and (data := contents.read(min(left, 1 << 20)))):
            raise EOFError(f"{member.name[:200]!r} is shorter than it was")
        left -= archive.write(data)
    archive.write(padding(member.size))


def renamed(member: tarfile.TarInfo, name: str, **changes: Any) -> tarfile.TarInfo:
    """With nothing else of its old header but its extended attributes."""
    kept: dict[str, Any] = {key: getattr(member, key) for key in ("uid", "gid", "mtime", "linkname")}
    xattrs = {key: value for key, value in member.pax_headers.items() if key.startswith(XATTR)}
    kind, size = (tarfile.REGTYPE, member.size) if member.isreg() else (member.type, 0)
    kept |= {"kind": kind, "mode": member.mode, "size": size, "pax_headers": xattrs}
    return entry(name, **kept | changes)
