"""Real proxies on loopback: tinyproxy for HTTP, and microsocks for SOCKS 5. This needs root on Debian.

Each connects from an address of its own, so a service can tell which way a call came.
"""

import asyncio
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import quote

import trustme

from sandyard.testing.target import eventually
from support.engines import apt_install
from support.harness import free_port, listens

NAME = "api.provider.test"  # the proxies know it, as does a command that is run by `resolving`
PASSWORD = "pass_word-1"
_SOURCES = {"127.0.0.1": "direct", "127.0.0.2": "http", "127.0.0.3": "socks"}


def resolving(hosts, *command):
    """That command, with the given file as its only source of names."""
    (resolver := hosts.with_name("resolv.conf")).write_text("nameserver 127.0.0.4\noptions timeout:1 attempts:1\n")
    script = 'mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/resolv.conf && shift && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, hosts, resolver, *map(str, command)]


@contextmanager
def running_proxies(folder):
    for program, package in (("tinyproxy", "tinyproxy-bin"), ("microsocks", "microsocks")):
        if not shutil.which(program):
            apt_install(package)
    (hosts := folder / "hosts").write_text(f"127.0.0.1 localhost {NAME} only-{NAME}\n")
    http, socks = free_port(), free_port()
    (config := folder / "tinyproxy.conf").write_text(
        f"Listen 127.0.0.1\nPort {http}\nBind 127.0.0.2\nBasicAuth user {PASSWORD}\nLogLevel Critical\n"
    )
    commands = {
        http: ["tinyproxy", "-d", "-c", config],
        socks: ["microsocks", "-i", "127.0.0.1", "-p", socks, "-b", "127.0.0.3", "-u", "user", "-P", PASSWORD],
    }
    with ExitStack() as stack:
        for port, command in commands.items():
            process = stack.enter_context(subprocess.Popen(resolving(hosts, *command), stderr=subprocess.DEVNULL))
            stack.callback(process.kill)
            eventually(lambda port=port: listens(port))
        login = f"user:{quote(PASSWORD).replace('_', '%5F')}"
        yield SimpleNamespace(http=f"http://{login}@127.0.0.1:{http}", socks=f"socks5://{login}@127.0.0.1:{socks}")


class Entrance:
    """Relays connections to a port, with TLS in front at `tls_port`. `routes` has the ways that they came by."""

    def __init__(self, port, authority: trustme.CA):
        self._port, self.routes = port, set()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert(NAME, f"only-{NAME}").configure_cert(self._tls)
        self._sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        self.tls_port, self.plain_port = (each.getsockname()[1] for each in self._sockets)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()))

    async def _relay(self, reader, writer):
        async def copy(source, sink):
            with suppress(OSError), closing(sink):
                while data := await source.read(1 << 16):
                    sink.write(data)
                    await sink.drain()

        self.routes.add(_SOURCES[writer.get_extra_info("peername")[0]])
        answers, requests = await asyncio.open_connection("127.0.0.1", self._port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, requests), copy(answers, writer))

    async def _serve(self):
        servers = [
            await asyncio.start_server(self._relay, sock=listener, ssl=tls)
            for listener, tls in zip(self._sockets, (self._tls, None), strict=True)
        ]
        await asyncio.to_thread(self._closing.wait)
        for server in servers:
            server.close()

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()
