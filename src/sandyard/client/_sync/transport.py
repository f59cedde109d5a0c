# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""Sends requests to the server. A request that gets no response is sent again under the same request ID."""

from __future__ import annotations

import json
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from sandyard.client.endpoint import (
    DEFAULT_TIMEOUT,
    GATEWAY_STATUSES,
    RETRY_DELAYS,
    TRANSIENT_SUBTYPES,
    Endpoint,
    Query,
    error_in,
    is_before_replay,
    request_id_or_new,
)
from sandyard.client.framing import JsonLines
from sandyard.client.http import BrokenStreamError, Json, NoConnectionError, RequestHead, encode_json
from sandyard.client.lazy import base, errors

from . import runtime
from .socket_client import SocketClient, SocketResponse

if TYPE_CHECKING:
    from .url_client import UrlClient, UrlResponse

    Response = SocketResponse | UrlResponse
    _M = TypeVar("_M", bound=base.Model)
    _T = TypeVar("_T")

# A stream is given as a function, so that it can be sent from the start again.
Content = bytes | Callable[[], Iterator[bytes]]


def _http_client_for(endpoint: Endpoint) -> SocketClient | UrlClient:
    if endpoint.home:
        return SocketClient(endpoint.home.socket)
    from .url_client import UrlClient

    return UrlClient(endpoint.base)


def _whole(response: Response) -> bytes:
    with runtime.closing(response):
        return b"".join([piece for piece in response.pieces()])


class Transport:
    def __init__(
        self, endpoint: Endpoint | None = None, timeout: float = DEFAULT_TIMEOUT, *, starts_server: bool = True
    ) -> None:
        self.endpoint = endpoint or Endpoint(None, None, None)
        self._starts_server = starts_server
        self.timeout = timeout
        self._http = _http_client_for(self.endpoint)
        self._home_checked = False

    @property
    def long_poll(self) -> float:
        """The number of seconds for which a long poll may ask the server to wait."""
        return min(self.timeout / 2, 30)

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        self._http.close()

    def _start_private_server(self, request_id: str | None, *, sent: bool) -> None:
        """Start the private server, if this transport talks to one and it is not running."""
        from sandyard.client import private_server

        try:
            if self.endpoint.home and self._starts_server:
                runtime.in_thread(private_server.ensure_running, self.endpoint.home)
        except errors.SandyardError as error:
            if sent and request_id:
                raise self.endpoint.unreachable(error.message, request_id, sent=True) from error
            error.details["server_down"] = True
            raise

    def _exchange(
        self,
        method: str,
        path: str,
        *,
        stream: bool,
        query: Query | None = None,
        body: object = None,
        content: Content = b"",
        request_id: str | None = None,
        repeatable: bool = True,
        no_timeout: bool = False,
        sent: bool = False,
        headers: Mapping[str, str] = {},
    ) -> tuple[Response, bytes]:
        """Send a request, with retries. Return the successful response and, unless it is a `stream`, its body.

        `no_timeout` waits for the response however long it takes. Without `repeatable`, the content is sent only once.
        `sent` says that an earlier call may have delivered this request already.
        """
        if self.endpoint.home and not self._home_checked:
            self.endpoint.home.create()  # never talk to a socket that another user has put there
            self._home_checked = True
        headers = self.endpoint.headers | dict(headers) | ({"Idempotency-Key": request_id} if request_id else {})
        if body is not None:
            content = encode_json(body).encode()
            headers["Content-Type"] = "application/json"
        read_timeout = None if no_timeout else self.timeout
        head = RequestHead(method, self.endpoint.target(path, query), headers, self.timeout, read_timeout)
        cause = ""
        for delay in RETRY_DELAYS:
            if sent and not repeatable:
                break
            if delay:
                runtime.sleep(delay)
            try:
                response = self._http.send(head, runtime.iterate(content()) if callable(content) else content)
                succeeded = 200 <= response.status < 300
                whole = b"" if stream and succeeded else _whole(response)
            except BrokenStreamError as error:
                cause = str(error)
                if isinstance(error, NoConnectionError):
                    self._start_private_server(request_id, sent=sent)
                else:
                    sent = True
                if error.permanent:
                    break
                continue
            if succeeded:
                return response, whole
            if refusal := error_in(whole):
                if sent and is_before_replay(refusal):
                    refusal.effect = "unknown" if request_id else "none"
                can_resend = repeatable or isinstance(content, bytes)  # a refusal means that it was not acted on
                if refusal.subtype not in TRANSIENT_SUBTYPES or delay == RETRY_DELAYS[-1] or not can_resend:
                    raise refusal.about(request_id=request_id).final()
                continue
            sent = True
            cause = f"HTTP {response.status}, and not from Sandyard"
            if response.status not in GATEWAY_STATUSES:
                break
        raise self.endpoint.unreachable(cause, request_id, sent=sent)

    @contextmanager
    def open(self, method: str, path: str, **options: Any) -> Iterator[Response]:
        """Yield a streamed response. Reading it raises `BrokenStreamError` if it stops before its end."""
        response, _ = self._exchange(method, path, stream=True, **options)
        with runtime.closing(response):
            yield response

    @contextmanager
    def lines(self, method: str, path: str, **options: Any) -> Iterator[Generator[Json]]:
        """Like `open`, but yield the response's JSON lines."""
        feed = JsonLines().feed
        with self.open(method, path, **options) as response, runtime.closing(decoded(response, feed)) as lines:
            yield lines

    def _call(self, read: Callable[[Any], _T], method: str, path: str, **options: Any) -> _T:
        _, whole = self._exchange(method, path, stream=False, **options)
        try:
            return read(json.loads(whole))
        except ValueError:
            message = f"the answer from {self.endpoint.base} is not Sandyard's; check SANDYARD_URL"
            raise errors.SandyardError(errors.ErrorCode.UNAVAILABLE, "bad_answer", message, effect="unknown") from None

    def call(self, model: type[_M], method: str, path: str, **options: Any) -> _M:
        return self._call(model.model_validate, method, path, **options)

    def change(self, model: type[_M], method: str, path: str, request_id: str | None, **options: Any) -> _M:
        """Send a request that changes something, under a new request ID unless one is given."""
        return self.call(model, method, path, request_id=request_id_or_new(request_id), **options)

    def call_json(self, key: str, method: str, path: str, **options: Any) -> Json:
        """Return the response as plain JSON. One without `key` is taken to come from some other server."""

        def read(value: object) -> Json:
            if isinstance(value, dict) and key in value:
                return value
            raise ValueError(key)

        return self._call(read, method, path, **options)

    def pages(self, model: type[_M], path: str, **query: object) -> list[_M]:
        items: list[_M] = []
        page = None
        while True:
            response = self.call(base.Page[model], "GET", path, query={**query, "page": page})  # type: ignore[valid-type]
            items += response.items
            if not (page := response.next_page):
                return items


class Resource:
    """A group of calls, such as `client.images`. `path` is the route of the sandbox that they are about, if any."""

    def __init__(self, transport: Transport, path: str = "") -> None:
        self._transport = transport
        self._path = path


def decoded(response: Response, feed: Callable[[bytes], Iterator[_T]]) -> Generator[_T]:
    for data in response.pieces():
        yield from feed(data)
