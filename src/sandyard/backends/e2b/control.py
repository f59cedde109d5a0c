"""Makes the calls about one sandbox that every provider with E2B's protocol has."""

import math
import time

from e2b.api import AsyncApiClient
from e2b.api.client.api.sandboxes import delete_sandboxes_sandbox_id, post_sandboxes_sandbox_id_timeout
from e2b.api.client.models import SandboxTimeoutRequest

from sandyard.backends.contract import failed
from sandyard.backends.e2b.api import CLOCK_SKEW, Api, Remote, address_of, post, read
from sandyard.backends.envd.client import Envd
from sandyard.backends.statuses import suppress_status
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import format_duration

DELETE_TIMEOUT = 20


def _seconds_until(deadline: float) -> int:
    """Return a duration, since the provider's clock may differ from ours. To Bohrium, 0 would mean for ever."""
    return max(math.ceil(deadline - time.time()), 1)


def check_lives_until(remote: Remote, deadline: float, advice: str) -> None:
    """Check a timeout that was read back, since a plan's limit shortens it with no error."""
    if remote.ends < deadline - CLOCK_SKEW:
        left = format_duration(max(int(remote.ends - time.time()), 0))
        raise failed(f"the provider keeps it for only {left} more; {advice}", FailureCategory.POLICY_DENIED)


class ControlPlane:
    """Its methods take the provider's own IDs, and raise `CallError` if a call fails."""

    def __init__(self, api: Api, sandbox_url: str | None) -> None:
        self.api = api
        self._sandbox_url = sandbox_url

    async def _connect_path(self, provider_id: str) -> str:
        return f"/sandboxes/{provider_id}/connect"

    async def describe(self, provider_id: str) -> Remote | None:
        with suppress_status(404):
            return read(Remote, await self.api.get(f"/sandboxes/{provider_id}"))
        return None

    async def require(self, provider_id: str) -> Remote:
        if not (remote := await self.describe(provider_id)):
            raise failed("the provider no longer has it")
        return remote

    def envd_of(self, remote: Remote) -> Envd:
        url = self._sandbox_url or address_of(remote, self.api.url)
        return Envd(url, remote.id, remote.envd_access_token, remote.envd_version, self.api.key)

    async def open_envd(self, remote: Remote, deadline: float = 0) -> Envd:
        """Make a client for the sandbox's envd. The protocol's `connect` gives its token and wakes it, and is asked for
        no less time than is left, since a service may take that as the new timeout."""
        if not (remote.envd_access_token and remote.envd_version and remote.state == "running"):
            path, ends = await self._connect_path(remote.id), max(remote.ends, deadline)

            async def connect(client: AsyncApiClient) -> object:
                return await post(path, {"timeout": _seconds_until(ends)})(client)

            remote = read(Remote, await self.api.call(connect))
        return self.envd_of(remote)

    async def set_timeout(self, provider_id: str, deadline: float) -> Remote:
        """Set the timeout, and return the sandbox as it is afterwards."""
        await self.api.call(
            lambda client: post_sandboxes_sandbox_id_timeout.asyncio_detailed(
                provider_id, client=client, body=SandboxTimeoutRequest(timeout=_seconds_until(deadline))
            )
        )
        return await self.require(provider_id)

    async def kill(self, provider_id: str) -> None:
        with suppress_status(404):  # which follows a try whose answer was lost
            await self.api.call(lambda api: delete_sandboxes_sandbox_id.asyncio_detailed(provider_id, client=api))
