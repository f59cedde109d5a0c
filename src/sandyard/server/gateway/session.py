"""One sandbox's look-ups and connections."""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field

from sandyard.backends.contract import Relay
from sandyard.concurrency import Tasks
from sandyard.model.network import Denial, Network, Target
from sandyard.model.plane import Attempt
from sandyard.server.gateway import upstream
from sandyard.server.gateway.rules import Address, Rules, denied, is_public, target_of
from sandyard.server.gateway.settings import NetworkSettings
from sandyard.streams import Stream, pump

FOUND, SERVER_FAILURE, NO_SUCH_NAME = 0, 2, 3  # as in DNS

_RESOLVED_FOR, _MAX_RESOLVED = 30, 1024
_LOOKUPS_AT_ONCE, _MAX_LOOKUPS = 4, 256

Service = Callable[[Stream], Awaitable[None]]


class DeniedError(ConnectionError):
    def __init__(self, denial: Denial) -> None:
        super().__init__(denial.message)
        self.denial = denial


@dataclass(frozen=True)
class GatewayConfig:
    """All that is pushed to the gateway. `services` are names that it answers itself, on port 80, in any mode."""

    rules: Rules = field(default_factory=Rules)
    settings: NetworkSettings = field(default_factory=NetworkSettings)
    services: Mapping[str, Service] = field(default_factory=dict)

    @property
    def allows_traffic(self) -> bool:
        return self.rules.mode != Network.NONE or bool(self.services)


_DENY_ALL = GatewayConfig()


class Session:
    """Serves one sandbox. `on_outcome` is called for each attempt that is decided, with None if it got through."""

    def __init__(self, relay: Relay, on_outcome: Callable[[Target, OSError | None], None]) -> None:
        self._relay, self._on_outcome = relay, on_outcome
        self._config = _DENY_ALL
        self._tasks, self._lookup_slots = Tasks(), asyncio.Semaphore(_LOOKUPS_AT_ONCE)
        self._lookups = 0
        self._open: dict[asyncio.Task[None], Target] = {}
        self._checked: dict[asyncio.Task[None] | None, tuple[Target, list[Address]]] = {}
        self._resolved: dict[str, tuple[float, list[Address]]] = {}

    def _permits(self, target: Target) -> bool:
        if target.name in self._config.services:
            return target.port in (None, 80)
        return "?" not in target.name and self._config.rules.allows(target)

    def _may_stay(self, task: asyncio.Task[None]) -> bool:
        target, addresses = self._checked.get(task, (self._open[task], []))
        return self._permits(self._open[task]) and all(self._config.rules.reaches(target, each) for each in addresses)

    async def push(self, config: GatewayConfig) -> None:
        """Apply a new config. When this returns or raises, no connection is open that it does not allow."""
        self._config = config
        if cut := [task for task in self._open if not self._may_stay(task) and task.cancel()]:
            await asyncio.wait(cut)
        await self._relay.listen(config.allows_traffic)

    async def _resolve(self, name: str) -> list[Address]:
        async with self._lookup_slots:
            if self._resolved.get(name, (0,))[0] < time.monotonic():
                found = await upstream.resolve(name)
                if len(self._resolved) >= _MAX_RESOLVED:
                    self._resolved.clear()
                self._resolved[name] = time.monotonic() + _RESOLVED_FOR, found
            return self._resolved[name][1]

    @property
    def _proxy_resolves(self) -> bool:
        """Whether the proxy gets names. With `deny` it does not, since only a checked address will do."""
        settings = self._config.settings
        return bool(settings.proxy and settings.proxy_resolves and not self._config.rules.deny)

    async def _addresses(self, target: Target) -> list[Address]:
        """Return the addresses at which a target may be reached, or none if only the proxy can resolve it."""
        config, found = self._config, list[Address]()
        if target.addresses or target.name in config.rules.hosts:
            found.append(target.addresses.network_address if target.addresses else config.rules.hosts[target.name])
        else:
            with suppress(socket.gaierror) if self._proxy_resolves else nullcontext():
                found = await self._resolve(target.name)
        usable = [address for address in found if config.rules.reaches(target, address)]
        if found and not usable:
            raise DeniedError(config.rules.not_reached(target, found[0]))
        return usable

    async def connect(self, target: Target) -> Stream:
        """Connect to an allowed target. Hosts that the operator has named are not reached through the proxy."""
        settings = self._config.settings
        addresses = await self._addresses(target)
        assert target.port
        self._checked[asyncio.current_task()] = target, addresses
        outside = settings.proxy and target.name not in self._config.rules.hosts and all(map(is_public, addresses))
        if settings.proxy and outside and self._proxy_resolves and target.name:
            return await upstream.through(settings.proxy, target.name, target.port)
        return await upstream.connect(addresses, target.port, settings.proxy if outside else None)

    async def _look_up(self, attempt: Attempt, target: Target) -> None:
        code = FOUND
        try:
            if target.name not in self._config.services:
                await self._addresses(target)
        except OSError as error:
            self._on_outcome(target, error)
            code = SERVER_FAILURE if error.errno == socket.EAI_AGAIN else NO_SUCH_NAME
        finally:
            self._lookups -= 1
        await self._relay.answer(attempt, code)

    async def _carry(self, attempt: Attempt, target: Target) -> None:
        try:
            if service := self._config.services.get(target.name):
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

    async def _reject(self, attempt: Attempt, target: Target, denial: Denial) -> None:
        # A program looks up its own name, its peers' addresses and services such as `_http._tcp.HOST`, and gets on
        # without them.
        is_optional = "." not in target.name or target.name.endswith(".arpa") or target.name.startswith("_")
        if attempt.port or not is_optional:
            self._on_outcome(target, DeniedError(denial))
        await (self._relay.refuse(attempt) if attempt.port else self._relay.answer(attempt, NO_SUCH_NAME))

    async def _handle(self, attempt: Attempt) -> None:
        target = target_of(attempt.name or attempt.address, attempt.port)
        if target.name in self._config.services and not self._permits(target):
            why = f"that name has no such port; call http://{target.name}"
            await self._reject(attempt, target, denied(target, "not_allowed", why))
        elif not self._permits(target) or attempt.port == 0:
            await self._reject(attempt, target, self._config.rules.not_allowed(target))
        elif attempt.port and len(self._open) >= (maximum := self._config.settings.max_connections):
            why = f"the sandbox has {maximum} connections open; see [network] max_connections"
            await self._reject(attempt, target, denied(target, "too_many_connections", why))
        elif attempt.port:
            task = self._tasks.spawn(self._carry(attempt, target))
            self._open[task] = target
            task.add_done_callback(self._open.pop)
            task.add_done_callback(lambda _: self._checked.pop(task, None))
            task.add_done_callback(lambda _: task.cancelled() and self._tasks.spawn(self._relay.refuse(attempt)))
        elif self._lookups < _MAX_LOOKUPS:
            self._lookups += 1
            self._tasks.spawn(self._look_up(attempt, target))
        else:
            await self._relay.answer(attempt, SERVER_FAILURE)

    async def run(self) -> None:
        """Serve attempts until the sandbox's side closes, and then end every connection."""
        try:
            async for attempt in self._relay.attempts():
                await self._handle(attempt)
        finally:
            await self._tasks.close()
