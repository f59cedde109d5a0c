"""What a driver must do, and what its callers may assume.

A driver is a subclass of `Driver` in the entry-point group `sandyard.drivers`. It gets a sandbox's ID before it creates
anything, labels what it creates with that ID, and can find it again from the ID alone. Calls for one sandbox never
overlap, but any call may be interrupted by a crash and then made again.

This file has four parts: results and errors, `Driver`, its optional features, and the data plane.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from decimal import Decimal
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import IO, ClassVar, Protocol, runtime_checkable

from pydantic import JsonValue

from sandyard.backends.watches import DEFAULT_MIN_FREE_DISK
from sandyard.images.archives import decompressed
from sandyard.images.blobs import blob_path
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.container import Member
from sandyard.model.errors import Effect, ErrorCode, SandyardError
from sandyard.model.files import FileEntry, FileEvent
from sandyard.model.image import Image, Layer
from sandyard.model.plane import (
    Attempt,
    Context,
    Folder,
    Instance,
    Launch,
    Load,
    ProcessState,
    Reading,
    Resource,
    Space,
)
from sandyard.model.process import Chunk, TerminalSize
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits
from sandyard.streams import Stream


@dataclass(frozen=True)
class Installation:
    """A driver is given this to tell it about the server that it runs in."""

    mark: str  # the installation's ID, which tells its resources from another's
    folder: Path  # belongs to the driver, and may not exist yet
    blobs: Path  # holds images' configs and layers, named by their digests' hex digits; see `open_layer`
    min_free_disk: Callable[[], int] = lambda: DEFAULT_MIN_FREE_DISK  # bytes that sandboxes must leave on a shared disk
    shares_blobs: bool = False  # other servers fetch them from this one, so they must stay as they are

    def open_layer(self, layer: Layer) -> AbstractContextManager[IO[bytes]]:
        """Open a layer as an uncompressed archive. Its blob may be gone, since `local` has the same files unpacked."""
        return decompressed(blob_path(self.blobs, layer.digest))


@dataclass(frozen=True)
class Alive:
    """The sandbox is running or paused."""


@dataclass(frozen=True)
class Ended:
    """The sandbox no longer runs, but may have left resources for `delete` to remove."""

    at: float | None
    failure: Failure | None  # None if it reached its deadline
    keep_until: float = 0  # it may be a stopped sandbox, so even with no record it is kept until then
    only_files: bool = False  # only its files are left, and nothing says when or why it ended
    interrupted: bool = False  # from outside, as by a restart of its machine; its files may be whole
    or_deadline: bool = False  # its deadline would look the same, so only `at` can tell which it was


class BackendError(Exception):
    """A backend failed. `category` says how in Sandyard's terms, and `native` holds the backend's own error.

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
        """Return the API error for a call that failed without an effect."""
        return SandyardError(
            ErrorCode.UNAVAILABLE, self.failure.category.value, str(self), details={"native": self.failure.native}
        )


def failed(message: str, category: FailureCategory = FailureCategory.INFRASTRUCTURE_ERROR) -> BackendError:
    return BackendError(category, message)


def refused(message: str, category: FailureCategory = FailureCategory.INFRASTRUCTURE_ERROR) -> BackendError:
    """Return the error for a call that had no effect."""
    return BackendError(category, message, effect="none")


