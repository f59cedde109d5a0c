"""What a backend can enforce, as probed, and the checks that say what works."""

from typing import Literal

from pydantic import Field, JsonValue, computed_field

from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, Hint, RefusalError
from sandyard.model.money import Cost, Price
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits, SandboxInfo
from sandyard.model.units import format_duration


class Check(Model):
    """A failed check that is not `required` limits what can be asked for, but sandboxes still run."""

    name: str
    ok: bool
    detail: str
    required: bool = True
    remedy: str | None = None
    mended_by: str | None = Field(default=None, description="Who can, if that may not be the caller")


CostClass = Literal["L0", "L1", "L2", "L3", "L4"]


class Capabilities(Model):
    """What is not declared is refused."""

    isolation: Isolation
    isolation_is_probed: bool = True  # not so for an engine that is down
    arch: str
    templates: list[str] = ["base"]
    images: bool = False
    stored_images: bool = True  # if not, of images it runs only those that it can pull by itself
    base_image: str | None = None  # where `base` is an image
    networks: list[Network] = [Network.NONE]
    gateway: bool = False  # its traffic is relayed: TCP and names alone, with no UDP; and its network can be changed
    ports: bool = False
    secrets: bool = False  # it has a tmpfs for them
    max_limits: Limits = Limits()  # the most that it can give of each limit that it enforces
    default_limits: Limits = Limits()  # for a request that states none
    min_processes: int = 0
    max_gpus: int = 0
    users: bool = False  # commands can run as other users
    snapshots: bool = False  # and so commits and builds
    mounts: bool = False  # datasets and volumes
    shm_size: bool = False
    resize: bool = False  # a `disk` can grow
    disk_in_memory: bool = False  # a `disk` then counts against `memory`, and cannot be stopped
    stop: bool = False
    pause: bool = False
    terminals: bool = False
    interactive: bool = True  # if not, stdin comes with a command, output after its end, and the only signal is KILL
    watches: bool = True
    region: str | None = None
    placement: Literal["private", "hosted"] = "private"
    max_sandboxes: int | None = None
    cost_class: CostClass = "L0"
    maturity: Literal["supported", "preview"] = "preview"
    tested_against: str | None = None  # for one that has never run against its real service, what it has
    checks: list[Check] = []

    @property
    def problem(self) -> Check | None:
        """Why it can run nothing at all."""
        return next((check for check in self.checks if check.required and not check.ok), None)

    @property
    def linux(self) -> bool:
        """If not, it has no kernel and runs no binaries, and its names, arguments and output are text."""
        return self.isolation != Isolation.JS_ISOLATE

    @property
    def features(self) -> list[str]:
        names = "stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts", "resize"
        return [name for name in names if getattr(self, name)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def health(self) -> Literal["ok", "degraded", "down"]:
        return "down" if self.problem else "ok" if all(check.ok for check in self.checks) else "degraded"


class BackendInfo(Model):
    name: str
    driver: str
    priority: int
    billable: bool
    price: Price | None
    sandboxes: int = Field(description="How many it holds now; for a tenant's key, of that tenant")
    per_server: bool = Field(
        default=False, description="Each of several servers has one of its own, with its own limit"
    )
    capabilities: Capabilities


class Verdict(Model):
    """What the router made of one backend."""

    backend: str
    outcome: Literal["chosen", "eligible", "unsuitable", "barred", "down", "full"]
    rule: str | None = Field(default=None, description="The one that bars it")
    reasons: list[str] = []
    fallback: bool = Field(default=False, description="Whether this is about `fallback_class`")


def unconfirmed(backend: str | None, price: Price | None, ttl: float) -> RefusalError:
    cost = price and price.at_most(ttl)
    terms = f"{price}, so at most {cost.amount} {cost.unit} for" if cost else "a price that is not known, for"
    message = (
        f"backend {backend or 'that it would wait for'} is billable, at {terms} a ttl of {format_duration(ttl)}; "
        "confirm that with --yes, or confirm=True"
    )
    details = {"backend": backend, "price": price and price.model_dump(mode="json"), "max_cost": cost and dict(cost)}
    code, hint = ErrorCode.CONFIRMATION_REQUIRED, Hint(action="confirm", command="sandyard create --yes")
    return RefusalError(code, "billing_resource", message, "policy.confirm_billable", None, hint=hint, details=details)


class DryRun(Model):
    """Where a request would go now. With no `backend`, it would wait in the queue."""

    backend: str | None
    isolation: Isolation | None
    network: Network | None
    environment_class: str | None
    fallback: bool
    cost_class: CostClass | None
    features: list[str] = Field(default=[], description="Those of its backend")
    billable: bool
    price: Price | None
    ttl: float
    max_cost: Cost | None = Field(description="For the whole ttl. Null if it is not billable, or has no known price")
    needs_confirmation: bool
    needs_approval: list[str] = Field(description="The rules that demand it")
    verdicts: list[Verdict]

    def unconfirmed(self) -> RefusalError:
        return unconfirmed(self.backend, self.price, self.ttl)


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


class PoolInfo(Model):
    """A warm pool of one server."""

    name: str
    backend: str | None
    size: int
    ready: int = Field(description="How many can be claimed now")
    problem: str | None = Field(description="Why it is not being filled")


class Diagnosis(Model):
    ready: bool
    checks: list[Check]


class NodeInfo(Model):
    """A home that shares the database, and its server."""

    node_id: str
    name: str
    url: str | None
    version: str
    alive: bool
    silent_seconds: float
    sandboxes: int = Field(description="Those that it serves, until their cleanup is confirmed")


class ServerStatus(Model):
    running: bool
    pid: int | None = None
    version: str | None = None
    home: str | None = None
    live_sandboxes: int | None = None
    private: bool | None = Field(default=None, description="It started by itself, and exits when idle")
    url: str | None = Field(default=None, description="Where it listens, besides its home's socket")
    node_id: str | None = None
    nodes: list[NodeInfo] = Field(default=[], description="With a shared database, all of them")
