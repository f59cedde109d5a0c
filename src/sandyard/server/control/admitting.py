"""Admits a create, an extension or a resume, in the transaction that records it, so that quotas are exact.

The order is policy, readiness, quota, confirmation, approval: nobody is asked about what would be refused anyway.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Concatenate, ParamSpec, TypeVar

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.model.capabilities import DryRun, cost_not_confirmed, key_not_confirmed, unconfirmed
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError
from sandyard.model.network import Network, NetworkSetting
from sandyard.model.request import SandboxRequest
from sandyard.model.stack import StackDryRun
from sandyard.model.units import format_duration
from sandyard.server.control.admission import fairness, quota
from sandyard.server.control.admission.entitlements import Entitlements, is_dearer, refuse_any
from sandyard.server.control.admission.policy import RuleSet, Violation
from sandyard.server.control.admission.tenants import Tenancy
from sandyard.server.control.idempotency import RequestContext
from sandyard.server.control.router import Offer, Route
from sandyard.server.store import approvals, events, ledger, queue, sandboxes
from sandyard.server.store.approvals import ApprovalRecord
from sandyard.server.store.events import Decision
from sandyard.server.store.ledger import Allocation, TimeSpan
from sandyard.server.store.records import Grant, Placement, SandboxRecord

_P = ParamSpec("_P")
_T = TypeVar("_T")

MAX_PENDING = 1000  # approvals of one tenant
_MIN_TTL = 60  # or a resume could be what deletes the files


def check_time(
    db: Connection, tenancy: Tenancy, placement: Placement, start: float, end: float, except_id: str = ""
) -> None:
    price = placement.price if placement.billable else None
    now = time.time()
    rate, unit = (str(price.per_hour), price.unit) if price else (None, None)
    asked = TimeSpan(start, end, rate, unit, placement.count)
    quota.check_plan(tenancy, asked)
    if quota.limits_time(tenancy):
        closed = ledger.tallied(db, tenancy.name, *tenancy.settings.cycle_at(now))
        if not quota.fits_in_worst_case(tenancy, closed, [asked, *ledger.reserved(db, tenancy.name, except_id)]):
            quota.check_time(tenancy, closed, ledger.spans(db, tenancy.name, now, except_id), asked, now)


def check_start(db: Connection, tenancy: Tenancy, placement: Placement, ttl: float, except_id: str = "") -> None:
    """Check the quota of a sandbox that is to come up. `except_id` is its ID, if it holds something already."""
    if quota.limits_size(tenancy):
        size = placement.size
        asked = Allocation(placement.count, size.cpus or 0, size.memory or 0, size.disk or 0)
        quota.check_size(tenancy, ledger.held(db, tenancy.name, except_id), asked)
    now = time.time()
    check_time(db, tenancy, placement, now, now + ttl, except_id)


def _check_queue(db: Connection, tenancy: Tenancy) -> None:
    """Limit a tenant's queue, since a long one slows every start. The owner and tenants with a quota are exempt."""
    if tenancy.is_owner or tenancy.settings.max_sandboxes is not None:
        return
    if queue.count_waiting(db, tenancy.name) >= fairness.MAX_WAITING:
        message = f"{fairness.MAX_WAITING:,} requests of tenant {tenancy.name} wait in the queue, which is the limit"
        rule, advice = tenancy.key("max_sandboxes"), "try again once some have started"
        raise RefusalError(
            ErrorCode.QUOTA_EXCEEDED, "queue", f"{message}; {advice}", rule, "quota_exceeded", retryable=True
        )


def _check_name(db: Connection, tenant: str, name: str | None) -> None:
    if name and (other := sandboxes.resolve(db, tenant, name)) and not other.state.final:
        message = f"the live sandbox {other.id} is already named {name!r}; use it, delete it or choose another name"
        raise SandyardError(ErrorCode.CONFLICT, "name_in_use", message, details={"holder": other.id})


