"""Unpacks layers into folders that an overlay can stack. A program: `python -m sandyard.images.unpack JOB`.

It runs apart from the server so that it can be root in a user namespace, and be killed. The kernel is never given a
path with a link in it: links are followed here, as the sandbox would follow them, so nothing can lead outside.
"""

import ctypes
import errno
import json
import os
import resource
import shutil
import signal
import stat
import sys
import tarfile
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from sandyard.images.archives import DAMAGE, OPAQUE, OPAQUE_XATTR, ROOT_XATTR, WHITEOUT, decompressed
from sandyard.images.members import (
    SAVED_ROOT,
    capabilities_of,
    escape_for_overlay,
    extract,
    mtime_of,
    stored_size,
    xattrs_of,
)
from sandyard.images.owners import LOW_IDS, on_disk, xattrs_on_disk
from sandyard.images.tar_reader import members
from sandyard.model.attributes import ACLS, DEFAULT_ACL, Xattrs, read_xattrs

# A layer's folder holds FILES, and WHOLE if those stand in for all the layers below it too.
FILES, WHOLE, PARTIAL = "fs", "whole", ".partial"
MOST_STACKED = 64
MOST_ENTRIES = 2_000_000
_MOST_LINKS, _MOST_DEPTH = 40, 255
_BAD_LAYER_ERRNOS = errno.ENAMETOOLONG, errno.ENOENT, errno.EMLINK, errno.EFBIG

Parts = tuple[str, ...]

# What lies below a loose layer is not known. A plain archive is no layer, and has no whiteouts.
Kind = Literal["image", "loose", "plain"]


class BadLayerError(Exception):
    pass


class _NoWhiteoutsError(Exception):
    """The file system cannot hold whiteouts, as when it is an overlay itself."""


def stack(folder: Path, chain: list[str]) -> list[str]:
    """Return the layers to mount, top first."""
    layers = []
    for name in reversed(chain):
        layers.append(name)
        if (folder / name / WHOLE).exists():
            break
    return layers


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_folder(status: os.stat_result | None) -> bool:
    return status is not None and stat.S_ISDIR(status.st_mode)


@dataclass(frozen=True)
class Found:
    path: str
    status: os.stat_result


class View:
    """A merged view of folders, top first, as an overlay shows them. Every character device is a whiteout."""

    def __init__(self, roots: list[str]) -> None:
        self._sources: dict[Parts, list[str]] = {(): roots}

    def sources(self, folder: Parts) -> list[str]:
        if folder not in self._sources:
            found = []
            for parent in self.sources(folder[:-1]):
                if _is_folder(status := _lstat(path := f"{parent}/{folder[-1]}")):
                    found.append(path)
                elif status:
                    break
            self._sources[folder] = found
        return self._sources[folder]

    def find(self, parts: Parts) -> Found | None:
        for parent in self.sources(parts[:-1]):
            if status := _lstat(path := f"{parent}/{parts[-1]}"):
                return None if stat.S_ISCHR(status.st_mode) else Found(path, status)
        return None

    def children(self, folder: Parts) -> Iterator[tuple[Parts, Found]]:
        for name in {name for source in self.sources(folder) for name in os.listdir(source)}:
            if found := self.find((*folder, name)):
                yield (*folder, name), found


@dataclass
class _Folder:
    """The metadata that a folder gets last, since filling it would change its time and pass its default ACL on."""

    mtime: int = 0
    default_acl: bytes | None = None


def _split(name: str) -> Parts:
    return tuple(part for part in os.path.normpath("/" + name).split("/") if part)


