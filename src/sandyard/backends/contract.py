"""What a driver must do, and what its callers may assume.

A driver is a class in the entry-point group `sandyard.drivers`. It gets a sandbox's ID before it creates
anything, marks what it creates with that ID, and can find it again from the ID alone. Calls for one
sandbox never overlap, but any call may be cut short by a crash and then made again.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import ClassVar, Protocol, runtime_checkable

from pydantic import JsonValue

from sandyard.gateway.session import Relay
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.errors import Effect, ErrorCode, SandyardError
from sandyard.model.files import FileEntry, FileEvent
from sandyard.model.image import Image
from sandyard.model.plane import Context, Folder, Instance, Launch, Load, ProcessState, Space
from sandyard.model.process import Chunk, TerminalSize
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits
from sandyard.streams import Stream


@dataclass(frozen=True)
class Installation:
    """`mark` tells this installation's resources from another's. `folder` is the driver's own, and may not exist
    yet. `blobs` holds images' configs and layers, each named by the hex digits of its digest."""

    mark: str
    folder: Path
    blobs: Path


@dataclass(frozen=True)
class Alive:
    pass


@dataclass(frozen=True)
class Ended:
    """The sandbox runs no more, though it may have left things for `delete`."""

    at: float | None
    failure: Failure | None  # None if it reached its deadline
    keep_until: float = 0  # it may be stopped, so without a record it is left alone until then
    only_files: bool = False  # they are all that is left, and nothing says when or why it ended


class BackendError(Exception):
    """A backend's failure in Sandyard's terms, with the backend's own words in `native`.

    `effect` matters for `create`. With "none", nothing was made, and another backend gets the request if this one
    is full or down. With "unknown", there was no answer, and the sandbox may yet appear.
    """

    def __init__(
        self, category: FailureCategory, message: str, native: JsonValue = None, *, effect: Effect = "applied"
    ) -> None:
        super().__init__(message)
        self.failure = Failure(category=category, message=message, native=native)
        self.effect = effect

    @classmethod
    def of(cls, failure: Failure) -> "BackendError":
        return cls(failure.category, failure.message, failure.native)

    def as_refusal(self) -> SandyardError:
        """For a call that it leaves without an effect."""
        return SandyardError(
            ErrorCode.UNAVAILABLE, self.failure.category.value, str(self), details={"native": self.failure.native}
        )


def failed(message: str, category: FailureCategory = FailureCategory.INFRASTRUCTURE_ERROR) -> BackendError:
    return BackendError(category, message)


class DataPlane(Protocol):
    """Processes and files in one boot of one sandbox.

    Every call raises `PlaneLostError` if its outcome is not known, and `SandyardError` if it was refused.
    A call about a process that this boot never started raises `UnknownProcessError`, and one about a process
    whose result can never be had, `ProcessLostError`. What its driver does not declare, it refuses as UNSUPPORTED.
    """

    @property
    def boot_id(self) -> str: ...

    @property
    def closed(self) -> bool: ...

    @property
    def nonsense(self) -> str | None:
        """How the other end broke the protocol, if that is why this is closed. The sandbox then fails."""

    def close(self) -> None:
        """Lets go of the connection. The sandbox and its processes live on."""

    async def wait_closed(self) -> None:
        """Returns when the connection is gone, as it is soon after the sandbox ends."""

    async def shut_down(self) -> None:
        """Ends the sandbox from within, for when its records are gone."""

    def follow(self, process_id: str, launch: Launch | None) -> AsyncGenerator[ProcessState]:
        """Starts `launch` unless this boot has started that ID before. Yields the state once the process
        runs (unless it has already ended), and last its final state."""

    def output(self, process_id: str, cursor: int, *, follow: bool) -> AsyncGenerator[Chunk | ProcessState]:
        """Yields the output from `cursor`, then the state. Never holds up the process or another reader."""

    async def write_stdin(self, process_id: str, data: bytes, *, offset: int | None, close: bool) -> None:
        """Appends. With the `offset` at which `data` belongs, leaves out what the process has been given already."""

    async def signal(self, process_id: str, number: int) -> ProcessState:
        """Signals the process and all its descendants. After SIGKILL, returns once they are gone."""

    async def resize(self, process_id: str, size: TerminalSize) -> None:
        """Called only where `terminals` is declared."""

    async def put(self, context: Context, path: str, tree: AsyncIterable[bytes]) -> str:
        """Stores a tree stream, each file atomically, and returns the digest as computed in the sandbox."""

    def get(self, context: Context, path: str, *, file_only: bool) -> AsyncGenerator[bytes]:
        """Yields a tree stream."""

    async def stat(self, context: Context, path: str) -> FileEntry: ...

    async def entries(self, context: Context, path: str, pattern: str | None, limit: int) -> list[FileEntry]:
        """A folder's entries or, with a glob, those at any depth whose name matches."""

    async def mkdir(self, context: Context, path: str, mode: int) -> None: ...

    async def move(self, context: Context, path: str, destination: str) -> None: ...

    async def remove(self, context: Context, path: str, *, recursive: bool) -> None: ...

    def watch(self, context: Context, path: str, *, recursive: bool) -> AsyncGenerator[FileEvent | None]:
        """Yields None once the watch is in place, then each change."""


