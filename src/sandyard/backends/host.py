"""The `host` driver: a working folder, a deadline, and no isolation."""

import os
import sys
from pathlib import Path

from sandyard.backends.contract import Installation
from sandyard.backends.local.checks import unfit_platform
from sandyard.backends.local.launched import LaunchedDriver, this_machine, translated
from sandyard.backends.local.plan import FILES, bare_plan
from sandyard.backends.local.sandboxes import Footprint, Sandboxes
from sandyard.binaries import binary, host_arch
from sandyard.model.base import Input
from sandyard.model.capabilities import Assurances, Capabilities, Check
from sandyard.model.image import Image
from sandyard.model.plane import Instance
from sandyard.model.request import Isolation, Network, SandboxRequest
from sandyard.model.sandbox import Limits


class HostOptions(Input):
    path: str | None = None


def _usual_path() -> str:
    """The Python that runs the server, without the environment that Sandyard is installed in."""
    return f"{Path(sys.base_prefix, 'bin')}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class HostDriver(LaunchedDriver):
    Options = HostOptions

    def __init__(self, installation: Installation, options: Input) -> None:
        assert isinstance(options, HostOptions)
        self._path = options.path or _usual_path()
        self.sandboxes = Sandboxes(installation.folder / "sandboxes")

    async def capabilities(self, *, refresh: bool = False) -> Capabilities:
        works = Check(
            name="platform", ok=True, detail="commands run on this host as the server's user, with no isolation"
        )
        return Capabilities(
            isolation=Isolation.NONE,
            arch=host_arch(),
            networks=[Network.OPEN],
            stop=True,
            pause=True,
            terminals=True,
            maturity="supported",
            checks=[unfit_platform() or works],
        )

    async def create(self, sandbox_id: str, request: SandboxRequest, image: Image | str | None) -> Instance:
        return await self._boot(sandbox_id, request, again=False)

    async def resume(self, sandbox_id: str, request: SandboxRequest, instance: Instance) -> Instance:
        return await self._boot(sandbox_id, request, again=True)

    def assurances(self, instance: Instance, isolation: Isolation) -> Assurances:
        return Assurances(
            boundary="none: a working folder on the server's own machine",
            reaping="its launcher kills its processes, unless one of them has killed the launcher",
        )

    async def _boot(self, sandbox_id: str, request: SandboxRequest, *, again: bool) -> Instance:
        workspace, home, temporary = (
            self.sandboxes.folder / sandbox_id / FILES / name for name in ("workspace", "home", "tmp")
        )
        plan = bare_plan(binary("guest"), [workspace, home, temporary], request.startup_timeout, request.ttl)
        async with translated("it did not start"):
            await self.sandboxes.prepare(sandbox_id, request, again=again)
            deadline = await self.sandboxes.start(sandbox_id, Footprint(retain=request.retain), plan)
        return Instance(
            handle={"version": 1, "folder": str(self.sandboxes.folder / sandbox_id)},
            expires_at=deadline,
            limits=Limits(),
            env={"PATH": self._path, "LANG": "C.UTF-8", "HOME": str(home), "TMPDIR": str(temporary)},
            user=f"{os.geteuid()}:{os.getegid()}",
            workdir=str(workspace),
            host=this_machine(),
            other_users=False,
        )
