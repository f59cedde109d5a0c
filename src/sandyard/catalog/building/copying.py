"""Writes the layer of a COPY, an ADD or a WORKDIR. It blocks, and raises `ValueError`."""

import tarfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandyard.catalog.building.views import Node, Parts, View
from sandyard.images.archives import DAMAGE, END, WHITEOUT, append, decompressed, entry, members, open_tar, renamed
from sandyard.model.units import MIB, format_size

_COMPRESSED = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh"


def owner_in(view: View, user: str) -> tuple[int, int]:
    def row(table: str, name: str) -> list[str]:
        text = node.read(MIB).decode(errors="replace") if (node := view.find(f"/etc/{table}")) else ""
        for fields in (line.split(":") for line in text.splitlines()):
            if fields[0] == name and len(fields) > 3:
                return fields
        raise ValueError(f"{name[:80]!r} is not in the image's /etc/{table}")

    name, _, group = user.partition(":")
    uid, gid = (name, name) if name.isdigit() else ("0", "0") if name == "root" else row("passwd", name)[2:4]
    return int(uid), int(group if group.isdigit() else row("group", group)[2] if group else gid)


@dataclass(frozen=True)
class Copy:
    """With no `sources`, it only makes the folder."""

    sources: list[tuple[str, Node]]
    destination: str  # absolute; a slash at its end makes it a folder
    owner: str | None = None
    mode: int | None = None
    unpacks: bool = False


class _Layer:
    def __init__(self, below: View, copy: Copy) -> None:
        self._below, self._mode = below, copy.mode
        self._owner = dict(zip(("uid", "gid"), owner_in(below, copy.owner), strict=True)) if copy.owner else {}
        self.entries: dict[Parts, tuple[tarfile.TarInfo, Node | None]] = {}

    def folder(self, parts: Parts) -> None:
        """Those that are there already stay as they are."""
        for each in (parts[: depth + 1] for depth in range(len(parts))):
            if each not in self.entries:
                new = entry("", tarfile.DIRTYPE, 0o755, mtime=int(time.time()), **self._owner)
                self.entries[each] = renamed(old.member if (old := self._below.at(each)) else new, "/".join(each)), None
            if not self.entries[each][0].isdir():
                raise ValueError(f"/{'/'.join(each)} is a file, where a folder is needed")

    def put(self, parts: Parts, node: Node) -> None:
        if parts[-1].startswith(WHITEOUT):
            raise ValueError(f"a layer cannot hold a name that starts with {WHITEOUT}")
        if (old := self._below.at(parts)) and old.member.isdir() != node.member.isdir():
            raise ValueError(f"/{'/'.join(parts)} would change between being a file and a folder")
        changes: dict[str, Any] = self._owner | (
            {} if self._mode is None or node.member.issym() else {"mode": self._mode}
        )
        self.folder(parts[:-1])
        self.entries[parts] = renamed(node.member, "/".join(parts), **changes), node

    def merge(self, folder: Parts, source: Node) -> None:
        self.folder(folder)
        places: dict[Parts, Parts] = {(): folder}
        for parts, node in source.below():
            place = (*places[parts[:-1]], parts[-1])
            if node.member.isdir():
                place = places[parts] = self._below.resolve(parts[-1], places[parts[:-1]])
            if place:
                self.put(place, node)

    def write(self, path: Path, most: int) -> None:
        """Files go in the order of their source, which may be compressed."""
        files = [(node, member) for member, node in self.entries.values() if node and member.isreg()]
        files.sort(key=lambda pair: (str(pair[0].source), pair[0].member.offset_data))
        if sum(member.size for _, member in files) > most:
            raise ValueError(f"it is larger than the {format_size(most)} that the images' store has room for")
        first: dict[int, str] = {}
        with path.open("wb") as layer, ExitStack() as closers:
            for _, (member, _) in sorted(self.entries.items()):
                if not member.isreg():
                    append(layer, member)
            streams = {
                each: closers.enter_context(decompressed(each)) for each in {node.source for node, _ in files} if each
            }
            for node, member in files:
                assert node.source
                if node.sha256 or first.setdefault(id(node), member.name) == member.name:
                    streams[node.source].seek(node.member.offset_data)
                    append(layer, member, streams[node.source])
                else:
                    append(layer, renamed(member, member.name, kind=tarfile.LNKTYPE, size=0, linkname=first[id(node)]))
            layer.write(END)


def _unpacked(node: Node, scratch: Callable[[], Path]) -> Node | None:
    """If it is a tar archive."""
    start = node.read(512)
    if not (node.source and (start.startswith(_COMPRESSED) or start[257:262] == b"ustar")):
        return None
    with node.source.open("rb") as source, (path := scratch()).open("wb") as copy:
        source.seek(node.member.offset_data)
        for left in range(node.member.size, 0, -MIB):
            copy.write(source.read(min(left, MIB)))
    is_archive = False
    with suppress(OSError, *DAMAGE), decompressed(path) as stream, open_tar(stream) as archive:
        is_archive = any(members(archive))
    if not is_archive:
        return None
    (view := View()).add_archive(path, is_layer=False)
    return view.root


def write_layer(copy: Copy, below: View, scratch: Callable[[], Path], most: int) -> Path | None:
    """None if it would change nothing."""
    layer, place = _Layer(below, copy), below.resolve(copy.destination)
    is_folder = copy.destination.endswith("/") or bool((old := below.at(place)) and old.member.isdir())
    if len(copy.sources) > 1 and not is_folder:
        raise ValueError("with several sources, the destination must be a folder, and end with /")
    if not copy.sources:
        layer.folder(place)
        if below.at(place):
            return None
    for name, source in copy.sources:
        node = (copy.unpacks and _unpacked(source, scratch)) or source
        if node.member.isdir():
            layer.merge(place, node)
        else:
            layer.put((*place, name) if is_folder else place, node)
    layer.write(path := scratch(), most)
    return path
