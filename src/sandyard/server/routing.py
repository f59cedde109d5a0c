"""Puts routes together as an application, and turns whatever one raises into our kind of error."""

import warnings
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic.warnings import UnsupportedFieldAttributeWarning
from starlette.exceptions import HTTPException

from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.validation import describe_problem
from sandyard.server.responses import internal_error
from sandyard.server.services import Services
from sandyard.version import __version__


def error_in(request: Request, error: Exception) -> SandyardError:
    """Also leaves it in the request's scope, for the log."""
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
        code = ErrorCode.NOT_FOUND if error.status_code == 404 else ErrorCode.INVALID_ARGUMENT
        error = SandyardError(
            code, "bad_route", f"{request.method} {request.url.path}: {error.detail}; see /openapi.json"
        )
    if not isinstance(error, SandyardError):
        error = internal_error(error)
    request.scope["error"] = error
    return error.about(request_id=request.scope.get("request_id"))


def assemble(
    kind: type[FastAPI],
    services: Services,
    routers: Iterable[APIRouter],
    on_error: Callable[[Request, Exception], Awaitable[Response]],
    **options: Any,
) -> FastAPI:
    # FastAPI silences this for the models that it builds itself, but ours are built on first use.
    warnings.filterwarnings("ignore", category=UnsupportedFieldAttributeWarning)
    api = kind(
        title="Sandyard",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        **options,
    )
    api.state.services = services
    for router in routers:
        api.router.routes += router.routes  # `include_router` would match every request twice
    for error in (SandyardError, RequestValidationError, HTTPException, Exception):
        api.add_exception_handler(error, on_error)
    return api
