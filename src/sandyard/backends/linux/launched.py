"""Implements the part of the contract that is the same for every sandbox that a launcher runs."""

import asyncio
import errno
import hashlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from sandyard.backends import contract
from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended, failed
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.sandboxes import Sandboxes, SandboxFolders
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.sandbox import FailureCategory

_T = TypeVar("_T")

TRIAL = "trial-"  # how the name of a probe's sandbox starts
_SHORTAGES = {errno.ENOSPC, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.EUSERS, errno.EDQUOT}
TIMEOUT = 120  # seconds; removing millions of files takes a while
_STOP_TIMEOUT = 600  # the whole disk is synced


@asynccontextmanager
async def translate_errors(summary: str, timeout: float | None = TIMEOUT) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(timeout):
            yield
    except TimeoutError:
        raise failed(f"{summary}: the launcher does not answer") from None
    except PlaneLostError as loss:
        raise failed(f"{summary}: {loss}") from loss
    except (LaunchError, OSError) as error:
        short = error.errno in _SHORTAGES
        category = FailureCategory.CAPACITY_UNAVAILABLE if short else FailureCategory.INFRASTRUCTURE_ERROR
        native = errno.errorcode.get(error.errno or 0)
        raise BackendError(category, f"{summary}: {error}", {"errno": native, "error": str(error)}) from error


@cache
def this_machine() -> str | None:
    """Return this machine's ID, hashed as systemd asks."""
    with suppress(OSError):
        if known := Path("/etc/machine-id").read_bytes().strip():
            return hashlib.sha256(b"sandyard" + known).hexdigest()[:16]
    return None


class LaunchedDriver(Driver, contract.Stopping):
    def __init__(self) -> None:
        self.stopping: contract.Stopping = self
        self.pausing = _Pausing(self)

    @abstractmethod
    async def call(self, summary: str, work: Callable[[SandboxFolders], Awaitable[_T]], timeout: float = TIMEOUT) -> _T:
        """Run `work` on the backend's sandboxes. The message of its `BackendError` begins with `summary`."""

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        return await self.call("it could not be looked up", lambda sandboxes: sandboxes.find(sandbox_id))

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        return await self.call("it could not be reached", lambda sandboxes: sandboxes.connect(sandbox_id))

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        if not await self.call("it could not be extended", lambda sandboxes: sandboxes.extend(sandbox_id, deadline)):
            raise failed("it has already ended")

    async def results(self, sandbox_id: str) -> bytes:
        return await self.call("its results could not be read", lambda sandboxes: sandboxes.results(sandbox_id))

    async def keep_files(self, sandbox_id: str) -> None:
        await self.call("it could not be told to keep its files", lambda sandboxes: sandboxes.keep_files(sandbox_id))

    async def stop(self, sandbox_id: str) -> bool:
        return await self.call("it could not be stopped", lambda sandboxes: sandboxes.stop(sandbox_id), _STOP_TIMEOUT)

    async def delete(self, sandbox_id: str) -> bool:
        return await self.call("it could not be removed", lambda sandboxes: sandboxes.remove(sandbox_id))


class HostBoundDriver(LaunchedDriver):
    """Runs its launchers on this machine."""

    late_create = 0  # a sandbox's folder is there before its launcher is

    def __init__(self, sandboxes: Sandboxes) -> None:
        super().__init__()
        self.sandboxes = sandboxes

    async def call(self, summary: str, work: Callable[[SandboxFolders], Awaitable[_T]], timeout: float = TIMEOUT) -> _T:
        async with translate_errors(summary, timeout):
            return await work(self.sandboxes)

    async def host(self) -> str | None:
        return this_machine()

    async def owned(self) -> list[str]:
        async with self.sandboxes.probing:  # so any trial is one that a dead server left
            for name in self.sandboxes.names():
                if name.startswith(TRIAL):
                    await self.delete(name)
            return self.sandboxes.names()

    async def close(self) -> None:
        await self.sandboxes.tasks.close()


class FeatureOf(Generic[_T]):
    """A feature works through its driver, or through the part of it that it needs."""

    def __init__(self, owner: _T) -> None:
        self._owner = owner


class _Pausing(FeatureOf[LaunchedDriver], contract.Pausing):
    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        await self._owner.call("it could not be reached", lambda sandboxes: sandboxes.set_paused(sandbox_id, paused))


class LaunchedGateway(FeatureOf[LaunchedDriver], contract.Gateway):
    async def redirect(self, sandbox_id: str) -> None:
        await self._owner.call("its network could not be set up", lambda sandboxes: sandboxes.redirect(sandbox_id))


class LaunchedImages(FeatureOf[_T], contract.Images):
    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        return False
