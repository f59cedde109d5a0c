"""The `local` driver, in a server that dies at the points of saving and publishing."""

from pathlib import Path

import failpoints

from sandyard.backends.limits import DefaultLimits
from sandyard.backends.local.driver import LocalDriver
from sandyard.backends.local.snapshots import LocalSnapshots
from sandyard.server.control.catalog.chunk_store import FolderChunkStore
from sandyard.server.control.catalog.versions import Writer


class DyingOptions(DefaultLimits):
    points: str


class DyingSnapshots(LocalSnapshots):
    async def pack(self):
        """Reached while the sandbox is held still."""

    async def _changes(self, sandbox_id, *, measure=False):
        async for piece in super()._changes(sandbox_id, measure=measure):
            yield piece
            if not measure:
                await self.pack()


class DyingDriver(LocalDriver):
    Options = DyingOptions

    def __init__(self, installation, options):
        super().__init__(installation, options)
        self.snapshots = DyingSnapshots(self.sandboxes)
        calls = "capture", "pack", "prepare_image", "make_folder", "remove_folder"
        failpoints.install(Path(options.points), self, calls, [(FolderChunkStore, "put"), (Writer, "finish")])
