"""The `local` driver."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

from sandyard.backends.contract import BackendError, DataPlane, Driver, Ended, Installation
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.probe import machine_at
from sandyard.model.base import Input
from sandyard.model.capabilities import Capabilities
from sandyard.model.plane import Instance
from sandyard.model.request import Cpus, Memory, ProcessCount, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.units import GIB

_N = TypeVar("_N", int, float)
_SHORTAGES = {errno.ENOSPC, errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.EUSERS, errno.EDQUOT}
_PATIENCE = 120  # seconds; removing millions of files takes a while


class LocalOptions(Input):
    default_cpus: Cpus = 2.0
    default_memory: Memory = 2 * GIB
    default_max_processes: ProcessCount = 1024


def _within(wanted: _N, most: _N | None) -> _N | None:
    return None if most is None else min(wanted, most)


@asynccontextmanager
async def _translated(doing: str) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_PATIENCE):
            yield
    except TimeoutError:
        raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, f"{doing}: the launcher does not answer") from None
    except (LaunchError, OSError) as error:
        short = error.errno in _SHORTAGES
        category = FailureCategory.CAPACITY_UNAVAILABLE if short else FailureCategory.INFRASTRUCTURE_ERROR
        native = errno.errorcode.get(error.errno or 0)
        raise BackendError(category, f"{doing}: {error}", {"errno": native, "error": str(error)}) from error


class LocalDriver(Driver):
    Options = LocalOptions

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, LocalOptions)
        self._options = options
        self._machine = machine_at(installation.folder)
        self._sandboxes = self._machine.sandboxes

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return await self._machine.capabilities(refresh=refresh)

    async def create(self, sandbox_id: str, request: SandboxRequest) -> Instance:
        problem = (await self.capabilities()).problem
        if (host := self._machine.host) is None:
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, problem.detail if problem else "not probed")
        if isinstance(found := await self.find(sandbox_id), Instance):
            return found
        if found:
            await self.delete(sandbox_id)
        processes = request.max_processes or self._options.default_max_processes
        limits = Limits(
            cpus=_within(request.cpus or self._options.default_cpus, host.most.cpus),
            memory=_within(request.memory or self._options.default_memory, host.most.memory),
            max_processes=_within(processes, host.most.max_processes),
        )
        blueprint = replace(
            host.blueprint(sandbox_id, self._sandboxes, limits),
            process_rlimit=None if limits.max_processes else processes,
            startup_timeout=request.startup_timeout,
            ttl=request.ttl,
        )
        async with _translated("it did not start"):
            return await self._sandboxes.start(blueprint)

    async def find(self, sandbox_id: str) -> Instance | Ended | None:
        async with _translated("it could not be looked up"):
            return await self._sandboxes.find(sandbox_id)

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        async with _translated("it could not be reached"):
            return await self._sandboxes.connect(sandbox_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> float:
        async with _translated("it could not be extended"):
            if (extended := await self._sandboxes.extend(sandbox_id, deadline)) is None:
                raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, "it has already ended")
        return extended

    async def delete(self, sandbox_id: str) -> None:
        async with _translated("it could not be removed"):
            await self._sandboxes.remove(sandbox_id)

    async def owned(self) -> list[str]:
        async with self._machine.probing:  # a trial sandbox is its prober's to remove
            return self._sandboxes.names()

    async def close(self) -> None:
        await self._sandboxes.tasks.close()
