"""What callers do to sandboxes. Each change is recorded, and then the reconciler carries it out."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from sqlalchemy import Connection

from sandyard.admission.routing import route
from sandyard.backends.contract import BackendError
from sandyard.backends.registry import Backend, Drivers
from sandyard.lifecycle import transitions
from sandyard.lifecycle.reconciler import Live, Reconciler
from sandyard.lifecycle.requests import Change, new_id
from sandyard.model.capabilities import BackendInfo
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import ID_PREFIX, Caller, SandboxRequest
from sandyard.model.sandbox import Outcome, SandboxInfo, State
from sandyard.store.database import Database
from sandyard.store.sandboxes import Placement, SandboxRecord

Backends = Callable[[], list[Backend]]


class Lifecycle:
    def __init__(self, database: Database, drivers: Drivers, reconciler: Reconciler) -> None:
        self._database = database
        self._drivers = drivers
        self._reconciler = reconciler

    async def backends(self, configured: list[Backend], *, refresh: bool = False) -> list[BackendInfo]:
        return [
            BackendInfo(
                name=backend.name,
                driver=backend.driver,
                capabilities=await self._drivers.of(backend).capabilities(refresh=refresh),
            )
            for backend in configured
        ]

    async def _place(self, request: SandboxRequest, configured: list[Backend]) -> Placement:
        capabilities = {info.name: info.capabilities for info in await self.backends(configured)}
        name = route(request, capabilities)
        backend = next(backend for backend in configured if backend.name == name)
        return Placement(
            backend=name,
            driver=backend.driver,
            options=backend.options,
            isolation=capabilities[name].isolation,
            cost_class=capabilities[name].cost_class,
        )

    async def create(self, change: Change, request: SandboxRequest, backends: Backends, wait: float) -> SandboxInfo:
        intent, caller = change.intent("create", request), change.caller
        placed: Placement | SandyardError
        try:
            placed = await self._place(request, backends())
        except SandyardError as refusal:
            placed = refusal  # a replay gets its sandbox, even where a new request would be refused

        def record(db: Connection) -> tuple[str, bool]:
            if earlier := intent.earlier(db):
                return earlier.sandbox_id, True
            if isinstance(placed, SandyardError):
                raise placed
            new = SandboxRecord(
                id=new_id(ID_PREFIX),
                tenant=caller.tenant,
                owner=caller.owner,
                request_id=change.request_id,
                request=request,
                placement=placed,
                state=State.REQUESTED,
                created_at=time.time(),
            )
            transitions.request(db, new)
            intent.record(db, new.id, "done")
            return transitions.provision(db, new).id, False

        sandbox_id, replayed = await self._database.run(record)
        return (await self._advance(sandbox_id, wait)).info(replayed=replayed)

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
        return (await self._advance(record.id, wait) if wait else record).info()

    async def delete(self, change: Change, reference: str, outcome: Outcome, wait: float) -> SandboxInfo:
        intent = change.intent("delete", reference, outcome)

        def record(db: Connection) -> tuple[str, bool]:
            if earlier := intent.earlier(db):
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
            found = await self.resolve(change.caller, reference)
            async with self._reconciler.locks(found.id):
                with suppress(BackendError):
                    await self._reconciler.driver(found).delete(found.id)
                try:
                    sandbox_id, replayed = await self._database.run(record)
                except SandyardError as again:
                    again.effect = "unknown"
                    raise
        return (await self._advance(sandbox_id, wait)).info(replayed=replayed)

    async def extend(self, change: Change, reference: str, ttl: float) -> SandboxInfo:
        intent = change.intent("extend", reference, ttl)

        def begin(db: Connection) -> tuple[SandboxRecord, float | None, bool]:
            if earlier := intent.earlier(db):
                assert isinstance(earlier.result, float)
                unfinished = earlier.result if earlier.status == "pending" else None
                return transitions.load(db, earlier.sandbox_id), unfinished, True
            found, deadline = transitions.resolve(db, change.caller.tenant, reference), time.time() + ttl
            if found.state != State.READY:
                raise found.info().unusable()
            intent.record(db, found.id, "pending", result=deadline)
            return found, deadline, False

        def finish(db: Connection, deadline: float) -> SandboxRecord:
            intent.settle(db, "done", deadline)
            return transitions.extend(db, record.id, deadline, change.request_id)

        record, deadline, replayed = await self._database.run(begin)
        if deadline is None:
            return record.info(replayed=True)
        assert record.instance
        try:
            async with self._reconciler.locks(record.id):
                deadline = await self._reconciler.driver(record).extend(record.id, record.instance, deadline)
        except BackendError as error:
            await self._database.run(intent.release)
            raise await self.explain_loss(record.id, str(error)) from error
        record = await self._database.run(finish, deadline)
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
