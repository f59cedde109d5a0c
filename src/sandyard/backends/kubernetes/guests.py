"""The streams to the guests of pods. Each is a helper's: a node writes its containers' own output to its logs."""

import asyncio
from contextlib import suppress

from sandyard.backends.attachment import Attachment
from sandyard.backends.contained import GUEST, silent
from sandyard.backends.kubernetes.api import Api
from sandyard.backends.kubernetes.pod import SANDBOX, name_of
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.errors import SandyardError
from sandyard.model.plane import PlaneLostError

_BEAT = 5
_MOST_SILENT_BEATS = 3


async def _keep_in_touch(plane: GuestPlane, streams: Attachment) -> None:
    """The API server keeps a stream open long after its node has gone. Beats are counted, and not timed, so that a
    server that was held up blames no guest."""

    async def ping() -> None:
        with suppress(PlaneLostError, SandyardError):
            while True:
                await asyncio.sleep(_BEAT)
                await plane.ping()

    pinging, closing = asyncio.create_task(ping()), asyncio.create_task(plane.wait_closed())
    try:
        heard, beats = streams.received, 0
        while beats < _MOST_SILENT_BEATS and not (await asyncio.wait([closing], timeout=_BEAT))[0]:
            heard, beats = streams.received, beats + 1 if streams.received == heard else 0
    finally:
        plane.close()
        pinging.cancel()


class Guests:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._planes: dict[str, GuestPlane] = {}
        self._tasks = Tasks()

    def held(self, sandbox_id: str) -> GuestPlane | None:
        plane = self._planes.get(sandbox_id)
        return plane if plane and not plane.closed else None

    async def join(self, sandbox_id: str, patience: float) -> GuestPlane:
        """Other servers' streams, live or dead, are not in its way."""
        command = [GUEST, "--join"]
        streams = await self._api.execute("it could not be reached", name_of(sandbox_id), SANDBOX, command, patience)
        try:
            async with asyncio.timeout(patience):
                plane = await GuestPlane.open(streams, streams)
        except TimeoutError:
            raise silent(f"it took over {patience:g} seconds") from None
        except PlaneLostError as loss:
            raise silent(streams.stderr.decode(errors="replace").strip()[:400] or loss) from loss
        self.drop(sandbox_id)
        self._planes[sandbox_id] = plane
        self._tasks.spawn(self._mind(sandbox_id, plane, streams))
        return plane

    async def _mind(self, sandbox_id: str, plane: GuestPlane, streams: Attachment) -> None:
        await _keep_in_touch(plane, streams)
        if self._planes.get(sandbox_id) is plane:
            del self._planes[sandbox_id]

    def drop(self, sandbox_id: str) -> None:
        if plane := self._planes.pop(sandbox_id, None):
            plane.close()

    async def close(self) -> None:
        await self._tasks.close()
