"""Reads and writes the Connect protocol, in JSON. Each frame of a stream has a flag, a size and a message.

It is written by hand, because the Connect library needs code that is generated from E2B's own files.
"""

import struct
from collections.abc import AsyncIterator
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel

from sandyard.model.base import Bounded, to_json
from sandyard.model.errors import invalid
from sandyard.model.sizes import TooManyValuesError, load_json
from sandyard.model.units import MIB, format_size
from sandyard.model.validation import parse
from sandyard.server.api.call import Call
from sandyard.server.api.inputs import From

_M = TypeVar("_M", bound=BaseModel)

SERVICES = "/process.Process", "/filesystem.Filesystem"
STREAM = "application/connect+json"

MAX_MESSAGE = 32 * MIB

_HEAD = struct.Struct(">BI")
_END = 2


class Message(Bounded):
    """The base of every message. Like Protobuf, it ignores the fields that it does not know."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)


def frame(message: object, flag: int = 0) -> bytes:
    data = to_json(message).encode()
    return _HEAD.pack(flag, len(data)) + data


def end(error: object = None) -> bytes:
    return frame({"error": error} if error else {}, _END)


def _parsed(model: type[_M], data: bytes | bytearray) -> _M:
    try:
        return parse(model, load_json(data or b"{}"))
    except TooManyValuesError as error:
        raise invalid(f"a message {error}", "body_too_large") from None
    except (ValueError, RecursionError):
        raise invalid("a message must be JSON, and not compressed; binary Protobuf is not served") from None


async def _unframed(call: Call, model: type[_M]) -> _M:
    return _parsed(model, await call.body(MAX_MESSAGE))


async def messages(call: Call, model: type[_M]) -> AsyncIterator[_M]:
    unread = bytearray()
    async for piece in call.pieces():
        unread += piece
        while len(unread) >= _HEAD.size:
            _, size = _HEAD.unpack_from(unread)
            if size > MAX_MESSAGE:
                raise invalid(f"a message is larger than the limit of {format_size(MAX_MESSAGE)}", "body_too_large")
            if len(unread) < _HEAD.size + size:
                break
            yield _parsed(model, unread[_HEAD.size : _HEAD.size + size])
            del unread[: _HEAD.size + size]
    if unread:
        raise invalid("the body ends in the middle of a message", "body_cut_short")


async def _only_frame(call: Call, model: type[_M]) -> _M:
    found = None
    async for each in messages(call, model):
        if found:
            raise invalid("this call takes one message")
        found = each
    if not found:
        raise invalid("the body holds no message")
    return found


Unary = Annotated[_M, From(_unframed)]  # the message of a call whose answer is one message
Framed = Annotated[_M, From(_only_frame)]  # the one message of a call whose answer is a stream
