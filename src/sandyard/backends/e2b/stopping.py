"""Stops a sandbox with E2B's pause of files alone, after which its resume is a cold boot.

What E2B does at a timeout is fixed at the create, and a stop can be asked for later. So every sandbox pauses at its
timeout, and its paused retention says whether the provider keeps the files for long.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from sandyard.backends.contract import Alive, BackendError, Ended, Stopping, failed
from sandyard.backends.e2b.api import CLOCK_SKEW, Remote
from sandyard.backends.e2b.service import E2bService, can_be_woken
from sandyard.backends.envd import guests
from sandyard.backends.hosted.calls import CallError, as_backend_error
from sandyard.concurrency import Tasks
from sandyard.model.plane import Instance
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory
from sandyard.model.units import MAX_DURATION

RETAIN_LABEL = "sandyard.retain"
SHORTEST_RETENTION = 3600  # the least that E2B accepts
LONGEST_RETENTION = int(MAX_DURATION)  # since `retain` can grow without the driver being told

_GUEST_TIMEOUT = 10


def state_of_paused(remote: Remote) -> Alive | Ended:
    """Describe a pause, which may be somebody's own or the timeout's. E2B gives its time as the sandbox's end."""
    if can_be_woken(remote):
        return Alive()
    now, retain = time.time(), (remote.metadata or {}).get(RETAIN_LABEL, "")
    paused_at = min(remote.ends or now, now)
    keep_until = paused_at + int(retain) if retain.isdecimal() else 0
    is_somebodys = remote.pause_mode == "full" or remote.ends > now + CLOCK_SKEW
    failure = Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message="it was paused at the provider")
    return Ended(paused_at, failure, keep_until, interrupted=True, or_deadline=not is_somebodys)


@dataclass
class E2bStopping(Stopping):
    _service: E2bService
    _tasks: Tasks
    _look: Callable[[str], Awaitable[Remote | None]]  # describes a sandbox, given Sandyard's ID for it
    _boot: Callable[[str, SandboxRequest, Instance], Awaitable[Instance]]

    async def _keep(self, remote: Remote) -> None:
        if (remote.paused_retention_seconds or LONGEST_RETENTION) < LONGEST_RETENTION:  # with none, it is kept for ever
            await self._service.set_retention(remote.id, LONGEST_RETENTION)

    async def _stop(self, remote: Remote | None) -> bool:
        if not remote:
            return False
        await self._keep(remote)
        if remote.state == "paused":
            return True
        with suppress(CallError, BackendError, TimeoutError):  # for a service that keeps memory all the same
            async with asyncio.timeout(_GUEST_TIMEOUT):
                await guests.end(await self._service.open_envd(remote), self._tasks)
        await self._service.pause(remote.id)
        if (remote := await self._service.describe(remote.id)) and remote.state != "paused":
            raise failed("the provider has not paused it")
        return bool(remote)

    async def stop(self, sandbox_id: str) -> bool:
        with as_backend_error():
            return await self._stop(await self._look(sandbox_id))

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        with as_backend_error():
            if not await self._stop(await self._service.describe(str(instance.handle["sandbox"]))):
                raise failed("the provider no longer has it")
        return await self._boot(sandbox_id, request, instance)

    async def keep_files(self, sandbox_id: str) -> None:
        with as_backend_error():
            if not (remote := await self._look(sandbox_id)):
                raise failed("the provider no longer has it")
            if not remote.pauses_at_timeout:
                raise failed("the provider does not confirm that it keeps its files at its timeout")
            await self._keep(remote)
