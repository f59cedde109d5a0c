"""Admits a create, an extension or a resume, in the transaction that records it.

The order is policy, readiness, quota, confirmation, approval: nobody is asked about what would be refused anyway.
"""

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

from pydantic import JsonValue
from sqlalchemy import Connection

from sandyard.admission.applicant import Applicant, denial, refuse_any
from sandyard.admission.policy import Book, Breach
from sandyard.admission.tenants import Tenancy
from sandyard.lifecycle import reserving
from sandyard.lifecycle.requests import Change, Intent
from sandyard.lifecycle.router import Route
from sandyard.model.capabilities import DryRun, unconfirmed
from sandyard.model.errors import ErrorCode, Hint, RefusalError, SandyardError
from sandyard.model.network import Network, NetworkSetting
from sandyard.model.units import format_duration
from sandyard.store import approvals, events
from sandyard.store.approvals import ApprovalRecord
from sandyard.store.database import Database
from sandyard.store.events import Decision
from sandyard.store.records import Grant, SandboxRecord

_T = TypeVar("_T")

MOST_PENDING = 1000  # approvals of one tenant
_LEAST_TTL = 60  # or a resume could be what deletes the files


def dry_run(db: Connection, route: Route) -> DryRun:
    """Raises what a create would, but never asks for confirmation or approval."""
    assert route.offer
    (request, offered), applicant, placement = route.offer, route.applicant, route.placement
    reserving.check_start(db, applicant.tenancy, offered, request.ttl)
    return DryRun(
        backend=placement.backend if placement else None,
        isolation=placement.isolation if placement else None,
        network=route.request.network,
        environment_class=route.request.environment_class,
        fallback=bool(placement and placement.fallback),
        cost_class=placement.cost_class if placement else None,
        features=offered.features,
        billable=offered.billable,
        price=offered.price,
        ttl=request.ttl,
        max_cost=offered.price.at_most(request.ttl) if offered.billable and offered.price else None,
        needs_confirmation=applicant.needs_confirmation(offered),
        needs_approval=[breach.rule for breach in applicant.to_approve(request, offered)],
        verdicts=route.verdicts,
    )


