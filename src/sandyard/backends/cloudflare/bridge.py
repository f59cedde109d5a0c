"""Calls to the bridge Worker."""

import json
from typing import TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from sandyard.backends.hosted.calls import CallError, key_for_call, persist, retry_after, scrubbed
from sandyard.model.errors import ErrorCode, SandyardError

_M = TypeVar("_M", bound=BaseModel)
_MOST_ANSWER = 64 << 20


class Nothing(BaseModel):
    pass


class _Refusal(BaseModel):
    code: str = ""
    message: str = "it gave no reason, and may not be Sandyard's bridge"
    path: str | None = None


class FileCallError(CallError):
    """`code` is an errno's name."""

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


class Bridge:
    def __init__(self, url: str, variable: str, mark: str) -> None:
        self._url = f"{url}/v1/{mark}"
        self._variable = variable
        self._client: httpx2.AsyncClient | None = None

    async def _attempt(self, path: str, content: bytes, kind: type[_M]) -> _M:
        key = key_for_call(self._variable)
        # Each running command holds a connection. A proxy must not see a key that is sent in the clear.
        self._client = self._client or httpx2.AsyncClient(
            timeout=httpx2.Timeout(60, connect=10),
            limits=httpx2.Limits(max_connections=None),
            trust_env=self._url.startswith("https"),
        )
        headers, data = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}, bytearray()
        try:
            async with self._client.stream("POST", f"{self._url}/{path}", content=content, headers=headers) as response:
                async for piece in response.aiter_bytes():
                    data += piece
                    if len(data) > _MOST_ANSWER:
                        raise CallError("the Worker's answer is longer than 64 MiB", in_doubt=True)
        except httpx2.HTTPError as error:
            unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            why = scrubbed(error, key) or type(error).__name__
            raise CallError(f"the Worker did not answer: {why}", in_doubt=not unsent) from None
        if response.status_code != 200:
            raise _explain(response, bytes(data), key)
        try:
            return kind.model_validate_json(data)
        except ValidationError:
            raise CallError("its answer is not that of Sandyard's bridge Worker", in_doubt=True) from None

    async def call(self, kind: type[_M], path: str, /, *, repeatable: bool = True, **body: object) -> _M:
        content = _encode(body)
        return await persist(lambda: self._attempt(path, content, kind), repeatable=repeatable)

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
