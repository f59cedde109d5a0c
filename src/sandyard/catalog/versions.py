"""A version of a dataset as chunks: its files' contents, and a listing of its files. All of this blocks.

Chunks are cut where the contents say, so an insertion changes only those around it. The listing has a line of JSON
for each entry, in the order of a walk: its path's parts, kind, time, size, and its chunks or its link's target.
"""

import hashlib
import json
import os
import tarfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO, Literal, NamedTuple, Self

from sandyard.catalog.shelves import Shelf, damaged
from sandyard.images.archives import DAMAGE, END, entry, header, members, padding
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.tree import MAX_DEPTH, MAX_ENTRIES, Entry, TreeDecoder, TreeEncoder
from sandyard.model.tree import Item as TreeItem
from sandyard.model.units import MIB, format_size

_AVERAGE, _AT_ONCE = MIB // 4, 8


class Item(NamedTuple):
    parts: tuple[str, ...]
    kind: Literal["folder", "file", "program", "link"]
    time: int = 0
    size: int = 0
    content: tuple[str, ...] = ()


@dataclass(frozen=True)
class Draft:
    """All of it is in the store, and nothing refers to it yet."""

    listing: list[str]
    digest: str
    files: int
    size: int
    stored: int


def _chunk(shelf: Shelf, name: str) -> bytes:
    if hashlib.sha256(data := shelf.get(name)).hexdigest() != name:
        raise damaged(name)
    return data


def _chunks(shelf: Shelf, names: Iterable[str]) -> Iterator[bytes]:
    coming: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        for name in names:
            coming.append(threads.submit(_chunk, shelf, name))
            if len(coming) > _AT_ONCE:
                yield coming.popleft().result()
        yield from (each.result() for each in coming)


def items_of(shelf: Shelf, listing: list[str]) -> list[Item]:
    rows = map(json.loads, b"".join(_chunks(shelf, listing)).splitlines())
    return [Item(tuple(parts), kind, time, size, tuple(content)) for parts, kind, time, size, content in rows]


def _contents(items: list[Item]) -> Iterator[str]:
    return (name for item in items if item.kind != "link" for name in item.content)


def chunks_of(shelf: Shelf, listing: list[str]) -> set[str]:
    return {*listing, *_contents(items_of(shelf, listing))}


