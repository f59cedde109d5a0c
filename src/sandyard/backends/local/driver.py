"""The `local` driver."""

from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from contextlib import AsyncExitStack, aclosing, closing, suppress
from dataclasses import replace
from pathlib import Path

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.limits import DefaultLimits, granted
from sandyard.backends.local import disks, launcher
from sandyard.backends.local.changes import changes
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launched import LaunchedDriver, this_machine, translated
from sandyard.backends.local.plan import DISK, Blueprint, Setup
from sandyard.backends.local.probe import Host, machine_at
from sandyard.backends.local.rootfs import RootFs
from sandyard.backends.local.sandboxes import Footprint
from sandyard.concurrency import in_thread, save
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import FailureCategory, Limits
from sandyard.model.units import format_size

_SEE = "see `sandyard doctor`"


def requested(blueprint: Blueprint, root: RootFs, request: SandboxRequest, default: Limits) -> Blueprint:
    return replace(
        blueprint,
        root=root,
        process_rlimit=None if blueprint.limits.max_processes else request.max_processes or default.max_processes,
        startup_timeout=request.startup_timeout,
        ttl=request.ttl,
        holds_secrets=request.holds_secrets,
        shm_size=request.shm_size,
    )


def instance_of(blueprint: Blueprint, image: Image | None, deadline: float, host: str | None) -> Instance:
    root, mode = blueprint.root, blueprint.setup.ids
    return Instance(
        handle={"version": 1, "folder": str(blueprint.folder), "ids": mode.value, "on_base": bool(root.host_trees)},
        expires_at=deadline,
        limits=blueprint.limits,
        env=root.env,
        user=root.user,
        workdir=root.workdir or "/",
        image_digest=image.digest if image else None,
        host=host,
    )


def why_not_resumable(before: Footprint, setup: Setup, instance: Instance) -> str | None:
    if before.ids != setup.ids:
        return f"its files were made with {before.ids} user IDs, and its host now gives {setup.ids} ones; {_SEE}"
    if setup.in_memory:
        return f"its host's state folder can no longer hold a sandbox's files; {_SEE}"
    return "its folder's note of its image is damaged" if bool(before.image) != bool(instance.image_digest) else None


def assurances_of(instance: Instance, account: str) -> Assurances:
    risks = ["it can read the programs that are installed on the host"] * bool(instance.handle.get("on_base"))
    if instance.handle.get("ids") in (IdMode.SUBORDINATE, IdMode.SINGLE):
        risks.append(f"whatever escaped it would have the rights of {account}")
    return Assurances(
        boundary="Linux namespaces, a seccomp allow-list and an overlay root; its root is not the host's",
        reaping="its launcher, outside the sandbox, kills it and removes its cgroups",
        risks=risks,
    )


