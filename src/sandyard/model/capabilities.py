"""The models of backends, their probed capabilities, and health checks."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, JsonValue, computed_field

from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, Hint, RefusalError
from sandyard.model.money import Cost, Price
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import MATURITY_MEANING, Limits, Maturity, SandboxInfo
from sandyard.model.units import format_duration, format_size


class Check(Model):
    """The result of one health check."""

    name: str
    ok: bool
    detail: str = Field(description="What the check found")
    required: bool = Field(default=True, description="If false, a failure only limits what can be requested")
    remedy: str | None = Field(default=None, description="How to fix a failure")
    mended_by: str | None = Field(default=None, description="Who can fix it, if that may not be the caller")


CostClass = Literal["L0", "L1", "L2", "L3", "L4"]


class Steps(Model):
    """The values from `least` to `most`, in steps."""

    least: int
    most: int
    step: int = 1

    @classmethod
    def only(cls, value: int) -> "Steps":
        return cls(least=value, most=value)

    def has(self, value: float | None) -> bool:
        """Return whether it has this value. None stands for any."""
        return value is None or (self.least <= value <= self.most and (value - self.least) % self.step == 0)

    def in_words(self, show: Callable[[int], str] = str) -> str:
        if self.least == self.most:
            return show(self.least)
        return f"{show(self.least)} to {show(self.most)}" + (f" in steps of {show(self.step)}" if self.step > 1 else "")


class MachineSize(Model):
    """A size of machine, or a range of sizes, in which a backend offers a template."""

    template: str
    cpus: Steps
    memory: Steps

    def has(self, cpus: float | None, memory: int | None) -> bool:
        return self.cpus.has(cpus) and self.memory.has(memory)

    def __str__(self) -> str:
        return f"cpus {self.cpus.in_words()} with memory {self.memory.in_words(format_size)}"


class Capabilities(Model):
    """What a backend can do and enforce. A request for anything that is not declared here is refused."""

    isolation: Isolation = Field(description="What separates a sandbox from its host")
    isolation_is_probed: bool = Field(
        default=True, description="Whether `isolation` was checked, which it is not for an engine that is down"
    )
    arch: str = Field(description="The CPU architecture of its sandboxes")
    templates: list[str] = Field(default=["base"], description="The built-in templates that it offers")
    images: bool = Field(default=False, description="Whether it runs container images")
    stored_images: bool = Field(
        default=True,
        description="Whether it runs the server's stored images, and not only those that it can pull by itself",
    )
    entrypoints: bool = Field(
        default=True,
        description="Whether it knows its images' ENTRYPOINT. If not, a request with `start` has their registry asked",
    )
    no_new_privileges: bool = Field(default=False, description="Whether it can keep programs from gaining privileges")
    base_image: str | None = Field(
        default=None, description="The image behind the template `base`, if that is an image"
    )
    networks: list[Network] = Field(default=[Network.NONE], description="The network modes that it can enforce")
    gateway: bool = Field(
        default=False,
        description="Whether traffic is relayed (TCP and host names only, no UDP), so that a network can be changed",
    )
    ports: bool = Field(default=False, description="Whether a sandbox's ports can be reached, for previews and tunnels")
    secrets: bool = Field(default=False, description="Whether its sandboxes have a tmpfs for secrets")
    max_limits: Limits = Field(default=Limits(), description="The most that it can give of each limit that it enforces")
    default_limits: Limits = Field(default=Limits(), description="The limits for a request that states none")
    host_limits: Limits | None = Field(
        default=None,
        description="Those for `unstated_limits` of `host`, if its sandboxes share a machine",
    )
    sizes: list[MachineSize] = Field(default=[], description="Its only machines, if it has no others up to the most")
    disk_sizes: Steps | None = Field(default=None, description="Its only disks, if it has no others up to the most")
    min_processes: int = Field(default=0, description="The lowest limit on processes that it accepts")
    max_gpus: int = Field(default=0, description="How many GPUs one sandbox can have")
    users: bool = Field(default=False, description="Whether commands can run as other users")
    snapshots: bool = Field(default=False, description="Whether it takes snapshots, which commits and builds need too")
    mounts: bool = Field(default=False, description="Whether it mounts datasets and volumes")
    host_mounts: bool = Field(default=False, description="Whether it mounts folders of the server's machine")
    shm_size: bool = Field(default=False, description="Whether the size of /dev/shm can be set")
    resize: bool = Field(default=False, description="Whether a sandbox's `disk` can grow")
    disk_in_memory: bool = Field(
        default=False, description="Whether a `disk` counts against `memory`, so that its sandbox cannot be stopped"
    )
    stacks: bool = Field(default=False, description="Whether it runs stacks of services, with networks between them")
    refused_keys: list[str] = Field(default=[], description="The keys of a stack's service that it cannot honour")
    stops_services: bool = Field(default=True, description="Whether a stack's services can be stopped, given `stop`")
    attach: bool = Field(default=False, description="Whether what already runs there can be attached as a sandbox")
    stop: bool = Field(default=False, description="Whether a sandbox can be stopped, and resumed with its files")
    pause: bool = Field(default=False, description="Whether a sandbox's processes can be frozen and resumed")
    terminals: bool = Field(default=False, description="Whether a command can run on a terminal")
    interactive: bool = Field(
        default=True,
        description="If false, stdin comes with a command, output after its end, and the only signal is KILL",
    )
    watches: bool = Field(default=True, description="Whether changes to files can be watched")
    region: str | None = Field(default=None, description="Where its sandboxes run, if that is known")
    placement: Literal["private", "hosted"] = Field(
        default="private", description="Whether it runs on your own machines or on a provider's"
    )
    max_sandboxes: int | None = Field(
        default=None, description="How many sandboxes it can hold at once, if it has a limit"
    )
    max_lifetime: float | None = Field(default=None, description="The longest ttl that it can give, in seconds, if any")
    max_retain: float | None = Field(default=None, description="The most seconds that it keeps a stopped sandbox")
    cost_class: CostClass = Field(
        default="L0", description="The kind of backend, from L0 (your own machine) to L4 (paid)"
    )
    maturity: Maturity = Field(default="preview", description="Whether its driver is supported, or a preview")
    tested_against: str | None = Field(
        default=None, description="What it was tested against, if that was never its real service"
    )
    checks: list[Check] = Field(default=[], description="The results of its health checks")

    @property
    def problem(self) -> Check | None:
        """Return the failed check that keeps the backend from running anything, if there is one."""
        return next((check for check in self.checks if check.required and not check.ok), None)

    @property
    def linux(self) -> bool:
        """Return whether it has a kernel. If not, it runs no binaries, and its names, arguments and output are text."""
        return self.isolation != Isolation.JS_ISOLATE

    @property
    def features(self) -> list[str]:
        names = "stop", "pause", "terminals", "gateway", "ports", "secrets", "snapshots", "mounts", "resize"
        return [name for name in names if getattr(self, name)]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def health(self) -> Literal["ok", "degraded", "down"]:
        """It is `down` if a required check fails, and `degraded` if another does."""
        return "down" if self.problem else "ok" if all(check.ok for check in self.checks) else "degraded"


class BackendInfo(Model):
    """A configured backend, with its price, load and capabilities."""

    name: str
    driver: str
    owner: str | None = Field(default=None, description="Who operates it, as the config says")
    policy: dict[str, JsonValue] = Field(
        default={}, description="Its own rules; for a tenant's key, `tenants` names only that tenant"
    )
    priority: int = Field(description="Of the backends that can run a request, the highest is preferred")
    billable: bool
    price: Price | None
    sandboxes: int = Field(description="How many sandboxes it holds now; for a tenant's key, only that tenant's")
    per_server: bool = Field(default=False, description="Whether each server has its own instance and limit")
    capabilities: Capabilities


class Verdict(Model):
    """The scheduler's assessment of one backend for a request."""

    backend: str
    outcome: Literal["chosen", "eligible", "unsuitable", "barred", "down", "full"]
    rule: str | None = Field(default=None, description="The policy rule that bars the backend, if any")
    reasons: list[str] = Field(default=[], description="Why the backend cannot take the request")
    fallback: bool = Field(default=False, description="Whether this verdict is for `fallback_class`")


