"""The HTTP protocol of each kind of socket, with the limits on a stranger's connection."""

import asyncio
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from sandyard.server.api.e2b.addressing import is_for_a_port
from sandyard.server.api.scope import CONSOLE_ONLY, CUT, HEAD_TIMEOUT, MAX_HEAD, OWN_SOCKET
from sandyard.streams import Stream, TransportStream, Wrapped

_SILENCE = 30  # seconds after which a peer that acknowledges nothing is taken to have vanished
_TCP_INFO = struct.Struct("2xBB52xI")  # retransmissions, unanswered probes, and milliseconds since the last ACK


class Protocol(HttpToolsProtocol):
    """Limits the time and the size of a request's head, which uvicorn does not."""

    _own_socket = _console_only = _serving = False
    _head_size = 0
    _head: bytes | None = b""  # so far; None after its end
    _on_port: Callable[[Stream], None] | None = None
    _head_timer: asyncio.TimerHandle | None = None
    _peer_check: asyncio.TimerHandle | None = None

    def _await_head(self) -> None:
        if not (self._own_socket or self._head_timer):
            self._head_timer = self.loop.call_later(HEAD_TIMEOUT, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer, self._head_size = None, 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._stop_checking_peer()
        super().connection_lost(exc)

    def _check_peer(self) -> None:
        """Cut a peer that has vanished. A command waits for its reader, and TCP would take a quarter of an hour to give
        it up. One that is only slow still answers the probes of its closed window."""
        self._peer_check = self.loop.call_later(_SILENCE / 6, self._check_peer)
        with suppress(OSError):
            peer = self.transport.get_extra_info("socket")
            info = peer.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            retransmissions, probes, silence = _TCP_INFO.unpack(info)
            if max(retransmissions, probes) > 1 and silence > _SILENCE * 1000:
                self.transport.abort()

    def _stop_checking_peer(self) -> None:
        if self._peer_check:
            self._peer_check.cancel()

    def pause_writing(self) -> None:
        super().pause_writing()
        if not self._own_socket and hasattr(socket, "TCP_INFO"):
            self._peer_check = self.loop.call_later(_SILENCE, self._check_peer)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_checking_peer()

    def _hand_over(self, ahead: bytes, taker: Callable[[Stream], None]) -> None:
        self._stop_waiting()
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        taker(Wrapped(TransportStream(self.transport), ahead))

    def data_received(self, data: bytes) -> None:
        if self._on_port and self._head is not None and not self._serving:
            self._head += data
            head, whole, _ = self._head.partition(b"\r\n\r\n")
            if whole and is_for_a_port(head):
                self._hand_over(self._head, self._on_port)
                return
            if len(self._head) > MAX_HEAD:
                self._head = None
        if not self._serving:  # so it is a head, or the rest of a body that was refused
            self._await_head()
        super().data_received(data)
        if self._head_size and not self._own_socket and not self.transport.is_closing():
            self._head_size += len(data)
            if self._head_size > MAX_HEAD:
                self.send_400_response("The request line and headers are longer than the limit of 64 KiB.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_size = 1
        ours = {OWN_SOCKET: self._own_socket, CONSOLE_ONLY: self._console_only, CUT: self.transport.abort}
        self.scope.update(ours)  # type: ignore[typeddict-item]

    def on_headers_complete(self) -> None:
        if not self._own_socket and len(self.url) + sum(len(name + value) for name, value in self.headers) > MAX_HEAD:
            raise OverflowError  # the parser answers 400
        self._stop_waiting()
        self._serving, self._head = True, None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head = b""
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._serving = bool(self.pipeline)
        super().on_response_complete()


class ApiProtocol(Protocol):
    """Serves calls that need a key. `on_port` takes over a connection whose request is for a sandbox's port, before it
    is parsed, so that WebSockets pass as they do for previews."""

    def __init__(self, config: Config, state: ServerState, on_port: Callable[[Stream], None]) -> None:
        super().__init__(config, state, {})
        self._on_port = on_port


class HomeProtocol(Protocol):
    """Serves the home's socket, where a call needs no key."""

    _own_socket = True


class ConsoleProtocol(Protocol):
    """Serves a port on loopback, where every call needs a session."""

    _console_only = True