def _plan(db: Connection, route: Route) -> tuple[Offer, list[Violation]]:
    """Make every check that can refuse a create. Return what it would get, and what an admin must approve."""
    assert route.offer
    (request, placement), tenancy = route.offer, route.entitlements.tenancy
    _check_name(db, tenancy.name, request.name)
    check_start(db, tenancy, placement, request.ttl)
    if not route.placement:
        _check_queue(db, tenancy)
    return route.offer, route.entitlements.to_approve(request, placement)


def _cost_shown(placement: Placement, ttl: float) -> dict[str, JsonValue]:
    """Return what an admin who is asked for an approval is told of the cost."""
    if not placement.billable:
        return {}
    if not placement.price:
        return {"price": "an unknown price"}
    cost = placement.price.at_most(ttl)
    return {"price": str(placement.price), "max_cost": f"{cost.amount} {cost.unit}"}


def dry_run(db: Connection, route: Route) -> DryRun:
    """Raise what a create would, but only report that it needs a confirmation or an approval."""
    (request, offered), violations = _plan(db, route)
    entitlements, placement = route.entitlements, route.placement
    return DryRun(
        backend=placement.backend if placement else None,
        isolation=placement.isolation if placement else None,
        network=route.request.network,
        environment_class=route.request.environment_class,
        fallback=bool(placement and placement.fallback),
        cost_class=placement.cost_class if placement else None,
        maturity=offered.maturity,
        features=offered.features,
        billable=offered.billable,
        price=offered.price,
        ttl=request.ttl,
        max_cost=offered.price.at_most(request.ttl) if offered.billable and offered.price else None,
        needs_confirmation=entitlements.needs_confirmation(offered),
        needs_key_confirmation=request.inherit_auth,
        needs_approval=[violation.rule for violation in violations],
        verdicts=route.verdicts,
    )


def as_one(routes: list[Route]) -> Placement:
    return Placement.as_one([route.placement for route in routes if route.placement])


def _plan_stack(db: Connection, routes: list[Route]) -> tuple[Placement, list[Violation]]:
    """Make every check that can refuse a stack. Return what it would get in all, and what an admin must approve."""
    check_start(db, routes[0].entitlements.tenancy, whole := as_one(routes), routes[0].request.ttl)
    found = (route.entitlements.to_approve(*route.offer) for route in routes if route.offer)
    return whole, [*{violation.rule: violation for violations in found for violation in violations}.values()]


def dry_run_stack(db: Connection, routes: list[Route]) -> StackDryRun:
    (whole, violations), ttl = _plan_stack(db, routes), routes[0].request.ttl
    return StackDryRun(
        backend=whole.backend,
        billable=whole.billable,
        price=whole.price,
        ttl=ttl,
        max_cost=whole.price.at_most(ttl) if whole.billable and whole.price else None,
        needs_confirmation=routes[0].entitlements.on(whole.backend).needs_confirmation(whole),
        needs_approval=[violation.rule for violation in violations],
    )


