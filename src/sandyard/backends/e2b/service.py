"""Makes the calls that only E2B has, and finds out which of them a self-hosted one serves."""

import time
from dataclasses import dataclass

from e2b.api import AsyncApiClient

from sandyard.backends.contract import failed
from sandyard.backends.e2b.api import CLOCK_SKEW, NOT_SERVED, Api, Remote, post, read
from sandyard.backends.e2b.control import ControlPlane
from sandyard.backends.envd.client import Envd
from sandyard.backends.hosted.calls import CallError, only_reading
from sandyard.backends.statuses import suppress_status

_PAUSE_TIMEOUT = 300


@dataclass(frozen=True)
class Routes:
    is_current: bool  # it creates and connects under /v2, where a create takes an idempotency key and a size
    pauses_files_alone: bool
    has_snapshots: bool


def can_be_woken(remote: Remote) -> bool:
    """Return whether a paused sandbox has its processes, and time left in which to run them."""
    return remote.pause_mode == "full" and remote.ends > time.time() + CLOCK_SKEW


class E2bService(ControlPlane):
    def __init__(self, api: Api, sandbox_url: str | None) -> None:
        super().__init__(api, sandbox_url)
        self._routes: Routes | None = None

    async def _has_route(self, path: str) -> bool:
        """Send a body that no service can carry out. One that has the route, and reads its body, calls it malformed."""
        try:
            await self.api.call(post(path, []))
        except CallError as error:
            if error.status not in (400, 422, *NOT_SERVED):
                raise
            return error.status in (400, 422)
        raise CallError("it accepts a malformed request, so it is not E2B's API", in_doubt=False)

    async def _lists_snapshots(self) -> bool:
        with suppress_status(403, *NOT_SERVED):
            await self.api.get("/snapshots", limit=1)
            return True
        return False

    async def routes(self, *, refresh: bool = False) -> Routes:
        if refresh or not self._routes:
            with only_reading():
                is_current = await self._has_route("/v2/sandboxes")
                if not (is_current or await self._has_route("/sandboxes")):
                    raise CallError("it has no route that creates sandboxes; check this backend's url", in_doubt=False)
                # The pause had no body until it could leave memory out, which a start from a snapshot may need too.
                pauses = is_current or await self._has_route("/sandboxes/sandyardprobe/pause")
                self._routes = Routes(is_current, pauses, pauses and await self._lists_snapshots())
        return self._routes

    async def _connect_path(self, provider_id: str) -> str:
        prefix = "/v2" if (await self.routes()).is_current else ""
        return f"{prefix}/sandboxes/{provider_id}/connect"

    async def open_envd(self, remote: Remote, deadline: float = 0) -> Envd:
        if remote.state == "paused" and not can_be_woken(remote):  # `connect` would boot it, with no guest
            raise failed("it is paused at the provider")
        return await super().open_envd(remote, deadline)

    async def pause(self, provider_id: str) -> None:
        """End its processes, and keep its files."""
        with suppress_status(404, 409):  # it has gone, or is paused already; the caller looks
            await self.api.call(post(f"/sandboxes/{provider_id}/pause", {"memory": False}, timeout=_PAUSE_TIMEOUT))

    async def boot(self, provider_id: str, seconds: int) -> Envd:
        """Boot a paused sandbox from its files. A service may refuse to drop memory that it has, and restores it."""
        path = await self._connect_path(provider_id)
        with suppress_status(400):
            return self.envd_of(read(Remote, await self.api.call(post(path, {"timeout": seconds, "memory": False}))))
        return self.envd_of(read(Remote, await self.api.call(post(path, {"timeout": seconds}))))

    async def set_retention(self, provider_id: str, seconds: int) -> None:
        async def send(client: AsyncApiClient) -> None:
            path = f"/sandboxes/{provider_id}/paused-retention"
            await client.get_async_httpx_client().put(path, json={"pausedRetentionSeconds": seconds})

        await self.api.call(send)
