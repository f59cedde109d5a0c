"""The files of an image or of a build's context, as a tree in memory. Nothing is unpacked on the host.

All of this blocks, and raises `ValueError` for a path that leads nowhere.
"""

import fnmatch
import hashlib
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from sandyard.catalog.versions import tree_items
from sandyard.images.archives import DAMAGE, OPAQUE, WHITEOUT, decompressed, entry, members, open_tar
from sandyard.model.errors import invalid
from sandyard.model.tree import MAX_DEPTH, MAX_ENTRIES, Entry, FileEnd
from sandyard.model.units import format_size

Parts = tuple[str, ...]

_MOST_LINKS = 40


@dataclass
class Node:
    """A file's contents lie in `source`, at its member's `offset_data`."""

    member: tarfile.TarInfo
    source: Path | None = None
    sha256: str = ""
    children: dict[str, "Node"] = field(default_factory=dict)

    def read(self, most: int) -> bytes:
        if not (self.source and self.member.isreg()):
            return b""
        with decompressed(self.source) as stream:
            stream.seek(self.member.offset_data)
            return stream.read(min(self.member.size, most))

    def below(self, parts: Parts = ()) -> Iterator[tuple[Parts, "Node"]]:
        if len(parts) > MAX_DEPTH:
            raise ValueError(f"folders are nested more than {MAX_DEPTH} deep")
        for name, child in sorted(self.children.items()):
            yield (*parts, name), child
            yield from child.below((*parts, name))


def _new_folder() -> Node:
    return Node(entry("", tarfile.DIRTYPE, 0o755))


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
        """Follows its links, as a process in the image would. It need not exist."""
        done, left, links = () if path.startswith("/") else start, path.split("/")[::-1], 0
        while left:
            if (name := left.pop()) in ("", ".", ".."):
                done = done[:-1] if name == ".." else done
            elif (node := self.at((*done, name))) and node.member.issym():
                if (links := links + 1) > _MOST_LINKS:
                    raise ValueError(f"the links in {path[:200]!r} go round in a circle")
                done = () if node.member.linkname.startswith("/") else done
                left += node.member.linkname.split("/")[::-1]
            else:
                done = (*done, name)
        return done

    def find(self, path: str) -> Node | None:
        return self.at(self.resolve(path))

    def matching(self, pattern: str) -> list[tuple[str, Node]]:
        """Each with its own name. A wildcard stays within one part of the path."""
        paths = [""]
        for part in filter(None, os.path.normpath("/" + pattern).split("/")):
            found = []
            for path in paths:
                names = folder.children if (folder := self.find(path)) else {}
                wild = part.replace("[^", "[!")
                found += [f"{path}/{name}" for name in sorted(names) if name == part or fnmatch.fnmatchcase(name, wild)]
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
        elif member.islnk() and (target := self.find(member.linkname)) and target.member.isreg():
            folder.children[name] = target
        elif member.issparse():
            raise ValueError(f"{member.name[:200]!r} is stored as a sparse file, which cannot be copied")
        elif name and (member.isdir() or member.isreg() or member.issym() or member.isfifo()):
            old = folder.children.get(name)
            folder.children[name] = Node(member, source, children=old.children if old and member.isdir() else {})

    def add_archive(self, source: Path, *, is_layer: bool = True) -> None:
        try:
            with decompressed(source) as stream, open_tar(stream) as archive:
                for count, member in enumerate(members(archive)):
                    if count == MAX_ENTRIES:
                        raise ValueError(f"it has more than {MAX_ENTRIES:,} entries")
                    self._add(member, source, is_layer=is_layer)
        except DAMAGE as error:
            raise ValueError(f"an archive cannot be read ({error})") from None
        self.layers += 1


def digest_of(nodes: list[tuple[str, Node]]) -> str:
    """Of a context's files, whatever their times."""
    digest = hashlib.sha256()
    for name, top in nodes:
        for parts, node in ((), top), *top.below():
            digest.update(
                ascii((name, parts, node.member.type, node.member.mode, node.member.linkname, node.sha256)).encode()
            )
    return digest.hexdigest()


def read_context(spool: Path, most: int, stream: IO[bytes]) -> View:
    """From a tree stream. The contents go into `spool`."""
    view, items = View(), tree_items(stream)
    folders = [view.root]
    with spool.open("wb") as file:
        file.write(bytes(tarfile.BLOCKSIZE))  # or it could look compressed
        for found in items:
            assert isinstance(found, Entry)
            kind = {"file": tarfile.REGTYPE, "symlink": tarfile.SYMTYPE}.get(found.kind, tarfile.DIRTYPE)
            about = {"mtime": max(found.mtime_ns or 0, 0) // 10**9, "linkname": os.fsdecode(found.target)}
            node = Node(entry("", kind, found.mode or 0, offset_data=file.tell(), **about), spool)
            if found.kind == "file":
                while isinstance(piece := next(items), bytes):
                    if file.tell() + file.write(piece) > most:
                        message = f"the context is larger than {format_size(most)}; leave some out with .dockerignore"
                        raise invalid(message, "too_large")
                assert isinstance(piece, FileEnd)
                node.member.size, node.sha256 = piece.size, piece.sha256
            if found.depth and found.kind != "other":
                folders[found.depth - 1].children[os.fsdecode(found.name)] = node
                folders[found.depth :] = [node]
    return view
