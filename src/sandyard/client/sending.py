"""Reads local files and folders into a tree stream."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from sandyard.model.errors import SandyardError, file_error, invalid
from sandyard.model.files import Manifest, ManifestEntry
from sandyard.model.tree import MAX_DEPTH, MAX_ENTRIES, Entry, FileEnd, TreeEncoder, corrupt
from sandyard.model.units import MIB

LocalPath = str | os.PathLike[str]
Data = bytes | bytearray | memoryview | str | BinaryIO | Iterable[bytes]
Progress = Callable[[int], object]

_SMALL_PIECE, _PIECE = MIB // 64, MIB // 2


@contextmanager
def local_errors(path: LocalPath) -> Iterator[None]:
    try:
        yield
    except SandyardError:
        raise
    except OSError as error:
        raise file_error(errno.errorcode.get(error.errno or 0, "EIO"), os.fspath(path), "on this machine") from None


def pieces_of(data: Data, size: int = _PIECE) -> Iterator[bytes]:
    """Text is sent as UTF-8."""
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


class Sending:
    """One upload. `stream` can be called again, to start over."""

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
        """`digest` is what the sandbox computed over every name, mode and file hash."""
        if digest != self._encoder.digest:
            raise corrupt("the sandbox computed another digest than this machine")
        return Manifest(
            source=self._source,
            destination=destination,
            items=self._items,
            size=self._size,
            verified=True,
            skipped=self._skipped,
            replayed=replayed,
        )


class SendingData(Sending):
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


class SendingTree(Sending):
    """Follows a link only if it is the source itself."""

    def __init__(self, source: LocalPath, exclude: str | Sequence[str] | None, on_progress: Progress | None) -> None:
        super().__init__(os.fspath(source), on_progress)
        if not self._source:
            raise invalid("the local path is empty; use '.' for the current folder")
        self._root = os.path.expanduser(self._source)
        self.excluded: Callable[[str], object] = lambda _: False
        if exclude:
            import pathspec

            try:
                patterns = pathspec.GitIgnoreSpec.from_lines([exclude] if isinstance(exclude, str) else exclude)
            except ValueError as error:
                raise invalid(f"exclude: {error}; write patterns as in .gitignore") from None
            self.excluded = patterns.match_file

    def _walk(self, path: str, relative: str = "", depth: int = 0) -> Iterator[tuple[str, str, int, os.stat_result]]:
        with local_errors(path):
            status = os.lstat(path) if depth else os.stat(path)
            is_folder = stat.S_ISDIR(status.st_mode)
            if depth and self.excluded(relative + "/" * is_folder):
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
        """Checks that all of it can be read, and returns its size."""
        size = 0
        for count, (path, _, _, status) in enumerate(self._walk(self._root)):
            if count == MAX_ENTRIES:
                raise invalid(
                    f"{self._source!r} has more than {MAX_ENTRIES:,} entries; exclude some", "too_many_entries"
                )
            if stat.S_ISREG(status.st_mode):
                size += status.st_size
                if not os.access(path, os.R_OK):
                    raise file_error("EACCES", path, "on this machine")
        return size

    def survey(self) -> list[ManifestEntry]:
        """What an upload would list, with nothing sent."""
        for _ in self.stream():
            pass
        return self._items

    def _entries(self) -> Iterator[bytes]:
        for path, relative, depth, status in self._walk(self._root):
            name = os.fsencode(relative.rpartition("/")[2])
            mode, mtime = stat.S_IMODE(status.st_mode), status.st_mtime_ns
            with local_errors(path):
                if stat.S_ISREG(status.st_mode):
                    with open(path, "rb", buffering=0) as source:
                        yield self._encoder.entry(Entry("file", depth, name, mode, mtime))
                        size = min(max(status.st_size, _SMALL_PIECE), _PIECE)  # a large buffer is slow to allocate
                        file = yield from self._contents(iter(partial(source.read, size), b""))
                    item = ManifestEntry(path=relative or Path(path).name, type="file", mode=mode, **vars(file))
                elif stat.S_ISLNK(status.st_mode):
                    target = os.readlink(path)
                    yield self._encoder.entry(Entry("symlink", depth, name, mode, mtime, os.fsencode(target)))
                    item = ManifestEntry(path=relative, type="symlink", mode=mode, target=target)
                elif stat.S_ISDIR(status.st_mode):
                    yield self._encoder.entry(Entry("directory", depth, name, mode, mtime))
                    item = ManifestEntry(path=relative, type="directory", mode=mode)
                else:
                    self._skipped.append(relative)
                    continue
            if item.path:
                self._items.append(item)
