"""The part of the contract that is the same for every sandbox that a launcher on this host runs."""

import asyncio
import errno
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from functools import cache
from pathlib import Path

from sandyard.backends.contract import Alive, BackendError, DataPlane, Driver, Ended
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.sandboxes import Sandboxes
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.sandbox import FailureCategory

TRIAL = "trial-"  # how the name of a probe's sandbox starts
_SHORTAGES = {errno.ENOSPC, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.EUSERS, errno.EDQUOT}
_PATIENCE = 120  # seconds; removing millions of files takes a while


@asynccontextmanager
async def translated(doing: str, patience: float | None = _PATIENCE) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(patience):
            yield
    except TimeoutError:
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, f"{doing}: the launcher does not answer") from None
    except PlaneLostError as loss:
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, f"{doing}: {loss}") from loss
    except (LaunchError, OSError) as error:
        short = error.errno in _SHORTAGES
        category = FailureCategory.CAPACITY_UNAVAILABLE if short else FailureCategory.INFRASTRUCTURE_ERROR
        native = errno.errorcode.get(error.errno or 0)
        raise BackendError(category, f"{doing}: {error}", {"errno": native, "error": str(error)}) from error


@cache
def this_machine() -> str | None:
    """Its ID is hashed, as systemd asks."""
    with suppress(OSError):
        if known := Path("/etc/machine-id").read_bytes().strip():
            return hashlib.sha256(b"sandyard" + known).hexdigest()[:16]
    return None


class LaunchedDriver(Driver):
    late_create = 0  # a sandbox's folder is there before its launcher is

    sandboxes: Sandboxes

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        async with translated("it could not be looked up"):
            return await self.sandboxes.find(sandbox_id)

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        async with translated("it could not be reached"):
            return await self.sandboxes.connect(sandbox_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        async with translated("it could not be extended"):
            if not await self.sandboxes.extend(sandbox_id, deadline):
                raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, "it has already ended")

    async def stop(self, sandbox_id: str) -> bool:
        async with translated("it could not be stopped", patience=600):  # the whole disk is synced
            return await self.sandboxes.stop(sandbox_id)

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        async with translated("it could not be reached", patience=30):
            with closing(await self.sandboxes.connect(sandbox_id)) as plane:
                await plane.set_paused(paused)

    async def host(self) -> str | None:
        return this_machine()

    async def delete(self, sandbox_id: str) -> bool:
        async with translated("it could not be removed"):
            return await self.sandboxes.remove(sandbox_id)

    async def owned(self) -> list[str]:
        return self.sandboxes.names()

    async def _owned_but_trials(self, probing: asyncio.Lock) -> list[str]:
        async with probing:  # so any trial is one that a dead server left
            for name in self.sandboxes.names():
                if name.startswith(TRIAL):
                    await self.delete(name)
            return self.sandboxes.names()

    async def close(self) -> None:
        await self.sandboxes.tasks.close()
