"""Writes a tree stream from a sandbox to the local disk.

It is built under a hidden name, from folders that were just made and names that cannot be paths, and no link is
ever followed. Only once all of it is verified does it take its place, without the links that would lead
outside it.
"""

import errno
import os
import secrets
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import BinaryIO

from sandyard.client.links import LinkCheck
from sandyard.client.sending import LocalPath, Progress, local_errors
from sandyard.model.attributes import ACCESS_ACL, mode_without_acl, without_holes
from sandyard.model.errors import file_error, invalid
from sandyard.model.files import Manifest, ManifestEntry
from sandyard.model.tree import NO_DETAILS, Entry, FileEnd, TreeDecoder, corrupt
from sandyard.model.units import GIB, format_size

DEFAULT_MAX_SIZE = 64 * GIB


def check_destination(destination: LocalPath) -> str:
    """Return a download's absolute path, or raise before any work is done if it is sure to fail."""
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
    """Yield the renames that merge one tree into another. A file never replaces a folder, nor a folder a file."""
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


class Download:
    """One download. Use it as a context manager, which removes whatever was not published.

    With `details`, it also creates the attributes, holes, hard links and pipes that the stream describes.
    """

    def __init__(
        self,
        source: str,
        destination: LocalPath,
        max_size: int,
        on_progress: Progress | None,
        *,
        unsafe_links: bool = False,
        details: bool = False,
    ) -> None:
        self._unsafe_links, self._wants_details = unsafe_links, details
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
        self._links: list[tuple[str, Entry]] = []
        self._items: dict[str, ManifestEntry] = {}
        self._skipped: list[str] = []
        self._left_out: dict[str, str] = {}
        self._size = self._position = 0
        self._busy = threading.Lock()  # a cancelled caller leaves while its thread is still at work here
        self._closed = False

    def __enter__(self) -> "Download":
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
                    self._begin(item if self._wants_details else replace(item, details=NO_DETAILS))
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
        self._entry = entry
        self._position = 0
        relative = "/".join(self._names)
        path = os.path.join(self._staged, relative) if relative else self._staged
        # Each of these fails on a name that is taken, also where the disk ignores case.
        if entry.kind == "directory":
            os.mkdir(path, 0o700)
            self._folders.append((relative, entry))
        elif entry.kind == "symlink":
            self._links.append((relative, entry))
        elif entry.details.link:
            os.link(self._first_name(entry), path, follow_symlinks=False)
        elif entry.kind == "file":
            self._file = open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")  # noqa: SIM115
        elif entry.details.fifo:
            os.mkfifo(path, 0o600)
            self._set_attributes(path, relative, entry)
        else:
            self._skip(relative, "a device, a pipe or a socket")
            return
        if entry.kind != "file":
            self._note(relative, target=os.fsdecode(entry.target) or None)

    def _first_name(self, entry: Entry) -> str:
        """Return the staged path of what a hard link names, which must be an earlier entry just like it."""
        first = self._items.get(entry.details.link or "")
        if not first or (first.type, first.target or "") != (entry.kind, os.fsdecode(entry.target)):
            raise corrupt(f"{entry.name[:80]!r} is a hard link to nothing that came before it")
        return os.path.join(self._staged, first.path)

    def _note(self, path: str, *, target: str | None = None, file: FileEnd | None = None) -> None:
        if path:
            about = {"type": self._entry.kind, "mode": _mode(self._entry), **(vars(file) if file else {})}
            self._items[path] = ManifestEntry(path=path, target=target, **about)

    def _skip(self, path: str, reason: str) -> None:
        self._items.pop(path, None)
        self._skipped.append(path)
        self._left_out[path] = reason

    def _write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._max_size:
            message = f"{self._source!r} is larger than the limit of {format_size(self._max_size)}; raise max_size"
            raise invalid(message, "too_large")
        if self._file and self._entry.details.extents is None:
            self._file.write(data)
        elif self._file:
            try:
                for offset, part in without_holes(data, self._position, self._entry.details.extents):
                    self._file.seek(offset)
                    self._file.write(part)
            except ValueError as error:
                raise corrupt(str(error)) from None
        self._position += len(data)
        if self._on_progress:
            self._on_progress(self._size)

    def _end_file(self, end: FileEnd) -> None:
        relative, details = "/".join(self._names), self._entry.details
        if self._file:
            with self._file as file:
                file.flush()
                if details.extents is not None:
                    file.truncate(end.size)
                self._set_attributes(file.fileno(), relative, self._entry)
            self._file = None
        elif self._items[details.link or ""].sha256 != end.sha256:
            raise corrupt(f"{relative[:80]!r} differs from the file that it is a hard link to")
        self._note(relative or os.path.basename(self._destination), file=end)

    def _set_attributes(self, target: int | str, relative: str, entry: Entry) -> None:
        mode = _mode(entry)
        lost = []
        for name, value in entry.details.xattrs.items():
            try:
                os.setxattr(target, name, value)
            except (OSError, AttributeError):  # Python has no such call on macOS
                lost.append(name)
                mode = mode_without_acl(mode, value) if name == ACCESS_ACL else mode
        if lost:
            self._left_out[relative or "."] = f"attributes that this machine cannot set: {', '.join(lost)}"
        try:
            if entry.mtime_ns is not None:
                os.utime(target, ns=(entry.mtime_ns, entry.mtime_ns))
            os.chmod(target, mode)
        except OSError as error:  # some file systems, such as FAT, have no modes
            if error.errno not in (errno.EPERM, errno.ENOTSUP):
                raise

    def _make_links(self) -> None:
        """Create the symbolic links. They come last, since where one leads depends on all the other entries."""
        for relative, entry in self._links:
            path = os.path.join(self._staged, relative)
            if entry.details.link:
                os.link(self._first_name(entry), path, follow_symlinks=False)
                continue
            os.symlink(entry.target, path)
            if entry.mtime_ns is not None:
                with suppress(PermissionError):
                    os.utime(path, ns=(entry.mtime_ns, entry.mtime_ns), follow_symlinks=False)
        if self._unsafe_links:
            return
        check = LinkCheck(self._staged, self._destination)
        for relative, entry in [link for link in self._links if not check.stays_inside(tuple(link[0].split("/")))]:
            os.unlink(os.path.join(self._staged, relative))
            self._skip(relative, f"a link to {os.fsdecode(entry.target)}, which can lead outside the destination")

    def _put_in_place(self, moves: list[tuple[str, str]], new_folders: list[tuple[str, Entry]]) -> None:
        for staged, destination in moves:
            os.replace(staged, destination)
        # Last, and inner ones first, since a mode can forbid writing. Folders that were there keep theirs.
        for relative, entry in reversed(new_folders):
            self._set_attributes(os.path.join(self._destination, relative), relative, entry)

    def publish(self) -> Manifest:
        self._decoder.close()
        with self._working():
            self._make_links()
            moves = list(_moves(self._staged, self._destination))
            new = [each for each in self._folders if not os.path.lexists(os.path.join(self._destination, each[0]))]
            os.makedirs(os.path.dirname(self._destination), exist_ok=True)
            try:
                self._put_in_place(moves, new)
            except KeyboardInterrupt:  # half of a merge would be neither the old tree nor the new one
                self._put_in_place([move for move in moves if os.path.lexists(move[0])], new)
                raise
        return Manifest(
            source=self._source,
            destination=self._given,
            items=[*self._items.values()],
            size=self._size,
            verified=True,
            skipped=self._skipped,
            left_out=self._left_out,
        )


def _mode(entry: Entry) -> int:
    """Drop the setuid, setgid and sticky bits, which on this machine would apply to our own user."""
    return (0o644 if entry.mode is None else entry.mode) & 0o777
