"""What file calls take and give."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from sandyard.model.base import Input, Model
from sandyard.model.validation import SandboxPath, User

MAX_LISTING = 100_000

Kind = Literal["file", "directory", "symlink", "other"]
KINDS: dict[int, Kind] = {ord("f"): "file", ord("d"): "directory", ord("l"): "symlink", ord("o"): "other"}


class FileEntry(Model):
    name: str
    path: str
    type: Kind
    size: int
    mode: int
    uid: int
    gid: int
    modified_at: datetime
    target: str | None = None

    @property
    def is_dir(self) -> bool:
        return self.type == "directory"


class FileEvent(Model):
    """`overflowed` means that changes were missed."""

    change: Literal["created", "modified", "removed", "overflowed"]
    path: str
    by: Literal["upload", "attributes", "rename"] | None = Field(default=None, description="Where more is known")


class ManifestEntry(Model):
    path: str = Field(description="Below the folder that was moved; for a single file, its name")
    type: Kind
    mode: int | None
    size: int = 0
    sha256: str | None = None
    target: str | None = None
    verified: bool = True


class Manifest(Model):
    """What a transfer moved. `verified` means that both sides computed the same hashes."""

    source: str
    destination: str
    items: list[ManifestEntry]
    size: int
    verified: bool
    skipped: list[str] = Field(default=[], description="Devices, pipes and sockets, which are not moved")
    replayed: bool = False


class Changed(Model):
    request_id: str
    replayed: bool


class Stored(Changed):
    digest: str = Field(description="The tree stream's digest, as the sandbox computed it")


class Written(Changed):
    path: str
    size: int
    sha256: str


class PathRequest(Input):
    path: SandboxPath
    user: User | None = None


class MakeFolder(PathRequest):
    mode: int = Field(default=0o755, ge=0, le=0o7777)


class Move(PathRequest):
    destination: SandboxPath


class Remove(PathRequest):
    recursive: bool = False