class Driver(ABC):
    """A driver manages sandboxes on one backend. Its methods and its features' raise `BackendError` if that fails."""

    Options: ClassVar[type[Input]] = Input
    """This model validates the driver's own keys in a `[backends.NAME]` table."""

    late_create: ClassVar[float] = 300
    """An interrupted `create` can still take effect for this many seconds."""

    host_bound: ClassVar[bool] = True
    """If true, only the server that made a sandbox can reach it. If false, any server with the same options may take
    it over, even while the last one is still connected, and nothing about it may be kept in `Installation.folder`."""

    repeats_create: bool = True
    """If false, an interrupted `create` is made again only once `find` says `Alive`. `capabilities` may set this."""

    forgets_ended: ClassVar[bool] = False
    """If true, the backend keeps no trace of an ended sandbox, so one that is missing past its deadline has expired."""

    billable: ClassVar[bool] = False
    """If true, the backend costs money, unless its table says otherwise."""

    default_limits: Limits = Limits()
    """A request gets these for each enforced limit that it does not state. Quotas count them."""

    # A driver sets the features that it has in `__init__`.
    stopping: "Stopping | None" = None
    pausing: "Pausing | None" = None
    images: "Images | None" = None
    snapshots: "Snapshots | None" = None
    provider_images: "ProviderImages | None" = None
    attaching: "Attaching | None" = None
    resizing: "Resizing | None" = None
    volumes: "Volumes | None" = None
    stacks: "Stacks | None" = None
    gateway: "Gateway | None" = None
    emulation: "Emulation | None" = None
    billing: "Billing | None" = None

    @abstractmethod
    def __init__(self, installation: Installation, options: Input) -> None:
        """Set the driver up, with no I/O."""

    @classmethod
    def pin(cls, options: dict[str, JsonValue], environment: Mapping[str, str]) -> dict[str, JsonValue]:
        """Add the options that come from the environment, so that a sandbox's record always names the same backend."""
        return options

    @abstractmethod
    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        """Probe the backend. If it does not work, say why in a failed check, and do not raise.

        Leave out the flags that follow from features. Every request calls this, so cache the answer unless `refresh`.
        """

    @abstractmethod
    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        """Start a sandbox that ends after `request.ttl`, even with no server alive. The request fits the capabilities.

        `image` is one in `blobs`, one that is `at_provider`, a name that `holds_image` accepted, or None for a
        template. Ignore the request's name, labels, task and variables, which a pooled sandbox gets later. If the
        request `holds_secrets`, make /run/secrets a tmpfs that every user can write to.

        `create` may be retried after a crash. If a resource with this ID exists, no caller has used it yet: return it,
        or replace it. `delete` follows any failure that had an effect.
        """

    @abstractmethod
    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        """Return the sandbox's state, or None if the backend has nothing with this ID."""

    @abstractmethod
    async def connect(self, sandbox_id: str, instance: Instance) -> "DataPlane": ...

    @abstractmethod
    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        """Return once nothing would end the sandbox before `deadline`. Never shorten its life."""

    @abstractmethod
    async def delete(self, sandbox_id: str) -> bool:
        """Remove everything with this ID, wait until it is gone, and return whether there was anything."""

    @abstractmethod
    async def owned(self) -> list[str]:
        """Return the IDs of all sandboxes that carry `Installation.mark`."""

    async def results(self, sandbox_id: str) -> bytes:
        """Return the results file that an ended sandbox's guest left, if any, up to `guest.results.MAX_SIZE`."""
        return b""

    async def host(self) -> str | None:
        """Identify the machine or engine that is reached now. A sandbox with another `Instance.host` is left alone."""
        return None

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        """Describe the sandbox's isolation for `describe --report`, with no I/O."""
        return Assurances(boundary="its driver does not say", reaping="its backend ends it")

    async def close(self) -> None:  # noqa: B027
        """Release connections and tasks. Sandboxes keep running."""


class Feature(ABC):  # noqa: B024
    """An optional part of a driver. Every method is abstract, so one that is misspelt fails as the driver is built."""

    available: bool = True
    """`Driver.capabilities` sets this to false if the feature does not work on this host. Its flag is then false.
    An object that is several features, as a driver may be, has one value for all of them."""


class Stopping(Feature):
    """Gives `stop`. A sandbox's files outlive its deadline if `on_expiry` is `stop`, or if it was stopped before."""

    @abstractmethod
    async def stop(self, sandbox_id: str) -> bool:
        """End the sandbox's processes, if any run, and sync its files to disk. Return False if the files are gone."""

    @abstractmethod
    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        """Boot the sandbox again, for `request.ttl`. If it is running, no caller has used that boot: replace it."""

    @abstractmethod
    async def keep_files(self, sandbox_id: str) -> None:
        """Act from now on as if `on_expiry` had been `stop` from the start."""


class Pausing(Feature):
    """Gives `pause`. A paused sandbox keeps its deadline and its output, and refuses new commands and file calls."""

    @abstractmethod
    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None: ...


