"""Makes a read-only disk for each image, which holds its unpacked layers."""

import asyncio
import errno
import json
import os
import secrets
import sys
from pathlib import Path

from sandyard.backends.linux import launcher
from sandyard.backends.linux.disks import mkfs
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.layers import Layers
from sandyard.backends.linux.spec import RootFs
from sandyard.backends.microvm import inode_times
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.model.image import Image
from sandyard.model.units import MIB

_MOUNTED_AT = Path("/image")
_PARTIAL = "partial-"


async def _run(mode: IdMode, what: str, *command: str) -> None:
    if said := (await launcher.run_program(mode, *command)).decode(errors="replace"):
        number = errno.ENOSPC if os.strerror(errno.ENOSPC) in said else errno.EIO
        raise OSError(number, f"{what} failed ({said.strip()[-200:]})")


async def _format(disk: Path, tree: Path, image: Image, mode: IdMode) -> None:
    # An entry takes 512 bytes or more of an archive, and may take a block and an inode here. The rest is a hole.
    entries = sum(layer.unpacked_size for layer in image.layers) // 512 + 4096
    with disk.open("xb") as file:
        file.truncate(entries * 5120 + 16 * MIB)
        options = "-qF", "-m0", f"-N{entries}", *inode_times.MKFS_OPTIONS
        command = str(mkfs()), *options, "-Elazy_itable_init=1,nodiscard,root_owner=0:0", "-d", str(tree), str(disk)
        await _run(mode, "mkfs.ext4", *command)
        await _run(mode, "setting times", sys.executable, "-P", "-m", inode_times.__name__, str(tree), str(disk))
        os.fchmod(file.fileno(), 0o444)
        await asyncio.to_thread(os.fsync, file.fileno())


class RootDisks:
    def __init__(self, folder: Path, blobs: Path, tasks: Tasks) -> None:
        self._folder = folder
        self._blobs = blobs
        self._tasks = tasks
        self._locks = KeyedLock()
        self._busy: set[Path] = set()

    def path(self, image: Image) -> Path:
        return self._folder / (image.chain() or ["empty"])[-1] / "disk"

    def root_of(self, image: Image) -> RootFs:
        """Describe the image's root as the machine sees it."""
        known = json.loads(self.path(image).with_name("root.json").read_text())
        return RootFs(_MOUNTED_AT, known["layers"], image.env, image.user, image.workdir, files=known["files"])

    async def make(self, image: Image, mode: IdMode) -> None:
        async with self._locks(disk := self.path(image)):
            if disk.exists():
                return
            self._busy.add(partial := self._folder / f"{_PARTIAL}{secrets.token_hex(8)}")
            try:
                made = partial / "made"
                made.mkdir(parents=True)
                layers = Layers(partial / "layers", self._blobs, self._tasks)
                await layers.unpack(image, mode)
                root = layers.root_of(image, mode)
                with (made / "root.json").open("w") as file:
                    print(json.dumps({"layers": root.layers, "files": root.files}), file=file, flush=True)
                    await asyncio.to_thread(os.fsync, file.fileno())
                await _format(made / disk.name, root.store, image, mode)
                made.rename(disk.parent)
            finally:
                await self._remove([partial], mode)

    async def _remove(self, paths: list[Path], mode: IdMode) -> None:
        self._busy.update(paths)
        removal = launcher.remove_files(mode, self._folder, [path.name for path in paths], self._tasks)
        task = self._tasks.spawn(removal, expected=launcher.LaunchError)
        task.add_done_callback(lambda _: self._busy.difference_update(paths))
        await asyncio.shield(task)

    async def keep_only(self, images: list[Image], in_use: set[Path], mode: IdMode) -> None:
        wanted = self._busy | {disk.parent for disk in (*map(self.path, images), *in_use)}
        # Rename it first, so that half of one is never taken for a whole one.
        unwanted = set(self._folder.glob("*")) - wanted
        if trash := [path.rename(self._folder / f"{_PARTIAL}{secrets.token_hex(8)}") for path in unwanted]:
            await self._remove(trash, mode)
