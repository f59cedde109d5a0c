"""Templates, snapshots, builds and a sandbox's storage."""

from collections.abc import Mapping
from datetime import datetime
from typing import IO, Literal, Self

from pydantic import Field, JsonValue, model_validator

from sandyard.model.base import Input, Model, Replayed, to_json
from sandyard.model.errors import invalid
from sandyard.model.image import ImageName
from sandyard.model.money import Cost
from sandyard.model.names import Name
from sandyard.model.network import Allow, Network, WithNetwork
from sandyard.model.request import Cpus, Disk, Memory, ProcessCount, SettingOptions, SharedMemory, StartOptions
from sandyard.model.sizes import TooManyValuesError, load_json
from sandyard.model.startup import ReadyWhen, Start
from sandyard.model.units import MIB, Duration, DurationLike, SizeLike
from sandyard.model.validation import Environment, Label, parse

MAX_DOCKERFILE = MIB // 4


class Settings(WithNetwork):
    """The resources and network of a sandbox that a template or a build starts."""

    cpus: Cpus | None = None
    memory: Memory | None = None
    disk: Disk | None = None
    network: Network | None = None
    allow: Allow | None = Field(default=None, description="The hosts that it may reach; implies `restricted`")


class Defaults(Settings):
    """A template's values for the fields that a sandbox's request leaves out."""

    max_processes: ProcessCount | None = None
    shm_size: SharedMemory | None = Field(default=None, description="The size of /dev/shm")
    env: Environment = {}
    start: Start | None = None
    ready_when: ReadyWhen | None = None


class TemplateRequest(Defaults):
    """A request to create a template, or a new revision of one, from an image or a snapshot."""

    name: Name
    image: ImageName | None = Field(default=None, description="An image with a digest, or a tag other than `latest`")
    snapshot: Name | None = Field(default=None, description="The ID or name of a snapshot, in place of an image")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.image) == bool(self.snapshot):
            raise ValueError("a template needs either an image or a snapshot")
        if self.name == "base":
            raise ValueError("the template base is each backend's own; choose another name")
        return self


class TemplateInfo(Model):
    """One revision of a template: a fixed image or snapshot, with defaults for its sandboxes."""

    name: str
    revision: int
    status: Literal["preparing", "ready", "failed"]
    image: str | None
    snapshot: str | None
    image_digest: str | None = Field(description="The digest that the image's name resolved to, which never changes")
    defaults: dict[str, JsonValue] = Field(description="The defaults for its sandboxes; of `env`, only the names")
    backend: str | None = Field(default=None, description="The backend on which the template was tested")
    applied: dict[str, JsonValue] = Field(default={}, description="The settings as read back in that test")
    uncertain: list[str] = Field(default=[], description="The settings that the test could not confirm")
    error: str | None = Field(default=None, description="Why preparing the template failed")
    log: list[str] = Field(default=[], description="The steps of its preparation")
    created_by: str
    created_at: datetime
    replayed: Replayed = False


class TemplateOptions(SettingOptions, StartOptions, total=False):
    image: str | None
    snapshot: str | None
    max_processes: int | None
    shm_size: SizeLike | None
    env: Mapping[str, str] | None


class BuildOptions(SettingOptions, total=False):
    build_args: Mapping[str, str] | None
    target: str | None
    no_cache: bool | None
    backend: str | None
    step_timeout: DurationLike | None


class SnapshotRequest(Input):
    """A request to save a sandbox's files as a snapshot."""

    name: Name | None = None


class CommitRequest(Input):
    """A request to save a sandbox's files as an image with this name."""

    name: ImageName


class SnapshotInfo(Model):
    """A saved copy of a sandbox's files, from which new sandboxes can start."""

    snapshot_id: str
    name: str | None
    sandbox_id: str
    size: int = Field(description="The size in bytes of what the sandbox had changed")
    arch: str
    only_on: str | None = Field(description="The one driver that can run it, if it is based on that driver's `base`")
    created_by: str
    created_at: datetime
    replayed: Replayed = False

    @property
    def id(self) -> str:
        return self.snapshot_id


class BuildRequest(Settings):
    """A request to build an image from a Dockerfile. The resources and network apply to each RUN step."""

    name: ImageName
    dockerfile: str = Field(max_length=MAX_DOCKERFILE, description="The text of the Dockerfile")
    build_args: Environment = {}
    target: Label | None = Field(default=None, description="The stage to build; by default the last")
    no_cache: bool = False
    backend: Label | None = None
    step_timeout: Duration | None = Field(default=None, description="By default an hour, or what the policy allows")


class ImageDryRun(Model):
    """Where a build or a commit would be done, and what it would cost. Nothing is made."""

    name: str
    backend: str | None = Field(description="Null for a build with no RUN step, which needs no sandbox")
    run_steps: int = Field(
        default=0, description="The most sandboxes that a build would make; a cached step needs none"
    )
    billable: bool = False
    max_cost: Cost | None = Field(default=None, description="Of a build; null if not billable, or not known")
    needs_confirmation: bool = Field(default=False, description="Whether the caller must confirm the cost")
    needs_approval: list[str] = Field(default=[], description="The policy rules that require an admin's approval")


def build_head(request: BuildRequest) -> bytes:
    """Return the line of JSON that precedes the context in a build request's body."""
    return to_json(request.model_dump(mode="json", exclude_defaults=True)).encode() + b"\n"


def read_build_request(body: IO[bytes]) -> BuildRequest:
    try:
        return parse(BuildRequest, load_json(body.readline(4 * MIB)))
    except TooManyValuesError as error:
        raise invalid(f"the request {error}", "body_too_large") from None
    except (ValueError, RecursionError):
        raise invalid("the body must begin with one line of JSON, of at most 4 MiB") from None


class Resize(Input):
    """A request to grow a sandbox's disk to this size."""

    disk: Disk


class Storage(Model):
    """The size and use of a sandbox's disk. A number that is not known is null."""

    sandbox_id: str
    limit: int | None = Field(description="The limit on `disk` that is enforced, in bytes")
    capacity_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None
    free_files: int | None = Field(description="How many more files and folders fit")
    complete: bool = Field(description="Whether all three sizes were just read from the sandbox's own file system")
    why_incomplete: str | None = None
    can_grow: bool
    status: Literal["ready", "pending"] = Field(
        default="ready", description="`pending` until a resize takes full effect"
    )
    replayed: Replayed = False
