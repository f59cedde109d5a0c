"""What callers do to stacks. Each change is admitted once, and recorded for every service in one transaction."""

import asyncio
import base64
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.model.access import Caller
from sandyard.model.capabilities import Verdict
from sandyard.model.container import Member, SealedSecret
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError, outcome_unknown
from sandyard.model.names import ID_PREFIX
from sandyard.model.sandbox import Outcome, State
from sandyard.model.stack import STACK_PREFIX, StackDryRun, StackInfo, StackRequest
from sandyard.server.control import admitting, transitions
from sandyard.server.control.admission import topology
from sandyard.server.control.admission.entitlements import Entitlements, refuse_any
from sandyard.server.control.admission.identity import denied
from sandyard.server.control.admitting import Admission
from sandyard.server.control.catalog.resolving import Resolver
from sandyard.server.control.config import Fleet
from sandyard.server.control.errors import not_found
from sandyard.server.control.idempotency import RequestContext, new_id
from sandyard.server.control.leases import Leases
from sandyard.server.control.local_node import LocalNode
from sandyard.server.control.router import Route, Router, why_full
from sandyard.server.control.scheduler import Scheduler
from sandyard.server.control.vault import Vault
from sandyard.server.store import sandboxes, stacks
from sandyard.server.store.database import Database
from sandyard.server.store.records import DesiredState, Placement, SandboxRecord


class _NoRoomError(Exception):
    """The backend has room for some of the services, but not for all. This undoes the transaction."""


def resolve(db: Connection, tenant: str, reference: str) -> list[SandboxRecord]:
    if records := stacks.resolve(db, tenant, reference):
        return records
    raise not_found("stack_not_found", f"there is no stack {reference[:80]!r}", "sandyard compose ls")


def _check_name(db: Connection, tenant: str, name: str | None) -> None:
    if name and (records := stacks.resolve(db, tenant, name)) and not records[0].state.final:
        holder = stacks.info_of(records).id
        message = f"the live stack {holder} is already named {name!r}; use it, delete it or choose another name"
        raise SandyardError(ErrorCode.CONFLICT, "name_in_use", message, details={"holder": holder})


def _check_settled(records: list[SandboxRecord]) -> None:
    info = stacks.info_of(records)
    if info.state.final or info.state.starting:
        raise info.unusable()
    if info.pending:
        message = f"stack {info.id} has a {info.pending} pending; wait for that, or delete it"
        raise SandyardError(ErrorCode.CONFLICT, "change_pending", message, retryable=True)


def _shown(wanted: StackRequest) -> dict[str, JsonValue]:
    """Return what an admin who is asked for an approval sees of a stack."""
    hidden = {"services": {"__all__": {"env", "copies"}}}
    return wanted.model_dump(mode="json", exclude_defaults=True, exclude=hidden)


def _placement(record: SandboxRecord) -> Placement:
    assert record.placement
    return record.placement


