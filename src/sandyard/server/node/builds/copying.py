"""Writes the layer of a COPY, an ADD or a WORKDIR. This needs no sandbox, since it works on an index of the layers'
headers. It blocks, and raises `ValueError`."""

import tarfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandyard.images.archives import DAMAGE, END, WHITEOUT, Encoder, decompressed, entry, opener_for, renamed
from sandyard.images.members import extract, stored_data, stored_size
from sandyard.images.tar_reader import members
from sandyard.model.units import MIB, format_size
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


@dataclass(frozen=True)
class Copy:
    """What one instruction copies. With no `sources`, it only makes the folder."""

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
        """Add a folder and its parents. Those that exist stay as they are."""
        for each in (parts[: depth + 1] for depth in range(len(parts))):
            if each not in self.entries:
                new = entry("", tarfile.DIRTYPE, 0o755, mtime=int(time.time()), **self._owner)
                old = self._below.at(each)
                self.entries[each] = renamed(old.member if old else new, "/".join(each)), None
            if not self.entries[each][0].isdir():
                raise ValueError(f"/{'/'.join(each)} is a file, where a folder is needed")

    def put(self, parts: Parts, node: Node) -> None:
        if parts[-1].startswith(WHITEOUT):
            raise ValueError(f"a layer cannot hold a name that starts with {WHITEOUT}")
        if (old := self._below.at(parts)) and old.member.isdir() != node.member.isdir():
            raise ValueError(f"/{'/'.join(parts)} would change between being a file and a folder")
        changes: dict[str, Any] = dict(self._owner)
        if self._mode is not None and not node.member.issym():
            changes["mode"] = self._mode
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

    def write(self, path: Path, maximum: int) -> None:
        """Write the layer. Files go in the order of their source, which may be compressed."""
        folders = [member for _, (member, _) in sorted(self.entries.items()) if member.isdir()]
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


def write_layer(copy: Copy, below: View, scratch: Callable[[], Path], maximum: int) -> Path | None:
    """Write the layer and return its path, or return None if it would change nothing."""
    layer, target = _Layer(below, copy), below.resolve(copy.destination)
    old = below.at(target)
    is_folder = copy.destination.endswith("/") or bool(old and old.member.isdir())
    if len(copy.sources) > 1 and not is_folder:
        raise ValueError("with several sources, the destination must be a folder, and end with /")
    if not copy.sources:
        layer.folder(target)
        if old:
            return None
    for name, source in copy.sources:
        node = (copy.unpacks and _unpacked(source, scratch)) or source
        if node.member.isdir():
            layer.merge(target, node)
        else:
            layer.put((*target, name) if is_folder else target, node)
    path = scratch()
    layer.write(path, maximum)
    return path
