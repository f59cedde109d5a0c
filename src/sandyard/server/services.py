"""Builds a server's parts. Each gets all that it needs from its constructor, in the order written here."""

import asyncio
import getpass
import os
import socket
import time
from dataclasses import dataclass, field

from sandyard.backends.registry import Drivers
from sandyard.concurrency import Tasks
from sandyard.home import Home
from sandyard.images.blobs import Blobs
from sandyard.model.access import DEFAULT_TENANT, ROLES, Caller, Role
from sandyard.server.control.access_tokens import AccessTokens
from sandyard.server.control.accounting.metrics import Metrics
from sandyard.server.control.catalog.data_quota import DataQuota
from sandyard.server.control.catalog.datasets import Datasets
from sandyard.server.control.catalog.folders import Folders
from sandyard.server.control.catalog.image_cache import ImageCache
from sandyard.server.control.catalog.image_search import ImageFinder
from sandyard.server.control.catalog.images import Images, keep_only
from sandyard.server.control.catalog.logins import RegistryLogins
from sandyard.server.control.catalog.mounts import Mounts
from sandyard.server.control.catalog.provider_images import ProviderImageStore
from sandyard.server.control.catalog.registries import Registries
from sandyard.server.control.catalog.resolving import Resolver
from sandyard.server.control.catalog.storage_quota import StorageQuota
from sandyard.server.control.catalog.volumes import Volumes
from sandyard.server.control.cluster.membership import Membership
from sandyard.server.control.cluster.peers import Peers
from sandyard.server.control.config import ConfigFile
from sandyard.server.control.idempotency import Requests
from sandyard.server.control.keyring import Keyring
from sandyard.server.control.leases import Leases
from sandyard.server.control.router import Router
from sandyard.server.control.sandboxes import Sandboxes
from sandyard.server.control.scheduler import Scheduler
from sandyard.server.control.scrubbing import Scrubber
from sandyard.server.control.sessions import Sessions
from sandyard.server.control.stacks import Stacks
from sandyard.server.control.vault import Vault
from sandyard.server.gateway.indexes import IndexFinder
from sandyard.server.listeners import LaterSockets, Listener
from sandyard.server.node.archives import Archives
from sandyard.server.node.builds.build import Workshop
from sandyard.server.node.builds.cache_mounts import CacheMounts
from sandyard.server.node.builds.flights import Flights
from sandyard.server.node.builds.running import StepSandboxes
from sandyard.server.node.builds.service import Builds
from sandyard.server.node.builds.views import LayerIndexes
from sandyard.server.node.cells import Cells
from sandyard.server.node.files import Files
from sandyard.server.node.helpers import Helpers
from sandyard.server.node.hooks.base import Hook, Owner
from sandyard.server.node.hooks.canaries import CanariesHook
from sandyard.server.node.hooks.image import ImageHook
from sandyard.server.node.hooks.main_process import MainProcessHook
from sandyard.server.node.hooks.mounts import MountsHook
from sandyard.server.node.hooks.network import NetworkHook
from sandyard.server.node.hooks.previews import BindAddress, PreviewsHook
from sandyard.server.node.hooks.secrets import SecretsHook
from sandyard.server.node.hooks.stack import LiveStacks, StackHook
from sandyard.server.node.pooled import PooledSandboxes
from sandyard.server.node.pools import Pools
from sandyard.server.node.previews import Previews
from sandyard.server.node.processes import Processes
from sandyard.server.node.provisioning import Provisioning
from sandyard.server.node.reconciler import Reconciler
from sandyard.server.node.runner import Shared
from sandyard.server.node.runners import Runners
from sandyard.server.node.snapshots import Snapshots
from sandyard.server.node.templates import Templates
from sandyard.server.node.tunnels import Tunnels
from sandyard.server.store.nodes import Profile
from sandyard.server.store.opening import open_database
from sandyard.server.store.output_cap import OutputCap
from sandyard.server.store.secrets_key import SecretsKey
from sandyard.version import __version__


def _local_caller() -> Caller:
    """Return the caller on the home's socket, who is an admin of all tenants."""
    try:
        name = getpass.getuser().encode(errors="replace").decode()
    except (KeyError, OSError):
        name = f"uid-{os.geteuid()}"
    return Caller(DEFAULT_TENANT, name, Role.ADMIN, ROLES[Role.ADMIN], all_tenants=True)


def _preview_address(listener: Listener | None, *, is_shared: bool) -> BindAddress:
    if not listener:
        return BindAddress()
    name = listener.own_host if listener.advertised or is_shared else None
    return BindAddress(listener.socket.getsockname()[0], listener.tls, name)


def _profile_of(listener: Listener | None, leases: Leases, config: ConfigFile) -> Profile:
    return Profile(
        name=listener.own_url.partition("//")[2] if listener else socket.gethostname(),
        url=listener.own_url if listener else None,
        certificate=listener.certificate if listener else None,
        version=__version__,
        holder=leases.holder,
        lease=config.recent().server.lease,
    )


@dataclass
class Activity:
    """How busy the server is, and whether it has been told to stop."""

    calls_in_flight: int = 0
    last_busy: float = field(default_factory=time.monotonic)
    stopping: asyncio.Event = field(default_factory=asyncio.Event)


