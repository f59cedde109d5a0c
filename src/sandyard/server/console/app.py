"""Serves the console's files, signs browsers in and out, and hands their other calls to the API."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from sandyard.admission.identity import authorize, denied
from sandyard.gateway.heads import CONSOLE_COOKIE
from sandyard.model.access import Caller, ConsoleTicket, Permission, Role
from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.sandbox import moment
from sandyard.model.units import KIB
from sandyard.server.console import origins
from sandyard.server.console.addressing import ROOT, SECRET_HEADER, SESSION, is_page
from sandyard.server.console.assets import Assets
from sandyard.server.console.sessions import SESSION_LASTS, Sessions
from sandyard.server.keyring import unauthenticated
from sandyard.server.listening import CONSOLE_ONLY, CUT, HEAD_PATIENCE, OWN_SOCKET, PEER_HEADER
from sandyard.server.responses import error_response, json_response
from sandyard.server.services import Services
from sandyard.store.sessions import Session
from sandyard.version import __version__

Api = Callable[[Scope, Receive, Send, Caller], Awaitable[None]]

_SESSION_PATH, _COOKIE, _SECRET = f"{ROOT}/session", CONSOLE_COOKIE.decode(), SECRET_HEADER.decode()
_LONGEST_BODY, _MOST_COOKIES = 4 * KIB, 32
_LINGER = 150  # a ticket lasts two minutes, and a browser lets a hidden tab call once a minute


class Visitor(Model):
    tenant: str
    owner: str
    role: Role
    permissions: list[Permission]
    all_tenants: bool
    version: str
    now: float  # so that time left is right in a browser whose clock is not
    secret: str | None


def _adding(headers: list[tuple[bytes, bytes]], send: Send) -> Send:
    async def send_with(message: Message) -> None:
        if message["type"] == "http.response.start":
            own = [pair for pair in message["headers"] if pair[0].lower() not in dict(headers)]
            message = {**message, "headers": own + headers}
        await send(message)

    return send_with


async def _credentials(request: Request) -> tuple[str, str]:
    """Whether it is a ticket or a key, and which. No form can send JSON, so no other site can sign a browser in."""
    body = b""
    if request.headers.get("content-type") == "application/json":
        with suppress(ValueError, RecursionError, ClientDisconnect, TimeoutError):
            async with asyncio.timeout(HEAD_PATIENCE):
                async for piece in request.stream():
                    if len(body := body + piece) > _LONGEST_BODY:
                        raise ValueError
            match json.loads(body):
                case {"ticket": str(ticket)}:
                    return "ticket", ticket
                case {"key": str(key)}:
                    return "key", key
    raise invalid('send {"ticket": …} or {"key": …}, of at most 4 KiB, with Content-Type: application/json')


def _set_cookie(response: Response, scope: Scope, session: Session, value: str) -> None:
    """Its name is the session's own, since the consoles of two ports would otherwise share one."""
    lasts, secure = SESSION_LASTS * bool(value), origins.is_secure(scope)
    response.set_cookie(f"{_COOKIE}_{session.id}", value, lasts, secure=secure, httponly=True, samesite="strict")


