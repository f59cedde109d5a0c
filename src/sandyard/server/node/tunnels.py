"""TCP connections to a port on a sandbox's loopback, carried over HTTP."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import closing
from dataclasses import dataclass, field

from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.server.control.idempotency import new_id
from sandyard.server.node.runners import Runners
from sandyard.streams import Stream


@dataclass
class _Tunnel:
    caller: Caller
    sandbox_id: str
    stream: Stream
    finished: asyncio.Event = field(default_factory=asyncio.Event)


def _broken(error: OSError, sandbox_id: str) -> SandyardError:
    return SandyardError(ErrorCode.CONFLICT, "port_closed", str(error) or "the connection broke", sandbox_id=sandbox_id)


class Tunnels:
    """Over HTTP, one answer carries all that a tunnel reads, and each write is a request."""

    def __init__(self, runners: Runners) -> None:
        self._runners = runners
        self._open: dict[str, _Tunnel] = {}

    async def connect(self, caller: Caller, reference: str, port: int) -> tuple[str, Stream]:
        """Return the sandbox's ID, and a connection to a port on its loopback."""
        connection = await self._runners.connect(caller, reference)
        connection.record.require("ports")
        try:
            return connection.record.id, await connection.dial(port)
        except OSError as error:
            raise _broken(error, connection.record.id) from None

    async def open(self, caller: Caller, sandbox_id: str, stream: Stream) -> AsyncGenerator[str | bytes]:
        """Yield its ID, then what it reads, which ends with an empty piece. It lasts until the writing ends too."""
        tunnel_id = new_id("tun_")
        try:
            with closing(stream):
                tunnel = self._open[tunnel_id] = _Tunnel(caller, sandbox_id, stream)
                yield tunnel_id
                while data := await stream.read():
                    yield data
                yield b""
                await tunnel.finished.wait()
                await stream.settle()
        except OSError as error:
            raise _broken(error, sandbox_id) from None
        finally:
            self._open.pop(tunnel_id, None)

    async def write(self, caller: Caller, reference: str, tunnel_id: str, data: bytes, *, close: bool) -> None:
        tunnel = self._open.get(tunnel_id)
        if not (tunnel and tunnel.caller == caller and tunnel.sandbox_id == reference):
            raise SandyardError(ErrorCode.NOT_FOUND, "tunnel_not_found", "this key has no such tunnel open")
        try:
            await tunnel.stream.write(data)
            if close:
                await tunnel.stream.finish()
                tunnel.finished.set()
        except OSError as error:
            raise _broken(error, reference) from None
