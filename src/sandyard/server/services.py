"""Everything that a running server is made of."""

import asyncio
import getpass
import os
import time
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import TYPE_CHECKING

from sandyard.backends.registry import Drivers
from sandyard.catalog.images import keep_only
from sandyard.catalog.service import Catalog
from sandyard.catalog.supplying import Supplier
from sandyard.execution.changes import Changes
from sandyard.execution.files import Files
from sandyard.execution.injection import Injector
from sandyard.execution.networks import Networks
from sandyard.execution.previews import Frontage, Previews
from sandyard.execution.processes import Processes
from sandyard.execution.tunnels import Tunnels
from sandyard.execution.vault import Vault
from sandyard.home import Home
from sandyard.images.blobs import Blobs
from sandyard.images.cache import ImageCache
from sandyard.lifecycle.pools import Pools
from sandyard.lifecycle.provisioning import Provisioner
from sandyard.lifecycle.reconciler import Reconciler
from sandyard.lifecycle.requests import Requests
from sandyard.lifecycle.router import Fleet, Router
from sandyard.lifecycle.service import Lifecycle
from sandyard.lifecycle.sourcing import Sourcer
from sandyard.lifecycle.spares import Spares
from sandyard.model.access import DEFAULT_TENANT, ROLES, Caller, Role
from sandyard.server.config import ConfigFile
from sandyard.server.keyring import Keyring
from sandyard.server.listening import Listener
from sandyard.server.metrics import Metrics
from sandyard.store.opening import open_database
from sandyard.store.records import Origin

if TYPE_CHECKING:
    from sandyard.server.cluster import Cluster
    from sandyard.server.console.app import Console


def _own_name() -> str:
    try:
        return getpass.getuser().encode(errors="replace").decode()
    except (KeyError, OSError):
        return f"uid-{os.geteuid()}"


class Services:
    listen_for_console: Callable[[], Awaitable[str]]  # on loopback; gives the URL

    def __init__(
        self, home: Home, *, private: bool, listener: Listener | None = None, database: str | None = None
    ) -> None:
        self.home = home
        self.private = private
        self.url = listener.url if listener else None
        self.local_caller = Caller(DEFAULT_TENANT, _own_name(), Role.ADMIN, ROLES[Role.ADMIN], all_tenants=True)
        self.database = open_database(home, database)
        self.config = ConfigFile(home.config, home.path / "config.toml", shared=not private)
        self.keyring = Keyring(self.database, lambda: self.config.last_good.server.inherited_key_ttl)
        self.vault = Vault(self.database, home.secrets_key)
        self.metrics = Metrics(self.database)
        blobs = self.blobs = Blobs(home.images / "blobs", home.images / "incoming")
        self.drivers = Drivers(self.database.mark, self.database.node, home.path, blobs.folder)
        self._cache = ImageCache(
            self.database,
            blobs,
            settings=lambda: self.config.last_good.images,
            on_collect=lambda kept: keep_only(self.drivers, self.config.fleet(), kept),
        )
        self.router = Router(self.database, self.drivers, home.path)
        sourcer, spares = Sourcer(self.drivers, self._cache, self._fleet_of), Spares(self.database)
        provisioner = Provisioner(self.drivers, self.router, sourcer, spares, self._fleet_of)
        self.reconciler = Reconciler(self.database, self.drivers, provisioner)
        self.requests = Requests(self.database)
        supplier = Supplier(self.database, lambda: self.config.last_good.datasets.recovery)
        self.lifecycle = Lifecycle(self.database, self.router, provisioner, self.reconciler, supplier)
        self.pools = Pools(
            self.database, self.drivers, self.lifecycle, sourcer, spares, self.reconciler.locks, self.config.fleet
        )
        changes = Changes(self.lifecycle, self.requests)
        self.processes = Processes(self.database, self.lifecycle, changes, self.vault)
        self.files = Files(self.lifecycle, changes, self.vault)
        self.reconciler.planes.on_reconnect.append(self.processes.resume)
        self.reconciler.planes.before_end.append(self.processes.drain)

        self.catalog = Catalog(
            self.database,
            self.drivers,
            self._cache,
            self.lifecycle,
            self.reconciler,
            self.processes,
            home.path / "datasets",
            lambda: (self.config.last_good.datasets, self.config.last_good.server.min_free_disk),
        )
        supplier.check_no_upload = self.catalog.datasets.check_no_upload
        provisioner.folders = self.catalog.mounting.provide

        injector = Injector(self.vault, self.keyring.bequeath)
        self.networks = Networks(self.database, self.reconciler, self.vault, self._fleet_of)
        self.lifecycle.vetters.append(self.vault.vet)
        provisioner.furnishers += [self.networks.furnish, injector.furnish]
        self.reconciler.planes.on_hold += [self.networks.hold, injector.hold, self.files.finder.hold]
        self.tunnels = Tunnels(self.lifecycle)
        name = listener.own_host if listener and (listener.advertised or self.database.is_shared) else None
        frontage = Frontage(listener.socket.getsockname()[0], listener.tls, name) if listener else Frontage()
        self.previews = Previews(
            self.database, self.lifecycle, self.vault, frontage, lambda: self.config.last_good.server.preview_ports
        )

        self.requests_in_flight = 0
        self.database.is_quiet = lambda: self.requests_in_flight == 1
        self.last_busy = time.monotonic()
        self.stopping = asyncio.Event()

        self.cluster: Cluster | None = None
        if self.database.is_shared:
            from sandyard.server import cluster

            self.cluster = cluster.Cluster(self, listener)
            self._cache.peers = self.cluster.peers

    @cached_property
    def console(self) -> "Console":
        from sandyard.server.console.app import Console

        return Console(self)

    @property
    def is_watched(self) -> bool:
        """Through the console."""
        return "console" in vars(self) and self.console.in_use

    def _fleet_of(self, origin: Origin) -> Fleet:
        """A sandbox that another node admitted names a file on that node's machine."""
        if self.cluster and not self.private:
            self.config.recent()
            return self.config.fleet()
        return self.config.fleet(origin)

    async def load(self) -> None:
        if self.cluster:
            await self.cluster.join()
        for part in (self.keyring, self.vault, self.previews, self.catalog):
            await part.load()

    async def close(self, *, end_sandboxes: bool) -> None:
        await self.pools.close()
        await self.catalog.close()
        await self.previews.close()
        await self.processes.close()
        await self.reconciler.close(end_sandboxes=end_sandboxes)
        await self.networks.close()
        await self._cache.close()
        if self.cluster:
            await self.cluster.close()
        await self.drivers.close()
        self.database.close()
