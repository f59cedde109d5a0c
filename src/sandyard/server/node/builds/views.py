"""The files of an image or of a build's context, as a tree in memory. Nothing is unpacked on the host.

All of this blocks, and raises `ValueError` for a path that leads nowhere.
"""

import fnmatch
import hashlib
import os
import re
import tarfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from sandyard.images.archives import DAMAGE, OPAQUE, WHITEOUT, decompressed, entry
from sandyard.images.members import add_xattrs, extents_of, set_mtime, stored_data
from sandyard.images.tar_reader import members
from sandyard.model.attributes import placed, with_holes
from sandyard.model.errors import invalid
from sandyard.model.tree import MAX_DEPTH, MAX_ENTRIES, NO_DETAILS, Details, Entry
from sandyard.model.units import format_size
from sandyard.model.validation import raw
from sandyard.server.control.catalog.versions import Contents, tree_items

Parts = tuple[str, ...]

_MAX_LINKS = 40
_TYPES = {"file": tarfile.REGTYPE, "symlink": tarfile.SYMTYPE, "directory": tarfile.DIRTYPE, "other": tarfile.FIFOTYPE}
_MAX_MATCHES = 100_000
_MAX_INDEXED = 100_000  # headers that stay in memory between builds


@dataclass
class Node:
    """One entry of a tree. A file's contents lie in `source`, at its member's `offset_data`."""

    member: tarfile.TarInfo
    source: Path | None = None
    sha256: str = ""
    details: Details = NO_DETAILS  # as a context stated them
    has_hard_links: bool = False
    children: dict[str, "Node"] = field(default_factory=dict)

    def read(self, maximum: int) -> bytes:
        if not (self.source and self.member.isreg()):
            return b""
        with decompressed(self.source) as stream:
            start = b""
            data = placed(stored_data(self.member, stream), extents_of(self.member))
            for piece in with_holes(data, self.member.size):
                if len(start := start + piece) >= maximum:
                    break
            return start[:maximum]

    def below(self, parts: Parts = ()) -> Iterator[tuple[Parts, "Node"]]:
        if len(parts) > MAX_DEPTH:
            raise ValueError(f"folders are nested more than {MAX_DEPTH} deep")
        for name, child in sorted(self.children.items()):
            yield (*parts, name), child
            yield from child.below((*parts, name))


def _new_folder() -> Node:
    return Node(entry("", tarfile.DIRTYPE, 0o755))


def _headers(source: Path) -> Iterator[tarfile.TarInfo]:
    try:
        with decompressed(source) as archive:
            for count, member in enumerate(members(archive)):
                if count == MAX_ENTRIES:
                    raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
                yield member
    except DAMAGE as error:
        raise ValueError(f"an archive cannot be read ({error})") from None


def _weight(member: tarfile.TarInfo) -> int:
    """Count a header as several if it has long names, attributes or holes."""
    texts = member.name, member.linkname, *member.pax_headers, *member.pax_headers.values()
    return 1 + (sum(len(text) + 50 for text in texts) + 100 * len(member.sparse or ())) // 1000


class LayerIndexes:
    """Keeps the headers of the layers that were read last. Most builds start from one of a few images, and reading
    their headers means decompressing all of them."""

    def __init__(self) -> None:
        self._kept: dict[Path, tuple[int, list[tarfile.TarInfo]]] = {}  # each with its weight, the oldest first
        self._lock = threading.Lock()

    def of(self, blob: Path) -> list[tarfile.TarInfo]:
        if not (found := self._kept.get(blob)):
            headers = [*_headers(blob)]
            found = 1 + sum(map(_weight, headers)), headers
        with self._lock:
            self._kept.pop(blob, None)
            if found[0] <= _MAX_INDEXED:
                self._kept[blob] = found
            excess = sum(weight for weight, _ in self._kept.values()) - _MAX_INDEXED
            while excess > 0:
                excess -= self._kept.pop(next(iter(self._kept)))[0]
        return found[1]


