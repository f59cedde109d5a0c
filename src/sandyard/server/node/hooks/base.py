"""What a hook is. Each runner has its own instance of every hook, so a hook's state ends with its sandbox."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import JsonValue

from sandyard.backends.contract import BackendError, Driver
from sandyard.concurrency import Tasks
from sandyard.model.image import Image
from sandyard.model.plane import Folder
from sandyard.model.sandbox import FailureCategory
from sandyard.server.control.catalog.image_search import ImageSearch
from sandyard.server.control.leases import Lease
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.followers import Followers
from sandyard.server.store.records import SandboxRecord


class SetupError(BackendError):
    """The backend works, but a hook could not set the sandbox up. So no other backend is tried."""

    def __init__(
        self, message: str, native: JsonValue = None, category: FailureCategory = FailureCategory.INFRASTRUCTURE_ERROR
    ) -> None:
        super().__init__(category, message, native)


def not_ready(why: str) -> SetupError:
    return SetupError(f"it did not become ready: {why}", category=FailureCategory.START_FAILURE)


class Owner(Protocol):
    """What a hook may use of its runner."""

    id: str
    tasks: Tasks
    followers: Followers

    async def connect(self) -> SandboxConnection:
        """Return the sandbox's connection, or raise the `SandyardError` that says why it has none."""


@dataclass
class CreateSpec:
    """What a driver's `create` is to get. Hooks fill it in. What they put into `holds` lasts until it is ready."""

    record: SandboxRecord
    search: ImageSearch
    holds: ExitStack
    image: Image | str | None = None
    folders: list[Folder] = field(default_factory=list)


class Hook:
    """One step of a sandbox's set-up. A runner calls its hooks in their order, and any call may be made again."""

    async def before_create(self, spec: CreateSpec) -> None:
        """Provide something that the backend needs to make the sandbox."""

    async def before_ready(self, connection: SandboxConnection, driver: Driver) -> None:
        """Prepare a new boot, after a create or a resume. Raise `SetupError` to fail that start."""

    async def on_reconnect(self, connection: SandboxConnection, driver: Driver) -> None:
        """Look at a boot that is ready already, to which this server or a later one has connected again."""

    def on_connect(self, connection: SandboxConnection, driver: Driver) -> None:
        """Set what is kept only in memory, such as `connection.env`. This follows either of the two steps above."""

    async def after_connect(self, connection: SandboxConnection, lease: Lease, ttl: float) -> None:
        """Run something in a new boot, which has its network and variables by now. It is ready once this returns."""

    def holdup(self) -> str | None:
        """Say what `after_connect` was waiting for, for the message of a start that has run out of time."""
        return None

    async def before_stop(self, connection: SandboxConnection) -> None:
        """Let a running boot finish its work, ahead of a stop or of an end that some of its files outlive."""

    async def after_removal(self, record: SandboxRecord) -> None:
        """Remove what else was made for a sandbox that is gone. Its cleanup is confirmed once this returns."""

    def on_takeover(self) -> None:
        """Take up a sandbox that another node has served until now."""

    def on_release(self) -> None:
        """Close what this server holds for the sandbox. It may live on, if it was taken over or the server stops."""
