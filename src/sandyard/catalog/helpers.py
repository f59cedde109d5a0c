"""The sandboxes that the server makes for a build's step or a template's trial. They are admitted as the caller's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandyard.concurrency import Tasks
from sandyard.lifecycle import transitions
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.service import Lifecycle
from sandyard.model.access import Caller
from sandyard.model.errors import SandyardError
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Outcome
from sandyard.store import operations, uses
from sandyard.store.database import Database
from sandyard.store.records import Supplies


class Helpers:
    def __init__(self, database: Database, lifecycle: Lifecycle) -> None:
        self._database, self._lifecycle, self._tasks = database, lifecycle, Tasks()

    async def _end(self, made: Change, outcome: Outcome) -> None:
        operation = await self._database.run(operations.get, made.caller.tenant, made.request_id)
        if operation and operation.sandbox_id:
            await self._lifecycle.delete(Change(made.caller, new_id("req_")), operation.sandbox_id, outcome, 30)

    @asynccontextmanager
    async def running(
        self, change: Change, request: SandboxRequest, supplies: Supplies, fleet: Fleet, *, confirm: bool
    ) -> AsyncIterator[Live]:
        own, labels = Change(change.caller, new_id("req_")), {f"sandyard.{supplies.serves}": change.request_id}
        outcome: Outcome = "cancelled"
        try:
            request = request.model_copy(update={"labels": labels})
            wait = request.startup_timeout + 30
            info = await self._lifecycle.create(own, request, lambda: fleet, wait, confirm=confirm, supplies=supplies)
            yield await self._lifecycle.attach(own.caller, info.id)
            outcome = "succeeded"
        finally:
            with suppress(SandyardError):  # its ttl ends it
                await asyncio.shield(self._tasks.spawn(self._end(own, outcome), expected=SandyardError))

    async def end_leftovers(self, node: str) -> None:
        """Those that `node` made, when it has no work under way that could need one."""
        for sandbox_id in await self._database.run(uses.users, uses.HELPERS):
            record = await self._database.run(transitions.load, sandbox_id)
            made = await self._database.run(operations.get, record.tenant, record.request_id)
            if not made or made.node != node:
                continue
            change = Change(Caller.the_server(record.tenant), new_id("req_"))
            self._tasks.spawn(self._lifecycle.delete(change, sandbox_id, "cancelled", 30), expected=SandyardError)

    async def close(self) -> None:
        await self._tasks.close()