class Networked(DataPlane, Protocol):
    """The data plane of a driver that declares `gateway` or `ports`."""

    def relay(self) -> AbstractContextManager[Relay]:
        """There is one at a time. Once it is closed, nothing gets out."""

    async def dial(self, address: IPv4Address | IPv6Address, port: int, *, udp: bool = False) -> Stream:
        """Connects from within, as a command would. Raises `OSError`."""


@runtime_checkable
class Measures(Protocol):
    """A data plane that can say how full a file system is."""

    async def space(self, context: Context, path: str) -> Space: ...


@runtime_checkable
class Inspects(Protocol):
    """A data plane that the E2B API can get metrics and files' metadata from."""

    async def load(self) -> Load: ...

    async def xattrs(self, context: Context, path: str, depth: int) -> dict[str, dict[str, bytes]]:
        """Those named user.*, by path, of it and what is that far below it in the same file system."""

    async def set_xattr(self, context: Context, path: str, name: str, value: bytes) -> None: ...


class Driver(ABC):
    """Every method but `capabilities` raises `BackendError` when the backend fails."""

    Options: ClassVar[type[Input]] = Input
    """This driver's own keys in a `[backends.NAME]` table."""

    late_create: ClassVar[float] = 300
    """For how many seconds a `create` that was cut short can still take effect."""

    host_bound: ClassVar[bool] = True
    """Whether only the server that made a sandbox can reach it. If not, any server with the same options may take
    it over, even while the last one is still connected, and nothing about it may be kept in `Installation.folder`."""

    repeats_create: ClassVar[bool] = True
    """Whether a `create` that was cut short may be made again. If not, it is only once `find` says `Alive`."""

    forgets_ended: ClassVar[bool] = False
    """Whether its backend keeps no trace of one that has ended. Nothing found past the deadline then means expiry."""

    billable: ClassVar[bool] = False
    """Whether it costs money, where its table has neither `billable` nor `price`."""

    default_limits: Limits = Limits()
    """What a request gets of each limit that it does not state, where that is enforced. Quotas count it."""

    @abstractmethod
    def __init__(self, installation: Installation, options: Input) -> None:
        """Does no I/O."""

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        """Adds what the options leave to the environment, so that a sandbox's record names one backend for good."""
        return options

    @abstractmethod
    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        """What was probed to hold. A backend that does not work says why in a failed check.
        Called for every request, so the answer is cached unless `refresh` is set."""

    @abstractmethod
    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        """Starts a sandbox that ends after `request.ttl` even with no server alive. The request fits the
        capabilities. `image` is one in `blobs`, a name that `holds_image` accepted, or None for a template.

        Its name, labels, task and variables are the server's business: one for a warm pool gets them later.
        If it `holds_secrets`, /run/secrets is a tmpfs that every user can write to.

        Whatever has this ID already has never been used, and may be returned or replaced. `delete` follows any
        failure that had an effect."""

    @abstractmethod
    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        """None means that the backend has nothing with this ID."""

    @abstractmethod
    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane: ...

    @abstractmethod
    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        """Returns once no enforcer would end the sandbox before `deadline`. Never shortens its life."""

    @abstractmethod
    async def delete(self, sandbox_id: str) -> bool:
        """Returns once nothing with this ID is left, and says whether there was anything."""

    @abstractmethod
    async def owned(self) -> list[str]:
        """The IDs of all that carries this installation's mark."""

    async def host(self) -> str | None:
        """Which machine or engine this reaches now. A sandbox whose `Instance.host` differs is not judged by it."""
        return None

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        """For `describe --report`. Does no I/O."""
        return Assurances(boundary="its driver does not say", reaping="its backend ends it")

    async def close(self) -> None:  # noqa: B027
        """Lets go of connections and tasks. Sandboxes live on."""


