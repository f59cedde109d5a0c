"""The ASGI application: the routes, and the one place where errors become answers."""

import asyncio
import re
import time
import warnings

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from sandyard.home import VERSION_HEADER
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.validation import describe_problem
from sandyard.server.responses import error_response, internal_error
from sandyard.server.routes import files, images, processes, sandboxes, system
from sandyard.server.services import Services
from sandyard.store.sandboxes import count_live
from sandyard.version import __version__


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
    return error_response(error.about(request_id=request.scope.get("request_id")), status)


_VERSION_KEY, _OUR_VERSION = VERSION_HEADER.lower().encode(), __version__.encode()


def _release(version: bytes) -> list[int]:
    return [int(number) for number in re.findall(rb"[0-9]{1,9}", version)[:3]]


async def _makes_way(services: Services, scope: Scope) -> bool:
    theirs = next((value for name, value in scope["headers"] if name == _VERSION_KEY), _OUR_VERSION)
    if theirs == _OUR_VERSION or not services.private or _release(theirs) <= _release(_OUR_VERSION):
        return False
    if scope["path"].startswith("/v1/server") or await services.database.run(count_live):
        return False
    return services.requests_in_flight == 1


def build_app(services: Services) -> ASGIApp:
    # FastAPI silences this for the models that it builds itself, but ours are built on first use.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    api = FastAPI(
        title="Sandyard",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    api.state.services = services
    for module in (processes, sandboxes, files, images, system):
        api.router.routes += module.router.routes  # `include_router` would match every request twice
    for kind in (SandyardError, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(kind, _answer)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        services.requests_in_flight += 1
        try:
            if await _makes_way(services, scope):
                services.stopping.set()
                message = "the server is making way for a later version; try again"
                error = SandyardError(ErrorCode.UNAVAILABLE, "server_replaced", message, retryable=True)
                await error_response(error)(scope, receive, send)
                return
            await api(scope, receive, send)
        except asyncio.CancelledError:
            if not services.stopping.is_set():  # otherwise its connection has been cut, and its client will retry
                raise
        finally:
            services.requests_in_flight -= 1
            services.last_busy = time.monotonic()

    return app
