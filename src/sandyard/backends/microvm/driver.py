"""The `microvm` driver."""

import os
import shutil
import sys
from pathlib import Path

from sandyard.backends.contract import Alive, BackendError, DataPlane, Ended, Installation
from sandyard.backends.limits import granted
from sandyard.backends.local.launched import LaunchedDriver, this_machine, translated
from sandyard.backends.local.sandboxes import Footprint
from sandyard.backends.microvm import checks, inside
from sandyard.backends.microvm.machines import GRACE
from sandyard.backends.microvm.options import MicroVmOptions
from sandyard.backends.microvm.probe import EMPTY, Findings, host_at
from sandyard.backends.microvm.qemu import Kit, Machine, Shape
from sandyard.binaries import host_arch
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits

_MOST_CPUS, _MOST_PROCESSES = 255, 1_000_000


def _most(home: Path) -> Limits:
    if sys.platform != "linux":
        return Limits()
    return Limits(
        cpus=float(min(len(os.sched_getaffinity(0)), _MOST_CPUS)),
        memory=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4,  # QEMU and its kernel need some too
        max_processes=_MOST_PROCESSES,
        disk=shutil.disk_usage(home).total,
    )


class MicroVmDriver(LaunchedDriver):
    Options = MicroVmOptions

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, MicroVmOptions)
        self._options = options
        self.default_limits = options.defaults
        self._host = host_at(installation.folder, installation.blobs)
        self._machines = self._host.machines
        self.sandboxes = self._machines.sandboxes
        self._probed: tuple[Findings, Capabilities] | None = None

    async def _probe(self, *, refresh: bool = False) -> tuple[Findings, Capabilities]:
        # A host that did not work is looked at again, since its owner may have just applied the remedy.
        if not refresh and self._probed and (kit := self._probed[0].kit) and kit.folder.exists():
            return self._probed
        home, options = self._host.folder.parent, self._options
        most = _most(home)
        usual = Shape.of(granted(SandboxRequest(), self.default_limits, most) if most.cpus else self.default_limits)
        async with self._host.probing:
            found = await self._host.examine(options, usual, again=refresh)
        capabilities = Capabilities(
            isolation=Isolation.VM,
            isolation_is_probed=bool(found.kit),
            arch=host_arch(),
            images=True,
            base_image=options.base_image,
            networks=[*Network] if found.gateway else [Network.NONE],
            gateway=found.gateway,
            ports=True,
            secrets=True,
            max_limits=most,
            users=True,
            shm_size=True,
            stop=True,
            pause=True,
            terminals=True,
            maturity="preview",
            checks=found.checks,
        )
        self._probed = found, capabilities
        return self._probed

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return (await self._probe(refresh=refresh))[1]

    async def _working(self) -> tuple[Kit, Limits]:
        found, capabilities = await self._probe()
        if not found.kit:
            assert capabilities.problem
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, capabilities.problem.detail, effect="none")
        return found.kit, capabilities.max_limits

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        assert isinstance(image, Image)
        await self.prepare_image(image)
        kit, most = await self._working()
        return await self._boot(sandbox_id, request, image, kit, granted(request, self.default_limits, most))

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        kit, _ = await self._working()
        if not (image := self.sandboxes.footprint(sandbox_id).image):
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, "its files are gone", effect="none")
        if kit.tsc_khz is not None and not instance.handle["emulated"]:
            message = "it ran under KVM, which does not work now; see `sandyard doctor`"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none")
        return await self._boot(sandbox_id, request, image, kit, instance.limits, again=True)

    async def _boot(
        self, sandbox_id: str, request: SandboxRequest, image: Image, kit: Kit, limits: Limits, *, again: bool = False
    ) -> Instance:
        shape, disk, emulated = Shape.of(limits), self._host.disks.path(image), kit.tsc_khz is not None
        footprint = Footprint(image=image, retain=request.retain, uses=[str(disk)])
        async with translated("it did not start", patience=request.startup_timeout + GRACE):
            await self.sandboxes.prepare(sandbox_id, request, again=again)
            state = kit.state(shape) if emulated and kit.state(shape).exists() else None
            machine = Machine(kit, shape, disk, limits.disk or 0, state)
            async with self._machines.booted(sandbox_id, machine, footprint, request.ttl):
                plan = inside.plan_for(sandbox_id, request, limits, self._host.disks.root_of(image))
                deadline = await self._machines.start_sandbox(sandbox_id, plan, request.ttl)
        return Instance(
            handle={"version": 1, "folder": str(self.sandboxes.folder / sandbox_id), "emulated": emulated},
            expires_at=deadline,
            limits=limits,
            env=image.env,
            user=image.user,
            workdir=image.workdir or "/",
            image_digest=image.digest,
            host=this_machine(),
        )

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        async with translated("it could not be looked up"):
            return await self._machines.find(sandbox_id)

    async def connect(self, sandbox_id: str, instance: Instance) -> DataPlane:
        async with translated("it could not be reached"):
            return await self._machines.connect(sandbox_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        async with translated("it could not be extended"):
            await self._machines.extend(sandbox_id, deadline)

    async def stop(self, sandbox_id: str) -> bool:
        async with translated("it could not be stopped", patience=600):  # the whole disk is synced
            return await self._machines.stop(sandbox_id)

    async def set_paused(self, sandbox_id: str, instance: Instance, paused: bool) -> None:
        async with translated("it could not be reached"):
            await self._machines.set_paused(sandbox_id, paused)

    async def divert(self, sandbox_id: str) -> None:
        async with translated("its network could not be set up"):
            await self._machines.divert(sandbox_id)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        emulated = bool(instance.handle.get("emulated"))
        machine = "an emulated QEMU microVM" if emulated else "a QEMU microVM under KVM"
        return Assurances(
            boundary=f"{machine}, with no network device; QEMU itself is in namespaces, with no privileges",
            reaping="its launcher, on the host, kills QEMU and removes its disks",
            risks=["emulation is no security boundary, and the config accepts it"] * emulated,
        )

    async def owned(self) -> list[str]:
        return await self._owned_but_trials(self._host.probing)

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        return False

    async def prepare_image(self, image: Image) -> None:
        await self._working()
        if mode := checks.id_mode():
            async with translated("its image could not be made into a disk", patience=None):
                await self._host.disks.make(image, mode)

    async def keep_only_images(self, images: list[Image]) -> None:
        if self._host.folder.exists() and sys.platform == "linux" and (mode := checks.id_mode()):
            async with translated("old disks could not be removed"):
                await self._host.disks.keep_only([EMPTY, *images], self.sandboxes.in_use(), mode)
