"""What is on record of a sandbox, and what follows from that."""

import time
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Literal

from pydantic import JsonValue

from sandyard.model.access import Permission
from sandyard.model.base import Model
from sandyard.model.capabilities import CostClass
from sandyard.model.money import Cost, Price, format_amount
from sandyard.model.mounts import MountInfo
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import (
    Action,
    Cleanup,
    Clock,
    Failure,
    Limits,
    SandboxInfo,
    State,
    moment,
)


class Placement(Model):
    """The backend that a sandbox was given to, as it was configured then."""

    backend: str
    driver: str
    options: dict[str, JsonValue]
    isolation: Isolation
    arch: str
    cost_class: CostClass
    region: str | None
    billable: bool
    price: Price | None  # as it was at the latest start or resume
    provider_bills: bool  # and has the last word on the cost
    size: Limits
    fallback: bool
    features: list[str]
    host_bound: bool = True
    image: str | None  # the one that was asked for, or the backend's `base`
    pool: str | None = None  # the warm pool that it is from
    at: float


class Supplies(Model):
    """What its template, snapshot, datasets and volumes stood for when it was admitted."""

    image_digest: str | None = None
    origin: str | None = None  # the name of the image that this goes back to
    arch: str | None = None
    driver: str | None = None  # the only one that can run it
    backend: str | None = None  # where its volumes are
    template: tuple[str, int] | None = None
    snapshot_id: str | None = None
    mounts: list[MountInfo] = []
    recovery: float = 0  # how long undecided work is kept
    serves: Literal["build", "template"] | None = None  # the server made it for that, and deletes it


class Grant(Model):
    """What its caller was allowed. It holds when the sandbox is placed again, extended or resumed."""

    keyed: bool = False
    admin: bool = False
    confirmed: bool = False
    billable: bool = False  # the backend that it was admitted to
    dearest: Price | None = None  # the price that was confirmed
    offer: Placement | None = None  # the one that its quota is held for while it waits
    approved: list[str] = []  # rules
    supplies: Supplies = Supplies()
    key_id: str | None = None  # this and the next only for `inherit_auth`
    permissions: list[Permission] = []


class Charges(Model):
    """Those of the intervals that are over."""

    amounts: dict[str, Decimal] = {}  # by unit
    unknown: bool = False
    from_provider: bool = False

    def plus(self, placement: Placement, seconds: float) -> "Charges":
        if not (placement.billable and (price := placement.price)):
            return self.model_copy(update={"unknown": self.unknown or placement.billable})
        total = self.amounts.get(price.unit, 0) + price.of(seconds)
        return self.model_copy(update={"amounts": self.amounts | {price.unit: total}})


class Origin(Model):
    """Where a request's config came from. A private server follows each caller's own."""

    config: str
    environment: dict[str, str]


class Creation(StrEnum):
    """What is known of the call that makes a sandbox on its backend."""

    NONE = "none"  # it was not made, or made nothing
    SENT = "sent"  # it may yet take effect
    ANSWERED = "answered"
    BEYOND_REACH = "beyond_reach"  # past its deadline, on a machine that its backend no longer leads to


class Goal(Model):
    """A change that is on record. The reconciler pursues it, whichever server that is in."""

    action: Action
    why: str
    request_id: str | None = None
    ttl: float | None = None
    clock: Clock | None = None  # the one that called for it
    at: float | None = None  # when a stop was called for, which ends its usage


