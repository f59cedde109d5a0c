"""Calls the control plane through the SDK's client, whose retries are off: only the caller knows what is safe."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

import httpx
from e2b.api import AsyncApiClient
from e2b.connection_config import ConnectionConfig
from e2b.sandbox_domains import is_supported_sandbox_domain
from pydantic import AwareDatetime, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from pyqwest.httpx import AsyncPyqwestTransport

from sandyard.backends.envd.transport import CALL_TIMEOUT, settings, transport_through
from sandyard.backends.hosted.calls import CallError, ProviderClient, retry_after, scrubbed, with_retries
from sandyard.model.base import Model
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB

_T = TypeVar("_T")
_M = TypeVar("_M", bound=Model)

CLOCK_SKEW = 10
NOT_SERVED = 404, 405, 501  # the answers of a service that lacks a route
PROVIDER_ID = r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,199}$"  # it goes into paths and host names
ProviderId = Annotated[str, Field(pattern=PROVIDER_ID)]
_FINE = None, 0, "0", "0000"

# OpenKruise Agents, whose metadata keys Bohrium takes, writes this word for a start that it has no record of.
_Start = Annotated[AwareDatetime | None, BeforeValidator(lambda value: None if value == "<unknown>" else value)]


class _Egress(Model):
    allow_out: list[str] | None = Field(default=None, alias="allowOut")


class _Lifecycle(Model):
    on_timeout: str | None = Field(default=None, alias="onTimeout")


class Remote(Model):
    """Holds what a provider says of a sandbox. The SDK's own models demand fields that older services lack."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)

    id: ProviderId = Field(alias="sandboxID")
    state: str = "running"
    metadata: dict[str, str] | None = None
    started_at: _Start = None
    end_at: AwareDatetime | None = None
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")
    allow_internet_access: bool | None = None
    network: _Egress | None = None
    lifecycle: _Lifecycle | None = None
    pause_mode: str | None = None
    paused_retention_seconds: int | None = None
    envd_version: Annotated[str, Field(pattern=r"^[0-9]{1,9}(\.[0-9]{1,9}){0,3}$")] | None = None
    envd_access_token: Annotated[str, Field(pattern=r"^[!-~]{0,4096}$")] | None = Field(default=None, repr=False)
    domain: Annotated[str, Field(pattern=r"^[A-Za-z0-9.:-]{0,255}$")] | None = None

    @property
    def started(self) -> float | None:
        return self.started_at.timestamp() if self.started_at else None

    @property
    def ends(self) -> float:
        return self.end_at.timestamp() if self.end_at else 0

    @property
    def has_no_network(self) -> bool:
        return self.allow_internet_access is False and not (self.network and self.network.allow_out)

    @property
    def pauses_at_timeout(self) -> bool:
        return bool(self.lifecycle and self.lifecycle.on_timeout == "pause")

    @property
    def limits(self) -> Limits:
        return Limits(cpus=self.cpu_count or None, memory=(self.memory_mb or 0) * MIB or None)


def address_of(remote: Remote, api_url: str) -> str:
    """Return envd's address by the SDK's rule, but never at E2B's domain for somebody else's service."""
    host = urlsplit(api_url).netloc
    if not (domain := remote.domain or (host.startswith("api.") and host.removeprefix("api."))):
        return api_url
    name = "sandbox" if is_supported_sandbox_domain(domain) else f"{ConnectionConfig.envd_port}-{remote.id}"
    return f"https://{name}.{domain}"


def read(kind: type[_M], data: object) -> _M:
    try:
        return kind.model_validate(data)
    except ValidationError as error:  # which would repeat the answer, with its tokens
        where = ".".join(map(str, error.errors()[0]["loc"]))[:80] or "body"
        raise CallError(f"the provider's answer has no usable {where}", in_doubt=True) from None


async def _check(response: httpx.Response) -> None:
    """Raise for a refusal before the SDK parses it and fails on an error page. Bohrium also refuses under a 200."""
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
        in_doubt=status in (408, 409) or not (300 <= status < 500 or status == 501),
        wait=retry_after(response.headers.get("Retry-After")) if status in (429, 503) else None,
    )


def post(
    path: str, body: object, headers: Mapping[str, str] | None = None, timeout: float = CALL_TIMEOUT
) -> Callable[[AsyncApiClient], Awaitable[object]]:
    """Return a call that gives plain JSON, since its answer need not have all that the SDK's models demand."""

    async def send(client: AsyncApiClient) -> object:
        answer = await client.get_async_httpx_client().post(path, json=body, headers=headers, timeout=timeout)
        return None if answer.status_code == 204 else answer.json()

    return send


class Api(ProviderClient):
    def __init__(self, url: str, variable: str, headers: Mapping[str, str]) -> None:
        super().__init__("the provider", url, variable)
        self._headers = headers
        self._client: AsyncApiClient | None = None

    async def once(self, send: Callable[[AsyncApiClient], Awaitable[_T]]) -> _T:
        proxy = self.proxy
        if not self._client:
            transport = AsyncPyqwestTransport(transport_through(proxy))
            self._client = AsyncApiClient(settings(self.url, self.key, self._headers), transport=transport)
            self._client.get_async_httpx_client().event_hooks["response"].append(_check)
        try:
            return await send(self._client)
        except httpx.HTTPError as error:
            raise self._no_answer(error, proxy, unsent=isinstance(error, httpx.ConnectError)) from None
        except (ValueError, KeyError, TypeError) as error:
            message = f"the SDK cannot read the provider's answer ({type(error).__name__})"
            raise CallError(message, in_doubt=True) from None

    async def call(self, send: Callable[[AsyncApiClient], Awaitable[_T]]) -> _T:
        """Make a call that is safe to repeat, with retries."""
        return await with_retries(lambda: self.once(send), repeatable=True)

    async def get(self, path: str, **query: str | int) -> Any:
        async def send(client: AsyncApiClient) -> Any:
            return (await client.get_async_httpx_client().get(path, params=query)).json()

        return await self.call(send)
