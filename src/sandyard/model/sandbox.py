"""A sandbox's states, and what is known about one."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, cast, overload

from pydantic import Field, JsonValue, computed_field

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.errors import ErrorCode, ErrorInfo, Hint, SandyardError, Subtype
from sandyard.model.image import Progress
from sandyard.model.money import Cost
from sandyard.model.mounts import MountInfo
from sandyard.model.process import ProcessInfo
from sandyard.model.request import Isolation, Network
from sandyard.model.validation import Label, Labels

# How long after a sandbox's end its request IDs, processes and output are kept.
RETENTION = 7 * 86400


class State(StrEnum):
    """The stage of a sandbox's life. `running` is `ready` with a live command, and the last five states are final."""

    REQUESTED = "requested"
    PROVISIONING = "provisioning"
    READY = "ready"
    RUNNING = "running"  # derived, never stored: ready, with a live process
    PAUSED = "paused"
    STOPPED = "stopped"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    DELETED = "deleted"

    @property
    def final(self) -> bool:
        return self in FINAL_STATES

    @property
    def starting(self) -> bool:
        return self in (State.REQUESTED, State.PROVISIONING)

    @property
    def up(self) -> bool:
        """Return whether the sandbox can have processes, and its ttl runs."""
        return self in (State.READY, State.RUNNING, State.PAUSED)


FINAL_STATES = frozenset({State.SUCCEEDED, State.FAILED, State.CANCELLED, State.EXPIRED, State.DELETED})
_ABANDONED = frozenset({State.FAILED, State.CANCELLED, State.DELETED})

TRANSITIONS: dict[State, frozenset[State]] = {
    State.REQUESTED: _ABANDONED | {State.PROVISIONING},
    State.PROVISIONING: _ABANDONED | {State.READY, State.REQUESTED},  # back, for another backend or the queue
    State.READY: FINAL_STATES | {State.PAUSED, State.STOPPED},
    State.PAUSED: FINAL_STATES | {State.READY, State.STOPPED},
    State.STOPPED: FINAL_STATES | {State.READY},
}

Action = Literal["stop", "pause", "resume"]
Clock = Literal["ttl", "idle_timeout", "retain"]
Outcome = Literal["deleted", "succeeded", "failed", "cancelled"]


class Cleanup(StrEnum):
    """The progress of removing an ended sandbox's resources from its backend."""

    NOT_STARTED = "not_started"
    PENDING = "pending"
    CONFIRMED = "confirmed"
    UNKNOWN = "unknown"


class FailureCategory(StrEnum):
    """The kind of failure that ended or interrupted a sandbox."""

    CAPACITY_UNAVAILABLE = "capacity_unavailable"
    IMAGE_FAILURE = "image_failure"
    POLICY_DENIED = "policy_denied"
    START_FAILURE = "start_failure"
    STARTUP_TIMEOUT = "startup_timeout"
    EXECUTION_TIMEOUT = "execution_timeout"
    INFRASTRUCTURE_ERROR = "infrastructure_error"


INJECTION_FAILED: JsonValue = {"cause": "injection"}  # a failure's `native`
BUG: JsonValue = {"cause": "bug"}  # likewise


class Failure(Model):
    """The reason that a sandbox failed."""

    category: FailureCategory
    message: str
    native: JsonValue = Field(default=None, description="The backend's own account of the failure")


class Limits(Model):
    """The resource limits that are enforced, with sizes in bytes. A limit that is null is not enforced."""

    cpus: float | None = None
    memory: int | None = None
    max_processes: int | None = None
    disk: int | None = None
    watched_memory: int | None = Field(
        default=None, description="If `memory` is not enforced, a command that is seen to use more than this is killed"
    )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def not_enforced(self) -> list[str]:
        return [name for name in ("cpus", "memory", "max_processes", "disk") if getattr(self, name) is None]


Maturity = Literal["supported", "preview"]
PREVIEW_ADVICE = "its isolation has had little testing, so assume hostile neighbours there, and keep secrets off it"
MATURITY_MEANING = f"Whether its backend is supported. If that is a preview, {PREVIEW_ADVICE}"


class AttachmentInfo(Model):
    """What a sandbox was attached to."""

    native_id: str = Field(description="The backend's own ID for it")
    on_end: Literal["keep", "delete"] = Field(description="What becomes of it when the sandbox ends")


