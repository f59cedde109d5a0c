"""The control plane, through the SDK's client. Its own retries are off: `persist` knows which calls are safe."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import httpx
from e2b.api import AsyncApiClient
from e2b.api.client_async import get_api_client
from e2b.connection_config import ConnectionConfig
from pydantic import AwareDatetime, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from sandyard.backends.hosted.calls import CallError, key_for_call, persist, retry_after, scrubbed
from sandyard.model.base import Model

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Model)

PATIENCE = 60
ProviderId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,199}$")]  # it goes into paths and host names
_FINE = None, 0, "0", "0000"


class Remote(Model):
    """What a provider says of a sandbox. The SDK's own models demand fields that older services lack."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    id: ProviderId = Field(alias="sandboxID")
    state: str = "running"
    metadata: dict[str, str] | None = None
    started_at: AwareDatetime | None = None
    end_at: AwareDatetime | None = None
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    allow_internet_access: bool | None = None
    envd_version: Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9}){0,3}$")] | None = None
    envd_access_token: Annotated[str, Field(pattern=r"^[!-~]{0,4096}$")] | None = Field(default=None, repr=False)
    domain: Annotated[str, Field(pattern=r"^[A-Za-z0-9.:-]{0,255}$")] | None = None

    @property
    def ends(self) -> float:
        return self.end_at.timestamp() if self.end_at else 0


def settings(url: str, key: str, headers: Mapping[str, str], *, for_sandbox: bool = False) -> ConnectionConfig:
    """States all that the SDK would otherwise take from the E2B_ variables, which may lead to this very server."""
    return ConnectionConfig(
        api_url=url,
        sandbox_url=url,
        domain="unused.invalid",
        api_key=key,
        debug=False,
        http_version="2",
        retries=0,
        request_timeout=PATIENCE,
        headers=None if for_sandbox else dict(headers),
        extra_sandbox_headers=dict(headers) if for_sandbox else None,
    )


def read(kind: type[_M], data: object) -> _M:
    try:
        return kind.model_validate(data)
    except ValidationError as error:  # which would repeat the answer, with its tokens
        where = ".".join(map(str, error.errors()[0]["loc"]))[:80] or "body"
        raise CallError(f"the provider's answer has no usable {where}", in_doubt=True) from None


async def _check(response: httpx.Response) -> None:
    """Comes before the SDK's parsing, which fails on a gateway's error page. Bohrium also refuses under a 200."""
    status, said = response.status_code, {}
    with suppress(ValueError):
        said = body if isinstance(body := json.loads(await response.aread()), dict) else {}
    if status < 300 and said.get("code") in _FINE:
        return
    if status < 300 and said["code"] in range(400, 600):
        status = said["code"]
    key = response.request.headers["X-API-KEY"]
    words = scrubbed(said.get("message") or said.get("error") or response.text, key)
    raise CallError(
        f"the provider answered {status}: {words}",
        status,
        scrubbed(said.get("error_code") or said.get("code") or "", key),
        in_doubt=status in (408, 409) or not 300 <= status < 500,
        wait=retry_after(response.headers.get("Retry-After")) if status in (429, 503) else None,
    )


class Api:
    def __init__(self, url: str, variable: str, headers: Mapping[str, str]) -> None:
        self._url = url
        self._variable = variable
        self._headers = headers
        self._client: AsyncApiClient | None = None

    @property
    def key(self) -> str:
        return key_for_call(self._variable)

    async def once(self, send: Callable[[AsyncApiClient], Awaitable[_T]]) -> _T:
        if not self._client:
            self._client = get_api_client(settings(self._url, self.key, self._headers))
            self._client.get_async_httpx_client().event_hooks["response"].append(_check)
        try:
            return await send(self._client)
        except httpx.HTTPError as error:
            message = f"the provider did not answer: {scrubbed(str(error) or type(error).__name__, self.key)}"
            raise CallError(message, in_doubt=not isinstance(error, httpx.ConnectError)) from None
        except (ValueError, KeyError, TypeError) as error:
            message = f"the SDK cannot read the provider's answer ({type(error).__name__})"
            raise CallError(message, in_doubt=True) from None

    async def call(self, send: Callable[[AsyncApiClient], Awaitable[_T]]) -> _T:
        """For one that is safe to repeat."""
        return await persist(lambda: self.once(send), repeatable=True)

    async def get(self, path: str, **query: str | int) -> Any:
        async def send(client: AsyncApiClient) -> Any:
            return (await client.get_async_httpx_client().get(path, params=query)).json()

        return await self.call(send)
