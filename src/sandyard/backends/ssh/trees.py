"""Has trees of files made on the remote machine, from streams of changes to native/launcher/tree_steps.c."""

import errno
import math
import os
import posixpath
import secrets
import struct
import tarfile
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import closing
from pathlib import Path

from sandyard.backends.local.facts import Facts
from sandyard.backends.local.ids import RANGE, IdMode
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.layers import TRASH
from sandyard.backends.local.plan import Plan, cleanup_plan, owner_plan
from sandyard.backends.ssh import launcher
from sandyard.backends.ssh.link import Link
from sandyard.concurrency import produce
from sandyard.images.archives import OPAQUE, WHITEOUT, XATTR, decompressed, members, open_tar
from sandyard.images.unpack import MOST_ENTRIES, PARTIAL, BadLayerError

_CHANGE = struct.Struct("<IIIIqQII")
_NOBODY, _MOST_DEPTH, _MOST_ATTRIBUTE, _PIECE = 65534, 255, 1 << 16, 1 << 20

Changes = Generator[bytes]


class Tree:
    """Encodes changes. `first_id` is the ID of a sandbox's root there, or None where there is one owner."""

    def __init__(self, first_id: int | None) -> None:
        self._first_id = first_id
        self._provided = {"/"}

    def _id(self, number: int) -> int:
        return 0 if self._first_id is None else self._first_id + (number if 0 <= number < RANGE else _NOBODY)

    def change(
        self,
        kind: str,
        path: str,
        *,
        mode: int = 0o755,
        owner: tuple[int, int] = (0, 0),
        mtime: float = 0,
        target: str = "",
        size: int = 0,
    ) -> bytes:
        """With the folders above it, where they may be missing. `size` bytes must follow."""
        name, other, before = os.fsencode(path), os.fsencode(target), b""
        if b"\0" in name + other:
            raise BadLayerError("a name has a NUL in it")
        if kind in "dflqh" and (parent := posixpath.dirname(path)) not in self._provided:
            self._provided.add(parent)
            before = self.change("p", parent)
        seconds = int(min(max(mtime, 0), 1 << 40)) if math.isfinite(mtime) else 0
        fields = ord(kind), mode & 0o7777, *map(self._id, owner), seconds, size, len(name), len(other)
        return before + _CHANGE.pack(*fields) + name + other

    def file(self, path: str, data: bytes) -> bytes:
        return self.change("f", path, mode=0o644, size=len(data)) + data

    def attribute(self, path: str, name: str, value: bytes) -> bytes:
        return self.change("x", path, target=name, size=len(value)) + value


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _entries(blob: Path, most_bytes: int) -> Iterator[tuple[str, tarfile.TarInfo, tarfile.TarFile]]:
    with decompressed(blob) as stream, open_tar(stream) as archive:
        for count, member in enumerate(members(archive)):
            if count == MOST_ENTRIES:
                raise BadLayerError(f"it has more than {MOST_ENTRIES:,} entries")
            if (most_bytes := most_bytes - member.size) < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if (path := _absolute(member.name)).count("/") > _MOST_DEPTH:
                raise BadLayerError(f"folders are nested more than {_MOST_DEPTH} deep")
            if path != "/" and f"/{WHITEOUT}" not in posixpath.dirname(path):
                yield path, member, archive


def _removals(tree: Tree, blob: Path, most_bytes: int) -> Changes:
    """A whiteout hides only what lies below its layer, so all of them come first. So do the layer's folders, since
    one may take the place of a link, which a whiteout in it must not follow."""
    for path, member, _ in _entries(blob, most_bytes):
        folder, name = posixpath.split(path)
        if name == OPAQUE:
            yield tree.change("p", folder) + tree.change("e", folder)
        elif name.startswith(WHITEOUT):
            if (hidden := name.removeprefix(WHITEOUT)) in ("", ".", ".."):
                raise BadLayerError(f"{member.name[:200]!r} is a whiteout of nothing")
            yield tree.change("r", posixpath.join(folder, hidden))
        elif member.isdir():
            yield tree.change("p", folder) + tree.change("d", path)


