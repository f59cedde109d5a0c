"""What callers do to sandboxes. Each change is recorded, and then the reconciler carries it out."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant
from sandyard.admission.identity import check_inheritance, check_reach
from sandyard.admission.tenants import Tenancy
from sandyard.backends.contract import BackendError
from sandyard.lifecycle import admitting, clocks, transitions, work
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.provisioning import Provisioner
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.report import report_of
from sandyard.lifecycle.requests import BULK_DELETE, Change, Intent, new_id
from sandyard.lifecycle.router import Fleet, Route, Router, why_full
from sandyard.model.access import Caller
from sandyard.model.capabilities import DryRun, Report
from sandyard.model.errors import ErrorCode, ErrorInfo, Hint, SandyardError, error_from, invalid, outcome_unknown
from sandyard.model.mounts import Decision
from sandyard.model.names import ID_PREFIX
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import Amendment, SandboxRequest
from sandyard.model.sandbox import Action, Cleanup, Outcome, SandboxInfo, Selection, State
from sandyard.store import nodes, sandboxes, spares
from sandyard.store.database import Database
from sandyard.store.nodes import Node
from sandyard.store.records import Goal, Placement, SandboxRecord, Supplies

_T = TypeVar("_T")
_Terms = tuple[Placement, int | None] | SandyardError

_MOST_DELETED = 10_000
_LOOK_AGAIN = 0.1  # at what another server is doing


class _NoRoomError(Exception):
    """Another request took the place between the routing and the record."""


class Supplier(Protocol):
    async def resolve(self, caller: Caller, request: SandboxRequest, fleet: Fleet) -> tuple[SandboxRequest, Supplies]:
        """Fills in its template's defaults, and pins all that it names."""

    def claim(self, db: Connection, record: SandboxRecord) -> None:
        """In the transaction that records it, so that nothing can be deleted in between."""


