"""The open connections to sandboxes. One closing is how the server learns that its sandbox may have ended."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from sandyard.backends.contract import DataPlane
from sandyard.concurrency import Tasks
from sandyard.lifecycle.masking import Output, masked
from sandyard.model.network import Denial
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.store.processes import ProcessRecord
from sandyard.store.records import SandboxRecord

_BRIEF = 5
_LONGEST_PAUSE = 15
_LAST_WORDS_PATIENCE = 2


@dataclass
class Mark:
    """Counts the commands and file calls that may have written to a folder, and those that still may."""

    begun: int = 0
    open: int = 0


@dataclass
class Live:
    """A sandbox with an open data plane. `record` is as it was when the plane was opened."""

    record: SandboxRecord
    instance: Instance
    plane: DataPlane
    used_at: float = field(default_factory=lambda: time.time())  # noqa: PLW0108 - tests move the clock
    calls: int = 0
    dropped: bool = False
    output_since_trim: int = 0
    env: dict[str, str] = field(default_factory=dict)  # what its secrets add
    network_env: dict[str, str] = field(default_factory=dict)
    preparing: asyncio.Event | None = None  # commands wait for it
    still: asyncio.Event | None = None  # while it is being captured, every call waits for this
    watched: dict[str, Mark] = field(default_factory=dict)  # by the path of each mount
    marks: list[Mark] = field(default_factory=list)  # one for each mount that it can write to
    denials: dict[Denial, float] = field(default_factory=dict)  # the latest ones, each with its last time
    hidden: Callable[[ProcessRecord], list[bytes]] = lambda process: []  # the values to mask in its output

    def output(self, process: ProcessRecord, cursor: int, *, follow: bool) -> Output:
        read_from = partial(self.plane.output, process.id, follow=follow)
        return masked(read_from, cursor, values) if (values := self.hidden(process)) else read_from(cursor)

    async def prepared(self) -> None:
        if self.preparing:
            await self.preparing.wait()

    def touch(self) -> None:
        self.used_at = time.time()

    @contextmanager
    def writing(self) -> Iterator[None]:
        for mark in self.marks:
            mark.begun += 1
            mark.open += 1
        try:
            yield
        finally:
            for mark in self.marks:
                mark.open -= 1

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls += 1
        try:
            yield
        finally:
            self.calls -= 1
            self.touch()


class Planes:
    def __init__(self, on_close: Callable[[str], object]) -> None:
        self._on_close = on_close
        self._tasks = Tasks()
        self._live: dict[str, Live] = {}
        self._brief_ones: dict[str, int] = {}
        self.on_hold: list[Callable[[Live], None]] = []
        self.on_reconnect: list[Callable[[Live], Awaitable[None]]] = []
        self.before_end: list[Callable[[Live], Awaitable[None]]] = []

    def get(self, sandbox_id: str) -> Live | None:
        live = self._live.get(sandbox_id)
        return live if live and not live.plane.closed else None

    def held(self) -> list[str]:
        return [*self._live]

    def nonsense(self, sandbox_id: str) -> str | None:
        return self._live[sandbox_id].plane.nonsense if sandbox_id in self._live else None

    def hold(self, live: Live) -> None:
        if earlier := self._live.get(live.record.id):
            earlier.plane.close()
        self._live[live.record.id] = live
        self._tasks.spawn(self._watch(live))
        for listener in self.on_hold:
            listener(live)

    async def _watch(self, live: Live) -> None:
        """A guest that hangs up again and again is called less and less often."""
        sandbox_id, began = live.record.id, time.monotonic()
        await live.plane.wait_closed()
        if self._live.get(sandbox_id) is live:
            count = self._brief_ones.get(sandbox_id, 0) if time.monotonic() - began < _BRIEF else 0
            self._brief_ones[sandbox_id] = count + 1
            await asyncio.sleep(min(0.05 * (2 ** min(count, 10) - 1), _LONGEST_PAUSE))
            self._on_close(sandbox_id)

    async def settle(self, sandbox_id: str) -> None:
        """For a sandbox whose processes are about to end: one that has ended already keeps its result."""
        if live := self.get(sandbox_id):
            with suppress(TimeoutError):
                async with asyncio.timeout(_LAST_WORDS_PATIENCE):
                    for listener in self.before_end:
                        await listener(live)

    async def drop(self, sandbox_id: str, *, settle: bool = True) -> None:
        if settle:
            await self.settle(sandbox_id)
        self._brief_ones.pop(sandbox_id, None)
        if live := self._live.pop(sandbox_id, None):
            live.dropped = True
            live.plane.close()

    async def close(self, *, end_sandboxes: bool) -> None:
        await self._tasks.close()
        for live in self._live.values():
            if end_sandboxes:
                with suppress(PlaneLostError, TimeoutError):
                    await asyncio.wait_for(live.plane.shut_down(), 1)
            live.plane.close()
