"""What a caller asks for."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sandyard.model.base import Input
from sandyard.model.image import ImageName
from sandyard.model.mounts import DatasetMounts, VolumeMounts, check_apart
from sandyard.model.names import Name
from sandyard.model.network import Allow, Deny, imply_restricted
from sandyard.model.network import Network as Network
from sandyard.model.secrets import SecretNames
from sandyard.model.units import (
    DURATION_SCHEMA,
    MIB,
    Duration,
    DurationLike,
    Size,
    SizeLike,
    format_size,
    parse_duration,
)
from sandyard.model.validation import Arch, Environment, Label, Labels

MIN_MEMORY = 16 * MIB


class Isolation(StrEnum):
    NONE = "none"
    JS_ISOLATE = "js-isolate"
    CONTAINER = "container"
    USER_KERNEL = "user-kernel"
    VM = "vm"

    def satisfies(self, wanted: "Isolation") -> bool:
        """A stronger class will do, but `none` and `js-isolate` serve only those who name them."""
        ladder = [Isolation.NONE, Isolation.CONTAINER, Isolation.USER_KERNEL, Isolation.VM]
        return self == wanted or (self in ladder and wanted in ladder and ladder.index(self) > ladder.index(wanted))


def _check_memory(size: int) -> int:
    if size < MIN_MEMORY:
        raise ValueError(f"{format_size(size)} is below the least, {format_size(MIN_MEMORY)}; give a unit, as in 512M")
    return size


Cpus = Annotated[float, Field(ge=0.01, le=4096, allow_inf_nan=False)]
Memory = Annotated[Size, AfterValidator(_check_memory)]
Disk = Annotated[Size, AfterValidator(_check_memory)]
SharedMemory = Annotated[Size, Field(ge=MIB)]
ProcessCount = Annotated[int, Field(ge=8, le=1_000_000)]


class Requirements(Input):
    """What a request can state, and a class of environment can state for it."""

    template: Label | None = Field(default=None, description="NAME, or NAME:REVISION")
    image: ImageName | None = None
    isolation: Isolation | None = Field(default=None, description="A minimum; by default `container`")
    cpus: Cpus | None = None
    memory: Memory | None = None
    max_processes: ProcessCount | None = None
    disk: Disk | None = None
    shm_size: SharedMemory | None = Field(default=None, description="Of /dev/shm; by default half of `memory`")
    gpus: int | None = Field(default=None, ge=0, le=1024)
    arch: Arch | None = None
    region: Label | None = None
    placement: Literal["any", "private"] | None = None
    network: Network | None = Field(default=None, description="By default `none`")
    allow: Allow | None = Field(default=None, description="Hosts, *.domains, CIDRs and groups; implies `restricted`")

    @model_validator(mode="before")
    @classmethod
    def _fill_in_network(cls, data: Any) -> Any:
        return imply_restricted(data, "network")

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.template and self.image:
            raise ValueError("give a template or an image, not both")
        return self


class SandboxRequest(Requirements):
    name: Name | None = None
    snapshot: Name | None = Field(default=None, description="An ID or a name")
    deny: Deny = Field(default=[], description="Addresses and CIDRs that it cannot reach, whatever leads to them")
    datasets: DatasetMounts = []
    volumes: VolumeMounts = []
    environment_class: Label | None = None
    fallback_class: Label | None = None
    limits: Literal["required", "best_effort"] = "required"
    env: Environment = {}
    labels: Labels = {}
    task_id: Label | None = None
    ttl: Duration = Field(default=15 * 60.0, description="Also accepted as `timeout_seconds`")
    idle_timeout: Duration | None = Field(default=None, description="How long it may go with no process and no call")
    on_expiry: Literal["delete", "stop"] = Field(default="delete", description="At the end of `ttl` or `idle_timeout`")
    retain: Duration = Field(default=7 * 86400.0, description="How long its files are kept while it is stopped")
    queue_timeout: Annotated[float, BeforeValidator(parse_duration), DURATION_SCHEMA] = 0
    startup_timeout: Duration = 5 * 60.0
    backend: Label | None = None
    secrets: SecretNames = Field(default=[], description="Each becomes a file in /run/secrets, or is brokered")
    inherit_auth: bool = Field(default=False, description="Gives it a short-lived key, and a way to this API")

    @property
    def holds_secrets(self) -> bool:
        return bool(self.secrets or self.inherit_auth)

    @property
    def writes_datasets(self) -> bool:
        return any(mount.mode == "write" for mount in self.datasets)

    @model_validator(mode="after")
    def _check_state(self) -> Self:
        if self.snapshot and (self.template or self.image):
            raise ValueError("a snapshot takes the place of a template or an image; give only one of them")
        if self.datasets and self.inherit_auth:
            raise ValueError("a sandbox with a dataset cannot inherit a key, which could end up in its files")
        check_apart(self.datasets, self.volumes)
        return self

    @model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        if (seconds := data.pop("timeout_seconds", None)) is not None:
            if "ttl" in data:
                raise ValueError("timeout_seconds is another name for ttl; give only one of them")
            data["ttl"] = seconds
        return data

    @field_validator("labels")
    @classmethod
    def _check_label_keys(cls, labels: dict[str, str]) -> dict[str, str]:
        if any(not key or "=" in key for key in labels):
            raise ValueError("a label's key cannot be empty or hold '='")
        return labels


class RequestOptions(TypedDict, total=False):
    """`SandboxRequest` as keyword arguments, in every form that it accepts."""

    name: str | None
    template: str | None
    image: str | None
    snapshot: str | None
    datasets: str | Sequence[str | Mapping[str, object]] | None
    dataset_token_env: str | Sequence[str] | None  # the SDK sends these variables' values apart from the request
    volumes: str | Sequence[str | Mapping[str, object]] | None
    shm_size: SizeLike | None
    environment_class: str | None
    fallback_class: str | None
    isolation: str | None
    cpus: float | None
    memory: SizeLike | None
    max_processes: int | None
    disk: SizeLike | None
    gpus: int | None
    limits: str | None
    arch: str | None
    region: str | None
    placement: str | None
    network: str | None
    allow: str | Sequence[str] | None
    deny: str | Sequence[str] | None
    secrets: str | Sequence[str] | None
    inherit_auth: bool | None
    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    task_id: str | None
    ttl: DurationLike | None
    timeout_seconds: DurationLike | None
    idle_timeout: DurationLike | None
    on_expiry: str | None
    retain: DurationLike | None
    queue_timeout: DurationLike | None
    startup_timeout: DurationLike | None
    backend: str | None


class Extension(Input):
    ttl: Duration


class Resumption(Input):
    ttl: Duration | None = Field(default=None, description="By default what was left, but at least a minute of it")


class Amendment(Input):
    """New terms that need no admission. What is not stated stays."""

    ttl: float | None = Field(default=None, description="It ends at most this long from now")
    on_expiry: Literal["delete", "stop"] | None = None
    retain: Duration | None = Field(default=None, description="For one that is stopped, it counts from now")
