"""Implements the driver contract for `local`."""

from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from sandyard.backends.contract import BackendError, Gateway, Images, Installation, Resizing, refused
from sandyard.backends.limits import DefaultLimits
from sandyard.backends.linux import disks
from sandyard.backends.linux.host import assurances_of, instance_of
from sandyard.backends.linux.launched import (
    FeatureOf,
    HostBoundDriver,
    LaunchedGateway,
    LaunchedImages,
    translate_errors,
)
from sandyard.backends.linux.plan import DISK
from sandyard.backends.linux.sandboxes import StateFile
from sandyard.backends.local.host_mounts import checked
from sandyard.backends.local.machine import Machine, machine_at
from sandyard.backends.local.snapshots import LocalSnapshots
from sandyard.backends.local.stacks import LocalStacks, files_of
from sandyard.backends.local.volumes import LocalVolumes
from sandyard.concurrency import in_thread
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.container import Member
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import FailureCategory
from sandyard.model.units import format_size


class LocalDriver(HostBoundDriver):
    Options = DefaultLimits
    images: Images
    resizing: Resizing
    volumes: LocalVolumes
    stacks: LocalStacks
    gateway: Gateway

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, DefaultLimits)
        self._machine = machine_at(installation.folder, installation.blobs)
        super().__init__(self._machine.sandboxes)
        self._state_folder = installation.folder.parent
        self._options, self.default_limits = options, options.defaults
        self._min_free_disk = installation.min_free_disk
        self.images = _Images(self._machine, thins_blobs=not installation.shares_blobs)
        self.snapshots = LocalSnapshots(self.sandboxes)
        self.resizing = _Resizing(self._machine)
        self.volumes = LocalVolumes(self._machine, self.create)
        self.stacks = LocalStacks(self._machine, self.create)
        self.gateway = LaunchedGateway(self)

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        probed = await self._machine.capabilities(refresh=refresh)
        host = self._machine.host
        self.stopping.available = not (host and host.setup.in_memory)
        self.resizing.available = self._machine.disks in ("resizable", "roomy")
        self.gateway.available = Network.OPEN in probed.networks
        return probed.model_copy(update={"host_limits": host and self._options.on_host(host.cpus, host.memory)})

    async def create(
        self,
        sandbox_id: str,
        request: SandboxRequest,
        image: Image | str | None,
        folders: Sequence[Folder] = (),
        member: Member | None = None,
    ) -> Instance:
        assert not isinstance(image, str)
        if image:
            await self.images.prepare_image(image)
            image = member.container.applied_to(image) if member else image
        return await self._boot(
            sandbox_id, request, StateFile(image=image, folders=[*folders], member=member), resuming=False
        )

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        before, host = self.sandboxes.state_file(sandbox_id), await self._machine.working_host()
        host.check_resumable(before, instance)
        if (self.sandboxes.folder / sandbox_id / DISK).exists() != bool(instance.limits.disk and host.setup.disks):
            raise refused("its files are on a disk of its own, which this host cannot mount now")
        return await self._boot(sandbox_id, request, before, resuming=True)

    async def _boot(self, sandbox_id: str, request: SandboxRequest, parts: StateFile, *, resuming: bool) -> Instance:
        """Start a sandbox with the image, the folders and the place in a stack that `parts` names."""
        host = await self._machine.working_host()
        layers, mode, root, image = self._machine.layers, host.setup.ids, host.base, parts.image
        of_host = [await in_thread(partial(checked, mount, self._state_folder, mode)) for mount in request.mounts]
        async with translate_errors("it did not start"), AsyncExitStack() as turn:
            await self.sandboxes.prepare(sandbox_id, request, resuming=resuming)
            if image:
                root = layers.over(root, image, mode) if image.over else layers.root_of(image, mode)
            mounts = [(self.volumes.path(folder.key, mode), folder) for folder in parts.folders]
            spec = host.spec(sandbox_id, request, host.limits_for(request, self._options), self._min_free_disk())
            spec = replace(spec, image=image, root=root, mounts=mounts, host_folders=of_host, resuming=resuming)
            if image and parts.member:
                service = await turn.enter_async_context(self.stacks.joining(sandbox_id, parts.member, image, mode))
                spec = replace(spec, service=service, root=replace(root, files=files_of(parts.member)))
            deadline = await self._machine.start(host, spec)
        return instance_of(spec, deadline, await self.host())

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return assurances_of(instance, "the server's user")


class _Images(LaunchedImages[Machine]):
    def __init__(self, machine: Machine, *, thins_blobs: bool) -> None:
        super().__init__(machine)
        self.thins_blobs = thins_blobs

    async def prepare_image(self, image: Image) -> None:
        host = await self._owner.working_host()
        async with translate_errors("its image could not be unpacked", timeout=None):
            await self._owner.layers.unpack(image, host.setup.ids)

    async def keep_only_images(self, images: list[Image]) -> None:
        machine = self._owner
        async with translate_errors("old layers could not be removed"):
            of_thin_blobs = {folder.parent for folder in machine.thinner.needed_folders()}
            await machine.layers.keep_only(images, machine.sandboxes.in_use() | of_thin_blobs)
        if machine.host and self.thins_blobs:
            mode = machine.host.setup.ids
            machine.thinner.schedule([(image, machine.layers.folders_of(image, mode)) for image in images])


class _Resizing(FeatureOf[Machine], Resizing):
    async def grow_disk(self, sandbox_id: str, size: int) -> int:
        file = self._owner.sandboxes.folder / sandbox_id / DISK
        can_resize = (await self._owner.working_host()).setup.disks == "resizable"
        async with translate_errors("its disk could not grow"):
            if not can_resize and size > (maximum := file.stat().st_size * 15 // 16):
                message = f"its disk can grow only to {format_size(maximum)}, since the server lacks CAP_SYS_RESOURCE"
                raise BackendError(FailureCategory.CAPACITY_UNAVAILABLE, message, effect="none")
            return await in_thread(lambda: disks.grow(file, size, can_resize=can_resize))
