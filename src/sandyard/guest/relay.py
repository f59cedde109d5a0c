"""Carries a sandbox's DNS look-ups and network connections between its guest and the server."""

import asyncio
import itertools
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address

from sandyard.concurrency import readable
from sandyard.guest.connection import Channel, Connection, RefusedError
from sandyard.guest.protocol import HEADER, Frame, Operation, Reader, Subject, u8, u32
from sandyard.guest.refusals import explain
from sandyard.model.plane import Attempt, PlaneLostError, ProtocolError
from sandyard.streams import SocketStream, Stream

_REQUEST = struct.Struct("<cIB")
_LOOKUP, _CONNECTION, _LISTEN = b"q", b"c", b"l"
_REQUEST_TIMEOUT = 10
_MAX_GREETING = 8192
_MAX_SOCKET_TRANSFERS = 8  # Each takes one of the guest's few connections.


class Tunnel:
    """Implements `Stream` for a socket in the sandbox, whose bytes travel over a channel."""

    def __init__(self, connection: Connection, operation: Operation, *fields: bytes) -> None:
        self._connection = connection
        self._exit_stack = ExitStack()
        self._ended = False
        with self._as_socket_error():
            self._channel = self._exit_stack.enter_context(connection.channel(operation, *fields))

    @contextmanager
    def _as_socket_error(self) -> Iterator[None]:
        try:
            yield
        except RefusedError as refusal:
            why = os.strerror(refusal.errno) if refusal.subject == Subject.SOCKET else explain(refusal, None)
            raise ConnectionError(str(why)) from None
        except PlaneLostError as loss:
            self._connection.lose(loss)
            raise ConnectionError(str(loss)) from None

    async def read(self) -> bytes:
        if self._ended:
            return b""
        with self._as_socket_error():
            data = await self._channel.receive() or b""
        self._ended = not data
        return data

    async def write(self, data: bytes) -> None:
        await self._channel.send(data)
        if self._channel.ended:
            raise BrokenPipeError

    async def finish(self) -> None:
        self._channel.finish_sending()

    async def settle(self) -> None:
        with self._as_socket_error():
            await self._channel.result()

    def close(self) -> None:
        self._exit_stack.close()


def _as_tcp_socket(descriptor: int) -> socket.socket:
    try:
        received = socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
    if (received.family, received.type, received.proto) != (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP):
        received.close()
        raise ConnectionError("the guest handed over something else")
    return received


async def _receive_socket(control: socket.socket, number: int) -> socket.socket:
    request = u8(Operation.TAKE) + u32(number) + u8(True)
    control.send(HEADER.pack(len(request), 1, Frame.OPEN) + request)
    for _ in range(2):  # The greeting and the answer may arrive separately.
        await readable(control.fileno())
        _, descriptors, *_ = socket.recv_fds(control, _MAX_GREETING + HEADER.size, 1, socket.MSG_CMSG_CLOEXEC)
        for extra in descriptors[1:]:
            os.close(extra)
        if descriptors:
            return _as_tcp_socket(descriptors[0])
    raise ConnectionError("it is gone")


class GuestRelay:
    """Implements `sandyard.backends.contract.Relay`.

    If `open_socket` is given, it opens another Unix socket to the guest, over which the guest passes a connection's
    own descriptor. That connection's bytes then bypass the guest.
    """

    def __init__(
        self, connection: Connection, channel: Channel, open_socket: Callable[[], socket.socket] | None
    ) -> None:
        self._connection = connection
        self._channel = channel
        self._open_socket = open_socket
        self._transfers = asyncio.Semaphore(_MAX_SOCKET_TRANSFERS)
        self._numbers = itertools.count()
        self._pending: dict[int, asyncio.Future[int]] = {}

    async def attempts(self) -> AsyncIterator[Attempt]:
        async for payload in self._channel:
            event = Reader(payload)
            kind = event.take(1)
            number, address, value = event.numbers(4, 4, 4)
            name = event.text()
            if kind not in (_LOOKUP, _CONNECTION, _LISTEN) or value > 65535 or len(name) > 255 or not name.isascii():
                raise ProtocolError("the guest told of a connection that cannot be")
            if kind != _LISTEN:
                yield Attempt(number, name, IPv4Address(address), value if kind == _CONNECTION else None)
            elif (answer := self._pending.pop(number, None)) and not answer.done():
                answer.set_result(value)
            await asyncio.sleep(0)  # A flood of events must not hold up other sandboxes.

    async def listen(self, wanted: bool) -> None:
        number = next(self._numbers)
        answer = self._pending[number] = asyncio.get_running_loop().create_future()
        await self._channel.send(_REQUEST.pack(_LISTEN, number, wanted))
        if error := await asyncio.wait_for(answer, _REQUEST_TIMEOUT):
            raise ConnectionError(f"its port 2, which the relay needs, cannot be used ({os.strerror(error)})")

    async def answer(self, attempt: Attempt, code: int) -> None:
        await self._channel.send(_REQUEST.pack(_LOOKUP, attempt.id, code))

    async def refuse(self, attempt: Attempt) -> None:
        await self._channel.send(_REQUEST.pack(_CONNECTION, attempt.id, 0))

    async def take(self, attempt: Attempt) -> Stream:
        if self._open_socket:
            with suppress(BlockingIOError):  # The guest's backlog is full, so a tunnel is used.
                async with self._transfers, asyncio.timeout(_REQUEST_TIMEOUT):
                    with self._open_socket() as control:
                        return SocketStream(await _receive_socket(control, attempt.id))
        return Tunnel(self._connection, Operation.TAKE, u32(attempt.id), u8(False))
