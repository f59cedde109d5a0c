"""Templates, snapshots, builds and a sandbox's storage."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import IO, Any, Literal, Self, TypedDict

from pydantic import Field, JsonValue, model_validator

from sandyard.model.base import Input, Model, to_json
from sandyard.model.errors import invalid
from sandyard.model.image import ImageName
from sandyard.model.names import Name
from sandyard.model.network import Allow, Network, imply_restricted
from sandyard.model.request import Cpus, Disk, Memory, ProcessCount, SharedMemory
from sandyard.model.units import MIB, Duration, DurationLike, SizeLike
from sandyard.model.validation import Environment, Label, parse

MAX_DOCKERFILE = MIB // 4


class Settings(Input):
    cpus: Cpus | None = None
    memory: Memory | None = None
    disk: Disk | None = None
    network: Network | None = None
    allow: Allow | None = None

    @model_validator(mode="before")
    @classmethod
    def _fill_in_network(cls, data: Any) -> Any:
        return imply_restricted(data, "network")


class Defaults(Settings):
    """What a request gets where it does not say."""

    max_processes: ProcessCount | None = None
    shm_size: SharedMemory | None = None
    env: Environment = {}


class TemplateRequest(Defaults):
    name: Name
    image: ImageName | None = Field(default=None, description="With a tag other than `latest`, or a digest")
    snapshot: Name | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.image) == bool(self.snapshot):
            raise ValueError("a template needs either an image or a snapshot")
        if self.name == "base":
            raise ValueError("the template base is each backend's own; choose another name")
        return self


class TemplateInfo(Model):
    name: str
    revision: int
    status: Literal["preparing", "ready", "failed"]
    image: str | None
    snapshot: str | None
    image_digest: str | None = Field(description="What the image's name stood for. It never changes")
    defaults: dict[str, JsonValue] = Field(description="Of `env`, only the names")
    backend: str | None = Field(default=None, description="Where it was tried")
    applied: dict[str, JsonValue] = Field(default={}, description="As read back there")
    uncertain: list[str] = Field(default=[], description="The settings that were not confirmed there")
    error: str | None = None
    log: list[str] = []
    created_by: str
    created_at: datetime
    replayed: bool = False


class SettingOptions(TypedDict, total=False):
    cpus: float | None
    memory: SizeLike | None
    disk: SizeLike | None
    network: str | None
    allow: str | Sequence[str] | None


class TemplateOptions(SettingOptions, total=False):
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
    name: Name | None = None


class CommitRequest(Input):
    name: ImageName


class SnapshotInfo(Model):
    snapshot_id: str
    name: str | None
    sandbox_id: str
    size: int = Field(description="Of what its sandbox had changed")
    arch: str
    only_on: str | None = Field(description="The driver whose `base` template it lies on, if it is not an image")
    created_by: str
    created_at: datetime
    replayed: bool = False

    @property
    def id(self) -> str:
        return self.snapshot_id


class BuildRequest(Settings):
    """The settings are those of each RUN's sandbox."""

    name: ImageName
    dockerfile: str = Field(max_length=MAX_DOCKERFILE, description="Its text")
    build_args: Environment = {}
    target: Label | None = None
    no_cache: bool = False
    backend: Label | None = None
    step_timeout: Duration | None = Field(default=None, description="By default an hour, or what the policy allows")


def build_head(request: BuildRequest) -> bytes:
    """What comes before the context in a build's body."""
    return to_json(request.model_dump(mode="json", exclude_defaults=True)).encode() + b"\n"


def read_build_request(body: IO[bytes]) -> BuildRequest:
    try:
        return parse(BuildRequest, json.loads(body.readline(4 * MIB)))
    except (ValueError, RecursionError):
        raise invalid("the body must begin with one line of JSON, of at most 4 MiB") from None


class Resize(Input):
    disk: Disk


class Storage(Model):
    """A number that is not known is null."""

    sandbox_id: str
    limit: int | None = Field(description="The `disk` that is enforced")
    capacity_bytes: int | None
    used_bytes: int | None
    free_bytes: int | None
    free_files: int | None = Field(description="How many more files and folders fit")
    complete: bool = Field(description="All three were read just now, from a file system that is this sandbox's alone")
    why_incomplete: str | None = None
    can_grow: bool
    status: Literal["ready", "pending"] = Field(default="ready", description="`ready` once it sees all of a resize")
    replayed: bool = False
