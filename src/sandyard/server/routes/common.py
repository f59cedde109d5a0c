"""What every route needs from its request."""

import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, TypeVar
from urllib.parse import parse_qsl, unquote, unquote_to_bytes

from fastapi import APIRouter, Query, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Scope

from sandyard.admission.identity import authorize
from sandyard.home import CONFIG_HEADER, ENVIRONMENT_HEADER
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.router import Fleet
from sandyard.model import tree
from sandyard.model.access import Caller, Permission
from sandyard.model.base import to_json
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.mounts import MOST_MOUNTS, TOKEN_HEADER
from sandyard.model.network import Network, NetworkSetting
from sandyard.model.units import MIB, format_size
from sandyard.model.validation import check_request_id
from sandyard.server.responses import JSON_LINES, ErrorBody, Stream, error_line, json_line
from sandyard.server.services import Services
from sandyard.store.records import Origin

_F = TypeVar("_F", bound=Callable[..., Any])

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


def _record(kind: int, payload: bytes) -> bytes:
    return tree.RECORD.pack(kind, len(payload)) + payload


def exact_query(scope: Scope) -> dict[str, str]:
    """With bytes that are not UTF-8 kept, as file names need."""
    query = scope["query_string"].decode("utf-8", "surrogateescape")
    return dict(parse_qsl(query, keep_blank_values=True, errors="surrogateescape"))


class Call(Request):
    """The first parameter of every route. It is not a FastAPI dependency, which costs more than most routes do."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.scope, request.receive)
        self.services: Services = request.app.state.services
        self.caller: Caller = self.scope["caller"]
        if tokens := self.headers.get(TOKEN_HEADER):
            self.caller = replace(self.caller, dataset_tokens=tuple(map(unquote, tokens.split(",")[:MOST_MOUNTS])))

    def fleet(self) -> Fleet:
        """Reads the config again if it has changed. A private server takes it, and some variables, from its caller."""
        if not (self.services.private and self.caller.key_id is None and (named := self.headers.get(CONFIG_HEADER))):
            try:
                return self.services.config.current()
            except SandyardError:
                if self.caller.is_operator:
                    raise
                message = "the server's config has an error; its operator can see it with `sandyard doctor`"
                raise SandyardError(ErrorCode.UNAVAILABLE, "config", message, retryable=True) from None
        environment = dict(parse_qsl(self.headers.get(ENVIRONMENT_HEADER, ""), errors="surrogateescape"))
        return self.services.config.current(
            Origin(config=os.fsdecode(unquote_to_bytes(named)), environment=environment)
        )

    def fleet_for(self, setting: NetworkSetting) -> Fleet:
        """A bad config must not keep a network on."""
        try:
            return self.fleet()
        except SandyardError:
            if setting.mode != Network.NONE:
                raise
            return self.services.config.fleet()

    def also_needs(self, *permissions: Permission) -> None:
        for permission in permissions:
            authorize(self.caller, permission)

    def exact(self, parameter: str) -> str | None:
        return exact_query(self.scope).get(parameter)

    async def pieces(self) -> AsyncIterator[bytes]:
        try:
            async for piece in self.stream():
                yield piece
        except ClientDisconnect:
            raise invalid("the client went away before it had sent the whole body", "body_cut_short") from None

    async def body(self, limit: int = 8 * MIB) -> bytes:
        if not hasattr(self, "_body"):
            whole, large = (
                bytearray(),
                invalid(f"the body is larger than the limit of {format_size(limit)}", "body_too_large"),
            )
            if self.caller.key_id and int(self.headers.get("content-length", 0)) > limit:
                raise large
            async for piece in self.pieces():
                whole += piece
                if len(whole) > limit:
                    raise large
            self._body = bytes(whole)
        return self._body

    def heartbeat(self, beat: bytes) -> tuple[float, bytes]:
        return self.services.config.last_good.server.heartbeat, beat

    def tree(self, pieces: AsyncGenerator[bytes]) -> Stream:
        """A download travels in records, so that an error can follow any part of it."""

        async def records() -> AsyncGenerator[bytes]:
            async with aclosing(pieces):
                async for piece in pieces:
                    yield _record(tree.RECORD_DATA, piece)

        def failure(error: SandyardError) -> bytes:
            return _record(tree.RECORD_ERROR, to_json(error.info()).encode())

        return Stream(
            records(), tree.MEDIA_TYPE, on_error=failure, heartbeat=self.heartbeat(_record(tree.RECORD_DATA, b""))
        )

    def json_lines(self, lines: AsyncGenerator[bytes]) -> Stream:
        return Stream(lines, JSON_LINES, on_error=error_line, heartbeat=self.heartbeat(_HEARTBEAT))


class ChangeCall(Call):
    """For a route that changes something."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        given = self.headers.get("idempotency-key")
        self.scope["request_id"] = new_id("req_") if given is None else check_request_id(given)
        self.change = Change(self.caller, self.scope["request_id"])


def needs(permission: Permission) -> Callable[[_F], _F]:
    """Every route must say this, or the server does not start."""

    def mark(route: _F) -> _F:
        route.__dict__["permission"] = permission
        return route

    return mark


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        kind: type[Call] = inspect.signature(self.endpoint).parameters["call"].annotation
        permission: Permission = self.endpoint.__dict__["permission"]
        self.openapi_extra = (self.openapi_extra or {}) | {"x-permission": permission.value}
        if kind is ChangeCall:
            self.openapi_extra = self.openapi_extra | {"parameters": [_REQUEST_ID]}

        async def handle_as_call(request: Request) -> Response:
            authorize(request.scope["caller"], permission)
            call = kind(request)
            elsewhere = call.services.cluster and await call.services.cluster.forwarder.answer(call)
            return elsewhere or await handle(call)

        return handle_as_call


def new_router(tag: str, prefix: str = "/v1") -> APIRouter:
    errors: dict[int | str, dict[str, Any]] = {
        status: {"model": ErrorBody, "description": "An error"} for status in ("4XX", "5XX")
    }
    return APIRouter(prefix=prefix, tags=[tag], route_class=_Route, responses=errors)


def streams(media_type: str, description: str) -> dict[int | str, dict[str, Any]]:
    """Documents an answer that is not one JSON object."""
    return {200: {"description": description, "content": {media_type: {}}}}


def takes_bytes(description: str) -> dict[str, Any]:
    """Documents a body that is not JSON."""
    content = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    return {"requestBody": {"description": description, "content": content}}
