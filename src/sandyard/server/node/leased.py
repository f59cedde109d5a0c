"""What a caller's own work may do to a sandbox while its runner holds it for that: see `Runner.leased`."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from sandyard.backends.contract import BackendError, Driver
from sandyard.backends.registry import capabilities_of, required
from sandyard.model.plane import Instance
from sandyard.model.sandbox import State
from sandyard.server.control.leases import Lease
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.store.records import SandboxRecord


@dataclass(frozen=True)
class LeasedSandbox:
    record: SandboxRecord
    lease: Lease
    _driver: Driver
    _connection: SandboxConnection | None

    async def changes_size(self) -> int | None:
        """Return the bytes that the sandbox has added to its image, if its backend can say."""
        with suppress(BackendError):
            if self._driver.snapshots:
                return await self._driver.snapshots.changes_size(self.record.id)
        return None

    @contextmanager
    def _standing_still(self, *, at_rest: bool) -> Iterator[Instance]:
        """Make calls wait while the sandbox is saved, since its processes stand still."""
        record = self.record
        thawed = asyncio.Event()
        try:
            if record.state.final or not record.instance or not (record.state == State.READY or at_rest):
                raise record.info().unusable()
            if self._connection:
                self._connection.thawed = thawed
            yield record.instance
        except BackendError as error:
            raise error.as_refusal().about(sandbox_id=record.id) from None
        finally:
            thawed.set()
            if self._connection:
                self._connection.note_call()

    async def write_layer(self, path: Path, check_room: Callable[[int | None], None]) -> None:
        """Write the sandbox's changes to its image as a layer."""
        snapshots = self._driver.snapshots
        with self._standing_still(at_rest=bool(snapshots and snapshots.at_rest)) as instance:
            check_room(await required(snapshots).changes_size(self.record.id))
            await required(snapshots).capture(self.record.id, instance, path)

    async def save_at_provider(self, key: str) -> dict[str, JsonValue]:
        images = self._driver.provider_images
        with self._standing_still(at_rest=bool(images and images.at_rest)) as instance:
            return await required(images).save(key, self.record.id, instance)

    async def largest_disk(self) -> int | None:
        return (await capabilities_of(self._driver)).max_limits.disk

    async def grow_disk(self, size: int) -> int:
        """Return the capacity that the sandbox's root file system should show now. Raises `BackendError`."""
        return await required(self._driver.resizing).grow_disk(self.record.id, size)
