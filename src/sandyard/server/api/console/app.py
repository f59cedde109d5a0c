"""Serves the console's files, signs browsers in and out, and hands their other calls to the API."""

import asyncio
import hashlib
import json
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from sandyard.model.access import Caller, Permission, Role
from sandyard.model.base import Model
from sandyard.model.errors import ErrorCode, SandyardError, invalid
from sandyard.model.units import KIB
from sandyard.server.api.auth import for_strangers, key_holder
from sandyard.server.api.console import origins
from sandyard.server.api.console.addressing import ROOT, SECRET_HEADER, is_page
from sandyard.server.api.outputs import error_response, json_response
from sandyard.server.api.scope import CONSOLE_ONLY, CUT, HEAD_TIMEOUT, SESSION
from sandyard.server.control.admission.identity import authorize
from sandyard.server.control.cluster.peers import PEER_HEADER
from sandyard.server.control.sessions import SESSION_TTL, Session
from sandyard.server.gateway.heads import CONSOLE_COOKIE
from sandyard.server.services import Services
from sandyard.version import __version__

Api = Callable[[Scope, Receive, Send, Caller], Awaitable[None]]

_SESSION_PATH = f"{ROOT}/session"
_COOKIE = CONSOLE_COOKIE.decode()
_SECRET = SECRET_HEADER.decode()
_MAX_BODY, _MAX_COOKIES = 4 * KIB, 32
_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class SessionInfo(Model):
    tenant: str
    owner: str
    role: Role
    permissions: list[Permission]
    all_tenants: bool
    version: str
    now: float  # so that time left is right in a browser whose clock is not
    secret: str | None


@cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Load all files with their media types, so that no path of a request reaches the file system."""
    files = {
        f"{ROOT}/{path.relative_to(_FOLDER)}": (path.read_bytes(), _TYPES[path.suffix])
        for path in _FOLDER.rglob("*")
        if path.suffix in _TYPES
    }
    page, media_type = files.pop(f"{ROOT}/index.html")
    # Or a browser would learn of each module only from the one that imports it, a round trip later.
    modules = (path for path in sorted(files) if path.endswith(".js") and path.encode() not in page)
    links = "".join(f'<link rel="modulepreload" href="{path}">' for path in modules).encode()
    files[ROOT] = files[f"{ROOT}/"] = page.replace(b"</head>", links + b"</head>"), media_type
    return files


def _file(path: str, cached: str | None) -> Response:
    if path not in _files():
        raise SandyardError(ErrorCode.NOT_FOUND, "bad_route", f"there is no such page; the console is at {ROOT}")
    content, media_type = _files()[path]
    headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:32]}"'}
    return Response(None, 304, headers) if cached == headers["ETag"] else Response(content, 200, headers, media_type)


def _adding(headers: list[tuple[bytes, bytes]], send: Send) -> Send:
    async def send_with(message: Message) -> None:
        if message["type"] == "http.response.start":
            own = [pair for pair in message["headers"] if pair[0].lower() not in dict(headers)]
            message = {**message, "headers": own + headers}
        await send(message)

    return send_with


async def _credentials(request: Request) -> tuple[str, str]:
    """Return "ticket" or "key", and its value. No form can send JSON, so no other site can sign a browser in."""
    body = b""
    if request.headers.get("content-type") == "application/json":
        with suppress(ValueError, RecursionError, ClientDisconnect, TimeoutError):
            async with asyncio.timeout(HEAD_TIMEOUT):
                async for piece in request.stream():
                    if len(body := body + piece) > _MAX_BODY:
                        raise ValueError
            match json.loads(body):
                case {"ticket": str(ticket)}:
                    return "ticket", ticket
                case {"key": str(key)}:
                    return "key", key
    raise invalid('send {"ticket": …} or {"key": …}, of at most 4 KiB, with Content-Type: application/json')


def _set_cookie(response: Response, scope: Scope, session: Session, value: str) -> None:
    """Set a cookie that is named for its session, since the consoles of two ports would otherwise share one."""
    max_age = SESSION_TTL if value else 0
    secure = origins.is_secure(scope)
    response.set_cookie(f"{_COOKIE}_{session.id}", value, max_age, secure=secure, httponly=True, samesite="strict")


class Console:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._sessions = services.sessions

    async def _session(self, request: Request) -> Session:
        secret = request.headers.get(_SECRET, "")
        name = f"{_COOKIE}_{secret.partition('.')[0]}="
        pairs = (pair.strip() for line in request.headers.getlist("cookie") for pair in line.split(";"))
        cookies = [pair.removeprefix(name) for pair in pairs if pair.startswith(name)][-_MAX_COOKIES:]
        return await self._sessions.find(secret, cookies, local=request.scope[CONSOLE_ONLY])

    async def _caller(self, scope: Scope, session: Session) -> Caller:
        await self._services.keyring.catch_up()
        caller = scope["caller"] = self._sessions.caller(session)
        scope[SESSION] = session
        return caller

    async def _describe(self, scope: Scope, session: Session, secret: str | None = None) -> Response:
        caller = await self._caller(scope, session)
        permissions = [each for each in Permission if each in caller.permissions]
        facts = {"tenant": session.tenant, "permissions": permissions, "version": __version__, "secret": secret}
        return json_response(SessionInfo.model_validate(vars(caller) | facts | {"now": time.time()}))

    async def _holder(self, key: str) -> Caller:
        await self._services.keyring.catch_up()
        advice = "this server knows no such key; copy all of it again"
        caller = key_holder(self._services.keyring, key.strip().encode(errors="replace"), advice)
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
        session = await self._session(request)
        await self._sessions.end(session)
        _set_cookie(response, request.scope, session, "")

    async def _session_route(self, request: Request) -> Response:
        if request.method == "POST":
            return await self._sign_in(request)
        if request.method == "DELETE":
            response = Response(status_code=204)
            await self._end(request, response)
            return response
        return await self._describe(request.scope, await self._session(request))

    def _check_host(self, scope: Scope) -> None:
        if self._services.peers and PEER_HEADER in dict(scope["headers"]) and not is_page(scope["path"]):
            return  # the first server has, and the authenticator checks that it was one
        origins.check_host(scope, self._services.config.recent().server.console_hosts)

    async def serve(self, scope: Scope, receive: Receive, send: Send, api: Api) -> None:
        request, path = Request(scope, receive), scope["path"]
        is_file = is_page(path) and path != _SESSION_PATH and request.method in ("GET", "HEAD")
        send = _adding(origins.FOR_FILES if is_file else origins.FOR_DATA, send)
        response: Response | None = None
        try:
            self._check_host(scope)
            if is_file:
                response = _file(path, request.headers.get("if-none-match"))
            elif path == "/":
                response = Response(status_code=307, headers={"Location": ROOT})
            else:
                origins.check_origin(scope)
                if path == _SESSION_PATH:
                    response = await self._session_route(request)
                else:
                    session = await self._session(request)
                    caller = await self._caller(scope, session)
        except SandyardError as cause:
            error = scope["error"] = for_strangers(cause)
            response = error_response(error)
        if response:
            await response(scope, receive, send)
            return
        if not caller.key_id:  # another server could not check this session, and takes this one's word instead
            scope["headers"] = [pair for pair in scope["headers"] if pair[0] not in (SECRET_HEADER, b"cookie")]
        with self._sessions.while_open(session, scope[CUT]):
            await api(scope, receive, send, caller)
