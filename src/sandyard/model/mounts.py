"""Datasets and volumes, and how a sandbox mounts them."""

import posixpath
import re
from datetime import datetime
from itertools import permutations
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.names import Name
from sandyard.model.validation import Label

TOKEN_HEADER = "Sandyard-Dataset-Token"
MOST_MOUNTS, MOST_HOST_MOUNTS = 8, 32  # of each kind

_TAKEN = "/dev", "/proc", "/sys", "/run/secrets", "/var/run/secrets", "/.sandyard"
_SYSTEM = "/", "/etc", "/run", "/var/run", "/usr", "/usr/bin", "/usr/lib", "/bin", "/sbin", "/lib", "/lib64"

Mode = Literal["read", "write"]
Decision = Literal["commit", "discard", "later"]
Work = Literal["open", "awaiting_decision", "committing", "committed", "discarding", "discarded"]


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _check_point(path: str) -> str:
    if not path.startswith("/") or len(path) > 255 or not path.isprintable() or ":" in path:
        raise ValueError(f"{path[:80]!r} is no absolute path of up to 255 characters and no colon, such as /data")
    path = posixpath.normpath("/" + path.lstrip("/"))
    if path in _SYSTEM or any(is_within(path, folder) for folder in _TAKEN):
        raise ValueError(f"the sandbox needs {path} itself; mount at another path, such as /data")
    return path


def _version(value: object) -> object:
    if value in ("current", "none", "pending"):
        return value
    if found := re.fullmatch(r"v?([1-9][0-9]{0,8})", str(value)):
        return int(found[1])
    raise ValueError(f"{value!r:.40} is no version; write current, or a number such as 3")


Version = Annotated[
    int | Literal["current", "none", "pending"], BeforeValidator(_version, json_schema_input_type=int | str)
]


def _from_text(data: Any, keys: tuple[str, ...], least: int, form: str) -> Any:
    if not isinstance(data, str):
        return data
    if not least <= len(parts := data.split(":")) <= len(keys):
        raise ValueError(f"{data[:80]!r} is no mount; write {form}")
    given = dict(zip(keys, parts, strict=False))
    if mode := given.get("mode"):
        given["mode"] = {"ro": "read", "rw": "write"}.get(mode, mode)
    return given


class VolumeMount(Input):
    """A volume to mount in a sandbox. It can also be written as `NAME:PATH[:MODE]`."""

    name: Name
    path: Annotated[str, AfterValidator(_check_point)]
    mode: Mode = "write"

    @model_validator(mode="before")
    @classmethod
    def _read_text(cls, data: Any) -> Any:
        if isinstance(data, str) and data.startswith(("/", ".", "~")):
            raise ValueError(
                f"a volume has a name; for a folder of the host, write --mount {data[:80]} (in Python, mounts)"
            )
        return _from_text(data, ("name", "path", "mode"), 2, "NAME:PATH[:read|write]")


class DatasetMount(Input):
    """A dataset to mount in a sandbox. It can also be written as `NAME:PATH:MODE[:VERSION]`."""

    name: Name
    path: Annotated[str, AfterValidator(_check_point)]
    mode: Mode
    version: Version = Field(
        default="current",
        description="A number or `current`; `none` starts a writable mount empty; `pending` reads uncommitted changes",
    )

    @model_validator(mode="before")
    @classmethod
    def _read_text(cls, data: Any) -> Any:
        return _from_text(data, ("name", "path", "mode", "version"), 3, "NAME:PATH:read|write[:current|none|VERSION]")

    @model_validator(mode="after")
    def _check_version(self) -> Self:
        if (self.mode, self.version) == ("read", "none"):
            raise ValueError("a read mount needs a version; only a writable one can start from none")
        if (self.mode, self.version) == ("write", "pending"):
            raise ValueError("work that awaits a decision can only be read")
        return self


def _check_host_path(path: str) -> str:
    if not path.startswith("/") or len(path) > 4000 or not path.isprintable():
        raise ValueError(f"{path[:80]!r} is no absolute path of a folder on the server's machine")
    return posixpath.normpath("/" + path.lstrip("/"))


HostPath = Annotated[str, AfterValidator(_check_host_path)]


