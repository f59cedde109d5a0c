"""Images that a provider saves or builds, and keeps. It may charge for them, so none is left there unaccounted for."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.backends.registry import Drivers, required
from sandyard.concurrency import Tasks
from sandyard.images import deriving
from sandyard.images.manifests import digest_of
from sandyard.model.errors import SandyardError
from sandyard.model.image import Image, ProviderCopy
from sandyard.server.store import images, nodes, provider_images
from sandyard.server.store.database import Database
from sandyard.server.store.provider_images import ProviderImageRecord
from sandyard.server.store.records import Placement

_log = logging.getLogger(__name__)

_REMOVAL_TIMEOUT = 30
_REMOVAL_WAIT = 5  # any tenant's call may be the one that waits
_RETRY_AFTER = 10
_MAY_APPEAR_FOR = 86400  # a save or a build that gave no answer can go on at the provider


class ProviderImageStore:
    def __init__(self, database: Database, drivers: Drivers, tasks: Tasks) -> None:
        self._database = database
        self._drivers = drivers
        self._tasks = tasks
        self._held: list[str] = []
        self._removing: set[str] = set()
        self._tried_at: dict[str, float] = {}  # of those whose removal has been tried, and is not confirmed

    def hold(self, key: str, holds: ExitStack) -> None:
        """Keep an image until `holds` closes, even if no record refers to it."""
        self._held.append(key)
        holds.callback(self._held.remove, key)

    async def make(
        self, placement: Placement, work: Callable[[str], Awaitable[dict[str, JsonValue]]], holds: ExitStack
    ) -> Image:
        """Call `work` with a new key. What it makes is removed, unless its image is recorded before `holds` closes."""
        key = f"sandyard-{secrets.token_hex(10)}"
        self.hold(key, holds)
        record = ProviderImageRecord(key, self._database.node, placement.driver, placement.options, {}, time.time())
        await self._database.run(provider_images.add, record)
        handle = await work(key)
        await self._database.run(provider_images.set_handle, key, handle)
        size = placement.size.model_dump(include={"cpus", "memory"}, exclude_none=True)
        copy = ProviderCopy(key=key, backend=placement.backend, handle=handle, size=size)
        empty = deriving.nothing(placement.arch, placement.driver)
        return empty.model_copy(update={"digest": digest_of(key.encode()), "at_provider": copy})

    def _unused(self, db: Connection) -> list[ProviderImageRecord]:
        """Read in the order in which an image is made, so that one cannot slip through between two reads."""
        if not (records := provider_images.everything(db)):
            return []
        others = {*nodes.alive(db)} - {self._database.node}  # only its own node knows whether one is under way
        needed = {*self._held}
        images.forget_held(db)
        needed |= {copy.key for record in images.find(db) if (copy := record.image.at_provider)}
        return [record for record in records if record.key not in needed and record.node not in others]

    async def _remove(self, record: ProviderImageRecord) -> None:
        is_first_try = record.key not in self._tried_at
        try:
            driver = self._drivers.get(record.driver, record.options)
            async with asyncio.timeout(_REMOVAL_TIMEOUT):
                await required(driver.provider_images).remove(record.key, record.handle or None)
        except (BackendError, SandyardError, TimeoutError) as error:
            if is_first_try:
                _log.warning(
                    "%s still has the image %s, which will be tried again: %s", record.driver, record.key, error
                )
            return
        finally:
            self._removing.remove(record.key)
            self._tried_at[record.key] = time.monotonic()
        if record.handle or time.time() > record.created_at + _MAY_APPEAR_FOR:
            await self._database.run(provider_images.remove, record.key)
            self._tried_at.pop(record.key, None)

    def _is_due(self, record: ProviderImageRecord) -> bool:
        """One that may yet appear is looked for less often as it gets older."""
        pause = _RETRY_AFTER if record.handle else max(_RETRY_AFTER, (time.time() - record.created_at) / 10)
        return (
            record.key not in self._removing and self._tried_at.get(record.key, -math.inf) + pause <= time.monotonic()
        )

    async def tidy(self) -> None:
        """Have providers remove what no image refers to. A removal that is slow goes on after this returns."""
        unused = await self._database.run(self._unused)
        if due := [each for each in unused if self._is_due(each)]:
            self._removing |= {each.key for each in due}
            removals = [self._tasks.spawn(self._remove(each), expected=SandyardError) for each in due]
            await asyncio.wait(removals, timeout=_REMOVAL_WAIT)
