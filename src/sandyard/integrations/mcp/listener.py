"""The streamable HTTP transport, behind a check of each request's origin and token."""

import hmac
import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from sandyard.addresses import url_of
from sandyard.model.errors import invalid

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9.:_\[\]-]+")


def parse_origin(text: str) -> str:
    """Return it as a browser would send it: in lower case, with no final slash and no default port."""
    if not _ORIGIN.fullmatch(origin := text.lower().removesuffix("/")):
        raise invalid(f"--origin {text[:80]!r}: write SCHEME://HOST[:PORT], as in https://agent.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the caller, which has sandboxes to delete."""
        yield


class Listener:
    """An HTTP server for its own origin and the given ones. Other loopback ports can be a sandbox's previews."""

    def __init__(self, listening: socket.socket, token: str, origins: Sequence[str]) -> None:
        self._socket = listening
        self._authorization = os.fsencode(f"Bearer {token}")
        own = (parse_origin(url_of(listening, host)) for host in ("localhost", "127.0.0.1", "::1", None))
        self._origins = {*own, *origins}

    def _refusal(self, headers: Headers) -> JSONResponse | None:
        """Check the origin and the token. `Host` is no evidence, since a DNS-rebinding page controls it too."""
        if foreign := [origin for origin in headers.getlist("origin") if origin.lower() not in self._origins]:
            message = f"the origin {foreign[0][:200]!r} is not allowed; to allow it, give `sandyard mcp` --origin"
            return JSONResponse({"jsonrpc": "2.0", "error": {"code": -32600, "message": message}}, 403)
        if not hmac.compare_digest(headers.get("authorization", "").encode("latin-1"), self._authorization):
            message = "send `Authorization: Bearer TOKEN`, with the token of this `sandyard mcp`"
            return JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        return None

    async def serve(self, server: MCPServer[None]) -> None:
        # The library's own check needs a list of hosts too, and a proxy in front can send any.
        any_host = TransportSecuritySettings(enable_dns_rebinding_protection=False)
        # Not stateless, since an older client cancels a call through its session.
        tools = server.streamable_http_app(transport_security=any_host, session_idle_timeout=24 * 3600)

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            refusal = None if scope["type"] == "lifespan" else self._refusal(Headers(scope=scope))
            await (refusal or tools)(scope, receive, send)

        await _Server(uvicorn.Config(app, ws="none", log_level="warning")).serve([self._socket])
