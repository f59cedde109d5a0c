"""Defines the guest protocol's numbers and encodes its fields. native/guest/protocol.h must agree with it."""

import struct
from enum import IntEnum, StrEnum

from sandyard.model.plane import ProtocolError
from sandyard.model.validation import raw, unraw

VERSION = 1
HEADER = struct.Struct("<IIB")
MAX_PAYLOAD = 128 * 1024
WINDOW = 1024 * 1024
FRAME_COST = 256
RELAY_PORT = 2
FIRST_RELAYED_LINK = 2_000_000_000  # A pod's own link can keep the number that it had on its node.
EXIT_BAD_IMAGE = 65
EXIT_DEADLINE = 124


class Feature(StrEnum):
    """Names something that a guest can do beyond the protocol of release 0.1.0. A guest lists its own in HELLO."""

    GIVE = "give"
    SET_TIMES = "set-times"
    SET_ACCESS = "set-access"
    SAVED_ATTRIBUTES = "saved-attributes"
    PACED_OUTPUT = "paced-output"
    SIGNAL_LEADER = "signal-leader"
    LINK = "link"


# These are older than the list in HELLO, so a guest that sends no list may have any of them. The server tries them,
# and learns from the answer. Never add to this set.
UNANNOUNCED_FEATURES = frozenset({"give", "set-times", "set-access", "saved-attributes", "paced-output"})


class Frame(IntEnum):
    HELLO = 1
    OPEN = 2
    DATA = 3
    CREDIT = 4
    CANCEL = 5
    DONE = 6
    FAIL = 7
    END = 8


class Operation(IntEnum):
    START = 1
    WAIT = 2
    OUTPUT = 3
    STDIN = 4
    SIGNAL = 5
    SHUTDOWN = 6
    LIFETIME = 7
    PAUSE = 8
    RESIZE = 9
    RELAY = 10
    TAKE = 11
    DIAL = 12
    PREPARE = 13
    PING = 14
    LINK = 15
    PUT = 32
    GET = 33
    STAT = 34
    LIST = 35
    FIND = 36
    MKDIR = 37
    MOVE = 38
    REMOVE = 39
    WATCH = 40
    SPACE = 41
    XATTRS = 42
    SET_XATTR = 43
    LOAD = 44
    GIVE = 45
    SET_TIMES = 46
    SET_ACCESS = 47


class Subject(IntEnum):
    """Says what the errno of a FAIL frame is about."""

    REQUEST = 1
    PROCESS = 2
    PATH = 3
    CWD = 4
    USER = 5
    RESOURCES = 6
    STDIN = 7
    SOCKET = 8


def u8(value: int) -> bytes:
    return value.to_bytes(1, "little")


def u32(value: int) -> bytes:
    return value.to_bytes(4, "little")


def u64(value: int) -> bytes:
    return value.to_bytes(8, "little")


def blob(data: bytes) -> bytes:
    return u32(len(data)) + data


def text(value: str) -> bytes:
    return blob(raw(value) + b"\0")


def texts(values: list[str]) -> bytes:
    return u32(len(values)) + b"".join(map(text, values))


class ShortMessageError(ProtocolError):
    """A field runs past the end of the bytes at hand."""


class Reader:
    """Reads the fields of a message from the guest."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.position = 0

    def take(self, size: int) -> bytes:
        if self.position + size > len(self._data):
            raise ShortMessageError("the guest sent a message that is cut short")
        self.position += size
        return self._data[self.position - size : self.position]

    def number(self, size: int, *, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def numbers(self, *sizes: int) -> list[int]:
        return [self.number(size) for size in sizes]

    def text(self) -> str:
        if (size := self.number(4)) > MAX_PAYLOAD:
            raise ProtocolError("the guest sent a text that is too long")
        return unraw(self.take(size)[:-1])

    def texts(self) -> list[str]:
        return [self.text() for _ in range(self.number(4))]

    def rest(self) -> bytes:
        return self._data[self.position :]