@dataclass
class Admission:
    """The admission of one request. `record` is the sandbox that it is about, once that is known.

    `confirms_cost` is for a change to a sandbox. A create's confirmation is in its grant, since it bears on routing.
    """

    context: RequestContext
    task_id: str | None = None
    record: SandboxRecord | None = None
    confirms_cost: bool = False
    confirms_key: bool = False

    def note(self, db: Connection, decision: Decision, message: str) -> None:
        caller = self.context.caller
        who = {"tenant": caller.tenant, "owner": caller.owner, "request_id": self.context.request_id}
        events.add_decision(db, decision, message, self.record, task_id=self.task_id, **who)

    def note_refusal(self, db: Connection, refusal: RefusalError) -> None:
        """Make an event of a refusal, unless the request is a repeat, which is not refused."""
        self.context.check(db)
        if refusal.decision:
            self.note(db, Decision(refusal.decision, refusal.rule), f"{self.context.kind}: {refusal.message}")

    async def run(self, work: Callable[Concatenate[Connection, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run a transaction whose refusal becomes an event. `work` must not write before it is admitted."""

        def noting(db: Connection) -> _T | RefusalError:
            self.context.check(db)
            try:
                return work(db, *args, **kwargs)
            except RefusalError as refusal:
                self.note_refusal(db, refusal)
                return refusal

        outcome = await self.context.database.run(noting)
        if isinstance(outcome, RefusalError):
            raise outcome.about(sandbox_id=self.record.id if self.record else None)
        return outcome

    def _ask(
        self, db: Connection, approval_id: str, violations: list[Violation], request: dict[str, JsonValue]
    ) -> None:
        caller, now = self.context.caller, time.time()
        if approvals.count_pending(db, caller.tenant) >= MAX_PENDING:
            message = f"{MAX_PENDING:,} requests of tenant {caller.tenant} wait for approval; an admin must see to them"
            raise RefusalError(ErrorCode.QUOTA_EXCEEDED, "approvals", message, violations[0].rule, retryable=True)
        record = ApprovalRecord(
            id=approval_id,
            tenant=caller.tenant,
            owner=caller.owner,
            request_id=self.context.request_id,
            kind=self.context.kind,
            sandbox_id=self.record.id if self.record else None,
            task_id=self.task_id,
            request=request,
            rules=[violation.rule for violation in violations],
            reason="; ".join(violation.message for violation in violations),
            status="pending",
            created_at=now,
            expires_at=now + approvals.TTL,
        )
        approvals.put(db, record)

    def _approved(self, db: Connection, violations: list[Violation], request: dict[str, JsonValue]) -> Decision:
        """Use up the approval of this very request at the price that it shows, or ask for one."""
        context, terms = self.context, str(request.get("price", ""))
        rules = [violation.rule for violation in violations]
        about = self.record.id if self.record else ""  # a name can pass to another sandbox
        request_key = context.tenant, context.caller.owner, context.request_id, context.kind
        rule = ", ".join(rules)
        plain_id, keyed_id = (
            "apr_" + hashlib.sha256("\0".join([*request_key, body_hash, about + terms]).encode()).hexdigest()[:24]
            for body_hash in (context.fingerprint, context.stored_fingerprint)
        )
        approval_id = plain_id if approvals.get(db, plain_id) else keyed_id  # 0.1.0 knew only the first
        known, details = approvals.get(db, approval_id), {"approval_id": approval_id}
        if known and known.status == "denied" and known.expires_at > time.time():
            note = f" ({known.note})" if known.note else ""
            message = f"{known.decided_by} denied this request{note}: {known.reason}"
            raise RefusalError(ErrorCode.POLICY_DENIED, "approval_denied", message, rule, None, details=details)
        status = known.status if known and set(rules) <= set(known.rules) else None
        if known and status == "approved":
            approvals.save(db, replace(known, status="used"))
            return Decision("approved", rule)
        if status != "pending":
            self._ask(db, approval_id, violations, request)
        hint = Hint(action="approve", command=f"sandyard approval approve {approval_id}")
        reason = details["reason"] = f"this needs an admin's approval, by the rule {rule}: {violations[0].message}"
        message = f"{reason}; after `{hint.command}`, repeat it with request ID {context.request_id}"
        decision = None if status == "pending" else "approval_required"
        raise RefusalError(ErrorCode.APPROVAL_REQUIRED, "approval", message, rule, decision, hint=hint, details=details)

    def create(self, db: Connection, route: Route) -> tuple[Grant, Decision]:
        (request, placement), violations = _plan(db, route)
        entitlements = route.entitlements.on(placement.backend)
        if entitlements.needs_confirmation(placement):
            raise unconfirmed(placement.backend, placement.price, request.ttl)
        if request.inherit_auth and not self.confirms_key:
            raise key_not_confirmed()
        decision = Decision("allowed", entitlements.in_force())
        if violations:
            shown = request.model_dump(mode="json", exclude_defaults=True) | {"backend": placement.backend}
            shown["ttl"] = request.ttl
            if request.env:
                shown["env"] = dict.fromkeys(request.env, "[hidden]")
            decision = self._approved(db, violations, shown | _cost_shown(placement, request.ttl))
        return self._grant(route, violations), decision

    def create_stack(
        self, db: Connection, routes: list[Route], shown: dict[str, JsonValue]
    ) -> tuple[list[Grant], Decision]:
        """Admit a stack with one confirmation and one approval. `shown` is what an admin sees of its request."""
        (whole, violations), ttl = _plan_stack(db, routes), routes[0].request.ttl
        entitlements = routes[0].entitlements.on(whole.backend)
        if entitlements.needs_confirmation(whole):
            raise unconfirmed(whole.backend, whole.price, ttl, "compose up")
        decision = Decision("allowed", entitlements.in_force())
        if violations:
            terms: dict[str, JsonValue] = {"backend": whole.backend, "ttl": ttl}
            decision = self._approved(db, violations, shown | terms | _cost_shown(whole, ttl))
        return [self._grant(route, violations) for route in routes], decision

    def _grant(self, route: Route, violations: list[Violation]) -> Grant:
        assert route.offer
        request, placement = route.offer
        granted: dict[str, object] = {
            "billable": placement.billable,
            "dearest": placement.price if placement.billable else None,
            "longest_ttl": request.ttl if placement.billable else None,
            "approved": [violation.rule for violation in violations],
        }
        if not route.placement:
            granted["offer"] = placement
        if request.inherit_auth:
            granted |= {"key_id": self.context.caller.key_id, "permissions": sorted(self.context.caller.permissions)}
        return route.entitlements.grant.model_copy(update=granted)

    def _about(self, record: SandboxRecord, tenancy: Tenancy) -> Tenancy:
        """Make this the admission of a change to a sandbox, and return the rules that hold on its backend."""
        assert record.placement
        self.record, self.task_id = record, record.request.task_id
        return tenancy.on(record.placement.backend)

    def change_network(
        self, db: Connection, record: SandboxRecord, tenancy: Tenancy, setting: NetworkSetting
    ) -> tuple[Grant, Decision]:
        """Admit a new network setting. Turning the network off is always allowed."""
        tenancy = self._about(record, tenancy)
        if record.member and not record.member.has_way_out and setting.mode != Network.NONE:
            message = f"the service {record.member.service} has only internal networks, and so can have no way out"
            raise SandyardError(ErrorCode.CONFLICT, "part_of_stack", message, sandbox_id=record.id)

        def violations(rule_sets: list[RuleSet]) -> Iterator[Violation]:
            for rule_set in rule_sets if setting.mode != Network.NONE else ():
                yield from rule_set.on_network(setting.mode, setting.allow)

        refuse_any(violations(tenancy.rules))
        if not (held := [*violations(tenancy.unless_approved)]):
            return record.grant, Decision("allowed", Entitlements(tenancy, record.grant).in_force())
        approved = sorted({*record.grant.approved, *(violation.rule for violation in held)})
        decision = self._approved(db, held, setting.model_dump(mode="json"))
        return record.grant.model_copy(update={"approved": approved}), decision

    def _confirm_cost(self, tenancy: Tenancy, command: str, ttl: float) -> None:
        assert self.record and self.record.placement
        if tenancy.confirm_billable and not self.confirms_cost:
            placement = self.record.placement
            if member := self.record.member:
                command = f"compose {'start' if command == 'resume' else command} --name {member.stack_id}"
            command += f"{'' if member else f' {self.record.id}'} --ttl {format_duration(ttl)}"
            raise unconfirmed(placement.backend, placement.price, ttl, command)

    def _conclude(self, db: Connection, tenancy: Tenancy, violations: Iterable[Violation], ttl: float) -> None:
        assert self.record and self.record.placement
        decision = Decision("allowed", Entitlements(tenancy, self.record.grant).in_force())
        if violations := [*violations]:
            decision = self._approved(db, violations, {"ttl": ttl, **_cost_shown(self.record.placement, ttl)})
        if tenancy.rule_sets:
            self.note(db, decision, f"{self.context.kind}: for {format_duration(ttl)}")

    def extend(self, db: Connection, record: SandboxRecord, tenancy: Tenancy, ttl: float) -> SandboxRecord:
        """Admit more time for a sandbox that is up, and return its record with that time reserved."""
        assert record.placement and record.up_since
        tenancy = self._about(record, tenancy)
        if (deadline := time.time() + ttl) <= record.deadline:
            return record
        if record.instance and (last := record.instance.ends_by) and deadline > last:
            left = format_duration(max(int(last - time.time()), 0))
            message = f"its backend ends it in {left} whatever it is told; ask for less, or make another sandbox"
            raise SandyardError(ErrorCode.UNSUPPORTED, "cannot_extend", message)
        lifetime = record.used + deadline - record.up_since
        longer = record.request.model_copy(update={"ttl": lifetime})
        entitlements = Entitlements(tenancy, record.grant)
        refuse_any(entitlements.backend_violations(longer, record.placement))
        check_time(db, tenancy, record.placement, record.deadline, deadline)
        if record.placement.billable:  # the most that it can cost rises, so this is asked as its create was
            self._confirm_cost(tenancy, "extend", ttl)
            violations = entitlements.to_approve(longer, record.placement)
        else:
            violations = [each for rules in tenancy.unless_approved for each in rules.on_lifetime(lifetime)]
        self._conclude(db, tenancy, violations, ttl)
        return replace(record, promised_until=deadline)

    def resume(
        self, db: Connection, record: SandboxRecord, was: Placement, tenancy: Tenancy, ttl: float | None
    ) -> float:
        """Admit a stopped sandbox, whose placement has today's terms in place of `was`, and return its ttl."""
        assert record.placement
        tenancy = self._about(record, tenancy)
        if not ttl:
            own = record.ttl_left or record.request.ttl
            ttl = max(own, min(record.request.ttl, _MIN_TTL))
            allowed = (rule_set.rules.max_ttl - record.used for rule_set in tenancy.rules if rule_set.rules.max_ttl)
            unasked = (each.rules.max_ttl - record.used for each in tenancy.unless_approved if each.rules.max_ttl)
            limits = *allowed, *(max(left, record.ttl_left or 0) for left in unasked)
            ttl = min([ttl, *(left for left in limits if left >= 1)])
        request = record.request.model_copy(update={"ttl": record.used + ttl})
        entitlements = Entitlements(tenancy, record.grant)
        refuse_any(entitlements.backend_violations(request, record.placement))
        check_start(db, tenancy, record.placement, ttl, record.id)
        longer = ttl > (record.ttl_left or 0) + 0.001
        violations = entitlements.to_approve(request, record.placement)
        if (longer and record.placement.billable) or is_dearer(record.placement, was):
            self._confirm_cost(tenancy, "resume", ttl)
        else:
            violations = [
                violation
                for violation in violations
                if (longer if violation.rule.endswith(".max_ttl") else violation.rule not in record.grant.approved)
            ]
        self._conclude(db, tenancy, violations, ttl)
        return ttl

    def resume_stack(
        self, db: Connection, records: list[SandboxRecord], was: Placement, tenancy: Tenancy, ttl: float | None
    ) -> float:
        """Admit a stack's stopped services as one sandbox of their whole size and price, and return their ttl."""
        placements = [record.placement for record in records if record.placement]
        for record, placement in zip(records, placements, strict=True):
            refuse_any(Entitlements(tenancy, record.grant).backend_violations(record.request, placement))
        whole = Placement.as_one(placements)
        size = whole.size.model_copy(update={"disk": placements[0].size.disk})  # the others' disks are held already
        as_one = replace(records[0], placement=whole.model_copy(update={"size": size}))
        return self.resume(db, as_one, Placement.as_one([was] * len(records)), tenancy, ttl)

    def save(
        self,
        db: Connection,
        placement: Placement,
        entitlements: Entitlements,
        command: str,
        steps: SandboxRequest | None = None,
    ) -> None:
        """Admit a snapshot, a commit or a provider's own build, for which a billable backend may charge."""
        if (
            placement.billable
            and entitlements.tenancy.on(placement.backend).confirm_billable
            and not self.confirms_cost
        ):
            reason = f"backend {placement.backend} is billable, and may charge for making and keeping an image"
            raise cost_not_confirmed(reason, command, {"backend": placement.backend})
        if violations := entitlements.to_approve_saving(placement, steps):
            self.note(db, self._approved(db, violations, {"command": command}), command)
