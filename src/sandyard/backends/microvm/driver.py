"""Implements the driver contract for `microvm`."""

import shutil
import sys
from pathlib import Path

from sandyard.backends.contract import Gateway, Images, Installation, refused
from sandyard.backends.limits import granted
from sandyard.backends.linux.launched import HostBoundDriver, LaunchedGateway, LaunchedImages, translate_errors
from sandyard.backends.linux.sandboxes import StateFile
from sandyard.backends.linux.system import HERE
from sandyard.backends.microvm import checks, inside
from sandyard.backends.microvm.machines import GRACE, Machines
from sandyard.backends.microvm.options import MicroVmOptions
from sandyard.backends.microvm.probe import EMPTY, Findings, host_at
from sandyard.backends.microvm.qemu import BootAssets, Machine, MachineSize
from sandyard.binaries import host_arch
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Limits

_MAX_CPUS, _MAX_PROCESSES = 255, 1_000_000


def _max_limits(home: Path) -> Limits:
    if sys.platform != "linux":
        return Limits()
    return Limits(
        cpus=float(min(HERE.cpus(), _MAX_CPUS)),
        memory=HERE.memory() * 3 // 4,  # QEMU and its kernel need some too
        max_processes=_MAX_PROCESSES,
        disk=shutil.disk_usage(home).total,
    )


class MicroVmDriver(HostBoundDriver):
    Options = MicroVmOptions
    sandboxes: Machines
    images: Images
    gateway: Gateway

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, MicroVmOptions)
        self.shared = host_at(installation.folder, installation.blobs)
        super().__init__(self.shared.machines)
        self._options = options
        self.default_limits = options.defaults
        self._probed: tuple[Findings, Capabilities] | None = None
        self.images = _Images(self)
        self.gateway = LaunchedGateway(self)

    async def _probe(self, *, refresh: bool = False) -> tuple[Findings, Capabilities]:
        # A host that did not work is looked at again, since its owner may have just applied the remedy.
        if not refresh and self._probed and (assets := self._probed[0].assets) and assets.folder.exists():
            return self._probed
        home, options = self.shared.folder.parent, self._options
        maximum = _max_limits(home)
        usual = granted(SandboxRequest(), self.default_limits, maximum) if maximum.cpus else self.default_limits
        async with self.sandboxes.probing:
            found = await self.shared.examine(options, MachineSize.of(usual), refresh=refresh)
        capabilities = Capabilities(
            isolation=Isolation.VM,
            isolation_is_probed=bool(found.assets),
            arch=host_arch(),
            base_image=options.base_image,
            networks=[*Network] if found.gateway else [Network.NONE],
            ports=True,
            secrets=True,
            max_limits=maximum,
            users=True,
            shm_size=True,
            no_new_privileges=True,
            terminals=True,
            maturity="preview",
            checks=found.checks,
        )
        self.gateway.available = found.gateway
        self._probed = found, capabilities
        return self._probed

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return (await self._probe(refresh=refresh))[1]

    async def working(self) -> tuple[BootAssets, Limits]:
        found, capabilities = await self._probe()
        if not found.assets:
            assert capabilities.problem
            raise refused(capabilities.problem.detail)
        return found.assets, capabilities.max_limits

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        assert isinstance(image, Image)
        await self.images.prepare_image(image)
        return await self._boot(sandbox_id, request, image, None)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        return await self._boot(sandbox_id, request, self.sandboxes.state_file(sandbox_id).image, instance)

    async def _boot(
        self, sandbox_id: str, request: SandboxRequest, image: Image | None, last: Instance | None
    ) -> Instance:
        """Boot a new sandbox or, given its `last` boot, a stopped one."""
        assets, maximum = await self.working()
        if not image:
            raise refused("its files are gone")
        emulated = assets.tsc_khz is not None
        if last and emulated and not last.handle["emulated"]:
            raise refused("it ran under KVM, which does not work now; see `sandyard doctor`")
        limits = last.limits if last else granted(request, self.default_limits, maximum)
        size, disk = MachineSize.of(limits), self.shared.disks.path(image)
        state_file = StateFile(image=image, retain=request.retain, uses=[str(disk)])
        async with translate_errors("it did not start", timeout=request.startup_timeout + GRACE):
            await self.sandboxes.prepare(sandbox_id, request, resuming=bool(last))
            state = assets.state(size) if emulated and assets.state(size).exists() else None
            machine = Machine(assets, size, disk, limits.disk or 0, state)
            async with self.sandboxes.booted(sandbox_id, machine, state_file, request.ttl):
                spec = inside.spec_of(sandbox_id, request, limits, self.shared.disks.root_of(image))
                deadline = await self.sandboxes.start_sandbox(spec)
        return Instance(
            handle={"version": 1, "folder": str(self.sandboxes.folder / sandbox_id), "emulated": emulated},
            expires_at=deadline,
            limits=limits,
            env=image.env,
            user=image.user,
            workdir=image.workdir or "/",
            image_digest=image.digest,
            host=await self.host(),
        )

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        emulated = bool(instance.handle.get("emulated"))
        machine = "an emulated QEMU microVM" if emulated else "a QEMU microVM under KVM"
        return Assurances(
            boundary=f"{machine}, with no network device; QEMU itself is in namespaces, with no privileges",
            reaping="its launcher, on the host, kills QEMU and removes its disks",
            risks=["emulation is no security boundary, and the config accepts it"] if emulated else [],
        )


class _Images(LaunchedImages[MicroVmDriver]):
    async def prepare_image(self, image: Image) -> None:
        await self._owner.working()
        if mode := checks.id_mode():
            async with translate_errors("its image could not be made into a disk", timeout=None):
                await self._owner.shared.disks.make(image, mode)

    async def keep_only_images(self, images: list[Image]) -> None:
        host = self._owner.shared
        if host.folder.exists() and sys.platform == "linux" and (mode := checks.id_mode()):
            async with translate_errors("old disks could not be removed"):
                await host.disks.keep_only([EMPTY, *images], host.machines.in_use(), mode)
