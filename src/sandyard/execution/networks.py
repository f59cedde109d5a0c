"""Gives each sandbox's gateway its orders, and records what that denies."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast
from weakref import WeakSet

from sqlalchemy import Connection

from sandyard.backends.contract import BackendError, DataPlane, Diverts, Driver, Networked
from sandyard.concurrency import Tasks
from sandyard.execution.vault import Vault
from sandyard.gateway.broker import Credential, broker
from sandyard.gateway.indexes import Indexes, IndexFinder
from sandyard.gateway.rules import Rules
from sandyard.gateway.session import DeniedError, Orders, Service, Session
from sandyard.lifecycle import transitions
from sandyard.lifecycle.admitting import Admission
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.provisioning import FurnishError
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.requests import Change
from sandyard.lifecycle.router import Fleet
from sandyard.lifecycle.service import require_feature
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.network import PACKAGE_INDEXES, Denial, Network, NetworkSetting, Target, parse_target
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.sandbox import SandboxInfo
from sandyard.model.secrets import API_HOST, as_line, broker_host
from sandyard.store.database import Database
from sandyard.store.records import Origin, SandboxRecord
from sandyard.streams import Stream

_log = logging.getLogger(__name__)

_MOST_REMEMBERED, _MOST_EVENTS = 64, 100

Listener = Callable[[Target, OSError | None], None]


@dataclass
class _Link:
    live: Live
    session: Session | None = None
    reported: set[Denial] = field(default_factory=set)
    events_left: int = _MOST_EVENTS
    listeners: list[Listener] = field(default_factory=list)


class Networks:
    """`api` serves a sandbox that has inherited a key."""

    def __init__(
        self, database: Database, reconciler: Reconciler, vault: Vault, fleet: Callable[[Origin], Fleet]
    ) -> None:
        self._database, self._reconciler, self._vault, self._fleet = database, reconciler, vault, fleet
        self._tasks, self._indexes = Tasks(), IndexFinder()
        self._links: dict[str, _Link] = {}
        self._diverted: WeakSet[DataPlane] = WeakSet()
        self.api: Service | None = None

    def _brokered(self, record: SandboxRecord) -> list[str]:
        known = self._vault.of(record.tenant)
        return [name for name in record.request.secrets if name in known and known[name].host]

    def _leads_anywhere(self, record: SandboxRecord) -> bool:
        request = record.request
        return request.network != Network.NONE or request.inherit_auth or bool(self._brokered(record))

    async def _divert(self, record: SandboxRecord, plane: DataPlane) -> None:
        if plane not in self._diverted and isinstance(driver := self._reconciler.driver(record), Diverts):
            await driver.divert(record.id)
            self._diverted.add(plane)

    async def furnish(self, record: SandboxRecord, _: Driver, __: Instance, plane: DataPlane) -> None:
        if _has_gateway(record) and self._leads_anywhere(record):
            try:
                await self._divert(record, plane)
            except BackendError as error:
                raise FurnishError(error.failure.category, error.failure.message, error.failure.native) from error

    async def _broker(self, link: _Link, name: str, inside: Stream) -> None:
        """Each request gets the secret as it is then."""
        credential = None
        with suppress(SandyardError):
            if (secret := self._vault.find(link.live.record.tenant, name)).host and secret.header:
                credential = Credential(
                    parse_target(str(secret.host)), secret.header, as_line(self._vault.value(secret))
                )
        assert link.session
        await broker(inside, credential, link.session.connect)

    async def _orders(self, link: _Link) -> Orders:
        record = link.live.record
        request, fleet = record.request, self._fleet(record.origin)
        settings, indexes = fleet.network, Indexes()
        entries = [entry for name in request.allow or () for entry in settings.groups.get(name, [name])]
        if PACKAGE_INDEXES in entries:
            indexes = await self._indexes.current()
        link.live.network_env = indexes.env
        allow = [*map(parse_target, entries), *indexes.targets]
        private = fleet.tenants[record.tenant].private_networks
        services: dict[str, Service] = {
            broker_host(name): partial(self._broker, link, name) for name in self._brokered(record)
        }
        services |= {API_HOST: self.api} if request.inherit_auth and self.api else {}
        deny = [target.addresses for target in map(parse_target, request.deny) if target.addresses]
        rules = Rules(request.network or Network.NONE, allow, settings.hosts, private, indexes.targets, deny)
        return Orders(rules, settings, services)

    def _note(self, link: _Link, target: Target, error: OSError | None) -> None:
        for listener in link.listeners:
            listener(target, error)
        if not isinstance(error, DeniedError):
            return
        denial, recent = error.denial, link.live.denials
        recent.pop(denial if denial in recent or len(recent) < _MOST_REMEMBERED else next(iter(recent)), None)
        recent[denial] = time.time()
        if denial not in link.reported and link.events_left:
            link.reported.add(denial)
            link.events_left -= 1
            message = denial.message + "; later denials get no event" * (not link.events_left)
            note = self._database.run(transitions.note_denial, link.live.record.id, message)
            self._tasks.spawn(note, expected=SandyardError)

    async def _obey(self, link: _Link, orders: Orders) -> None:
        if link.session:
            await link.session.push(orders)
        if orders.lead_anywhere:
            await self._divert(link.live.record, link.live.plane)

    async def _begin(self, link: _Link, orders: Orders, ready: asyncio.Event) -> None:
        try:
            await self._obey(link, orders)
        except (BackendError, OSError) as error:
            _log.warning("%s has no network: %s", link.live.record.id, error)
        finally:
            ready.set()

    async def _serve(self, link: _Link) -> None:
        live = link.live
        try:
            orders = await self._orders(link) if live.preparing else None
            with cast(Networked, live.plane).relay() as relay:
                link.session = Session(relay, partial(self._note, link))
                if orders and live.preparing:
                    self._tasks.spawn(self._begin(link, orders, live.preparing))
                await link.session.run()
        except (PlaneLostError, SandyardError):
            pass
        finally:
            if live.preparing:
                live.preparing.set()
            if self._links.get(live.record.id) is link:
                del self._links[live.record.id]

    def hold(self, live: Live) -> None:
        if _has_gateway(live.record):
            live.preparing = asyncio.Event() if self._leads_anywhere(live.record) else None
            link = self._links[live.record.id] = _Link(live)
            self._tasks.spawn(self._serve(link))

    @contextmanager
    def listening(self, sandbox_id: str, listener: Listener) -> Iterator[None]:
        listeners = self._links[sandbox_id].listeners if sandbox_id in self._links else []
        listeners.append(listener)
        try:
            yield
        finally:
            listeners.remove(listener)

    async def _apply(self, record: SandboxRecord) -> None:
        """One that is not connected has no way out, and gets its orders when it is."""
        if link := self._links.get(record.id):
            await link.live.prepared()
            link.live.record = record
            link.reported.clear()
            try:
                await self._obey(link, await self._orders(link))
            except (BackendError, OSError) as error:
                if record.request.network != Network.NONE:
                    message = (
                        f"the network of {record.id} is set, but nothing gets out: {error or 'it does not answer'}"
                    )
                    raise SandyardError(ErrorCode.PARTIAL_FAILURE, "network", message, effect="applied") from None

    async def set(self, change: Change, reference: str, setting: NetworkSetting, fleet: Fleet) -> SandboxInfo:
        intent = change.intent("network set", reference, setting)
        admission = Admission(change, intent)

        def find(db: Connection) -> SandboxRecord:
            if (earlier := intent.earlier(db)) and earlier.sandbox_id:
                return transitions.load(db, earlier.sandbox_id)
            if (found := transitions.resolve(db, intent.tenant, reference)).state.starting:
                raise found.info().unusable()
            return found

        def record(db: Connection) -> tuple[SandboxRecord, bool]:
            found = transitions.load(db, sandbox_id)
            if intent.earlier(db):
                return found, True
            if found.state.final:
                raise found.info().unusable()
            require_feature(found, "gateway")
            fleet.network.check_groups(setting.allow)
            grant, decision = admission.change_network(db, found, fleet.tenants[intent.tenant], setting)
            intent.record(db, found.id, "done")
            return transitions.set_network(db, replace(found, grant=grant), setting, intent.request_id, decision), False

        sandbox_id = (await self._database.run(find)).id
        async with self._reconciler.locks(sandbox_id):  # or a reconnection could bring the earlier setting back
            changed, replayed = await admission.run(self._database, record)
            await self._apply(changed)
        return changed.info(replayed=replayed)

    async def close(self) -> None:
        await self._tasks.close()


def _has_gateway(record: SandboxRecord) -> bool:
    return bool(record.placement and "gateway" in record.placement.features)
