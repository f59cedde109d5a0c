"""Finds the best way to make sandboxes on this host, by starting one."""

import asyncio
import errno
import logging
import os
import secrets
import shutil
from collections.abc import Awaitable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Protocol

from sandyard.backends.local import base_template, cgroups, checks, disks, ids
from sandyard.backends.local.folders import Folders
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launched import TRIAL
from sandyard.backends.local.launcher import LaunchError
from sandyard.backends.local.layers import Layers
from sandyard.backends.local.plan import DISK, Blueprint, Setup, launch_plan
from sandyard.backends.local.rootfs import RootFs
from sandyard.backends.local.sandboxes import Footprint, Sandboxes
from sandyard.binaries import binary, host_arch
from sandyard.concurrency import in_thread
from sandyard.guest.client import GuestPlane
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import PlaneLostError
from sandyard.model.request import Isolation, Network
from sandyard.model.sandbox import Limits

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    setup: Setup
    base: RootFs
    most: Limits
    no_network: str | None = None  # why its sandboxes' traffic cannot be diverted

    def blueprint(self, sandbox_id: str, sandboxes: Path, limits: Limits) -> Blueprint:
        return Blueprint(
            sandbox_id=sandbox_id,
            folder=sandboxes / sandbox_id,
            setup=self.setup,
            root=self.base,
            guest=self.base.store / "guest",
            base_id=ids.SHARED_BASE,
            limits=limits,
        )

    def footprint(self, blueprint: Blueprint, image: Image | None, retain: float) -> Footprint:
        return Footprint(
            image=image,
            retain=retain,
            uppers=blueprint.root.uppers,
            in_memory=blueprint.in_memory,
            folders=[folder for _, folder in blueprint.mounts],
            ids=self.setup.ids,
            cgroups=[str(hierarchy.folder(blueprint.sandbox_id)) for hierarchy in self.setup.cgroups],
            uses=[str(path) for path in {self.base.store, *blueprint.root.uses}],
        )

    def _disk(self, blueprint: Blueprint) -> AbstractContextManager[tuple[str, int]]:
        size = blueprint.limits.disk or 0
        if not (file := blueprint.folder / DISK).exists():
            file.parent.mkdir(exist_ok=True)
            room = min(disks.ROOM, (self.most.disk or 0) // size + 1) if self.setup.disks == "roomy" else 1
            disks.make(file, size, ids.SHARED_BASE * (self.setup.ids == IdMode.SHARED), room)
        return disks.limited(file, size)

    async def start(
        self, blueprint: Blueprint, sandboxes: Sandboxes, image: Image | None = None, retain: float = 0
    ) -> float:
        footprint = self.footprint(blueprint, image, retain)
        with ExitStack() as ours:
            held = []
            if self.setup.ids == IdMode.PRIVATE:
                base_id, claim = ids.claim_range()
                held.append(ours.enter_context(claim).fileno())
                blueprint = replace(blueprint, base_id=base_id)
            if blueprint.limits.disk and not blueprint.in_memory:
                device = await in_thread(lambda: ours.enter_context(self._disk(blueprint))[0])
                blueprint = replace(blueprint, device=device)
            return await sandboxes.start(blueprint.sandbox_id, footprint, launch_plan(blueprint), held)


class _Reachable(Protocol):
    async def connect(self, sandbox_id: str) -> GuestPlane: ...
    async def divert(self, sandbox_id: str) -> None: ...


async def tried(host: Host, sandboxes: _Reachable, name: str, start: Awaitable[object]) -> Host:
    """With what a trial sandbox shows of its network. The caller removes that."""
    try:
        await start
        (await sandboxes.connect(name)).close()
        try:
            await sandboxes.divert(name)
        except LaunchError as error:
            return replace(host, no_network=str(error))
        return host
    except (PlaneLostError, ConnectionError) as error:
        raise LaunchError(errno.ECHILD, "the guest did not answer") from error


async def _try(host: Host, sandboxes: Sandboxes) -> Host:
    name = f"{TRIAL}{secrets.token_hex(8)}"
    blueprint = host.blueprint(name, sandboxes.folder, host.most)
    try:
        await sandboxes.prepare(name, None, again=False)
        return await tried(host, sandboxes, name, host.start(blueprint, sandboxes))
    finally:
        await sandboxes.remove(name)


async def _without_limits(templates: Path, sandboxes: Sandboxes) -> Host:
    failures = []
    for in_memory in (False, True):
        for mode in ids.candidates():
            owner = {IdMode.PRIVATE: 0, IdMode.SHARED: ids.SHARED_BASE}.get(mode)
            try:
                base = await asyncio.to_thread(
                    base_template.prepare, templates, binary("guest"), owner, privileged=mode == IdMode.PRIVATE
                )
                host = await _try(Host(Setup(mode, in_memory, []), base, Limits()), sandboxes)
            except (LaunchError, OSError) as error:
                _log.info("a trial sandbox (%s IDs, in memory: %s) failed: %s", mode, in_memory, error)
                failures.append(error)
            else:
                return host
    raise failures[-1]


async def _probe(folder: Path, sandboxes: Sandboxes) -> Host:
    """Raises LaunchError or OSError if no way works."""
    templates = folder / "templates"
    for path in (folder, templates, sandboxes.folder):
        path.mkdir(mode=0o700, exist_ok=True)
    host = await _without_limits(templates, sandboxes)
    if hierarchies := cgroups.discover():
        limited = Host(replace(host.setup, cgroups=hierarchies), host.base, cgroups.most(hierarchies))
        try:
            host = await _try(limited, sandboxes)
        except LaunchError as error:
            _log.info("a trial sandbox with cgroups failed: %s", error)
    by_root = host.setup.ids in (IdMode.PRIVATE, IdMode.SHARED)
    works = await in_thread(lambda: disks.probe(folder / "trial-disk")) if by_root else None
    most = shutil.disk_usage(folder).total if works else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    setup = replace(host.setup, disks=works)
    return replace(host, setup=setup, most=host.most.model_copy(update={"disk": most}))


def _remove_templates(folder: Path, in_use: set[Path]) -> None:
    for store in set((folder / "templates").iterdir()) - in_use:
        shutil.rmtree(store, ignore_errors=True)


def capabilities_of(arch: str, host: Host | None, found: list[Check]) -> Capabilities:
    """With no `host`, all that it might offer, so that a request is told that it is down and not that it is unfit."""
    gateway = not (host and host.no_network)
    return Capabilities(
        isolation=Isolation.CONTAINER,
        arch=arch,
        images=True,
        networks=[*Network] if gateway else [Network.NONE],
        gateway=gateway,
        ports=True,
        secrets=True,
        max_limits=host.most if host else Limits(),
        users=bool(host and host.setup.ids != IdMode.SINGLE),
        shm_size=True,
        stop=not (host and host.setup.in_memory),
        pause=True,
        terminals=True,
        maturity="supported",
        checks=found,
    )


class Machine:
    """What is known of this host. `host` is None while it does not work."""

    def __init__(self, folder: Path, blobs: Path) -> None:
        self._folder = folder
        self._capabilities = capabilities_of(host_arch(), None, [])
        self._only_here = {"snapshots": True, "mounts": True}
        self._tidied = False
        self.sandboxes = Sandboxes(folder / "sandboxes")
        self.layers = Layers(folder / "layers", blobs, self.sandboxes.tasks)
        self.folders = Folders(folder / "folders", self.sandboxes.tasks)
        self.probing = asyncio.Lock()
        self.host: Host | None = None

    async def capabilities(self, *, refresh: bool) -> Capabilities:
        async with self.probing:
            # A host that did not work is tried again, since its owner may have just applied the remedy.
            if refresh or not (self.host and self.host.base.store.exists()):
                self.host, found = await self._examine()
                if self.host:
                    kind = self.host.setup.disks
                    self._only_here |= {"resize": kind in ("resizable", "roomy"), "disk_in_memory": not kind}
                self._capabilities = capabilities_of(host_arch(), self.host, found).model_copy(update=self._only_here)
            return self._capabilities

    async def _examine(self) -> tuple[Host | None, list[Check]]:
        if problem := checks.unfit_host(self._folder):
            return None, [problem]
        try:
            host = await _probe(self._folder, self.sandboxes)
        except (LaunchError, OSError) as error:
            return None, [checks.launch_failed(error)]
        if not self._tidied:  # later on, a sandbox may be about to start from the one before
            self._tidied = True
            await asyncio.to_thread(_remove_templates, self._folder, self.sandboxes.in_use() | {host.base.store})
        return host, [*checks.working(host.setup), checks.network(host.no_network)]


# All the local backends of a home share its folder, and so must share this.
machine_at = cache(Machine)