def cost_not_confirmed(reason: str, command: str, details: dict[str, Any]) -> RefusalError:
    """Return the error for a request that may cost money, and has not confirmed that. `command` would make it."""
    message = f"{reason}; confirm that with --yes, or confirm=True"
    details = details | {"reason": reason}  # for a client whose users confirm in another way
    code, hint = ErrorCode.CONFIRMATION_REQUIRED, Hint(action="confirm", command=f"sandyard {command} --yes")
    return RefusalError(code, "billing_resource", message, "policy.confirm_billable", None, hint=hint, details=details)


def unconfirmed(backend: str | None, price: Price | None, ttl: float, command: str = "create") -> RefusalError:
    """Return the error for a request for time on a billable backend that has not confirmed the cost."""
    cost = price and price.at_most(ttl)
    terms = f"{price}, so at most {cost.amount} {cost.unit} for" if cost else "a price that is not known, for"
    reason = f"backend {backend or 'that it would wait for'} is billable, at {terms} a ttl of {format_duration(ttl)}"
    details = {"backend": backend, "price": price and price.model_dump(mode="json"), "max_cost": cost and dict(cost)}
    return cost_not_confirmed(reason, command, details)


def key_not_confirmed() -> RefusalError:
    """Return the error for a request with `inherit_auth` that has not confirmed it."""
    reason = "whatever runs in this sandbox would get a key that acts as you, and can create sandboxes and spend"
    message = f"{reason}; confirm that with --confirm-inherit-auth, or confirm_inherit_auth=True"
    hint = Hint(action="confirm", command="sandyard create --inherit-auth --confirm-inherit-auth")
    code, details = ErrorCode.CONFIRMATION_REQUIRED, {"reason": reason}
    return RefusalError(code, "inherited_key", message, "policy.inherit_auth", None, hint=hint, details=details)


