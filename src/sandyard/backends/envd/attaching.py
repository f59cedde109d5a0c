"""Attaches a provider's sandbox: a guest runs there from a folder of its own, and exits at the sandbox's ttl."""

import asyncio
import time
from abc import abstractmethod
from pathlib import Path
from weakref import WeakValueDictionary

from sandyard.backends.contract import Alive, Attaching, Ended, failed
from sandyard.backends.envd import guests
from sandyard.backends.envd.client import Envd
from sandyard.backends.envd.transport import CALL_TIMEOUT
from sandyard.backends.hosted.calls import as_backend_error
from sandyard.concurrency import Tasks
from sandyard.model.plane import Instance, Resource
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory

_USUAL_USER, _USUAL_HOME = "user", "/home/user"


def _folder(sandbox_id: str) -> str:
    return f"{guests.FOLDER}-{sandbox_id}"


class EnvdAttaching(Attaching):
    """A provider's driver adds the calls to its control plane. They may raise `CallError`."""

    def __init__(self, guest: Path, arch: str, tasks: Tasks) -> None:
        self._guest = guest
        self._arch = arch
        self._tasks = tasks
        self._planes: WeakValueDictionary[str, guests.Plane] = WeakValueDictionary()

    @abstractmethod
    async def _envd(self, resource: Resource) -> Envd | None:
        """Return a client for its envd, or None if it no longer runs. Neither wake it nor shorten its life."""

    @abstractmethod
    async def _keep_until(self, resource: Resource, deadline: float) -> None:
        """Move the provider's own deadline, only if that is earlier."""

    async def _running(self, resource: Resource) -> Envd:
        if not (envd := await self._envd(resource)):
            raise failed(f"{resource.id} no longer runs at the provider")
        return envd

    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        lifetime = ["--lifetime", str(round((request.ttl + request.startup_timeout) * 1000))]
        has_user = ["/bin/sh", "-c", f"id {_USUAL_USER} && test -d {_USUAL_HOME}"]
        with as_backend_error():
            envd = await self._running(resource)
            env = await guests.install(envd, self._guest, self._arch, _folder(sandbox_id), lifetime)
            is_usual, _, _ = await envd.run_with_retries(has_user)
        instance = Instance(
            handle={"version": 1, "sandbox": resource.id},
            expires_at=time.time() + request.ttl,
            limits=resource.limits,
            env=envd.without_secrets(env),
            user=_USUAL_USER if is_usual else "root",
            workdir=_USUAL_HOME if is_usual else "/",
        )
        await self.extend(sandbox_id, resource, instance, instance.expires_at)
        return instance

    async def find(self, sandbox_id: str, resource: Resource) -> Alive | Ended | None:
        with as_backend_error():
            if not (envd := await self._envd(resource)):
                message = f"{resource.id} was paused or ended at the provider"
                return Ended(None, Failure(category=FailureCategory.INFRASTRUCTURE_ERROR, message=message))
            if await guests.is_running(envd, _folder(sandbox_id)):
                return Alive()
        return Ended(None, guests.NoGuestError().failure)

    async def connect(self, sandbox_id: str, resource: Resource, instance: Instance) -> guests.Plane:
        with as_backend_error():
            envd = await self._running(resource)
            await guests.close_other_connections(envd, _folder(sandbox_id))
            plane = self._planes[sandbox_id] = await guests.join(envd, self._tasks, None, _folder(sandbox_id))
        return plane

    async def extend(self, sandbox_id: str, resource: Resource, instance: Instance, deadline: float) -> None:
        with as_backend_error():
            await self._keep_until(resource, deadline)
        held = self._planes.get(sandbox_id)
        async with guests.using(held, lambda: self.connect(sandbox_id, resource, instance)) as plane:
            await asyncio.wait_for(plane.live_for(deadline - time.time()), CALL_TIMEOUT)

    async def release(self, sandbox_id: str, resource: Resource) -> None:
        with as_backend_error():
            if envd := await self._envd(resource):
                await guests.remove(envd, self._tasks, _folder(sandbox_id))