class LocalDriver(LaunchedDriver):
    Options = DefaultLimits
    captures_at_rest = True

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, DefaultLimits)
        self.default_limits = options.defaults
        self._machine = machine_at(installation.folder, installation.blobs)
        self.sandboxes = self._machine.sandboxes

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        return await self._machine.capabilities(refresh=refresh)

    async def _host(self) -> Host:
        problem = (await self.capabilities()).problem
        if self._machine.host is None:
            why = problem.detail if problem else "not probed"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, why, effect="none")
        return self._machine.host

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        return await self.create_mounting(sandbox_id, request, image, ())

    async def create_mounting(
        self, sandbox_id: str, request: SandboxRequest, image: Image | str | None, folders: Sequence[Folder]
    ) -> Instance:
        assert not isinstance(image, str)
        if image:
            await self.prepare_image(image)
        return await self._boot(sandbox_id, request, image, folders, again=False)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        before, setup = self.sandboxes.footprint(sandbox_id), (await self._host()).setup
        if message := why_not_resumable(before, setup, instance):
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none")
        if (self.sandboxes.folder / sandbox_id / DISK).exists() != bool(instance.limits.disk and setup.disks):
            message = "its files are on a disk of its own, which this host cannot mount now"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, message, effect="none")
        return await self._boot(sandbox_id, request, before.image, before.folders, again=True)

    async def _boot(
        self, sandbox_id: str, request: SandboxRequest, image: Image | None, folders: Sequence[Folder], *, again: bool
    ) -> Instance:
        host = await self._host()
        limits = granted(request, self.default_limits, host.most)
        async with translated("it did not start"):
            await self.sandboxes.prepare(sandbox_id, request, again=again)
            layers, mode, root = self._machine.layers, host.setup.ids, host.base
            if image:
                root = layers.over(root, image, mode) if image.over else layers.root_of(image, mode)
            mounts = [(self._machine.folders.path(folder.key, mode), folder) for folder in folders]
            blueprint = replace(host.blueprint(sandbox_id, self.sandboxes.folder, limits), mounts=mounts)
            blueprint = requested(blueprint, root, request, self.default_limits)
            deadline = await host.start(blueprint, self.sandboxes, image, request.retain)
        return instance_of(blueprint, image, deadline, this_machine())

    async def divert(self, sandbox_id: str) -> None:
        async with translated("its network could not be set up"):
            await self.sandboxes.divert(sandbox_id)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return assurances_of(instance, "the server's user")

    async def owned(self) -> list[str]:
        return await self._owned_but_trials(self._machine.probing)

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        return False

    async def prepare_image(self, image: Image) -> None:
        host = await self._host()
        async with translated("its image could not be unpacked", patience=None):
            await self._machine.layers.unpack(image, host.setup.ids)

    async def keep_only_images(self, images: list[Image]) -> None:
        async with translated("old layers could not be removed"):
            await self._machine.layers.keep_only(images, self.sandboxes.in_use())

    def _changes(self, sandbox_id: str, *, measure: bool = False) -> AsyncGenerator[bytes]:
        return changes(self.sandboxes.folder / sandbox_id, self.sandboxes.footprint(sandbox_id), measure=measure)

    async def changes_size(self, sandbox_id: str) -> int | None:
        with suppress(OSError, ValueError):
            return int(b"".join([piece async for piece in self._changes(sandbox_id, measure=True)]))
        return None

    async def capture(self, sandbox_id: str, instance: Instance, layer: Path) -> None:
        async with translated("its files could not be read", patience=None), AsyncExitStack() as holds:
            if running := launcher.is_running(self.sandboxes.folder / sandbox_id):
                plane = holds.enter_context(closing(await self.sandboxes.connect(sandbox_id)))
                await holds.enter_async_context(plane.held_still())
            await save(await holds.enter_async_context(aclosing(self._changes(sandbox_id))), layer)
            if running and not await self.sandboxes.extend(sandbox_id, 0):  # its files go with it
                raise OSError("it ended meanwhile")

    async def grow_disk(self, sandbox_id: str, size: int) -> int:
        file, can_resize = self.sandboxes.folder / sandbox_id / DISK, (await self._host()).setup.disks == "resizable"
        async with translated("its disk could not grow"):
            if not can_resize and size > (most := file.stat().st_size * 15 // 16):
                message = f"its disk can grow only to {format_size(most)}, since the server lacks CAP_SYS_RESOURCE"
                raise BackendError(FailureCategory.CAPACITY_UNAVAILABLE, message, effect="none")
            return await in_thread(lambda: disks.grow(file, size, can_resize=can_resize))

    async def make_folder(self, key: str, archive: AsyncIterable[bytes], room: int) -> None:
        mode = (await self._host()).setup.ids
        async with translated("a folder could not be made", patience=None):
            await self._machine.folders.make(key, archive, mode, room)

    async def read_folder(self, key: str) -> AsyncGenerator[bytes]:
        pieces = self._machine.folders.read(key, (await self._host()).setup.ids)
        async with translated("a folder could not be read", patience=None), aclosing(pieces):
            async for piece in pieces:
                yield piece

    async def remove_folder(self, key: str) -> None:
        async with translated("a folder could not be removed", patience=None):
            await self._machine.folders.remove(key)
