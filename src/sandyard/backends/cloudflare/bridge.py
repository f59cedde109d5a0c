"""Makes calls to the bridge Worker."""

import json
from contextlib import aclosing
from typing import TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from sandyard.backends.hosted.calls import CallError, ProviderClient, retry_after, scrubbed, with_retries
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.outbound import socks_errors

_M = TypeVar("_M", bound=BaseModel)
_MAX_ANSWER = 64 << 20


class Nothing(BaseModel):
    pass


class _Refusal(BaseModel):
    code: str = ""
    message: str = "it gave no reason, and may not be Sandyard's bridge"
    path: str | None = None


class FileCallError(CallError):
    """A file call failed, and `code` is the errno's name."""

    path = ""


def _encode(body: dict[str, object]) -> bytes:
    try:
        return json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        message = "an isolate's names, arguments and variables must be valid UTF-8; ask for isolation container"
        raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", message) from None


def _explain(response: httpx2.Response, data: bytes, key: str) -> CallError:
    try:
        said = _Refusal.model_validate_json(data)
    except ValidationError:
        said = _Refusal()
    status, code = response.status_code, scrubbed(said.code, key)
    message = f"the Worker answered {status}: {scrubbed(said.message, key)}"
    if said.path is not None:
        error = FileCallError(message, status, code, in_doubt=False)
        error.path = said.path
        return error
    wait = retry_after(response.headers.get("Retry-After"))
    return CallError(message, status, code, in_doubt=not 400 <= status < 500 or status == 408, wait=wait)


class Bridge(ProviderClient):
    def __init__(self, url: str, variable: str, installation_id: str) -> None:
        super().__init__("the Worker", f"{url}/v1/{installation_id}", variable)
        self._client: httpx2.AsyncClient | None = None

    async def _attempt(self, path: str, content: bytes, kind: type[_M]) -> _M:
        key, proxy = self.key, self.proxy
        # Each running command holds a connection.
        self._client = self._client or httpx2.AsyncClient(
            timeout=httpx2.Timeout(60, connect=10),
            transport=httpx2.AsyncHTTPTransport(
                limits=httpx2.Limits(max_connections=None), proxy=proxy, trust_env=self.url.startswith("https")
            ),
        )
        headers, data = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}, bytearray()
        try:
            request = self._client.build_request("POST", f"{self.url}/{path}", content=content, headers=headers)
            with socks_errors():
                response = await self._client.send(request, stream=True)
            async with aclosing(response):
                async for piece in response.aiter_bytes():
                    data += piece
                    if len(data) > _MAX_ANSWER:
                        raise CallError("the Worker's answer is longer than 64 MiB", in_doubt=True)
        except httpx2.HTTPError as error:
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
            raise self._no_answer(error, proxy, unsent=unsent) from None
        if response.status_code != 200:
            raise _explain(response, bytes(data), key)
        try:
            return kind.model_validate_json(data)
        except ValidationError:
            raise CallError("its answer is not that of Sandyard's bridge Worker", in_doubt=True) from None

    async def call(self, kind: type[_M], path: str, /, *, repeatable: bool = True, **body: object) -> _M:
        content = _encode(body)
        return await with_retries(lambda: self._attempt(path, content, kind), repeatable=repeatable)

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
