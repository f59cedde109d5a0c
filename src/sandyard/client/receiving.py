"""Writes a tree stream from a sandbox to the local disk.

It is built under a hidden name, from folders that were just made and names that cannot be paths, and no link is
ever followed. Only once all of it is verified does it take its place.
"""

import errno
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from sandyard.client.sending import LocalPath, Progress, local_errors
from sandyard.model.errors import file_error, invalid
from sandyard.model.files import Manifest, ManifestEntry
from sandyard.model.tree import Entry, FileEnd, TreeDecoder
from sandyard.model.units import GIB, format_size

DEFAULT_MAX_SIZE = 64 * GIB


def check_destination(destination: LocalPath) -> str:
    """Refuses what is sure to fail, before anything is spent. Returns the absolute path."""
    given = os.fspath(destination)
    if not given or "\0" in given:
        raise invalid(f"{given!r} is not a local path; use '.' for the current folder")
    path = os.path.expanduser(given)
    parent, name = os.path.split(path)
    # A last part that is a link is not followed, unless a slash says so: an earlier download may have put it there.
    path = os.path.realpath(path) if name in ("", ".", "..") else os.path.join(os.path.realpath(parent), name)
    nearest = path if _is_folder(path) else os.path.dirname(path)
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not os.path.isdir(nearest):
        raise file_error("ENOTDIR", nearest, "on this machine")
    if os.path.islink(path):
        reason = "a link is there, which a download neither follows nor replaces; give the path that it points to"
        raise file_error("ELOOP", given, "on this machine", reason)
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise file_error("ENXIO", given, "on this machine")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise file_error("EACCES", nearest, "on this machine")
    return path


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _moves(staged: str, destination: str) -> Iterator[tuple[str, str]]:
    """The renames that merge one tree into another. Nothing is removed that is not replaced by its like."""
    if _is_folder(staged) and _is_folder(destination):
        if not os.access(destination, os.W_OK | os.X_OK):
            raise file_error("EACCES", destination, "on this machine")
        for name in os.listdir(staged):
            yield from _moves(os.path.join(staged, name), os.path.join(destination, name))
    elif _is_folder(destination):
        raise file_error("EISDIR", destination, "on this machine", "a folder is there; name the file itself")
    elif _is_folder(staged) and os.path.lexists(destination):
        what = "a link is there, which is not followed" if os.path.islink(destination) else "a file is there"
        raise file_error("ENOTDIR", destination, "on this machine", f"{what}; remove it or choose another place")
    else:
        yield staged, destination