class Lifecycle:
    def __init__(
        self, database: Database, router: Router, provisioner: Provisioner, reconciler: Reconciler, supplier: Supplier
    ) -> None:
        self._supplier = supplier
        self._database = database
        self._router = router
        self._provisioner = provisioner
        self._reconciler = reconciler
        self.vetters: list[Callable[[Applicant, SandboxRequest], None]] = []  # each can refuse a create

    async def route(
        self,
        caller: Caller,
        request: SandboxRequest,
        fleet: Fleet,
        supplies: Supplies | None = None,
        *,
        confirmed: bool,
        thorough: bool = False,
    ) -> Route:
        self._router.check_disk(fleet)
        if not supplies:
            request, supplies = await self._supplier.resolve(caller, request, fleet)
        applicant = Applicant.of(caller, fleet.tenants[caller.tenant], confirmed=confirmed, supplies=supplies)
        check_inheritance(caller, request)
        for vet in self.vetters:
            vet(applicant, request)
        route = await self._router.route(applicant.fitted(request), fleet, applicant, thorough=thorough)
        if not route.placement and not (request.queue_timeout and route.offer):
            raise route.refusal()
        return route

    async def dry_run(self, caller: Caller, request: SandboxRequest, fleet: Fleet) -> DryRun:
        route = await self.route(caller, request, fleet, confirmed=False, thorough=True)
        await self._database.run(transitions.check_name, caller.tenant, request.name)
        return await self._database.run(admitting.dry_run, route)

    async def create(
        self,
        change: Change,
        request: SandboxRequest,
        fleet: Callable[[], Fleet],
        wait: float,
        *,
        confirm: bool = False,
        supplies: Supplies | None = None,
        intent: Intent | None = None,
    ) -> SandboxInfo:
        """`supplies` and `intent` are for a create that is a part of another request."""
        intent, caller = intent or change.intent("create", request), change.caller
        admission = Admission(change, intent, request.task_id)

        def record(route: Route | SandyardError, shape: str | None, db: Connection) -> tuple[str, bool]:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return earlier.sandbox_id, True
            if isinstance(route, SandyardError):
                raise route
            if route.placement and not route.still_has_room(db, time.time()):
                raise _NoRoomError
            transitions.check_name(db, caller.tenant, request.name)
            grant, decision = admission.create(db, route)
            spare = spares.claim(db, shape) if shape else None
            new = SandboxRecord(
                id=spare.sandbox_id if spare else new_id(ID_PREFIX),
                tenant=caller.tenant,
                owner=caller.owner,
                request_id=change.request_id,
                asked=route.asked,
                request=route.request,
                origin=route.origin,
                created_at=time.time(),
                grant=grant,
                mounts=tuple(grant.supplies.mounts),
                node=self._database.node,
                holder=self._reconciler.leases.holder,
            )
            transitions.request(db, new, decision, route, spare.pool if spare else None)
            self._supplier.claim(db, new)
            intent.record(db, new.id, "done")
            if not spare:
                self._provisioner.untouched.add(new.id)
            return new.id, False

        while True:
            route: Route | SandyardError
            try:
                route = await self.route(caller, request, fleet(), supplies, confirmed=confirm)
            except SandyardError as refusal:
                route = refusal  # a replay gets its sandbox, even where a new request would be refused
            shape = None if isinstance(route, SandyardError) else self._provisioner.spares.shape_for(route)
            with suppress(_NoRoomError):
                sandbox_id, replayed = await admission.run(self._database, partial(record, route, shape))
                if node := await self._silent_owner(made := await self._advance(sandbox_id, wait)):
                    error = node.unreachable(f"sandbox {made.id}", "is down", for_good=True)
                    raise error.about(sandbox_id=made.id).after_acting()
                return self._info(made, replayed=replayed)

    def _info(self, record: SandboxRecord, *, replayed: bool = False) -> SandboxInfo:
        info, progress = record.info(replayed=replayed), self._provisioner.progress(record.id)
        return info.model_copy(update={"progress": progress}) if progress else info

    async def _advance(self, sandbox_id: str, wait: float) -> SandboxRecord:
        """The record once there is nothing more to do for it, or as it is after `wait` seconds."""
        deadline = time.monotonic() + wait
        while True:
            turn = self._reconciler.advance(sandbox_id)
            await asyncio.wait([turn], timeout=max(deadline - time.monotonic(), 0))
            if not turn.done() or isinstance(turn.exception(), SandyardError):  # the record still holds
                return await self._database.run(transitions.load, sandbox_id)
            record = turn.result()
            under_way = record.state.starting or record.goal or record.cleanup == Cleanup.PENDING
            if record.node == self._database.node or not under_way or time.monotonic() > deadline:
                return record
            if await self._silent_owner(record):
                return record
            await asyncio.sleep(_LOOK_AGAIN)

    async def _silent_owner(self, record: SandboxRecord) -> Node | None:
        """The other node that it is bound to, if that is down."""
        if record.node == self._database.node or record.is_history or not record.pinned:
            return None
        node = (await self._database.run(nodes.everyone)).get(record.node)
        return node if node and not node.is_heard else None

    async def resolve(self, caller: Caller, reference: str) -> SandboxRecord:
        return await self._database.run(transitions.resolve, caller.tenant, reference)

    async def describe(self, caller: Caller, reference: str, wait: float) -> SandboxInfo:
        """Waits for a change or a cleanup that is under way."""
        record = await self.current(caller, reference)
        return self._info(await self._advance(record.id, wait) if wait else record)

    async def current(self, caller: Caller, reference: str) -> SandboxRecord:
        """One that seems up and is not connected, or whose time is over, is looked at first."""
        record = await self.resolve(caller, reference)
        live = self._reconciler.planes.get(record.id)
        alarm = clocks.next_alarm(record, live, time.time())
        stale = (record.state.up and not live) or (alarm and alarm[0] <= time.time())
        return await self._advance(record.id, 5) if stale else record

    async def report(self, caller: Caller, reference: str) -> Report:
        record = await self.current(caller, reference)
        return report_of(record, self._reconciler.driver(record) if record.instance else None)

    async def delete(
        self, change: Change, reference: str, outcome: Outcome, wait: float, decision: Decision | None = None
    ) -> SandboxInfo:
        intent = change.intent("delete", reference, outcome, *filter(None, [decision]))

        def record(db: Connection) -> tuple[str, bool]:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return earlier.sandbox_id, True
            found = transitions.resolve(db, change.caller.tenant, reference)
            work.decide(db, found, decision, needed=outcome in ("deleted", "succeeded"))
            _end(
                db,
                change,
                found.id,
                State.CANCELLED if found.state.starting and outcome == "succeeded" else State(outcome),
            )
            intent.record(db, found.id, "done")
            return found.id, False

        # A sandbox that has already expired or failed must say so, not "deleted".
        await self._reconciler.planes.settle((await self.current(change.caller, reference)).id)
        try:
            sandbox_id, replayed = await self._database.run(record)
        except SandyardError as error:
            if error.subtype != "database" or self._database.is_shared:
                raise
            # The sandbox may be what fills the disk, so here alone the act comes before the record.
            if (found := await self.resolve(change.caller, reference)).state.starting or not found.instance:
                raise
            async with self._reconciler.locks(found.id):
                with suppress(BackendError):
                    await self._reconciler.driver(found).delete(found.id)
                try:
                    sandbox_id, replayed = await self._database.run(record)
                except SandyardError as again:
                    again.effect = "unknown"
                    raise
        return (await self._finish(sandbox_id, wait)).info(replayed=replayed)

    async def _finish(self, sandbox_id: str, wait: float) -> SandboxRecord:
        self._provisioner.interrupt(sandbox_id)
        return await self._advance(sandbox_id, wait)

    async def delete_all(self, change: Change, wanted: Selection, wait: float) -> list[SandboxInfo]:
        """A repeat is about the same sandboxes, whichever match by then."""
        intent = change.intent(BULK_DELETE, wanted.model_dump(mode="json", exclude_defaults=True))

        def record(db: Connection) -> tuple[list[str], bool]:
            if (earlier := intent.earlier(db)) and isinstance(earlier.result, list):
                return [*map(str, earlier.result)], True
            found = sandboxes.search(db, change.caller.tenant, wanted, before=None, limit=_MOST_DELETED)
            if found.next_page:
                raise invalid(f"more than {_MOST_DELETED:,} sandboxes match; narrow the filter", "too_many_sandboxes")
            for info in found.items:
                _end(db, change, info.id, State.DELETED)
            intent.record(db, None, "done", result=[info.id for info in found.items])
            return [info.id for info in found.items], False

        await self._reconciler.caught_up()
        seen = await self._database.run(
            sandboxes.search, change.caller.tenant, wanted, before=None, limit=_MOST_DELETED
        )
        await asyncio.gather(*(self._reconciler.planes.settle(info.id) for info in seen.items if info.state.up))
        ids, replayed = await self._database.run(record)
        ended = await asyncio.gather(*(self._finish(sandbox_id, wait) for sandbox_id in ids))
        return [record.info(replayed=replayed) for record in ended]

    async def _settled(self, intent: Intent, sandbox_id: str, wait: float, *, replayed: bool) -> SandboxInfo:
        """The answer to a change that is on record."""

        def outcome(db: Connection) -> SandboxInfo | SandyardError:
            info, operation = transitions.load(db, sandbox_id).info(replayed=replayed), intent.earlier(db)
            if not operation:  # the sandbox's end, or its stop, came first
                return info.unusable()
            if operation.status == "failed":
                intent.release(db)
                return error_from(ErrorInfo.model_validate(operation.result))
            if operation.status == "pending":
                message = f"the {intent.kind} of {sandbox_id} is on record, and will hold once its backend answers"
                return outcome_unknown("pending", message, intent.request_id).about(sandbox_id=sandbox_id)
            return info

        await self._advance(sandbox_id, wait)
        if isinstance(answer := await self._database.run(outcome), SandyardError):
            raise answer
        return answer

    async def extend(
        self, change: Change, reference: str, ttl: float, fleet: Callable[[], Fleet], wait: float
    ) -> SandboxInfo:
        intent = change.intent("extend", reference, ttl)
        admission, tenancy = Admission(change, intent), _tenancy(change.caller, fleet)

        def record(db: Connection) -> tuple[str, bool]:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return earlier.sandbox_id, True
            found, deadline = transitions.resolve(db, change.caller.tenant, reference), time.time() + ttl
            if not found.state.up:
                raise found.info().unusable()
            sandboxes.save(db, admission.extend(db, found, _or_raise(tenancy), ttl))
            intent.record(db, found.id, "pending", result=deadline)
            return found.id, False

        sandbox_id, replayed = await admission.run(self._database, record)
        return await self._settled(intent, sandbox_id, wait, replayed=replayed)

    async def amend(self, change: Change, reference: str, terms: Amendment) -> SandboxRecord:
        """The server alone enforces these. With none alive, its backend's own terms hold."""

        def record(db: Connection) -> str:
            if (found := transitions.resolve(db, change.caller.tenant, reference)).state.final:
                raise found.info().unusable()
            transitions.amend(db, found, terms, change.request_id)
            return found.id

        return await self._advance(await self._database.run(record), 30)

    async def switch(
        self,
        change: Change,
        reference: str,
        action: Action,
        fleet: Callable[[], Fleet],
        wait: float,
        ttl: float | None = None,
    ) -> SandboxInfo:
        """Stops, pauses or resumes. One that is already as wanted is left alone."""
        intent = change.intent(action, reference, ttl)
        admission, tenancy = Admission(change, intent), _tenancy(change.caller, fleet)
        asked = Goal(action=action, why=f"asked by {change.caller.owner}", request_id=change.request_id, ttl=ttl)

        def record(seen: SandboxRecord, terms: _Terms | None, db: Connection) -> tuple[str, bool] | None:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return earlier.sandbox_id, True
            found, goal = transitions.load(db, seen.id), asked
            if found.goal or found.state != seen.state:
                return None
            if needed := _is_needed(found, goal):
                if terms:
                    placement, places = _or_raise(terms)
                    check_inheritance(change.caller, found.request)
                    _check_room(db, found := replace(found, placement=placement), places)
                    goal = goal.model_copy(update={"ttl": admission.resume(db, found, _or_raise(tenancy), ttl)})
                elif ttl:
                    found = admission.extend(db, found, _or_raise(tenancy), ttl)
                transitions.aim(db, found, goal.model_copy(update={"at": time.time()}) if action == "stop" else goal)
            intent.record(db, found.id, "pending" if needed else "done")
            return found.id, False

        deadline = time.monotonic() + wait
        while True:
            seen = await self.current(change.caller, reference)
            terms: _Terms | None = None
            if action == "resume" and seen.state == State.STOPPED:
                try:
                    terms = await self._router.readmit(seen, fleet())
                except SandyardError as refusal:
                    terms = refusal
            if recorded := await admission.run(self._database, partial(record, seen, terms)):
                return await self._settled(
                    intent, recorded[0], max(deadline - time.monotonic(), 0), replayed=recorded[1]
                )
            other = (await self._advance(seen.id, max(deadline - time.monotonic(), 0))).goal
            if other and (other == seen.goal or time.monotonic() > deadline):
                message = f"sandbox {seen.id} has a {other.action} pending; wait for that, or delete it"
                raise SandyardError(ErrorCode.CONFLICT, "change_pending", message, retryable=True, sandbox_id=seen.id)

    async def attach(self, caller: Caller, reference: str) -> Live:
        """The sandbox's data plane, or the error that says why it has none."""
        planes = self._reconciler.planes
        if not ((live := planes.get(reference)) and live.record.tenant == caller.tenant):
            record = await self.resolve(caller, reference)
            if record.state.up and not planes.get(record.id):
                record = await self._advance(record.id, 30)
            if not (record.state.up and (live := planes.get(record.id))):
                raise _unreachable(record, "its backend does not answer")
        check_reach(caller, live.record.id, live.record.request)
        if live.still:
            await live.still.wait()
        live.touch()
        return live

    async def explain_loss(self, sandbox_id: str, cause: str) -> SandyardError:
        return _unreachable(await self._advance(sandbox_id, 30), cause)

    @asynccontextmanager
    async def using(self, live: Live) -> AsyncIterator[None]:
        """Around a call that only reads: turns a lost connection into what happened to the sandbox."""
        try:
            with live.in_use():
                yield
        except PlaneLostError as loss:
            raise await self.explain_loss(live.record.id, str(loss)) from loss
        except SandyardError as error:
            if error.subtype == "sandbox_paused":
                error.hint = Hint(action="resume", command=f"sandyard resume {live.record.id}")
            raise error.about(sandbox_id=live.record.id) from None


