"""The Connect protocol, in JSON. A stream is frames of a flag, a size and a message."""

import json
import struct
from collections.abc import AsyncIterator
from typing import TypeVar

from pydantic import BaseModel

from sandyard.model.base import to_json
from sandyard.model.errors import invalid
from sandyard.model.units import MIB, format_size
from sandyard.model.validation import parse
from sandyard.server.routes.common import Call

_M = TypeVar("_M", bound=BaseModel)

SERVICES = "/process.Process", "/filesystem.Filesystem"
STREAM = "application/connect+json"

_HEAD, _END = struct.Struct(">BI"), 2
_LARGEST = 32 * MIB


def frame(message: object, flag: int = 0) -> bytes:
    data = to_json(message).encode()
    return _HEAD.pack(flag, len(data)) + data


def end(error: object = None) -> bytes:
    return frame({"error": error} if error else {}, _END)


def _parsed(model: type[_M], data: bytes | bytearray) -> _M:
    try:
        return parse(model, json.loads(data or b"{}"))
    except (ValueError, RecursionError):
        raise invalid("a message must be JSON, and not compressed; binary Protobuf is not served") from None


async def message(call: Call, model: type[_M]) -> _M:
    return _parsed(model, await call.body(_LARGEST))


async def messages(call: Call, model: type[_M]) -> AsyncIterator[_M]:
    unread = bytearray()
    async for piece in call.pieces():
        unread += piece
        while len(unread) >= _HEAD.size:
            if (size := _HEAD.unpack_from(unread)[1]) > _LARGEST:
                raise invalid(f"a message is larger than the limit of {format_size(_LARGEST)}", "body_too_large")
            if len(unread) < _HEAD.size + size:
                break
            yield _parsed(model, unread[_HEAD.size : _HEAD.size + size])
            del unread[: _HEAD.size + size]
    if unread:
        raise invalid("the body ends in the middle of a message", "body_cut_short")


async def only_message(call: Call, model: type[_M]) -> _M:
    """Of a call whose answer is a stream."""
    found = None
    async for each in messages(call, model):
        if found:
            raise invalid("this call takes one message")
        found = each
    if not found:
        raise invalid("the body holds no message")
    return found