class Images(Feature):
    """Gives `images`. A bad image raises a `BackendError` of the category `image_failure`."""

    @abstractmethod
    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        """Return whether the backend has this image itself. With `built_there`, count only one from no registry."""

    @abstractmethod
    async def prepare_image(self, image: Image) -> None:
        """Do the slow part of the first `create` from this image, only once however many callers ask."""

    @abstractmethod
    async def keep_only_images(self, images: list[Image]) -> None:
        """Remove what `prepare_image` made for any other image, unless a sandbox uses it."""


class ExportableImages(Images):
    """`Images` that can also hand over the backend's own images, as bases for snapshots, builds and templates."""

    @abstractmethod
    async def own_image(self, name: str) -> Image | None:
        """Describe one of the backend's images, without its layers. `export_image` accepts its `config_digest`."""

    @abstractmethod
    def export_image(self, name: str) -> AsyncGenerator[bytes]:
        """Yield the image as `docker save` would write it."""

    @abstractmethod
    async def digest_of_unknown_origin(self, name: str) -> str | None:
        """Return the image's digest if the backend cannot tell whether it built or pulled it, and otherwise None."""


class Snapshots(Feature):
    """Gives `snapshots`, and so forks, commits and builds. Both methods leave out secrets and mounts."""

    at_rest: bool = False
    """If true, a paused or stopped sandbox can be captured too."""

    @abstractmethod
    async def changes_size(self, sandbox_id: str) -> int | None:
        """Return the bytes that the sandbox has added to its image, or None if that is not known."""

    @abstractmethod
    async def capture(self, sandbox_id: str, instance: Instance, layer: Path) -> None:
        """Write its changes as an uncompressed OCI layer. Freeze its processes so that they thaw if the server dies."""


class ProviderImages(Feature):
    """Gives `snapshots`, and so forks and commits, where the provider keeps what is saved and no layer can be had.

    The server records `key`, which is letters, digits and hyphens, before it calls. Name or label the image with it.
    """

    at_rest: bool = False
    """If true, a paused or stopped sandbox can be saved too."""

    @abstractmethod
    async def save(self, key: str, sandbox_id: str, instance: Instance) -> dict[str, JsonValue]:
        """Save the sandbox's files, and leave it as it was. Return the handle once `create` can start from it.

        A sandbox that starts from it has none of this one's processes, and outlives it.
        """

    @abstractmethod
    async def remove(self, key: str, handle: dict[str, JsonValue] | None) -> None:
        """Remove the image, if it is there. With no `handle`, the call that was to make it failed or was cut short."""


class ProviderBuilds(ProviderImages):
    """`ProviderImages` whose provider also builds an image, from a Dockerfile with no context."""

    @abstractmethod
    async def build(self, key: str, dockerfile: str, log: Callable[[str], None]) -> dict[str, JsonValue]:
        """Return the handle as `save` does. If a step fails, raise a `BackendError` of the category `image_failure`."""


class Attaching(Feature):
    """Gives `attach`, which makes a sandbox of something that Sandyard did not make.

    These methods take the place of the driver's own for such a sandbox, which has no other feature. Only `destroy` may
    end the resource, its own processes or its files. Nothing may make `Driver.owned` list the resource itself.
    """

    @abstractmethod
    async def look_up(self, native_id: str) -> Resource | None:
        """Describe the resource, or return None if there is none. `native_id` is a user's text. Change nothing.

        Raise `not_attachable` if it is not running, or is a sandbox that any installation of Sandyard made.
        """

    @abstractmethod
    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        """Make it usable for `request.ttl`. This may be retried, as `create` may, and `release` follows any failure."""

    @abstractmethod
    async def find(self, sandbox_id: str, resource: Resource) -> Alive | Ended | None:
        """Give `Ended.at` where it is known. Without it, a failure that is found after the ttl counts as an expiry."""

    @abstractmethod
    async def connect(self, sandbox_id: str, resource: Resource, instance: Instance) -> "DataPlane":
        """Return a data plane whose `shut_down` ends only the sandbox's commands."""

    @abstractmethod
    async def extend(self, sandbox_id: str, resource: Resource, instance: Instance, deadline: float) -> None: ...

    @abstractmethod
    async def release(self, sandbox_id: str, resource: Resource) -> None:
        """End the sandbox's commands, and remove what `adopt` added. The resource may be gone already."""

    @abstractmethod
    async def destroy(self, resource: Resource) -> None:
        """Remove the resource, if it is there, and wait until it is gone."""

    @abstractmethod
    def assurances(self, resource: Resource) -> Assurances: ...


