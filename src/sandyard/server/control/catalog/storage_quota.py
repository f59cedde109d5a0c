"""Gives each tenant its room for images, snapshots, datasets and volumes, and measures what sandboxes write there."""

import asyncio
import logging
import shutil
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.backends.registry import Drivers
from sandyard.concurrency import KeyedLock, Tasks
from sandyard.images.settings import ImageSettings
from sandyard.model.accounts import QuotaLine
from sandyard.model.errors import SandyardError
from sandyard.model.storage import Reservation, StorageLimits, Stored
from sandyard.server.control.admission import quota
from sandyard.server.control.admission.tenants import Tenants
from sandyard.server.store import datasets, storage
from sandyard.server.store.database import Database
from sandyard.server.store.datasets import FolderRecord

_log = logging.getLogger(__name__)

_MEASURE_WAIT = 5  # after that, a caller goes on with the last sizes, and the measuring goes on behind it
_SLOW, _REST = 1, 20  # a folder that takes longer than _SLOW seconds is then left alone for _REST times as long


@dataclass
class StorageQuota:
    _database: Database
    _drivers: Drivers
    _home: Path
    _settings: Callable[[], tuple[Tenants, ImageSettings]]
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._locks = KeyedLock()
        self._next_pass: dict[str, asyncio.Task[None]] = {}  # by tenant, until it begins
        self._resting_until: dict[str, float] = {}  # by folder
        self._under_way = Counter[str]()

    def is_limited(self, tenant: str) -> bool:
        return quota.limits_storage(self._settings()[0][tenant])

    async def _measure_folder(self, folder: FolderRecord) -> None:
        """Record a folder's size. One that cannot be measured now keeps its last size."""
        began = time.time()
        try:
            if volumes := self._drivers.get(folder.driver, folder.options).volumes:
                size = await volumes.folder_size(folder.key)
                await self._database.run(datasets.save_size, replace(folder, size=size, measured_at=began))
        except (BackendError, SandyardError) as error:
            _log.info("the folder %s could not be measured: %s", folder.key, error)
        if (took := time.time() - began) > _SLOW:
            self._resting_until[folder.key] = time.time() + _REST * took

    def _changed_folders(self, db: Connection, wanted: Callable[[str], bool]) -> list[tuple[str, FolderRecord]]:
        """Return the wanted tenants' folders that may have changed, each with its tenant."""
        tenants = storage.tenants_by_source(db)
        folders = (replace(each, source_id=storage.source_of(db, each)) for each in datasets.find_folders(db))
        return [
            (tenant, folder)
            for folder in folders
            if (tenant := tenants.get(folder.source_id or "")) and wanted(tenant)
            if storage.may_have_changed(db, folder)
        ]

    async def _measure_folders(self, tenant: str) -> None:
        async with self._locks(tenant):
            del self._next_pass[tenant]
            self._resting_until = {key: until for key, until in self._resting_until.items() if until > time.time()}
            for _, folder in await self._database.run(self._changed_folders, lambda other: other == tenant):
                if folder.key not in self._resting_until:
                    await self._measure_folder(folder)

    def _measure(self, tenant: str) -> asyncio.Task[None]:
        """Return a pass over a tenant's folders that begins after this call. Callers share one that has not begun."""
        if tenant not in self._next_pass:
            self._next_pass[tenant] = self._tasks.spawn(self._measure_folders(tenant), expected=SandyardError)
        return self._next_pass[tenant]

    async def tidy(self) -> None:
        """Keep the sizes fresh, also for other servers, which cannot measure this one's folders."""
        for tenant in {tenant for tenant, _ in await self._database.run(self._changed_folders, self.is_limited)}:
            self._measure(tenant)

    def _limits_and_usage(self, db: Connection, tenant: str) -> tuple[StorageLimits, Stored]:
        (tenants, settings), stored = self._settings(), storage.stored(db, tenant)
        tenancy, free = tenants[tenant], shutil.disk_usage(self._home).free
        if (total := tenancy.settings.max_storage) is None and quota.limits_storage(tenancy):
            total = quota.default_storage(free, sum(stored.parts.values()), storage.stored_by_all(db))
        image_store = settings.store_limit(free + sum(stored.image_parts.values()))
        return StorageLimits(tenant, total, image_store, tenancy.key("max_storage")), stored

    async def limits_and_usage(self, tenant: str) -> tuple[StorageLimits, Stored]:
        """Return a tenant's limits, and what it stores as last measured."""
        return await self._database.run(self._limits_and_usage, tenant)

    async def lines(self, tenant: str) -> list[QuotaLine]:
        await asyncio.wait([self._measure(tenant)], timeout=_MEASURE_WAIT)
        limits, stored = await self.limits_and_usage(tenant)
        return limits.lines(stored)

    @asynccontextmanager
    async def reserve(self, tenant: str) -> AsyncIterator[Reservation]:
        """Yield an empty reservation, for work that adds to what the tenant stores."""
        if self.is_limited(tenant):
            await asyncio.wait([self._measure(tenant)], timeout=_MEASURE_WAIT)
        reservation = Reservation(*await self.limits_and_usage(tenant), self._under_way)
        try:
            yield reservation
        finally:
            reservation.release()