@runtime_checkable
class Stops(Protocol):
    """For a driver that declares `stop`. It keeps the files at the deadline if `on_expiry` is `stop`, and always
    once the sandbox has been stopped before."""

    async def stop(self, sandbox_id: str) -> bool:
        """Ends its processes, unless they have ended. Says whether its files are there, and then they are on disk."""

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        """Boots it again, for `request.ttl`. A boot that is running has never been used, and may be replaced."""


@runtime_checkable
class Pauses(Protocol):
    """For a driver that declares `pause`."""

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        """While paused, its deadline holds, output can be read, and new commands and file calls are refused."""


@runtime_checkable
class Diverts(Protocol):
    """For a driver that declares `gateway`. Its sandboxes have only a loopback, in every mode."""

    async def divert(self, sandbox_id: str) -> None:
        """Leads this boot's TCP connections to its relay, unless that is done already."""


@runtime_checkable
class Bills(Protocol):
    """For a driver whose provider says what a sandbox cost. That then replaces what its price gave."""

    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        """The final amount and its unit, for one that is gone. With None, it is asked again for seven days."""


@runtime_checkable
class RunsImages(Protocol):
    """For a driver that declares `images`. A bad image is a `BackendError` of the category `image_failure`."""

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        """Whether the backend has such an image of its own; with `built_there`, one that came from no registry."""

    async def prepare_image(self, image: Image) -> None:
        """Does the slow part of a first `create`, once however many ask."""

    async def keep_only_images(self, images: list[Image]) -> None:
        """Removes what `prepare_image` made for any other, unless a sandbox uses it."""


@runtime_checkable
class LendsImages(Protocol):
    """For a driver whose backend has images of its own, so that snapshots, builds and templates can rest on them."""

    async def own_image(self, name: str) -> Image | None:
        """With no layers. `lend_image` takes its `config_digest`."""

    def lend_image(self, name: str) -> AsyncGenerator[bytes]:
        """As `docker save` would write it."""


@runtime_checkable
class Captures(Protocol):
    """For a driver that declares `snapshots`. Both leave out its secrets and its mounts."""

    captures_at_rest: bool
    """Whether it can also do so while a sandbox is paused or stopped."""

    async def changes_size(self, sandbox_id: str) -> int | None:
        """The bytes that it has added to its image, or None if that is not known."""

    async def capture(self, sandbox_id: str, instance: Instance, layer: Path) -> None:
        """Writes what it has changed in its image as an OCI layer, uncompressed. Its processes stand still meanwhile,
        and go on even if the server dies."""


@runtime_checkable
class Resizes(Protocol):
    """For a driver that declares `resize`."""

    async def grow_disk(self, sandbox_id: str, size: int) -> int:
        """While it runs, and for good. Returns the capacity that its root file system should then show."""


@runtime_checkable
class KeepsFolders(Protocol):
    """For a driver that declares `mounts`. A folder travels as a tar archive of what is in it."""

    async def make_folder(self, key: str, archive: AsyncIterable[bytes], room: int) -> None:
        """Its first entry is `.`, and it appears whole or not at all. If it is there, `archive` is not read. One in the
        state folder is made only with `room` bytes free."""

    def read_folder(self, key: str) -> AsyncGenerator[bytes]:
        """Called only once nothing writes to it."""

    async def remove_folder(self, key: str) -> None: ...

    async def create_mounting(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, folders: Sequence[Folder]
    ) -> Instance:
        """Like `create`. A folder that is missing is a failure, then and at a resume, and never an empty one."""
