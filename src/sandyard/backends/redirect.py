"""Compiles the netlink messages that redirect a network namespace's outgoing TCP connections to its guest.

The namespace still has only its loopback, so nothing can get out if this fails or is undone. A sandbox is
redirected only once it needs a way out, so `none` costs nothing. The launcher or a helper container does it, and the
guest never has the power to.
"""

import socket
import struct
from functools import cache

from sandyard.guest.protocol import RELAY_PORT

_OWN_ADDRESS = socket.inet_aton("198.18.0.1")  # resolvers give no address to a machine that has only 127.0.0.1
_ROUTE, _NETFILTER = 0, 12
_REQUEST, _EXCLUSIVE, _CREATE, _APPEND = 0x1, 0x200, 0x400, 0x800
_NESTED = 0x8000
_INET, _LOOPBACK, _NFTABLES = 2, 1, 10

Value = bytes | int | str | list["tuple[int, Value]"]


def _attributes(*pairs: tuple[int, Value]) -> bytes:
    """Encode netlink attributes. A number is in network order, and a list is nested."""
    encoded = b""
    for kind, value in pairs:
        flags = _NESTED if isinstance(value, list) else 0
        if isinstance(value, list):
            data = _attributes(*value)
        elif isinstance(value, int):
            data = struct.pack(">i", value)
        else:
            data = f"{value}\0".encode() if isinstance(value, str) else value
        encoded += struct.pack("<HH", 4 + len(data), kind | flags) + data + bytes(-len(data) % 4)
    return encoded


def _message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("<IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body


def _rule() -> list[tuple[int, Value]]:
    """Compile the rule `meta l4proto tcp  ip daddr != { 127.0.0.0/8, 198.18.0.1 }  redirect to :RELAY_PORT`."""
    register, equal, different = 1, 0, 1

    def destination(size: int) -> tuple[str, Value]:
        return "payload", [(1, register), (2, 1), (3, 16), (4, size)]

    def compare(how: int, value: bytes) -> tuple[str, Value]:
        return "cmp", [(1, register), (2, how), (3, [(1, value)])]

    expressions: list[tuple[str, Value]] = [
        ("meta", [(1, register), (2, 16)]),
        compare(equal, bytes([socket.IPPROTO_TCP])),
        destination(1),
        compare(different, bytes([127])),
        destination(4),
        compare(different, _OWN_ADDRESS),
        ("immediate", [(1, register), (2, [(1, struct.pack(">H", RELAY_PORT))])]),
        ("redir", [(1, register)]),
    ]
    return [(1, [(1, name), (2, data)]) for name, data in expressions]


def _redirection() -> bytes:
    """Return one nftables batch, which is refused as a whole if the table exists already."""
    table = "sandyard"
    chain = "out"
    output_hook = 3

    def new(kind: int, flags: int, *pairs: tuple[int, Value]) -> bytes:
        return _message(_NFTABLES << 8 | kind, _CREATE | flags, bytes([_INET, 0, 0, 0]) + _attributes(*pairs))

    begin, end = (_message(kind, 0, struct.pack(">BBH", 0, 0, _NFTABLES)) for kind in (16, 17))
    return (
        begin
        + new(0, _EXCLUSIVE, (1, table))
        + new(3, 0, (1, table), (3, chain), (4, [(1, output_hook), (2, -100)]), (7, "nat"))
        + new(6, _APPEND, (1, table), (2, chain), (4, _rule()))
        + end
    )


@cache
def steps() -> list[tuple[str, str]]:
    """Return pairs of a netlink protocol and messages in hex. The route comes last, and each can be repeated."""
    address = struct.pack("<BBBBI", _INET, 32, 0, 0, _LOOPBACK) + _attributes((1, _OWN_ADDRESS), (2, _OWN_ADDRESS))
    main_table, static, on_host, local = 254, 4, 254, 2
    route = struct.pack("<8BI", _INET, 0, 0, 0, main_table, static, on_host, local, 0)
    route += _attributes((4, struct.pack("<I", _LOOPBACK)), (7, _OWN_ADDRESS))
    made = [_message(kind, _CREATE | _EXCLUSIVE, body) for kind, body in ((20, address), (24, route))]
    return [(str(_NETFILTER), _redirection().hex()), *((str(_ROUTE), message.hex()) for message in made)]