class SandboxInfo(Model):
    """A sandbox, with its state, placement, settings and cost."""

    sandbox_id: str
    name: str | None
    state: State
    usable: bool = Field(description="Whether it accepts commands and file calls now")
    pending: Action | None = Field(description="A change that is recorded, and not carried out yet")
    cleanup: Cleanup
    failure: Failure | None = Field(description="Why it failed; or, while it is stopped, what interrupted it")
    backend: str | None = Field(description="The backend that runs it; null while it waits in the queue")
    isolation: Isolation | None
    features: list[str] = Field(default=[], description="The optional features that its backend offers it")
    cost_class: str | None = Field(description="The kind of backend, from L0 (your own machine) to L4 (paid)")
    maturity: Maturity | None = Field(default=None, description=MATURITY_MEANING)
    region: str | None
    pool: str | None = Field(default=None, description="The warm pool that it came from")
    environment_class: str | None
    fallback: bool = Field(description="Whether it got `fallback_class` in place of its first choice")
    template: str | None
    template_revision: int | None = None
    snapshot: str | None = None
    stack_id: str | None = Field(default=None, description="The stack that it is a service of, if any")
    service: str | None = Field(default=None, description="Its name in that stack")
    attached: AttachmentInfo | None = Field(default=None, description="Null if Sandyard made it")
    image: str | None
    image_digest: str | None
    source_image: str | None = Field(
        default=None,
        description="The image that it, its template or its snapshot began as; null for the backend's base",
    )
    progress: Progress | None = Field(default=None, description="The progress of its image's pull, during one")
    network: Network
    allow: list[str] = Field(default=[], description="The hosts that a `restricted` network may reach")
    deny: list[str] = Field(default=[], description="The addresses that it may never reach")
    secrets: list[str] = Field(default=[], description="The names of its secrets")
    inherit_auth: bool = Field(default=False, description="Whether it holds a short-lived key to this API")
    no_new_privileges: bool | None = Field(default=None, description="As its request or the policy has stated it")
    mounts: list[MountInfo] = []
    host_mounts: list[str] = Field(default=[], description="Its folders of the host, each as `SOURCE:PATH:MODE`")
    produced_version: int | None = Field(
        default=None, description="The version committed to its first writable dataset"
    )
    limits: Limits | None
    workdir: str | None
    main_process_id: str | None = Field(default=None, description="The main process of its latest boot, if any")
    labels: dict[str, str]
    task_id: str | None
    tenant: str
    owner: str = Field(description="The owner of the key that created it")
    request_id: str
    created_at: datetime
    ready_at: datetime | None
    expires_at: datetime | None
    ends_by: datetime | None = Field(default=None, description="When its backend ends it, however it is extended")
    ttl: float | None = Field(default=None, description="The lifetime that it was created with, in seconds")
    renew_ttl: bool = Field(default=False, description="Whether each call restarts the ttl, and so moves `expires_at`")
    idle_timeout: float | None = Field(description="The seconds that it may go with no process and no call")
    on_expiry: Literal["delete", "stop"]
    initial_on_expiry: Literal["delete", "stop"] = Field(default="delete", description="`on_expiry` at its creation")
    retain: float | None = Field(default=None, description="The seconds that its files are kept once it is stopped")
    retained_until: datetime | None = Field(description="When a stopped sandbox's files will be removed")
    expired_by: Clock | None = Field(description="The time limit that ended or stopped it")
    ended_at: datetime | None
    usage_seconds: float = Field(description="How long it has been up")
    billable: bool = False
    cost: Cost | None = Field(default=None, description="The cost so far; null if not billable, or not known")
    replayed: Replayed = False

    @property
    def id(self) -> str:
        return self.sandbox_id

    @property
    def settling(self) -> bool:
        """Return whether changes to a dataset are being committed or discarded."""
        return any(mount.work in ("committing", "discarding") for mount in self.mounts)

    @property
    def is_ending(self) -> bool:
        """Return whether a cleanup or a commit is under way that is worth waiting for."""
        committing = any(mount.work == "committing" for mount in self.mounts)
        return self.cleanup == Cleanup.PENDING or (committing and self.cleanup == Cleanup.CONFIRMED)

    def undecided(self) -> str | None:
        for mount in (mount for mount in self.mounts if mount.work == "awaiting_decision" and mount.recover_until):
            until = f"{mount.recover_until:%Y-%m-%d %H:%M} UTC"
            decide = f"`sandyard delete {self.id} --commit` publishes it, and --discard drops it"
            look = f"--dataset {mount.name}:/work:read:pending shows it"
            return f"its work in dataset {mount.name} is kept until {until}: {look}, {decide}"
        return None

    def not_committed(self) -> SandyardError:
        why = next((mount.problem for mount in self.mounts if mount.problem), f"its cleanup is {self.cleanup}")
        then = self.undecided() or "the server keeps trying"
        message = f"sandbox {self.id} has ended, and nothing is published: {why}; {then}"
        hint = Hint(action="decide", command=f"sandyard delete {self.id} --commit")
        return SandyardError(ErrorCode.PARTIAL_FAILURE, "not_committed", message, effect="applied", hint=hint)

    def unusable(self) -> SandyardError:
        """Return the error for a call that needs this sandbox to be usable."""
        code, subtype = ErrorCode.CONFLICT, cast(Subtype, f"sandbox_{self.state}")
        hint = Hint(action="inspect", command=f"sandyard events {self.id}")
        details: dict[str, JsonValue] = {"state": self.state.value}
        if self.failure and self.state.final:
            code, subtype = ErrorCode.UNAVAILABLE, self.failure.category.value
            message = f"sandbox {self.id} failed: {self.failure.message}"
            if self.failure.native == INJECTION_FAILED:
                code, subtype = ErrorCode.PARTIAL_FAILURE, "injection_failed"
                message += f"; it was deleted, and its cleanup is {self.cleanup}"
            elif self.failure.native == BUG:
                code, subtype = ErrorCode.INTERNAL, "bug"
            details["failure"] = self.failure.model_dump(mode="json")
        elif self.state == State.EXPIRED:
            clock = self.expired_by or "ttl"
            message = f"sandbox {self.id} reached the end of its {clock}; give the next one a longer {clock}"
            if clock == "ttl":
                message += ", or extend it in time"
        elif self.state.final:
            message = f"sandbox {self.id} has ended ({self.state}); create another"
        elif self.state in (State.STOPPED, State.PAUSED):
            why = f" since its {self.expired_by} ran out" if self.expired_by else ""
            if self.failure:
                why = f" since {self.failure.message}"
                details["failure"] = self.failure.model_dump(mode="json")
            message = f"sandbox {self.id} is {self.state}{why}, and must be resumed first"
            hint = Hint(action="resume", command=f"sandyard resume {self.id}")
        else:
            message = f"sandbox {self.id} is {self.state}; wait until it is ready"
        if undecided := self.undecided():
            message += f"; {undecided}"
        return SandyardError(
            code, subtype, message, retryable=self.state.starting, sandbox_id=self.id, hint=hint, details=details
        )


