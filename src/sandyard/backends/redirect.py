"""Compiles the netlink messages that redirect a network namespace's outgoing TCP connections to its guest.

The namespace still has no link to the outside, so nothing can get out if this fails or is undone. A sandbox is
redirected only once it needs a way out, so `none` costs nothing. The launcher or a helper container does it, and the
guest never has the power to.
"""

import socket
import struct
from functools import lru_cache
from ipaddress import IPv4Network

from sandyard.backends.netlink import (
    APPEND,
    CREATE,
    EXCLUSIVE,
    INET,
    NETFILTER,
    NEW_ADDRESS,
    NEW_ROUTE,
    ROUTE,
    Value,
    attributes,
    message,
    u32,
)
from sandyard.guest.protocol import RELAY_PORT

_OWN_ADDRESS = socket.inet_aton("198.18.0.1")  # resolvers give no address to a machine that has only 127.0.0.1
_LOOPBACK, _NFTABLES = 1, 10


def _rule(subnets: tuple[IPv4Network, ...]) -> list[tuple[int, Value]]:
    """Compile `meta l4proto tcp  ip daddr != { 127.0.0.0/8, 198.18.0.1, SUBNETS }  redirect to :RELAY_PORT`."""
    register, equal, different = 1, 0, 1

    def destination(size: int) -> tuple[str, Value]:
        return "payload", [(1, register), (2, 1), (3, 16), (4, size)]

    def compare(how: int, value: bytes) -> tuple[str, Value]:
        return "cmp", [(1, register), (2, how), (3, [(1, value)])]

    def outside(subnet: IPv4Network) -> list[tuple[str, Value]]:
        mask: Value = [(1, register), (2, register), (3, 4), (4, [(1, subnet.netmask.packed)]), (5, [(1, bytes(4))])]
        return [destination(4), ("bitwise", mask), compare(different, subnet.network_address.packed)]

    expressions: list[tuple[str, Value]] = [
        ("meta", [(1, register), (2, 16)]),
        compare(equal, bytes([socket.IPPROTO_TCP])),
        destination(1),
        compare(different, bytes([127])),
        destination(4),
        compare(different, _OWN_ADDRESS),
        *(expression for subnet in subnets for expression in outside(subnet)),
        ("immediate", [(1, register), (2, [(1, struct.pack(">H", RELAY_PORT))])]),
        ("redir", [(1, register)]),
    ]
    return [(1, [(1, name), (2, data)]) for name, data in expressions]


def _redirection(subnets: tuple[IPv4Network, ...]) -> bytes:
    """Return one nftables batch, which is refused as a whole if the table exists already."""
    table = "sandyard"
    chain = "out"
    output_hook = 3

    def new(kind: int, flags: int, *pairs: tuple[int, Value]) -> bytes:
        return message(_NFTABLES << 8 | kind, CREATE | flags, bytes([INET, 0, 0, 0]) + attributes(*pairs))

    begin, end = (message(kind, 0, struct.pack(">BBH", 0, 0, _NFTABLES)) for kind in (16, 17))
    return (
        begin
        + new(0, EXCLUSIVE, (1, table))
        + new(3, 0, (1, table), (3, chain), (4, [(1, output_hook), (2, -100)]), (7, "nat"))
        + new(6, APPEND, (1, table), (2, chain), (4, _rule(subnets)))
        + end
    )


@lru_cache(64)
def steps(subnets: tuple[IPv4Network, ...] = ()) -> list[tuple[str, str]]:
    """Return pairs of a netlink protocol and messages in hex. The route comes last, and each can be repeated.

    Connections within `subnets`, which are those of a service's networks, stay as they are.
    """
    address = struct.pack("<BBBBI", INET, 32, 0, 0, _LOOPBACK) + attributes((1, _OWN_ADDRESS), (2, _OWN_ADDRESS))
    main_table, static, on_host, local = 254, 4, 254, 2
    route = struct.pack("<8BI", INET, 0, 0, 0, main_table, static, on_host, local, 0)
    route += attributes((4, u32(_LOOPBACK)), (7, _OWN_ADDRESS))
    made = [message(kind, CREATE | EXCLUSIVE, body) for kind, body in ((NEW_ADDRESS, address), (NEW_ROUTE, route))]
    return [(str(NETFILTER), _redirection(subnets).hex()), *((str(ROUTE), each.hex()) for each in made)]
