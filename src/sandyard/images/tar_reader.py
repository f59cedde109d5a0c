"""Walks a tar archive strictly, in order and in constant memory.

`tarfile` parses each member's headers, as if they began an archive of their own. Left to walk by itself, it would take
a damaged header for the archive's end, read a header of any size into memory, keep every member, and lose its place
after a sparse file with 8 GiB of data.
"""

import io
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from sandyard.images.archives import MOST_HEADER, opener_for, padding
from sandyard.images.members import stored_size

_MOST_HEADERS = 3 * MOST_HEADER  # of one member: its names, its attributes and the map of its holes
_PIECE = 1 << 20


class _ForwardStream(io.RawIOBase):
    """A stream from which `start` was already read. It counts from there, and seeks only forwards."""

    def __init__(self, start: bytes, stream: IO[bytes]) -> None:
        self._start, self._stream, self._position = start, stream, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            raise tarfile.ReadError("a header claims a negative size")
        data, self._start = self._start[:size], self._start[size:]
        data += self._stream.read(size - len(data))
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or position < self._position:
            raise io.UnsupportedOperation("this stream can be read only once")
        while self._position < position and self.read(min(position - self._position, _PIECE)):
            pass
        return self._position


class _Headers(_ForwardStream):
    def read(self, size: int = -1) -> bytes:
        if self.tell() + size > _MOST_HEADERS:
            raise tarfile.ReadError(f"a member's headers claim more than {_MOST_HEADERS:,} bytes")
        return super().read(size)


def open_stream(stream: IO[bytes]) -> IO[bytes]:
    """Make an archive that can be read only once, compressed or not, fit for `members` and `stored_data`."""
    start = stream.read(16)
    resumed = cast(IO[bytes], _ForwardStream(start, stream))
    opener = opener_for(start)
    return opener(resumed, "rb") if opener else resumed


def _read_member(first_block: bytes, archive: IO[bytes], global_records: dict[str, str]) -> tarfile.TarInfo:
    """Parse one member's headers, and add any global ones among them to `global_records`."""
    start, headers = archive.tell() - len(first_block), cast(IO[bytes], _Headers(first_block, archive))
    try:
        with tarfile.TarFile(fileobj=headers, encoding="utf-8", pax_headers=global_records) as parser:
            member = parser.next()
            global_records.update(parser.pax_headers)
    except (tarfile.ReadError, RecursionError, IndexError) as error:
        raise tarfile.ReadError(f"not a tar archive, or a damaged one ({error})") from None
    assert member
    member.offset, member.offset_data = start, start + member.offset_data
    if member.sparse is not None:  # tarfile lets the records that describe the stored data win
        records = member.pax_headers
        member.name = records.get("GNU.sparse.name", member.name)
        member.size = int(records.get("GNU.sparse.realsize", records.get("GNU.sparse.size", member.size)))
    if member.size < 0:
        raise tarfile.ReadError(f"a header claims {member.size:,} bytes")
    return member


def members(archive: IO[bytes], *, needs_end: bool = False) -> Iterator[tarfile.TarInfo]:
    """Yield each member. Its data can be read with `stored_data` until the next one is asked for.

    Layers often lack the blocks of zeros that end an archive, so only `needs_end` makes that an error.
    """
    global_records: dict[str, str] = {}
    while (block := archive.read(tarfile.BLOCKSIZE)) != bytes(tarfile.BLOCKSIZE):
        if not block:
            if needs_end:
                raise EOFError("it has no end")
            return
        member = _read_member(block, archive, global_records)
        size = stored_size(member)
        end = member.offset_data + size + len(padding(size))
        yield member
        if archive.tell() != end:
            archive.seek(end - 1)
            if not archive.read(1):
                raise tarfile.ReadError("unexpected end of data")
