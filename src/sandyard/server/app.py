"""The ASGI application: it admits each call, and hands it to our routes, the E2B API or the console."""

import asyncio
import logging
import re
import time
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from sandyard.home import VERSION_HEADER
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.console.addressing import is_console
from sandyard.server.e2b.addressing import is_e2b
from sandyard.server.gate import HEALTH_PATHS, Gate
from sandyard.server.listening import CONSOLE_ONLY, OWN_SOCKET
from sandyard.server.responses import error_response
from sandyard.server.routes import (
    access,
    accounts,
    catalog,
    datasets,
    files,
    images,
    network,
    probes,
    processes,
    sandboxes,
    secrets,
    system,
)
from sandyard.server.routing import assemble, error_in
from sandyard.server.services import Services
from sandyard.store.sandboxes import count_live
from sandyard.version import __version__

if TYPE_CHECKING:
    from sandyard.server.e2b.app import E2bApi

_log = logging.getLogger("sandyard.calls")

_ROUTES = processes, sandboxes, files, images, catalog, datasets, network, secrets, accounts, access, system, probes


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"key": []}]}


async def _answer(request: Request, cause: Exception) -> Response:
    error = error_in(request, cause)
    status = cause.status_code if isinstance(cause, HTTPException) and error.subtype == "bad_route" else None
    return error_response(error, status)


_VERSION_KEY, _OUR_VERSION = VERSION_HEADER.lower().encode(), __version__.encode()


def _release(version: bytes) -> list[int]:
    return [int(number) for number in re.findall(rb"[0-9]{1,9}", version)[:3]]


async def _make_way(services: Services, scope: Scope) -> None:
    theirs = next((value for name, value in scope["headers"] if name == _VERSION_KEY), _OUR_VERSION)
    if theirs == _OUR_VERSION or not services.private or _release(theirs) <= _release(_OUR_VERSION):
        return
    if scope["path"].startswith("/v1/server") or scope["caller"].key_id or await services.database.run(count_live):
        return
    if services.requests_in_flight == 1:
        services.stopping.set()
        message = "the server is making way for a later version; try again"
        raise SandyardError(ErrorCode.UNAVAILABLE, "server_replaced", message, retryable=True)


def _log_call(scope: Scope, seconds: float) -> None:
    """Changes and refusals, of callers with a key or in need of one."""
    caller, error = scope.get("caller"), scope.get("error")
    if (caller and caller.key_id is None) or (scope["method"] == "GET" and not error):
        return
    facts = {
        "method": scope["method"],
        "path": scope["path"][:200],
        "error": error and f"{error.code}/{error.subtype}",
        "seconds": round(seconds, 3),
        "client": scope["client"][0] if scope.get("client") else None,
        "request_id": scope.get("request_id"),
        **{name: getattr(caller, name, None) for name in ("tenant", "owner", "key_id")},
    }
    _log.info("call", extra={"facts": facts})


class App:
    """The E2B API and the console are loaded at their first call, so that a server starts no slower for them."""

    def __init__(self, services: Services) -> None:
        self._services, self._gate = services, Gate(services)
        self._api = assemble(_Api, services, [module.router for module in _ROUTES], _answer)

    @cached_property
    def e2b(self) -> "E2bApi":
        from sandyard.server.e2b.app import E2bApi

        return E2bApi(self._services, self._gate)

    async def _admit(self, scope: Scope, e2b: "E2bApi | None", known: Caller | None) -> Caller:
        try:
            if self._services.cluster and scope["path"] not in HEALTH_PATHS:
                await self._services.cluster.membership.catch_up()
            caller = self._gate.admit(scope, await e2b.identify(scope) if e2b else known)
            await _make_way(self._services, scope)
        except SandyardError as error:
            if error.subtype != "database":
                raise
            message = "the server cannot reach its database; its log says why"  # the caller is not known yet
            raise SandyardError(error.code, error.subtype, message, retryable=True) from None
        return caller

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, known: Caller | None = None, e2b: "E2bApi | None" = None
    ) -> None:
        try:
            caller = await self._admit(scope, e2b, known)
        except SandyardError as error:
            scope["error"] = error
            await (e2b.refusal(error, scope) if e2b else error_response(error))(scope, receive, send)
            return
        with self._gate.while_valid(caller, scope):
            await (e2b.app if e2b else self._api)(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services, began = self._services, time.monotonic()
        e2b = self.e2b if not (scope[OWN_SOCKET] or scope[CONSOLE_ONLY]) and is_e2b(scope) else None
        services.requests_in_flight += 1
        try:
            if not (scope[OWN_SOCKET] or e2b) and is_console(scope):
                await services.console.serve(scope, receive, send, self._serve)
            else:
                await self._serve(scope, receive, send, None, e2b)
        except asyncio.CancelledError:
            if not services.stopping.is_set():  # otherwise its connection has been cut, and its client will retry
                raise
        finally:
            services.requests_in_flight -= 1
            services.last_busy = time.monotonic()
            _log_call(scope, services.last_busy - began)

    async def close(self) -> None:
        if "e2b" in vars(self):
            await self.e2b.close()
