"""Reads local files and folders into a tree stream."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from sandyard.model import patterns
from sandyard.model.attributes import ACCESS_ACL, find_extents, mode_without_acl, read_xattrs
from sandyard.model.errors import SandyardError, file_error, invalid
from sandyard.model.files import Kind, Manifest, ManifestEntry
from sandyard.model.tree import MAX_DEPTH, MAX_ENTRIES, Details, Entry, FileEnd, TreeEncoder, corrupt
from sandyard.model.units import MIB

LocalPath = str | os.PathLike[str]
Data = bytes | bytearray | memoryview | str | BinaryIO | Iterable[bytes]
Progress = Callable[[int], object]

_SMALL_PIECE, _PIECE = MIB // 64, MIB // 2
_KINDS: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


@contextmanager
def local_errors(path: LocalPath) -> Iterator[None]:
    try:
        yield
    except SandyardError:
        raise
    except OSError as error:
        raise file_error(errno.errorcode.get(error.errno or 0, "EIO"), os.fspath(path), "on this machine") from None


def pieces_of(data: Data, size: int = _PIECE) -> Iterator[bytes]:
    """Split data into pieces of at most `size` bytes. Text is encoded as UTF-8."""
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogateescape")
    if isinstance(data, bytes | bytearray | memoryview):
        view = memoryview(data).cast("B")
        yield from (bytes(view[start : start + size]) for start in range(0, len(view), size))
    elif read := getattr(data, "read1", None) or getattr(data, "read", None):
        while piece := read(size):
            yield from pieces_of(piece, size)
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | Set):
        for piece in data:
            yield from pieces_of(piece, size)
    else:
        raise invalid(f"cannot send {type(data).__name__} as contents; give bytes, text or an open file")


def _batched(pieces: Iterator[bytes]) -> Iterator[bytes]:
    batch: list[bytes] = []
    size = 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) >= _PIECE:
            yield b"".join(batch)
            batch, size = [], 0
    yield b"".join(batch)


class Upload:
    """One upload. Call `stream` again to start over."""

    repeatable = True

    def __init__(self, source: str, on_progress: Progress | None) -> None:
        self._source = source
        self._on_progress = on_progress
        self._reset()

    def _reset(self) -> None:
        self._encoder = TreeEncoder()
        self._items: list[ManifestEntry] = []
        self._skipped: list[str] = []
        self._size = 0

    def _entries(self) -> Iterator[bytes]:
        raise NotImplementedError

    def stream(self) -> Iterator[bytes]:
        def whole() -> Iterator[bytes]:
            yield from self._entries()
            yield self._encoder.end()

        self._reset()
        return _batched(whole())

    def _contents(self, pieces: Iterable[bytes]) -> Generator[bytes, None, FileEnd]:
        for piece in pieces:
            self._size += len(piece)
            yield self._encoder.contents(piece)
            if self._on_progress:
                self._on_progress(self._size)
        ending, file = self._encoder.end_file()
        yield ending
        return file

    def manifest(self, destination: str, digest: str, *, replayed: bool) -> Manifest:
        """Return the manifest, after checking the `digest` that the sandbox computed over names, modes and hashes."""
        if digest != self._encoder.digest:
            raise corrupt("the sandbox computed another digest than this machine")
        return Manifest(
            source=self._source,
            destination=destination,
            items=self._items,
            size=self._size,
            verified=True,
            skipped=self._skipped,
            left_out=dict.fromkeys(self._skipped, "a device, a pipe or a socket"),
            replayed=replayed,
        )


class DataUpload(Upload):
    def __init__(self, data: Data, name: str, mode: int | None) -> None:
        super().__init__("-", None)
        if mode is not None and not (isinstance(mode, int) and 0 <= mode <= 0o7777):
            raise invalid(f"{mode!r} is not a mode; give a number such as 0o755")
        self._data, self._name, self._mode = data, name, mode
        self._start = data.tell() if hasattr(data, "seekable") and hasattr(data, "tell") and data.seekable() else None
        self.repeatable = isinstance(data, bytes | bytearray | memoryview | str) or self._start is not None

    def _entries(self) -> Iterator[bytes]:
        if self._start is not None and hasattr(self._data, "seek"):
            self._data.seek(self._start)
        yield self._encoder.entry(Entry("file", mode=self._mode))
        file = yield from self._contents(pieces_of(self._data))
        self._items.append(ManifestEntry(path=self._name, type="file", mode=self._mode, **vars(file)))


class TreeUpload(Upload):
    """The upload of a local file or folder. It follows a link only if that is the source itself."""

    def __init__(self, source: LocalPath, exclude: str | Sequence[str] | None, on_progress: Progress | None) -> None:
        super().__init__(os.fspath(source), on_progress)
        if not self._source:
            raise invalid("the local path is empty; use '.' for the current folder")
        self._root = os.path.expanduser(self._source)
        self.excluded: Callable[[str], object] = lambda _: False
        if exclude:
            try:
                rules = patterns.git_rules([exclude] if isinstance(exclude, str) else exclude)
            except ValueError as error:
                raise invalid(f"exclude: {error}; write patterns as in .gitignore") from None
            self.excluded = partial(patterns.is_excluded, rules)

    def _walk(self, path: str, relative: str = "", depth: int = 0) -> Iterator[tuple[str, str, int, os.stat_result]]:
        with local_errors(path):
            status = os.lstat(path) if depth else os.stat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            if depth and self.excluded(f"{relative}/" if is_folder else relative):
                return
            if not depth and not is_folder and not stat.S_ISREG(status.st_mode):
                raise OSError(errno.ENXIO, "")
            names = sorted(os.listdir(path)) if is_folder else []
            if names and depth == MAX_DEPTH:
                raise OSError(errno.EMLINK, "")
        yield path, relative, depth, status
        for name in names:
            yield from self._walk(os.path.join(path, name), f"{relative}/{name}" if depth else name, depth + 1)

    def measure(self) -> int:
        """Check that everything can be read, and return the total size."""
        size = 0
        for count, (path, _, _, status) in enumerate(self._walk(self._root)):
            if count == MAX_ENTRIES:
                message = f"{self._source!r} has more than {MAX_ENTRIES:,} entries; exclude some"
                raise invalid(message, "too_many_entries")
            if stat.S_ISREG(status.st_mode):
                size += status.st_size
                if not os.access(path, os.R_OK):
                    raise file_error("EACCES", path, "on this machine")
        return size

    def survey(self) -> list[ManifestEntry]:
        """Return the entries that the upload would list, without sending anything."""
        for _ in self.stream():
            pass
        return self._items

    def _with_metadata(self, entry: Entry, path: str, relative: str, status: os.stat_result) -> Entry:
        """Fit the mode to the file's ACL. An upload has no ACL, so the group must not gain what it gave to others."""
        acl = read_xattrs(path if entry.depth else os.path.realpath(path), only=ACCESS_ACL).get(ACCESS_ACL)
        return replace(entry, mode=mode_without_acl(stat.S_IMODE(status.st_mode), acl)) if acl else entry

    def _entries(self) -> Iterator[bytes]:
        for path, relative, depth, status in self._walk(self._root):
            name = os.fsencode(relative.rpartition("/")[2])
            kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
            with local_errors(path):
                target = os.readlink(path) if kind == "symlink" else None
                mode = stat.S_IMODE(status.st_mode)
                plain = Entry(kind, depth, name, mode, status.st_mtime_ns, os.fsencode(target or ""))
                entry = self._with_metadata(plain, path, relative, status)
                if kind == "file":
                    with open(path, "rb", buffering=0) as source:
                        yield self._encoder.entry(entry)
                        size = min(max(status.st_size, _SMALL_PIECE), _PIECE)  # a large buffer is slow to allocate
                        file = yield from self._contents(iter(partial(source.read, size), b""))
                    item = ManifestEntry(path=relative or Path(path).name, type="file", mode=entry.mode, **vars(file))
                elif kind != "other" or entry.details.fifo:
                    yield self._encoder.entry(entry)
                    item = ManifestEntry(path=relative, type=kind, mode=entry.mode, target=target)
                else:
                    self._skipped.append(relative)
                    continue
            if item.path:
                self._items.append(item)