class Services:
    """All that a server is made of, but for its HTTP. A `private` one started by itself, for a caller on its home."""

    def __init__(
        self, home: Home, *, private: bool, listener: Listener | None = None, database_url: str | None = None
    ) -> None:
        self.home = home
        self.private = private
        self.listener = listener
        self.sockets = LaterSockets()
        self.activity = Activity()
        self.local_caller = _local_caller()
        self.tasks = Tasks()  # background work that uses runners, and so ends before they do
        self.last_tasks = Tasks()  # background work that runners rely on, and that ends after they do
        self.database = database = open_database(home, database_url)
        self.secrets_key = key = SecretsKey(home.secrets_key)
        is_clustered = database.is_shared and not private
        config = ConfigFile(home.config, home.path / "config.toml", shared=not private, clustered=is_clustered)
        self.config = config
        self.blobs = blobs = Blobs(home.images / "blobs", home.images / "incoming")
        self.drivers = drivers = Drivers(
            database.installation_id,
            database.node,
            home.path,
            blobs.folder,
            lambda: config.last_good.server.min_free_disk,
            shares_blobs=database.is_shared,
        )
        self.output_cap = OutputCap(database, lambda: config.last_good.server.max_stored_output)
        self.scrubber = Scrubber(database, key, self.output_cap, self.last_tasks)

        # control: who may do what
        self.requests = Requests(database, key)
        self.vault = vault = Vault(database, key)
        self.keyring = keyring = Keyring(database, vault, config, self.last_tasks)
        self.access_tokens = AccessTokens(database, key, keyring)
        self.sessions = Sessions(database, key, keyring, self.local_caller)
        self.metrics = Metrics(database)
        self.leases = leases = Leases(database, config)
        self.membership = Membership(database, _profile_of(listener, leases, config)) if database.is_shared else None
        self.peers = Peers(database.node, key, self.membership) if self.membership else None

        # control: what tenants keep, and where their requests go
        self.logins = RegistryLogins(database, vault)
        registries = Registries(lambda: (config.last_good.images, config.last_good.network), self.logins.find)
        self.storage_quota = quota = StorageQuota(
            database, drivers, home.path, lambda: (config.last_good.tenants, config.last_good.images), self.tasks
        )
        self.image_cache = cache = ImageCache(
            database,
            blobs,
            registries,
            quota,
            ProviderImageStore(database, drivers, self.last_tasks),
            self.peers,
            lambda kept: keep_only(drivers, config.fleet(), kept),
            self.last_tasks,
        )
        self.images = Images(database, drivers, cache)
        image_finder = ImageFinder(drivers, cache, config)
        self.folders = Folders(database, drivers)
        data_quota = DataQuota(database, quota, cache)
        self.datasets = Datasets(database, config, self.folders, data_quota, home.path / "datasets")
        self.volumes = Volumes(database, self.folders, data_quota)
        self.mounts = Mounts(database, self.folders, self.datasets, data_quota, self.tasks)
        resolver = Resolver(database, config, data_quota, self.datasets)
        self.router = Router(database, drivers, home.path)
        self.scheduler = Scheduler(database, resolver, vault, self.router)

        # node: the runners
        indexes, live_stacks = IndexFinder(self.last_tasks), LiveStacks(database)
        address = _preview_address(listener, is_shared=database.is_shared)

        def hooks(runner: Owner) -> list[Hook]:
            """Return the steps of one sandbox's set-up, in their order."""
            return [
                ImageHook(image_finder),
                MountsHook(self.mounts),
                NetworkHook(runner, database, config, vault, indexes, self.sockets.serve_sandbox),
                SecretsHook(vault, keyring),
                CanariesHook(),
                StackHook(database, drivers, vault, live_stacks),
                MainProcessHook(runner, database),
                PreviewsHook(runner, database, key, keyring, address),
            ]

        pooled = PooledSandboxes(database)
        provisioning = Provisioning(config, drivers, self.router, image_finder, pooled)
        shared = Shared(database, config, drivers, leases, vault, self.output_cap, provisioning, hooks)
        self.runners = runners = Runners(shared)
        self.reconciler = Reconciler(database, drivers, runners)
        self.pools = Pools(database, drivers, config, self.scheduler, image_finder, pooled, runners)

        # what callers do through the runners
        self.sandboxes = Sandboxes(database, self.scheduler, self.router, resolver, leases, runners)
        self.stacks = Stacks(database, self.scheduler, self.router, resolver, vault, leases, runners)
        self.processes = Processes(database, vault, runners)
        self.cells = Cells(runners, self.processes)
        self.files = Files(vault, runners)
        self.archives = Archives(home.path, config, quota)
        self.previews = Previews(database, config, runners)
        self.tunnels = Tunnels(runners)
        self.helpers = Helpers(database, self.requests, self.sandboxes, runners, self.tasks)
        self.snapshots = Snapshots(database, drivers, self.sandboxes, runners, cache, self.images)
        self.templates = Templates(database, cache, self.images, self.helpers, self.tasks)
        steps = StepSandboxes(database, quota, resolver, self.helpers, self.snapshots, self.processes, self.tasks)
        workshop = Workshop(cache, Flights(), LayerIndexes(), steps, CacheMounts(database, self.volumes, data_quota))
        self.builds = Builds(database, drivers, self.images, self.scheduler, workshop)
