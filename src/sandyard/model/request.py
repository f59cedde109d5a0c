"""The requests that create a sandbox and change its lifetime."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from sandyard.model.base import Input
from sandyard.model.image import ImageName
from sandyard.model.mounts import DatasetMounts, HostMounts, VolumeMounts, check_apart
from sandyard.model.names import Name
from sandyard.model.network import Allow, Deny, WithNetwork
from sandyard.model.network import Network as Network
from sandyard.model.secrets import SecretNames
from sandyard.model.startup import ReadyWhen, Start
from sandyard.model.units import MAX_DURATION, MIB, Duration, DurationLike, DurationOrZero, Size, SizeLike, format_size
from sandyard.model.validation import Arch, Environment, Label, Labels, SandboxPath

MIN_MEMORY = 16 * MIB


class Isolation(StrEnum):
    """The kind of boundary between a sandbox and its host."""

    NONE = "none"
    JS_ISOLATE = "js-isolate"
    CONTAINER = "container"
    USER_KERNEL = "user-kernel"
    VM = "vm"

    def satisfies(self, wanted: "Isolation") -> bool:
        """Return whether this is at least as strong as `wanted`. `none` and `js-isolate` satisfy only themselves."""
        ladder = [Isolation.NONE, Isolation.CONTAINER, Isolation.USER_KERNEL, Isolation.VM]
        return self == wanted or (self in ladder and wanted in ladder and ladder.index(self) > ladder.index(wanted))


def _check_memory(size: int) -> int:
    if size < MIN_MEMORY:
        raise ValueError(f"{format_size(size)} is below the least, {format_size(MIN_MEMORY)}; give a unit, as in 512M")
    return size


def _check_absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path[:80]!r} is no absolute path; write one such as / or /app")
    return path


Workdir = Annotated[SandboxPath, AfterValidator(_check_absolute)]
Cpus = Annotated[float, Field(ge=0.01, le=4096, allow_inf_nan=False)]
Memory = Annotated[Size, AfterValidator(_check_memory)]
Disk = Annotated[Size, AfterValidator(_check_memory)]
SharedMemory = Annotated[Size, Field(ge=MIB)]
ProcessCount = Annotated[int, Field(ge=8, le=1_000_000)]


Feature = Literal["snapshots", "terminal", "ports", "streaming", "stop", "pause", "watch", "users", "resize", "gateway"]
Features = Annotated[
    list[Feature],
    BeforeValidator(
        lambda value: [value] if isinstance(value, str) else value, json_schema_input_type=Feature | list[Feature]
    ),
]


class Requirements(WithNetwork):
    """The part of a sandbox's request that an environment class can also supply."""

    template: Label | None = Field(default=None, description="A template, as NAME or NAME:REVISION")
    image: ImageName | None = Field(default=None, description="A container image, in place of a template")
    isolation: Isolation | None = Field(
        default=None, description="The weakest isolation to accept; by default `container`"
    )
    cpus: Cpus | None = None
    memory: Memory | None = None
    max_processes: ProcessCount | None = None
    disk: Disk | None = None
    shm_size: SharedMemory | None = Field(default=None, description="The size of /dev/shm; by default half of `memory`")
    gpus: int | None = Field(default=None, ge=0, le=1024)
    arch: Arch | None = Field(default=None, description="The CPU architecture, such as x86_64 or aarch64")
    region: Label | None = None
    placement: Literal["any", "private"] | None = Field(default=None, description="`private` rules out hosted backends")
    network: Network | None = Field(default=None, description="The outbound access; by default `none`")
    allow: Allow | None = Field(
        default=None, description="The hosts, *.domains, CIDRs and groups that it may reach; implies `restricted`"
    )
    needs: Features = Field(default=[], description="The optional features that it will use, and its backend must have")
    no_new_privileges: bool | None = Field(
        default=None,
        description="Whether programs such as sudo gain no privileges; the default is the backend's",
    )

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        if self.template and self.image:
            raise ValueError("give a template or an image, not both")
        return self


