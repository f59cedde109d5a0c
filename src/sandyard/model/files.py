"""The requests and responses of file operations."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from sandyard.model.base import Input, Model, Replayed
from sandyard.model.validation import SandboxPath, User

MAX_LISTING = 100_000

Kind = Literal["file", "directory", "symlink", "other"]
KINDS: dict[int, Kind] = {ord("f"): "file", ord("d"): "directory", ord("l"): "symlink", ord("o"): "other"}
TEMPORARY_FOLDERS = "/tmp", "/var/tmp", "/dev/shm"  # where a canary goes if the working folder is not writable


class FileEntry(Model):
    """The metadata of a file, folder or link in a sandbox."""

    name: str
    path: str
    type: Kind
    size: int
    mode: int = Field(description="The permission bits")
    uid: int
    gid: int
    modified_at: datetime
    target: str | None = Field(default=None, description="Where a symbolic link points")

    @property
    def is_dir(self) -> bool:
        return self.type == "directory"


class FileAttributes(Model):
    """The extended attributes of one file or folder."""

    path: str
    attributes: dict[str, str] = Field(description="Each value in Base64, by its whole name, such as `user.origin`")


class FileEvent(Model):
    """A change to a watched path. `overflowed` means that changes were missed."""

    change: Literal["created", "modified", "removed", "overflowed"]
    path: str
    by: Literal["upload", "attributes", "rename"] | None = Field(default=None, description="The cause, if it is known")


class ManifestEntry(Model):
    """One file, folder or link of a transfer."""

    path: str = Field(description="The path below the transferred folder; for a single file, its name")
    type: Kind
    mode: int | None = Field(description="The permission bits")
    size: int = 0
    sha256: str | None = None
    target: str | None = Field(default=None, description="Where a symbolic link points")
    verified: bool = True


class Manifest(Model):
    """The list of what an upload or a download transferred."""

    source: str
    destination: str
    items: list[ManifestEntry]
    size: int
    verified: bool = Field(description="Whether both sides computed the same hashes")
    skipped: list[str] = Field(default=[], description="The paths of entries that were not transferred")
    left_out: dict[str, str] = Field(default={}, description="By path, what was left out of an entry, and why")
    replayed: Replayed = False


class Changed(Model):
    """The confirmation of a change to a sandbox's files."""

    request_id: str
    replayed: Replayed


class Stored(Changed):
    """The confirmation of an upload."""

    digest: str = Field(description="The tree stream's digest, as the sandbox computed it")


class Written(Changed):
    """The confirmation of a write to one file."""

    path: str
    size: int
    sha256: str


class PathRequest(Input):
    """A request about one path in a sandbox."""

    path: SandboxPath
    user: User | None = Field(default=None, description="The user to act as; by default the sandbox's")


class MakeFolder(PathRequest):
    """A request to create a folder and its missing parents."""

    mode: int = Field(default=0o755, ge=0, le=0o7777)


class Move(PathRequest):
    """A request to move or rename a file or a folder."""

    destination: SandboxPath


class SetAttribute(PathRequest):
    """A request to set an extended attribute of a file or a folder."""

    name: str = Field(pattern=r"^user\.[^\x00]+$", max_length=255, description="The whole name, such as `user.origin`")
    value_base64: str = Field(
        pattern=r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
        max_length=4096,
        description="The value in Base64, of at most 3 KiB",
    )


class Remove(PathRequest):
    """A request to remove a file or a folder."""

    recursive: bool = Field(default=False, description="Whether to remove a folder with all that is in it")
