"""Whether a provider can be used: its key is there, and it accepts that."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from sandyard.backends.credentials import key_check
from sandyard.backends.hosted.calls import CallError
from sandyard.model.capabilities import Check

_PATIENCE = 20
_FAILURE_LASTS = 10


class Probe:
    """`ask` makes a call that costs nothing."""

    def __init__(self, variable: str, url: str, ask: Callable[[], Awaitable[Check]]) -> None:
        self._variable = variable
        self._url = url
        self._ask = ask
        self._turn = asyncio.Lock()
        self._found: tuple[float, Check] | None = None

    async def _reach(self) -> Check:
        remedy = "sandyard backends --refresh"
        try:
            return await asyncio.wait_for(self._ask(), _PATIENCE)
        except TimeoutError:
            detail = f"{self._url} did not answer within {_PATIENCE} seconds"
        except CallError as error:
            detail = f"{self._url}: {error}"
            if error.status in (401, 403):
                detail = f"the key in {self._variable} is not accepted at {detail}"
                remedy = f"export {self._variable}=YOUR_KEY && sandyard server stop"
        return Check(name="provider", ok=False, detail=detail, remedy=remedy)

    async def checks(self, *, refresh: bool) -> list[Check]:
        if not (key := key_check(self._variable)).ok:
            return [key]
        async with self._turn:
            found = self._found
            if refresh or not found or (not found[1].ok and time.monotonic() > found[0] + _FAILURE_LASTS):
                check = await self._reach()
                found = self._found = time.monotonic(), check
        return [key, found[1]]
