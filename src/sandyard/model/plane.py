"""What passes between the server and a backend."""

from dataclasses import dataclass
from ipaddress import IPv4Address

from pydantic import JsonValue

from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.process import ProcessStatus, TerminalSize
from sandyard.model.sandbox import Limits


class Instance(Model):
    """A live sandbox, as its backend describes it. `env`, `user` and `workdir` are its image's."""

    handle: dict[str, JsonValue]  # the driver's own, with a version in it
    expires_at: float
    ends_by: float | None = None  # its backend ends it then, and cannot be told otherwise
    limits: Limits
    env: dict[str, str]
    user: str
    workdir: str
    image_digest: str | None = None
    host: str | None = None  # what the driver's `host` said
    own_image: str | None = None  # if its image is the backend's own, the name that `lend_image` takes
    other_users: bool = True  # if not, a call that names a user is refused

    def user_for(self, asked: str | None) -> str:
        if asked and not self.other_users and asked != self.user:
            message = f"this sandbox cannot act as {asked!r}: its backend has no other users"
            raise SandyardError(ErrorCode.UNSUPPORTED, "user_unavailable", message)
        return asked or self.user


@dataclass(frozen=True)
class Context:
    """Who acts, and the folder that relative paths start in."""

    user: str
    cwd: str


@dataclass(frozen=True)
class Launch:
    """A command with every default filled in."""

    command: str | list[str]
    context: Context
    env: dict[str, str]
    timeout: float | None
    max_output: int
    stdin: bytes
    keep_stdin_open: bool
    terminal: TerminalSize | None = None


@dataclass(frozen=True)
class ProcessState:
    status: ProcessStatus
    exit_code: int | None
    signal: int | None
    truncated: bool
    stdout_size: int
    stderr_size: int
    ended_at: float | None
    pid: int | None = None


@dataclass(frozen=True)
class Space:
    capacity: int
    used: int
    free: int
    free_files: int | None  # None where their number has no limit


@dataclass(frozen=True)
class Load:
    """Of all the processes that a sandbox sees. `cpus` and `memory` are its machine's."""

    cpu_seconds: float
    memory_used: int
    memory_mapped: int  # of files
    cpus: int
    memory: int


class Folder(Model):
    """One that its backend keeps apart from any sandbox, as a sandbox mounts it."""

    key: str
    path: str
    writable: bool


@dataclass(frozen=True)
class Attempt:
    """A look-up, which has no port, or a connection from within. `name` is empty for one to a plain address."""

    id: int
    name: str
    address: IPv4Address
    port: int | None


class PlaneLostError(Exception):
    """The connection broke, or the other end talked nonsense. Whatever was under way may or may not have happened."""


class NonsenseError(PlaneLostError):
    """The other end broke the protocol, so nothing more that it says can be believed."""


class ProcessLostError(PlaneLostError):
    """The sandbox lives on, but nobody can ever say whether this process ran, or how it ended."""


class UnknownProcessError(Exception):
    """This boot of the sandbox has never started that process."""
