"""A small, whole driver: Sandyard's guest in a PID namespace, by util-linux's `unshare`. It hides no files."""

import asyncio
import fcntl
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from sandyard.backends.contract import Alive, BackendError, Driver, Ended, Installation
from sandyard.binaries import binary, host_arch
from sandyard.guest.client import GuestPlane
from sandyard.guest.protocol import EXIT_DEADLINE
from sandyard.home import socket_address
from sandyard.model.base import Input
from sandyard.model.capabilities import Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance, PlaneLostError
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Failure, FailureCategory, Limits

BROKEN = FailureCategory.INFRASTRUCTURE_ERROR

# The shell outlives the server. It holds the folder's lock while the guest runs, and notes how that ended.
SCRIPT = 'unshare --map-current-user --pid --fork --kill-child --mount-proc "$@"; echo $? > ended'


class UnshareOptions(Input):
    path: str = "/usr/local/bin:/usr/bin:/bin"


def try_lock(folder: Path) -> int | None:
    descriptor = os.open(folder, os.O_RDONLY)
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return descriptor
    os.close(descriptor)
    return None


class UnshareDriver(Driver):
    Options = UnshareOptions
    late_create = 0  # the folder is there before anything runs

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, UnshareOptions)
        self._folder = installation.folder
        self._options = options

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        found = shutil.which("unshare")
        check = Check(name="unshare", ok=bool(found), detail=found or "not found", remedy="apt install util-linux")
        return Capabilities(isolation=Isolation.NONE, arch=host_arch(), networks=[Network.OPEN], checks=[check])

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        await self.delete(sandbox_id)  # what an earlier try left
        folder = self._folder / sandbox_id
        (folder / "work").mkdir(parents=True)
        lock = try_lock(folder)
        assert lock
        with socket.socket(socket.AF_UNIX) as listener, socket_address(folder / "socket") as address:
            listener.bind(address)
            listener.listen()
            guest = [str(binary("guest")), "--listen", str(listener.fileno()), "--logs", str(folder)]
            subprocess.Popen(  # noqa: ASYNC220 - asyncio's own would end it with the server
                ["sh", "-c", SCRIPT, "sh", *guest, "--lifetime", "60000"],
                cwd=folder,
                pass_fds=[lock, listener.fileno()],
                start_new_session=True,
            )
        os.close(lock)
        instance = Instance(
            handle={"version": 1},
            expires_at=time.time() + request.ttl,
            limits=Limits(),
            env={"PATH": self._options.path},
            user=f"{os.geteuid()}:{os.getegid()}",
            workdir=str(folder / "work"),
            other_users=False,
        )
        await self.extend(sandbox_id, instance, instance.expires_at)
        return instance

    async def find(self, sandbox_id: str) -> Alive | Ended | None:
        if not (folder := self._folder / sandbox_id).exists():
            return None
        if (lock := try_lock(folder)) is None:
            return Alive()
        os.close(lock)
        code = (folder / "ended").read_text().strip() if (folder / "ended").exists() else None
        failure = Failure(category=BROKEN, message="its guest ended", native={"exit_code": code})
        return Ended(None, None if code == str(EXIT_DEADLINE) else failure)

    async def _open(self, sandbox_id: str) -> GuestPlane:
        try:
            with socket_address(self._folder / sandbox_id / "socket") as address:
                return await GuestPlane.open(*await asyncio.open_unix_connection(address))
        except (OSError, PlaneLostError) as error:
            raise BackendError(BROKEN, "its guest does not answer", str(error)) from error

    async def connect(self, sandbox_id: str, instance: Instance) -> GuestPlane:
        return await self._open(sandbox_id)

    async def extend(self, sandbox_id: str, instance: Instance, deadline: float) -> None:
        plane = await self._open(sandbox_id)
        try:
            await plane.live_for(deadline - time.time())
        except PlaneLostError as error:
            raise BackendError(BROKEN, "its guest does not answer", str(error)) from error
        finally:
            plane.close()

    async def delete(self, sandbox_id: str) -> bool:
        while isinstance(found := await self.find(sandbox_id), Alive):
            with suppress(BackendError):
                await (await self._open(sandbox_id)).shut_down()
            await asyncio.sleep(0.005)
        try:
            if found:
                shutil.rmtree(self._folder / sandbox_id)
        except OSError as error:
            raise BackendError(BROKEN, "its files could not be removed", str(error)) from error
        return found is not None

    async def owned(self) -> list[str]:
        return [path.name for path in self._folder.glob("*")]