class Receiving:
    """One download. Use it as a context manager, which removes whatever was not published."""

    def __init__(self, source: str, destination: LocalPath, max_size: int, on_progress: Progress | None) -> None:
        self._source = source
        self._given = os.fspath(destination)
        self._destination = check_destination(destination)
        self._max_size = max_size
        self._on_progress = on_progress
        self._decoder = TreeDecoder()
        self._staged = ""
        self._names: list[str] = []
        self._file: BinaryIO | None = None
        self._entry = Entry("file")
        self._folders: list[tuple[str, Entry]] = []
        self._items: list[ManifestEntry] = []
        self._skipped: list[str] = []
        self._size = 0
        self._busy = threading.Lock()  # a cancelled caller leaves while its thread is still at work here
        self._closed = False

    def __enter__(self) -> "Receiving":
        return self

    def __exit__(self, *_: object) -> None:
        with self._busy:
            self._closed = True
        if self._file:
            with suppress(OSError):
                self._file.close()
        if _is_folder(self._staged):
            shutil.rmtree(self._staged, ignore_errors=True)
        elif os.path.lexists(self._staged):
            os.unlink(self._staged)

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._busy, local_errors(self._given):
            if self._closed:
                raise OSError(errno.ECANCELED, "")
            yield

    def feed(self, data: bytes) -> None:
        with self._working():
            for item in self._decoder.feed(data):
                if isinstance(item, Entry):
                    self._begin(item)
                elif isinstance(item, FileEnd):
                    self._end_file(item)
                else:
                    self._write(item)

    def _stage(self, entry: Entry) -> None:
        if entry.kind == "file" and (_is_folder(self._destination) or self._given.endswith("/")):
            raise file_error("EISDIR", self._given, "on this machine", "it is a folder; name the file itself")
        place = self._destination
        while not _is_folder(place):
            place = os.path.dirname(place)
        self._staged = os.path.join(place, f".sandyard-{secrets.token_hex(6)}.partial")

    def _begin(self, entry: Entry) -> None:
        if entry.depth == 0:
            self._stage(entry)
        else:
            self._names[entry.depth - 1 :] = [os.fsdecode(entry.name)]
        self._entry, relative = entry, "/".join(self._names)
        path = os.path.join(self._staged, relative) if relative else self._staged
        # Each of these fails on a name that is taken, also where the disk ignores case.
        if entry.kind == "file":
            self._file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
        elif entry.kind == "directory":
            os.mkdir(path, 0o700)
            self._folders.append((relative, entry))
            self._note(relative)
        elif entry.kind == "symlink":
            os.symlink(entry.target, path)
            self._note(relative, target=os.fsdecode(entry.target))
        else:
            self._skipped.append(relative)

    def _note(self, path: str, *, target: str | None = None, file: FileEnd | None = None) -> None:
        if path:
            sums = vars(file) if file else {}
            self._items.append(
                ManifestEntry(path=path, type=self._entry.kind, mode=_mode(self._entry), target=target, **sums)
            )

    def _write(self, data: bytes) -> None:
        assert self._file
        self._size += len(data)
        if self._size > self._max_size:
            message = f"{self._source!r} is larger than the limit of {format_size(self._max_size)}; raise max_size"
            raise invalid(message, "too_large")
        self._file.write(data)
        if self._on_progress:
            self._on_progress(self._size)

    def _end_file(self, file: FileEnd) -> None:
        assert self._file
        with self._file:
            self._file.flush()
            _set_attributes(self._file.fileno(), self._entry)
        self._note("/".join(self._names) or os.path.basename(self._destination), file=file)

    def publish(self) -> Manifest:
        self._decoder.close()
        with self._working():
            moves = list(_moves(self._staged, self._destination))
            folders = [(os.path.join(self._destination, relative), entry) for relative, entry in self._folders]
            new_folders = [(path, entry) for path, entry in folders if not os.path.lexists(path)]
            os.makedirs(os.path.dirname(self._destination), exist_ok=True)
            try:
                _put_in_place(moves, new_folders)
            except KeyboardInterrupt:  # half of a merge would be neither the old tree nor the new one
                _put_in_place([move for move in moves if os.path.lexists(move[0])], new_folders)
                raise
        return Manifest(
            source=self._source,
            destination=self._given,
            items=self._items,
            size=self._size,
            verified=True,
            skipped=self._skipped,
        )


def _put_in_place(moves: list[tuple[str, str]], new_folders: list[tuple[str, Entry]]) -> None:
    for staged, destination in moves:
        os.replace(staged, destination)
    # Last, and inner ones first, since a mode can forbid writing. Folders that were there keep theirs.
    for path, entry in reversed(new_folders):
        _set_attributes(path, entry)


def _mode(entry: Entry) -> int:
    """Without setuid, setgid and sticky bits: on this machine they would be ours."""
    return (0o644 if entry.mode is None else entry.mode) & 0o777


def _set_attributes(target: int | str, entry: Entry) -> None:
    try:
        if entry.mtime_ns is not None:
            os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns))
        os.chmod(target, _mode(entry))
    except OSError as error:  # some file systems, such as FAT, have no modes
        if error.errno not in (errno.EPERM, errno.ENOTSUP):
            raise
