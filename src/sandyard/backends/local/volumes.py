"""Keeps the folders that outlive sandboxes. Files' owners depend on how IDs are mapped, so each mode has its own."""

import errno
import shutil
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path

from sandyard.backends.contract import Volumes
from sandyard.backends.linux import launcher
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launched import translate_errors
from sandyard.backends.linux.layers import run_unpacker
from sandyard.backends.local.machine import Machine
from sandyard.backends.local.snapshots import open_folder, packed
from sandyard.concurrency import save
from sandyard.images.unpack import FILES, PARTIAL
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import SandboxRequest
from sandyard.model.units import format_size

_Create = Callable[[str, SandboxRequest, Image | str | None, Sequence[Folder]], Awaitable[Instance]]


async def _disk_usage(folder: Path, mode: IdMode) -> int:
    """Return the bytes in its blocks. `du` counts a hard link once, follows no symbolic link, and goes to any depth."""
    if not (program := shutil.which("du")):
        raise OSError(errno.ENOENT, "there is no program du")
    printed = b""
    # It fails if a file vanishes under it, and still prints the total.
    with open_folder(folder.parent) as holder, suppress(OSError):
        output = launcher.program_output(mode, program, "-skx", f"/proc/self/fd/{holder}/{folder.name}", held=holder)
        async with aclosing(output):
            async for piece in output:
                printed += piece
    if not (kibibytes := printed.partition(b"\t")[0]).isdigit():
        raise OSError(errno.EIO, "du gave no total")
    return int(kibibytes) * 1024


class LocalVolumes(Volumes):
    def __init__(self, machine: Machine, create: _Create) -> None:
        self._machine = machine
        self._folder = machine.folder / "folders"
        self._create = create

    async def _mode(self) -> IdMode:
        return (await self._machine.working_host()).setup.ids

    def path(self, key: str, mode: IdMode) -> Path:
        if (path := self._folder / mode / key / FILES).exists():
            return path
        others = [each for each in IdMode if (self._folder / each / key).exists()]
        why = f"was made with {others[0]} user IDs, and this host now gives {mode} ones" if others else "is gone"
        raise OSError(errno.ENOENT, f"the folder {key} {why}")

    async def make_folder(self, key: str, archive: AsyncIterable[bytes], room: int) -> None:
        mode = await self._mode()
        store = self._folder / mode
        async with translate_errors("a folder could not be made", timeout=None), self._machine.volume_locks(key):
            if (store / key).exists():
                return
            self._folder.mkdir(mode=0o700, exist_ok=True)
            store.mkdir(exist_ok=True)
            if (free := shutil.disk_usage(store).free) < room:
                raise OSError(errno.ENOSPC, f"it needs {format_size(room)} free, and the disk has {format_size(free)}")
            try:
                await save(archive, sent := store / f"{key}.tar")
                if report := await run_unpacker(store, [key], [sent], mode, "plain"):
                    raise OSError(report.decode(errors="replace").strip()[-300:])
            finally:
                sent.unlink(missing_ok=True)

    async def read_folder(self, key: str) -> AsyncGenerator[bytes]:
        mode = await self._mode()
        async with translate_errors("a folder could not be read", timeout=None):
            mode = next((each for each in (mode, *IdMode) if (self._folder / each / key).exists()), mode)
            with open_folder(self.path(key, mode).parent) as holder:
                async with aclosing(packed(holder, mode, {FILES: "/"}, None)) as pieces:
                    async for piece in pieces:
                        yield piece

    async def folder_size(self, key: str) -> int:
        mode = await self._mode()
        async with translate_errors("a folder could not be measured", timeout=None):
            return await _disk_usage(self.path(key, mode), mode)

    async def remove_folder(self, key: str) -> None:
        tasks = self._machine.sandboxes.tasks
        async with translate_errors("a folder could not be removed", timeout=None), self._machine.volume_locks(key):
            for mode in IdMode:
                store, gone = self._folder / mode, f"{key}.gone"
                if (store / gone).exists():
                    await launcher.remove_files(mode, store, [gone], tasks)
                if (store / key).exists():  # rename it first, so that half of it is never taken for the whole
                    (store / key).rename(store / gone)
                if names := [name for name in (gone, key + PARTIAL, f"{key}.tar") if (store / name).exists()]:
                    await launcher.remove_files(mode, store, names, tasks)

    async def create_mounting(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, folders: Sequence[Folder]
    ) -> Instance:
        return await self._create(sandbox_id, request, image, folders)