class HostMount(Input):
    """A folder or a file of the server's machine to mount. It can also be written as `SOURCE:PATH[:ro|rw]`."""

    source: HostPath = Field(description="The folder or file, with no symbolic link in its path")
    path: Annotated[str, AfterValidator(_check_point)]
    mode: Mode = "read"

    @model_validator(mode="before")
    @classmethod
    def _read_text(cls, data: Any) -> Any:
        return _from_text(data, ("source", "path", "mode"), 2, "SOURCE:PATH[:ro|rw]")


class HostFolder(Input):
    """A folder that a policy lets sandboxes mount, with all below it. It can also be written as `PATH[:ro|rw]`."""

    path: HostPath
    mode: Mode = "read"

    @model_validator(mode="before")
    @classmethod
    def _read_text(cls, data: Any) -> Any:
        return _from_text(data, ("path", "mode"), 1, "PATH[:ro|rw]")

    def covers(self, mount: HostMount) -> bool:
        return is_within(mount.source, self.path) and mount.mode in ("read", self.mode)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


DatasetMounts = Annotated[
    list[DatasetMount],
    Field(max_length=MOST_MOUNTS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str | DatasetMount]),
]
VolumeMounts = Annotated[
    list[VolumeMount],
    Field(max_length=MOST_MOUNTS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str | VolumeMount]),
]
HostMounts = Annotated[
    list[HostMount],
    Field(max_length=MOST_HOST_MOUNTS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str | HostMount]),
]


def check_apart(datasets: list[DatasetMount], volumes: list[VolumeMount], of_host: list[HostMount]) -> None:
    """Only one of the host's folders or files may be mounted within another."""
    mounts: list[DatasetMount | VolumeMount | HostMount] = [*datasets, *volumes, *of_host]
    for one, other in permutations(mounts, 2):
        may_nest = isinstance(one, HostMount) and isinstance(other, HostMount) and one.path != other.path
        if is_within(one.path, other.path) and not may_nest:
            raise ValueError(f"the mounts at {other.path} and {one.path} overlap; give each a folder of its own")
    written = [mount.name for mount in datasets if mount.mode == "write"]
    if len(set(written)) < len(written):
        raise ValueError("a dataset has one writer at a time, so mount it writable only once")


class MountInfo(Model):
    """A dataset or a volume that is mounted in a sandbox."""

    kind: Literal["dataset", "volume"]
    name: str
    source_id: str = Field(description="The ID of the dataset or volume")
    path: str
    mode: Mode
    version: int | None = Field(default=None, description="The dataset's version that it shows, or started from")
    work: Work | None = Field(default=None, description="The state of the changes to a writable dataset")
    pending: str | None = Field(default=None, description="The uncommitted changes that it shows, if no version")
    recover_until: datetime | None = Field(default=None, description="When undecided changes are discarded")
    produced_version: int | None = Field(default=None, description="The version that the commit created")
    problem: str | None = Field(default=None, description="Why the last commit failed, or changes were discarded")

    @property
    def unsettled(self) -> bool:
        return self.work not in (None, "committed", "discarded")


class VersionRequest(Input):
    """A request that names one version of a dataset."""

    name: Name
    version: Version = "current"


class VersionInfo(Model):
    """One immutable version of a dataset."""

    dataset: str
    version: int
    digest: str = Field(description="A hash of its names, contents, links and executable bits")
    files: int = Field(description="How many files it has")
    size: int = Field(description="The size of its files, in bytes")
    stored: int = Field(description="The bytes that it added to the storage of the version before")
    created_by: str
    created_at: datetime
    sandbox_id: str | None = Field(description="The sandbox whose changes it was committed from, if any")


class DatasetInfo(Model):
    """A named, versioned set of files that sandboxes can mount."""

    name: str
    current: VersionInfo | None = Field(description="The latest version, or null if there is none yet")
    needs_token: bool = Field(description="Whether access needs the dataset's own token")
    writer: str | None = Field(description="The sandbox whose changes are not yet committed or discarded")
    store: str = Field(description="Where the dataset's files are stored")
    created_at: datetime
    replayed: Replayed = False


class VolumeRequest(Input):
    """A request to create a volume."""

    name: Name
    backend: Label | None = Field(default=None, description="By default the first backend that supports volumes")


class VolumeInfo(Model):
    """A folder on one backend that outlives the sandboxes that mount it."""

    name: str
    backend: str
    used_by: list[str] = Field(description="The IDs of the sandboxes that mount it")
    created_by: str
    created_at: datetime
    replayed: Replayed = False
