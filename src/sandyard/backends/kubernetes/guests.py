"""Holds the streams to pods' guests. Each goes through a helper, since a node logs a container's own output."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from sandyard.backends.attachment import Attachment
from sandyard.backends.contained import GUEST, guest_unreachable
from sandyard.backends.contract import BackendError, Ended, Pausing
from sandyard.backends.kubernetes import status
from sandyard.backends.kubernetes.api import LOOKING, Api
from sandyard.backends.kubernetes.pod import SANDBOX, name_of, named
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.errors import SandyardError
from sandyard.model.plane import Instance, PlaneLostError

STATUS_LAG = 3  # a node looks at its containers once a second
_JOIN_TIMEOUT = 15
_HEARTBEAT = 5
_MAX_SILENT_BEATS = 3


async def keep_alive(plane: GuestPlane, streams: Attachment) -> None:
    """Close a silent stream, which the API server keeps open long after its node has gone. Heartbeats are counted and
    not timed, so that a server that was held up blames no guest."""

    async def ping() -> None:
        with suppress(PlaneLostError, SandyardError):
            while True:
                await asyncio.sleep(_HEARTBEAT)
                await plane.ping()

    pinging, closing = asyncio.create_task(ping()), asyncio.create_task(plane.wait_closed())
    try:
        heard, beats = streams.received, 0
        while beats < _MAX_SILENT_BEATS and not (await asyncio.wait([closing], timeout=_HEARTBEAT))[0]:
            heard, beats = streams.received, beats + 1 if streams.received == heard else 0
    finally:
        plane.close()
        pinging.cancel()


class Guests(Pausing):
    def __init__(self, api: Api) -> None:
        self._api = api
        self._planes: dict[str, GuestPlane] = {}
        self._tasks = Tasks()

    def held(self, sandbox_id: str) -> GuestPlane | None:
        plane = self._planes.get(sandbox_id)
        return plane if plane and not plane.closed else None

    async def join(self, sandbox_id: str, timeout: float = _JOIN_TIMEOUT) -> GuestPlane:
        """Open a stream to the guest. Other servers' streams, live or dead, do not get in its way."""
        command = [GUEST, "--join"]
        streams = await self._api.execute("it could not be reached", name_of(sandbox_id), SANDBOX, command, timeout)
        try:
            async with asyncio.timeout(timeout):
                plane = await GuestPlane.open(streams, streams)
        except TimeoutError:
            raise guest_unreachable(f"it took over {timeout:g} seconds") from None
        except PlaneLostError as loss:
            raise guest_unreachable(streams.stderr.decode(errors="replace").strip()[:400] or loss) from loss
        self.drop(sandbox_id)
        self._planes[sandbox_id] = plane
        self._tasks.spawn(self._monitor(sandbox_id, plane, streams))
        return plane

    async def _monitor(self, sandbox_id: str, plane: GuestPlane, streams: Attachment) -> None:
        await keep_alive(plane, streams)
        if self._planes.get(sandbox_id) is plane:
            del self._planes[sandbox_id]

    async def end_of(self, sandbox_id: str) -> Ended | None:
        """Return how a sandbox whose guest does not answer has ended, if that shows soon."""
        with suppress(TimeoutError, BackendError):
            async with asyncio.timeout(STATUS_LAG):
                pod = await self._api.until("", "pods", named(sandbox_id), lambda pod: not pod or status.end_of(pod))
                return status.end_of(pod) if pod else None
        return None

    async def connect(self, sandbox_id: str) -> GuestPlane:
        """Connect to the guest. A pod can stay unready after its node is back, so an unready one is tried briefly."""
        if plane := self.held(sandbox_id):
            return plane
        if not (pod := await self._api.if_found(LOOKING, "GET", f"pods/{name_of(sandbox_id)}")):
            raise guest_unreachable("its pod is gone")
        is_lost = status.is_node_lost(pod)
        try:
            return await self.join(sandbox_id, STATUS_LAG if is_lost else _JOIN_TIMEOUT)
        except BackendError as error:
            if is_lost:
                node = pod["spec"]["nodeName"]
                raise guest_unreachable(f"the cluster has lost touch with its node {node}") from error
            await self.end_of(sandbox_id)  # so that `find` knows
            raise

    @asynccontextmanager
    async def of(self, sandbox_id: str) -> AsyncIterator[GuestPlane]:
        """Yield the guest. Calls on it need no timeout, since a stream that falls silent is closed."""
        try:
            yield await self.connect(sandbox_id)
        except PlaneLostError as loss:
            raise guest_unreachable(loss) from loss

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        async with self.of(sandbox_id) as plane:
            await plane.set_paused(paused)

    def drop(self, sandbox_id: str) -> None:
        if plane := self._planes.pop(sandbox_id, None):
            plane.close()

    async def close(self) -> None:
        await self._tasks.close()
