"""Probes this machine, and starts sandboxes on it."""

import asyncio
import shutil
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from sandyard.backends.contract import refused
from sandyard.backends.linux import base_template, checks, disks, ids
from sandyard.backends.linux.host import Host, Probe, capabilities_of
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.layers import Layers
from sandyard.backends.linux.plan import DISK, launch_plan
from sandyard.backends.linux.sandboxes import Sandboxes
from sandyard.backends.linux.spec import SandboxSpec, Setup
from sandyard.backends.linux.system import HERE
from sandyard.backends.local.thinner import Thinner
from sandyard.binaries import binary, host_arch
from sandyard.concurrency import KeyedLock, in_thread
from sandyard.model.capabilities import Capabilities, Check


def _disk(host: Host, spec: SandboxSpec) -> AbstractContextManager[tuple[str, int]]:
    size = spec.limits.disk or 0
    if not (file := spec.folder / DISK).exists():
        file.parent.mkdir(exist_ok=True)
        room = min(disks.ROOM, (host.maximum.disk or 0) // size + 1) if host.setup.disks == "roomy" else 1
        disks.make(file, size, ids.ROOT_OWNERS[host.setup.ids], room)
    return disks.limited(file, size)


def _remove_templates(folder: Path, in_use: set[Path]) -> None:
    for store in set((folder / "templates").iterdir()) - in_use:
        shutil.rmtree(store, ignore_errors=True)


class Machine:
    """Holds what is known of this host. `host` is None while it does not work."""

    def __init__(self, folder: Path, blobs: Path) -> None:
        self.folder = folder
        self._capabilities = capabilities_of(host_arch(), None, [], disk_in_memory=False)
        self.disks: disks.Kind | None = None  # as at the last probe that worked
        self._cleaned_up = False
        self.sandboxes = Sandboxes(folder / "sandboxes")
        self.layers = Layers(folder / "layers", blobs, self.sandboxes.tasks)
        self.thinner = Thinner(blobs, folder / "thinning", self.sandboxes.tasks)
        self.volume_locks = KeyedLock()
        self.host: Host | None = None

    async def capabilities(self, *, refresh: bool) -> Capabilities:
        async with self.sandboxes.probing:
            # A host that did not work is tried again, since its owner may have just applied the remedy.
            if refresh or not (self.host and self.host.base.store.exists()):
                self.host, found = await self._examine()
                if self.host:
                    self.disks = self.host.setup.disks
                in_memory = not self.disks if self.host else self._capabilities.disk_in_memory
                probed = capabilities_of(host_arch(), self.host, found, disk_in_memory=in_memory)
                self._capabilities = probed.model_copy(update={"host_mounts": True})
            return self._capabilities

    async def working_host(self) -> Host:
        problem = (await self.capabilities(refresh=False)).problem
        if self.host is None:
            raise refused(problem.detail if problem else "not probed")
        return self.host

    async def start(self, host: Host, spec: SandboxSpec) -> float:
        """Start a sandbox in a folder that `Sandboxes.prepare` left, and return its deadline."""
        with ExitStack() as ours:
            held = [spec.service.hub] if spec.service and spec.service.hub is not None else []
            if host.setup.ids == IdMode.PRIVATE:
                base_id, claim = ids.claim_range()
                held.append(ours.enter_context(claim).fileno())
                spec = replace(spec, base_id=base_id)
            if spec.limits.disk and not spec.in_memory:
                device = await in_thread(lambda: ours.enter_context(_disk(host, spec))[0])
                spec = replace(spec, device=device)
            return await self.sandboxes.start(spec.sandbox_id, host.state_file(spec), launch_plan(spec), held)

    async def _probe(self) -> Host:
        for path in (self.folder, templates := self.folder / "templates", self.sandboxes.folder):
            path.mkdir(mode=0o700, exist_ok=True)

        async def prepare(mode: IdMode, in_memory: bool) -> Host:
            base = await asyncio.to_thread(base_template.prepare, templates, binary("guest"), mode)
            return Host(self.sandboxes.folder, Setup(mode, in_memory, []), base, base.store / "guest")

        async def start(host: Host, spec: SandboxSpec) -> None:
            await self.sandboxes.prepare(spec.sandbox_id, spec.request)
            await self.start(host, spec)

        host = await Probe(HERE, self.sandboxes, prepare, start).run()
        by_root = host.setup.ids in ids.ROOT_OWNERS
        if by_root and (kind := await in_thread(lambda: disks.probe(self.folder / "trial-disk"))):
            maximum = host.maximum.model_copy(update={"disk": shutil.disk_usage(self.folder).total})
            return replace(host, setup=replace(host.setup, disks=kind), maximum=maximum)
        return host

    async def _examine(self) -> tuple[Host | None, list[Check]]:
        if problem := checks.host_problem(self.folder):
            return None, [problem]
        try:
            host = await self._probe()
        except (LaunchError, OSError) as error:
            return None, [checks.launch_failed(error)]
        if not self._cleaned_up:  # later on, a sandbox may be about to start from the one before
            self._cleaned_up = True
            await asyncio.to_thread(_remove_templates, self.folder, self.sandboxes.in_use() | {host.base.store})
        return host, [*checks.working(host.setup), checks.network(host.no_network)]


# All the local backends of a home share its folder, and so must share one `Machine`.
machine_at = cache(Machine)
