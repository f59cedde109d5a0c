"""The ASGI application. It admits each call, and hands it to our operations, the E2B API or the console."""

import asyncio
import logging
import re
import time
from contextlib import ExitStack
from functools import cached_property, partial
from typing import TYPE_CHECKING

from starlette.types import Receive, Scope, Send

from sandyard.home import VERSION_HEADER
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.api.auth import HEALTH_PATHS, Authenticator, for_strangers
from sandyard.server.api.call import Call
from sandyard.server.api.console.addressing import is_console
from sandyard.server.api.dispatcher import Dispatcher
from sandyard.server.api.e2b.addressing import is_e2b
from sandyard.server.api.outputs import error_response
from sandyard.server.api.scope import CONSOLE_ONLY, OWN_SOCKET
from sandyard.server.api.v1.table import TABLES
from sandyard.server.services import Services
from sandyard.server.store.sandboxes import count_live
from sandyard.version import __version__

if TYPE_CHECKING:
    from sandyard.server.api.console.app import Console
    from sandyard.server.api.e2b.app import E2bApi

_log = logging.getLogger("sandyard.calls")

_VERSION_KEY = VERSION_HEADER.lower().encode()
_OUR_VERSION = __version__.encode()


def _release(version: bytes) -> list[int]:
    return [int(number) for number in re.findall(rb"[0-9]{1,9}", version)[:3]]


async def _make_way(services: Services, scope: Scope) -> None:
    """Stop a private server that has nothing to do, if a later version calls it."""
    theirs = next((value for name, value in scope["headers"] if name == _VERSION_KEY), _OUR_VERSION)
    if theirs == _OUR_VERSION or not services.private or _release(theirs) <= _release(_OUR_VERSION):
        return
    if scope["path"].startswith("/v1/server") or scope["caller"].key_id or await services.database.run(count_live):
        return
    if services.activity.calls_in_flight == 1:
        services.activity.stopping.set()
        message = "the server is making way for a later version; try again"
        raise SandyardError(ErrorCode.UNAVAILABLE, "server_replaced", message, retryable=True)


def _log_call(scope: Scope, seconds: float) -> None:
    """Log the changes and refusals of callers who have a key, or need one."""
    caller = scope.get("caller")
    error = scope.get("error")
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
        self._services = services
        self._authenticator = Authenticator(services)
        self._dispatcher = Dispatcher(TABLES, partial(Call, services=services), lambda error, _: error_response(error))

    @cached_property
    def e2b(self) -> "E2bApi":
        from sandyard.server.api.e2b.app import E2bApi

        return E2bApi(self._services)

    @cached_property
    def _console(self) -> "Console":
        from sandyard.server.api.console.app import Console

        return Console(self._services)

    async def _admit(self, scope: Scope, e2b: "E2bApi | None", known: Caller | None) -> Caller:
        if scope["path"] not in HEALTH_PATHS:
            await self._services.keyring.catch_up()
        caller = self._authenticator.admit(scope, await e2b.identify(scope) if e2b else known)
        await _make_way(self._services, scope)
        return caller

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, known: Caller | None = None, e2b: "E2bApi | None" = None
    ) -> None:
        with ExitStack() as watches:
            try:
                watches.enter_context(self._authenticator.while_valid(await self._admit(scope, e2b, known), scope))
            except SandyardError as cause:
                error = scope["error"] = for_strangers(cause)
                await (e2b.refusal(error, scope) if e2b else error_response(error))(scope, receive, send)
                return
            await (e2b.dispatcher if e2b else self._dispatcher)(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        activity = self._services.activity
        began = time.monotonic()
        e2b = self.e2b if not (scope[OWN_SOCKET] or scope[CONSOLE_ONLY]) and is_e2b(scope) else None
        activity.calls_in_flight += 1
        try:
            if not (scope[OWN_SOCKET] or e2b) and is_console(scope):
                await self._console.serve(scope, receive, send, self._serve)
            else:
                await self._serve(scope, receive, send, None, e2b)
        except asyncio.CancelledError:
            if not activity.stopping.is_set():  # otherwise its connection has been cut, and its client will retry
                raise
        finally:
            activity.calls_in_flight -= 1
            activity.last_busy = time.monotonic()
            _log_call(scope, activity.last_busy - began)

    async def close(self) -> None:
        if "e2b" in vars(self):
            await self.e2b.close()
