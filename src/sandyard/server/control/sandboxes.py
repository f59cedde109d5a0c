"""What callers do to sandboxes. Each change is admitted and recorded here, and then the node carries it out."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from sqlalchemy import Connection

from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, RefusalError, SandyardError, invalid, outcome_unknown
from sandyard.model.mounts import Decision
from sandyard.model.names import ID_PREFIX
from sandyard.model.request import AttachRequest, LifetimeUpdate, SandboxRequest, TimeLimits
from sandyard.model.sandbox import Action, Failure, FailureCategory, Outcome, SandboxInfo, Selection, State
from sandyard.model.validation import parse
from sandyard.server.control import dataset_work, transitions
from sandyard.server.control.admission.entitlements import Entitlements
from sandyard.server.control.admission.identity import check_inheritance, check_operator
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog.resolving import Resolver
from sandyard.server.control.config import Fleet
from sandyard.server.control.idempotency import RequestContext, error_of, new_id
from sandyard.server.control.leases import Leases, silent_owner
from sandyard.server.control.local_node import LocalNode
from sandyard.server.control.router import Route, Router, why_full
from sandyard.server.control.scheduler import Scheduler
from sandyard.server.store import pooled, sandboxes, stacks
from sandyard.server.store.database import Database
from sandyard.server.store.records import DesiredState, ResolvedSources, SandboxRecord

_MOST_DELETED = 10_000
_TIMED_OUT = Failure(category=FailureCategory.EXECUTION_TIMEOUT, message="its work was ended at its timeout")


class _NoRoomError(Exception):
    """Another request took the slot between the routing and the record."""


class _OvertakenError(Exception):
    """Another change came between a look at the sandbox and the record."""


def _end(
    db: Connection, context: RequestContext, sandbox_id: str, state: State, failure: Failure | None = None
) -> None:
    message = f"ended by {context.caller.owner}"
    transitions.end(db, sandbox_id, state, message, failure=failure, request_id=context.request_id)


def _is_needed(record: SandboxRecord, desired: DesiredState) -> bool:
    """Return whether the sandbox is not yet as desired. Raise if it cannot become so."""
    state = record.state
    if state.final or state.starting or (state, desired.action) == (State.STOPPED, "pause"):
        raise record.info().unusable()
    if desired.action != "resume":
        record.require(desired.action)
    if desired.terms:
        record.check_retain(desired.terms.retain)
    if desired.terms and desired.terms.on_expiry == "stop":
        record.require("stop")
    wanted = {"stop": State.STOPPED, "pause": State.PAUSED, "resume": State.READY}[desired.action]
    return state != wanted or desired.ttl is not None or desired.terms is not None


@dataclass
class Sandboxes:
    _database: Database
    _scheduler: Scheduler
    _router: Router
    _resolver: Resolver
    _leases: Leases
    _node: LocalNode

    async def resolve(self, caller: Caller, reference: str) -> SandboxRecord:
        return await self._database.run(transitions.resolve, caller.tenant, reference)

    async def current(self, caller: Caller, reference: str) -> SandboxRecord:
        """Like `resolve`, but first look at a sandbox that is not connected, or whose time is over."""
        return await self._node.current(await self.resolve(caller, reference))

    def _info(self, record: SandboxRecord) -> SandboxInfo:
        progress = self._node.progress(record.id)
        return record.info().model_copy(update={"progress": progress}) if progress else record.info()

    async def describe(self, caller: Caller, reference: str, wait: float = 0) -> SandboxInfo:
        """Wait up to `wait` seconds for a change or a cleanup that is under way."""
        record = await self.current(caller, reference)
        return self._info(await self._node.advance(record.id, wait) if wait else record)

    def _add(self, db: Connection, admission: Admission, route: Route, pool_key: str | None) -> SandboxRecord:
        context = admission.context
        if route.placement and not route.still_has_room(db, time.time()):
            raise _NoRoomError
        grant, decision = admission.create(db, route)
        claim = pooled.claim(db, pool_key) if pool_key else None
        new = SandboxRecord(
            id=claim.sandbox_id if claim else new_id(ID_PREFIX),
            tenant=context.tenant,
            owner=context.caller.owner,
            request_id=context.request_id,
            asked=route.asked,
            request=route.request,
            origin=route.origin,
            created_at=time.time(),
            grant=grant,
            mounts=tuple(grant.supplies.mounts),
            node=self._database.node,
            holder=self._leases.holder,
        )
        added = transitions.request(db, new, decision, route, claim.pool if claim else None)
        self._resolver.claim(db, new)
        context.record(db, new.id)
        return added

    async def create(
        self,
        context: RequestContext,
        request: SandboxRequest,
        fleet: Callable[[], Fleet],
        *,
        confirm: bool = False,
        confirm_key: bool = False,
        resolved: ResolvedSources | None = None,
    ) -> str:
        """Record a new sandbox, and return its ID. `resolved` is for an attachment, or a step of a build."""
        admission = Admission(context, request.task_id, confirms_key=confirm_key)
        while True:
            try:
                route = await self._scheduler.route(context.caller, request, fleet(), resolved, confirmed=confirm)
            except RefusalError as refusal:
                await self._database.run(admission.note_refusal, refusal)
                raise
            pool_key = None if resolved and resolved.attached else self._node.pool_key(route)
            try:
                record = await admission.run(self._add, admission, route, pool_key)
            except _NoRoomError:
                continue
            self._node.adopt(record)
            return record.id

    async def attach(
        self, context: RequestContext, wanted: AttachRequest, fleet: Callable[[], Fleet], *, confirm: bool
    ) -> str:
        """Record a sandbox for something that already runs, and return its ID. Policy judges it as it really is."""
        check_operator(context.caller)
        attachment = await self._router.look_up(wanted, fleet())
        stated = wanted.model_dump(exclude={"native_id", "on_end"}, exclude_none=True)
        found = {"isolation": attachment.resource.isolation, "network": attachment.resource.network}
        request, resolved = parse(SandboxRequest, stated | found), ResolvedSources(attached=attachment)
        return await self.create(context, request, fleet, confirm=confirm, resolved=resolved)

    async def started(self, sandbox_id: str, wait: float) -> SandboxInfo:
        """Return a new sandbox once it is ready or has failed, or as it is after `wait` seconds."""
        record = await self._node.advance(sandbox_id, wait)
        if record.node != self._database.node and (owner := await self._database.run(silent_owner, record)):
            error = owner.unreachable(f"sandbox {record.id}", "is down", pinned=True)
            raise error.about(sandbox_id=record.id).after_acting()
        return self._info(record)

    async def delete(
        self,
        context: RequestContext,
        reference: str,
        outcome: Outcome,
        decision: Decision | None = None,
        *,
        timed_out: bool = False,
    ) -> str:
        """Record a sandbox's end, and return its ID. `decision` says what becomes of its writable datasets."""
        if timed_out and outcome != "failed":
            raise invalid(f"timed_out says why a sandbox failed, and its outcome is {outcome}; give the outcome failed")

        def record_end(db: Connection) -> str:
            found = transitions.resolve(db, context.tenant, reference)
            if not found.state.final:
                found.check_alone("is deleted", "down")
            dataset_work.decide(db, found, decision, needed=outcome in ("deleted", "succeeded"))
            never_ran = found.state.starting and outcome == "succeeded"
            _end(
                db,
                context,
                found.id,
                State.CANCELLED if never_ran else State(outcome),
                _TIMED_OUT if timed_out else None,
            )
            context.record(db, found.id)
            return found.id

        # A sandbox that has already expired or failed must say so, not "deleted".
        seen = await self.current(context.caller, reference)
        await self._node.drain(seen.id)
        try:
            return await self._database.run(record_end)
        except SandyardError as error:
            if error.subtype != "database" or self._database.is_shared or seen.state.starting or not seen.instance:
                raise
        # The sandbox may be what fills the disk, so here alone the act comes before the record.
        async with self._node.deleted_first(seen):
            try:
                return await self._database.run(record_end)
            except SandyardError as error:
                error.effect = "unknown"
                raise

    async def delete_all(self, context: RequestContext, wanted: Selection) -> list[str]:
        """Record the end of every sandbox that matches, and return their IDs. A service takes its stack with it."""

        def search(db: Connection) -> list[SandboxInfo]:
            found = sandboxes.search(db, context.tenant, wanted, before=None, limit=_MOST_DELETED)
            if found.next_page:
                raise invalid(f"more than {_MOST_DELETED:,} sandboxes match; narrow the filter", "too_many_sandboxes")
            return found.items

        def record_ends(db: Connection) -> list[str]:
            ids = [info.id for info in search(db)]
            context.record(db, result=[*ids])
            for sandbox_id in ids:
                _end(db, context, sandbox_id, State.DELETED)
            return ids

        await self._node.caught_up()
        seen = await self._database.run(search)
        await asyncio.gather(*(self._node.drain(info.id) for info in seen if info.state.up))
        return await self._database.run(record_ends)

    async def cleaned_up(self, sandbox_id: str, wait: float) -> SandboxInfo:
        """Return a sandbox whose end is on record once it is cleaned up, or as it is after `wait` seconds."""
        self._node.interrupt(sandbox_id)
        return (await self._node.advance(sandbox_id, wait)).info()

    async def extend(
        self,
        context: RequestContext,
        reference: str,
        ttl: float,
        fleet: Fleet,
        *,
        exact: bool = False,
        confirm: bool = False,
    ) -> str:
        """Record that a sandbox is to live at least `ttl` from now, and with `exact` no longer. Return its ID."""
        admission = Admission(context, confirms_cost=confirm)

        def record_extension(db: Connection) -> str:
            deadline = time.time() + ttl
            found = transitions.resolve(db, context.tenant, reference)
            if not found.state.up:
                raise found.info().unusable()
            found.check_alone("is extended", "extend --ttl 1h")
            found = admission.extend(db, found, fleet.tenants[context.tenant], ttl)
            sandboxes.save(db, found)
            if exact:
                transitions.update_lifetime(
                    db, found, TimeLimits(ttl=max(deadline - time.time(), 0)), context.request_id
                )
            context.record(db, found.id, "pending", result=deadline)
            return found.id

        return await admission.run(record_extension)

    async def amend(self, context: RequestContext, reference: str, limits: TimeLimits) -> str:
        """Record new time limits, and return the sandbox's ID. Only a server enforces them, and not the backend."""

        def record_update(db: Connection) -> str:
            found = transitions.resolve(db, context.tenant, reference)
            if not (found.state.up or (found.state == State.STOPPED and limits.ttl is None)):
                raise found.info().unusable()
            found.check_alone("has its lifetime", "ps")
            found.check_retain(limits.retain)
            transitions.update_lifetime(db, found, limits, context.request_id)
            context.record(db, found.id)
            return found.id

        return await self._database.run(record_update)

    async def _try_desired_state(
        self, admission: Admission, seen: SandboxRecord, asked: DesiredState, fleet: Callable[[], Fleet]
    ) -> None:
        """A bad config refuses only what needs admission, so `fleet` is not called for a plain stop or pause."""
        context = admission.context
        boots = asked.action == "resume" and seen.state == State.STOPPED
        tenancy = fleet().tenants[context.tenant] if boots or asked.ttl else None
        offer = await self._router.readmit(seen, fleet(), asked.ttl) if boots else None

        def admit(db: Connection, found: SandboxRecord) -> tuple[SandboxRecord, DesiredState]:
            if tenancy and offer and (was := found.placement):
                placement, slots = offer
                check_inheritance(context.caller, found.request)
                there = Entitlements(tenancy.on(placement.backend), found.grant)
                found = replace(found, placement=placement, request=there.with_allowed_defaults(found.request))
                if why := why_full(db, tenancy, placement, slots, math.inf):
                    message = f"sandbox {found.id} stays stopped: {placement.backend} {why}"
                    error = SandyardError(ErrorCode.UNAVAILABLE, "capacity_unavailable", message, retryable=True)
                    raise error.about(sandbox_id=found.id)
                ttl = admission.resume(db, found, was, tenancy, asked.ttl or stacks.time_left(stacks.others(db, found)))
                if asked.ttl:  # it is stated, and so a hard limit
                    found = replace(found, request=found.request.model_copy(update={"renew_ttl": False}))
                return found, asked.model_copy(update={"ttl": ttl})
            if tenancy and asked.ttl:
                found = admission.extend(db, found, tenancy, asked.ttl)
            return found, asked.model_copy(update={"at": time.time()}) if asked.action == "stop" else asked

        def record(db: Connection) -> None:
            found = transitions.load(db, seen.id)
            if found.desired_state or found.state != seen.state:
                raise _OvertakenError
            if asked.ttl or asked.terms or (boots and any(map(transitions.halts_stack, stacks.others(db, found)))):
                found.check_alone("is resumed and extended", "start")
            if is_needed := _is_needed(found, asked):
                transitions.set_desired_state(db, *admit(db, found))
            context.record(db, found.id, "pending" if is_needed else "done")

        await admission.run(record)

    async def switch(
        self,
        context: RequestContext,
        reference: str,
        action: Action,
        fleet: Callable[[], Fleet],
        wait: float,
        ttl: float | None = None,
        lifetime: LifetimeUpdate | None = None,
        *,
        confirm: bool = False,
    ) -> SandboxInfo:
        """Stop, pause or resume a sandbox, and update its lifetime in the same change. Wait for an earlier change."""
        why = f"asked by {context.caller.owner}"
        desired = DesiredState(action=action, why=why, request_id=context.request_id, ttl=ttl, terms=lifetime)
        deadline = time.monotonic() + wait
        while True:
            seen = await self.current(context.caller, reference)
            try:
                await self._try_desired_state(Admission(context, confirms_cost=confirm), seen, desired, fleet)
            except _OvertakenError:
                other = (await self._node.advance(seen.id, deadline - time.monotonic())).desired_state
                if other and (other == seen.desired_state or time.monotonic() > deadline):
                    message = f"sandbox {seen.id} has a {other.action} pending; wait for that, or delete it"
                    error = SandyardError(ErrorCode.CONFLICT, "change_pending", message, retryable=True)
                    raise error.about(sandbox_id=seen.id) from None
            else:
                return await self.changed(context, seen.id, deadline - time.monotonic())

    async def changed(self, context: RequestContext, sandbox_id: str, wait: float) -> SandboxInfo:
        """Return a sandbox once the change that is on record for this request holds, or raise why it does not."""

        def outcome(db: Connection) -> SandboxInfo | SandyardError:
            info = transitions.load(db, sandbox_id).info()
            record = context.stored(db)
            if not record:  # the sandbox's end, or its stop, came first
                return info.unusable()
            if record.status == "failed":
                context.release(db)
                return error_of(record)
            if record.status == "pending":
                message = f"the {context.kind} of {sandbox_id} is on record, and will hold once its backend answers"
                return outcome_unknown("pending", message, context.request_id).about(sandbox_id=sandbox_id)
            return info

        await self._node.advance(sandbox_id, wait)
        answer = await self._database.run(outcome)
        if isinstance(answer, SandyardError):
            raise answer
        return answer
