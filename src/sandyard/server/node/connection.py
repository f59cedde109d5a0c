"""The server's connection to one boot of a sandbox, with all that it knows of that boot only in memory."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from ipaddress import IPv4Address, IPv6Address
from typing import cast

from sandyard.backends.contract import DataPlane, Inspects, Networked, PacesOutput
from sandyard.model.network import Denial
from sandyard.model.plane import Instance, Reading
from sandyard.server.node.masking import HiddenValues, Output, masked
from sandyard.server.store.processes import ProcessRecord
from sandyard.server.store.records import SandboxRecord
from sandyard.streams import Stream, Wrapped

_MAX_CALLS = 256  # ports are dialled only below this, so that commands always have channels left
_DIAL_TIMEOUT = 10


class _InUse(Wrapped):
    """Keeps its sandbox from being idle."""

    def __init__(self, inner: Stream, using: ExitStack) -> None:
        super().__init__(inner)
        self._using = using

    def close(self) -> None:
        super().close()
        self._using.close()


@dataclass
class SandboxConnection:
    record: SandboxRecord  # as it was when this was opened
    instance: Instance
    plane: DataPlane
    on_call: Callable[[], None]
    used_at: float = field(default_factory=lambda: time.time())  # noqa: PLW0108 - tests move the clock
    called_at: float = 0  # unlike `used_at`, only a caller moves it
    calls: int = 0  # those that are under way
    dropped: bool = False  # the runner has closed it, and not the other end
    env: dict[str, str] = field(default_factory=dict)  # the variables that its secrets add
    network_env: dict[str, str] = field(default_factory=dict)
    network_ready: asyncio.Event | None = None  # commands wait for it
    thawed: asyncio.Event | None = None  # every call waits for it while a snapshot is taken
    denials: dict[Denial, float] = field(default_factory=dict)  # the latest ones, each with its last time
    hidden: HiddenValues = lambda process: []

    @cached_property
    def _pacing_plane(self) -> PacesOutput | None:
        return self.plane if isinstance(self.plane, PacesOutput) else None

    @cached_property
    def inspecting_plane(self) -> Inspects | None:
        return self.plane if isinstance(self.plane, Inspects) else None

    def unmasked_output(self, process_id: str, cursor: int, reading: Reading) -> Output:
        if self._pacing_plane:
            return self._pacing_plane.read_output(process_id, cursor, reading)
        return self.plane.output(process_id, cursor, follow=reading.follow)

    def output(self, process: ProcessRecord, cursor: int, reading: Reading) -> Output:
        read_from = partial(self.unmasked_output, process.id, reading=reading)
        values = self.hidden(process)
        return masked(read_from, cursor, values) if values else read_from(cursor)

    async def wait_for_network(self) -> None:
        if self.network_ready:
            await self.network_ready.wait()

    def touch(self) -> None:
        self.used_at = time.time()

    def note_call(self) -> None:
        self.used_at = self.called_at = time.time()
        self.on_call()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the sandbox from counting as idle, and renew its ttl, while the block lasts."""
        self.calls += 1
        self.note_call()
        try:
            yield
        finally:
            self.calls -= 1
            self.note_call()

    async def dial(self, port: int) -> Stream:
        """Connect to a port on its loopback, over IPv4 or else IPv6, since a server on `localhost` may have either."""
        if self.calls >= _MAX_CALLS:
            raise ConnectionError(f"the sandbox has {_MAX_CALLS} calls and connections open, which is the limit")
        problems = []
        with ExitStack() as using:
            using.enter_context(self.in_use())
            in_stack = [each.address.ip for each in self.record.member.interfaces] if self.record.member else []
            addresses: list[IPv4Address | IPv6Address] = [IPv4Address("127.0.0.1"), IPv6Address("::1"), *in_stack]
            for address in addresses:
                try:
                    inner = await asyncio.wait_for(cast(Networked, self.plane).dial(address, port), _DIAL_TIMEOUT)
                    return _InUse(inner, using.pop_all())
                except OSError as error:
                    problems.append(str(error) or "no answer")
        raise ConnectionError(f"nothing answers on port {port} of the sandbox's loopback ({problems[0]})")
