"""A version of a dataset as chunks: its files' contents, and a listing of its files. All of this blocks.

Chunks are cut where the contents say, so an insertion changes only those around it.
"""

import hashlib
import os
import tarfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import IO, Self

from sandyard.images.archives import DAMAGE, END, Encoder
from sandyard.images.members import extents_of, mtime_of, stored_data, xattrs_of
from sandyard.images.tar_reader import members, open_stream
from sandyard.model.attributes import ACCESS_ACL, Extents, mode_without_acl, placed, with_holes, without_holes
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.files import Kind
from sandyard.model.tree import MAX_DEPTH, MAX_ENTRIES, NO_DETAILS, Details, Entry, FileEnd, TreeDecoder, TreeEncoder
from sandyard.model.tree import Item as TreeItem
from sandyard.model.units import MIB, format_size
from sandyard.server.control.catalog.chunk_store import ChunkStore, damaged
from sandyard.server.control.catalog.listings import Item

_AVERAGE, _CONCURRENCY = MIB // 4, 8
_MAX_DETAILS = 64 * MIB
_ENTRY_KINDS: dict[str, Kind] = {"folder": "directory", "link": "symlink", "fifo": "other"}


@dataclass(frozen=True)
class Draft:
    """A version whose chunks are all stored, and that nothing refers to yet."""

    listing: list[str]
    digest: str
    files: int
    size: int
    stored: int
    chunks_size: int  # of all its dataset's chunks, now that its own are among them


def _chunk(store: ChunkStore, name: str) -> bytes:
    if hashlib.sha256(data := store.get(name)).hexdigest() != name:
        raise damaged(name)
    return data


def _chunks(store: ChunkStore, names: Iterable[str]) -> Iterator[bytes]:
    coming: deque[Future[bytes]] = deque()
    with ThreadPoolExecutor(_CONCURRENCY) as threads:
        for name in names:
            coming.append(threads.submit(_chunk, store, name))
            if len(coming) > _CONCURRENCY:
                yield coming.popleft().result()
        yield from (each.result() for each in coming)


def items_of(store: ChunkStore, listing: list[str]) -> list[Item]:
    return [*map(Item.from_line, b"".join(_chunks(store, listing)).splitlines())]


def _contents(items: list[Item]) -> Iterator[str]:
    return (name for item in items for name in item.chunks)


def chunks_of(store: ChunkStore, listing: list[str]) -> set[str]:
    return {*listing, *_contents(items_of(store, listing))}


