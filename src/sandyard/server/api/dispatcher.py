"""Runs one HTTP call: finds its operation, authorizes it, forwards it, reads its input, calls it and answers."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandyard.model.errors import ErrorCode, SandyardError, internal_error
from sandyard.model.validation import check_request_id
from sandyard.server.api.call import Call
from sandyard.server.api.forwarding import Forwarder
from sandyard.server.api.operation import Operation, Operations
from sandyard.server.api.outputs import Stream
from sandyard.server.control.idempotency import new_id

_log = logging.getLogger(__name__)


class Dispatcher:
    """`new_call` and `on_error` are how an adapter gives its operations their kind of call, and its errors its form."""

    def __init__(
        self,
        tables: Iterable[Operations],
        new_call: Callable[[Scope, Receive], Call],
        on_error: Callable[[SandyardError, Scope], Response],
    ) -> None:
        self._new_call = new_call
        self._on_error = on_error
        self._routes: dict[str, list[tuple[re.Pattern[str], Operation[..., Any]]]] = defaultdict(list)
        for operation in (operation for table in tables for operation in table.rows):
            for route in operation.routes:
                method, path = route.split()
                pattern = re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/]+)", re.escape(path))
                self._routes[method].append((re.compile(pattern), operation))

    def _find(self, scope: Scope) -> Operation[..., Any]:
        method, path = scope["method"], scope["path"]
        for pattern, operation in self._routes.get(method, ()):
            if found := pattern.fullmatch(path):
                scope["path_params"] = found.groupdict()
                return operation
        if any(pattern.fullmatch(path) for routes in self._routes.values() for pattern, _ in routes):
            code, why = ErrorCode.INVALID_ARGUMENT, "Method Not Allowed"
        else:
            code, why = ErrorCode.NOT_FOUND, "Not Found"
        raise SandyardError(code, "bad_route", f"{method} {path}: {why}; see /openapi.json")

    async def _respond(self, scope: Scope, receive: Receive) -> Response:
        operation = self._find(scope)
        call = self._new_call(scope, receive)
        operation.authorize(call.caller)  # before anything is looked up or read for this caller
        if operation.replay:
            given = call.headers.get("idempotency-key")
            call.request_id = scope["request_id"] = new_id("req_") if given is None else check_request_id(given)
        if forwarder := Forwarder.of(call.services):
            subject = await operation.subject(call)
            if subject and (relayed := await forwarder.answer(call, subject)):
                return relayed
        response = operation.output.respond(await operation(call, **await operation.inputs.read(call)), call)
        if isinstance(response, Stream):
            await response.begin()
        return response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = await self._respond(scope, receive)
        except Exception as cause:
            if not isinstance(cause, SandyardError):
                _log.exception("a call hit a bug")
            error = scope["error"] = cause if isinstance(cause, SandyardError) else internal_error(cause)
            response = self._on_error(error.about(request_id=scope.get("request_id")), scope)
        await response(scope, receive, send)
