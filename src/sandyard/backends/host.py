"""The `host` driver gives a sandbox a working folder and a deadline, but no isolation."""

import asyncio
import fcntl
import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from sandyard.backends.contract import Alive, Attaching, DataPlane, Ended, Installation, failed, not_attachable
from sandyard.backends.linux.base_template import USUAL_PATH
from sandyard.backends.linux.checks import platform_problem
from sandyard.backends.linux.launched import HostBoundDriver, this_machine, translate_errors
from sandyard.backends.linux.plan import FILES, bare_plan
from sandyard.backends.linux.sandboxes import Sandboxes, StateFile
from sandyard.backends.linux.system import System
from sandyard.binaries import binary, host_arch
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance, Resource
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Limits

_FS_IOC_GETVERSION = 0x80087601


class HostOptions(Input):
    path: str | None = None


class HostDriver(HostBoundDriver):
    Options = HostOptions

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, HostOptions)
        super().__init__(Sandboxes(installation.folder / "sandboxes"))
        # This has the server's Python, but not the environment that Sandyard is installed in.
        self._path = options.path or f"{Path(sys.base_prefix, 'bin')}:{USUAL_PATH}"
        self.attaching = _Folders(self, installation.folder.parent)

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        detail = "commands run on this host as the server's user, with no isolation"
        return Capabilities(
            isolation=Isolation.NONE,
            arch=host_arch(),
            networks=[Network.OPEN],
            terminals=True,
            maturity="supported",
            checks=[platform_problem() or Check(name="platform", ok=True, detail=detail)],
        )

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        return await self._boot(sandbox_id, request, resuming=False)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        return await self._boot(sandbox_id, request, resuming=True)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return Assurances(
            boundary="none: a working folder on the server's own machine",
            reaping="its launcher kills its processes, unless one of them has killed the launcher",
        )

    async def _boot(self, sandbox_id: str, request: SandboxRequest, *, resuming: bool) -> Instance:
        folder = self.sandboxes.folder / sandbox_id
        workspace, home, temporary = (folder / FILES / name for name in ("workspace", "home", "tmp"))
        plan = bare_plan(binary("guest"), [workspace, home, temporary], request)
        async with translate_errors("it did not start"):
            await self.sandboxes.prepare(sandbox_id, request, resuming=resuming)
            deadline = await self.sandboxes.start(sandbox_id, StateFile(retain=request.retain), plan)
        return Instance(
            handle={"version": 1, "folder": str(folder)},
            expires_at=deadline,
            limits=Limits(),
            env={"PATH": self._path, "LANG": "C.UTF-8", "HOME": str(home), "TMPDIR": str(temporary)},
            user=f"{os.geteuid()}:{os.getegid()}",
            workdir=str(workspace),
            host=this_machine(),
            other_users=False,
        )


def _identity(folder: str) -> str | None:
    """Return a folder's inode, with the generation that tells it from an earlier one of the same number, if any."""
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):  # a link gives the second
        return None
    try:
        generation = b""
        with suppress(OSError):
            generation = fcntl.ioctl(descriptor, _FS_IOC_GETVERSION, bytes(8))
        return f"{os.fstat(descriptor).st_ino}.{generation.hex()}"
    finally:
        os.close(descriptor)


def _mount_in(folder: str) -> str | None:
    """Say where a mount would lead a removal to files that are not the folder's own."""
    points = (mount.point for mount in System().mounts() if mount.point.is_relative_to(folder))
    return next((f"something is mounted at {point}" for point in points), None)


def _remove(resource: Resource) -> None:
    if not resource.identity or _identity(resource.id) != resource.identity:  # what is there now was never attached
        return
    if why := _mount_in(resource.id):
        raise failed(f"{resource.id} is not removed while {why}")
    shutil.rmtree(resource.id)


class _Folders(Attaching):
    """Attaches a folder: that makes a sandbox as usual, whose commands start in the folder."""

    def __init__(self, driver: HostDriver, state_folder: Path) -> None:
        self._driver = driver
        self._state_folder = state_folder

    def _resolve(self, native_id: str) -> Resource | None:
        if not os.path.isabs(native_id):
            raise not_attachable(native_id, "give the folder's whole path, as it is on the server's machine")
        if not os.path.exists(folder := Path(os.path.realpath(native_id))):
            return None
        if not folder.is_dir():
            raise not_attachable(native_id, "it is not a folder")
        if folder.is_relative_to(self._state_folder.resolve()):
            raise not_attachable(native_id, "it is part of Sandyard's own state")
        precious = {"the home folder": Path.home(), "Sandyard's own state": self._state_folder}
        reasons = (f"it holds {name}" for name, path in precious.items() if path.resolve().is_relative_to(folder))
        try:
            identity, why_kept = _identity(str(folder)), next(reasons, None) or _mount_in(str(folder))
        except OSError as error:
            raise not_attachable(native_id, f"the server cannot read it: {error.strerror}") from None
        return Resource(
            id=str(folder), isolation=Isolation.NONE, network=Network.OPEN, identity=identity, why_kept=why_kept
        )

    async def look_up(self, native_id: str) -> Resource | None:
        return await asyncio.to_thread(self._resolve, native_id)

    async def adopt(self, sandbox_id: str, resource: Resource, request: SandboxRequest) -> Instance:
        instance = await self._driver.create(sandbox_id, request, None)
        return instance.model_copy(update={"workdir": resource.id})

    async def find(self, sandbox_id: str, resource: Resource) -> Alive | Ended | None:
        return await self._driver.find(sandbox_id)

    async def connect(self, sandbox_id: str, resource: Resource, instance: Instance) -> DataPlane:
        return await self._driver.connect(sandbox_id, instance)

    async def extend(self, sandbox_id: str, resource: Resource, instance: Instance, deadline: float) -> None:
        await self._driver.extend(sandbox_id, instance, deadline)

    async def release(self, sandbox_id: str, resource: Resource) -> None:
        await self._driver.delete(sandbox_id)

    async def destroy(self, resource: Resource) -> None:
        async with translate_errors(f"{resource.id} could not be removed"):
            await asyncio.to_thread(_remove, resource)

    def assurances(self, resource: Resource) -> Assurances:
        return Assurances(
            boundary=f"none: the folder {resource.id} on the server's own machine",
            reaping="its launcher kills its processes, unless one of them has killed the launcher",
        )
