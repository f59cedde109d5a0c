"""What a backend can enforce, as probed, and the checks that say what works."""

from decimal import Decimal
from typing import Literal

from pydantic import Field, JsonValue, computed_field

from sandyard.model.base import Input, Model
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits, SandboxInfo
from sandyard.model.validation import Label


class Check(Model):
    """A failed check that is not `required` limits what can be asked for, but sandboxes still run."""

    name: str
    ok: bool
    detail: str
    required: bool = True
    remedy: str | None = None


CostClass = Literal["L0", "L1", "L2", "L3", "L4"]


class Capabilities(Model):
    """What is not declared is refused."""

    isolation: Isolation
    isolation_is_probed: bool = True  # not so for an engine that is down
    arch: str
    templates: list[str] = ["base"]
    images: bool = False
    base_image: str | None = None  # where `base` is an image
    networks: list[Network] = [Network.NONE]
    max_limits: Limits = Limits()  # the most that it can give of each limit that it enforces
    min_processes: int = 0
    max_gpus: int = 0
    users: bool = False  # commands can run as other users
    snapshots: bool = False
    stop: bool = False
    pause: bool = False
    terminals: bool = False
    region: str | None = None
    placement: Literal["private", "hosted"] = "private"
    max_sandboxes: int | None = None
    cost_class: CostClass = "L0"
    maturity: Literal["supported", "preview"] = "preview"
    checks: list[Check] = []

    @property
    def problem(self) -> Check | None:
        """Why it can run nothing at all."""
        return next((check for check in self.checks if check.required and not check.ok), None)

    @property
    def features(self) -> list[str]:
        return [name for name in ("stop", "pause", "terminals") if getattr(self, name)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def health(self) -> Literal["ok", "degraded", "down"]:
        return "down" if self.problem else "ok" if all(check.ok for check in self.checks) else "degraded"


class Price(Input):
    per_hour: Decimal = Field(ge=0, allow_inf_nan=False)
    unit: Label


class BackendInfo(Model):
    name: str
    driver: str
    priority: int
    billable: bool
    price: Price | None
    sandboxes: int = Field(description="How many it holds now")
    capabilities: Capabilities


class Verdict(Model):
    """What the router made of one backend."""

    backend: str
    outcome: Literal["chosen", "eligible", "unsuitable", "down", "full"]
    reasons: list[str] = []
    fallback: bool = Field(default=False, description="Whether this is about `fallback_class`")


class DryRun(Model):
    """Where a request would go now. With no `backend`, it would wait in the queue."""

    backend: str | None
    isolation: Isolation | None
    network: Network | None
    environment_class: str | None
    fallback: bool
    cost_class: CostClass | None
    price: Price | None
    verdicts: list[Verdict]


class Assurances(Model):
    """What a driver says of one of its sandboxes, for people."""

    boundary: str
    reaping: str = Field(description="What ends it with no server alive")
    risks: list[str] = []


class Report(Assurances):
    """A sandbox's provisioning record."""

    sandbox: SandboxInfo
    driver: str | None
    handle: dict[str, JsonValue] | None
    network_policy: str
    canaries: list[Check] = Field(default=[], description="Run by the SDK, if the sandbox is usable")


class Diagnosis(Model):
    ready: bool
    checks: list[Check]


class ServerStatus(Model):
    running: bool
    pid: int | None = None
    version: str | None = None
    home: str | None = None
    live_sandboxes: int | None = None
