"""The folders that outlive sandboxes. Their files' owners depend on how IDs are mapped, so each mode has its own."""

import errno
import os
import shutil
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from pathlib import Path

from sandyard.backends.local import launcher
from sandyard.backends.local.changes import packed
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.layers import run_unpacker
from sandyard.backends.local.plan import cleanup_plan
from sandyard.concurrency import KeyedLock, Tasks, save
from sandyard.images.unpack import FILES, PARTIAL
from sandyard.model.units import format_size


class Folders:
    def __init__(self, folder: Path, tasks: Tasks) -> None:
        self._folder, self._tasks, self._locks = folder, tasks, KeyedLock()

    def path(self, key: str, mode: IdMode) -> Path:
        if (path := self._folder / mode / key / FILES).exists():
            return path
        others = [each for each in IdMode if (self._folder / each / key).exists()]
        why = f"was made with {others[0]} user IDs, and this host now gives {mode} ones" if others else "is gone"
        raise OSError(errno.ENOENT, f"the folder {key} {why}")

    async def make(self, key: str, archive: AsyncIterable[bytes], mode: IdMode, room: int) -> None:
        store = self._folder / mode
        async with self._locks(key):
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

    async def read(self, key: str, mode: IdMode) -> AsyncGenerator[bytes]:
        mode = next((each for each in (mode, *IdMode) if (self._folder / each / key).exists()), mode)
        holder = os.open(self.path(key, mode).parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            async with aclosing(packed(holder, mode, {FILES: "/"}, None)) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            os.close(holder)

    async def remove(self, key: str) -> None:
        async with self._locks(key):
            for mode in IdMode:
                store, gone = self._folder / mode, f"{key}.gone"
                if (store / gone).exists():
                    await launcher.run(cleanup_plan(mode, [], [gone]), store, [], self._tasks)
                if (store / key).exists():  # out of sight first, so that half of it is never taken for the whole
                    (store / key).rename(store / gone)
                if names := [name for name in (gone, key + PARTIAL, f"{key}.tar") if (store / name).exists()]:
                    await launcher.run(cleanup_plan(mode, [], names), store, [], self._tasks)
