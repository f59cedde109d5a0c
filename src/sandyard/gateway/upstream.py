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
from urllib.parse import unquote, urlsplit

from sandyard.gateway.heads import read_head
from sandyard.gateway.rules import Address
from sandyard.streams import SocketStream, Stream, Tls, Wrapped

_PATIENCE = 10  # for each address
_MOST_TRIED = 4

# Its own, so that slow look-ups hold up nothing else.
_LOOKUPS = ThreadPoolExecutor(64, "lookup")


@cache
def authorities() -> ssl.SSLContext:
    return ssl.create_default_context()


async def resolve(name: str) -> list[Address]:
    """IPv4 first, since a host often has IPv6 with no way out."""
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
    for address in addresses[:_MOST_TRIED]:
        try:
            async with asyncio.timeout(_PATIENCE):
                host = f"[{address}]" if address.version == 6 else str(address)
                return await (through(proxy, host, port) if proxy else _connect(address, port))
        except OSError as error:
            problem = error
    raise problem


async def through(proxy: str, host: str, port: int) -> Stream:
    parts = urlsplit(proxy)
    secure, lines = parts.scheme == "https", [f"CONNECT {host}:{port} HTTP/1.1", f"Host: {host}:{port}"]
    if parts.username:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
    try:
        stream = await connect(await resolve(str(parts.hostname)), parts.port or (443 if secure else 80))
    except OSError as error:
        raise ConnectionError(f"the operator's proxy cannot be reached ({in_words(error)})") from None
    with ExitStack() as undo:
        undo.callback(stream.close)
        stream = Tls(stream, authorities(), parts.hostname) if secure else stream
        await stream.write("\r\n".join([*lines, "", ""]).encode())
        head, rest = await asyncio.wait_for(read_head(stream), _PATIENCE)
        if not head[9:12].startswith(b"2"):
            raise ConnectionError(f"the operator's proxy answered {head[9:12].decode(errors='replace')}")
        undo.pop_all()
    return Wrapped(stream, rest)


def in_words(error: OSError) -> str:
    """Without the address that it was about."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted: {error.verify_message}"
    if isinstance(error, ssl.SSLError | socket.gaierror):
        return str(getattr(error, "reason", None) or error.strerror)
    return os.strerror(error.errno) if error.errno else str(error) or "there was no answer in time"
