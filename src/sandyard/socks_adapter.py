"""An HTTP proxy on loopback that leads to a SOCKS5 proxy, for a library that speaks only the former."""

import base64
import hmac
import secrets
import socket
import socketserver
import threading
from contextlib import suppress
from functools import cache
from urllib.parse import unquote, urlsplit

import socks

_LARGEST_HEAD = 64 << 10
_TIMEOUT = 30


def _copy(source: socket.socket, sink: socket.socket) -> None:
    """Copy until the source ends, and then end the other direction too."""
    with suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class _Adapter(socketserver.ThreadingTCPServer):
    """The proxy's server. It has its own password, so that other local users cannot borrow the SOCKS login."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, proxy: str) -> None:
        super().__init__(("127.0.0.1", 0), _Relay)
        self.proxy = urlsplit(proxy)
        self.login = f"sandyard:{secrets.token_hex(16)}"

    def accepts(self, head: bytes) -> bool:
        expected = base64.b64encode(self.login.encode())
        return any(hmac.compare_digest(word, expected) for word in head.split())

    def connect(self, host: str | None, port: int) -> socket.socket:
        connection: socket.socket = socks.create_connection(
            (host, port),
            timeout=_TIMEOUT,
            proxy_type=socks.SOCKS5,
            proxy_addr=self.proxy.hostname,
            proxy_port=self.proxy.port,
            proxy_username=unquote(self.proxy.username or ""),
            proxy_password=unquote(self.proxy.password or ""),
        )
        return connection


class _Relay(socketserver.BaseRequestHandler):
    """A handler that relays a connection to the host in its first request. A client uses it for no other host."""

    server: _Adapter
    request: socket.socket

    def _read_head(self) -> bytes:
        data = b""
        while b"\r\n\r\n" not in data:
            if len(data) > _LARGEST_HEAD or not (piece := self.request.recv(4096)):
                raise ConnectionError
            data += piece
        return data

    def handle(self) -> None:
        with suppress(OSError, ValueError):  # the client sees a closed connection, and reports that
            self.request.settimeout(_TIMEOUT)
            if not self.server.accepts(start := self._read_head()):
                self.request.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\nContent-Length: 0\r\n\r\n")
                return
            method, target, _ = start.decode("latin-1").split(" ", 2)
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            with self.server.connect(url.hostname, url.port or 80) as remote:
                for each in (self.request, remote):
                    each.settimeout(None)
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if method == "CONNECT":
                    self.request.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                else:
                    remote.sendall(start)
                answers = threading.Thread(target=_copy, args=(remote, self.request), daemon=True)
                answers.start()
                _copy(self.request, remote)
                answers.join()


@cache
def http_proxy_for(socks_proxy: str) -> str:
    """Return the URL of the adapter for that proxy, which runs until the process ends."""
    adapter = _Adapter(socks_proxy)
    threading.Thread(target=adapter.serve_forever, args=[3600], name="socks-adapter", daemon=True).start()
    return f"http://{adapter.login}@127.0.0.1:{adapter.server_address[1]}"
