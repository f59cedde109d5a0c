"""Loads a server's parts, has them tidy up from time to time, and closes them, each in its turn."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from sandyard.model.errors import SandyardError
from sandyard.server.daemon.cluster import Cluster, fail_leftovers
from sandyard.server.node.reconciler import INTERVAL
from sandyard.server.services import Services
from sandyard.server.store import images, retention

_log = logging.getLogger(__name__)

_LAST_TIDY_TIMEOUT = 3


async def _repeat(name: str, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception as error:
            if isinstance(error, SandyardError) and error.subtype == "database":
                _log.warning("%s failed: %s", name, error)
            else:
                _log.exception("%s failed", name)
        await asyncio.sleep(INTERVAL)


class Server:
    def __init__(self, services: Services) -> None:
        self.services = services
        self._cluster = Cluster(services, services.membership) if services.membership else None
        self._collected: set[str] | None = None

    async def load(self) -> None:
        services = self.services
        if self._cluster:
            await self._cluster.join()
        with suppress(SandyardError):  # each call that needs the key says what is wrong with it
            await asyncio.to_thread(services.secrets_key.derive)  # making its file waits for the disk
        for part in (services.keyring, services.vault, services.scrubber, services.previews):
            await part.load()
        await fail_leftovers(services, services.database.node)

    def start_housekeeping(self) -> None:
        """Start the passes. The catalog has its own task, so that a slow chunk store cannot hold the reconciler up."""
        self.services.tasks.spawn(_repeat("a pass of the reconciler", self._reconcile))
        self.services.tasks.spawn(_repeat("a pass over the catalog", self._tidy_catalog))

    async def _reconcile(self) -> None:
        services = self.services
        await services.reconciler.reconcile()
        await services.pools.tidy()
        await services.reconciler.sweep(services.config.fleet().backends)
        await services.reconciler.collect_bills()
        await services.vault.tidy()
        await services.output_cap.tidy()
        while await services.database.run(retention.purge, time.time() - services.config.recent().server.keep_records):
            pass

    async def _tidy_images(self) -> None:
        await self.services.snapshots.tidy()
        await self.services.image_cache.at_providers.tidy()

    async def _tidy_catalog(self) -> None:
        services = self.services
        await services.runners.caught_up()
        await services.mounts.resume()
        await self._tidy_images()
        await services.folders.tidy()
        await services.datasets.tidy()
        await services.storage_quota.tidy()
        # This is for what a crash has left, and for the images that another server has deleted.
        kept = await services.database.run(images.digests) if services.database.is_shared else set()
        if kept != self._collected and services.blobs.folder.parent.exists():
            await services.image_cache.collect()
        self._collected = kept

    async def close(self, *, end_sandboxes: bool) -> None:
        services = self.services
        await services.tasks.close()
        with suppress(SandyardError, TimeoutError):  # or a provider would keep an ended sandbox's image until later
            await asyncio.wait_for(self._tidy_images(), _LAST_TIDY_TIMEOUT)
        await services.pools.close()
        await services.runners.close(end_sandboxes=end_sandboxes)
        # Pools and runners may have added to `tasks` since it was closed.
        for part in (services.tasks, services.last_tasks, self._cluster, services.peers, services.drivers):
            if part:
                await part.close()
        services.database.close()
