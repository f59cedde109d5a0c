"""What every route needs from its request."""

import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Annotated, Any
from urllib.parse import parse_qsl, unquote_to_bytes

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from sandyard.home import CONFIG_HEADER, ENVIRONMENT_HEADER
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.model.errors import invalid
from sandyard.model.units import MIB, format_size
from sandyard.model.validation import check_request_id
from sandyard.server.responses import JSON_LINES, ErrorBody, Stream, error_line, json_line
from sandyard.server.services import Services
from sandyard.store.sandboxes import Origin

Wait = Annotated[float, Query(ge=0, le=300, description="How many seconds to wait for the outcome")]
PageSize = Annotated[int, Query(ge=1, le=1000)]
PageToken = Annotated[int | None, Query(ge=0, lt=1 << 62, description="The last answer's `next_page`")]

_HEARTBEAT = json_line("heartbeat")
_REQUEST_ID = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string", "maxLength": 128},
    "description": "The request ID. Without one, a retry acts again.",
}


class Call(Request):
    """The first parameter of every route. It is not a FastAPI dependency, which costs more than most routes do."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.scope, request.receive)
        self.services: Services = request.app.state.services
        self.caller = self.services.local_caller

    def fleet(self) -> Fleet:
        """Reads the config again if it has changed. A private server takes it, and some variables, from its caller."""
        if not (self.services.private and (named := self.headers.get(CONFIG_HEADER))):
            return self.services.config.current()
        environment = dict(parse_qsl(self.headers.get(ENVIRONMENT_HEADER, ""), errors="surrogateescape"))
        return self.services.config.current(
            Origin(config=os.fsdecode(unquote_to_bytes(named)), environment=environment)
        )

    def exact(self, parameter: str) -> str | None:
        """A query parameter with bytes that are not UTF-8 kept, as file names need."""
        query = self.scope["query_string"].decode("utf-8", "surrogateescape")
        return dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape")).get(parameter)

    async def pieces(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self.stream():
                yield piece
        except ClientDisconnect:
            raise invalid("the client went away before it had sent the whole body", "body_cut_short") from None

    async def body(self, limit: int = 8 * MIB) -> bytes:
        if not hasattr(self, "_body"):
            whole = bytearray()
            async for piece in self.pieces():
                whole += piece
                if len(whole) > limit:
                    raise invalid(f"the body is larger than the limit of {format_size(limit)}", "body_too_large")
            self._body = bytes(whole)
        return self._body

    def heartbeat(self, beat: bytes) -> tuple[float, bytes]:
        return self.services.config.last_good.server.heartbeat, beat

    def json_lines(self, lines: AsyncGenerator[bytes]) -> Stream:
        return Stream(lines, JSON_LINES, on_error=error_line, heartbeat=self.heartbeat(_HEARTBEAT))


class ChangeCall(Call):
    """For a route that changes something."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        given = self.headers.get("idempotency-key")
        self.scope["request_id"] = new_id("req_") if given is None else check_request_id(given)
        self.change = Change(self.caller, self.scope["request_id"])


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        kind: type[Call] = inspect.signature(self.endpoint).parameters["call"].annotation
        if kind is ChangeCall:
            self.openapi_extra = (self.openapi_extra or {}) | {"parameters": [_REQUEST_ID]}

        async def handle_as_call(request: Request) -> Response:
            return await handle(kind(request))

        return handle_as_call


def new_router(tag: str) -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {
        status: {"model": ErrorBody, "description": "An error"} for status in ("4XX", "5XX")
    }
    return APIRouter(prefix="/v1", tags=[tag], route_class=_Route, responses=errors)


def streams(media_type: str, description: str) -> dict[int | str, dict[str, Any]]:
    """Documents an answer that is not one JSON object."""
    return {200: {"description": description, "content": {media_type: {}}}}


def takes(media_type: str) -> dict[str, Any]:
    """Documents a body that is not JSON."""
    return {"requestBody": {"content": {media_type: {"schema": {"type": "string", "format": "binary"}}}}}
