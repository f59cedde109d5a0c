"""Probes a host, local or remote, and turns a request into a sandbox for it."""

import errno
import logging
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from sandyard.backends.contract import refused
from sandyard.backends.limits import DefaultLimits, defaults_for, granted, with_memory_watched
from sandyard.backends.linux import cgroups, ids
from sandyard.backends.linux.host_trees import rearranged
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launched import TRIAL
from sandyard.backends.linux.launcher import LaunchError
from sandyard.backends.linux.sandboxes import SandboxFolders, StateFile
from sandyard.backends.linux.spec import RootFs, SandboxSpec, Setup
from sandyard.backends.linux.system import System
from sandyard.concurrency import in_thread
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.request import MIN_MEMORY, Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Limits

_log = logging.getLogger(__name__)

_SEE = "see `sandyard doctor`"


@dataclass(frozen=True)
class Host:
    folder: Path  # holds its sandboxes' folders
    setup: Setup
    base: RootFs
    guest: Path
    maximum: Limits = field(default_factory=Limits)
    cpus: float = 1  # what it has, whether or not a limit can be enforced
    memory: int = MIN_MEMORY
    no_network: str | None = None  # why its sandboxes' traffic cannot be redirected

    def limits_for(self, request: SandboxRequest, options: DefaultLimits) -> Limits:
        """Return the limits that hold where the request states none."""
        return defaults_for(request, options.defaults, options.on_host(self.cpus, self.memory))

    def spec(self, sandbox_id: str, request: SandboxRequest, default: Limits, min_free_disk: int | None) -> SandboxSpec:
        """Describe a new sandbox on the `base` template."""
        limits = granted(request, default, self.maximum)
        return SandboxSpec(
            sandbox_id=sandbox_id,
            folder=self.folder / sandbox_id,
            setup=self.setup,
            root=self.base,
            guest=self.guest,
            request=request,
            limits=with_memory_watched(limits, request, default),
            process_rlimit=None if limits.max_processes else request.max_processes or default.max_processes,
            min_free_disk=min_free_disk,
        )

    def state_file(self, spec: SandboxSpec) -> StateFile:
        return StateFile(
            image=spec.image,
            retain=spec.request.retain,
            uppers=spec.root.uppers,
            in_memory=spec.in_memory,
            folders=[folder for _, folder in spec.mounts],
            member=spec.service.member if spec.service else None,
            ids=self.setup.ids,
            cgroups=[str(path) for path in spec.cgroups],
            uses=[str(path) for path in {self.base.store, *spec.root.uses}],
        )

    def check_resumable(self, before: StateFile, instance: Instance) -> None:
        if before.ids != (now := self.setup.ids):
            raise refused(f"its files were made with {before.ids} user IDs, and its host now gives {now} ones; {_SEE}")
        if self.setup.in_memory:
            raise refused(f"its host's state folder can no longer hold a sandbox's files; {_SEE}")
        if folder := rearranged(before.uppers, self.base.host_trees):
            cause = f"the mounts around its host's {folder} have changed"
            raise refused(f"{cause}, so its own changes there would be missing; undo that")
        if bool(before.image) != bool(instance.image_digest):
            raise refused("its folder's note of its image is damaged")


@dataclass(frozen=True)
class Probe:
    """Finds the best way to make sandboxes on a machine, by starting some."""

    system: System
    sandboxes: SandboxFolders
    prepare: Callable[[IdMode, bool], Awaitable[Host]]  # makes the template, and gives a host that has no cgroups
    start: Callable[[Host, SandboxSpec], Awaitable[object]]

    async def _try(self, host: Host) -> Host:
        """Start a trial sandbox, and return `host` with what that shows of its network."""
        name = f"{TRIAL}{secrets.token_hex(8)}"
        try:
            await self.start(host, host.spec(name, SandboxRequest(ttl=30, startup_timeout=30), host.maximum, None))
            (await self.sandboxes.connect(name)).close()
            try:
                await self.sandboxes.redirect(name)
            except LaunchError as error:
                return replace(host, no_network=str(error))
            return host
        except (PlaneLostError, ConnectionError) as error:
            raise LaunchError(errno.ECHILD, "the guest did not answer") from error
        finally:
            await self.sandboxes.remove(name)  # if a remote machine's link is lost, its ttl and the sweep do that

    async def _without_limits(self) -> Host:
        failures = []
        for in_memory in (False, True):
            for mode in await in_thread(lambda: ids.candidates(self.system)):
                try:
                    return await self._try(await self.prepare(mode, in_memory))
                except (LaunchError, OSError) as error:
                    _log.info("a trial sandbox (%s IDs, in memory: %s) failed: %s", mode, in_memory, error)
                    failures.append(error)
        raise failures[-1]

    async def run(self) -> Host:
        """Find the best setup, with disks in memory. Raise `LaunchError` or `OSError` if none works."""
        host = await self._without_limits()
        if hierarchies := await in_thread(lambda: cgroups.discover(self.system)):
            maximum = await in_thread(lambda: cgroups.maximum(hierarchies, self.system))
            setup = replace(host.setup, cgroups=hierarchies)
            try:
                host = await self._try(replace(host, setup=setup, maximum=maximum, no_network=None))
            except LaunchError as error:
                _log.info("a trial sandbox with cgroups failed: %s", error)
        cpus, memory = host.maximum.cpus or self.system.cpus(), self.system.memory()
        maximum = host.maximum.model_copy(update={"disk": memory // 2})
        return replace(host, maximum=maximum, cpus=cpus, memory=maximum.memory or memory)


def capabilities_of(arch: str, host: Host | None, found: list[Check], *, disk_in_memory: bool) -> Capabilities:
    """Describe a host. With none, offer everything, so that a request is told that it is down and not unfit."""
    return Capabilities(
        isolation=Isolation.CONTAINER,
        arch=arch,
        networks=[Network.NONE] if host and host.no_network else [*Network],
        ports=True,
        secrets=True,
        max_limits=host.maximum if host else Limits(),
        users=bool(host and host.setup.ids != IdMode.SINGLE),
        shm_size=True,
        no_new_privileges=True,
        disk_in_memory=disk_in_memory,
        terminals=True,
        maturity="supported",
        checks=found,
    )


def instance_of(spec: SandboxSpec, deadline: float, host: str | None) -> Instance:
    root, mode = spec.root, spec.setup.ids
    return Instance(
        handle={"version": 1, "folder": str(spec.folder), "ids": mode.value, "on_base": bool(root.host_trees)},
        expires_at=deadline,
        limits=spec.limits,
        env=root.env,
        user=root.user,
        workdir=root.workdir or "/",
        image_digest=spec.image.digest if spec.image else None,
        host=host,
    )


def assurances_of(instance: Instance, account: str) -> Assurances:
    risks = ["it can read the programs that are installed on the host"] if instance.handle.get("on_base") else []
    if instance.handle.get("ids") in (IdMode.SUBORDINATE, IdMode.SINGLE):
        risks.append(f"whatever escaped it would have the rights of {account}")
    return Assurances(
        boundary="Linux namespaces, a seccomp allow-list and an overlay root; its root is not the host's",
        reaping="its launcher, outside the sandbox, kills it and removes its cgroups",
        risks=risks,
    )