class Writer:
    """`before` is the listing of a version whose chunks may be there already."""

    def __init__(self, shelf: Shelf, before: list[str], most: int) -> None:
        from pyfastcdc import FastCDC

        self._shelf, self._most, self._cutter = shelf, most, FastCDC(_AVERAGE)
        self._known: set[str] = set()
        with suppress(SandyardError):  # a damaged version must not stand in the way of the next
            self._known = chunks_of(shelf, before)
        self._there = shelf.trusted({*self._known})
        self._items: dict[tuple[str, ...], Item] = {(): Item((), "folder")}
        self._threads, self._going = ThreadPoolExecutor(_AT_ONCE), deque[Future[None]]()
        self._size = self._stored = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _put(self, data: bytes) -> str:
        if (name := hashlib.sha256(data).hexdigest()) not in self._there:
            self._there.add(name)
            self._stored += len(data) * (name not in self._known)
            self._going.append(self._threads.submit(self._shelf.put, name, data))
            if len(self._going) > _AT_ONCE:
                self._going.popleft().result()
        return name

    def _cut(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        left = bytearray()
        for piece in pieces:
            left += piece
            if len(left) >= 4 * self._cutter.max_size:
                *whole, last = (bytes(chunk.data) for chunk in self._cutter.cut_buf(bytes(left)))
                left = bytearray(last)
                yield from whole
        yield from (bytes(chunk.data) for chunk in self._cutter.cut_buf(bytes(left)))

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._most:
            raise invalid(f"it is larger than {format_size(self._most)}; see [datasets] max_size", "too_large")

    def add(self, item: Item, pieces: Iterable[bytes] = ()) -> None:
        """A folder comes before what is in it."""
        parent = self._items.get(item.parts[:-1])
        if not parent or parent.kind != "folder" or item.parts in self._items or {"", ".", ".."} & {*item.parts}:
            raise invalid(f"{'/'.join(item.parts)[:200]!r} comes twice, or is in no folder")
        if len(self._items) >= MAX_ENTRIES or len(item.parts) > MAX_DEPTH - 5 or len("/".join(item.parts)) > 3000:
            limits = f"{MAX_ENTRIES:,} entries, {MAX_DEPTH - 5} levels, and 3,000 characters in a path"
            raise invalid(
                f"a version holds at most {limits}; {'/'.join(item.parts)[:80]!r} is past that", "too_many_entries"
            )
        self._count(item.size)
        before, names = self._size, []
        for chunk in self._cut(pieces) if pieces else ():
            self._count(len(chunk))
            names.append(self._put(chunk))
        self._items[item.parts] = item._replace(size=self._size - before, content=tuple(names)) if names else item

    def finish(self) -> Draft:
        items = sorted(self._items.values())
        listing = [*map(self._put, self._cut([b"".join(json.dumps(item).encode() + b"\n" for item in items)]))]
        for each in self._going:
            each.result()
        self._shelf.sync()
        digest = hashlib.sha256()
        for item in items:
            digest.update(json.dumps(item._replace(time=0)).encode())
        files = sum(item.kind in ("file", "program") for item in items)
        return Draft(listing, f"sha256:{digest.hexdigest()}", files, self._size, self._stored)

    def read_tree(self, stream: IO[bytes]) -> None:
        """A single file is refused."""
        items, parts = tree_items(stream), list[str]()
        for found in items:
            assert isinstance(found, Entry)
            if not found.depth and found.kind != "directory":
                raise invalid("a dataset is made from a folder; put the file into one")
            parts[max(found.depth - 1, 0) :] = [os.fsdecode(found.name)]
            item = Item(tuple(parts), "folder", _time((found.mtime_ns or 0) // 10**9))
            if found.kind == "file":
                self.add(item._replace(kind=_kind(found.mode or 0)), file_pieces(items))
            elif found.kind == "symlink":
                self.add(item._replace(kind="link", content=(os.fsdecode(found.target),)))
            elif found.kind == "directory" and found.depth:
                self.add(item)

    def read_archive(self, stream: IO[bytes]) -> None:
        """Pipes, sockets and devices are left out."""
        try:
            with tarfile.open(fileobj=stream, mode="r|", encoding="utf-8", bufsize=MIB // 8) as archive:
                for member in members(archive):
                    self._add_member(member, archive)
            while stream.read(MIB):  # its source fails, if it does, only at its end
                pass
        except (*DAMAGE, KeyError) as error:
            raise SandyardError(ErrorCode.UNAVAILABLE, "corrupt_transfer", f"it came damaged ({error})") from None

    def _add_member(self, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        item = Item(_parts(member.name), "folder", _time(member.mtime))
        if member.isreg() and (file := archive.extractfile(member)):
            self.add(item._replace(kind=_kind(member.mode)), iter(lambda: file.read(MIB), b""))
        elif member.islnk():
            self.add(self._items[_parts(member.linkname)]._replace(parts=item.parts))
        elif member.issym():
            self.add(item._replace(kind="link", content=(member.linkname,)))
        elif member.isdir() and item.parts:
            self.add(item)


def _time(seconds: float) -> int:
    return min(max(int(seconds), 0), 1 << 33)


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split("/") if part not in ("", "."))


def _kind(mode: int) -> Literal["file", "program"]:
    return "program" if mode & 0o100 else "file"


def tree_items(stream: IO[bytes]) -> Iterator[TreeItem]:
    """Of a request's body."""
    decoder = TreeDecoder()
    try:
        while piece := stream.read(MIB):
            yield from decoder.feed(piece)
        decoder.close()
    except SandyardError as error:
        raise invalid(error.message, error.subtype) from None


def file_pieces(items: Iterator[TreeItem]) -> Iterator[bytes]:
    while isinstance(piece := next(items), bytes):
        yield piece


def _walk(shelf: Shelf, listing: list[str]) -> Iterator[tuple[Item, int, Iterator[bytes]]]:
    items = items_of(shelf, listing) or [Item((), "folder")]
    chunks = _chunks(shelf, _contents(items))
    for item in items:
        count = len(item.content) * (item.kind != "link")
        yield item, 0o644 if item.kind == "file" else 0o755, islice(chunks, count)


def as_tree(shelf: Shelf, listing: list[str]) -> Iterator[bytes]:
    encoder = TreeEncoder()
    for item, mode, pieces in _walk(shelf, listing):
        place = len(item.parts), os.fsencode(item.parts[-1]) if item.parts else b"", mode, item.time * 10**9 or None
        if item.kind == "folder":
            yield encoder.entry(Entry("directory", *place))
        elif item.kind == "link":
            yield encoder.entry(Entry("symlink", *place, target=os.fsencode(item.content[0])))
        else:
            yield encoder.entry(Entry("file", *place))
            yield from map(encoder.contents, pieces)
            yield encoder.end_file()[0]
    yield encoder.end()


def as_archive(shelf: Shelf, listing: list[str], *, writable: bool) -> Iterator[bytes]:
    """What is `writable` is so for every user, since a sandbox's own is not known here."""
    for item, mode, pieces in _walk(shelf, listing):
        kind = {"folder": tarfile.DIRTYPE, "link": tarfile.SYMTYPE}.get(item.kind, tarfile.REGTYPE)
        more = {"size": item.size, "mtime": item.time, "linkname": item.content[0] if item.kind == "link" else ""}
        yield header(entry("/".join([".", *item.parts]), kind, mode | 0o022 * writable, **more))
        yield from pieces
        yield padding(item.size)
    yield END
