"""The `local` driver."""

import asyncio
import errno
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TypeVar

from sandyard.backends.contract import BackendError, DataPlane, Driver, Ended, Installation
from sandyard.backends.local import checks, probe
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.sandboxes import Sandboxes
from sandyard.binaries import host_arch
from sandyard.model.base import Input
from sandyard.model.capabilities import Capabilities
from sandyard.model.plane import Instance
from sandyard.model.request import Cpus, Isolation, Memory, ProcessCount, SandboxRequest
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
        self._folder = installation.folder
        self._sandboxes = Sandboxes(installation.folder / "sandboxes")
        self._probing = asyncio.Lock()
        self._host: probe.Host | None = None
        self._capabilities: Capabilities | None = None

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        async with self._probing:
            # A host that did not work is tried again, since its owner may have just applied the remedy.
            if refresh or self._host is None or self._capabilities is None or not self._host.base.store.exists():
                self._capabilities = await self._probe()
            return self._capabilities

    async def _probe(self) -> Capabilities:
        bare = Capabilities(isolation=Isolation.CONTAINER, arch=host_arch())
        earlier = self._host
        if problem := checks.unfit_host(self._folder):
            return bare.model_copy(update={"checks": [problem]})
        try:
            self._host = host = await probe.probe(self._folder, self._sandboxes)
        except (LaunchError, OSError) as error:
            self._host = None
            return bare.model_copy(update={"checks": [checks.launch_failed(error)]})
        if earlier is None:
            in_use = self._sandboxes.stores_in_use() | {host.base.store}
            await asyncio.to_thread(probe.remove_unused_templates, self._folder, in_use)
        return bare.model_copy(update={"checks": checks.working(host.setup), "max_limits": host.most})

    async def create(self, sandbox_id: str, request: SandboxRequest) -> Instance:
        problem = (await self.capabilities()).problem
        if (host := self._host) is None:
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
        async with self._probing:  # a trial sandbox is its prober's to remove
            return self._sandboxes.names()

    async def close(self) -> None:
        await self._sandboxes.tasks.close()
