"""Holds the base of every hosted provider's driver, which checks that its key is set and accepted."""

import asyncio
import time
from abc import abstractmethod

from sandyard.backends.contained import ID_LABEL, INSTALLATION_LABEL
from sandyard.backends.contract import Driver, Installation
from sandyard.backends.credentials import key_check
from sandyard.backends.hosted.calls import CallError
from sandyard.model.capabilities import Check

_TIMEOUT = 20
_FAILURE_TTL = 10


class HostedDriver(Driver):
    host_bound = False
    billable = True

    def __init__(self, installation: Installation, url: str, variable: str) -> None:
        self._installation_id = installation.mark
        self._url = url
        self._variable = variable
        self._probing = asyncio.Lock()
        self._probed: tuple[float, Check] | None = None

    def _labels(self, sandbox_id: str | None = None) -> dict[str, str]:
        return {INSTALLATION_LABEL: self._installation_id} | ({ID_LABEL: sandbox_id} if sandbox_id else {})

    @abstractmethod
    async def _reach(self) -> Check:
        """Make a call that costs nothing."""

    async def _probe(self) -> Check:
        remedy = "sandyard backends --refresh"
        try:
            return await asyncio.wait_for(self._reach(), _TIMEOUT)
        except TimeoutError:
            detail = f"{self._url} did not answer within {_TIMEOUT} seconds"
        except CallError as error:
            detail = f"{self._url}: {error}"
            if error.status in (401, 403):
                detail = f"the key in {self._variable} is not accepted at {detail}"
                remedy = f"export {self._variable}=YOUR_KEY && sandyard server stop"
        return Check(name="provider", ok=False, detail=detail, remedy=remedy)

    async def _checks(self, *, refresh: bool) -> list[Check]:
        if not (key := key_check(self._variable)).ok:
            return [key]
        async with self._probing:
            found = self._probed
            if refresh or not found or (not found[1].ok and time.monotonic() > found[0] + _FAILURE_TTL):
                check = await self._probe()
                found = self._probed = time.monotonic(), check
        return [key, found[1]]
