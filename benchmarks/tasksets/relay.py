"""The only way out of a side's network namespace: a name server and TCP relays for the package indexes.

Each index gets an address on the namespace's loopback. The listening sockets are opened in there, and the connections
to the indexes out here, so the host needs no interface, route or firewall rule.
"""

import asyncio
import ctypes
import os
import socket
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from .commands import HarnessError, run
from .indexes import PackageIndexes

NAME_SERVER = "10.213.0.1"
_CLONE_NEWNET = 0x40000000
_BUFFER = 1 << 20


def addresses_of(indexes: PackageIndexes) -> dict[str, str]:
    return {host: f"10.213.0.{number}" for number, host in enumerate(indexes.ports, 2)}


def dns_answer(query: bytes, addresses: Mapping[str, str]) -> bytes:
    """Answer with the name's relay, or say that there is no such name. A cut-off query raises IndexError."""
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode("latin-1").lower())
        at += 1 + length
    address, record = addresses.get(".".join(labels)), b""
    if address and query[at + 1 : at + 3] == b"\0\1":  # type A
        record = b"\xc0\x0c\0\1\0\1\0\0\0\x3c\0\4" + socket.inet_aton(address)
    header = bytes([0x81, 0x80 if address else 0x83, 0, 1, 0, bool(record), 0, 0, 0, 0])
    return query[:2] + header + query[12 : at + 5] + record


class _NameServer(asyncio.DatagramProtocol):
    def __init__(self, addresses: Mapping[str, str]) -> None:
        self._addresses = addresses

    def connection_made(self, transport) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, sender) -> None:
        with suppress(IndexError):
            self._transport.sendto(dns_answer(data, self._addresses), sender)


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    while data := await source.read(_BUFFER):
        sink.write(data)
        await sink.drain()
    sink.write_eof()


async def _forward(host: str, port: int, inner_reader: asyncio.StreamReader, inner: asyncio.StreamWriter) -> None:
    with closing(inner), suppress(OSError, asyncio.CancelledError):
        outer_reader, outer = await asyncio.wait_for(asyncio.open_connection(host, port, limit=_BUFFER), 60)
        with closing(outer):
            await asyncio.gather(_copy(inner_reader, outer), _copy(outer_reader, inner))


def _listen(pid: int, indexes: PackageIndexes) -> tuple[socket.socket, dict[tuple[str, int], socket.socket]]:
    """Open the sockets in the namespace of `pid`. The calling thread stays there."""
    with open(f"/proc/{pid}/ns/net") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "cannot enter the side's network namespace")
    names = socket.socket(type=socket.SOCK_DGRAM)
    names.bind((NAME_SERVER, 53))
    return names, {
        (host, port): socket.create_server((address, port))
        for host, address in addresses_of(indexes).items()
        for port in indexes.ports[host]
    }


@contextmanager
def relay_into(pid: int, indexes: PackageIndexes, folder: Path) -> Iterator[None]:
    """Serve the indexes to `pid`, which must have network and mount namespaces of its own."""
    for kind in ("net", "mnt"):
        if os.readlink(f"/proc/{pid}/ns/{kind}") == os.readlink(f"/proc/self/ns/{kind}"):
            raise HarnessError(f"Process {pid} shares the host's {kind} namespace, which the relay must not change.")
    inside = partial(run, "nsenter", "--target", str(pid), "--net", "--mount")
    addresses = addresses_of(indexes)
    inside("ip", "link", "set", "lo", "up")
    for address in (NAME_SERVER, *addresses.values()):
        inside("ip", "address", "add", f"{address}/32", "dev", "lo")
    (folder / "resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
    inside("mount", "--no-mtab", "--bind", folder / "resolv.conf", "/etc/resolv.conf")
    with ThreadPoolExecutor(1) as once:
        names, listeners = once.submit(_listen, pid, indexes).result()
    stop = threading.Event()

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            loop = asyncio.get_running_loop()
            transport, _ = await loop.create_datagram_endpoint(lambda: _NameServer(addresses), sock=names)
            stack.callback(transport.close)
            for (host, port), listener in listeners.items():
                stack.callback((await asyncio.start_server(partial(_forward, host, port), sock=listener)).close)
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=[serve()])
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(30)
