"""Attaches a sandbox that somebody else made at a provider with E2B's protocol."""

import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from sandyard.backends.contained import ID_LABEL, INSTALLATION_LABEL
from sandyard.backends.contract import failed, not_attachable
from sandyard.backends.e2b.api import CLOCK_SKEW, PROVIDER_ID, Remote
from sandyard.backends.e2b.control import DELETE_TIMEOUT, ControlPlane, check_lives_until
from sandyard.backends.envd.attaching import EnvdAttaching
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import CallError, as_backend_error, polls
from sandyard.concurrency import Tasks
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.plane import Instance, Resource
from sandyard.model.request import Network, SandboxRequest

_NO_TOKEN = "the provider gives its token only with a new timeout, and it has none that could be kept"


def _has_timeout(remote: Remote) -> bool:
    """One that runs with no end, or past it, may be meant to run for ever. Any timeout would shorten that."""
    return remote.ends > time.time()


class ProviderAttaching(EnvdAttaching):
    def __init__(
        self,
        control: ControlPlane,
        capabilities: Callable[[], Awaitable[Capabilities]],
        guest: Path,
        arch: str,
        tasks: Tasks,
    ) -> None:
        super().__init__(guest, arch, tasks)
        self._control = control
        self._capabilities = capabilities

    async def look_up(self, native_id: str) -> Resource | None:
        with as_backend_error():
            if not (re.fullmatch(PROVIDER_ID, native_id) and (remote := await self._control.describe(native_id))):
                return None
        if {INSTALLATION_LABEL, ID_LABEL} & (remote.metadata or {}).keys():
            raise not_attachable(native_id, "Sandyard made it; use it by its Sandyard ID")
        if remote.state != "running":
            raise not_attachable(native_id, f"it is {remote.state[:40]}; resume it at the provider first")
        with as_backend_error():
            if not _has_timeout(remote) and await self._lacks_token(remote):
                raise not_attachable(native_id, _NO_TOKEN)
        can = await self._capabilities()
        is_closed = Network.NONE in can.networks and remote.has_no_network
        network = Network.NONE if is_closed else Network.OPEN
        return Resource(id=remote.id, isolation=can.isolation, network=network, limits=remote.limits)

    async def _if_running(self, resource: Resource) -> Remote | None:
        remote = await self._control.describe(resource.id)
        return remote if remote and remote.state == "running" else None

    async def _lacks_token(self, remote: Remote) -> bool:
        """Return whether its envd needs a token that its description does not have."""
        if not remote.envd_access_token:
            try:
                await self._control.envd_of(remote).running([])
            except CallError as error:
                if error.status not in (401, 403):
                    raise
                return True
        return False

    async def _envd(self, resource: Resource) -> Envd | None:
        """Use `connect` only as a last resort, since it wakes a sandbox and may set its timeout."""
        if not (remote := await self._if_running(resource)):
            return None
        if not await self._lacks_token(remote):
            return self._control.envd_of(remote)
        if not (remote := await self._if_running(resource)):
            return None
        if not _has_timeout(remote):
            raise failed(_NO_TOKEN)
        return await self._control.open_envd(remote, remote.ends + CLOCK_SKEW)

    async def _keep_until(self, resource: Resource, deadline: float) -> None:
        if not (before := await self._if_running(resource)):
            raise failed(f"{resource.id} no longer runs at the provider")
        if not _has_timeout(before) or before.ends >= deadline:
            return
        after = await self._control.set_timeout(before.id, asked := max(deadline, before.ends + CLOCK_SKEW))
        if after.ends < before.ends:  # our clock is ahead of the provider's by what is missing
            await self._control.set_timeout(before.id, asked + asked - after.ends)
        else:
            check_lives_until(after, deadline, "ask for a shorter ttl")

    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        instance = await super().adopt(sandbox_id, resource, request)
        maximum = (await self._capabilities()).max_lifetime
        with as_backend_error():
            remote = await self._if_running(resource)
        if not (remote and remote.started and _has_timeout(remote) and maximum):
            return instance
        ends_by = max(remote.started + maximum, remote.ends, instance.expires_at)
        return instance.model_copy(update={"ends_by": ends_by})

    async def destroy(self, resource: Resource) -> None:
        with as_backend_error():
            await self._control.kill(resource.id)
            async for _ in polls(DELETE_TIMEOUT):
                if not await self._control.describe(resource.id):
                    return
        raise failed("the provider has accepted its deletion, and still has it")

    def assurances(self, resource: Resource) -> Assurances:
        return Assurances(
            boundary=f"the provider's sandbox {resource.id}, whose isolation is taken to be {resource.isolation}",
            reaping="its guest ends its commands, and the sandbox keeps its own timeout at the provider",
            risks=[
                "the guest is an ordinary process there, so its root can forge results, and outlast even the ttl",
                "the provider sees every command and file, and whoever has the account's key can enter it",
                "whoever made it chose its network, ports, mounts and secrets, and can change them",
            ],
        )