class DetailedUpload(TreeUpload):
    """Also sends what a dataset or an image keeps beyond a plain upload: attributes, holes and hard links."""

    def _reset(self) -> None:
        super()._reset()
        self._first_names: dict[tuple[int, int], str] = {}

    def _with_metadata(self, entry: Entry, path: str, relative: str, status: os.stat_result) -> Entry:
        if entry.kind == "other" and not stat.S_ISFIFO(status.st_mode):
            return entry
        link = extents = None
        if status.st_nlink > 1 and entry.kind != "directory":
            first = self._first_names.setdefault((status.st_dev, status.st_ino), relative)
            link = None if first == relative else first
        if entry.kind == "file":
            with open(path, "rb", buffering=0) as file:
                extents = find_extents(file.fileno(), status.st_size)
        xattrs = read_xattrs(path if entry.depth else os.path.realpath(path))
        return replace(entry, details=Details(xattrs, extents, link, fifo=entry.kind == "other"))


class DatasetUpload(DetailedUpload):
    def _walk(self, path: str, relative: str = "", depth: int = 0) -> Iterator[tuple[str, str, int, os.stat_result]]:
        for found in super()._walk(path, relative, depth):
            if not depth and (stat.S_ISCHR(found[3].st_mode) or stat.S_ISBLK(found[3].st_mode)):
                raise invalid(f"{found[0]!r} is a device, which a dataset cannot hold; exclude it")
            yield found

    def measure(self) -> int:
        size = super().measure()
        if not os.path.isdir(self._root):
            raise invalid(f"a dataset is made from a folder; put {self._source!r} into one")
        return size
