"""One sandbox's look-ups and connections."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Protocol

from sandyard.concurrency import Tasks
from sandyard.gateway import rules, upstream
from sandyard.gateway.rules import Address, Rules, is_public, target_of
from sandyard.gateway.settings import NetworkSettings
from sandyard.model.network import Denial, Network, Target
from sandyard.model.plane import Attempt
from sandyard.streams import Stream, pump

FOUND, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3  # as in DNS

_RESOLVED_FOR, _MOST_RESOLVED = 30, 1024
_LOOKUPS_AT_ONCE, _MOST_LOOKUPS = 4, 256

Service = Callable[[Stream], Awaitable[None]]


class Relay(Protocol):
    """The sandbox's end."""

    def attempts(self) -> AsyncIterator[Attempt]: ...

    async def listen(self, wanted: bool) -> None:
        """While it does not, a connection is refused at once. It returns only while `attempts` is being read."""

    async def answer(self, attempt: Attempt, code: int) -> None: ...

    async def refuse(self, attempt: Attempt) -> None: ...

    async def take(self, attempt: Attempt) -> Stream: ...


class DeniedError(ConnectionError):
    def __init__(self, denial: Denial) -> None:
        super().__init__(denial.message)
        self.denial = denial


@dataclass(frozen=True)
class Orders:
    """All that is pushed to the gateway. `services` are names that it answers itself, on port 80, in any mode."""

    rules: Rules = field(default_factory=Rules)
    settings: NetworkSettings = field(default_factory=NetworkSettings)
    services: Mapping[str, Service] = field(default_factory=dict)

    @property
    def lead_anywhere(self) -> bool:
        return self.rules.mode != Network.NONE or bool(self.services)


_NO_ORDERS = Orders()


class Session:
    """`on_outcome` hears of each attempt that is decided: with None if it got through."""

    def __init__(self, relay: Relay, on_outcome: Callable[[Target, OSError | None], None]) -> None:
        self._relay, self._on_outcome = relay, on_outcome
        self._orders = _NO_ORDERS
        self._tasks, self._turns = Tasks(), asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._lookups = 0
        self._open: dict[asyncio.Task[None], Target] = {}
        self._checked: dict[asyncio.Task[None] | None, tuple[Target, list[Address]]] = {}
        self._resolved: dict[str, tuple[float, list[Address]]] = {}

    def _permits(self, target: Target) -> bool:
        if target.name in self._orders.services:
            return target.port in (None, 80)
        return "?" not in target.name and self._orders.rules.allows(target)

    def _may_stay(self, task: asyncio.Task[None]) -> bool:
        target, addresses = self._checked.get(task, (self._open[task], []))
        return self._permits(self._open[task]) and all(self._orders.rules.reaches(target, each) for each in addresses)

    async def push(self, orders: Orders) -> None:
        """When this returns or raises, no connection is open that they do not allow."""
        self._orders = orders
        if cut := [task for task in self._open if not self._may_stay(task) and task.cancel()]:
            await asyncio.wait(cut)
        await self._relay.listen(orders.lead_anywhere)

    async def _resolve(self, name: str) -> list[Address]:
        async with self._turns:
            if self._resolved.get(name, (0,))[0] < time.monotonic():
                found = await upstream.resolve(name)
                if len(self._resolved) >= _MOST_RESOLVED:
                    self._resolved.clear()
                self._resolved[name] = time.monotonic() + _RESOLVED_FOR, found
            return self._resolved[name][1]

    @property
    def _proxy_resolves(self) -> bool:
        """With `deny`, only an address that has been checked will do."""
        settings = self._orders.settings
        return bool(settings.proxy and settings.proxy_resolves and not self._orders.rules.deny)

    async def _addresses(self, target: Target) -> list[Address]:
        """Those that it may be reached at. There are none for a name that only the proxy can resolve."""
        orders, found = self._orders, list[Address]()
        if target.addresses or target.name in orders.rules.hosts:
            found.append(target.addresses.network_address if target.addresses else orders.rules.hosts[target.name])
        else:
            with suppress(*[socket.gaierror] * self._proxy_resolves):
                found = await self._resolve(target.name)
        usable = [address for address in found if orders.rules.reaches(target, address)]
        if found and not usable:
            raise DeniedError(orders.rules.not_reached(target, found[0]))
        return usable

    async def connect(self, target: Target) -> Stream:
        """To one that is allowed. What the operator has named is not reached through the proxy."""
        settings, addresses = self._orders.settings, await self._addresses(target)
        assert target.port
        self._checked[asyncio.current_task()] = target, addresses
        outside = settings.proxy and target.name not in self._orders.rules.hosts and all(map(is_public, addresses))
        if settings.proxy and outside and self._proxy_resolves and target.name:
            return await upstream.through(settings.proxy, target.name, target.port)
        return await upstream.connect(addresses, target.port, settings.proxy if outside else None)

    async def _look_up(self, attempt: Attempt, target: Target) -> None:
        code = FOUND
        try:
            if target.name not in self._orders.services:
                await self._addresses(target)
        except OSError as error:
            self._on_outcome(target, error)
            code = SERVER_FAILURE if error.errno == socket.EAI_AGAIN else NO_SUCH_NAME
        finally:
            self._lookups -= 1
        await self._relay.answer(attempt, code)

    async def _carry(self, attempt: Attempt, target: Target) -> None:
        try:
            if service := self._orders.services.get(target.name):
                self._on_outcome(target, None)
                with closing(await self._relay.take(attempt)) as inside:
                    await service(inside)
                return
            with closing(await self.connect(target)) as outside:
                self._on_outcome(target, None)
                with closing(await self._relay.take(attempt)) as inside:
                    await pump(inside, outside)
        except OSError as error:
            self._on_outcome(target, error)
            await self._relay.refuse(attempt)

    async def _turn_away(self, attempt: Attempt, target: Target, denial: Denial) -> None:
        # A program looks up its own name and its peers' addresses, and gets on without them.
        if attempt.port or ("." in target.name and not target.name.endswith(".arpa")):
            self._on_outcome(target, DeniedError(denial))
        await (self._relay.refuse(attempt) if attempt.port else self._relay.answer(attempt, NO_SUCH_NAME))

    async def _handle(self, attempt: Attempt) -> None:
        target = target_of(attempt.name or attempt.address, attempt.port)
        if target.name in self._orders.services and not self._permits(target):
            await self._turn_away(attempt, target, rules.only_http(target))
        elif not self._permits(target) or attempt.port == 0:
            await self._turn_away(attempt, target, self._orders.rules.not_allowed(target))
        elif attempt.port and len(self._open) >= (most := self._orders.settings.max_connections):
            await self._turn_away(attempt, target, rules.too_many(target, most))
        elif attempt.port:
            self._open[task := self._tasks.spawn(self._carry(attempt, target))] = target
            task.add_done_callback(self._open.pop)
            task.add_done_callback(lambda _: self._checked.pop(task, None))
            task.add_done_callback(lambda _: task.cancelled() and self._tasks.spawn(self._relay.refuse(attempt)))
        elif self._lookups < _MOST_LOOKUPS:
            self._lookups += 1
            self._tasks.spawn(self._look_up(attempt, target))
        else:
            await self._relay.answer(attempt, SERVER_FAILURE)

    async def run(self) -> None:
        """Until the sandbox's end lets go. Every connection ends with it."""
        try:
            async for attempt in self._relay.attempts():
                await self._handle(attempt)
        finally:
            await self._tasks.close()