@dataclass(frozen=True)
class SandboxRecord:
    id: str
    tenant: str
    owner: str
    request_id: str
    asked: SandboxRequest
    request: SandboxRequest  # with its class filled in
    origin: Origin
    created_at: float
    state: State = State.REQUESTED
    placement: Placement | None = None  # the latest
    waiting_for: tuple[str, ...] = ()  # the backends in whose queues it stands
    creation: Creation = Creation.NONE
    cleanup: Cleanup = Cleanup.NOT_STARTED
    failure: Failure | None = None
    instance: Instance | None = None
    ready_at: float | None = None
    expires_at: float | None = None
    goal: Goal | None = None
    up_since: float | None = None
    used: float = 0  # seconds, before `up_since`
    ttl_left: float | None = None  # while it is stopped
    retained_until: float | None = None
    expired_by: Clock | None = None
    ended_at: float | None = None
    grant: Grant = Grant()  # noqa: RUF009 - it is frozen
    charges: Charges = Charges()  # noqa: RUF009
    mounts: tuple[MountInfo, ...] = ()
    promised_until: float | None = None  # the deadline of an extension that is reserved, carried out or not
    bill_at: float | None = None
    node: str = ""
    holder: str = ""
    epoch: int = 0
    busy: bool = False  # it has a live process

    def up_for(self, at: float) -> float:
        """The length of its open interval."""
        end = min(at, self.expires_at or at, (self.goal and self.goal.at) or at)
        return max(end - self.up_since, 0) if self.up_since else 0

    def usage(self, at: float) -> float:
        return self.used + self.up_for(at)

    def cost(self, at: float) -> Cost | None:
        charges, placement = self.charges, self.placement
        if placement and placement.billable and (self.up_since or not charges.amounts):
            charges = charges.plus(placement, self.up_for(at))
        if not placement or charges.unknown or len(charges.amounts) != 1:
            return None
        [(unit, amount)] = charges.amounts.items()
        settled = charges.from_provider or (self.state.final and not placement.provider_bills)
        return Cost(amount=format_amount(amount), unit=unit, settled=settled)

    @property
    def deadline(self) -> float:
        """Up to which its time is reserved, while it is up."""
        return max(self.expires_at or 0, self.promised_until or 0)

    @property
    def reserved(self) -> float | None:
        if self.up_since:
            return self.deadline - self.up_since
        return self.request.ttl if self.state.starting else self.goal.ttl if self.goal else None

    @property
    def takes_place(self) -> bool:
        """On its backend. A stopped one takes none, and an ended one does until its cleanup is confirmed."""
        if self.state == State.STOPPED:
            return self.goal is not None
        made = self.creation in (Creation.SENT, Creation.ANSWERED)
        return made and self.cleanup != Cleanup.CONFIRMED and self.ttl_left is None

    @property
    def pinned(self) -> bool:
        """Whether only its own node can serve and judge it."""
        made_there = self.placement and self.placement.host_bound and self.creation != Creation.NONE
        return bool(made_there or self.mounts)

    @property
    def is_history(self) -> bool:
        """Nothing more can happen to it, so any server can answer for it."""
        return self.cleanup == Cleanup.CONFIRMED and not any(mount.unsettled for mount in self.mounts)

    def info(self, *, replayed: bool = False) -> SandboxInfo:
        request, placement = self.request, None if self.state == State.REQUESTED else self.placement
        now, supplies = time.time(), self.grant.supplies
        template, revision = supplies.template or (request.template or "base", None)
        return SandboxInfo(
            sandbox_id=self.id,
            name=request.name,
            state=State.RUNNING if self.state == State.READY and self.busy else self.state,
            usable=self.state == State.READY,
            pending=self.goal.action if self.goal else None,
            cleanup=self.cleanup,
            failure=self.failure,
            backend=placement.backend if placement else None,
            isolation=placement.isolation if placement else None,
            cost_class=placement.cost_class if placement else None,
            region=placement.region if placement else None,
            pool=placement.pool if placement else None,
            environment_class=request.environment_class,
            fallback=bool(placement and placement.fallback),
            template=None if request.image or request.snapshot or supplies.serves else template,
            template_revision=revision,
            snapshot=supplies.snapshot_id,
            mounts=[*self.mounts],
            produced_version=next((mount.produced_version for mount in self.mounts if mount.work), None),
            image=placement.image if placement else request.image,
            image_digest=self.instance.image_digest if self.instance else None,
            network=request.network or Network.NONE,
            allow=request.allow or [],
            deny=request.deny,
            secrets=request.secrets,
            inherit_auth=request.inherit_auth,
            limits=self.instance.limits if self.instance else None,
            workdir=self.instance.workdir if self.instance else None,
            labels=request.labels,
            task_id=request.task_id,
            tenant=self.tenant,
            owner=self.owner,
            request_id=self.request_id,
            created_at=moment(self.created_at),
            ready_at=moment(self.ready_at),
            expires_at=moment(self.expires_at),
            idle_timeout=request.idle_timeout,
            on_expiry=request.on_expiry,
            retained_until=moment(self.retained_until),
            expired_by=self.expired_by,
            ended_at=moment(self.ended_at),
            usage_seconds=round(self.usage(now), 3),
            billable=bool(placement and (placement.billable or self.charges.amounts or self.charges.unknown)),
            cost=self.cost(now) if placement else None,
            replayed=replayed,
        )
