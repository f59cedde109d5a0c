"""How answers are sent: JSON, errors, and streams that end when the client goes away.

An `Output` is the form of an operation's answer. It sends what the handler returns, and describes itself for OpenAPI.
"""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandyard.model import tree
from sandyard.model.base import Model, to_json
from sandyard.model.errors import ErrorCode, ErrorInfo, SandyardError, internal_error
from sandyard.model.lines import ErrorLine
from sandyard.server.api.call import Call
from sandyard.server.api.scope import CUT

_log = logging.getLogger(__name__)

JSON_LINES = "application/x-ndjson"

STATUS = {
    ErrorCode.INVALID_ARGUMENT: 400,
    ErrorCode.UNAUTHENTICATED: 401,
    ErrorCode.PERMISSION_DENIED: 403,
    ErrorCode.POLICY_DENIED: 403,
    ErrorCode.APPROVAL_REQUIRED: 403,
    ErrorCode.NOT_FOUND: 404,
    ErrorCode.CONFLICT: 409,
    ErrorCode.OUTCOME_UNKNOWN: 409,  # not a 5xx, which proxies and clients repeat by themselves
    ErrorCode.PARTIAL_FAILURE: 409,
    ErrorCode.UNSUPPORTED: 422,
    ErrorCode.CONFIRMATION_REQUIRED: 428,
    ErrorCode.QUOTA_EXCEEDED: 429,
    ErrorCode.INTERNAL: 500,
    ErrorCode.UNAVAILABLE: 503,
}
_T = TypeVar("_T")
_U = TypeVar("_U")


class ErrorBody(Model):
    """This is the body of every answer whose status is an error."""

    error: ErrorInfo


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def retry_after(error: SandyardError) -> dict[str, str]:
    wait = error.details.get("retry_after")
    return {"Retry-After": str(max(math.ceil(wait), 1))} if isinstance(wait, float) else {}


def error_response(error: SandyardError) -> Response:
    status = 405 if (error.code, error.subtype) == (ErrorCode.INVALID_ARGUMENT, "bad_route") else None
    if error.code == ErrorCode.UNAVAILABLE and "state" in error.details:  # a sandbox has failed, and not the server
        status = 409
    headers = retry_after(error) | ({"WWW-Authenticate": "Bearer"} if error.code == ErrorCode.UNAUTHENTICATED else {})
    return json_response(ErrorBody(error=error.final().info()), status or STATUS[error.code], headers)


class Stream(Response):
    """Sends what `body` yields. An error before the first piece is an ordinary error answer. After it, the error
    is sent as `on_error` encodes it or, without that, the connection is cut: never a clean end."""

    def __init__(
        self,
        body: AsyncGenerator[bytes],
        media_type: str,
        *,
        on_error: Callable[[SandyardError], bytes] | None = None,
        heartbeat: tuple[float, bytes] | None = None,
        in_one_piece: bool = False,  # for a short body that is ready, since that costs both sides less
    ) -> None:
        self._in_one_piece = in_one_piece
        self._first = b""
        self._body = body
        self._on_error = on_error
        self._heartbeat = heartbeat
        self.status_code = 200
        self.background = None
        self.raw_headers = [(b"content-type", media_type.encode()), (b"x-content-type-options", b"nosniff")]

    async def begin(self) -> None:
        """Get the first piece, before anything is sent."""
        if self._in_one_piece:
            self._first = b"".join([piece async for piece in self._body])
        else:
            self._first = await anext(self._body, b"")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._in_one_piece:
            await Response(self._first, headers=self.headers)(scope, receive, send)
            return
        async with aclosing(self._body):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async with asyncio.timeout(None) as limit:
                    watcher = asyncio.create_task(self._watch_client(receive, send, limit))
                    try:
                        await self._send_body(scope, send)
                    finally:
                        watcher.cancel()
            except TimeoutError:
                pass

    async def _send_body(self, scope: Scope, send: Send) -> None:
        last = b""
        try:
            await _send_piece(send, self._first)
            async for piece in self._body:
                await _send_piece(send, piece)
        except Exception as error:
            if not isinstance(error, SandyardError):
                _log.exception("a stream failed")
            if not self._on_error:
                scope[CUT]()
                await asyncio.Event().wait()  # until that is noticed, as when the client goes away
                return
            last = self._on_error(error if isinstance(error, SandyardError) else internal_error(error))
        await send({"type": "http.response.body", "body": last})

    async def _watch_client(self, receive: Receive, send: Send, limit: asyncio.Timeout) -> None:
        while True:
            try:
                async with asyncio.timeout(self._heartbeat[0] if self._heartbeat else None):
                    if (await receive())["type"] == "http.disconnect":
                        limit.reschedule(0)
                        return
            except TimeoutError:
                assert self._heartbeat
                await _send_piece(send, self._heartbeat[1])


