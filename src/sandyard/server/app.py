"""The ASGI application: the routes, and the one place where errors become answers."""

import asyncio
import logging
import re
import time
import warnings
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from sandyard.home import VERSION_HEADER
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.validation import describe_problem
from sandyard.server.gate import Gate
from sandyard.server.responses import error_response, internal_error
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
from sandyard.server.services import Services
from sandyard.store.sandboxes import count_live
from sandyard.version import __version__

_log = logging.getLogger("sandyard.calls")

_WITHOUT_STORE = "/healthz", "/readyz"


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"key": []}]}


async def _answer(request: Request, error: Exception) -> Response:
    status = None
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        if problem["type"] == "json_invalid":
            error = invalid(f"the body is not valid JSON: {problem['ctx']['error']}")
        elif isinstance(problem["input"], bytes):
            error = invalid("the body must be JSON, sent with Content-Type: application/json")
        else:
            error = invalid(describe_problem(problem, problem["loc"][1:]))
    elif isinstance(error, HTTPException) and isinstance(error.__cause__, SandyardError):
        error = error.__cause__
    elif isinstance(error, HTTPException):
        status = error.status_code
        code = ErrorCode.NOT_FOUND if status == 404 else ErrorCode.INVALID_ARGUMENT
        error = SandyardError(
            code, "bad_route", f"{request.method} {request.url.path}: {error.detail}; see /openapi.json"
        )
    if not isinstance(error, SandyardError):
        error = internal_error(error)
    request.scope["error"] = error
    return error_response(error.about(request_id=request.scope.get("request_id")), status)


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


def _api(services: Services) -> FastAPI:
    # FastAPI silences this for the models that it builds itself, but ours are built on first use.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    api = _Api(
        title="Sandyard",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.state.services = services
    for module in (
        processes,
        sandboxes,
        files,
        images,
        catalog,
        datasets,
        network,
        secrets,
        accounts,
        access,
        system,
        probes,
    ):
        api.router.routes += module.router.routes  # `include_router` would match every request twice
    for kind in (SandyardError, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, _answer)
    return api


def build_app(services: Services) -> ASGIApp:
    api, gate = _api(services), Gate(services)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        services.requests_in_flight += 1
        began = time.monotonic()
        try:
            try:
                if services.cluster and scope["path"] not in _WITHOUT_STORE:
                    await services.cluster.membership.catch_up()
                caller = gate.admit(scope)
                await _make_way(services, scope)
            except SandyardError as error:
                if error.subtype == "database":  # the caller is not known yet
                    error = SandyardError(
                        error.code,
                        error.subtype,
                        "the server cannot reach its database; its log says why",
                        retryable=True,
                    )
                scope["error"] = error
                await error_response(error)(scope, receive, send)
                return
            with gate.while_valid(caller, scope):
                await api(scope, receive, send)
        except asyncio.CancelledError:
            if not services.stopping.is_set():  # otherwise its connection has been cut, and its client will retry
                raise
        finally:
            services.requests_in_flight -= 1
            services.last_busy = time.monotonic()
            _log_call(scope, services.last_busy - began)

    return app
