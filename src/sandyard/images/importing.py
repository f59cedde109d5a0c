"""Reads one image from a `docker save` archive, an OCI layout or a plain root file system."""

import asyncio
import io
import json
import posixpath
import tarfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO

from pydantic import Field

from sandyard.images import manifests
from sandyard.images.archives import DAMAGE
from sandyard.images.blobs import measure
from sandyard.images.manifests import MAX_DOCUMENT, MAX_LAYERS, Descriptor, Manifest, digest_of
from sandyard.images.tar_reader import members
from sandyard.model.base import Bounded
from sandyard.model.errors import invalid
from sandyard.model.image import ImageError, Reference
from sandyard.model.validation import go_arch

_MOST_MEMBERS = 20_000  # an archive with more is a root file system
_MACHINES = {3: "386", 21: "ppc64le", 22: "s390x", 40: "arm", 62: "amd64", 183: "arm64", 243: "riscv64"}
_PROGRAM_FOLDERS = ("", "bin", "sbin", "usr/bin", "usr/sbin")
_NAME_KEYS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class _Saved(Bounded):
    config: str = Field(alias="Config")
    tags: list[str] | None = Field(default=None, alias="RepoTags")
    layers: list[str] | None = Field(alias="Layers", max_length=MAX_LAYERS)


class _SavedList(Bounded):
    images: list[_Saved] = Field(fail_fast=True)


def _clean(name: str) -> str:
    return posixpath.normpath("/" + name).lstrip("/")


