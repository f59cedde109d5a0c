"""What is on record of a sandbox, and what follows from that."""

import time
from dataclasses import dataclass
from decimal import Decimal
from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from sandyard.model.access import Permission
from sandyard.model.base import Model
from sandyard.model.capabilities import CostClass
from sandyard.model.container import Member
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.image import Image
from sandyard.model.money import Cost, Price, format_amount
from sandyard.model.mounts import MountInfo
from sandyard.model.plane import Instance, Resource
from sandyard.model.request import Isolation, LifetimeUpdate, Network, SandboxRequest
from sandyard.model.sandbox import (
    Action,
    AttachmentInfo,
    Cleanup,
    Clock,
    Failure,
    FailureCategory,
    Limits,
    Maturity,
    SandboxInfo,
    State,
    moment,
)
from sandyard.model.stack import part_of_stack
from sandyard.model.units import format_duration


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
    maturity: Maturity | None = None
    max_retain: float | None = None
    host_bound: bool = True
    image: str | None  # the one that was asked for, or the backend's `base`
    pool: str | None = None  # the warm pool that it is from
    at: float
    count: int = Field(default=1, exclude=True)  # of the sandboxes that it stands for while a stack is admitted

    @staticmethod
    def as_one(placements: "list[Placement]") -> "Placement":
        """Add up the sizes and prices of a stack's services, which are all on one backend."""
        first, count = placements[0], len(placements)
        sizes = {name: sum(getattr(each.size, name) or 0 for each in placements) for name in ("cpus", "memory", "disk")}
        price = first.price and first.price.model_copy(update={"per_hour": first.price.per_hour * count})
        return first.model_copy(update={"size": Limits.model_validate(sizes), "price": price, "count": count})


class Attachment(Model):
    """What a sandbox is attached to."""

    driver: str
    resource: Resource
    on_end: Literal["keep", "delete"]


class ResolvedSources(Model):
    """What a sandbox's template, snapshot, datasets and volumes resolved to when it was admitted."""

    image_digest: str | None = None
    origin: str | None = None  # the name of the image that this goes back to
    arch: str | None = None
    driver: str | None = None  # the only one that can run it
    backend: str | None = None  # where its volumes are
    image_backend: str | None = None  # the one whose provider keeps its image
    image_size: Limits = Limits()  # what that provider gives a sandbox of it that states no size
    attached: Attachment | None = None
    member: Member | None = None  # if it is a service of a stack
    template: tuple[str, int] | None = None
    snapshot_id: str | None = None
    mounts: list[MountInfo] = []
    recovery: float = 0  # how long undecided work is kept
    serves: Literal["build", "template"] | None = None  # the server made it for that, and deletes it
    has_unstored_secrets: bool = False  # those of a build, which only the server that runs it knows

    def with_image(self, image: Image) -> "ResolvedSources":
        """Pin an image of the store, with what that demands of a backend."""
        pinned: dict[str, object] = {"image_digest": image.digest, "arch": image.arch, "driver": image.over}
        if copy := image.at_provider:
            pinned |= {"image_backend": copy.backend, "image_size": Limits.model_validate(copy.size)}
        return self.model_copy(update=pinned)


class Grant(Model):
    """What its caller was allowed. It holds when the sandbox is placed again, extended or resumed."""

    keyed: bool = False
    admin: bool = False
    confirmed: bool = False
    billable: bool = False  # the backend that it was admitted to
    dearest: Price | None = None  # the price that was confirmed
    offer: Placement | None = None  # the one that its quota is held for while it waits
    approved: list[str] = []  # rules
    supplies: ResolvedSources = ResolvedSources()  # the name is a key in stored records
    elastic_start: bool = False  # no startup_timeout was stated, so getting its image does not count
    elastic_ttl: bool = False  # no ttl was stated, so it is cut to what its backend allows
    longest_ttl: float | None = None  # the ttl whose cost was accepted, which a move must not lengthen
    for_pool: bool = False
    brokered_hosts: list[str] = []  # those of its secrets
    key_id: str | None = None  # this and the next only for `inherit_auth`
    permissions: list[Permission] = []


