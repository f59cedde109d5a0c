"""The sockets that a server listens on."""

import asyncio
import os
import re
import socket
import ssl
from contextlib import closing
from dataclasses import dataclass

from sandyard.addresses import BACKLOG, listening_socket, url_of
from sandyard.home import Home, socket_address
from sandyard.model.errors import invalid
from sandyard.streams import SocketStream, Stream, pump

_HOST = re.compile(r"[A-Za-z0-9._-]{1,253}|\[?[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*]?")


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
        """The name under which other machines reach this very server."""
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
    if advertised is not None and not _HOST.fullmatch(advertised):
        raise invalid(f"--advertise {advertised[:80]!r}: write a host's name or address, with no port", "listen")
    tls = _tls(certificate, key) if certificate else None
    pem = certificate and _first_certificate(certificate)
    return Listener(listening_socket(address), tls, pem, advertised and advertised.strip("[]"))


class LaterSockets:
    """The sockets that turn up while a server runs. Its parts put them here, and its HTTP server takes them."""

    def __init__(self) -> None:
        self.queue: asyncio.Queue[Listener | socket.socket] = asyncio.Queue()
        self._for_console: Listener | None = None

    def console_url(self) -> str:
        """Return the URL of the console's port on loopback, which is opened at the first call."""
        if not self._for_console:
            self._for_console = on_address("127.0.0.1:0", None, None)
            self.queue.put_nowait(self._for_console)
        return self._for_console.url

    async def serve_sandbox(self, inside: Stream) -> None:
        """Connect a sandbox that has inherited a key to the API."""
        ours, theirs = socket.socketpair()
        with closing(SocketStream(ours)) as api:
            self.queue.put_nowait(theirs)
            await pump(inside, api)
