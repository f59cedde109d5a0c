"""Keeps images' unpacked layers. Their files' owners depend on how IDs are mapped, so each mode has a folder."""

import asyncio
import errno
import json
import os
import secrets
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sandyard.backends.contract import BackendError
from sandyard.backends.linux import ids, launcher
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.spec import RootFs
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.images import unpack
from sandyard.images.blobs import blob_path
from sandyard.model.image import Image
from sandyard.model.sandbox import FailureCategory

# Above every image: whatever it has at these paths, the mounts on them land on plain folders.
MOUNT_POINTS = "mount-points"
TRASH = "trash-"
FIRST_IDS = {IdMode.PRIVATE: 0, IdMode.SHARED: ids.SHARED_BASE, IdMode.SUBORDINATE: 0, IdMode.SINGLE: None}
_WRITTEN = {"/etc/hostname": "sandbox\n", "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n"}


def _failure(report: bytes, image: Image) -> Exception:
    try:
        found = json.loads(report)
    except ValueError:
        return OSError(errno.ECHILD, f"the unpacker failed ({report[-300:].decode(errors='replace').strip()})")
    if found["errno"]:
        return OSError(found["errno"], os.strerror(found["errno"]))
    message = f"layer {image.layers[found['layer']].digest} cannot be unpacked: {found['message']}"
    return BackendError(FailureCategory.IMAGE_FAILURE, message, found, effect="none")


def _table(view: unpack.View, table: str) -> str:
    found = view.find(("etc", table))
    if found and not os.path.islink(found.path) and os.path.isfile(found.path):
        with suppress(OSError), open(found.path, errors="replace") as file:
            return file.read(1 << 20)
    return ""


def _lookup(table: str, name: str) -> list[str]:
    rows = [line.split(":") for line in table.splitlines()]
    return next((row for row in rows if len(row) > 3 and name in (row[0], row[2])), [])


def numbers_of(user: str, users: str, groups: str) -> tuple[int, int]:
    """Look a user up in an image's passwd and group. A name that is not there is left for the guest to report."""
    name, _, group = user.partition(":")
    account = _lookup(users, name) or ["", "", name, "0"]
    gid = (_lookup(groups, group) or ["", "", group])[2] if group else account[3]
    uid, gid = (text if text.isascii() and text.isdigit() and len(text) <= 10 else "0" for text in (account[2], gid))
    return int(uid), int(gid)


def image_root(image: Image, store: Path, layers: list[str], used: list[str], user_ids: tuple[int, int]) -> RootFs:
    """Describe an image's root. `layers` are mounted, top first, and `used` must stay. Both are in `store`."""
    stack, uses = [MOUNT_POINTS, *layers], [store / name for name in used]
    return RootFs(store, stack, image.env, image.user, image.workdir, files=_WRITTEN, user_ids=user_ids, uses=uses)


async def run_unpacker(store: Path, chain: list[str], blobs: list[Path], mode: IdMode, kind: unpack.Kind) -> bytes:
    """Unpack blobs, which must be in one folder. Return the unpacker's report if it fails."""
    job = {
        "folder": str(store),
        "chain": chain,
        "store": str(blobs[0].parent),
        "blobs": [blob.name for blob in blobs],
        "first_id": FIRST_IDS[mode],
        "most_bytes": shutil.disk_usage(store).free,
        "kind": kind,
        "id_count": mode.id_count,
    }
    return await launcher.run_program(mode, sys.executable, "-P", "-m", unpack.__name__, json.dumps(job))


class Layers:
    def __init__(self, folder: Path, blobs: Path, tasks: Tasks) -> None:
        self._folder = folder
        self._blobs = blobs
        self._tasks = tasks
        self._locks = KeyedLock()

    def _make_store(self, mode: IdMode) -> Path:
        store = self._folder / mode
        if not (points := store / MOUNT_POINTS).exists():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            partial = store / f"{TRASH}{secrets.token_hex(8)}"
            for path in (store, partial, *(partial / name for name in ("dev", "proc", "sys"))):
                path.mkdir(exist_ok=True)
                path.chmod(0o755)
            partial.rename(points)
        return store

    async def unpack(self, image: Image, mode: IdMode) -> None:
        store, chain = self._make_store(mode), image.chain()

        def is_unpacked() -> bool:
            """An upper layer can outlast those below it, since a thin blob needs it."""
            return all((store / name).exists() for name in chain)

        if is_unpacked():
            return
        blobs = [blob_path(self._blobs, layer.digest) for layer in image.layers]
        async with self._locks(chain[0]):  # images that share any layer share their first
            kind: unpack.Kind = "loose" if image.over else "image"
            if not is_unpacked() and (report := await run_unpacker(store, chain, blobs, mode, kind)):
                raise _failure(report, image)

    def over(self, base: RootFs, image: Image, mode: IdMode) -> RootFs:
        folders = [(self._folder / mode / name).resolve() for name in reversed(image.chain())]
        uses = [*base.uses, *(self._folder / mode / name for name in image.chain())]
        return replace(base, saved=[folder / unpack.FILES for folder in folders], uses=uses)

    def folders_of(self, image: Image, mode: IdMode) -> list[Path]:
        """Return where each layer's files are once it is unpacked, bottom first."""
        return [self._folder / mode / name / unpack.FILES for name in image.chain()]

    def root_of(self, image: Image, mode: IdMode) -> RootFs:
        store = self._folder / mode
        layers = [f"{name}/{unpack.FILES}" for name in unpack.stack(store, image.chain())]
        view = unpack.View([str(store / layer) for layer in layers])
        tables = (_table(view, name) for name in ("passwd", "group"))
        return image_root(image, store, layers, image.chain(), numbers_of(image.user, *tables))

    async def keep_only(self, images: list[Image], in_use: set[Path]) -> None:
        wanted = {MOUNT_POINTS, *(name for image in images for name in image.chain())}
        for mode in IdMode:
            store, unwanted = self._folder / mode, []
            for path in store.glob("*"):
                if path.name.removesuffix(unpack.PARTIAL) not in wanted and path not in in_use:
                    # Rename it first, so that half of a layer is never taken for a whole one.
                    unwanted.append(path.rename(store / f"{TRASH}{secrets.token_hex(8)}").name)
            if unwanted:
                removal = launcher.remove_files(mode, store, unwanted, self._tasks)
                await asyncio.shield(self._tasks.spawn(removal, expected=launcher.LaunchError))
