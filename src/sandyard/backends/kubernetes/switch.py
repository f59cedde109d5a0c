"""Passes Ethernet frames between the pods of a stack, over the streams to their guests.

A pod's own network stays down, so a service reaches only what this switch gives it, whatever the cluster enforces.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from ipaddress import IPv4Address
from weakref import WeakSet

from pydantic import JsonValue

from sandyard.backends import wiring
from sandyard.backends.contained import guest_unreachable
from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.guest.connection import Channel
from sandyard.guest.protocol import Reader, blob
from sandyard.model.base import Model
from sandyard.model.container import Member
from sandyard.model.errors import SandyardError
from sandyard.model.plane import PlaneLostError, ProtocolError
from sandyard.model.units import KIB, MIB

_DESTINATION = slice(10, 16)  # of a frame, which begins with a virtio_net_hdr
_MAX_FRAME = 66 * KIB
_MAX_WAITING = 4 * MIB  # for each port; more is lost, as at any switch


class Attachments(Model):
    """The networks that a service is on, in the order of its interfaces, with its address on each."""

    networks: list[tuple[str, IPv4Address]] = []

    @classmethod
    def of(cls, member: Member) -> JsonValue:
        networks = [(f"{member.stack_id} {each.number}", each.address.ip) for each in member.interfaces]
        return cls(networks=networks).model_dump(mode="json")


def frames_in(payload: bytes) -> Iterator[bytes]:
    message = Reader(payload)
    while message.position < len(payload):
        if not _DESTINATION.stop <= (size := message.number(4)) <= _MAX_FRAME:
            raise ProtocolError("the guest sent a frame of a size that cannot be")
        yield message.take(size)


class _Port:
    """Holds the frames for one interface, so that a service that takes none holds up no other."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._waiting = bytearray()
        self._has_frames = asyncio.Event()

    def offer(self, frame: bytes) -> None:
        if len(self._waiting) < _MAX_WAITING:
            self._waiting += blob(frame)
            self._has_frames.set()

    async def keep_sending(self) -> None:
        while await self._has_frames.wait():
            self._has_frames.clear()
            frames, self._waiting = self._waiting, bytearray()
            await self.channel.send(bytes(frames))


class Switch:
    def __init__(self) -> None:
        self._networks: dict[str, dict[bytes, _Port]] = defaultdict(dict)  # each port is under its hardware address
        self._plugged: WeakSet[GuestPlane] = WeakSet()
        self._tasks = Tasks()

    async def plug_in(self, plane: GuestPlane, attachments: JsonValue) -> None:
        """Connect a service to its networks for as long as this stream to its guest lasts."""
        if plane in self._plugged:
            return
        self._plugged.add(plane)
        try:
            for position, (network, address) in enumerate(Attachments.model_validate(attachments).networks):
                held = AsyncExitStack()
                port = _Port(await held.enter_async_context(plane.link(wiring.relayed_end(position))))
                self._tasks.spawn(self._serve(held, network, wiring.hardware_address(address), port))
        except BaseException as error:
            plane.close()  # the next stream starts afresh
            if isinstance(error, SandyardError | PlaneLostError):
                raise guest_unreachable(f"it could not join its stack's network ({error})") from error
            raise

    async def _serve(self, held: AsyncExitStack, network: str, address: bytes, port: _Port) -> None:
        ports = self._networks[network]
        ports[address], sending = port, self._tasks.spawn(port.keep_sending())
        try:
            with suppress(PlaneLostError, SandyardError):
                async with held:
                    async for payload in port.channel:
                        _forward(payload, port, ports)
                        await asyncio.sleep(0)  # a flood must not hold up other sandboxes
        finally:
            sending.cancel()
            if ports.get(address) is port:
                del ports[address]
            if not ports and self._networks.get(network) is ports:
                del self._networks[network]

    async def close(self) -> None:
        await self._tasks.close()


def _forward(payload: bytes, source: _Port, ports: dict[bytes, _Port]) -> None:
    for frame in frames_in(payload):
        destination = frame[_DESTINATION]
        is_for_all = destination[0] & 1
        for port in ports.values() if is_for_all else [ports.get(destination, source)]:
            if port is not source:
                port.offer(frame)
