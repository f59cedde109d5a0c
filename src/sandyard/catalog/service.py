"""All that tenants keep, put together; and what is done for it at a start, and from time to time."""

from collections.abc import Callable
from pathlib import Path

from sandyard.backends.registry import Drivers
from sandyard.catalog.building.service import Builds, Runner
from sandyard.catalog.captures import Capturing
from sandyard.catalog.datasets import Datasets
from sandyard.catalog.folders import Folders
from sandyard.catalog.helpers import Helpers
from sandyard.catalog.images import Images
from sandyard.catalog.mounting import Mounting
from sandyard.catalog.shelves import DatasetSettings
from sandyard.catalog.storage import Disks
from sandyard.catalog.templates import Templates
from sandyard.catalog.volumes import Volumes
from sandyard.images.cache import ImageCache
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.service import Lifecycle
from sandyard.store import images
from sandyard.store.database import Database


class Catalog:
    def __init__(
        self,
        database: Database,
        drivers: Drivers,
        cache: ImageCache,
        lifecycle: Lifecycle,
        reconciler: Reconciler,
        runner: Runner,
        folder: Path,
        settings: Callable[[], tuple[DatasetSettings, int]],
    ) -> None:
        self._cache, self._folders, self._helpers = cache, Folders(database, drivers), Helpers(database, lifecycle)
        self._database = database
        self._collected: set[str] | None = None
        self.images = Images(database, drivers, cache)
        self.captures = Capturing(database, lifecycle, reconciler, cache, self.images)
        self.templates = Templates(database, cache, self.images, self._helpers)
        self.builds = Builds(database, drivers, cache, self.images, self._helpers, self.captures, runner)
        self.disks = Disks(database, lifecycle, reconciler)
        self.datasets = Datasets(database, self._folders, folder, settings)
        self.volumes = Volumes(database, self._folders)
        self.mounting = Mounting(database, self._folders, self.datasets)

    @property
    def is_busy(self) -> bool:
        return bool(self.mounting.settling or self.templates.preparing)

    async def load(self) -> None:
        await self.fail_leftovers(self._database.node)

    async def fail_leftovers(self, node: str) -> None:
        """Of a server that is no more."""
        await self.templates.fail_leftovers(node)
        await self.builds.fail_leftovers(node)
        await self._helpers.end_leftovers(node)

    async def tidy(self) -> None:
        await self.mounting.resume()
        await self.captures.tidy()
        await self._folders.tidy()
        await self.datasets.tidy()
        # For what a crash has left, and for the images that another server has deleted.
        kept = await self._database.run(images.digests) if self._database.is_shared else set()
        if kept != self._collected and self._cache.blobs.folder.parent.exists():
            await self._cache.collect()
        self._collected = kept

    async def close(self) -> None:
        for part in (self.mounting, self.templates, self._helpers):
            await part.close()
