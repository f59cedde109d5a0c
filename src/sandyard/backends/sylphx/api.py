"""Calls Sylphx's API, which has no SDK for Python, and says whether a failed call may have had an effect."""

import secrets
import time
import uuid
from collections.abc import Mapping
from typing import TypeVar

import httpx2
from pydantic import ValidationError

from sandyard.backends.hosted.calls import CallError, ProviderClient, retry_after, scrubbed, with_retries
from sandyard.backends.sylphx.messages import Message, Problem
from sandyard.outbound import socks_errors

_M = TypeVar("_M", bound=Message)

FULL = "NO_CAPACITY", "PLAN_LIMIT_REACHED", "SPEND_LIMIT_REACHED"


def _idempotency_key() -> str:
    """Return a UUID of version 7, as Sylphx's own clients send."""
    milliseconds = time.time_ns() // 1_000_000
    return str(
        uuid.UUID(int=milliseconds << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62))
    )


def _explain(response: httpx2.Response, key: str) -> CallError:
    try:
        said = Problem.model_validate_json(response.content)
    except ValidationError:
        said = Problem()
    status, code = response.status_code, scrubbed(said.code, key)
    message = f"Sylphx answered {status} {code}".rstrip() + f": {scrubbed(said.detail or response.text, key)}"
    wait = retry_after(response.headers.get("Retry-After")) or said.retry_after_ms / 1000
    if code == "IDEMPOTENCY_IN_PROGRESS":  # an earlier try has arrived, whatever this one did
        return CallError(message, status, code, in_doubt=True, wait=wait or 1)
    if code in FULL:  # waiting is for the server's queue, which can also choose another backend
        return CallError(message, status, code, in_doubt=said.effect not in ("", "none"))
    in_doubt = said.effect != "none" if said.effect else status == 408 or not 300 <= status < 500
    if said.retryable and not in_doubt and status != 429:
        wait = wait or 1
    return CallError(message, status, code, in_doubt=in_doubt, wait=wait if said.retryable or status == 429 else None)


class Api(ProviderClient):
    def __init__(self, url: str, variable: str) -> None:
        super().__init__("Sylphx", url, variable)
        self._client: httpx2.AsyncClient | None = None

    async def _attempt(
        self, kind: type[_M], path: str, query: Mapping[str, str], body: object, headers: Mapping[str, str]
    ) -> _M:
        key, proxy = self.key, self.proxy
        self._client = self._client or httpx2.AsyncClient(
            timeout=httpx2.Timeout(60, connect=10),
            transport=httpx2.AsyncHTTPTransport(proxy=proxy, trust_env=self.url.startswith("https")),
        )
        headers = {"Authorization": f"Bearer {key}", "Accept": "application/json", **headers}
        try:
            with socks_errors():
                response = await self._client.request(
                    "GET" if body is None else "POST", f"{self.url}/v1/{path}", params=query, json=body, headers=headers
                )
        except httpx2.HTTPError as error:
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            raise self._no_answer(error, proxy, unsent=unsent) from None
        if not response.is_success:
            raise _explain(response, key)
        try:
            return kind.model_validate_json(response.content)
        except ValidationError as error:  # whose text would repeat the answer, with its token
            where = scrubbed(".".join(map(str, error.errors()[0]["loc"])), key) or "body"
            raise CallError(f"Sylphx's answer has no usable {where}", in_doubt=True) from None

    async def get(self, kind: type[_M], path: str, **query: str) -> _M:
        return await with_retries(lambda: self._attempt(kind, path, query, None, {}), repeatable=True)

    async def post(self, kind: type[_M], path: str, body: Mapping[str, object], **query: str) -> _M:
        """Make a change once, however often it has to be sent."""
        headers = {"Idempotency-Key": _idempotency_key()}
        return await with_retries(lambda: self._attempt(kind, path, query, body, headers), repeatable=True)

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
