"""Reads what a sandbox has written, wherever its writable layers lie."""

import json
import os
import sys
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, aclosing, closing, contextmanager, suppress
from pathlib import Path

from sandyard.backends.contract import Snapshots
from sandyard.backends.linux import disks, launcher
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launched import FeatureOf, translate_errors
from sandyard.backends.linux.layers import FIRST_IDS
from sandyard.backends.linux.plan import DISK, DISK_DESCRIPTOR, FILES
from sandyard.backends.linux.sandboxes import Sandboxes
from sandyard.concurrency import in_thread, save
from sandyard.images import pack
from sandyard.images.archives import NOT_KEPT
from sandyard.model.plane import Instance


@contextmanager
def open_folder(path: Path | str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def packed(
    holder: int, mode: IdMode, folders: Mapping[str, str], left_out: Sequence[str] | None, *, measure: bool = False
) -> AsyncGenerator[bytes]:
    """Archive `folders`, which lie in the open folder `holder`. With no `left_out`, they are plain, and not layers."""
    job = {"holder": f"/proc/self/fd/{holder}", "folders": folders, "left_out": left_out or [], "measure": measure}
    how = {"is_layer": left_out is not None, "first_id": FIRST_IDS[mode] or 0}
    return launcher.program_output(mode, sys.executable, "-P", "-m", pack.__name__, json.dumps(job | how), held=holder)


class LocalSnapshots(FeatureOf[Sandboxes], Snapshots):
    at_rest = True

    async def _changes(self, sandbox_id: str, *, measure: bool = False) -> AsyncGenerator[bytes]:
        """Yield a sandbox's changes as a layer or, with `measure`, the size of that in digits."""
        folder, state_file = self._owner.folder / sandbox_id, self._owner.state_file(sandbox_id)
        with ExitStack() as closers:
            if (folder / DISK).exists():
                holder = await in_thread(lambda: closers.enter_context(disks.opened(folder / DISK)))
            elif state_file.in_memory:
                guest = await launcher.guest_pid(folder)
                holder = closers.enter_context(open_folder(f"/proc/{guest}/fd/{DISK_DESCRIPTOR}"))
            else:
                holder = closers.enter_context(open_folder(folder / FILES))
            left_out = [*NOT_KEPT, *(each.path for each in state_file.folders)]
            async with aclosing(packed(holder, state_file.ids, state_file.uppers, left_out, measure=measure)) as pieces:
                async for piece in pieces:
                    yield piece

    async def changes_size(self, sandbox_id: str) -> int | None:
        with suppress(OSError, ValueError):
            return int(b"".join([piece async for piece in self._changes(sandbox_id, measure=True)]))
        return None

    async def capture(self, sandbox_id: str, instance: Instance, layer: Path) -> None:
        async with translate_errors("its files could not be read", timeout=None), AsyncExitStack() as holds:
            if running := launcher.is_running(self._owner.folder / sandbox_id):
                plane = holds.enter_context(closing(await self._owner.connect(sandbox_id)))
                await holds.enter_async_context(plane.held_still())
            await save(await holds.enter_async_context(aclosing(self._changes(sandbox_id))), layer)
            if running and not await self._owner.extend(sandbox_id, 0):  # its files go with it
                raise OSError("it ended meanwhile")
