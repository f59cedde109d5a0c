"""Gives the services of a stack their common folder of volumes, and the hub in which their networks lie."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from sandyard.backends.contract import Stacks
from sandyard.backends.linux import launcher
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.launched import translate_errors
from sandyard.backends.linux.spec import Service
from sandyard.backends.local.machine import Machine
from sandyard.model.container import Member, StackMount
from sandyard.model.image import Image
from sandyard.model.plane import Folder, Instance
from sandyard.model.request import SandboxRequest

_Create = Callable[[str, SandboxRequest, Image | str | None, Sequence[Folder], Member], Awaitable[Instance]]
_SANDBOXES, _VOLUMES = "sandboxes", "volumes"  # in a stack's folder; the first has an empty file for each


def files_of(member: Member) -> dict[str, str]:
    """Return the files that name a service, by their paths."""
    return {"/etc/hostname": f"{member.hostname}\n", "/etc/hosts": member.hosts_file}


def _volumes_of(member: Member, image: Image) -> list[StackMount]:
    """An image's own VOLUME makes a difference only where it must stay writable."""
    stated = member.container.stack_volumes
    taken = {each.path for mounts in (stated, member.tmpfs) for each in mounts}
    declared = image.startup.volumes if image.startup and member.container.read_only else []
    paths = sorted({os.path.normpath(f"/{path}").replace("//", "/") for path in declared} - taken - {"/"})
    own = (StackMount.model_construct(name=f".{member.number}-{index}", path=path) for index, path in enumerate(paths))
    return [*stated, *own]


class LocalStacks(Stacks):
    def __init__(self, machine: Machine, create: _Create) -> None:
        self._machine, self._create = machine, create
        self._folder = machine.folder / "stacks"

    async def create_service(
        self,
        sandbox_id: str,
        request: SandboxRequest,
        image: Image | str | None,
        folders: Sequence[Folder],
        member: Member,
    ) -> Instance:
        return await self._create(sandbox_id, request, image, folders, member)

    def _sandboxes_of(self, folder: Path) -> list[Path]:
        listed = (self._machine.sandboxes.folder / path.name for path in folder.glob(f"{_SANDBOXES}/*"))
        return [path for path in listed if path.exists()]

    @asynccontextmanager
    async def joining(self, sandbox_id: str, member: Member, image: Image, mode: IdMode) -> AsyncIterator[Service]:
        """Go around a service's start. Starts take turns, so that only the first makes the hub or fills a volume."""
        folder = self._folder / mode / member.stack_id
        async with self._machine.volume_locks(member.stack_id):
            self._folder.mkdir(mode=0o700, exist_ok=True)
            (folder / _SANDBOXES).mkdir(parents=True, exist_ok=True)
            (folder / _SANDBOXES / sandbox_id).touch()
            hub = None
            for other in self._sandboxes_of(folder) if member.interfaces else ():
                if (hub := await launcher.hub_of(other)) is not None:
                    break
            try:
                yield Service(member, folder / _VOLUMES, _volumes_of(member, image), hub)
            finally:
                if hub is not None:
                    os.close(hub)

    async def remove_stack(self, stack_id: str) -> None:
        async with (
            translate_errors("its stack's volumes could not be removed", timeout=None),
            self._machine.volume_locks(stack_id),
        ):
            for mode in (mode for mode in IdMode if (self._folder / mode / stack_id).exists()):
                await launcher.remove_files(mode, self._folder / mode, [stack_id], self._machine.sandboxes.tasks)

    async def empty_stacks(self) -> list[str]:
        return [folder.name for folder in self._folder.glob("*/*") if not self._sandboxes_of(folder)]