@dataclass
class Stacks:
    _database: Database
    _scheduler: Scheduler
    _router: Router
    _resolver: Resolver
    _vault: Vault
    _leases: Leases
    _node: LocalNode

    def _with_secrets(self, member: Member, wanted: StackRequest) -> Member:
        def sealed(tree_base64: str) -> str:
            return base64.b64encode(self._vault.seal(base64.b64decode(tree_base64), [member.stack_id])).decode()

        given = (each for each in wanted.services[member.service].copies if each.secret)
        kept = [
            SealedSecret(path=each.path, owner=each.owner, sealed_base64=sealed(each.tree_base64)) for each in given
        ]
        return member.model_copy(update={"secrets": kept})

    async def _route(
        self,
        caller: Caller,
        wanted: StackRequest,
        member: Member,
        fleet: Fleet,
        ruled_out: dict[str, Verdict],
        confirm: bool,
    ) -> Route:
        try:
            if (unusual := member.container.unusual_capabilities) and not caller.is_operator:
                raise denied("permission", f"only an admin of all tenants may add the capability {unusual[0]}")
            request = topology.request_of(wanted, member)
            return await self._scheduler.route(
                caller, request, fleet, confirmed=confirm, member=member, passed_over=ruled_out
            )
        except SandyardError as error:
            error.message = f"the service {member.service}: {error.message}"
            error.details["service"] = member.service
            raise

    async def _routes(
        self,
        caller: Caller,
        wanted: StackRequest,
        members: list[Member],
        fleet: Fleet,
        ruled_out: dict[str, Verdict],
        *,
        confirm: bool,
    ) -> list[Route]:
        """Find the first backend that takes every service. One that refuses any of them is added to `ruled_out`."""
        while True:
            routes = [await self._route(caller, wanted, member, fleet, ruled_out, confirm) for member in members]
            if len({route.placement.backend for route in routes if route.placement}) == 1:
                return routes
            for member, route in zip(members, routes, strict=True):
                for verdict in (each for each in route.verdicts if each.outcome != "chosen"):
                    reasons = [f"{reason} (for the service {member.service})" for reason in verdict.reasons]
                    ruled_out.setdefault(verdict.backend, verdict.model_copy(update={"reasons": reasons}))

    async def dry_run(self, caller: Caller, wanted: StackRequest, fleet: Fleet) -> StackDryRun:
        members = topology.members_of(wanted, new_id(STACK_PREFIX))
        routes = await self._routes(caller, wanted, members, fleet, {}, confirm=False)
        await self._database.run(_check_name, caller.tenant, wanted.name)
        return await self._database.run(admitting.dry_run_stack, routes)

    def _add(
        self, db: Connection, admission: Admission, wanted: StackRequest, routes: list[Route]
    ) -> list[SandboxRecord]:
        context, added = admission.context, []
        _check_name(db, context.tenant, wanted.name)
        grants, decision = admission.create_stack(db, routes, _shown(wanted))
        for route, grant in zip(routes, grants, strict=True):
            if not route.still_has_room(db, now := time.time()):
                raise _NoRoomError
            new = SandboxRecord(
                id=new_id(ID_PREFIX),
                tenant=context.tenant,
                owner=context.caller.owner,
                request_id=context.request_id,
                asked=route.asked,
                request=route.request,
                origin=route.origin,
                created_at=now,
                grant=grant,
                mounts=tuple(grant.supplies.mounts),
                node=self._database.node,
                holder=self._leases.holder,
            )
            added.append(transitions.request(db, new, decision, route, None))
            self._resolver.claim(db, new)
        context.record(db, added[0].id, result=stacks.info_of(added).id)
        return added

    async def create(self, context: RequestContext, wanted: StackRequest, fleet: Fleet, *, confirm: bool) -> str:
        """Record a new stack, and return its ID."""
        stack_id, admission = new_id(STACK_PREFIX), Admission(context, wanted.task_id)
        members = [self._with_secrets(member, wanted) for member in topology.members_of(wanted, stack_id)]
        ruled_out: dict[str, Verdict] = {}
        while True:
            try:
                routes = await self._routes(context.caller, wanted, members, fleet, ruled_out, confirm=confirm)
            except RefusalError as refusal:
                await self._database.run(admission.note_refusal, refusal)
                raise
            try:
                records = await admission.run(self._add, admission, wanted, routes)
            except _NoRoomError:
                name = admitting.as_one(routes).backend
                ruled_out[name] = Verdict(backend=name, outcome="full", reasons=[f"has no room for {len(routes)} more"])
                continue
            copies = {name: [each for each in one.copies if not each.secret] for name, one in wanted.services.items()}
            self._node.adopt_stack(records, copies)
            return stack_id

    async def describe(self, caller: Caller, reference: str, wait: float = 0) -> StackInfo:
        """Wait up to `wait` seconds for a start, a change or a cleanup that is under way."""
        deadline = time.monotonic() + wait
        records = await self._database.run(resolve, caller.tenant, reference)
        stack_id = stacks.info_of(records).id
        await asyncio.gather(*map(self._node.current, records))
        while True:
            records = await self._database.run(stacks.members, stack_id)
            busy = [record.id for record in records if record.is_under_way]
            if not busy or (left := deadline - time.monotonic()) <= 0:
                return stacks.info_of(records)
            if any(
                each.is_under_way for each in await asyncio.gather(*(self._node.advance(id_, left) for id_ in busy))
            ):
                await asyncio.sleep(min(left, 0.1))  # its backend does not answer, or another service has failed

    async def delete(self, context: RequestContext, reference: str, outcome: Outcome) -> str:
        """Record a stack's end, and return its ID."""
        seen = await self.describe(context.caller, reference)
        ids = [each.sandbox.id for each in seen.services.values()]

        def record_end(db: Connection) -> None:
            message = f"ended by {context.caller.owner}"
            transitions.end_stack(db, seen.id, State(outcome), message, context.request_id)
            context.record(db, ids[0], result=seen.id)

        await asyncio.gather(*map(self._node.drain, ids))
        await self._database.run(record_end)
        return seen.id

    async def stop(self, context: RequestContext, reference: str) -> str:
        seen = await self.describe(context.caller, reference)

        def record_stop(db: Connection) -> None:
            _check_settled(records := stacks.members(db, seen.id))
            stop = DesiredState(action="stop", why=f"asked by {context.caller.owner}", at=time.time())
            for record in records:
                record.require("stop")
                if record.state.up:
                    transitions.set_desired_state(db, record, stop)
            context.record(db, records[0].id, result=seen.id)

        await self._database.run(record_stop)
        return seen.id

    async def resume(
        self, context: RequestContext, reference: str, ttl: float | None, fleet: Callable[[], Fleet], *, confirm: bool
    ) -> str:
        """Record that each stopped service is to boot again, and each paused one to go on. Return its ID."""
        admission, tenancy = Admission(context, confirms_cost=confirm), fleet().tenants[context.tenant]
        stack_id = (await self.describe(context.caller, reference)).id
        seen = await self._database.run(stacks.members, stack_id)
        offers = {
            each.id: await self._router.readmit(each, fleet(), ttl) for each in seen if each.state == State.STOPPED
        }

        def record_resume(db: Connection) -> None:
            _check_settled(records := stacks.members(db, stack_id))
            why = f"asked by {context.caller.owner}"
            if (left := stacks.time_left(records)) and ttl:
                hint = Hint(action="fix", command=f"sandyard compose extend --name {stack_id} --ttl 1h")
                message = f"stack {stack_id} has services that run, and so keeps its ttl; extend it to change that"
                raise SandyardError(ErrorCode.CONFLICT, "part_of_stack", message, hint=hint)
            if stopped := [each for each in records if each.state == State.STOPPED and each.id in offers]:
                today = [replace(each, placement=offers[each.id][0], failure=None, expired_by=None) for each in stopped]
                granted = admission.resume_stack(db, today, _placement(stopped[0]), tenancy, ttl or left)
                resume = DesiredState(action="resume", why=why, ttl=granted)
                for record in today:
                    if shortage := why_full(db, tenancy, *offers[record.id], math.inf):
                        message = f"stack {stack_id} stays stopped: {_placement(record).backend} {shortage}"
                        raise SandyardError(ErrorCode.UNAVAILABLE, "capacity_unavailable", message, retryable=True)
                    there = Entitlements(tenancy.on(_placement(record).backend), record.grant)
                    request = there.with_allowed_defaults(record.request)
                    request = request.model_copy(update={"renew_ttl": False}) if ttl else request
                    transitions.set_desired_state(db, replace(record, request=request), resume)
            for record in (each for each in records if each.state == State.PAUSED):
                transitions.set_desired_state(db, record, DesiredState(action="resume", why=why))
            context.record(db, records[0].id, result=stack_id)

        await admission.run(record_resume)
        return stack_id

    async def extend(self, context: RequestContext, reference: str, ttl: float, fleet: Fleet, *, confirm: bool) -> str:
        """Record that every service is to live at least `ttl` from now, and return the stack's ID."""
        admission, tenancy = Admission(context, confirms_cost=confirm), fleet.tenants[context.tenant]
        stack_id = (await self.describe(context.caller, reference)).id

        def record_extension(db: Connection) -> None:
            _check_settled(records := stacks.members(db, stack_id))
            if not (up := sorted((each for each in records if each.state.up), key=lambda each: each.deadline)):
                raise stacks.info_of(records).unusable()
            for record in up:
                refuse_any(Entitlements(tenancy, record.grant).backend_violations(record.request, _placement(record)))
            whole = replace(up[0], placement=Placement.as_one([*map(_placement, up)]))
            deadline = admission.extend(db, whole, tenancy, ttl).deadline
            for record in up:
                sandboxes.save(db, replace(record, promised_until=max(deadline, record.deadline)))
                context.step("extend").record(db, record.id, "pending", result=deadline)
            context.record(db, records[0].id, result=stack_id)

        await admission.run(record_extension)
        return stack_id

    async def changed(self, context: RequestContext, stack_id: str, wait: float) -> StackInfo:
        """Return a stack once the change that is on record for this request holds, or raise why it does not."""
        deadline = time.monotonic() + wait
        records = await self._database.run(stacks.members, stack_id)
        await asyncio.gather(*(self._node.advance(record.id, wait) for record in records))
        info = await self.describe(context.caller, stack_id, deadline - time.monotonic())
        awaits_extension = await self._database.run(stacks.awaits_extension, stack_id)
        if info.pending or awaits_extension:
            message = f"the {context.kind} of {stack_id} is on record, and will hold once its backend answers"
            raise outcome_unknown("pending", message, context.request_id)
        return info