class BootInfo(Model):
    """The current boot of a sandbox. A resume from a stop begins another."""

    boot_id: str
    user: str = Field(description="The user that a call acts as, unless it names another")
    workdir: str = Field(description="The folder that relative paths start in")
    other_users: bool = Field(description="Whether a call can name another user")
    extended_attributes: bool = Field(description="Whether its files' extended attributes can be read and set")


class SandboxLoad(Model):
    """A sample of the resources that a sandbox uses, with sizes in bytes."""

    measured_at: datetime
    cpus: float = Field(description="Its limit, or its machine's CPUs if it has none")
    cpu_percent: float = Field(description="How busy `cpus` were, from 0 to 100")
    memory_used: int = Field(description="The sum over its processes")
    memory_mapped: int = Field(description="The memory that holds files which its processes have mapped")
    memory_total: int = Field(description="Its limit, or its machine's memory if it has none")
    disk_used: int = Field(description="The use of its root file system, which may be shared if it has no disk limit")
    disk_total: int


class Event(Model):
    """An entry in the log of what happened to sandboxes and requests."""

    event_id: int
    time: datetime
    sandbox_id: str | None = Field(description="Null for a request that created no sandbox")
    type: str = Field(description="What happened, such as `command_started`")
    state: State | None
    cleanup: Cleanup | None
    failure_category: FailureCategory | None
    policy_decision: str | None = Field(description="What admission decided, on the event that records it")
    policy_rule: str | None = Field(description="The config keys of the rules that decided, or `default`")
    message: str
    owner: str
    task_id: str | None
    request_id: str | None
    process: ProcessInfo | None = Field(description="The process as it is now, for a command's start or end")
    usage_seconds: float | None = Field(
        default=None, description="How long the sandbox was up, on the event of its end"
    )
    cost: Cost | None = Field(default=None, description="Its cost as it is known now, on that event, if it is billable")


class Selection(Input):
    """A filter on sandboxes. With no `state`, it selects the live ones, unless `include_ended` is set."""

    state: list[State] = []
    labels: Labels = {}
    task_id: Label | None = None
    owner: Label | None = None
    include_ended: bool = False

    @property
    def is_everything(self) -> bool:
        return not (self.state or self.labels or self.task_id is not None or self.owner is not None)


class Receipt(Model):
    """The outcome of the request with a given request ID."""

    request_id: str
    kind: str = Field(description="The operation that was requested")
    status: Literal["pending", "done", "failed"]
    created_at: datetime
    sandbox_id: str | None
    process_id: str | None
    sandbox_ids: list[str] = Field(default=[], description="The sandboxes that a delete by filter selected")
    sandbox: SandboxInfo | None
    process: ProcessInfo | None
    error: ErrorInfo | None


@overload
def moment(timestamp: float) -> datetime: ...
@overload
def moment(timestamp: float | None) -> datetime | None: ...
def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)
