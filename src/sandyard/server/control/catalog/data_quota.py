"""Holds datasets and volumes to their tenant's storage. Cached images give way to them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from sqlalchemy import Connection

from sandyard.model.storage import Reservation, StorageLimits
from sandyard.server.control.catalog.image_cache import ImageCache
from sandyard.server.control.catalog.storage_quota import StorageQuota
from sandyard.server.store import storage
from sandyard.server.store.database import Database


class DataQuota:
    def __init__(self, database: Database, quota: StorageQuota, cache: ImageCache) -> None:
        self._database = database
        self._quota = quota
        self._cache = cache
        self._overfull: set[str] = set()  # the tenants whose cached images must give way

    @asynccontextmanager
    async def reserve(self, tenant: str) -> AsyncIterator[Reservation]:
        """Yield an empty reservation. Afterwards, drop the cached images whose room the data has taken."""
        async with self._quota.reserve(tenant) as reservation:
            yield reservation
        if tenant in self._overfull:
            self._overfull.remove(tenant)
            await self._cache.trim(tenant)

    def check(self, db: Connection, limits: StorageLimits, needed: int) -> None:
        """Refuse `needed` more bytes if they do not fit. Call it in the transaction that adds them."""
        if limits.total is not None:
            stored = storage.stored(db, limits.tenant)
            if shortage := limits.shortage(stored, needed, is_image=False):
                raise shortage.as_refusal()
            if sum(stored.parts.values()) + needed > limits.total:
                self._overfull.add(limits.tenant)

    async def check_not_full(self, tenant: str) -> None:
        """Refuse a new volume or a writable mount, whose size is not known beforehand, if there is no room at all."""
        if self._quota.is_limited(tenant):
            async with self.reserve(tenant) as reservation:
                await self._database.run(self.check, reservation.limits, 0)