class Charges(Model):
    """The cost of a sandbox's closed intervals."""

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


class DesiredState(Model):
    """A change that is on record and not carried out yet. Whichever server has the sandbox carries it out."""

    action: Action
    why: str
    request_id: str | None = None
    ttl: float | None = None
    clock: Clock | None = None  # the one that called for it
    at: float | None = None  # when a stop was called for, which ends its usage
    failure: Failure | None = None  # what ended its processes, for a stop that nobody asked for
    terms: LifetimeUpdate | None = None  # these hold from the moment that it is reached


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
    desired_state: DesiredState | None = None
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
    busy: bool = False  # it has a live process, besides its main one

    @property
    def member(self) -> Member | None:
        return self.grant.supplies.member

    @property
    def is_under_way(self) -> bool:
        """Whether its start, a change or its cleanup is on record, and has not been carried out."""
        return bool(self.state.starting or self.desired_state or self.cleanup == Cleanup.PENDING)

    def check_alone(self, what: str, command: str) -> None:
        """Raise if it is a service, for a change that only its whole stack can have."""
        if self.member:
            raise part_of_stack(self.id, self.member.stack_id, what, command)

    def up_for(self, at: float) -> float:
        """Return the length of its open interval."""
        end = min(at, self.expires_at or at, (self.desired_state and self.desired_state.at) or at)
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
        """The end of its reserved time, while it is up."""
        return max(self.expires_at or 0, self.promised_until or 0)

    @property
    def renews(self) -> bool:
        """Whether its ttl runs from its last call. What a billable one may cost was settled at its create."""
        return bool(self.request.renew_ttl and not (self.placement and self.placement.billable))

    @property
    def renewal(self) -> float | None:
        """A later deadline that is on record, and that its backend has not been told."""
        return self.deadline if self.renews and self.state.up and self.deadline > (self.expires_at or 0) else None

    @property
    def reserved(self) -> float | None:
        if self.up_since:
            return self.deadline - self.up_since
        return self.request.ttl if self.state.starting else self.desired_state.ttl if self.desired_state else None

    @property
    def holds_slot(self) -> bool:
        """Whether it holds a slot on its backend. A stopped one does not, and an ended one does until its cleanup."""
        if self.state == State.STOPPED:
            return self.desired_state is not None
        made = self.creation in (Creation.SENT, Creation.ANSWERED)
        return made and self.cleanup != Cleanup.CONFIRMED and self.ttl_left is None

    @property
    def pinned(self) -> bool:
        """Whether only its own node can serve and judge it."""
        made_there = self.placement and self.placement.host_bound and self.creation != Creation.NONE
        return bool(made_there or self.mounts or self.member)

    @property
    def is_history(self) -> bool:
        """Whether nothing more can happen to it, so that any server can answer for it."""
        return self.cleanup == Cleanup.CONFIRMED and not any(mount.unsettled for mount in self.mounts)

    @property
    def is_stopping(self) -> bool:
        return bool(self.desired_state and self.desired_state.action == "stop")

    @property
    def deletes_attached(self) -> bool:
        """Whether what it is attached to goes now. Its end must be on record, and be no cancel or break."""
        attached = self.grant.supplies.attached
        broke = self.failure and self.failure.category == FailureCategory.INFRASTRUCTURE_ERROR
        ended_as_meant = self.ready_at and self.state.final and self.state != State.CANCELLED and not broke
        return bool(attached and attached.on_end == "delete" and ended_as_meant)

    def offers(self, feature: str) -> bool:
        return bool(self.placement and feature in self.placement.features)

    def require(self, feature: str) -> None:
        """Raise if the sandbox has a backend, and that lacks the feature."""
        if self.placement and not self.offers(feature):
            who, hint = f"backend {self.placement.backend}", Hint(action="list", command="sandyard backends")
            if self.grant.supplies.attached:
                who, hint = "an attached sandbox", Hint(action="inspect", command=f"sandyard describe {self.id}")
            message = f"{who} does not offer {feature}"
            raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message, hint=hint, sandbox_id=self.id)

    def check_retain(self, retain: float | None) -> None:
        """Raise if its backend could remove its files sooner. The time since a stop is not on record."""
        if not (retain and self.placement and (most := self.placement.max_retain)):
            return
        message = f"backend {self.placement.backend} keeps a stopped sandbox for at most {format_duration(most)}"
        if self.retained_until and time.time() + retain > self.retained_until:
            message += "; to keep it longer than is set now, resume it first"
        elif retain <= most:
            return
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message, sandbox_id=self.id)

    def info(self) -> SandboxInfo:
        request = self.request
        placement = None if self.state == State.REQUESTED else self.placement
        now, resolved = time.time(), self.grant.supplies
        template, revision = resolved.template or (request.template or "base", None)
        attached = resolved.attached
        return SandboxInfo(
            sandbox_id=self.id,
            name=request.name,
            state=State.RUNNING if self.state == State.READY and self.busy else self.state,
            usable=self.state == State.READY,
            pending=self.desired_state.action if self.desired_state else None,
            cleanup=self.cleanup,
            failure=self.failure,
            backend=placement.backend if placement else None,
            isolation=placement.isolation if placement else None,
            features=placement.features if placement else [],
            cost_class=placement.cost_class if placement else None,
            maturity=placement.maturity if placement else None,
            region=placement.region if placement else None,
            pool=placement.pool if placement else None,
            environment_class=request.environment_class,
            fallback=bool(placement and placement.fallback),
            template=None if request.image or request.snapshot or resolved.serves or attached else template,
            template_revision=revision,
            snapshot=resolved.snapshot_id,
            stack_id=self.member.stack_id if self.member else None,
            service=self.member.service if self.member else None,
            attached=AttachmentInfo(native_id=attached.resource.id, on_end=attached.on_end) if attached else None,
            mounts=[*self.mounts],
            host_mounts=[f"{mount.source}:{mount.path}:{mount.mode}" for mount in request.mounts],
            produced_version=next((mount.produced_version for mount in self.mounts if mount.work), None),
            image=placement.image if placement else request.image,
            image_digest=self.instance.image_digest if self.instance else None,
            source_image=resolved.origin or request.image,
            network=request.network or Network.NONE,
            allow=request.allow or [],
            deny=request.deny,
            secrets=request.secrets,
            inherit_auth=request.inherit_auth,
            no_new_privileges=request.no_new_privileges,
            limits=self.instance.limits if self.instance else None,
            workdir=self.instance.workdir if self.instance else None,
            main_process_id=self.instance.main_process_id if self.instance else None,
            labels=request.labels,
            task_id=request.task_id,
            tenant=self.tenant,
            owner=self.owner,
            request_id=self.request_id,
            created_at=moment(self.created_at),
            ready_at=moment(self.ready_at),
            expires_at=None if self.state == State.STOPPED else moment(self.expires_at),  # a resume may have set it
            ends_by=moment(self.instance.ends_by) if self.instance else None,
            ttl=request.ttl,
            renew_ttl=self.renews,
            idle_timeout=request.idle_timeout,
            on_expiry=request.on_expiry,
            initial_on_expiry=self.asked.on_expiry,
            retain=request.retain,
            retained_until=moment(self.retained_until),
            expired_by=self.expired_by,
            ended_at=moment(self.ended_at),
            usage_seconds=round(self.usage(now), 3),
            billable=bool(placement and (placement.billable or self.charges.amounts or self.charges.unknown)),
            cost=self.cost(now) if placement else None,
        )