class Layer:
    """A layer that is being unpacked above finished ones. `first_id` is None if all files have one owner."""

    def __init__(self, root: str, lower: list[str], first_id: int | None, kind: Kind, id_count: int) -> None:
        self._root, self._kind, self._id_count = root, kind, id_count
        self._below = View(lower)
        self._first_id = first_id
        self._folders: dict[Parts, _Folder] = {(): _Folder()}  # those that are there
        self._written: set[Parts] = set()
        self._is_saved = kind == "plain"  # whether Sandyard wrote the archive
        os.mkdir(root)
        self._clear_xattrs(root)  # the state folder may have a default ACL
        self._own(root, 0, 0)
        os.chmod(root, 0o755)

    def _path(self, parts: Parts) -> str:
        return "/".join([self._root, *parts])

    def _own(self, path: str, uid: int, gid: int) -> None:
        if self._first_id is not None:
            os.lchown(path, *(on_disk(number, self._first_id, self._id_count) for number in (uid, gid)))

    def _set_xattrs(self, parts: Parts, xattrs: Xattrs) -> None:
        """Set attributes. A failure is an error for what Sandyard saved, and otherwise ignored, as engines do."""
        for name, value in xattrs.items():
            try:
                os.setxattr(self._path(parts), name, value, follow_symlinks=False)
            except OSError as error:
                if name in ACLS and self._first_id is None and error.errno == errno.EINVAL:
                    why = "it names a user or a group, and sandboxes have only one here; see `sandyard doctor`"
                else:
                    why = f"the state folder's file system says: {error.strerror}"
                if self._is_saved:
                    raise BadLayerError(f"/{'/'.join(parts)[:200]} cannot get its attribute {name}: {why}") from None

    def _clear_xattrs(self, path: str) -> None:
        for name in read_xattrs(path).keys() - {OPAQUE_XATTR}:
            os.removexattr(path, name)

    def _describe_folder(self, parts: Parts, mode: int, mtime: int, xattrs: Xattrs) -> None:
        self._clear_xattrs(self._path(parts))
        self._folders[parts] = _Folder(mtime, xattrs.pop(DEFAULT_ACL, None))
        self._set_xattrs(parts, xattrs)
        os.chmod(self._path(parts), mode)

    def _copy_folder(self, parts: Parts, like: Found) -> None:
        os.lchown(self._path(parts), like.status.st_uid, like.status.st_gid)
        self._describe_folder(parts, stat.S_IMODE(like.status.st_mode), like.status.st_mtime_ns, read_xattrs(like.path))

    def _find(self, parts: Parts) -> Found | None:
        """Look a path up in this layer and then below. Its parents must be folders."""
        if status := _lstat(path := self._path(parts)):
            return None if stat.S_ISCHR(status.st_mode) else Found(path, status)
        return self._below.find(parts)

    def _resolve(self, parts: Parts) -> Parts:
        """Follow the links in a folder's path, and make every folder on the way in this layer."""
        if parts in self._folders:
            return parts
        done: Parts = ()
        left, links = list(reversed(parts)), 0
        while left:
            if (name := left.pop()) in ("", ".", ".."):
                done = done[:-1] if name == ".." else done
                continue
            found = None if (here := (*done, name)) in self._folders else self._find(here)
            if found and stat.S_ISLNK(found.status.st_mode):
                if (links := links + 1) > _MOST_LINKS:
                    raise BadLayerError("its links go round in a circle")
                target = os.readlink(found.path)
                done = () if target.startswith("/") else done
                left += reversed(target.split("/"))
            elif found and not _is_folder(found.status):
                raise BadLayerError(f"/{'/'.join(here)} is a file, where a folder is needed")
            else:
                done = here
                self._make_folder(here, found)
        return done

    def _make_folder(self, parts: Parts, like: Found | None) -> None:
        if parts in self._folders:
            return
        if len(parts) > _MOST_DEPTH:
            raise BadLayerError(f"folders are nested more than {_MOST_DEPTH} deep")
        replaces = self._remove(parts)
        os.mkdir(path := self._path(parts))
        if like and _is_folder(like.status):
            self._copy_folder(parts, like)
        else:
            self._own(path, 0, 0)
            os.chmod(path, 0o755)
            self._folders[parts] = _Folder()
        if replaces:
            self._empty(parts)

    def _remove(self, parts: Parts) -> bool:
        if not (status := _lstat(path := self._path(parts))):
            return False
        if _is_folder(status):
            shutil.rmtree(path)
            self._folders = {key: kept for key, kept in self._folders.items() if key[: len(parts)] != parts}
        else:
            os.unlink(path)
        return True

    def _hide(self, parts: Parts) -> None:
        """Hide what the layers below have at this path. What this layer has written stays."""
        if parts in self._written and parts in self._folders:
            self._empty(parts)
        elif parts not in self._written:
            self._remove(parts)
            if self._kind == "loose" or self._below.find(parts):
                try:
                    os.mknod(self._path(parts), stat.S_IFCHR, 0)
                except OSError as error:
                    raise _NoWhiteoutsError if error.errno in (errno.EPERM, errno.ENOTSUP) else error from None

    def _empty(self, folder: Parts) -> None:
        """Hide each name in a folder by a whiteout, since not every file system can mark a folder opaque."""
        names = {parts[-1] for parts, _ in self._below.children(folder)} | set(os.listdir(self._path(folder)))
        for name in names:
            self._hide((*folder, name))

    def take_over(self, lower: View, folder: Parts = ()) -> None:
        """Fill this layer with hard links to all that `lower` shows."""
        if not folder and (saved := next((root for root in lower.sources(()) if ROOT_XATTR in read_xattrs(root)), "")):
            self._copy_folder((), Found(saved, os.lstat(saved)))
        for parts, found in lower.children(folder):
            if _is_folder(found.status):
                self._make_folder(parts, found)
                self.take_over(lower, parts)
            else:
                os.link(found.path, self._path(parts), follow_symlinks=False)

    def add(self, member: tarfile.TarInfo, archive: IO[bytes]) -> None:
        given = _split(member.name)
        is_layer = self._kind != "plain"
        if not given and member.isdir() and (SAVED_ROOT in member.pax_headers or not is_layer):
            self._is_saved = True
            self._write((), member, archive)
        if not given or (is_layer and any(part.startswith(WHITEOUT) for part in given[:-1])):
            return
        folder, name = self._resolve(given[:-1]), given[-1]
        self._written.update(folder[: depth + 1] for depth in range(len(folder)))
        if name == OPAQUE and self._kind == "loose":
            os.setxattr(self._path(folder), OPAQUE_XATTR, b"y")
        elif name == OPAQUE and is_layer:
            self._empty(folder)
        elif name.startswith(WHITEOUT) and is_layer:
            if (hidden := name.removeprefix(WHITEOUT)) in ("", ".", ".."):
                raise BadLayerError("it is a whiteout of nothing")
            self._hide((*folder, hidden))
        elif not (member.ischr() or member.isblk()):  # a sandbox has its own /dev, and devices work nowhere else
            self._written.add((*folder, name))
            self._write((*folder, name), member, archive)

    def _write(self, parts: Parts, member: tarfile.TarInfo, archive: IO[bytes]) -> None:
        if member.islnk():
            self._link(parts, member.linkname)
            return
        path, mode, mtime = self._path(parts), member.mode & 0o7777, mtime_of(member)
        xattrs = xattrs_of(member)
        if self._kind != "plain":
            xattrs = escape_for_overlay(xattrs) | capabilities_of(member)
        if self._first_id is not None:
            xattrs = xattrs_on_disk(xattrs, self._first_id, self._id_count)
        if member.isdir():
            self._make_folder(parts, None)
            self._own(path, member.uid, member.gid)
            self._describe_folder(parts, mode, mtime, xattrs)
            if SAVED_ROOT in member.pax_headers and self._kind != "plain":
                is_usual = (mode, member.uid, member.gid, xattrs_of(member)) == (0o755, 0, 0, {})
                with suppress(BadLayerError) if is_usual else nullcontext():  # a usual root needs no mark
                    self._set_xattrs(parts, {ROOT_XATTR: b"y"})
            return
        self._remove(parts)
        if member.issym():
            os.symlink(member.linkname, path)
        elif member.isfifo():
            os.mkfifo(path)
        else:
            with open(path, "xb") as file:
                extract(member, archive, file)
        self._own(path, member.uid, member.gid)
        if not member.issym():
            self._set_xattrs(parts, xattrs)
            os.chmod(path, mode)
        os.utime(path, ns=(mtime, mtime), follow_symlinks=False)

    def _link(self, parts: Parts, target: str) -> None:
        named = _split(target)
        source = (*self._resolve(named[:-1]), *named[-1:])
        found = self._find(source) if named else None
        if not found or _is_folder(found.status) or source[: len(parts)] == parts != source:
            raise BadLayerError(f"it is a hard link to {target!r}, which is not a file in the image")
        if source != parts:
            self._remove(parts)
            os.link(found.path, self._path(parts), follow_symlinks=False)

    def finish(self) -> None:
        for parts, folder in self._folders.items():
            if folder.default_acl:
                self._set_xattrs(parts, {DEFAULT_ACL: folder.default_acl})
            os.utime(self._path(parts), ns=(folder.mtime, folder.mtime))


