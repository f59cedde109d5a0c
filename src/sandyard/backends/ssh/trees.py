"""Makes trees of files on the remote machine, by streaming changes to native/launcher/tree_steps.c."""

import errno
import os
import posixpath
import secrets
import struct
import tarfile
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO

from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.layers import TRASH
from sandyard.backends.linux.plan import cleanup_plan, owner_plan
from sandyard.backends.linux.spec import Facts
from sandyard.backends.ssh import launcher
from sandyard.backends.ssh.link import Link
from sandyard.concurrency import produce
from sandyard.images.archives import OPAQUE, ROOT_XATTR, WHITEOUT, decompressed
from sandyard.images.members import (
    SAVED_ROOT,
    capabilities_of,
    escape_for_overlay,
    extents_of,
    mtime_of,
    stored_data,
    stored_size,
    xattrs_of,
)
from sandyard.images.owners import LOW_IDS, on_disk, xattrs_on_disk
from sandyard.images.tar_reader import members
from sandyard.images.unpack import MOST_ENTRIES, PARTIAL, BadLayerError
from sandyard.model.attributes import Xattrs, placed

_CHANGE = struct.Struct("<IIIIqqQQII")
_MAX_DEPTH, _MAX_ATTRIBUTE = 255, 1 << 16

_KINDS = {tarfile.DIRTYPE: "d", tarfile.SYMTYPE: "l", tarfile.FIFOTYPE: "q"}
Changes = Generator[bytes]


class Tree:
    """Encodes changes. `first_id` is the ID of a sandbox's root there, or None where there is one owner."""

    def __init__(self, first_id: int | None, id_count: int = LOW_IDS) -> None:
        self._first_id, self._id_count = first_id, id_count
        self._provided = {"/"}
        self.is_saved = False  # Sandyard wrote the layer, so an attribute that cannot be set is a failure

    def _id(self, number: int) -> int:
        return 0 if self._first_id is None else on_disk(number, self._first_id, self._id_count)

    def change(
        self,
        kind: str,
        path: str,
        *,
        mode: int = 0o755,
        owner: tuple[int, int] = (0, 0),
        mtime: int = 0,
        target: str = "",
        offset: int = 0,
        size: int = 0,
    ) -> bytes:
        """Encode a change, after any missing parent folders. `mtime` is in ns. `size` bytes must follow."""
        name = os.fsencode(path)
        other = os.fsencode(target)
        before = b""
        if b"\0" in name + other:
            raise BadLayerError("a name has a NUL in it")
        if kind in "dflqh" and (parent := posixpath.dirname(path)) not in self._provided:
            self._provided.add(parent)
            before = self.change("p", parent)
        if offset >> 63:
            raise BadLayerError(f"{path[:200]!r} is larger than any file can be")
        numbers = *map(self._id, owner), *divmod(mtime, 10**9), offset, size
        fields = ord(kind), mode & 0o7777, *numbers, len(name), len(other)
        return before + _CHANGE.pack(*fields) + name + other

    def file(self, path: str, data: bytes) -> bytes:
        return self.change("f", path, mode=0o644, size=len(data)) + data

    def attribute(self, path: str, name: str, value: bytes, *, required: bool = False) -> bytes:
        return self.change("X" if required else "x", path, target=name, size=len(value)) + value

    def attributes(self, path: str, xattrs: Xattrs) -> Changes:
        if self._first_id is not None:
            xattrs = xattrs_on_disk(xattrs, self._first_id, self._id_count)
        for name, value in escape_for_overlay(xattrs).items():
            if self.is_saved or (len(value) <= _MAX_ATTRIBUTE and len(name) <= 255):
                yield self.attribute(path, name, value, required=self.is_saved)


def _absolute(name: str) -> str:
    return posixpath.normpath("/" + name.lstrip("/"))


def _entries(blob: Path, max_bytes: int) -> Iterator[tuple[str, tarfile.TarInfo, IO[bytes]]]:
    with decompressed(blob) as archive:
        for count, member in enumerate(members(archive)):
            if count == MOST_ENTRIES:
                raise BadLayerError(f"it has more than {MOST_ENTRIES:,} entries")
            if (max_bytes := max_bytes - stored_size(member)) < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if (path := _absolute(member.name)).count("/") > _MAX_DEPTH:
                raise BadLayerError(f"folders are nested more than {_MAX_DEPTH} deep")
            is_saved_root = member.isdir() and SAVED_ROOT in member.pax_headers
            if (path != "/" or is_saved_root) and f"/{WHITEOUT}" not in posixpath.dirname(path):
                yield path, member, archive


