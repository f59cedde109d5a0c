"""Gives a runner its sandbox's driver.

For an attached sandbox, that is the backend's `Attaching` in the form of a driver, so its life is that of any other.
"""

import math
import time
from dataclasses import replace

from sandyard.backends.contract import Alive, Attaching, DataPlane, Driver, Ended
from sandyard.backends.registry import Drivers, required
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.server.store.records import Attachment, SandboxRecord


async def is_elsewhere(driver: Driver, record: SandboxRecord) -> bool:
    """Return whether the sandbox is on another machine or engine than the one that its driver reaches now."""
    return bool(record.instance and record.instance.host and record.instance.host != await driver.host())


class _AttachedDriver(Driver):
    late_create = 0  # an interrupted attach makes nothing that outlasts its ttl

    def __init__(self, driver: Driver, record: SandboxRecord, attachment: Attachment) -> None:
        self._driver = driver
        self._record = record
        self._resource = attachment.resource

    @property
    def _attaching(self) -> Attaching:
        return required(self._driver.attaching)

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return await self._driver.capabilities(refresh=refresh)

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        return await self._attaching.adopt(sandbox_id, self._resource, request)

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        """A guest that left at its ttl looks like one that was lost, so then only a break that is dated counts."""
        found = await self._attaching.find(sandbox_id, self._resource)
        if isinstance(found, Alive) or (found and not found.failure):
            return found
        began, due, now = self._record.ready_at or 0, self._record.expires_at or math.inf, time.time()
        if found and found.at and began <= found.at < min(due, now):
            return found
        if due <= now:
            return Ended(None, None)
        return replace(found, at=None) if found else None

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        return await self._attaching.connect(sandbox_id, self._resource, instance)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        await self._attaching.extend(sandbox_id, self._resource, instance, deadline)

    async def delete(self, sandbox_id: str) -> bool:
        if await is_elsewhere(self._driver, self._record):  # where the same name would mean something else
            return False
        await self._attaching.release(sandbox_id, self._resource)
        if self._record.deletes_attached:
            await self._attaching.destroy(self._resource)
        return True

    async def owned(self) -> list[str]:
        return []

    async def host(self) -> str | None:
        return await self._driver.host()

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return self._attaching.assurances(self._resource)


def driver_of(drivers: Drivers, record: SandboxRecord) -> Driver:
    """Return the driver of a sandbox that has been placed."""
    assert record.placement
    driver = drivers.get(record.placement.driver, record.placement.options)
    attachment = record.grant.supplies.attached
    return _AttachedDriver(driver, record, attachment) if attachment else driver
