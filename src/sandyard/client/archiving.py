"""Reads and writes the tar archives that images are imported from and exported to."""

import errno
import os
import secrets
import stat
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from sandyard.client.sending import LocalPath, Progress, local_errors, pieces_of
from sandyard.model.errors import invalid


def _layout(folder: str) -> Iterator[bytes]:
    if not os.path.isfile(os.path.join(folder, "oci-layout")):
        raise invalid(f"{folder!r} is a folder, but no OCI layout; to import its files, make a tar archive of them")
    for parent, _, names in os.walk(folder):
        for path in sorted(os.path.join(parent, name) for name in names):
            with open(path, "rb", buffering=0) as file:
                entry = tarfile.TarInfo(os.path.relpath(path, folder))
                entry.size = os.fstat(file.fileno()).st_size
                yield entry.tobuf()
                yield from pieces_of(file)
                yield bytes(-entry.size % tarfile.BLOCKSIZE)
    yield bytes(2 * tarfile.BLOCKSIZE)


def is_repeatable(source: LocalPath | BinaryIO) -> bool:
    """Return whether `source` can be read twice, unlike a pipe. Raise if it cannot be read at all."""
    if not isinstance(source, str | os.PathLike):
        return False
    with local_errors(source):
        mode = os.stat(os.path.expanduser(source)).st_mode
        if not os.access(os.path.expanduser(source), os.R_OK):
            raise OSError(errno.EACCES, "")
    return stat.S_ISREG(mode) or stat.S_ISDIR(mode)


def _archive_of(source: LocalPath) -> Iterator[bytes]:
    path = os.path.expanduser(source)
    with local_errors(source):
        if os.path.isdir(path):
            yield from _layout(path)
        else:
            with open(path, "rb", buffering=0) as file:
                yield from pieces_of(file)


def read(source: LocalPath | BinaryIO, on_progress: Progress | None) -> Iterator[bytes]:
    size = 0
    for piece in _archive_of(source) if isinstance(source, str | os.PathLike) else pieces_of(source):
        yield piece
        size += len(piece)
        if on_progress:
            on_progress(size)


@contextmanager
def whole_file(destination: LocalPath | BinaryIO) -> Iterator[Callable[[bytes], int]]:
    """Yield a function that writes to `destination`. A regular file appears only if the block succeeds."""
    if not isinstance(destination, str | os.PathLike):
        yield destination.write
        return
    path = os.path.realpath(os.path.expanduser(destination))
    direct = os.path.exists(path) and not os.path.isfile(path)
    partial = path if direct else os.path.join(os.path.dirname(path), f".sandyard-{secrets.token_hex(8)}.tmp")
    try:
        with local_errors(destination):
            with open(partial, "wb") as file:
                yield file.write
            if not direct:
                os.replace(partial, path)
    finally:
        if not direct and os.path.exists(partial):
            os.unlink(partial)
