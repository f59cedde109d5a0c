"""The sandboxes that the server makes for a build's step or a template's trial. They are admitted as the caller's."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from sandyard.concurrency import Tasks
from sandyard.model.access import Caller
from sandyard.model.errors import SandyardError
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Outcome
from sandyard.server.control import transitions
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext, Requests
from sandyard.server.control.sandboxes import Sandboxes
from sandyard.server.control.startup import LONGEST_PULL
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.runners import Runners
from sandyard.server.store import idempotency, uses
from sandyard.server.store.database import Database
from sandyard.server.store.records import ResolvedSources

_CLEANUP_TIMEOUT = 30


@dataclass
class Helpers:
    _database: Database
    _requests: Requests
    _sandboxes: Sandboxes
    _runners: Runners
    _tasks: Tasks

    async def _delete(self, caller: Caller, sandbox_id: str, outcome: Outcome) -> None:
        await self._sandboxes.delete(self._requests.context(caller, "delete"), sandbox_id, outcome)
        await self._sandboxes.cleaned_up(sandbox_id, _CLEANUP_TIMEOUT)

    async def _end(self, create: RequestContext, outcome: Outcome) -> None:
        made = await self._database.run(create.stored)
        if made and made.sandbox_id:
            await self._delete(create.caller, made.sandbox_id, outcome)

    @asynccontextmanager
    async def running(
        self,
        context: RequestContext,
        request: SandboxRequest,
        resolved: ResolvedSources,
        fleet: Fleet,
        *,
        confirm: bool,
    ) -> AsyncIterator[SandboxConnection]:
        create = context.step("create")
        request = request.model_copy(update={"labels": {f"sandyard.{resolved.serves}": context.request_id}})
        outcome: Outcome = "cancelled"
        try:
            sandbox_id = await self._sandboxes.create(
                create, request, lambda: fleet, confirm=confirm, resolved=resolved
            )
            await self._sandboxes.started(sandbox_id, request.startup_timeout + LONGEST_PULL + 30)
            yield await self._runners.connect(context.caller, sandbox_id)
            outcome = "succeeded"
        finally:
            with suppress(SandyardError):  # its ttl ends it
                await asyncio.shield(self._tasks.spawn(self._end(create, outcome), expected=SandyardError))

    async def end_leftovers(self, node: str) -> None:
        """Delete those that `node` made. Call it only when that node has no work under way that could need one."""
        for sandbox_id in await self._database.run(uses.users, uses.HELPERS):
            record = await self._database.run(transitions.load, sandbox_id)
            made = await self._database.run(idempotency.get, record.tenant, record.request_id)
            if made and made.node == node:
                deleting = self._delete(Caller.the_server(record.tenant), sandbox_id, "cancelled")
                self._tasks.spawn(deleting, expected=SandyardError)