class DryRun(Model):
    """The backend that a request would get now, and what it would cost. Nothing is created."""

    backend: str | None = Field(description="Null if the request would wait in the queue")
    isolation: Isolation | None
    network: Network | None
    environment_class: str | None
    fallback: bool = Field(description="Whether it would get `fallback_class`")
    cost_class: CostClass | None
    maturity: Maturity | None = Field(default=None, description=MATURITY_MEANING)
    features: list[str] = Field(default=[], description="The optional features that the backend has")
    billable: bool
    price: Price | None
    ttl: float = Field(description="The sandbox's lifetime, in seconds")
    max_cost: Cost | None = Field(description="The cost of the whole ttl; null if not billable, or not known")
    needs_confirmation: bool = Field(description="Whether the caller must confirm the cost")
    needs_key_confirmation: bool = Field(default=False, description="Whether the caller must confirm `inherit_auth`")
    needs_approval: list[str] = Field(description="The policy rules that require an admin's approval")
    verdicts: list[Verdict] = Field(description="Why each backend was or was not chosen")

    def unconfirmed(self) -> RefusalError:
        return unconfirmed(self.backend, self.price, self.ttl)


class Assurances(Model):
    """A driver's description, for people, of how one of its sandboxes is isolated."""

    boundary: str = Field(description="What separates the sandbox from its host")
    reaping: str = Field(description="What ends the sandbox if no server is running")
    risks: list[str] = Field(default=[], description="What the isolation does not protect against")


class Report(Assurances):
    """A record of how a sandbox was provisioned and is isolated."""

    sandbox: SandboxInfo
    driver: str | None
    handle: dict[str, JsonValue] | None = Field(description="The driver's own identifiers for the sandbox")
    network_policy: str = Field(description="What the sandbox may reach, in words")
    canaries: list[Check] = Field(default=[], description="Isolation probes, which the SDK runs in a usable sandbox")


class PoolInfo(Model):
    """A server's pool of sandboxes that are started ahead of requests."""

    name: str
    backend: str | None
    size: int = Field(description="How many sandboxes the pool should hold")
    ready: int = Field(description="How many sandboxes can be claimed now")
    problem: str | None = Field(description="Why the pool is not being filled")


class Diagnosis(Model):
    """The results of the server's health checks."""

    ready: bool = Field(description="Whether this caller can create a sandbox now")
    checks: list[Check]


class NodeInfo(Model):
    """One of the servers that share a database."""

    node_id: str
    name: str
    url: str | None
    version: str
    alive: bool
    silent_seconds: float = Field(description="The time since the server's last heartbeat")
    sandboxes: int = Field(description="How many sandboxes it serves, each until its cleanup is confirmed")


class ServerStatus(Model):
    """The status of a server."""

    running: bool
    pid: int | None = None
    version: str | None = None
    home: str | None = Field(default=None, description="The server's state folder")
    live_sandboxes: int | None = None
    private: bool | None = Field(default=None, description="Whether it started on demand, and exits when idle")
    url: str | None = Field(default=None, description="Where it listens, besides its Unix socket")
    node_id: str | None = None
    nodes: list[NodeInfo] = Field(default=[], description="All the servers, if they share a database")
