# Written by scripts/generate-sync from ../_async. Change that, and run it again.
"""A sandbox's way out, and the ways in to it."""

import base64
import builtins
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from sandyard.client.endpoint import request_id_or_new
from sandyard.client.wire import BrokenStreamError
from sandyard.model.base import Model
from sandyard.model.capabilities import Diagnosis
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.files import Changed
from sandyard.model.network import Exposure, NetworkSetting, Preview
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.units import MIB, DurationLike
from sandyard.model.validation import parse

from . import runtime
from .transport import Transport, json_lines


class Network:
    def __init__(self, transport: Transport, path: str) -> None:
        self._transport, self._path = transport, f"{path}/network"

    def set(
        self,
        mode: str | None = None,
        allow: str | Sequence[str] = (),
        *,
        deny: str | Sequence[str] = (),
        request_id: str | None = None,
    ) -> SandboxInfo:
        """Replaces what it may reach, and cuts every connection that is no longer allowed."""
        body = parse(NetworkSetting, {"allow": allow or [], "deny": deny or []} | ({"mode": mode} if mode else {}))
        options = {"body": body, "request_id": request_id_or_new(request_id), "patient": True}
        return self._transport.call(SandboxInfo, "PUT", self._path, **options)

    def probe(self, target: str) -> Diagnosis:
        """Tries a URL or HOST:PORT from within. If it is not `ready`, the last check is the layer that failed."""
        return self._transport.call(Diagnosis, "POST", f"{self._path}/probe", body={"target": target}, patient=True)


class Tunnel:
    """One TCP connection. It can be read and written at the same time."""

    def __init__(self, transport: Transport, path: str, lines: Generator[dict[str, Any]]) -> None:
        self._transport, self._path, self._lines = transport, path, lines
        self._ended = False

    def read(self) -> bytes:
        """Empty once the other end has no more to say."""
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
        options = {"content": data, "query": {"close": close}, "repeatable": False, "patient": True}
        self._transport.call(Model, "POST", self._path, **options)

    def write(self, data: bytes) -> None:
        for start in range(0, len(data), MIB):
            self._send(data[start : start + MIB], close=False)

    def finish(self) -> None:
        """Says that no more will be written."""
        self._send(b"", close=True)


class Ports:
    """For servers that listen on the sandbox's loopback."""

    def __init__(self, transport: Transport, path: str) -> None:
        self._transport, self._path = transport, path

    def expose(
        self, port: int, *, ttl: DurationLike = "1h", public: bool = False, request_id: str | None = None
    ) -> Preview:
        """Its `url` serves HTTP and WebSockets to whoever has it, for `ttl`. An earlier one stops working."""
        options = {"body": parse(Exposure, {"port": port, "ttl": ttl, "public": public})}
        return self._transport.call(
            Preview, "POST", f"{self._path}/ports", request_id=request_id_or_new(request_id), **options
        )

    def list(self) -> builtins.list[Preview]:
        return self._transport.pages(Preview, f"{self._path}/ports", {})

    def close(self, port: int, *, request_id: str | None = None) -> Changed:
        """Revokes its URL, and cuts its connections."""
        path = f"{self._path}/ports/{parse(Exposure, {'port': port}).port}"
        return self._transport.call(Changed, "DELETE", path, request_id=request_id_or_new(request_id))

    @contextmanager
    def connect(self, port: int) -> Iterator[Tunnel]:
        path = f"{self._path}/tunnels"
        with (
            self._transport.open("POST", path, query={"port": port}) as answer,
            runtime.closing(json_lines(answer)) as lines,
        ):
            try:
                first = next(lines)
            except (BrokenStreamError, StopIteration) as error:
                raise self._transport.endpoint.unreachable(str(error), None, sent=True) from None
            yield Tunnel(self._transport, f"{path}/{first['tunnel_id']}", lines)
