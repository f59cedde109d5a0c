"""A sandbox's states, and what is known about one."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Literal, overload

from pydantic import Field, JsonValue, computed_field

from sandyard.model.base import Input, Model
from sandyard.model.errors import ErrorCode, ErrorInfo, Hint, SandyardError
from sandyard.model.image import Progress
from sandyard.model.money import Cost
from sandyard.model.mounts import MountInfo
from sandyard.model.process import ProcessInfo
from sandyard.model.request import Isolation, Network
from sandyard.model.validation import Label, Labels

# How long after a sandbox's end its request IDs, processes and output are kept.
RETENTION = 7 * 86400


class State(StrEnum):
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
        """It has processes, or can have, and its ttl runs."""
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
    NOT_STARTED = "not_started"
    PENDING = "pending"
    CONFIRMED = "confirmed"
    UNKNOWN = "unknown"


class FailureCategory(StrEnum):
    CAPACITY_UNAVAILABLE = "capacity_unavailable"
    IMAGE_FAILURE = "image_failure"
    POLICY_DENIED = "policy_denied"
    STARTUP_TIMEOUT = "startup_timeout"
    EXECUTION_TIMEOUT = "execution_timeout"
    INFRASTRUCTURE_ERROR = "infrastructure_error"


INJECTION_FAILED: JsonValue = {"cause": "injection"}  # a failure's `native`


class Failure(Model):
    category: FailureCategory
    message: str
    native: JsonValue = None


class Limits(Model):
    """The limits that hold. None means that there is no such limit."""

    cpus: float | None = None
    memory: int | None = None
    max_processes: int | None = None
    disk: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def not_enforced(self) -> list[str]:
        return [name for name in Limits.model_fields if getattr(self, name) is None]


class SandboxInfo(Model):
    sandbox_id: str
    name: str | None
    state: State
    usable: bool
    pending: Action | None = Field(description="A change that is on record, and not carried out yet")
    cleanup: Cleanup
    failure: Failure | None
    backend: str | None = Field(description="Null while it waits in the queue")
    isolation: Isolation | None
    cost_class: str | None
    region: str | None
    pool: str | None = Field(default=None, description="The warm pool that it came from")
    environment_class: str | None
    fallback: bool = Field(description="Whether it got `fallback_class`, in place of what was asked for")
    template: str | None
    template_revision: int | None = None
    snapshot: str | None = None
    image: str | None
    image_digest: str | None
    progress: Progress | None = Field(default=None, description="Of its image, while that is being pulled")
    network: Network
    allow: list[str] = []
    deny: list[str] = []
    secrets: list[str] = []
    inherit_auth: bool = False
    mounts: list[MountInfo] = []
    produced_version: int | None = Field(default=None, description="Of its first writable dataset, once committed")
    limits: Limits | None
    workdir: str | None
    labels: dict[str, str]
    task_id: str | None
    tenant: str
    owner: str
    request_id: str
    created_at: datetime
    ready_at: datetime | None
    expires_at: datetime | None
    idle_timeout: float | None
    on_expiry: Literal["delete", "stop"]
    retained_until: datetime | None = Field(description="While it is stopped")
    expired_by: Clock | None = Field(description="The clock that ended or stopped it")
    ended_at: datetime | None
    usage_seconds: float
    billable: bool = False
    cost: Cost | None = Field(default=None, description="Null if it is not billable, or the cost is not known")
    replayed: bool = False

    @property
    def id(self) -> str:
        return self.sandbox_id

    @property
    def settling(self) -> bool:
        """A commit or a discard is under way."""
        return any(mount.work in ("committing", "discarding") for mount in self.mounts)

    @property
    def is_ending(self) -> bool:
        """Its cleanup or its commit is worth waiting for."""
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
        """The error for a call that needs this sandbox to be usable."""
        code, subtype, retryable = ErrorCode.CONFLICT, f"sandbox_{self.state}", self.state.starting
        hint = Hint(action="inspect", command=f"sandyard events {self.id}")
        details: dict[str, JsonValue] = {"state": self.state.value}
        if self.failure:
            code, subtype = ErrorCode.UNAVAILABLE, self.failure.category.value
            message = f"sandbox {self.id} failed: {self.failure.message}"
            if self.failure.native == INJECTION_FAILED:
                code, subtype = ErrorCode.PARTIAL_FAILURE, "injection_failed"
                message += f"; it was deleted, and its cleanup is {self.cleanup}"
            details["failure"] = self.failure.model_dump(mode="json")
        elif self.state == State.EXPIRED:
            clock = self.expired_by or "ttl"
            message = f"sandbox {self.id} reached the end of its {clock}; give the next one a longer {clock}"
            message += ", or extend it in time" * (clock == "ttl")
        elif self.state.final:
            message = f"sandbox {self.id} has ended ({self.state}); create another"
        elif self.state in (State.STOPPED, State.PAUSED):
            why = f" since its {self.expired_by} ran out" if self.expired_by else ""
            message = f"sandbox {self.id} is {self.state}{why}, and must be resumed first"
            hint = Hint(action="resume", command=f"sandyard resume {self.id}")
        else:
            message = f"sandbox {self.id} is {self.state}; wait until it is ready"
        message += f"; {undecided}" if (undecided := self.undecided()) else ""
        return SandyardError(
            code, subtype, message, retryable=retryable, sandbox_id=self.id, hint=hint, details=details
        )


class Event(Model):
    event_id: int
    time: datetime
    sandbox_id: str | None = Field(description="Null for a request that made none")
    type: str
    state: State | None
    cleanup: Cleanup | None
    failure_category: FailureCategory | None
    policy_decision: str | None = Field(description="On the event at which admission decided")
    policy_rule: str | None = Field(description="The config's keys that decided, or `default`")
    message: str
    owner: str
    task_id: str | None
    request_id: str | None
    process: ProcessInfo | None = Field(description="For `command_started` and `command_ended`, as it is now")


class Selection(Input):
    """Which sandboxes. With no `state`, the live ones unless `include_ended` is set."""

    state: list[State] = []
    labels: Labels = {}
    task_id: Label | None = None
    owner: Label | None = None
    include_ended: bool = False

    @property
    def is_everything(self) -> bool:
        return not (self.state or self.labels or self.task_id is not None or self.owner is not None)


class Receipt(Model):
    """What became of a request ID."""

    request_id: str
    kind: str
    status: Literal["pending", "done", "failed"]
    created_at: datetime
    sandbox_id: str | None
    process_id: str | None
    sandbox_ids: list[str] = Field(default=[], description="For a delete by filter")
    sandbox: SandboxInfo | None
    process: ProcessInfo | None
    error: ErrorInfo | None


@overload
def moment(timestamp: float) -> datetime: ...
@overload
def moment(timestamp: float | None) -> datetime | None: ...
def moment(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)
