"""What callers do to sandboxes. Each change is recorded, and then the reconciler carries it out."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError
from sandyard.lifecycle import transitions
from sandyard.lifecycle.provisioning import Provisioner
from sandyard.lifecycle.reconciler import Live, Reconciler
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet, Route, Router
from sandyard.model.capabilities import DryRun
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import ID_PREFIX, Caller, SandboxRequest
from sandyard.model.sandbox import Outcome, SandboxInfo, State
from sandyard.store.database import Database
from sandyard.store.sandboxes import SandboxRecord


class _NoRoomError(Exception):
    """Another request took the place between the routing and the record."""


class Lifecycle:
    def __init__(self, database: Database, router: Router, provisioner: Provisioner, reconciler: Reconciler) -> None:
        self._database = database
        self._router = router
        self._provisioner = provisioner
        self._reconciler = reconciler

    async def _admit(self, request: SandboxRequest, fleet: Fleet, *, thorough: bool = False) -> Route:
        route = await self._router.route(request, fleet, thorough=thorough)
        if not route.placement and not (request.queue_timeout and route.waiting_for):
            raise route.refusal()
        return route

    async def dry_run(self, caller: Caller, request: SandboxRequest, fleet: Fleet) -> DryRun:
        route = await self._admit(request, fleet, thorough=True)
        await self._database.run(transitions.check_name, caller.tenant, request.name)
        return route.dry_run()

    async def create(
        self, change: Change, request: SandboxRequest, fleet: Callable[[], Fleet], wait: float
    ) -> SandboxInfo:
        intent, caller = change.intent("create", request), change.caller

        def record(db: Connection, route: Route | SandyardError) -> tuple[str, bool]:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return earlier.sandbox_id, True
            if isinstance(route, SandyardError):
                raise route
            new = SandboxRecord(
                id=new_id(ID_PREFIX),
                tenant=caller.tenant,
                owner=caller.owner,
                request_id=change.request_id,
                asked=request,
                request=route.request,
                created_at=time.time(),
            )
            if route.placement and not route.still_has_room(db, new.created_at):
                raise _NoRoomError
            transitions.request(db, new)
            intent.record(db, new.id, "done")
            if route.placement:
                transitions.place(db, new, route)
            else:
                transitions.enqueue(db, new.id, route)
            return new.id, False

        while True:
            route: Route | SandyardError
            try:
                route = await self._admit(request, fleet())
            except SandyardError as refusal:
                route = refusal  # a replay gets its sandbox, even where a new request would be refused
            with suppress(_NoRoomError):
                sandbox_id, replayed = await self._database.run(record, route)
                return self._info(await self._advance(sandbox_id, wait), replayed=replayed)

    def _info(self, record: SandboxRecord, *, replayed: bool = False) -> SandboxInfo:
        info, progress = record.info(replayed=replayed), self._provisioner.progress(record.id)
        return info.model_copy(update={"progress": progress}) if progress else info

    async def _advance(self, sandbox_id: str, wait: float) -> SandboxRecord:
        """The record once there is nothing more to do for it, or as it is after `wait` seconds."""
        work = self._reconciler.advance(sandbox_id)
        await asyncio.wait([work], timeout=wait)
        return work.result() if work.done() else await self._database.run(transitions.load, sandbox_id)

    async def resolve(self, caller: Caller, reference: str) -> SandboxRecord:
        return await self._database.run(transitions.resolve, caller.tenant, reference)

    async def describe(self, caller: Caller, reference: str, wait: float) -> SandboxInfo:
        """Waits for a start or a cleanup that is under way. A sandbox that seems ready is looked at first."""
        record = await self.resolve(caller, reference)
        if record.state == State.READY and not self._reconciler.live(record.id):
            wait = max(wait, 5)
        return self._info(await self._advance(record.id, wait) if wait else record)

    async def delete(self, change: Change, reference: str, outcome: Outcome, wait: float) -> SandboxInfo:
        intent = change.intent("delete", reference, outcome)

        def record(db: Connection) -> tuple[str, bool]:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return earlier.sandbox_id, True
            found = transitions.resolve(db, change.caller.tenant, reference)
            state = State.CANCELLED if found.state.starting and outcome == "succeeded" else State(outcome)
            transitions.end(db, found.id, state, f"ended by {change.caller.owner}", request_id=change.request_id)
            intent.record(db, found.id, "done")
            return found.id, False

        # A sandbox that has already expired or failed must say so, not "deleted".
        await self.describe(change.caller, reference, 0)
        try:
            sandbox_id, replayed = await self._database.run(record)
        except SandyardError as error:
            if error.subtype != "database":
                raise
            # The sandbox may be what fills the disk, so here alone the act comes before the record.
            if (found := await self.resolve(change.caller, reference)).state != State.READY:
                raise
            async with self._reconciler.locks(found.id):
                with suppress(BackendError):
                    await self._reconciler.driver(found).delete(found.id)
                try:
                    sandbox_id, replayed = await self._database.run(record)
                except SandyardError as again:
                    again.effect = "unknown"
                    raise
        self._provisioner.interrupt(sandbox_id)
        return (await self._advance(sandbox_id, wait)).info(replayed=replayed)

    async def extend(self, change: Change, reference: str, ttl: float) -> SandboxInfo:
        intent = change.intent("extend", reference, ttl)

        def begin(db: Connection) -> tuple[SandboxRecord, bool, bool]:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return transitions.load(db, earlier.sandbox_id), earlier.status == "done", True
            found = transitions.resolve(db, change.caller.tenant, reference)
            if found.state != State.READY:
                raise found.info().unusable()
            intent.record(db, found.id, "pending", result=time.time() + ttl)
            return found, False, False

        record, done, replayed = await self._database.run(begin)
        if done:
            return record.info(replayed=True)
        try:
            async with self._reconciler.locks(record.id):
                record = await self._reconciler.enforce_extensions(record)
        except BackendError as cause:
            error = await self.explain_loss(record.id, str(cause))
            if error.retryable:  # it stays on record, and holds once the sandbox can be reached
                error.effect = "unknown"
            else:
                await self._database.run(intent.release)
            raise error from cause
        if record.state.final:
            raise record.info().unusable()
        return record.info(replayed=replayed)

    async def attach(self, caller: Caller, reference: str) -> Live:
        """The sandbox's data plane, or the error that says why it has none."""
        if (live := self._reconciler.live(reference)) and live.record.tenant == caller.tenant:
            return live
        record = await self.resolve(caller, reference)
        if record.state == State.READY and not self._reconciler.live(record.id):
            record = await self._advance(record.id, 30)
        if record.state == State.READY and (live := self._reconciler.live(record.id)):
            return live
        raise _unreachable(record, "its backend does not answer")

    async def explain_loss(self, sandbox_id: str, cause: str) -> SandyardError:
        return _unreachable(await self._advance(sandbox_id, 30), cause)

    @asynccontextmanager
    async def using(self, live: Live) -> AsyncIterator[None]:
        """Around a call that only reads: turns a lost connection into what happened to the sandbox."""
        try:
            yield
        except PlaneLostError as loss:
            raise await self.explain_loss(live.record.id, str(loss)) from loss
        except SandyardError as error:
            raise error.about(sandbox_id=live.record.id) from None


def _unreachable(record: SandboxRecord, cause: str) -> SandyardError:
    if record.state != State.READY:
        return record.info().unusable()
    message = f"sandbox {record.id} cannot be reached just now ({cause}); try again"
    return SandyardError(ErrorCode.UNAVAILABLE, "sandbox_unreachable", message, retryable=True, sandbox_id=record.id)
