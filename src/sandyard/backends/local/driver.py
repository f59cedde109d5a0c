"""The `local` driver."""

from dataclasses import replace

from sandyard.backends.contract import BackendError, Installation
from sandyard.backends.limits import DefaultLimits, granted
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.launched import LaunchedDriver, this_machine, translated
from sandyard.backends.local.probe import TRIAL, Host, machine_at
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, SandboxRequest
from sandyard.model.sandbox import FailureCategory


class LocalDriver(LaunchedDriver):
    Options = DefaultLimits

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
        assert not isinstance(image, str)
        if image:
            await self.prepare_image(image)
        return await self._boot(sandbox_id, request, image, again=False)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        before, setup = self.sandboxes.footprint(sandbox_id), (await self._host()).setup
        if (before.ids, bool(before.image), False) != (setup.ids, bool(instance.image_digest), setup.in_memory):
            message = f"its files were made with {before.ids} user IDs, and this host now gives {setup.ids} ones"
            raise BackendError(FailureCategory.INFRASTRUCTURE_ERROR, f"{message}; see `sandyard doctor`", effect="none")
        return await self._boot(sandbox_id, request, before.image, again=True)

    async def _boot(self, sandbox_id: str, request: SandboxRequest, image: Image | None, *, again: bool) -> Instance:
        host = await self._host()
        limits = granted(request, self.default_limits, host.most)
        processes = request.max_processes or self.default_limits.max_processes
        async with translated("it did not start"):
            await self.sandboxes.prepare(sandbox_id, request, again=again)
            root = self._machine.layers.root_of(image, host.setup.ids) if image else host.base
            blueprint = replace(
                host.blueprint(sandbox_id, self.sandboxes, limits),
                root=root,
                process_rlimit=None if limits.max_processes else processes,
                startup_timeout=request.startup_timeout,
                ttl=request.ttl,
                holds_secrets=request.holds_secrets,
            )
            deadline = await host.start(blueprint, self.sandboxes, image, request.retain)
        return Instance(
            handle={"version": 1, "folder": str(blueprint.folder), "ids": host.setup.ids.value},
            expires_at=deadline,
            limits=limits,
            env=root.env,
            user=root.user,
            workdir=root.workdir,
            image_digest=image.digest if image else None,
            host=this_machine(),
        )

    async def divert(self, sandbox_id: str) -> None:
        async with translated("its network could not be set up"):
            await self.sandboxes.divert(sandbox_id)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        risks = [] if instance.image_digest else ["it can read the programs that are installed on the host"]
        if instance.handle.get("ids") in (IdMode.SUBORDINATE, IdMode.SINGLE):
            risks.append("whatever escaped it would have the rights of the server's user")
        return Assurances(
            boundary="Linux namespaces, a seccomp allow-list and an overlay root; its root is not the host's",
            reaping="its launcher, outside the sandbox, kills it and removes its cgroups",
            risks=risks,
        )

    async def owned(self) -> list[str]:
        async with self._machine.probing:  # so any trial sandbox is one that a dead server left
            for name in await super().owned():
                if name.startswith(TRIAL):
                    await self.delete(name)
            return await super().owned()

    async def holds_image(self, name: str, *, built_there: bool = False) -> bool:
        return False

    async def prepare_image(self, image: Image) -> None:
        host = await self._host()
        async with translated("its image could not be unpacked", patience=None):
            await self._machine.layers.unpack(image, host.setup.ids)

    async def keep_only_images(self, images: list[Image]) -> None:
        async with translated("old layers could not be removed"):
            await self._machine.layers.keep_only(images, self.sandboxes.in_use())
