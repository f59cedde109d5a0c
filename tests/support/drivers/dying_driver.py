"""The `local` driver, in a server that dies at the points of saving and publishing."""

from pathlib import Path

import failpoints

from sandyard.backends.limits import DefaultLimits
from sandyard.backends.local.driver import LocalDriver
from sandyard.catalog.shelves import FolderShelf
from sandyard.catalog.versions import Writer


class DyingOptions(DefaultLimits):
    points: str


class DyingDriver(LocalDriver):
    Options = DyingOptions

    def __init__(self, installation, options):
        super().__init__(installation, options)
        calls = "capture", "pack", "prepare_image", "make_folder", "remove_folder"
        failpoints.install(Path(options.points), DyingDriver, calls, [(FolderShelf, "put"), (Writer, "finish")])

    async def pack(self):
        """Reached while the sandbox is held still."""

    async def _changes(self, sandbox_id, *, measure=False):
        async for piece in super()._changes(sandbox_id, measure=measure):
            yield piece
            if not measure:
                await self.pack()