def _blob_name(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def _references(texts: list[str]) -> list[Reference]:
    found = []
    for text in texts:
        with suppress(ValueError):
            if ":" in text or "/" in text:  # or else it is a tag alone
                found.append(Reference.parse(text))
    return found


def _pick(names: list[list[str]], wanted: Reference | None) -> int:
    """Return the index of the archive's image that `wanted` means."""
    if len(names) == 1:
        return 0
    for index, texts in enumerate(names):
        if wanted and (wanted in _references(texts) or wanted.tag in texts):
            return index
    listed = ", ".join(text[:80] for texts in names[:10] for text in texts[:1]) or "none has a name"
    raise invalid(f"the archive holds {len(names)} images ({listed}); give the name of one, or save only one")


class Archive:
    """A `Source` that reads the uncompressed tar archive at `path`."""

    def __init__(self, path: Path, closing: ExitStack) -> None:
        self._path, self._closing = path, closing
        self._members: dict[str, tarfile.TarInfo] = {}
        self._machines: set[str] = set()
        self._openers: dict[str, Callable[[], IO[bytes]]] = {}
        self._top = b""

    def _scan(self, file: IO[bytes]) -> None:
        try:
            for member in members(file, needs_end=True):
                name = _clean(member.name)
                if len(self._members) < _MOST_MEMBERS:
                    self._members[name] = member
                if member.isreg() and member.mode & 0o100 and posixpath.dirname(name) in _PROGRAM_FOLDERS:
                    file.seek(member.offset_data)
                    if (start := file.read(min(member.size, 20))).startswith(b"\x7fELF") and len(start) == 20:
                        machine = int.from_bytes(start[18:], "big" if start[5] == 2 else "little")
                        self._machines.add(_MACHINES.get(machine, f"machine-{machine}"))
            if not self._members:
                raise EOFError("it is empty")
        except DAMAGE as error:
            raise ImageError("corrupt", f"the file is not a whole tar archive ({error})") from None

    def _open(self, name: str) -> IO[bytes]:
        member = self._members.get(_clean(name))
        if member and (member.issym() or member.islnk()):  # a layer that was saved twice
            folder = posixpath.dirname(_clean(name)) if member.issym() else ""
            member = self._members.get(_clean(posixpath.join(folder, member.linkname)))
        if not member or not member.isreg() or member.issparse():
            raise ImageError("corrupt", f"the archive lacks {name[:200]!r}; save the image again")
        # Each reader has its own file, since several are read at once.
        archive = self._closing.enter_context(tarfile.TarFile(self._path))
        stream = archive.extractfile(member)
        assert stream
        return stream

    def _read(self, name: str) -> bytes:
        return self._open(name).read(MAX_DOCUMENT)

    async def _describe(self, opener: Callable[[], IO[bytes]]) -> dict[str, object]:
        digest, size = await measure(opener())
        self._openers[digest] = opener
        return {"digest": digest, "size": size}

    async def _make_manifest(self, config: bytes, layers: list[dict[str, object]]) -> None:
        described = await self._describe(partial(io.BytesIO, config))
        self._top = json.dumps({"schemaVersion": 2, "config": described, "layers": layers}).encode()

    def _from_layout(self, wanted: Reference | None) -> list[str]:
        self._top = self._read("index.json")
        entries = manifests.read(Manifest, self._top, "index.json").manifests or []
        images: dict[str, list[str]] = {}
        for entry in entries:
            notes = entry.annotations or {}
            images.setdefault(entry.digest, []).extend(notes[key] for key in _NAME_KEYS if key in notes)
        if len(images) > 1 and not any(images.values()) and all(entry.platform for entry in entries):
            return []  # one image, for several platforms
        digest, names = list(images.items())[_pick(list(images.values()), wanted)]
        self._top = self._read(_blob_name(digest))
        manifests.check_digest(self._top, digest)
        return names

    async def _from_save(self, saved: list[_Saved], wanted: Reference | None) -> list[str]:
        image = saved[_pick([image.tags or [] for image in saved], wanted)]
        config = self._read(image.config)
        named = posixpath.basename(image.config).removesuffix(".json").removeprefix("sha256:")
        if len(named) == 64 and digest_of(config) != f"sha256:{named}":
            raise ImageError("corrupt", "its config does not match its digest")
        layers = [await self._describe(partial(self._open, name)) for name in image.layers or []]
        await self._make_manifest(config, layers)
        return image.tags or []

    async def _from_root(self, arch: str) -> None:
        ours = go_arch(arch)
        layer = await self._describe(lambda: self._closing.enter_context(self._path.open("rb")))
        architecture = ours if ours in self._machines or not self._machines else min(self._machines)
        config = manifests.new_config(architecture, {}, [layer["digest"]])
        await self._make_manifest(json.dumps(config).encode(), [layer])

    def _saved(self) -> list[_Saved] | None:
        """Return the images of a `docker save` archive, or None. A root file system can have a manifest.json too."""
        if "manifest.json" not in self._members:
            return None
        data = self._read("manifest.json")
        if not data.lstrip().startswith(b"[") or b'"Layers"' not in data:
            return None
        return manifests.read(_SavedList, b'{"images": %s}' % data, "manifest.json").images

    async def open(self, wanted: Reference | None, arch: str) -> Reference:
        """Scan the archive, and return the image's name: `wanted`, or else the one in the archive."""
        await asyncio.to_thread(self._scan, self._closing.enter_context(self._path.open("rb")))
        names: list[str] = []
        if {"oci-layout", "index.json"} <= self._members.keys():
            names = self._from_layout(wanted)
        elif saved := self._saved():
            names = await self._from_save(saved, wanted)
        else:
            await self._from_root(arch)
        for name in [wanted] if wanted else _references(names):
            return name
        raise invalid("the archive does not name its image; give a name, as in `sandyard image import FILE mine:1`")

    async def manifest(self, digest: str | None) -> bytes:
        return self._read(_blob_name(digest)) if digest else self._top

    async def fetch(self, blob: Descriptor, path: Path, on_size: Callable[[int], None]) -> None:
        opener = self._openers.get(blob.digest)
        with path.open("wb") as copy:
            await measure(opener() if opener else self._open(_blob_name(blob.digest)), copy=copy)