def not_attachable(native_id: str, why: str) -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "not_attachable", f"{native_id[:200]} cannot be attached: {why}")


class Resizing(Feature):
    """Gives `resize`."""

    @abstractmethod
    async def grow_disk(self, sandbox_id: str, size: int) -> int:
        """Grow a running sandbox's disk for good. Return the capacity that its root file system should now show."""


class Volumes(Feature):
    """Gives `mounts`: folders that outlive sandboxes, for volumes and datasets. Each travels as a tar archive."""

    @abstractmethod
    async def make_folder(self, key: str, archive: AsyncIterable[bytes], room: int) -> None:
        """Make the folder atomically from `archive`, whose first entry is `.`. If it exists, do not read `archive`.

        Make one in the state folder only if `room` bytes are free there.
        """

    @abstractmethod
    def read_folder(self, key: str) -> AsyncGenerator[bytes]:
        """Yield the folder's archive. Nothing writes to the folder meanwhile."""

    @abstractmethod
    async def folder_size(self, key: str) -> int:
        """Return the bytes that the folder takes on its disk. Sandboxes may be writing to it."""

    @abstractmethod
    async def remove_folder(self, key: str) -> None: ...

    @abstractmethod
    async def create_mounting(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, folders: Sequence[Folder]
    ) -> Instance:
        """Do what `create` does, with mounts. Fail if a folder is missing, here or at a resume: never make it anew."""


class Stacks(Feature):
    """Gives `stacks`: sandboxes that share networks and volumes with each other, and with nothing else."""

    @abstractmethod
    async def create_service(
        self,
        sandbox_id: str,
        request: SandboxRequest,
        image: Image | str | None,
        folders: Sequence[Folder],
        member: Member,
    ) -> Instance:
        """Do what `create` does, and make those of the stack's networks and volumes that it is the first to need.

        Several services may be created at once. Honour all of `member.container` that is not about its main process.
        `resume` gives it the same addresses and volumes. Mount a tmpfs at /run/secrets if it has `secrets`.
        """

    @abstractmethod
    async def remove_stack(self, stack_id: str) -> None:
        """Remove a stack's networks and volumes, if it has any. All its sandboxes have been deleted."""

    @abstractmethod
    async def empty_stacks(self) -> list[str]:
        """Return the IDs of this installation's stacks that have networks or volumes, and no sandbox."""


class Gateway(Feature):
    """Gives `gateway`. Sandboxes have no way out of their own in any mode, and their data plane is `Networked`."""

    @abstractmethod
    async def redirect(self, sandbox_id: str) -> None:
        """Redirect this boot's TCP connections to its relay, unless that is done already."""


class Emulation(Feature):
    """Lets a backend run images of another architecture than its own."""

    @abstractmethod
    async def emulates(self, arch: str) -> bool:
        """Return whether it can run them now. This may start a container, so it is asked only when that matters."""

    @abstractmethod
    def no_emulator(self, arch: str) -> str:
        """Say, for an error message, that it cannot, and how to change that."""


class Billing(Feature):
    """Gives the provider's own figure for a sandbox, which replaces the estimate from its price."""

    @abstractmethod
    async def bill(self, sandbox_id: str) -> tuple[Decimal, str] | None:
        """Return a deleted sandbox's final cost and its unit. After None, the server asks again for seven days."""