class Console:
    def __init__(self, services: Services) -> None:
        self._services, self._sessions, self._assets = services, Sessions(services), Assets()
        self._used_until = 0.0

    @property
    def in_use(self) -> bool:
        return time.monotonic() < self._used_until

    async def ticket(self, scope: Scope, caller: Caller) -> ConsoleTicket:
        if SESSION in scope:
            raise denied("permission", "a session cannot get a ticket, since it could then renew itself")
        base = await self._services.listen_for_console() if scope[OWN_SOCKET] else ""
        made = await self._sessions.add(caller, ticket=True)
        self._used_until = time.monotonic() + _LINGER
        link = f"{base}{ROOT}#ticket={self._sessions.token('ticket', made)}"  # a browser sends no fragment
        return ConsoleTicket(url=link, expires_at=moment(made.expires_at))

    async def _catch_up(self) -> None:
        if self._services.cluster:
            await self._services.cluster.membership.catch_up()

    async def _session(self, request: Request) -> Session:
        secret = request.headers.get(_SECRET, "")
        name = f"{_COOKIE}_{secret.partition('.')[0]}="
        pairs = (pair.strip() for line in request.headers.getlist("cookie") for pair in line.split(";"))
        cookies = [pair.removeprefix(name) for pair in pairs if pair.startswith(name)][-_MOST_COOKIES:]
        return await self._sessions.find(secret, cookies, local=request.scope[CONSOLE_ONLY])

    async def _caller(self, scope: Scope, session: Session) -> Caller:
        await self._catch_up()
        scope["caller"], scope[SESSION] = (caller := self._sessions.caller(session)), session
        self._used_until = time.monotonic() + _LINGER
        return caller

    async def _describe(self, scope: Scope, session: Session, secret: str | None = None) -> Response:
        caller = await self._caller(scope, session)
        permissions = [each for each in Permission if each in caller.permissions]
        facts = {"tenant": session.tenant, "permissions": permissions, "version": __version__, "secret": secret}
        return json_response(Visitor.model_validate(vars(caller) | facts | {"now": time.time()}))

    async def _holder(self, key: str) -> Caller:
        await self._catch_up()
        try:
            caller = self._services.keyring.authenticate(key.strip().encode(errors="replace"))
        except SandyardError as error:
            if error.subtype != "unknown_key":
                raise
            raise unauthenticated(error.subtype, "this server knows no such key; copy all of it again") from None
        authorize(caller, Permission.READ)
        return caller

    async def _sign_in(self, request: Request) -> Response:
        kind, given = await _credentials(request)
        if kind == "ticket":
            session = await self._sessions.redeem(given, local=request.scope[CONSOLE_ONLY])
        else:
            session = await self._sessions.add(await self._holder(given), ticket=False)
        response = await self._describe(request.scope, session, self._sessions.token("secret", session))
        _set_cookie(response, request.scope, session, self._sessions.token("cookie", session))
        with suppress(SandyardError):
            await self._end(request, response)  # the one that this replaces
        return response

    async def _end(self, request: Request, response: Response) -> None:
        await self._sessions.end(session := await self._session(request))
        _set_cookie(response, request.scope, session, "")

    async def _session_route(self, request: Request) -> Response:
        if request.method == "POST":
            return await self._sign_in(request)
        if request.method == "DELETE":
            await self._end(request, response := Response(status_code=204))
            self._used_until = 0
            return response
        return await self._describe(request.scope, await self._session(request))

    def _check_host(self, scope: Scope) -> None:
        if self._services.cluster and PEER_HEADER in dict(scope["headers"]) and not is_page(scope["path"]):
            return  # the first server has, and the gate checks that it was one
        origins.check_host(scope, self._services.config.recent().server.console_hosts)

    async def serve(self, scope: Scope, receive: Receive, send: Send, api: Api) -> None:
        request, path = Request(scope, receive), scope["path"]
        is_file = is_page(path) and path != _SESSION_PATH and request.method in ("GET", "HEAD")
        send = _adding(origins.FOR_FILES if is_file else origins.FOR_DATA, send)
        response: Response | None = None
        try:
            self._check_host(scope)
            if is_file:
                response = self._assets.answer(path, request.headers.get("if-none-match"))
            elif path == "/":
                response = Response(status_code=307, headers={"Location": ROOT})
            else:
                origins.check_origin(scope)
                if path == _SESSION_PATH:
                    response = await self._session_route(request)
                else:
                    caller = await self._caller(scope, session := await self._session(request))
        except SandyardError as error:
            if error.subtype == "database":  # the caller may not be known yet
                message = "the server cannot reach its database; its log says why"
                error = SandyardError(ErrorCode.UNAVAILABLE, "database", message, retryable=True)
            scope["error"], response = error, error_response(error)
        if response:
            await response(scope, receive, send)
            return
        if not caller.key_id:  # another server could not check this session, and takes this one's word instead
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] not in (SECRET_HEADER, b"cookie")]
        with self._sessions.while_open(session, scope[CUT]):
            await api(scope, receive, send, caller)
