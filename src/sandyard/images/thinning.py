"""Writes the thin blob of an unpacked layer. A program: `python -m sandyard.images.thinning BLOB FOLDER TARGET`.

It runs apart from the server, and with no more rights. So it names only files that the server can read back, and only
as far as it has seen them match the archive. All the rest goes into the thin blob itself.
"""

import ctypes
import io
import os
import signal
import stat
import sys
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from sandyard.images.archives import decompressed, zstd
from sandyard.images.tar_reader import members
from sandyard.images.thin import RECORD

_PIECE = 1 << 20


class _Recorder(io.RawIOBase):
    """Passes an archive on to its reader, and writes all that is read or passed over as records."""

    def __init__(self, archive: IO[bytes], records: IO[bytes]) -> None:
        self._archive, self._records = archive, records
        self._inline = bytearray()

    def write_record(self, name: bytes = b"", from_file: int = 0) -> None:
        self._records.write(RECORD.pack(len(self._inline), len(name), from_file) + self._inline + name)
        self._inline.clear()

    def read(self, size: int = -1) -> bytes:
        self._inline += (data := self._archive.read(size))
        if len(self._inline) >= _PIECE:
            self.write_record()
        return data

    def tell(self) -> int:
        return self._archive.tell()

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        while self.tell() < position and self.read(min(position - self.tell(), _PIECE)):
            pass
        return self.tell()

    def refer_to(self, file: IO[bytes], name: str, size: int) -> None:
        """Pass over the next `size` bytes, as far as `file` starts with them."""
        matched, piece = 0, b""
        while matched < size and (piece := self._archive.read(min(size - matched, _PIECE))):
            if file.read(len(piece)) != piece:
                break
            matched, piece = matched + len(piece), b""
        self.write_record(os.fsencode(name), matched)
        self._inline += piece


def _unpacked(folder: str, member: tarfile.TarInfo) -> tuple[IO[bytes], str] | None:
    """Open the file of a member's name, unless a link lies on the way to it: that could lead out of the folder."""
    name = os.path.normpath("/" + member.name).lstrip("/")
    with suppress(OSError, ValueError):
        if os.path.realpath(path := f"{folder}/{name}") == path and stat.S_ISREG(os.lstat(path).st_mode):
            return open(path, "rb"), name
    return None


def write_thin_blob(blob: Path, folder: Path, target: Path) -> None:
    real_folder = os.path.realpath(folder)
    with decompressed(blob) as archive, target.open("wb") as output:
        output.write(os.fsencode(os.path.relpath(folder, blob.parent)) + b"\n")
        with zstd.open(output, "wb") as records:
            recorder = _Recorder(archive, cast(IO[bytes], records))
            for member in members(cast(IO[bytes], recorder)):
                is_plain = member.isreg() and member.size and member.sparse is None
                if is_plain and (found := _unpacked(real_folder, member)):
                    recorder.seek(member.offset_data)
                    with found[0]:
                        recorder.refer_to(*found, member.size)
            while recorder.read(_PIECE):
                pass
            recorder.write_record()
        output.flush()
        os.fsync(output.fileno())


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    os.nice(19)
    write_thin_blob(*map(Path, sys.argv[1:4]))
