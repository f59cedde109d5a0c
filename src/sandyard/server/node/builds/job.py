"""One request for a build, while it is under way."""

import asyncio
from dataclasses import dataclass, field

from sandyard.model.base import printable
from sandyard.model.catalog import BuildRequest
from sandyard.model.storage import StorageLimits
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.store.database import Database

_MAX_UNREAD = 256


@dataclass
class Job:
    context: RequestContext
    request: BuildRequest
    fleet: Fleet
    limits: StorageLimits
    confirm: bool
    log: asyncio.Queue[str | None] = field(default_factory=asyncio.Queue)
    has_run: bool = False
    has_changed_store: bool = False  # so that something may be left there which nothing needs
    ending: asyncio.Task[None] | None = None  # the deletion of the last step's sandbox, while the build goes on
    fresh_caches: set[str] = field(default_factory=set)  # the cache mounts that `no_cache` need not empty again

    def say(self, line: str) -> None:
        self.log.put_nowait(printable(line) + "\n")

    async def pass_on(self, output: str) -> None:
        """Add a command's output to the log, and wait if its reader is far behind."""
        self.log.put_nowait(output)
        while self.log.qsize() > _MAX_UNREAD:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def sandbox_ended(self) -> None:
        if self.ending:
            await asyncio.shield(self.ending)

    async def note_run(self, database: Database) -> None:
        """Put the request on record before its first command. From then on, a repeat could do something twice."""
        if not self.has_run:
            self.has_run = True
            await database.run(self.context.record, None, "pending")
