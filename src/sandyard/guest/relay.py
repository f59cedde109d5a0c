"""The server's end of a guest's relay and of its tunnels."""

import asyncio
import itertools
import os
import socket
import struct
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address

from sandyard.concurrency import readable
from sandyard.guest.connection import Channel, Connection, RefusedError
from sandyard.guest.protocol import HEADER, Frame, Operation, Reader, Subject, blob, u8, u32
from sandyard.guest.refusals import explain
from sandyard.model.plane import Attempt, NonsenseError, PlaneLostError
from sandyard.streams import SocketStream, Stream

_ORDER = struct.Struct("<cIB")
_LOOKUP, _CONNECTION, _LISTEN = b"q", b"c", b"l"
_HANDING_PATIENCE = 10
_HANDED_AT_ONCE = 8  # each takes one of the guest's few connections


class Tunnel:
    """Implements `Stream`."""

    def __init__(self, connection: Connection, operation: Operation, *fields: bytes) -> None:
        self._connection, self._closing, self._ended = connection, ExitStack(), False
        with self._as_socket_error():
            self._channel = self._closing.enter_context(connection.channel(operation, *fields))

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
        with self._as_socket_error():
            data = b"" if self._ended else await self._channel.receive() or b""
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
        self._closing.close()


async def dial(connection: Connection, address: IPv4Address | IPv6Address, port: int, *, udp: bool) -> Stream:
    tunnel = Tunnel(connection, Operation.DIAL, u8(udp), blob(address.packed), u32(port))
    try:
        await tunnel.read()
    except BaseException:
        tunnel.close()
        raise
    return tunnel


def _as_tcp_socket(descriptor: int) -> socket.socket:
    try:
        handed = socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
    if (handed.family, handed.type, handed.proto) != (socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP):
        handed.close()
        raise ConnectionError("the guest handed over something else")
    return handed


async def _receive_socket(door: socket.socket, number: int) -> socket.socket:
    request = u8(Operation.TAKE) + u32(number) + u8(True)
    door.send(HEADER.pack(len(request), 1, Frame.OPEN) + request)
    for _ in range(2):  # its greeting may come apart from its answer
        await readable(door.fileno())
        _, descriptors, *_ = socket.recv_fds(door, 1024, 1, socket.MSG_CMSG_CLOEXEC)
        for extra in descriptors[1:]:
            os.close(extra)
        if descriptors:
            return _as_tcp_socket(descriptors[0])
    raise ConnectionError("it is gone")


class GuestRelay:
    """Implements `sandyard.gateway.session.Relay`.

    With a `door`, which opens another Unix socket to the guest, a connection's own socket is handed over. Its bytes
    then pass through no guest and no frame.
    """

    def __init__(self, connection: Connection, channel: Channel, door: Callable[[], socket.socket] | None) -> None:
        self._connection, self._channel, self._door = connection, channel, door
        self._turns = asyncio.Semaphore(_HANDED_AT_ONCE)
        self._numbers = itertools.count()
        self._awaited: dict[int, asyncio.Future[int]] = {}

    async def attempts(self) -> AsyncIterator[Attempt]:
        async for payload in self._channel:
            note = Reader(payload)
            kind, (number, address, value), name = note.take(1), [note.number(4) for _ in range(3)], note.text()
            if kind not in (_LOOKUP, _CONNECTION, _LISTEN) or value > 65535 or len(name) > 255 or not name.isascii():
                raise NonsenseError("the guest told of a connection that cannot be")
            if kind != _LISTEN:
                yield Attempt(number, name, IPv4Address(address), value if kind == _CONNECTION else None)
            elif (answer := self._awaited.pop(number, None)) and not answer.done():
                answer.set_result(value)
            await asyncio.sleep(0)  # a flood of them holds up no other sandbox

    async def listen(self, wanted: bool) -> None:
        answer = self._awaited[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        await self._channel.send(_ORDER.pack(_LISTEN, number, wanted))
        if error := await asyncio.wait_for(answer, _HANDING_PATIENCE):
            raise ConnectionError(f"its port 2, which the relay needs, cannot be used ({os.strerror(error)})")

    async def answer(self, attempt: Attempt, code: int) -> None:
        await self._channel.send(_ORDER.pack(_LOOKUP, attempt.id, code))

    async def refuse(self, attempt: Attempt) -> None:
        await self._channel.send(_ORDER.pack(_CONNECTION, attempt.id, 0))

    async def take(self, attempt: Attempt) -> Stream:
        if self._door:
            with suppress(BlockingIOError):  # the guest's queue is full
                async with self._turns, asyncio.timeout(_HANDING_PATIENCE):
                    with self._door() as door:
                        return SocketStream(await _receive_socket(door, attempt.id))
        return Tunnel(self._connection, Operation.TAKE, u32(attempt.id), u8(False))
