"""The records of a run. They are stored in the manifest, so a field is never renamed or given a new meaning."""

from datetime import UTC, datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from sandyard.model.files import ManifestEntry
from sandyard.model.money import Cost
from sandyard.model.network import Network
from sandyard.model.sandbox import Cleanup, FailureCategory, SandboxInfo, State
from sandyard.model.stack import StackInfo
from sandyard.tasks.spec import Effects, Format

VERSION = 1
NOT_REACHED = "the run did not get this far"

TaskOutcome = Literal["succeeded", "partial", "failed", "unknown"]
Status = Literal["pending", "running", "succeeded", "failed", "timed_out", "skipped", "unknown", "settled"]


def now() -> datetime:
    return datetime.now(UTC)


class _Record(BaseModel):
    model_config = ConfigDict(defer_build=True)


class Step(_Record):
    """One of the runner's own steps, one of the task's stages, or an artifact's check."""

    name: str
    kind: Literal["runner", "stage", "check"]
    fails_if: str
    status: Status = "pending"
    message: str = ""
    optional: bool = False
    effects: Effects = "none"
    command: str | None = None
    definition: str | None = Field(default=None, description="A hash of what it runs, where, with what and as whom")
    request_id: str | None = None
    sandbox_id: str | None = None
    process_id: str | None = None
    started_at: datetime | None = None
    seconds: float | None = None
    term_after: float | None = Field(default=None, description="Seconds from its start until it gets SIGTERM")
    kill_after: float | None = None
    told_to_end: bool = Field(default=False, description="It was sent SIGTERM, so its exit code proves nothing")
    out_of_time: bool = Field(default=False, description="The budget ended or skipped it, not its own timeout")
    checks_pipelines: bool = Field(
        default=False, description="Whether every part of a pipeline counts; false if 0.1.0 began the step"
    )
    exit_code: int | None = None
    output: str = Field(default="", description="The last part of its output")
    log: str | None = None

    @property
    def over(self) -> bool:
        return self.status not in ("pending", "running")

    @property
    def done(self) -> bool:
        return self.status in ("succeeded", "settled")


class InputRecord(_Record):
    source: str
    path: str
    size: int
    sha256: str


class CheckRecord(_Record):
    command: str
    status: Status
    exit_code: int | None
    process_id: str | None


class Artifact(_Record):
    """One delivered file, or a declared path that matched none."""

    path: str
    declared: str
    optional: bool
    format: Format
    has_schema: bool
    checks: list[CheckRecord] = Field(default=[], description="A `skipped` one did not run")
    size: int | None = None
    sha256: str | None = None
    verified: bool = False
    problems: list[str] = []
    saved_as: str | None = Field(default=None, description="Its path below the run's folder")


class Attempt(_Record):
    """One sandbox of a run, with a budget of its own. With a stack, the state, cleanup, usage and cost are its."""

    request_id: str
    started_at: datetime
    keep: bool = Field(description="Whether the sandbox is to be stopped, and not deleted")
    sandbox_id: str | None = None
    service: str | None = Field(default=None, description="With `compose`, the service that `sandbox_id` is")
    stack_id: str | None = None
    services: dict[str, str] = Field(default={}, description="The sandbox of each of the stack's services")
    expired: bool = False
    network: Network | None = Field(default=None, description="The network that it was created with")
    allow: list[str] = []
    seconds: float | None = None
    lost: str | None = Field(default=None, description="Why it became unusable before the run was over")
    backend: str | None = None
    isolation: str | None = None
    state: State | None = None
    failure_category: FailureCategory | None = None
    cleanup: Cleanup = Cleanup.UNKNOWN
    retained_until: datetime | None = None
    usage_seconds: float | None = None
    billable: bool = True  # until it is known not to be
    cost: Cost | None = None

    @property
    def settled(self) -> bool:
        return self.cleanup == Cleanup.CONFIRMED or (self.keep and self.state == State.STOPPED)

    def note_sandbox(self, info: SandboxInfo) -> None:
        self.sandbox_id, self.expired = info.id, self.expired or bool(info.expired_by)
        for name in ("backend", "isolation", "state", "cleanup", "retained_until", "usage_seconds", "billable", "cost"):
            setattr(self, name, getattr(info, name))
        self.failure_category = info.failure.category if info.failure else None

    def note_stack(self, info: StackInfo) -> None:
        self.note_sandbox(info.services[str(self.service)].sandbox)
        self.stack_id, self.services = info.id, {name: each.sandbox.id for name, each in info.services.items()}
        self.state, self.cleanup, self.cost = info.state, info.cleanup, info.cost
        self.failure_category = info.failure.category if info.failure else None
        used = [each.sandbox.usage_seconds for each in info.services.values()]
        self.usage_seconds = None if None in used else round(sum(filter(None, used)), 3)


class TaskReport(_Record):
    """The result of a run. `cleanup` is `not_started` if `cleanup: stop` kept the sandbox. Unknown cost is null."""

    name: str
    deliverable: str
    why: str | None = None
    request_id: str
    out: str
    outcome: TaskOutcome = "unknown"
    summary: str = "the run has not finished"
    resumable: bool = True
    started_at: datetime
    budget: float
    reserve: float
    seconds: float | None = None
    usage_seconds: float | None = None
    billable: bool = True
    cost: Cost | None = None
    sandbox_id: str | None = None
    stack_id: str | None = None
    cleanup: Cleanup = Cleanup.UNKNOWN
    sandboxes: list[Attempt] = []
    inputs: list[InputRecord] = []
    stages: list[Step] = []
    checks: list[Step] = []
    artifacts: list[Artifact] = []
    limits: list[str] = Field(default=[], description="What the result does not prove")


class Fetched(_Record):
    """A downloaded file or folder, as it was before any check ran."""

    artifact: int
    remote: str
    path: str
    is_folder: bool = False
    items: list[ManifestEntry] = []
    skipped: list[str] = []
    problem: str | None = None


class RunManifest(TaskReport):
    version: int = VERSION
    mark: str  # tells this run from another that was given the same request ID
    task_file: str
    base: str
    task_sha256: str
    compose_sha256: str | None = None
    confirmed: bool = False  # the cost of its latest sandbox
    key_confirmed: bool = False  # that its sandboxes inherit a key
    requests: int = 0
    fetched: list[Fetched] | None = None
    remarks: list[str] = []  # limits that were found on the way

    def own(self, name: str) -> Step:
        return next(step for step in self.stages if step.kind == "runner" and step.name == name)

    @property
    def user_stages(self) -> list[Step]:
        return [step for step in self.stages if step.kind == "stage"]

    def report(self) -> TaskReport:
        return TaskReport(**{name: getattr(self, name) for name in TaskReport.model_fields})
