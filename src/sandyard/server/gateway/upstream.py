"""Looks names up on the host, and connects from it, directly or through a proxy."""

import asyncio
import base64
import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from ipaddress import ip_address
from urllib.parse import SplitResult, unquote, unquote_to_bytes, urlsplit

from socksio import ProtocolError, socks5

from sandyard import outbound
from sandyard.model.errors import SandyardError
from sandyard.server.gateway.heads import read_head
from sandyard.server.gateway.rules import Address
from sandyard.streams import SocketStream, Stream, Tls, Wrapped

_TIMEOUT = 10  # for each address
_MAX_TRIED = 4
_PROXY_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_SOCKS_SIZES = {1: 4, 4: 16}  # of an address, by its type; a name gives its own

# Its own, so that slow look-ups hold up nothing else.
_LOOKUPS = ThreadPoolExecutor(64, "lookup")


@cache
def authorities() -> ssl.SSLContext:
    try:
        outbound.authorities()  # OpenSSL itself passes over a wrong SSL_CERT_FILE in silence
    except SandyardError as error:
        raise ConnectionError(f"the server's {error.message}") from None
    return ssl.create_default_context()


async def resolve(name: str) -> list[Address]:
    """Look a name up. IPv4 addresses come first, since a host often has IPv6 with no way out."""
    look_up = partial(socket.getaddrinfo, name.encode(), None, type=socket.SOCK_STREAM)
    found = await asyncio.get_running_loop().run_in_executor(_LOOKUPS, look_up)
    return sorted(dict.fromkeys(ip_address(each[4][0]) for each in found), key=lambda address: address.version)


async def _connect(address: Address, port: int) -> Stream:
    connection = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    with ExitStack() as undo:
        undo.callback(connection.close)
        connection.setblocking(False)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(connection, (str(address), port))
        undo.pop_all()
    return SocketStream(connection)


async def connect(addresses: list[Address], port: int, proxy: str | None = None) -> Stream:
    problem = OSError("it has no address")
    for address in addresses[:_MAX_TRIED]:
        try:
            async with asyncio.timeout(_TIMEOUT):
                host = f"[{address}]" if address.version == 6 else str(address)
                return await (through(proxy, host, port) if proxy else _connect(address, port))
        except OSError as error:
            problem = error
    raise problem


async def _http_tunnel(stream: Stream, proxy: SplitResult, host: str, port: int) -> Stream:
    lines = [f"CONNECT {host}:{port} HTTP/1.1", f"Host: {host}:{port}"]
    if proxy.username:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
    stream = Tls(stream, authorities(), proxy.hostname) if proxy.scheme == "https" else stream
    await stream.write("\r\n".join([*lines, "", ""]).encode())
    head, rest = await read_head(stream)
    if not head[9:12].startswith(b"2"):
        raise ConnectionError(f"the operator's proxy answered {head[9:12].decode(errors='replace')}")
    return Wrapped(stream, rest)


class _SocksReplies:
    """Cuts replies to their exact size, since a server that speaks first can share a packet with the last one."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.rest = b""

    async def take(self, size: int) -> bytes:
        while len(self.rest) < size:
            if not (piece := await self._stream.read()):
                raise ProtocolError
            self.rest += piece
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken


async def _socks_login(stream: Stream, replies: _SocksReplies, proxy: SplitResult) -> None:
    anonymous, with_password = socks5.SOCKS5AuthMethod.NO_AUTH_REQUIRED, socks5.SOCKS5AuthMethod.USERNAME_PASSWORD
    methods = [anonymous, with_password] if proxy.username else [anonymous]
    await stream.write(socks5.SOCKS5AuthMethodsRequest(methods).dumps())
    if (answer := await replies.take(2))[0] != 5:
        raise ProtocolError
    if (method := socks5.SOCKS5AuthReply.loads(answer).method) == anonymous:
        return
    if method != with_password or not proxy.username:
        raise ConnectionError("the operator's proxy wants a login")
    login = unquote_to_bytes(proxy.username), unquote_to_bytes(proxy.password or "")
    await stream.write(socks5.SOCKS5UsernamePasswordRequest(*login).dumps())
    if not socks5.SOCKS5UsernamePasswordReply.loads(await replies.take(2)).success:
        raise ConnectionError("the operator's proxy refused its login")


async def _socks_tunnel(stream: Stream, proxy: SplitResult, host: str, port: int) -> Stream:
    """Open a tunnel by SOCKS5 (RFC 1928, with the logins of RFC 1929)."""
    replies = _SocksReplies(stream)
    try:
        await _socks_login(stream, replies, proxy)
        request = socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, (host.strip("[]"), port))
        await stream.write(request.dumps())
        head = await replies.take(4)
        if (code := socks5.SOCKS5ReplyCode(head[1:2])) != socks5.SOCKS5ReplyCode.SUCCEEDED:
            raise ConnectionError(f"the operator's proxy answered: {code.name.lower().replace('_', ' ')}")
        await replies.take((_SOCKS_SIZES.get(head[3]) or (await replies.take(1))[0]) + 2)  # its own address and port
    except (ProtocolError, ValueError, OverflowError):
        raise ConnectionError("the operator's proxy does not speak SOCKS5") from None
    return Wrapped(stream, replies.rest)


async def through(proxy: str, host: str, port: int) -> Stream:
    parts = urlsplit(proxy)
    try:
        stream = await connect(await resolve(str(parts.hostname)), parts.port or _PROXY_PORTS[parts.scheme])
    except OSError as error:
        raise ConnectionError(f"the operator's proxy cannot be reached ({in_words(error)})") from None
    with ExitStack() as undo:
        undo.callback(stream.close)
        open_tunnel = _socks_tunnel if parts.scheme.startswith("socks") else _http_tunnel
        tunnel = await asyncio.wait_for(open_tunnel(stream, parts, host, port), _TIMEOUT)
        undo.pop_all()
    return tunnel


def in_words(error: OSError) -> str:
    """Describe an error, without the address that it was about."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError | socket.gaierror):
        return str(getattr(error, "reason", None) or error.strerror)
    return os.strerror(error.errno) if error.errno else str(error) or "there was no answer in time"