def _fill(layer: Layer, blob: Path, most_bytes: int) -> None:
    with decompressed(blob) as archive:
        for count, member in enumerate(members(archive)):
            if count == MOST_ENTRIES or (most_bytes := most_bytes - stored_size(member)) < 0:
                raise BadLayerError(f"it has more than {MOST_ENTRIES:,} entries, or is larger than the free disk")
            try:
                layer.add(member, archive)
            except (BadLayerError, OSError) as error:
                if isinstance(error, OSError) and error.errno not in _BAD_LAYER_ERRNOS:
                    raise
                raise BadLayerError(f"{member.name[:200]!r}: {getattr(error, 'strerror', error)}") from None
    layer.finish()


def unpack(
    folder: Path,
    chain: list[str],
    blob: Path,
    first_id: int | None,
    most_bytes: int,
    kind: Kind = "image",
    id_count: int = LOW_IDS,
) -> None:
    """Unpack the last layer of `chain`. Its folder appears only when it is complete and on disk."""
    lower = [str(folder / name / FILES) for name in stack(folder, chain[:-1]) if kind == "image"]
    partial = folder / (chain[-1] + PARTIAL)
    try:
        for whole in (False, True) if len(lower) < MOST_STACKED else (True,):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            partial.chmod(0o755)
            layer = Layer(str(partial / FILES), [] if whole else lower, first_id, kind, id_count)
            if whole:
                layer.take_over(View(lower))
                (partial / WHOLE).touch()
            with suppress(_NoWhiteoutsError):
                _fill(layer, blob, most_bytes)
                break
        else:
            raise BadLayerError("it deletes files, and the state folder's file system cannot hold that")
        descriptor = os.open(partial, os.O_RDONLY)
        ctypes.CDLL(None).syncfs(descriptor)
        os.close(descriptor)
        partial.rename(folder / chain[-1])
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def main(job: str) -> None:
    """Unpack the job's layers, and report a failure as one line of JSON on stdout."""
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # ends with the server, whose successor starts over
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    order = json.loads(job)
    folder, chain = Path(order["folder"]), order["chain"]
    for index, blob in enumerate(order["blobs"]):
        try:
            if not (folder / chain[index]).exists():
                path = Path(order["store"], blob)
                settings = {name: order[name] for name in ("first_id", "most_bytes", "kind", "id_count")}
                unpack(folder, chain[: index + 1], path, **settings)
        except (BadLayerError, OSError, *DAMAGE) as error:
            print(json.dumps({"layer": index, "errno": getattr(error, "errno", None), "message": str(error)}))
            sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