def _addition(tree: Tree, path: str, member: tarfile.TarInfo, archive: tarfile.TarFile) -> Changes:
    if member.islnk():
        if (source := _absolute(member.linkname)) != path:
            yield tree.change("h", path, target=source)
        return
    kind = "d" if member.isdir() else "l" if member.issym() else "q" if member.isfifo() else "f"
    owner, left = (member.uid, member.gid), member.size if kind == "f" else 0
    yield tree.change(kind, path, mode=member.mode, owner=owner, mtime=member.mtime, target=member.linkname, size=left)
    contents = archive.extractfile(member) if left else None
    while left:
        if not (contents and (data := contents.read(min(left, _PIECE)))):
            raise BadLayerError(f"{member.name[:200]!r} is cut short")
        left -= len(data)
        yield data
    for key, value in member.pax_headers.items():
        wanted = key.startswith(f"{XATTR}user.") and not key.startswith(f"{XATTR}user.overlay.")
        if wanted and len(data := os.fsencode(value)) <= _MOST_ATTRIBUTE and len(key) < 255:
            yield tree.attribute(path, key.removeprefix(XATTR), data)


def layer_changes(blob: Path, first_id: int | None, most_bytes: int, *, is_first: bool) -> Changes:
    """Raises `BadLayerError`, and what reading a damaged archive raises."""
    if not is_first:
        yield from _removals(Tree(first_id), blob, most_bytes)
    tree, times = Tree(first_id), {}
    for path, member, archive in _entries(blob, most_bytes):
        if not (posixpath.basename(path).startswith(WHITEOUT) or member.ischr() or member.isblk()):
            yield from _addition(tree, path, member, archive)
            if member.isdir():
                times[path] = member.mtime
    yield from (tree.change("t", path, mtime=mtime) for path, mtime in times.items())


async def make(link: Link, mode: IdMode, facts: Facts, path: Path, changes: Changes, below: str | None = None) -> None:
    """It appears whole or not at all. It starts as hard links to all in its neighbour `below`."""

    def ended() -> Changes:
        yield from changes
        yield Tree(None).change(".", "")

    plan, partial = owner_plan(mode, facts), f"{path.name}{PARTIAL}-{secrets.token_hex(8)}"
    plan.first("mkdir", path.parent)
    plan.first("chdir", path.parent)
    plan.after("unpack", partial, path.name, *filter(None, [below]))
    plan.after("remove", partial)
    try:
        with closing(changes):
            await launcher.run(link, plan, produce(ended()))
    except LaunchError:
        if not await launcher.show(link, [path]):  # a server that was faster may have tidied our half away
            raise


def _former(name: str) -> str:
    """Its name before it was put out of sight."""
    return name.removeprefix(TRASH).partition("-")[2] if name.startswith(TRASH) else name


async def keep_only(
    link: Link, mode: IdMode, facts: Facts, folder: Path, wanted: set[str], in_use: Callable[[], Awaitable[set[Path]]]
) -> None:
    """Half of one that is wanted may be another server's work, and stays until the whole is there.

    A tree is first put out of sight, so that half of it is never taken for a whole one, and only then is it asked
    again who uses it. A sandbox says that before it mounts anything, so it either keeps its files or does not start."""

    async def used() -> set[str]:
        return {path.name for path in await in_use() if path.parent == folder}

    wanted, names = wanted | await used(), set(await launcher.names_in(link, folder))
    halves = {name for name in names if PARTIAL in name and name.partition(PARTIAL)[0] in wanted - names}
    unwanted = sorted(names - wanted - halves)
    for start in range(0, len(unwanted), 1000):
        trash = {name: f"{TRASH}{secrets.token_hex(8)}-{_former(name)}" for name in unwanted[start : start + 1000]}
        (plan := Plan()).first("chdir", folder)
        for name, new_name in trash.items():
            plan.first("?rename", name, new_name)
        await launcher.run(link, plan)
        needed = await used()
        plan = cleanup_plan(mode, [], [name for name in trash.values() if _former(name) not in needed], facts)
        plan.first("chdir", folder)
        await launcher.run(link, plan)
