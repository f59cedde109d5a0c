"""Runs a sandbox's gateway: gives it its rules, and records what it denies."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from sandyard.backends.contract import BackendError, Driver, Networked
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.network import PACKAGE_INDEXES, Denial, Network, Target, parse_target
from sandyard.model.plane import PlaneLostError
from sandyard.model.secrets import API_HOST, as_line, broker_host
from sandyard.server.control import transitions
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.vault import Vault
from sandyard.server.gateway.broker import Credential, broker
from sandyard.server.gateway.indexes import Indexes, IndexFinder
from sandyard.server.gateway.rules import Rules
from sandyard.server.gateway.session import DeniedError, GatewayConfig, Service, Session
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.base import Hook, Owner, SetupError
from sandyard.server.store.database import Database
from sandyard.server.store.records import SandboxRecord
from sandyard.streams import Stream

_log = logging.getLogger(__name__)

_MOST_REMEMBERED = 64  # denials, for the results of commands
_MOST_EVENTS = 100

Listener = Callable[[Target, OSError | None], None]


@dataclass
class _Gateway:
    """The gateway of one connection."""

    connection: SandboxConnection
    driver: Driver
    session: Session | None = None
    reported: set[Denial] = field(default_factory=set)
    events_left: int = _MOST_EVENTS


class NetworkHook(Hook):
    """`api` serves this server's API to a sandbox that has inherited a key."""

    def __init__(
        self, owner: Owner, database: Database, config: ConfigFile, vault: Vault, indexes: IndexFinder, api: Service
    ) -> None:
        self._owner = owner
        self._database = database
        self._config = config
        self._vault = vault
        self._indexes = indexes
        self._api = api
        self._gateway: _Gateway | None = None
        self._redirected: SandboxConnection | None = None
        self._listeners: list[Listener] = []

    def _needs_way_out(self, record: SandboxRecord) -> bool:
        """Connections are redirected only once there is a way out, so the network `none` costs nothing."""
        request = record.request
        is_brokered = bool(self._vault.brokered(record.tenant, request.secrets))
        return request.network != Network.NONE or request.inherit_auth or is_brokered

    async def _redirect(self, connection: SandboxConnection, driver: Driver) -> None:
        if connection is not self._redirected and driver.gateway:
            await driver.gateway.redirect(connection.record.id)
            self._redirected = connection

    async def before_ready(self, connection: SandboxConnection, driver: Driver) -> None:
        if connection.record.offers("gateway") and self._needs_way_out(connection.record):
            try:
                await self._redirect(connection, driver)
            except BackendError as error:
                raise SetupError(error.failure.message, error.failure.native, error.failure.category) from error

    async def on_reconnect(self, connection: SandboxConnection, driver: Driver) -> None:
        """A crash may have come between the record of a new setting and the redirect that it needs."""
        try:
            await self.before_ready(connection, driver)
        except (SetupError, OSError) as error:
            _log.warning("%s has no network: %s", self._owner.id, error)

    def on_connect(self, connection: SandboxConnection, driver: Driver) -> None:
        if connection.record.offers("gateway"):
            connection.network_ready = asyncio.Event() if self._needs_way_out(connection.record) else None
            self._gateway = _Gateway(connection, driver)
            self._owner.tasks.spawn(self._serve(self._gateway))

    async def _broker(self, gateway: _Gateway, name: str, inside: Stream) -> None:
        """Serve a request to a brokered host, with the secret as it is at this moment."""
        credential = None
        with suppress(SandyardError):
            secret = self._vault.find(gateway.connection.record.tenant, name)
            if secret.host and secret.header:
                credential = Credential(parse_target(secret.host), secret.header, as_line(self._vault.value(secret)))
        assert gateway.session
        await broker(inside, credential, gateway.session.connect)

    async def _gateway_config(self, gateway: _Gateway) -> GatewayConfig:
        record = gateway.connection.record
        request = record.request
        fleet = self._config.fleet_of(record.origin)
        entries = [entry for name in request.allow or () for entry in fleet.network.groups.get(name, [name])]
        indexes = await self._indexes.current() if PACKAGE_INDEXES in entries else Indexes()
        gateway.connection.network_env = indexes.env
        allow = [*map(parse_target, entries), *indexes.targets]
        deny = [target.addresses for target in map(parse_target, request.deny) if target.addresses]
        private = fleet.tenants[record.tenant].private_networks
        services: dict[str, Service] = {
            broker_host(name): partial(self._broker, gateway, name)
            for name in self._vault.brokered(record.tenant, request.secrets)
        }
        if request.inherit_auth:
            services[API_HOST] = self._api
        rules = Rules(request.network or Network.NONE, allow, fleet.network.hosts, private, indexes.targets, deny)
        return GatewayConfig(rules, fleet.network, services)

    def _note_attempt(self, gateway: _Gateway, target: Target, error: OSError | None) -> None:
        for listener in self._listeners:
            listener(target, error)
        if not isinstance(error, DeniedError):
            return
        denial = error.denial
        recent = gateway.connection.denials
        recent.pop(denial, None)
        recent[denial] = time.time()
        if len(recent) > _MOST_REMEMBERED:
            del recent[next(iter(recent))]
        if denial not in gateway.reported and gateway.events_left:
            gateway.reported.add(denial)
            gateway.events_left -= 1
            message = denial.message if gateway.events_left else f"{denial.message}; later denials get no event"
            note = self._database.run(transitions.note_denial, self._owner.id, message)
            self._owner.tasks.spawn(note, expected=SandyardError)

    async def _push_first(self, session: Session, config: GatewayConfig, ready: asyncio.Event) -> None:
        try:
            await session.push(config)
        except OSError as error:
            _log.warning("%s has no network: %s", self._owner.id, error)
        finally:
            ready.set()

    async def _serve(self, gateway: _Gateway) -> None:
        ready = gateway.connection.network_ready
        try:
            gateway_config = await self._gateway_config(gateway) if ready else None
            with cast(Networked, gateway.connection.plane).relay() as relay:
                gateway.session = Session(relay, partial(self._note_attempt, gateway))
                if gateway_config and ready:
                    self._owner.tasks.spawn(self._push_first(gateway.session, gateway_config, ready))
                await gateway.session.run()
        except (PlaneLostError, SandyardError):
            pass
        finally:
            if ready:
                ready.set()
            if self._gateway is gateway:
                self._gateway = None

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        """Tell `listener` how each of the sandbox's attempts to connect went, while the block lasts."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def apply(self, record: SandboxRecord) -> None:
        """Enforce a new setting. A sandbox that is not connected has no way out, and gets its rules when it is."""
        if not (gateway := self._gateway):
            return
        await gateway.connection.wait_for_network()
        gateway.connection.record = record
        gateway.reported.clear()
        try:
            config = await self._gateway_config(gateway)
            if gateway.session:
                await gateway.session.push(config)
            if config.allows_traffic:
                await self._redirect(gateway.connection, gateway.driver)
        except (BackendError, OSError) as error:
            if record.request.network != Network.NONE:
                message = f"the network of {record.id} is set, but nothing gets out: {error or 'it does not answer'}"
                raise SandyardError(ErrorCode.PARTIAL_FAILURE, "network", message, effect="applied") from None
