"""A stack: several sandboxes that share networks and volumes, and that start and end as one."""

import base64
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from graphlib import CycleError, TopologicalSorter
from ipaddress import IPv4Address, IPv4Network
from typing import Annotated, ClassVar, Literal, Self, TypedDict

from pydantic import AfterValidator, Field, JsonValue, model_validator

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.container import MAX_MOUNTS, MAX_NETWORKS, MAX_SERVICES, Container, Key, MountPoint, Port
from sandyard.model.errors import ErrorCode, Hint, SandyardError
from sandyard.model.image import ImageName
from sandyard.model.money import Cost, Price
from sandyard.model.mounts import HostMounts, VolumeMounts, is_within
from sandyard.model.names import Name
from sandyard.model.network import Allow, Deny, Network, WithNetwork
from sandyard.model.request import Cpus, Disk, Features, Isolation, Memory, ProcessCount, SharedMemory
from sandyard.model.sandbox import Action, Cleanup, Failure, SandboxInfo, State
from sandyard.model.secrets import MAX_SECRET, SecretNames
from sandyard.model.sizes import Limit
from sandyard.model.units import KIB, MIB, Duration, DurationLike
from sandyard.model.validation import Arch, Environment, Label, Labels

STACK_PREFIX = "stk-"
MAX_COPIED = 24 * MIB  # of all a stack's copies
WITH_STACK: JsonValue = {"cause": "stack"}  # the `native` of a failure that is another service's


def is_stack_id(text: str) -> bool:
    return bool(re.fullmatch(STACK_PREFIX + "[0-9a-f]{16}", text))


def _check_base64(text: str) -> str:
    try:
        base64.b64decode(text, validate=True)
    except ValueError:
        raise ValueError("it is not base64") from None
    return text


