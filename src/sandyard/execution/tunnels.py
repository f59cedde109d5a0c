"""Connections to a port on a sandbox's loopback."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address
from typing import cast

from sandyard.backends.contract import Networked
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.requests import new_id
from sandyard.lifecycle.service import Lifecycle, require_feature
from sandyard.model.access import Caller
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.streams import Stream, Wrapped

_MOST_CALLS = 256  # of one sandbox, so that its commands always have channels left
_PATIENCE = 10


class _InUse(Wrapped):
    """Keeps its sandbox from being idle."""

    def __init__(self, inner: Stream, using: ExitStack) -> None:
        super().__init__(inner)
        self._using = using

    def close(self) -> None:
        super().close()
        self._using.close()


async def dial(live: Live, port: int) -> Stream:
    """A server that listens on `localhost` may have taken either address."""
    if live.calls >= _MOST_CALLS:
        raise ConnectionError(f"the sandbox has {_MOST_CALLS} calls and connections open, which is the limit")
    problems = []
    with ExitStack() as using:
        using.enter_context(live.in_use())
        for address in (IPv4Address("127.0.0.1"), IPv6Address("::1")):
            try:
                inner = await asyncio.wait_for(cast(Networked, live.plane).dial(address, port), _PATIENCE)
                return _InUse(inner, using.pop_all())
            except OSError as error:
                problems.append(str(error) or "no answer")
    raise ConnectionError(f"nothing answers on port {port} of the sandbox's loopback ({problems[0]})")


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

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._open: dict[str, _Tunnel] = {}

    async def open(self, caller: Caller, reference: str, port: int) -> AsyncGenerator[str | bytes]:
        """Yields its ID, then what it reads, which ends with an empty piece. It lasts until the writing ends too."""
        live, tunnel_id = await self._lifecycle.attach(caller, reference), new_id("tun_")
        require_feature(live.record, "ports")
        try:
            with closing(await dial(live, port)) as stream:
                tunnel = self._open[tunnel_id] = _Tunnel(caller, live.record.id, stream)
                yield tunnel_id
                while data := await stream.read():
                    yield data
                yield b""
                await tunnel.finished.wait()
                await stream.settle()
        except OSError as error:
            raise _broken(error, live.record.id) from None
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
