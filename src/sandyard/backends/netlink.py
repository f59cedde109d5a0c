"""Encodes netlink messages. The server compiles them, and a launcher or a helper container sends them."""

import struct

ROUTE, NETFILTER = 0, 12  # protocols
EXCLUSIVE, CREATE, APPEND = 0x200, 0x400, 0x800
NEW_ADDRESS, NEW_ROUTE = 20, 24
INET = 2

_REQUEST, _NESTED = 0x1, 0x8000

Value = bytes | int | str | list["tuple[int, Value]"]


def attributes(*pairs: tuple[int, Value]) -> bytes:
    """Encode attributes. A number is in network order, as nftables has them, and a list is nested."""
    encoded = b""
    for kind, value in pairs:
        flags = _NESTED if isinstance(value, list) else 0
        if isinstance(value, list):
            data = attributes(*value)
        elif isinstance(value, int):
            data = struct.pack(">i", value)
        else:
            data = f"{value}\0".encode() if isinstance(value, str) else value
        encoded += struct.pack("<HH", 4 + len(data), kind | flags) + data + bytes(-len(data) % 4)
    return encoded


def u32(number: int) -> bytes:
    """Encode a number in the machine's order, as routing messages have them."""
    return struct.pack("<I", number)


def message(kind: int, flags: int, body: bytes) -> bytes:
    return struct.pack("<IHHII", 16 + len(body), kind, _REQUEST | flags, 0, 0) + body
