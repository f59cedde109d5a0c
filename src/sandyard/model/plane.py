"""The values and errors that pass between the server and a driver."""

from dataclasses import dataclass
from ipaddress import IPv4Address

from pydantic import JsonValue

from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.process import ProcessStatus, StdinInfo, TerminalSize
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits
from sandyard.model.startup import Startup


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
    own_image: str | None = None  # if its image is the backend's own, the name that `export_image` takes
    other_users: bool = True  # if not, a call that names a user is refused
    startup: Startup | None = None  # its image's; a driver need give it only for an image of the backend's own
    main_process_id: str | None = None  # the server sets this and the next
    restarts: int = 0  # of the main process, in this boot

    def user_for(self, asked: str | None) -> str:
        if asked and not self.other_users and asked != self.user:
            message = f"this sandbox cannot act as {asked!r}: its backend has no other users"
            raise SandyardError(ErrorCode.UNSUPPORTED, "user_unavailable", message)
        return asked or self.user


class Resource(Model):
    """Something that runs on a backend and that Sandyard did not make, as it really is."""

    id: str  # the one name that it has for good, whichever of its names was given
    isolation: Isolation
    network: Network  # `open`, unless the backend confirms that it has none
    limits: Limits = Limits()
    identity: str | None = None  # tells it from another that later has its `id`, where that can happen
    why_kept: str | None = None  # if there is a reason never to destroy it; asking for that is then refused


@dataclass(frozen=True)
class Context:
    """The user that a call acts as, and the folder that its relative paths start in."""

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
    main: bool = False  # what is written to /proc/1/fd/1 and /proc/1/fd/2 joins its output, where that can be done


@dataclass(frozen=True)
class ProcessState:
    """The state of a process, as its backend reports it."""

    status: ProcessStatus
    exit_code: int | None
    signal: int | None
    truncated: bool
    stdout_size: int
    stderr_size: int
    ended_at: float | None
    pid: int | None = None
    output_open: bool = False  # something can still write to its stdout or stderr
    memory_kills: int = 0
    stdin: StdinInfo | None = None  # where that was kept open

    @property
    def output_size(self) -> int:
        return self.stdout_size + self.stderr_size


@dataclass(frozen=True)
class Reading:
    """The options for how far a reader follows a process's output, and how long the process waits for it."""

    follow: bool = True  # to the end of the process, and not only through what there is now
    until_closed: bool = False  # and further, while something that it left running can still write
    pace: int = 0  # no output before this offset is dropped until the reader has had it


@dataclass(frozen=True)
class Space:
    """The size and use of a sandbox's file system, in bytes."""

    capacity: int
    used: int
    free: int
    free_files: int | None  # None where their number has no limit


@dataclass(frozen=True)
class Load:
    """The resource use of all the processes that a sandbox sees. `cpus` and `memory` are its machine's totals."""

    cpu_seconds: float
    memory_used: int
    memory_mapped: int  # of files
    cpus: int
    memory: int


class Folder(Model):
    """A mount of a folder that the backend keeps independently of any sandbox."""

    key: str
    path: str
    writable: bool


@dataclass(frozen=True)
class Attempt:
    """A sandbox's outbound connection, or with no `port` its DNS look-up. `name` is empty for a plain address."""

    id: int
    name: str
    address: IPv4Address
    port: int | None


class PlaneLostError(Exception):
    """The connection broke, or the other end broke the protocol. What was under way may or may not have happened."""


class ProtocolError(PlaneLostError):
    """The other end broke the protocol, so nothing more that it says can be believed."""


class ProcessLostError(PlaneLostError):
    """The sandbox lives on, but nobody can ever say whether this process ran, or how it ended."""


class UnknownProcessError(Exception):
    """This boot of the sandbox has never started that process."""