class Copy(Input):
    """A file or a folder that is put into a service before any main process starts."""

    path: MountPoint
    tree_base64: Annotated[str, AfterValidator(_check_base64), Limit(characters=MAX_COPIED * 4 // 3)] = Field(
        repr=False, description="A tree stream, as an upload sends it"
    )
    owner: str | None = Field(
        default=None, pattern=r"^[0-9]{1,5}:[0-9]{1,5}$", description="By default the service's user"
    )
    secret: bool = Field(default=False, description="If true, it is stored encrypted, and lies only in memory there")

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.secret and len(self.tree_base64) > (MAX_SECRET + KIB) * 4 // 3:
            raise ValueError("a secret is larger than the limit of 64 KiB")
        return self


class Service(Container):
    """One service of a stack, which becomes one sandbox. The fields that a sandbox's request has mean the same."""

    image: ImageName
    env: Environment = {}
    cpus: Cpus | None = None
    memory: Memory | None = None
    max_processes: ProcessCount | None = None
    disk: Disk | None = None
    shm_size: SharedMemory | None = None
    gpus: int | None = Field(default=None, ge=0, le=1024)
    arch: Arch | None = None
    no_new_privileges: bool | None = None
    volumes: VolumeMounts = []
    mounts: HostMounts = []
    secrets: SecretNames = []
    copies: list[Copy] = Field(default=[], max_length=MAX_MOUNTS)

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        lasting = [*(each.path for each in self.volumes), *(each.path for each in self.mounts)]
        paths = [*lasting, *(each.path for each in self.stack_volumes), *(each.path for each in self.tmpfs)]
        for path in (path for path in paths if paths.count(path) > 1):
            raise ValueError(f"two mounts are at {path}; give each a path of its own")
        for copy, path in ((copy, path) for copy in self.copies for path in lasting if is_within(copy.path, path)):
            raise ValueError(f"a file at {copy.path} would be written into what is mounted at {path}; move it out")
        return self


class StackNetwork(Input):
    """A network among some of a stack's services."""

    internal: bool = Field(default=False, description="Whether it gives no way out")
    subnet: IPv4Network | None = Field(default=None, description="By default a /24 within 172.18.0.0/16")


class StackRequest(WithNetwork):
    """A request to create a stack. The fields that a sandbox's request has too hold for each service."""

    max_body: ClassVar[int] = 40 * MIB

    name: Name | None = None
    services: Annotated[dict[Key, Service], Field(min_length=1, max_length=MAX_SERVICES)]
    networks: Annotated[dict[Key, StackNetwork], Field(max_length=MAX_NETWORKS)] = {}
    network: Network | None = Field(default=None, description="What the services that have a way out may reach")
    allow: Allow | None = None
    deny: Deny = []
    backend: Label | None = None
    isolation: Isolation | None = None
    region: Label | None = None
    placement: Literal["any", "private"] | None = None
    needs: Features = []
    limits: Literal["required", "best_effort"] = "required"
    unstated_limits: Literal["default", "host"] = "default"
    labels: Labels = {}
    task_id: Label | None = None
    ttl: Duration | None = None
    renew_ttl: bool | None = None
    on_expiry: Literal["delete", "stop"] = "delete"
    retain: Duration | None = None
    startup_timeout: Duration | None = None

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        if self.name and is_stack_id(self.name):
            raise ValueError("a stack's name cannot be shaped like a stack's ID")
        for name, service in self.services.items():
            for other in sorted(service.depends_on.keys() - self.services.keys()):
                raise ValueError(f"the service {name} depends on {other}, which the stack does not have")
            for network in sorted(service.networks.keys() - self.networks.keys()):
                raise ValueError(f"the service {name} is on the network {network}, which the stack does not have")
        try:
            self.start_order()
        except CycleError as error:
            raise ValueError(f"these services wait for each other: {' and '.join(error.args[1][1:])}") from None
        return self

    def start_order(self) -> list[str]:
        return [*TopologicalSorter({name: each.depends_on for name, each in self.services.items()}).static_order()]


class StackExtension(Input):
    """A request to extend a stack's lifetime."""

    ttl: Duration


class StackResumption(Input):
    """A request to resume a stopped stack."""

    ttl: Duration | None = Field(default=None, description="Its new lifetime; by default what was left")


class StackOptions(TypedDict, total=False):
    """The fields of `StackRequest` that a Compose file does not give, as keyword arguments."""

    name: str | None
    network: str | None
    allow: str | Sequence[str] | None
    deny: str | Sequence[str] | None
    backend: str | None
    isolation: str | None
    region: str | None
    placement: str | None
    needs: str | Sequence[str] | None
    limits: str | None
    unstated_limits: str | None
    labels: Mapping[str, str] | None
    task_id: str | None
    ttl: DurationLike | None
    renew_ttl: bool | None
    on_expiry: str | None
    retain: DurationLike | None
    startup_timeout: DurationLike | None


class ServiceInfo(Model):
    """A service of a stack."""

    sandbox: SandboxInfo
    addresses: dict[str, IPv4Address] = Field(description="Its address on each of its networks")
    has_way_out: bool = Field(description="If false, its networks are internal, and it can never reach the outside")
    ports: list[Port]
    stack_volumes: list[str] = Field(description="The volumes that it mounts and that end with the stack")


class StackInfo(Model):
    """A stack. Its state, cleanup and cost follow from those of its services."""

    stack_id: str
    name: str | None
    state: State = Field(description="It is `ready` once every service is, and `stopped` once every service is")
    pending: Action | None = Field(description="A change that is recorded, and not carried out yet")
    cleanup: Cleanup = Field(description="It is `confirmed` once its sandboxes, networks and volumes are all gone")
    failure: Failure | None = Field(description="Why it failed; or, while it is stopped, what interrupted it")
    backend: str | None
    services: dict[str, ServiceInfo] = Field(description="In the order in which they start")
    request_id: str
    created_at: datetime
    expires_at: datetime | None
    cost: Cost | None = Field(default=None, description="The cost so far; null if not billable, or not known")
    replayed: Replayed = False

    @property
    def id(self) -> str:
        return self.stack_id

    def unusable(self) -> SandyardError:
        """Return the error for a call that needs this stack to be ready."""
        sandboxes = [each.sandbox for each in self.services.values()]
        causes = (each for each in sandboxes if each.failure and each.failure.native != WITH_STACK)
        cause = next(causes, next((each for each in sandboxes if not each.usable), sandboxes[0]))
        error = cause.unusable()
        error.details |= {"stack_id": self.id, "service": cause.service}
        if cause.failure and self.failure:
            error.message = f"stack {self.id} {'failed' if self.state.final else 'is stopped'}: {self.failure.message}"
        else:
            error.message = error.message.replace(f"sandbox {cause.id}", f"stack {self.id}")
        if self.state == State.STOPPED:
            error.hint = Hint(action="resume", command=f"sandyard compose start --name {self.id}")
        return error


class StackDryRun(Model):
    """The backend that a stack would get now, and what it would cost. Nothing is created."""

    backend: str
    billable: bool
    price: Price | None = Field(description="The price of all its services together")
    ttl: float
    max_cost: Cost | None = Field(description="The cost of the whole ttl; null if not billable, or not known")
    needs_confirmation: bool
    needs_approval: list[str] = Field(description="The policy rules that require an admin's approval")


def part_of_stack(sandbox_id: str, stack_id: str, what: str, command: str) -> SandyardError:
    """Return the error for a change to one service that can only be made to its whole stack."""
    hint = Hint(action="fix", command=f"sandyard compose {command} --name {stack_id}")
    message = f"sandbox {sandbox_id} is a service of stack {stack_id}, which {what} as a whole"
    return SandyardError(ErrorCode.CONFLICT, "part_of_stack", message, hint=hint, sandbox_id=sandbox_id)
