"""A small internet of a test's own.

The test's thread moves into a new network namespace, where every IPv4 address is its own loopback's.
So whatever it starts reaches only these servers, even at an address that looks public.
"""

import ctypes
import fcntl
import json
import re
import select
import socket
import socketserver
import ssl
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import trustme

from sandyard.backends import redirect

PUBLIC, PRIVATE = "11.22.33.44", "10.9.8.7"
_NEW_NETWORK, _SET_FLAGS, _UP = 0x40000000, 0x8914, 0x49


@contextmanager
def own_network():
    libc = ctypes.CDLL(None)
    with open("/proc/thread-self/ns/net") as before:
        assert libc.unshare(_NEW_NETWORK) == 0
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
            for _, message in redirect.steps()[1:]:  # the address and the route, without the redirection
                with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as kernel:
                    kernel.send(bytes.fromhex(message))
            yield
        finally:
            assert libc.setns(before.fileno(), _NEW_NETWORK) == 0


class _Dns(socketserver.BaseRequestHandler):
    def handle(self):
        query, listener = self.request
        end = query.index(b"\0", 12)
        name = re.sub(r"[\0-\x1f]", ".", query[13:end].decode())
        self.server.world.looked_up.append(name)
        addresses = self.server.world.names.get(name, [PUBLIC] * name.endswith(".site.test"))
        records = [socket.inet_aton(each) for each in addresses] if query[end + 2] == 1 else []
        head = query[:2] + struct.pack(">5H", 0x8180 if addresses else 0x8183, 1, len(records), 0, 0)
        body = b"".join(b"\xc0\x0c" + struct.pack(">HHIH", 1, 1, 0, 4) + record for record in records)
        listener.sendto(head + query[12 : end + 5] + body, self.client_address)


def join(one, other):
    with suppress(OSError):
        while data := (ready := select.select([one, other], [], [])[0][0]).recv(65536):
            (other if ready is one else one).sendall(data)


class _Web(SimpleHTTPRequestHandler):
    """Serves the world's folder and `/echo`, and is also a proxy."""

    def __init__(self, request, address, server):
        super().__init__(request, address, server, directory=server.world.folder)

    def log_message(self, *_):
        pass

    def _note(self):
        seen = {"address": self.connection.getsockname()[0], "path": self.path, **self.headers}
        self.server.world.requests.append(seen)
        return seen

    def do_GET(self):
        seen = self._note()
        if not self.path.startswith("/echo"):
            super().do_GET()
            return
        self.send_response(200)
        self.end_headers()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.wfile.write(json.dumps(seen | {"body": body}).encode())

    do_POST = do_TRACE = do_GET

    def do_CONNECT(self):
        host, _, port = self._note()["path"].partition(":")
        with socket.create_connection((PUBLIC if host.endswith(".test") else host, int(port))) as upstream:
            self.send_response(200)
            self.end_headers()
            join(self.connection, upstream)


class _Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError):
            while data := self.request.recv(1 << 18):
                self.request.sendall(data)
            self.request.sendall(b"end")


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_):
        pass


class World:
    """Names below site.test are public. Port 7 echoes, 80 and 3128 serve HTTP, and 443 HTTPS."""

    def __init__(self, folder, closers):
        self.folder, self.names, self.looked_up, self.requests = folder, {}, [], []
        folder.mkdir()
        (folder / "index.html").write_text("hello\n")
        authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("*.site.test", "mirror.corp.test").configure_cert(tls)
        resolvers = re.findall(r"^nameserver\s+([0-9.]+)\s", Path("/etc/resolv.conf").read_text() + "\n", re.M)
        servers = [socketserver.ThreadingUDPServer((each, 53), _Dns) for each in {*resolvers, "127.0.0.1"}]
        servers += [_Server(("", port), kind) for port, kind in ((7, _Echo), (80, _Web), (3128, _Web), (443, _Web))]
        servers[-1].socket = tls.wrap_socket(servers[-1].socket, server_side=True, do_handshake_on_connect=False)
        for server in servers:
            server.world = self
            closers.enter_context(server)
            closers.callback(server.shutdown)
            threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()


@contextmanager
def world_in(folder):
    with own_network(), ExitStack() as closers:
        yield World(folder, closers)
