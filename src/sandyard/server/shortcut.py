"""Calls the routes that decide how soon a sandbox answers without going through FastAPI.

Its middleware and its solving of parameters were a sixth of a command's round trip. A call that is not plain and
valid is left to it, so all that it says about bad input stays the same.
"""

import inspect
import json
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, create_model
from starlette.types import Message, Receive, Scope, Send

from sandyard.admission.identity import authorize
from sandyard.model.errors import SandyardError
from sandyard.server.routes.common import ChangeCall

_LONGEST_BODY = 65536


class _Way:
    """To one route, which takes a JSON body as its parameter `body`."""

    def __init__(self, route: APIRoute, body: str) -> None:
        self.pattern, self.endpoint, self._body = route.path_regex, route.endpoint, body
        fields: dict[str, Any] = {
            name: (each.annotation, ... if each.default is each.empty else each.default)
            for name, each in inspect.signature(route.endpoint).parameters.items()
            if name != "call"
        }
        self._model: type[BaseModel] = create_model(route.name, **fields)

    def arguments(self, in_path: dict[str, str], query: bytes, body: bytes) -> dict[str, Any] | None:
        try:
            given = dict(parse_qsl(query.decode(), keep_blank_values=True)) if query else {}
            return vars(self._model.model_validate(given | in_path | {self._body: json.loads(body)}))
        except (ValueError, RecursionError, SandyardError):
            return None


class Shortcut:
    def __init__(
        self,
        api: FastAPI,
        bodies: dict[Callable[..., Any], str],
        on_error: Callable[[Request, Exception], Awaitable[Response]],
    ) -> None:
        self._api, self._on_error = api, on_error
        routes = (route for route in api.routes if isinstance(route, APIRoute) and route.endpoint in bodies)
        self._ways = [_Way(route, bodies[route.endpoint]) for route in routes]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for way in self._ways if scope["method"] == "POST" else ():
            if found := way.pattern.fullmatch(scope["path"]):
                await self._try(way, found.groupdict(), scope, receive, send)
                return
        await self._api(scope, receive, send)

    async def _try(self, way: _Way, in_path: dict[str, str], scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(reversed(scope["headers"]))
        is_short = 0 < int(headers.get(b"content-length", 0)) <= _LONGEST_BODY
        if not is_short or headers.get(b"content-type") != b"application/json":
            await self._api(scope, receive, send)
            return
        scope["app"] = self._api
        request, unread, has_begun = Request(scope, receive), [], False

        async def begin(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            authorize(scope["caller"], way.endpoint.__dict__["permission"])
            call = ChangeCall(request)
            unread.append(first := await receive())
            is_whole = first["type"] == "http.request" and not first.get("more_body")
            if is_whole and (arguments := way.arguments(in_path, scope["query_string"], first["body"])):
                await (await way.endpoint(call, **arguments))(scope, receive, begin)
                return
        except Exception as error:
            if has_begun:
                raise
            await (await self._on_error(request, error))(scope, receive, send)
            if isinstance(error, SandyardError):
                return
            raise

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        await self._api(scope, receive_again, send)
