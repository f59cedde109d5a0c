"""Gives a RUN its mounts as one more layer of its image, and takes them out of the layer that it leaves.

That works on every backend that runs builds, and for any target, a single file too. All of it blocks, and raises
`ValueError`.
"""

import os
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from sandyard.images.archives import END, OPAQUE, WHITEOUT, Encoder, entry, padding, renamed
from sandyard.images.members import stored_data, stored_size
from sandyard.images.tar_reader import members
from sandyard.model.mounts import is_within
from sandyard.server.node.builds.copying import Layer
from sandyard.server.node.builds.mounts import Mount
from sandyard.server.node.builds.views import Node, Parts, View


def _parts(path: str) -> Parts:
    return tuple(part for part in posixpath.normpath("/" + path).split("/") if part)


def placed(mounts: Sequence[Mount], below: View) -> list[Mount]:
    """Return the mounts, outer ones first, with the image's links in their targets followed."""
    targets: dict[str, str] = {}
    for stated in sorted({mount.target for mount in mounts if mount.target}, key=len):
        if outer := next((each for each in reversed(targets) if is_within(stated, each)), None):
            targets[stated] = targets[outer] + stated.removeprefix(outer)
        elif parts := below.resolve(stated):
            targets[stated] = "/" + "/".join(parts)
        else:
            raise ValueError(f"the mount's target {stated[:200]} is a link to /; mount at another path")
    moved = (replace(mount, target=targets.get(mount.target, "")) for mount in mounts)
    return sorted(moved, key=lambda mount: len(mount.target))


def folder_for(mount: Mount, seed: Node | None, now: int) -> Node:
    """Return what a cache or a tmpfs starts as."""
    if seed and not seed.member.isdir():
        raise ValueError(f"a cache starts from a folder, and {mount.source[:200]!r} is a file")
    return seed or Node(entry("", tarfile.DIRTYPE, mount.mode, uid=mount.uid, gid=mount.gid, mtime=now))


def write_mounts(contents: Sequence[tuple[str, Node]], below: View, path: Path, maximum: int) -> None:
    """Write a layer that has each node at its target, in place of whatever is there."""
    layer = Layer(below)
    for target, node in contents:
        layer.cover(_parts(target), node)
    layer.write(path, maximum)


def _copy_range(source: IO[bytes], sink: IO[bytes], start: int, end: int) -> None:
    while start < end:
        if not (piece := os.pread(source.fileno(), min(end - start, 1 << 20), start)):
            raise EOFError("the step's layer is cut short")
        start += sink.write(piece)


def _affected(member: tarfile.TarInfo) -> Parts:
    """Return the path that a member writes, deletes or empties."""
    parts = _parts(member.name)
    if parts and parts[-1].startswith(WHITEOUT):
        return parts[:-1] if parts[-1] == OPAQUE else (*parts[:-1], parts[-1].removeprefix(WHITEOUT))
    return parts


def _ancestors(parts: Parts) -> Iterator[Parts]:
    return (parts[:depth] for depth in range(1, len(parts) + 1))


def strip_mounts(captured: Path, targets: Sequence[str], below: View, path: Path) -> None:
    """Copy a layer without what is at the targets, and without the folders that were made only to lead to those."""
    covered = {_parts(target) for target in targets}
    stubs = {each for target in covered for each in _ancestors(target[:-1]) if not below.at(each)}
    dropped: dict[Parts, tarfile.TarInfo] = {}
    moved: dict[Parts, str] = {}  # the name that a dropped file lives on under, through a hard link
    waiting: dict[Parts, tarfile.TarInfo] = {}  # stubs, until something is found in them
    encoder = Encoder()
    with captured.open("rb") as source, captured.open("rb") as data, path.open("wb") as layer:
        for member in members(source):
            parts = _affected(member)
            if not covered.isdisjoint(_ancestors(parts)):
                dropped[_parts(member.name)] = member
                continue
            if parts in stubs and member.isdir():
                waiting[parts] = member
                continue
            for stub in (waiting.pop(each) for each in _ancestors(parts) if each in waiting):
                _copy_range(source, layer, stub.offset, stub.offset_data)
            if member.islnk() and (first := _parts(member.linkname)) in dropped:
                if (name := moved.setdefault(first, member.name)) == member.name:
                    layer.writelines(encoder.encode(renamed(dropped[first], name), stored_data(dropped[first], data)))
                else:
                    layer.writelines(encoder.encode(renamed(member, member.name, linkname=name)))
            else:
                size = stored_size(member)
                _copy_range(source, layer, member.offset, member.offset_data + size + len(padding(size)))
        layer.write(END)