class DataPlane(Protocol):
    """A data plane runs processes and moves files in one boot of one sandbox. `GuestPlane` implements all that follows.

    Every call raises `PlaneLostError` if its outcome is not known, and `SandyardError` if it was refused.
    A call about a process that this boot never started raises `UnknownProcessError`, and one about a process
    whose result can never be had, `ProcessLostError`. It refuses as UNSUPPORTED what its driver does not declare.
    """

    @property
    def boot_id(self) -> str: ...

    @property
    def closed(self) -> bool: ...

    def close(self) -> None:
        """Close the connection. The sandbox and its processes keep running."""

    async def wait_closed(self) -> None:
        """Wait until the connection is gone, which happens soon after the sandbox ends."""

    async def shut_down(self) -> None:
        """End the sandbox from within. The server does this when its records are gone."""

    def follow(self, process_id: str, launch: Launch | None) -> AsyncGenerator[ProcessState]:
        """Start `launch` unless this boot has started that ID before. Yield the state once the process
        runs (unless it has already ended), and last its final state."""

    def output(self, process_id: str, cursor: int, *, follow: bool) -> AsyncGenerator[Chunk | ProcessState]:
        """Yield the output from `cursor`, then the state. Never hold up the process or another reader."""

    async def write_stdin(self, process_id: str, data: bytes, *, offset: int | None, close: bool) -> None:
        """Append `data`. Given the `offset` at which it belongs, skip what the process has been given already."""

    async def signal(self, process_id: str, number: int) -> ProcessState:
        """Signal the process and all its descendants. After SIGKILL, return once they are gone."""

    async def put(self, context: Context, path: str, tree: AsyncIterable[bytes]) -> str:
        """Store a tree stream, each file atomically, and return the digest as computed in the sandbox."""

    def get(self, context: Context, path: str, *, file_only: bool) -> AsyncGenerator[bytes]:
        """Yield a tree stream."""

    async def stat(self, context: Context, path: str) -> FileEntry: ...

    async def entries(self, context: Context, path: str, pattern: str | None, limit: int) -> list[FileEntry]:
        """List a folder's entries or, with a glob, those at any depth whose name matches."""

    async def mkdir(self, context: Context, path: str, mode: int) -> None: ...

    async def move(self, context: Context, path: str, destination: str) -> None: ...

    async def remove(self, context: Context, path: str, *, recursive: bool) -> None: ...

    def watch(self, context: Context, path: str, *, recursive: bool) -> AsyncGenerator[FileEvent | None]:
        """Yield None once the watch is in place, then each change."""


class Relay(Protocol):
    """A relay is the sandbox's end of its gateway."""

    def attempts(self) -> AsyncIterator[Attempt]: ...

    async def listen(self, wanted: bool) -> None:
        """Accept connections, or refuse them at once. This returns only while `attempts` is being read."""

    async def answer(self, attempt: Attempt, code: int) -> None: ...

    async def refuse(self, attempt: Attempt) -> None: ...

    async def take(self, attempt: Attempt) -> Stream: ...


@runtime_checkable
class Networked(Protocol):
    """A data plane must have these methods if its driver has a `Gateway` or declares `ports`."""

    def relay(self) -> AbstractContextManager[Relay]:
        """Open the relay. There is one at a time, and nothing gets out once it is closed."""

    async def dial(self, address: IPv4Address | IPv6Address, port: int, *, udp: bool = False) -> Stream:
        """Connect from within the sandbox, as a command would, or raise `OSError`."""


@runtime_checkable
class Terminals(Protocol):
    """A data plane must have this method if its driver declares `terminals`."""

    async def resize(self, process_id: str, size: TerminalSize) -> None: ...


@runtime_checkable
class PacesOutput(Protocol):
    """With this, a process can wait for a slow reader, and its output can outlast it."""

    def read_output(self, process_id: str, cursor: int, reading: Reading) -> AsyncGenerator[Chunk | ProcessState]:
        """Yield what `output` would. The state's sizes count the output only as far as it was read."""


@runtime_checkable
class Measures(Protocol):
    """With this, a data plane can say how full a file system is."""

    async def space(self, context: Context, path: str) -> Space: ...


@runtime_checkable
class Inspects(Protocol):
    """With this, a data plane gives its sandbox's load, and its files' extended attributes."""

    async def load(self) -> Load: ...

    async def xattrs(self, context: Context, path: str, depth: int) -> dict[str, dict[str, bytes]]:
        """Return the user.* attributes by path, down to `depth` below `path`, within one file system."""

    async def set_xattr(self, context: Context, path: str, name: str, value: bytes) -> None: ...