@dataclass
class Admission:
    """Of one request. `record` is the sandbox that it is about, once that is known."""

    change: Change
    intent: Intent
    task_id: str | None = None
    record: SandboxRecord | None = None

    def note(self, db: Connection, decision: Decision, message: str) -> None:
        caller = self.change.caller
        who = {"tenant": caller.tenant, "owner": caller.owner, "request_id": self.change.request_id}
        events.add_decision(db, decision, message, self.record, task_id=self.task_id, **who)

    def note_refusal(self, db: Connection, refusal: RefusalError) -> None:
        if refusal.decision:
            self.note(db, Decision(refusal.decision, refusal.rule), f"{self.intent.kind}: {refusal.message}")

    async def run(self, database: Database, work: Callable[[Connection], _T]) -> _T:
        """A transaction whose refusal becomes an event. `work` must not write before it is admitted."""

        def noting(db: Connection) -> _T | RefusalError:
            try:
                return work(db)
            except RefusalError as refusal:
                self.note_refusal(db, refusal)
                return refusal

        if isinstance(outcome := await database.run_brief(noting), RefusalError):
            raise outcome.about(sandbox_id=self.record.id if self.record else None)
        return outcome

    def _ask(self, db: Connection, approval_id: str, breaches: list[Breach], request: dict[str, JsonValue]) -> None:
        caller, now = self.change.caller, time.time()
        if approvals.count_pending(db, caller.tenant) >= MOST_PENDING:
            message = (
                f"{MOST_PENDING:,} requests of tenant {caller.tenant} wait for approval; an admin must see to them"
            )
            raise RefusalError(ErrorCode.QUOTA_EXCEEDED, "approvals", message, breaches[0].rule, retryable=True)
        record = ApprovalRecord(
            id=approval_id,
            tenant=caller.tenant,
            owner=caller.owner,
            request_id=self.change.request_id,
            kind=self.intent.kind,
            sandbox_id=self.record.id if self.record else None,
            task_id=self.task_id,
            request=request,
            rules=[breach.rule for breach in breaches],
            reason="; ".join(breach.message for breach in breaches),
            status="pending",
            created_at=now,
            expires_at=now + approvals.LASTS,
        )
        approvals.put(db, record)

    def _approved(
        self, db: Connection, breaches: list[Breach], request: dict[str, JsonValue], terms: str = ""
    ) -> Decision:
        """Uses up the approval of this very request on these `terms`, or asks for one."""
        intent, rules = self.intent, [breach.rule for breach in breaches]
        about = self.record.id if self.record else ""  # a name can pass to another sandbox
        exact = intent.tenant, self.change.caller.owner, intent.request_id, intent.kind, intent.body_hash, about + terms
        approval_id, rule = "apr_" + hashlib.sha256("\0".join(exact).encode()).hexdigest()[:24], ", ".join(rules)
        known, details = approvals.get(db, approval_id), {"approval_id": approval_id}
        if known and known.status == "denied" and known.expires_at > time.time():
            message = (
                f"{known.decided_by} denied this request{f' ({known.note})' if known.note else ''}: {known.reason}"
            )
            raise RefusalError(ErrorCode.POLICY_DENIED, "approval_denied", message, rule, None, details=details)
        status = known.status if known and set(rules) <= set(known.rules) else None
        if known and status == "approved":
            approvals.save(db, replace(known, status="used"))
            return Decision("approved", rule)
        if status != "pending":
            self._ask(db, approval_id, breaches, request)
        message = (
            f"this needs an admin's approval, by the rule {rule}: {breaches[0].message}; "
            f"after `sandyard approval approve {approval_id}`, repeat it with request ID {intent.request_id}"
        )
        hint = Hint(action="approve", command=f"sandyard approval approve {approval_id}")
        decision = None if status == "pending" else "approval_required"
        raise RefusalError(ErrorCode.APPROVAL_REQUIRED, "approval", message, rule, decision, hint=hint, details=details)

    def create(self, db: Connection, route: Route) -> tuple[Grant, Decision]:
        assert route.offer
        (request, placement), applicant = route.offer, route.applicant
        reserving.check_start(db, applicant.tenancy, placement, request.ttl)
        if applicant.needs_confirmation(placement):
            raise unconfirmed(placement.backend, placement.price, request.ttl)
        decision = Decision("allowed", applicant.in_force())
        if breaches := applicant.to_approve(request, placement):
            shown = request.model_dump(mode="json", exclude_defaults=True) | {"backend": placement.backend}
            shown |= {"ttl": request.ttl} | ({"env": dict.fromkeys(request.env, "[hidden]")} if request.env else {})
            terms = str(placement.price or "an unknown price") if placement.billable else ""
            most = placement.billable and placement.price and placement.price.at_most(request.ttl)
            shown |= ({"price": terms} if terms else {}) | ({"max_cost": f"{most.amount} {most.unit}"} if most else {})
            decision = self._approved(db, breaches, shown, terms)
        dearest = placement.price if placement.billable else None
        granted: dict[str, object] = {
            "billable": placement.billable,
            "dearest": dearest,
            "approved": [breach.rule for breach in breaches],
        }
        granted |= {} if route.placement else {"offer": placement}
        caller = self.change.caller
        heir = {"key_id": caller.key_id, "permissions": sorted(caller.permissions)} if request.inherit_auth else {}
        return applicant.grant.model_copy(update=granted | heir), decision

    def change_network(
        self, db: Connection, record: SandboxRecord, tenancy: Tenancy, setting: NetworkSetting
    ) -> tuple[Grant, Decision]:
        """Turning it off is always allowed."""
        self.record, self.task_id = record, record.request.task_id

        def breaches(books: list[Book]) -> Iterator[Breach]:
            for book in books if setting.mode != Network.NONE else ():
                yield from book.on_network(setting.mode, setting.allow)

        refuse_any(breaches(tenancy.rules))
        if not (held := [*breaches(tenancy.unless_approved)]):
            return record.grant, Decision("allowed", Applicant(tenancy, record.grant).in_force())
        approved = sorted({*record.grant.approved, *(breach.rule for breach in held)})
        return record.grant.model_copy(update={"approved": approved}), self._approved(
            db, held, setting.model_dump(mode="json")
        )

    def _conclude(self, db: Connection, tenancy: Tenancy, breaches: Iterable[Breach], ttl: float) -> None:
        assert self.record
        decision = Decision("allowed", Applicant(tenancy, self.record.grant).in_force())
        if breaches := [*breaches]:
            decision = self._approved(db, breaches, {"ttl": ttl})
        if tenancy.books:
            self.note(db, decision, f"{self.intent.kind}: for {format_duration(ttl)}")

    def extend(self, db: Connection, record: SandboxRecord, tenancy: Tenancy, ttl: float) -> SandboxRecord:
        """For one that is up. Returns it with the time reserved."""
        assert record.placement and record.up_since
        self.record, self.task_id = record, record.request.task_id
        if (deadline := time.time() + ttl) <= record.deadline:
            return record
        if record.instance and (last := record.instance.ends_by) and deadline > last:
            left = format_duration(max(int(last - time.time()), 0))
            message = f"its backend ends it in {left} whatever it is told; ask for less, or make another sandbox"
            raise SandyardError(ErrorCode.UNSUPPORTED, "cannot_extend", message)
        lifetime = record.used + deadline - record.up_since
        longer = record.request.model_copy(update={"ttl": lifetime})
        refuse_any(Applicant(tenancy, record.grant).bars(longer, record.placement))
        reserving.check_time(db, tenancy, record.placement, record.deadline, deadline)
        self._conclude(db, tenancy, (b for book in tenancy.unless_approved for b in book.on_lifetime(lifetime)), ttl)
        return replace(record, promised_until=deadline)

    def resume(self, db: Connection, record: SandboxRecord, tenancy: Tenancy, ttl: float | None) -> float:
        """For one that is stopped, with its placement on today's terms. Returns its ttl."""
        assert record.placement
        self.record, self.task_id = record, record.request.task_id
        if not ttl:
            own = record.ttl_left or record.request.ttl
            ttl = max(own, min(record.request.ttl, _LEAST_TTL))
            allowed = (book.rules.max_ttl - record.used for book in tenancy.rules if book.rules.max_ttl)
            unasked = (book.rules.max_ttl - record.used for book in tenancy.unless_approved if book.rules.max_ttl)
            limits = *allowed, *(max(left, record.ttl_left or 0) for left in unasked)
            ttl = min([ttl, *(left for left in limits if left >= 1)])
        request, applicant = (
            record.request.model_copy(update={"ttl": record.used + ttl}),
            Applicant(tenancy, record.grant),
        )
        if bar := next(applicant.bars(request, record.placement), None):
            raise denial(bar)
        reserving.check_start(db, tenancy, record.placement, ttl, record.id)
        longer = ttl > (record.ttl_left or 0) + 0.001
        breaches = (
            breach
            for breach in applicant.to_approve(request, record.placement)
            if (longer if breach.rule.endswith(".max_ttl") else breach.rule not in record.grant.approved)
        )
        self._conclude(db, tenancy, breaches, ttl)
        return ttl