def _tenancy(caller: Caller, fleet: Callable[[], Fleet]) -> Tenancy | SandyardError:
    """A bad config refuses only what needs admission: not a replay, and not a stop."""
    try:
        return fleet().tenants[caller.tenant]
    except SandyardError as error:
        return error


def _or_raise(value: _T | SandyardError) -> _T:
    if isinstance(value, SandyardError):
        raise value
    return value


def _end(db: Connection, change: Change, sandbox_id: str, state: State) -> None:
    transitions.end(db, sandbox_id, state, f"ended by {change.caller.owner}", request_id=change.request_id)


def require_feature(record: SandboxRecord, feature: str) -> None:
    if record.placement and feature not in record.placement.features:
        message = f"backend {record.placement.backend} does not offer {feature}"
        hint = Hint(action="list", command="sandyard backends")
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message, hint=hint, sandbox_id=record.id)


def _is_needed(record: SandboxRecord, goal: Goal) -> bool:
    """Raises if it cannot be done."""
    state = record.state
    if state.final or state.starting or (state, goal.action) == (State.STOPPED, "pause"):
        raise record.info().unusable()
    if goal.action == "resume":
        return state != State.READY or goal.ttl is not None
    require_feature(record, goal.action)
    return state != (State.STOPPED if goal.action == "stop" else State.PAUSED)


def _check_room(db: Connection, record: SandboxRecord, places: int | None) -> None:
    assert record.placement
    if why := why_full(db, record.placement, places, math.inf):
        message = f"sandbox {record.id} stays stopped: {record.placement.backend} {why}"
        raise SandyardError(
            ErrorCode.UNAVAILABLE, "capacity_unavailable", message, retryable=True, sandbox_id=record.id
        )


def _unreachable(record: SandboxRecord, cause: str) -> SandyardError:
    if not record.state.up:
        return record.info().unusable()
    message = f"sandbox {record.id} cannot be reached just now ({cause}); try again"
    return SandyardError(ErrorCode.UNAVAILABLE, "sandbox_unreachable", message, retryable=True, sandbox_id=record.id)
