"""Reads tar archives, compressed or not, strictly. The unpacker loads this too, so it imports little."""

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
