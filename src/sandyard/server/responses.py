"""JSON answers, errors, and streams that end when the client goes away."""

import asyncio
import logging
import math
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing

from fastapi import Response
from starlette.types import Receive, Scope, Send

from sandyard.model.base import Model, to_json
from sandyard.model.errors import ErrorCode, ErrorInfo, SandyardError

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


class ErrorBody(Model):
    error: ErrorInfo


def json_response(body: Model, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


def retry_after(error: SandyardError) -> dict[str, str]:
    wait = error.details.get("retry_after")
    return {"Retry-After": str(max(math.ceil(wait), 1))} if isinstance(wait, float) else {}


def error_response(error: SandyardError, status: int | None = None) -> Response:
    if error.code == ErrorCode.UNAVAILABLE and "state" in error.details:  # a sandbox has failed, and not the server
        status = 409
    headers = retry_after(error) | ({"WWW-Authenticate": "Bearer"} if error.code == ErrorCode.UNAUTHENTICATED else {})
    return json_response(ErrorBody(error=error.final().info()), status or STATUS[error.code], headers)


def internal_error(cause: Exception) -> SandyardError:
    message = f"the server hit a bug ({type(cause).__name__}); its log has the details"
    return SandyardError(ErrorCode.INTERNAL, "bug", message, effect="unknown")


def json_line(kind: str, **fields: object) -> bytes:
    return to_json({"type": kind, **fields}).encode() + b"\n"


def error_line(error: SandyardError) -> bytes:
    return json_line("error", error=error.final().info())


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
    ) -> None:
        self._body = body
        self._on_error = on_error
        self._heartbeat = heartbeat
        self.status_code = 200
        self.background = None
        self.raw_headers = [(b"content-type", media_type.encode()), (b"x-content-type-options", b"nosniff")]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._body):
            first = await anext(self._body, b"")
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                async with asyncio.timeout(None) as limit:
                    minder = asyncio.create_task(self._mind_client(receive, send, limit))
                    try:
                        await self._send_body(send, first)
                    finally:
                        minder.cancel()
            except TimeoutError:
                pass

    async def _send_body(self, send: Send, first: bytes) -> None:
        last = b""
        try:
            await _send_piece(send, first)
            async for piece in self._body:
                await _send_piece(send, piece)
        except Exception as error:
            if not self._on_error:
                raise ConnectionAbortedError(str(error)) from error
            if not isinstance(error, SandyardError):
                _log.exception("a stream failed")
            last = self._on_error(error if isinstance(error, SandyardError) else internal_error(error))
        await send({"type": "http.response.body", "body": last})

    async def _mind_client(self, receive: Receive, send: Send, limit: asyncio.Timeout) -> None:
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
