# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A sandbox's outbound network, and access to its ports."""

import base64
import builtins
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sandyard.client.http import BrokenStreamError
from sandyard.model.base import Model
from sandyard.model.capabilities import Diagnosis
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.files import Changed
from sandyard.model.network import NetworkSetting, Preview, PreviewRequest
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.units import MIB, DurationLike
from sandyard.model.validation import parse

from .transport import Resource, Transport


class Network(Resource):
    def set(
        self,
        mode: str | None = None,
        allow: str | Sequence[str] = (),
        *,
        deny: str | Sequence[str] = (),
        request_id: str | None = None,
    ) -> SandboxInfo:
        """Replace what the sandbox may reach, and cut every connection that is no longer allowed."""
        body = parse(NetworkSetting, {"allow": allow or [], "deny": deny or []} | ({"mode": mode} if mode else {}))
        return self._transport.change(SandboxInfo, "PUT", self._path, request_id, body=body, no_timeout=True)

    def probe(self, target: str) -> Diagnosis:
        """Try a URL or HOST:PORT from inside. If the result is not `ready`, its last check is the layer that failed."""
        body = {"target": target}
        return self._transport.call(Diagnosis, "POST", f"{self._path}/probe", body=body, no_timeout=True)


class Tunnel(Resource):
    """One TCP connection. It can be read and written at the same time."""

    def __init__(self, transport: Transport, path: str, lines: Generator[dict[str, Any]]) -> None:
        super().__init__(transport, path)
        self._lines = lines
        self._ended = False

    def read(self) -> bytes:
        """Return the next bytes, or no bytes once the other end has finished."""
        cause: object = "the server closed it"
        try:
            while not self._ended and (line := next(self._lines, None)):
                if line["type"] == "data":
                    self._ended = not line["data"]
                    return base64.b64decode(line["data"])
        except BrokenStreamError as error:
            cause = error
        if self._ended:
            return b""
        raise SandyardError(ErrorCode.UNAVAILABLE, "tunnel_broken", f"the tunnel broke ({cause})", effect="unknown")

    def _send(self, data: bytes, *, close: bool) -> None:
        options = {"content": data, "query": {"close": close}, "repeatable": False, "no_timeout": True}
        self._transport.call(Model, "POST", self._path, **options)

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MIB):
            self._send(data[start : start + MIB], close=False)

    def finish(self) -> None:
        """Tell the other end that nothing more will be written."""
        self._send(b"", close=True)


class Ports(Resource):
    """Access to servers that listen on the sandbox's loopback."""

    def expose(
        self, port: int, *, ttl: DurationLike = "1h", public: bool = False, request_id: str | None = None
    ) -> Preview:
        """Create a URL that serves a port's HTTP and WebSockets for `ttl`. The port's earlier URL stops working."""
        body = parse(PreviewRequest, {"port": port, "ttl": ttl, "public": public})
        return self._transport.change(Preview, "POST", f"{self._path}/ports", request_id, body=body)

    def list(self) -> builtins.list[Preview]:
        return self._transport.pages(Preview, f"{self._path}/ports")

    def close(self, port: int, *, request_id: str | None = None) -> Changed:
        """Revoke a port's URL, and cut its connections."""
        path = f"{self._path}/ports/{parse(PreviewRequest, {'port': port}).port}"
        return self._transport.change(Changed, "DELETE", path, request_id)

    @contextmanager
    def connect(self, port: int) -> Iterator[Tunnel]:
        """Open a TCP connection to a port in the sandbox."""
        path = f"{self._path}/tunnels"
        with self._transport.lines("POST", path, query={"port": port}) as lines:
            try:
                first = next(lines)
            except (BrokenStreamError, StopIteration) as error:
                raise self._transport.endpoint.unreachable(str(error), None, sent=True) from None
            yield Tunnel(self._transport, f"{path}/{first['tunnel_id']}", lines)