class SandboxRequest(Requirements):
    """A request to create a sandbox. Every field is optional."""

    name: Name | None = None
    snapshot: Name | None = Field(default=None, description="The ID or name of a snapshot to start from")
    start: Start | None = None
    ready_when: ReadyWhen | None = None
    default_workdir: Workdir | None = Field(
        default=None, description="The working folder if its image states no WORKDIR; by default /workspace"
    )
    deny: Deny = Field(default=[], description="The addresses and CIDRs that it may never reach, under any name")
    datasets: DatasetMounts = []
    volumes: VolumeMounts = []
    mounts: HostMounts = []
    environment_class: Label | None = Field(default=None, description="A named set of requirements in the config")
    fallback_class: Label | None = Field(
        default=None, description="The class to use if the first choice is unavailable"
    )
    limits: Literal["required", "best_effort"] = Field(
        default="required", description="Whether the backend must enforce the limits"
    )
    unstated_limits: Literal["default", "host"] = Field(
        default="default", description="`host` gives it most of its machine where it states no CPUs or memory"
    )
    env: Environment = {}
    labels: Labels = {}
    task_id: Label | None = Field(default=None, description="A tag that groups sandboxes in lists and usage")
    ttl: Duration = Field(default=15 * 60.0, description="Its lifetime; also accepted as `timeout_seconds`")
    renew_ttl: bool | None = Field(
        default=None,
        description="Whether each call restarts the ttl, unless it is billable; by default true if no ttl is stated",
    )
    idle_timeout: Duration | None = Field(default=None, description="How long it may go with no process and no call")
    on_expiry: Literal["delete", "stop"] = Field(default="delete", description="What `ttl` or `idle_timeout` ends in")
    retain: Duration = Field(default=7 * 86400.0, description="How long its files are kept while it is stopped")
    queue_timeout: DurationOrZero = Field(default=0, description="How long the request may wait for capacity")
    startup_timeout: Duration = Field(default=5 * 60.0, description="How long it may take to become ready")
    backend: Label | None = Field(default=None, description="The backend to use; by default the server chooses")
    secrets: SecretNames = Field(default=[], description="Secrets to put in /run/secrets, or to broker")
    inherit_auth: bool = Field(default=False, description="Whether it gets a short-lived key and a route to this API")

    @property
    def holds_secrets(self) -> bool:
        return bool(self.secrets or self.inherit_auth)

    @property
    def needs_image_config(self) -> bool:
        """Return whether it asks for what its image's ENTRYPOINT, CMD or HEALTHCHECK says."""
        return bool(self.image and (self.start or (self.ready_when and self.ready_when.healthcheck)))

    @property
    def writes_datasets(self) -> bool:
        return any(mount.mode == "write" for mount in self.datasets)

    @model_validator(mode="after")
    def _check_state(self) -> Self:
        if self.snapshot and (self.template or self.image):
            raise ValueError("a snapshot takes the place of a template or an image; give only one of them")
        if self.datasets and self.inherit_auth:
            raise ValueError("a sandbox with a dataset cannot inherit a key, which could end up in its files")
        check_apart(self.datasets, self.volumes, self.mounts)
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


class AttachRequest(Input):
    """A request to use something that already runs on a backend as a sandbox."""

    backend: Label
    native_id: str = Field(
        pattern=r"^[^\x00-\x1f]+$", max_length=4096, description="The backend's own ID or name for it, or a folder"
    )
    on_end: Literal["keep", "delete"] = Field(default="keep", description="What becomes of it when the sandbox ends")
    name: Name | None = None
    env: Environment = {}
    labels: Labels = {}
    task_id: Label | None = None
    ttl: Duration | None = Field(default=None, description="How long it stays attached; by default as for a create")
    idle_timeout: Duration | None = None


class SettingOptions(TypedDict, total=False):
    """The keyword arguments that a sandbox, a template and a build have in common."""

    cpus: float | None
    memory: SizeLike | None
    disk: SizeLike | None
    network: str | None
    allow: str | Sequence[str] | None


class StartOptions(TypedDict, total=False):
    """The keyword arguments that say how a sandbox starts, which a template takes too."""

    start: bool | str | Sequence[str] | None
    ready_when: int | str | Sequence[str] | Mapping[str, object] | None


class RequestOptions(SettingOptions, StartOptions, total=False):
    """The fields of `SandboxRequest` as keyword arguments, in every form that it accepts."""

    name: str | None
    template: str | None
    image: str | None
    snapshot: str | None
    default_workdir: str | None
    no_new_privileges: bool | None
    datasets: str | Sequence[str | Mapping[str, object]] | None
    dataset_token_env: str | Sequence[str] | None  # the SDK sends these variables' values apart from the request
    volumes: str | Sequence[str | Mapping[str, object]] | None
    mounts: str | Sequence[str | Mapping[str, object]] | None
    shm_size: SizeLike | None
    environment_class: str | None
    fallback_class: str | None
    isolation: str | None
    max_processes: int | None
    gpus: int | None
    limits: str | None
    unstated_limits: str | None
    arch: str | None
    region: str | None
    placement: str | None
    needs: str | Sequence[str] | None
    deny: str | Sequence[str] | None
    secrets: str | Sequence[str] | None
    inherit_auth: bool | None
    confirm_inherit_auth: bool | None  # the SDK sends this apart from the request too
    env: Mapping[str, str] | None
    labels: Mapping[str, str] | None
    task_id: str | None
    ttl: DurationLike | None
    timeout_seconds: DurationLike | None
    renew_ttl: bool | None
    idle_timeout: DurationLike | None
    on_expiry: str | None
    retain: DurationLike | None
    queue_timeout: DurationLike | None
    startup_timeout: DurationLike | None
    backend: str | None


class TimeLimits(Input):
    """A change to a sandbox's time limits that needs no admission. A field that is left out keeps its value."""

    ttl: float | None = Field(
        default=None, ge=0, le=MAX_DURATION, description="The most seconds from now until it ends; it is never extended"
    )
    retain: Duration | None = Field(
        default=None, description="How long a stopped sandbox is kept, counted from now if it is stopped already"
    )


class LifetimeUpdate(TimeLimits):
    """A change to a sandbox's lifetime that is made together with a pause or a resume."""

    on_expiry: Literal["delete", "stop"] | None = None  # its backend may have to be told, so `TimeLimits` lacks this


class Extension(Input):
    """A request to extend a sandbox's lifetime."""

    ttl: Duration
    exact: bool = Field(default=False, description="Whether to shorten a lifetime that is longer than `ttl`")


class Pause(Input):
    """A request to pause a sandbox."""

    ttl: Duration | None = Field(default=None, description="The least that it is to live from now")
    lifetime: LifetimeUpdate | None = Field(default=None, description="A change that holds once it is paused")


class Resumption(Input):
    """A request to resume a stopped or paused sandbox."""

    ttl: Duration | None = Field(
        default=None, description="Its new lifetime; by default what was left, but at least a minute"
    )
    lifetime: LifetimeUpdate | None = Field(default=None, description="A change that holds once it is resumed")