async def _send_piece(send: Send, piece: bytes) -> None:
    if piece:
        await send({"type": "http.response.body", "body": piece, "more_body": True})


async def mapped(convert: Callable[[_T], _U], items: AsyncGenerator[_T]) -> AsyncGenerator[_U]:
    """Like `map`, but closing it closes `items`."""
    async with aclosing(items):
        async for item in items:
            yield convert(item)


@dataclass(frozen=True)
class Output:
    """The handler returns the response itself, or None for one with no content."""

    description: str = ""
    media_type: str = "text/plain"
    status: int = 200

    def respond(self, value: Any, call: Call) -> Response:
        return value or Response(status_code=204)


@dataclass(frozen=True)
class Json(Output):
    """The handler returns a model, and its return annotation is the schema."""

    description: str = "The operation has succeeded."
    media_type: str = "application/json"
    headers: Mapping[str, str] | None = None

    def respond(self, value: Model, call: Call) -> Response:
        return json_response(value, self.status, self.headers)


CREATED = Json(status=201)
CREATED_SECRET = Json(status=201, headers={"Cache-Control": "no-store"})  # for an answer with a key or a token


def line(value: Model) -> bytes:
    return to_json(value).encode() + b"\n"


def stream_of_lines(lines: AsyncGenerator[bytes], call: Call, *, in_one_piece: bool = False) -> Stream:
    def failure(error: SandyardError) -> bytes:
        return line(ErrorLine(error=error.final().info()))

    heartbeat = call.services.config.last_good.server.heartbeat, b'{"type":"heartbeat"}\n'
    return Stream(lines, JSON_LINES, on_error=failure, heartbeat=heartbeat, in_one_piece=in_one_piece)


@dataclass(frozen=True)
class Lines(Output):
    """The handler returns a generator of the models `kinds`. Heartbeats and an error can come between them."""

    media_type: str = JSON_LINES
    kinds: tuple[type[Model], ...] = ()

    def respond(self, value: Any, call: Call) -> Response:
        return stream_of_lines(mapped(line, value), call)


@dataclass(frozen=True)
class Bytes(Output):
    """The handler returns a generator of bytes. If that fails midway, the connection is cut."""

    media_type: str = "application/octet-stream"

    def respond(self, value: AsyncGenerator[bytes], call: Call) -> Response:
        return Stream(value, self.media_type)


def _record(kind: int, payload: bytes) -> bytes:
    return tree.RECORD.pack(kind, len(payload)) + payload


@dataclass(frozen=True)
class Tree(Output):
    """The handler returns a tree stream. It travels in records, so that an error can follow any part of it."""

    description: str = "The answer is a tree stream, in records."
    media_type: str = tree.MEDIA_TYPE

    def respond(self, value: AsyncGenerator[bytes], call: Call) -> Response:
        def failure(error: SandyardError) -> bytes:
            return _record(tree.RECORD_ERROR, to_json(error.info()).encode())

        heartbeat = call.services.config.last_good.server.heartbeat, _record(tree.RECORD_DATA, b"")
        records = mapped(partial(_record, tree.RECORD_DATA), value)
        return Stream(records, self.media_type, on_error=failure, heartbeat=heartbeat)
