"""The sockets that a server listens on, and the limits on a stranger's connection."""

import asyncio
import os
import re
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sandyard.addresses import BACKLOG as BACKLOG
from sandyard.addresses import listening_socket, url_of
from sandyard.home import Home, socket_address
from sandyard.model.errors import invalid
from sandyard.model.units import KIB
from sandyard.server.e2b.addressing import is_for_a_port
from sandyard.streams import Stream, TransportStream, Wrapped

# Keys of a request's scope: whether it came over the home's socket, and a function that cuts its connection.
OWN_SOCKET, CUT = "sandyard.own_socket", "sandyard.cut"
FROM_PEER = "sandyard.from_peer"  # whether another server has passed it on
PEER_HEADER, PEER_BLOBS = b"sandyard-peer", "/peer/blobs"

MAX_HEAD = 64 * KIB
HEAD_PATIENCE = 10


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    tls: ssl.SSLContext | None
    certificate: str | None = None  # as PEM, without its chain
    advertised: str | None = None

    @property
    def url(self) -> str:
        return url_of(self.socket, tls=bool(self.tls))

    @property
    def own_host(self) -> str:
        """Under which other machines reach this very server."""
        host: str = self.socket.getsockname()[0]
        return self.advertised or (socket.gethostname() if host in ("0.0.0.0", "::") else host)

    @property
    def own_url(self) -> str:
        return url_of(self.socket, self.own_host, tls=bool(self.tls))


def on_home(home: Home) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    home.socket.unlink(missing_ok=True)
    with socket_address(home.socket) as address:
        listener.bind(address)
    home.socket.chmod(0o600)
    listener.listen(BACKLOG)
    return listener


def _tls(certificate: str, key: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    paths = [os.path.expanduser(path) for path in (certificate, key or certificate)]
    for path in paths:
        if not os.access(path, os.R_OK) or os.path.isdir(path):
            raise invalid(f"cannot read {path}; --tls-cert and --tls-key each name a PEM file", "tls")
    try:
        context.load_cert_chain(paths[0], paths[1], password=lambda: "")
    except OSError as error:
        advice = "give a PEM certificate with --tls-cert, and its own private key, not encrypted, with --tls-key"
        raise invalid(f"cannot use {' with '.join(dict.fromkeys(paths))} ({error.strerror}); {advice}", "tls") from None
    return context


def _first_certificate(path: str) -> str | None:
    with open(os.path.expanduser(path), errors="replace") as file:
        found = re.search("-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", file.read(), re.DOTALL)
    return found[0] if found else None


def on_address(address: str, certificate: str | None, key: str | None, advertised: str | None = None) -> Listener:
    if key and not certificate:
        raise invalid("--tls-key needs --tls-cert", "tls")
    if advertised is not None and not re.fullmatch(
        r"[A-Za-z0-9._-]{1,253}|\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*]?", advertised
    ):
        raise invalid(f"--advertise {advertised[:80]!r}: write a host's name or address, with no port", "listen")
    tls = _tls(certificate, key) if certificate else None
    pem = certificate and _first_certificate(certificate)
    return Listener(listening_socket(address), tls, pem, advertised and advertised.strip("[]"))


class Protocol(HttpToolsProtocol):
    """uvicorn would wait for a request's head for ever, and take any size of it."""

    _own_socket = _serving = False
    _head_size = 0
    _head: bytes | None = b""  # so far; None after its end
    on_port: Callable[[Stream], None] | None = None  # takes over a connection whose request is for a sandbox's port
    _patience: asyncio.TimerHandle | None = None

    def _await_head(self) -> None:
        if not (self._own_socket or self._patience):
            self._patience = self.loop.call_later(HEAD_PATIENCE, self.transport.abort)

    def _stop_waiting(self) -> None:
        if self._patience:
            self._patience.cancel()
        self._patience, self._head_size = None, 0

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _hand_over(self, ahead: bytes, taker: Callable[[Stream], None]) -> None:
        self._stop_waiting()
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        taker(Wrapped(TransportStream(self.transport), ahead))

    def data_received(self, data: bytes) -> None:
        if self.on_port and self._head is not None and not self._serving:
            self._head += data
            head, whole, _ = self._head.partition(b"\r\n\r\n")
            if whole and is_for_a_port(head):
                self._hand_over(self._head, self.on_port)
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
        self.scope.update({OWN_SOCKET: self._own_socket, CUT: self.transport.abort})  # type: ignore[misc]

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


class HomeProtocol(Protocol):
    """For the home's socket alone."""

    _own_socket = True