class View:
    def __init__(self) -> None:
        self.root = _new_folder()
        self.layers = 0

    def at(self, parts: Parts) -> Node | None:
        node: Node | None = self.root
        for name in parts:
            node = node.children.get(name) if node else None
        return node

    def resolve(self, path: str, start: Parts = ()) -> Parts:
        """Follow a path's links, as a process in the image would. The path need not exist."""
        done = () if path.startswith("/") else start
        left = path.split("/")[::-1]
        links = 0
        while left:
            if (name := left.pop()) in ("", ".", ".."):
                done = done[:-1] if name == ".." else done
            elif (node := self.at((*done, name))) and node.member.issym():
                if (links := links + 1) > _MAX_LINKS:
                    raise ValueError(f"the links in {path[:200]!r} go round in a circle")
                done = () if node.member.linkname.startswith("/") else done
                left += node.member.linkname.split("/")[::-1]
            else:
                done = (*done, name)
        return done

    def find(self, path: str) -> Node | None:
        return self.at(self.resolve(path))

    def linked(self, path: str) -> Node | None:
        """Return what a hard link to `path` names. That can be a symbolic link, but no folder."""
        folder, _, name = os.path.normpath("/" + path).rpartition("/")
        node = self.at((*self.resolve(folder), name))
        return node if node and not node.member.isdir() else None

    def matching(self, pattern: str, on_search: Callable[[int], None]) -> list[tuple[str, Node]]:
        """Return each match with its name. A wildcard stays within one part of the path.

        `on_search` gets the number of names in each folder before they are tried.
        """
        paths = [""]
        for part in filter(None, os.path.normpath("/" + pattern).split("/")):
            found = []
            for path in paths:
                folder = self.find(path)
                names = folder.children if folder else {}
                if not re.search(r"[*?[]", part):
                    names = {part: names[part]} if part in names else {}
                on_search(len(names) + 1)
                wild = part.replace("[^", "[!")
                found += [f"{path}/{name}" for name in sorted(names) if name == part or fnmatch.fnmatchcase(name, wild)]
                if len(found) > _MAX_MATCHES:  # links that lead back make them multiply
                    raise ValueError(f"{pattern[:200]!r} matches more than the limit of {_MAX_MATCHES:,} paths")
            paths = found
        return [(path.rpartition("/")[2], node) for path in paths if (node := self.find(path))]

    def _add(self, member: tarfile.TarInfo, source: Path, *, is_layer: bool) -> None:
        path, _, name = os.path.normpath("/" + member.name).rpartition("/")
        folder = self.root
        for part in self.resolve(path):
            folder = folder.children.setdefault(part, _new_folder())
            folder.source = source
        if is_layer and name == OPAQUE:
            folder.children = {key: child for key, child in folder.children.items() if child.source == source}
        elif is_layer and name.startswith(WHITEOUT):
            folder.children.pop(name.removeprefix(WHITEOUT), None)
        elif member.islnk() and (target := self.linked(member.linkname)):
            folder.children[name], target.has_hard_links = target, True
        elif name and (member.isdir() or member.isreg() or member.issym() or member.isfifo()):
            old = folder.children.get(name)
            folder.children[name] = Node(member, source, children=old.children if old and member.isdir() else {})

    def add_archive(self, source: Path, indexes: LayerIndexes | None = None, *, is_layer: bool = True) -> None:
        for member in indexes.of(source) if indexes else _headers(source):
            self._add(member, source, is_layer=is_layer)
        self.layers += 1


def file_of(text: str, mode: int, spool: Path) -> Node:
    """Return a file with this text, which goes into `spool`."""
    size = spool.write_bytes(bytes(tarfile.BLOCKSIZE) + raw(text)) - tarfile.BLOCKSIZE
    return Node(entry("", mode=mode, size=size, mtime=int(time.time()), offset_data=tarfile.BLOCKSIZE), spool)


def digest_of(nodes: list[tuple[str, Node]]) -> str:
    """Hash a context's files, leaving out their times."""
    digest, first_names = hashlib.sha256(), dict[int, tuple[str, Parts]]()
    for name, top in nodes:
        for parts, node in ((), top), *top.below():
            about = name, parts, node.member.type, node.member.mode, node.member.linkname, node.sha256
            first_name = first_names.setdefault(id(node), (name, parts))
            digest.update(ascii((*about, node.details.to_json(), node.has_hard_links and first_name)).encode())
    return digest.hexdigest()


def _member(found: Entry) -> tarfile.TarInfo:
    member = entry("", _TYPES[found.kind], found.mode or 0, linkname=os.fsdecode(found.target))
    set_mtime(member, found.mtime_ns or 0)
    add_xattrs(member, found.details.xattrs)
    if member.isreg():
        member.sparse = found.details.extents  # type: ignore[assignment]
    return member


def read_context(spool: Path, maximum: int, stream: IO[bytes]) -> View:
    """Read a build's context from a tree stream. The files' contents go into `spool`."""
    view = View()
    items = tree_items(stream)
    size = 0
    folders = [view.root]

    def count(more: int) -> None:
        nonlocal size
        if (size := size + more) > maximum:
            message = f"the context is larger than {format_size(maximum)}; leave some out with .dockerignore"
            raise invalid(message, "too_large")

    with spool.open("wb") as file:
        file.write(bytes(tarfile.BLOCKSIZE))  # or it could look compressed
        for found in items:
            assert isinstance(found, Entry)
            node = Node(_member(found), spool, details=found.details)
            if found.kind == "file":
                node.member.offset_data = file.tell()
                contents = Contents(items, found.details.extents, count)
                file.writelines(contents)
                node.member.size, node.sha256 = contents.size, contents.sha256
            if found.details.link and not node.member.isdir() and (first := view.linked(found.details.link)):
                node, first.has_hard_links = first, True
            if found.depth and (found.kind != "other" or found.details.fifo):
                folders[found.depth - 1].children[os.fsdecode(found.name)] = node
                folders[found.depth :] = [node]
    return view
