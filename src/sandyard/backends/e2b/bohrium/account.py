"""Makes the REST calls that Bohrium has beside E2B's protocol, and reads the account's quota."""

from typing import Any

from e2b.api import AsyncApiClient

from sandyard.backends.e2b.api import Api, read
from sandyard.backends.hosted.calls import CallError, with_retries
from sandyard.model.base import Model

REST = "/openapi/launching/v2/bohr_sandbox"
WORK = f"{REST}_work"


class Slots(Model):
    limit: int
    used: int = 0

    @property
    def full(self) -> bool:
        return 0 < self.limit <= self.used


class _Allowance(Model):
    limit: int | None = None


class Quota(Model):
    running_sandboxes: Slots
    templates: Slots | None = None
    max_extra_ephemeral_storage_gb: _Allowance | None = None

    @property
    def extra_gib(self) -> int:
        """Return how much a disk may have beyond the usual size."""
        allowance = self.max_extra_ephemeral_storage_gb
        return max(allowance.limit or 0, 0) if allowance else 0

    @property
    def occupancy(self) -> str:
        slots = self.running_sandboxes
        maximum = f" of {slots.limit}" if slots.limit > 0 else ""
        return f"the account has {slots.used}{maximum} sandboxes running or hibernating"


def is_transient(error: CallError) -> bool:
    """Return whether a read may work later. A refusal under a 200 is Bohrium's own verdict, and not a gateway's."""
    return error.status is None or error.status in (408, 429) or error.status >= 500


def _data(answer: object) -> Any:
    return answer.get("data") if isinstance(answer, dict) else answer


class Account:
    """Its methods raise `CallError`."""

    def __init__(self, api: Api, url: str) -> None:
        self._api = api
        self._url = url
        self.last_quota: Quota | None = None

    async def get(self, path: str, **query: str | int) -> Any:
        return _data(await self._api.get(self._url + path, **query))

    async def text(self, path: str) -> str:
        async def send(client: AsyncApiClient) -> str:
            return (await client.get_async_httpx_client().get(self._url + path)).text

        return self.without_key(await self._api.once(send))

    async def change(self, method: str, path: str, body: object = None, *, repeatable: bool) -> Any:
        async def send(client: AsyncApiClient) -> Any:
            answer = await client.get_async_httpx_client().request(method, self._url + path, json=body)
            return _data(answer.json()) if answer.content else None

        return await with_retries(lambda: self._api.once(send), repeatable=repeatable)

    async def quota(self) -> Quota:
        self.last_quota = read(Quota, await self.get(f"{REST}/quota/me"))
        return self.last_quota

    def without_key(self, text: str) -> str:
        return text.replace(self._api.key, "[the key]")