class Writer:
    """Stores a new version. `before` is the listing of a version whose chunks may be there already."""

    def __init__(self, store: ChunkStore, before: list[str], maximum: int) -> None:
        from pyfastcdc import FastCDC

        self._chunk_store = store
        self._maximum = maximum
        self._chunker = FastCDC(_AVERAGE)
        self._known: set[str] = set()
        self._without_mode: dict[tuple[str, ...], Item] = {(): Item((), "folder")}
        with suppress(SandyardError):  # a damaged version must not stand in the way of the next
            items = items_of(store, before)
            self._known = {*before, *_contents(items)}
            self._without_mode |= {item.parts: item for item in items if item.mode is None}
            if items and items[0].mode == 0o777:
                del self._without_mode[()]
        self._present = store.trusted({*self._known})
        self._items: dict[tuple[str, ...], Item] = {(): Item((), "folder")}
        self._threads, self._in_flight = ThreadPoolExecutor(_CONCURRENCY), deque[Future[None]]()
        self._size = self._stored = self._details_size = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _put(self, data: bytes) -> str:
        if (name := hashlib.sha256(data).hexdigest()) not in self._present:
            self._present.add(name)
            if name not in self._known:
                self._stored += len(data)
            self._in_flight.append(self._threads.submit(self._chunk_store.put, name, data))
            if len(self._in_flight) > _CONCURRENCY:
                self._in_flight.popleft().result()
        return name

    def _cut(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        left = bytearray()
        for piece in pieces:
            left += piece
            if len(left) >= 4 * self._chunker.max_size:
                *whole, last = (bytes(chunk.data) for chunk in self._chunker.cut_buf(bytes(left)))
                left = bytearray(last)
                yield from whole
        yield from (bytes(chunk.data) for chunk in self._chunker.cut_buf(bytes(left)))

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > self._maximum:
            raise invalid(f"it is larger than {format_size(self._maximum)}; see [datasets] max_size", "too_large")

    def add(self, item: Item, pieces: Iterable[bytes] = ()) -> None:
        """Add an item, after the folder that holds it. `pieces` are a file's data, without its holes."""
        self._details_size += sum(len(name) + len(value) + 100 for name, value in item.details.xattrs.items())
        self._details_size += 100 * len(item.details.extents or ())
        if self._details_size > _MAX_DETAILS:
            raise invalid(f"its files' attributes and holes take more than {format_size(_MAX_DETAILS)}", "too_large")
        if not item.parts and item.kind == "folder":
            self._items[()] = item
            return
        parent = self._items.get(item.parts[:-1])
        if not parent or parent.kind != "folder" or item.parts in self._items or {"", ".", ".."} & {*item.parts}:
            raise invalid(f"{item.path[:200]!r} comes twice, or is in no folder")
        if len(self._items) >= MAX_ENTRIES or len(item.parts) > MAX_DEPTH - 5 or len(item.path) > 3000:
            limits = f"{MAX_ENTRIES:,} entries, {MAX_DEPTH - 5} levels, and 3,000 characters in a path"
            raise invalid(f"a version holds at most {limits}; {item.path[:80]!r} is past that", "too_many_entries")
        self._count(item.size)
        names = tuple(map(self._put, self._cut(pieces))) if pieces else ()
        self._items[item.parts] = item._replace(content=names) if names else item

    def _add_hard_link(self, parts: tuple[str, ...], target: str) -> None:
        if not (first := self._items.get(_parts(target))) or first.kind == "folder":
            raise invalid(f"{'/'.join(parts)[:200]!r} is a hard link to nothing that came before it")
        self.add(first._replace(parts=parts, details=replace(first.details, link=first.details.link or first.path)))

    def finish(self) -> Draft:
        items = _with_links_to_first([item for _, item in sorted(self._items.items())])
        listing = [*map(self._put, self._cut([b"".join(map(Item.to_line, items))]))]
        for each in self._in_flight:
            each.result()
        self._chunk_store.sync()
        digest = hashlib.sha256()
        for item in items:
            digest.update(item._replace(mtime_ns=0).to_line())
        files = sum(item.kind in ("file", "program") for item in items)
        chunks_size = sum(self._chunk_store.sizes().values())
        return Draft(listing, f"sha256:{digest.hexdigest()}", files, self._size, self._stored, chunks_size)

    def read_tree(self, stream: IO[bytes]) -> None:
        """Read a folder from a tree stream. A single file is refused."""
        items, parts = tree_items(stream), list[str]()
        for found in items:
            assert isinstance(found, Entry)
            if not found.depth and found.kind != "directory":
                raise invalid("a dataset is made from a folder; put the file into one")
            parts[max(found.depth - 1, 0) :] = [os.fsdecode(found.name)]
            self._add_entry(tuple(parts) if found.depth else (), found, items)

    def _add_entry(self, parts: tuple[str, ...], found: Entry, rest: Iterator[TreeItem]) -> None:
        details, before = found.details, self._size
        item = Item(parts, "folder", found.mtime_ns or 0, mode=found.mode, details=Details(details.xattrs))
        if details.link and found.kind != "directory":
            deque(Contents(rest, None, self._count) if found.kind == "file" else (), maxlen=0)
            self._size = before  # the link counts it again
            self._add_hard_link(parts, details.link)
        elif found.kind == "file":
            contents = Contents(rest, details.extents, self._count)
            self.add(item._replace(kind="file", details=Details(details.xattrs, details.extents)), contents)
            self._items[parts] = self._items[parts]._replace(size=contents.size)
        elif found.kind == "symlink":
            self.add(item._replace(kind="link", content=(os.fsdecode(found.target),), details=NO_DETAILS))
        elif found.kind == "directory":
            self.add(item)
        elif details.fifo:
            self.add(item._replace(kind="fifo"))

    def read_archive(self, stream: IO[bytes]) -> None:
        """Read a writable copy. Sockets are left out, and a sandbox can make no device."""
        try:
            with open_stream(stream) as archive:
                for member in members(archive):
                    self._add_member(member, archive)
            while stream.read(MIB):  # its source fails, if it does, only at its end
                pass
        except DAMAGE as error:
            raise SandyardError(ErrorCode.UNAVAILABLE, "corrupt_transfer", f"it came damaged ({error})") from None

    def _add_member(self, member: tarfile.TarInfo, archive: IO[bytes]) -> None:
        details = Details(xattrs_of(member), None if member.sparse is None else extents_of(member))
        mode, owner = member.mode & 0o7777, (member.uid, member.gid)
        item = Item(_parts(member.name), "folder", mtime_of(member), mode=mode, owner=owner, details=details)
        if member.islnk():
            self._add_hard_link(item.parts, member.linkname)
        elif member.isreg():
            item = self._with_own_mode(item._replace(kind="file", size=member.size))
            self.add(item, stored_data(member, archive))
        elif member.issym():
            self.add(item._replace(kind="link", content=(member.linkname,)))
        elif member.isfifo():
            self.add(item._replace(kind="fifo"))
        elif member.isdir():
            self.add(self._with_own_mode(item))

    def _with_own_mode(self, item: Item) -> Item:
        """Drop the open mode that a writable copy gave to an item with no stored mode, since that is not its own."""
        old = None if item.details.xattrs else self._without_mode.get(item.parts)
        if old and (old.kind == "folder") == (item.kind == "folder") and item.mode == old.mode_in_copy(writable=True):
            return item._replace(kind="program" if old.kind == "program" else item.kind, mode=None)
        return item


def _with_links_to_first(items: list[Item]) -> list[Item]:
    """Make the names of each hard-linked file refer to the one that comes first in this order."""
    shared, first = {item.details.link for item in items} - {None}, dict[str, str]()
    for index, item in enumerate(items):
        if shared and (file := item.details.link or item.path) in shared:
            link = None if first.setdefault(file, item.path) == item.path else first[file]
            items[index] = item._replace(details=replace(item.details, link=link))
    return items


def _parts(name: str) -> tuple[str, ...]:
    return tuple(part for part in name.split("/") if part not in ("", "."))


def tree_items(stream: IO[bytes]) -> Iterator[TreeItem]:
    decoder = TreeDecoder()
    try:
        while piece := stream.read(MIB):
            yield from decoder.feed(piece)
        decoder.close()
    except SandyardError as error:
        raise invalid(error.message, error.subtype) from None


class Contents:
    """Iterates over the data of the file that comes next in a tree stream, without its holes.

    `count` gets the size of each piece, with its holes, before that piece is used.
    """

    def __init__(self, items: Iterator[TreeItem], extents: Extents | None, count: Callable[[int], None]) -> None:
        self._items, self._extents, self._count = items, extents, count
        self.size, self.sha256 = 0, ""  # of its whole contents, once they have been read

    def __iter__(self) -> Iterator[bytes]:
        while isinstance(piece := next(self._items), bytes):
            self._count(len(piece))
            try:
                yield from (part for _, part in without_holes(piece, self.size, self._extents))
            except ValueError as error:
                raise invalid(str(error), "corrupt_transfer") from None
            self.size += len(piece)
        assert isinstance(piece, FileEnd)
        self.sha256 = piece.sha256


def _walk(store: ChunkStore, items: list[Item]) -> Iterator[tuple[Item, Iterator[bytes]]]:
    chunks = _chunks(store, _contents(items))
    return ((item, islice(chunks, len(item.chunks))) for item in items)


def as_tree(store: ChunkStore, listing: list[str], *, details: bool) -> Iterator[bytes]:
    """Encode a version as a tree stream. Without `details` any client can read it, and it has no attributes, holes,
    hard links or pipes."""
    encoder = TreeEncoder()
    for item, pieces in _walk(store, items_of(store, listing) or [Item((), "folder")]):
        mode, extents = item.mode_in_copy(), item.details.extents
        if not details and (acl := item.details.xattrs.get(ACCESS_ACL)):
            mode = mode_without_acl(mode, acl)
        yield encoder.entry(
            Entry(
                kind=_ENTRY_KINDS.get(item.kind, "file"),
                depth=len(item.parts),
                name=os.fsencode(item.parts[-1]) if item.parts else b"",
                mode=mode,
                mtime_ns=item.mtime_ns if item.mtime_ns or item.mode is not None else None,
                target=os.fsencode(item.content[0]) if item.kind == "link" else b"",
                details=replace(item.details, fifo=item.kind == "fifo") if details else NO_DETAILS,
            )
        )
        if item.kind not in _ENTRY_KINDS:
            contents = pieces if extents is None else with_holes(placed(pieces, extents), item.size)
            yield from map(encoder.contents, contents)
            yield encoder.end_file()[0]
    yield encoder.end()


def as_archive(store: ChunkStore, listing: list[str], *, writable: bool) -> Iterator[bytes]:
    items = items_of(store, listing) or [Item((), "folder")]
    encoder = Encoder()
    for item, pieces in _walk(store, [item._replace(content=()) if item.details.link else item for item in items]):
        yield from encoder.encode(item.to_member(writable=writable), pieces)
    yield END
