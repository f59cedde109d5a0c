"""HTTP to the server. A request that gets no answer is sent again under the same request ID."""

import json
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel

from sandyard.client import private_server
from sandyard.client.endpoint import GATEWAY_STATUSES, RETRY_DELAYS, Endpoint, Query, error_in
from sandyard.model.base import Page, to_json
from sandyard.model.errors import ErrorCode, ErrorInfo, SandyardError, error_from

from . import runtime

_M = TypeVar("_M", bound=BaseModel)

# A stream is given as a function, so that it can be sent from the start again.
Content = bytes | Callable[[], AsyncIterable[bytes]]

# A Unix socket needs no TLS, and loading the usual certificates would take longer than making a sandbox.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class BrokenStreamError(Exception):
    """An answer stopped before its end."""


class AsyncTransport:
    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self.endpoint = endpoint
        self.timeout = timeout
        self._http: httpx2.AsyncClient | httpx2.AsyncHTTPTransport | None = None
        self._owner = os.getpid()

    @property
    def long_poll(self) -> float:
        """How long the server may wait before it answers."""
        return min(self.timeout / 2, 30)

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        if self._http is None or self._owner != os.getpid():  # a forked child must not share connections
            self._http, self._owner = self._connect(), os.getpid()
        if isinstance(self._http, httpx2.AsyncClient):
            return await self._http.send(request, stream=True)
        return await self._http.handle_async_request(request)

    def _connect(self) -> httpx2.AsyncClient | httpx2.AsyncHTTPTransport:
        """The socket needs none of a full client's proxies, cookies and redirects, which take time on every call."""
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=32, keepalive_expiry=30)
        if socket := self.endpoint.socket():
            return httpx2.AsyncHTTPTransport(uds=socket, verify=_NO_TLS, limits=limits, trust_env=False)
        return httpx2.AsyncClient(limits=limits)

    async def aclose(self) -> None:
        """Closes the connections. A later call opens new ones."""
        if http := self._http:
            self._http = None
            await http.aclose()

    async def _revive(self, request_id: str | None, *, sent: bool) -> None:
        """Starts the private server, if that is what this talks to and it is not there."""
        try:
            if self.endpoint.home:
                await runtime.in_thread(partial(private_server.ensure_running, self.endpoint.home))
        except SandyardError as error:
            if sent and request_id:
                raise self.endpoint.unreachable(error.message, request_id, sent=True) from error
            error.details["server_down"] = True
            raise

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        *,
        query: Query | None = None,
        body: object = None,
        content: Content | None = None,
        request_id: str | None = None,
        repeatable: bool = True,
        patient: bool = False,
        stream: bool = True,
        sent: bool = False,
    ) -> AsyncIterator[httpx2.Response]:
        """`patient` waits for the answer however long it takes. Without `repeatable`, content is sent only once.
        `sent` says that an earlier call may have delivered this request already."""
        headers = self.endpoint.headers | ({"Idempotency-Key": request_id} if request_id else {})
        if body is not None:
            content = to_json(body).encode()
            headers["Content-Type"] = "application/json"
        url = self.endpoint.url(path, query)
        timeout = httpx2.Timeout(self.timeout, read=None if patient else self.timeout).as_dict()
        cause = ""
        if self._http is None and self.endpoint.home and not self.endpoint.home.socket.exists():
            await self._revive(request_id, sent=sent)
        for delay in RETRY_DELAYS:
            if sent and not repeatable:
                break
            if delay:
                await runtime.sleep(delay)
            data = content() if callable(content) else content
            response = None
            try:
                request = httpx2.Request(method, url, headers=headers, content=data, extensions={"timeout": timeout})
                response = await self._send(request)
                if not (stream and response.is_success):
                    await response.aread()
            except httpx2.TransportError as error:
                if response:
                    await response.aclose()
                cause = str(error) or type(error).__name__
                if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                    await self._revive(request_id, sent=sent)
                else:
                    sent = True
                if isinstance(error, httpx2.TimeoutException):
                    break
                continue
            if response.is_success:
                try:
                    yield response
                except httpx2.TransportError as error:
                    raise BrokenStreamError(str(error) or type(error).__name__) from error
                finally:
                    with runtime.shielded():
                        await response.aclose()
                return
            if refusal := error_in(response.content):
                if refusal.subtype != "sandbox_unreachable" or delay == RETRY_DELAYS[-1] or not repeatable:
                    raise refusal
                continue
            sent, cause = True, f"HTTP {response.status_code}, and not from Sandyard"
            if response.status_code not in GATEWAY_STATUSES:
                break
        raise self.endpoint.unreachable(cause, request_id, sent=sent)

    async def call(self, model: type[_M], method: str, path: str, **options: Any) -> _M:
        async with self.open(method, path, stream=False, **options) as response:
            try:
                return model.model_validate(json.loads(response.content))
            except ValueError:
                message = f"the answer from {self.endpoint.base} is not Sandyard's; check SANDYARD_URL"
                raise SandyardError(ErrorCode.UNAVAILABLE, "bad_answer", message, effect="unknown") from None

    async def pages(self, model: type[_M], path: str, query: Query) -> list[_M]:
        items: list[_M] = []
        page = None
        while True:
            answer = await self.call(Page[model], "GET", path, query={**query, "page": page})  # type: ignore[valid-type]
            items += answer.items
            if not (page := answer.next_page):
                return items


async def json_lines(response: httpx2.Response) -> AsyncGenerator[dict[str, Any]]:
    """Raises the error that a line carries."""
    partial_line = b""
    async for data in response.aiter_raw():
        *lines, partial_line = (partial_line + data).split(b"\n")
        for line in map(json.loads, lines):
            if line["type"] == "error":
                raise error_from(ErrorInfo.model_validate(line["error"]))
            yield line
