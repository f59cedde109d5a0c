"""What every route needs from its request."""

import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote_to_bytes

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from sandyard.home import CONFIG_HEADER
from sandyard.lifecycle.requests import Change, new_id
from sandyard.model.errors import invalid
from sandyard.model.request import Caller
from sandyard.model.units import MIB, format_size
from sandyard.model.validation import check_request_id
from sandyard.server.config import Config
from sandyard.server.responses import JSON_LINES, Stream, error_line, json_line
from sandyard.server.services import Services

MAX_JSON_BODY = 8 * MIB

Wait = Annotated[float, Query(ge=0, le=300, description="How many seconds to wait for the outcome")]
PageSize = Annotated[int, Query(ge=1, le=1000)]
PageToken = Annotated[int | None, Query(ge=0, lt=1 << 62, description="The last answer's `next_page`")]


async def body_stream(request: Request) -> AsyncIterator[bytes]:
    try:
        async for piece in request.stream():
            yield piece
    except ClientDisconnect:
        raise invalid("the client went away before it had sent the whole body", "body_cut_short") from None


async def read_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for piece in body_stream(request):
        body += piece
        if len(body) > limit:
            raise invalid(f"the body is larger than the limit of {format_size(limit)}", "body_too_large")
    return bytes(body)


class _BoundedRequest(Request):
    _whole: bytes | None = None

    async def body(self) -> bytes:
        if self._whole is None:
            self._whole = await read_body(self, MAX_JSON_BODY)
        return self._whole


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            return await handle(_BoundedRequest(request.scope, request.receive))

        return bounded


def new_router(tag: str) -> APIRouter:
    return APIRouter(tags=[tag], route_class=_Route)


@dataclass(frozen=True)
class Call:
    request: Request
    services: Services
    caller: Caller

    def config(self) -> Config:
        named = self.request.headers.get(CONFIG_HEADER) if self.services.private else None
        return self.services.config.current(Path(os.fsdecode(unquote_to_bytes(named))) if named else None)

    def exact(self, parameter: str) -> str | None:
        """A query parameter with bytes that are not UTF-8 kept, as file names need."""
        query = self.request.scope["query_string"].decode("utf-8", "surrogateescape")
        return dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape")).get(parameter)

    def heartbeat(self, beat: bytes) -> tuple[float, bytes]:
        return self.services.config.last_good.server.heartbeat, beat

    def json_lines(self, lines: AsyncGenerator[bytes]) -> Stream:
        return Stream(lines, JSON_LINES, on_error=error_line, heartbeat=self.heartbeat(_HEARTBEAT))


@dataclass(frozen=True)
class ChangeCall(Call):
    change: Change


_HEARTBEAT = json_line("heartbeat")


async def _call(request: Request) -> Call:
    services: Services = request.app.state.services
    return Call(request, services, services.local_caller)


async def _change_call(
    request: Request,
    idempotency_key: Annotated[
        str | None, Header(description="The request ID. Without one, a retry acts again.")
    ] = None,
) -> ChangeCall:
    call = await _call(request)
    request_id = new_id("req_") if idempotency_key is None else check_request_id(idempotency_key)
    request.scope["request_id"] = request_id
    return ChangeCall(request, call.services, call.caller, Change(call.caller, request_id))


Reading = Annotated[Call, Depends(_call)]
Changing = Annotated[ChangeCall, Depends(_change_call)]


def streams(media_type: str, description: str) -> dict[int | str, dict[str, Any]]:
    """Documents an answer that is not one JSON object."""
    return {200: {"description": description, "content": {media_type: {}}}}


def takes(media_type: str) -> dict[str, Any]:
    """Documents a body that is not JSON."""
    return {"requestBody": {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}}