def _removals(tree: Tree, blob: Path, max_bytes: int) -> Changes:
    """Yield a layer's whiteouts, which come first since they hide only what lies below it. So do its folders, since one
    may take the place of a link, which a whiteout in it must not follow."""
    for path, member, _ in _entries(blob, max_bytes):
        folder, name = posixpath.split(path)
        if name == OPAQUE:
            yield tree.change("p", folder) + tree.change("e", folder)
        elif name.startswith(WHITEOUT):
            if (hidden := name.removeprefix(WHITEOUT)) in ("", ".", ".."):
                raise BadLayerError(f"{member.name[:200]!r} is a whiteout of nothing")
            yield tree.change("r", posixpath.join(folder, hidden))
        elif member.isdir():
            yield tree.change("p", folder) + tree.change("d", path)


def _addition(tree: Tree, path: str, member: tarfile.TarInfo, archive: IO[bytes]) -> Changes:
    if member.islnk():
        if (source := _absolute(member.linkname)) != path:
            yield tree.change("h", path, target=source)
        return
    kind = _KINDS.get(member.type, "f")
    describe = partial(tree.change, mode=member.mode, owner=(member.uid, member.gid), mtime=mtime_of(member))
    data, xattrs = stored_data(member, archive), {} if member.issym() else xattrs_of(member)
    if kind == "f" and member.sparse is not None:
        yield describe("f", path, offset=member.size)
        for offset, piece in placed(data, extents_of(member)):
            yield tree.change("w", path, offset=offset, size=len(piece)) + piece
    else:
        yield describe(kind, path, target=member.linkname, size=stored_size(member))
        yield from data
    if kind == "d" and SAVED_ROOT in member.pax_headers:
        tree.is_saved = True
        is_usual = (member.mode, member.uid, member.gid, xattrs) == (0o755, 0, 0, {})
        yield tree.attribute(path, ROOT_XATTR, b"y", required=not is_usual)
    if xattrs or member.sparse is not None:
        yield from tree.attributes(path, xattrs)
        yield describe("m", path)  # a write changes the time, and an ACL the mode
    yield from tree.attributes(path, capabilities_of(member))  # last, since a write or a chown removes them


def layer_changes(blob: Path, first_id: int | None, id_count: int, max_bytes: int, *, is_first: bool) -> Changes:
    """Yield a layer's changes. This raises `BadLayerError`, and whatever reading a damaged archive raises."""
    if not is_first:
        yield from _removals(Tree(first_id), blob, max_bytes)
    tree, times = Tree(first_id, id_count), {}
    for path, member, archive in _entries(blob, max_bytes):
        if not (posixpath.basename(path).startswith(WHITEOUT) or member.ischr() or member.isblk()):
            yield from _addition(tree, path, member, archive)
            if member.isdir():
                times[path] = mtime_of(member)
    yield from (tree.change("t", path, mtime=mtime) for path, mtime in times.items())


async def make(link: Link, mode: IdMode, facts: Facts, path: Path, changes: Changes, below: str | None = None) -> None:
    """Make a tree atomically. It starts as hard links to everything in its neighbour `below`."""

    def ended() -> Changes:
        yield from changes
        yield Tree(None).change(".", "")

    plan, unfinished = owner_plan(mode, facts), f"{path.name}{PARTIAL}-{secrets.token_hex(8)}"
    plan.first(("mkdir", path.parent), ("chdir", path.parent))
    plan.after("unpack", unfinished, path.name, *filter(None, [below]))
    plan.after("remove", unfinished)
    try:
        with closing(changes):
            await launcher.run(link, plan, produce(ended()))
    except LaunchError:
        if not await launcher.show(link, [path]):  # a server that was faster may have tidied our half away
            raise


def _former(name: str) -> str:
    """Return a tree's name before it was moved to the trash."""
    return name.removeprefix(TRASH).partition("-")[2] if name.startswith(TRASH) else name


async def keep_only(
    link: Link, mode: IdMode, facts: Facts, folder: Path, wanted: set[str], in_use: Callable[[], Awaitable[set[Path]]]
) -> None:
    """Remove the unwanted trees. Half of a wanted one may be another server's work, and stays until it is whole.

    A tree is first moved to the trash, so that half of it is never taken for a whole one, and only then is it asked
    again who uses it. A sandbox says that before it mounts anything, so it either keeps its files or does not start."""

    async def used() -> set[str]:
        return {path.name for path in await in_use() if path.parent == folder}

    wanted, names = wanted | await used(), set(await launcher.names_in(link, folder))
    halves = {name for name in names if PARTIAL in name and name.partition(PARTIAL)[0] in wanted - names}
    unwanted = sorted(names - wanted - halves)
    for start in range(0, len(unwanted), 1000):
        trash = {name: f"{TRASH}{secrets.token_hex(8)}-{_former(name)}" for name in unwanted[start : start + 1000]}
        await launcher.ask(link, ("chdir", folder), *(("?rename", *pair) for pair in trash.items()))
        needed = await used()
        plan = cleanup_plan(mode, [], [name for name in trash.values() if _former(name) not in needed], facts)
        await launcher.run(link, plan.first(("chdir", folder)))
