"""Writes the layer of a COPY, an ADD or a WORKDIR. This needs no sandbox, since it works on an index of the layers'
headers. It blocks, and raises `ValueError`."""

import tarfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandyard.images.archives import DAMAGE, END, OPAQUE, WHITEOUT, Encoder, decompressed, entry, opener_for, renamed
from sandyard.images.members import extract, stored_data, stored_size
from sandyard.images.tar_reader import members
from sandyard.model.units import MIB, format_size
from sandyard.server.node.builds import modes
from sandyard.server.node.builds.steps import Copy
from sandyard.server.node.builds.views import Node, Parts, View


def owner_in(view: View, user: str) -> tuple[int, int]:
    def row(table: str, name: str) -> list[str]:
        node = view.find(f"/etc/{table}")
        text = node.read(MIB).decode(errors="replace") if node else ""
        for fields in (line.split(":") for line in text.splitlines()):
            if fields[0] == name and len(fields) > 3:
                return fields
        raise ValueError(f"{name[:80]!r} is not in the image's /etc/{table}")

    name, _, group = user.partition(":")
    uid, gid = (name, name) if name.isdigit() else ("0", "0") if name == "root" else row("passwd", name)[2:4]
    return int(uid), int(group if group.isdigit() else row("group", group)[2] if group else gid)


def _check_name(name: str) -> None:
    if name.startswith(WHITEOUT):
        raise ValueError(f"a layer cannot hold a name that starts with {WHITEOUT}")


@dataclass(frozen=True)
class Source:
    name: str
    node: Node
    unpacks: bool = False  # if it is an archive


class Layer:
    def __init__(self, below: View, owner: str | None = None, mode: str | None = None) -> None:
        self._below, self._mode = below, mode
        self._owner = dict(zip(("uid", "gid"), owner_in(below, owner), strict=True)) if owner else {}
        self.entries: dict[Parts, tuple[tarfile.TarInfo, Node | None]] = {}

    def folder(self, parts: Parts) -> None:
        """Add a folder and its parents. Those that exist stay as they are."""
        for each in (parts[: depth + 1] for depth in range(len(parts))):
            if each not in self.entries:
                new = entry("", tarfile.DIRTYPE, 0o755, mtime=int(time.time()), **self._owner)
                old = self._below.at(each)
                self.entries[each] = renamed(old.member if old else new, "/".join(each)), None
            if not self.entries[each][0].isdir():
                raise ValueError(f"/{'/'.join(each)} is a file, where a folder is needed")

    def put(self, parts: Parts, node: Node) -> None:
        _check_name(parts[-1])
        if (old := self._below.at(parts)) and old.member.isdir() != node.member.isdir():
            raise ValueError(f"/{'/'.join(parts)} would change between being a file and a folder")
        changes: dict[str, Any] = dict(self._owner)
        if self._mode is not None and not node.member.issym():
            changes["mode"] = modes.changed(node.member.mode, self._mode, is_folder=node.member.isdir())
        self.folder(parts[:-1])
        self.entries[parts] = renamed(node.member, "/".join(parts), **changes), node

    def merge(self, folder: Parts, source: Node) -> None:
        self.folder(folder)
        targets: dict[Parts, Parts] = {(): folder}
        for parts, node in source.below():
            target = (*targets[parts[:-1]], parts[-1])
            if node.member.isdir():
                target = targets[parts] = self._below.resolve(parts[-1], targets[parts[:-1]])
            if target:
                self.put(target, node)

    def cover(self, parts: Parts, node: Node, prefix: str = "") -> None:
        """Put a node at a path in place of all that is there, as a mount does."""
        self.folder(parts[:-1])
        if parts in self.entries:
            self.entries = {key: kept for key, kept in self.entries.items() if key[: len(parts)] != parts}
        for place, each in ((parts, node), *node.below(parts)):
            _check_name("".join(place[-1:]))
            self.entries[place] = renamed(each.member, prefix + "/".join(place) if place else "."), each
        if parts and node.member.isdir():
            self.entries[*parts, OPAQUE] = entry("/".join((*parts, OPAQUE)), mode=0), None

    def write(self, path: Path, maximum: int) -> None:
        """Write the layer. Files go in the order of their source, which may be compressed."""
        ordered = sorted(self.entries.items(), key=lambda item: [name.replace(OPAQUE, "") for name in item[0]])
        folders = [member for _, (member, node) in ordered if member.isdir() or not node]  # each with its opaque mark
        files = [(node, member) for member, node in self.entries.values() if node and not member.isdir()]
        files.sort(key=lambda pair: (str(pair[0].source), pair[0].member.offset_data))
        if sum(stored_size(member) for _, member in files) > maximum:
            raise ValueError(f"it is larger than the {format_size(maximum)} that the images' store has room for")
        encoder, first = Encoder(), dict[int, str]()
        with path.open("wb") as layer, ExitStack() as closers:
            for member in folders:
                layer.writelines(encoder.encode(member))
            sources = {node.source for node, _ in files if node.source}
            streams = {source: closers.enter_context(decompressed(source)) for source in sources}
            for node, member in files:
                assert node.source
                if (name := first.setdefault(id(node), member.name)) == member.name or not node.has_hard_links:
                    layer.writelines(encoder.encode(member, stored_data(node.member, streams[node.source])))
                else:
                    layer.writelines(encoder.encode(renamed(member, member.name, kind=tarfile.LNKTYPE, linkname=name)))
            layer.write(END)


def _unpacked(node: Node, scratch: Callable[[], Path]) -> Node | None:
    """Return the contents of a tar archive, or None for any other file."""
    start = node.read(512)
    if not (node.source and (opener_for(start) or start[257:262] == b"ustar")):
        return None
    path = scratch()
    with node.source.open("rb") as source, path.open("wb") as copy:
        extract(node.member, source, copy)
    is_archive = False
    with suppress(OSError, *DAMAGE), decompressed(path) as archive:
        is_archive = any(members(archive))
    if not is_archive:
        return None
    view = View()
    view.add_archive(path, is_layer=False)
    return view.root


def write_folder(folder: Node, path: Path, maximum: int) -> None:
    """Write a plain archive, whose first entry is the folder itself."""
    layer = Layer(View())
    layer.cover((), folder, "./")
    layer.write(path, maximum)


def write_layer(
    copy: Copy, sources: list[Source], below: View, scratch: Callable[[], Path], maximum: int
) -> Path | None:
    """Write the layer and return its path, or return None if it would change nothing."""
    if copy.sources and not sources:  # its wildcards match nothing
        return None
    layer, target = Layer(below, copy.owner, copy.mode), below.resolve(copy.destination)
    old = below.at(target)
    is_folder = copy.destination.endswith("/") or bool(old and old.member.isdir())
    nodes = [(each.name, (each.unpacks and _unpacked(each.node, scratch)) or each.node) for each in sources]
    if len(nodes) > 1 and not (is_folder or nodes[0][1].member.isdir()):
        raise ValueError("with several sources, the destination must be a folder, and end with /")
    if not nodes:
        layer.folder(target)
        if old:
            return None
    for name, node in nodes:
        if node.member.isdir():
            layer.merge(target, node)
        else:
            layer.put((*target, name) if is_folder or len(nodes) > 1 else target, node)
    path = scratch()
    layer.write(path, maximum)
    return path
