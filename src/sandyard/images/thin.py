"""Reads a thin blob, which stands in for a layer's archive once the layer is unpacked, so that it is stored only once.

A thin blob is the file `DIGEST.thin`. Its first line is the path of the unpacked files, relative to its own folder.
Then comes a zstd stream of records, each a `RECORD`, some bytes of the archive, and the name of a file. The first bytes
of that file follow them in the archive. Together they give the uncompressed archive, byte for byte.

Only its name marks a blob as thin, never its contents, so no image can pass one off that names the host's files.
"""

import io
import os
import struct
import sys
from pathlib import Path
from typing import IO

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIX = ".thin"
RECORD = struct.Struct("<IHQ")  # the sizes of those bytes, of the name, and of what is taken from the file


def thin_path(blob: Path) -> Path:
    return blob.with_name(blob.name + SUFFIX)


def _read_folder(file: IO[bytes], path: Path) -> Path:
    return Path(os.path.normpath(path.parent / os.fsdecode(file.readline().removesuffix(b"\n"))))


def folder_of(path: Path) -> Path:
    """Return the folder whose files a thin blob needs."""
    with path.open("rb") as file:
        return _read_folder(file, path)


class ThinBlob(io.RawIOBase):
    """The archive that a thin blob stands for. As in a compressed file, a seek backwards starts over."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._folder = _read_folder(self._file, path)
        self._records_at = self._file.tell()
        self._start_over()

    def _start_over(self) -> None:
        self._file.seek(self._records_at)
        self._records = zstd.open(self._file)
        self._position = self._begin = self._end = 0  # the last two are those of the present record
        self._inline = self._name = b""

    def _reach_position(self) -> bool:
        """Read on to the record that holds the position. Return False at the archive's end."""
        while self._position >= self._end:
            if not (sizes := self._records.read(RECORD.size)):
                return False
            inline_size, name_size, from_file = RECORD.unpack(sizes)
            self._inline, self._name = self._records.read(inline_size), self._records.read(name_size)
            self._begin, self._end = self._end, self._end + inline_size + from_file
        return True

    def _from_file(self, offset: int, size: int) -> bytes:
        path = self._folder / os.fsdecode(self._name)
        try:
            with open(path, "rb", buffering=0) as file:
                data = os.pread(file.fileno(), size, offset)
        except (FileNotFoundError, PermissionError):
            data = b""
        if not data:
            raise EOFError(f"its unpacked file {path} is missing or cut short; delete the image, and get it again")
        return data

    def read(self, size: int = -1) -> bytes:
        pieces, goal = [], self._position + size if size >= 0 else sys.maxsize
        while self._position < goal and self._reach_position():
            offset, wanted = self._position - self._begin, min(goal, self._end) - self._position
            piece = self._inline[offset : offset + wanted] or self._from_file(offset - len(self._inline), wanted)
            self._position += len(piece)
            pieces.append(piece)
        return b"".join(pieces)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            raise io.UnsupportedOperation("a thin blob does not know its size")
        position += self._position if whence == io.SEEK_CUR else 0
        if position < self._begin:
            self._start_over()
        self._position = position
        return position

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
