"""A small Harbor environment on nitrobox's API, since neither of the two packages ships one.

It runs in Harbor's Python. Every command runs as root, because nitrobox's API takes no user.
"""

import asyncio
import shlex
import uuid

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from nitrobox import Sandbox, SandboxConfig
from nitrobox.image.buildkit import BuildKitManager

_IMAGE = "tasksets/trial:1"


class NitroboxEnvironment(BaseEnvironment):
    _box = None

    @staticmethod
    def type() -> str:
        return "nitrobox"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities()

    def _validate_definition(self) -> None:
        if not (self.environment_dir / "Dockerfile").exists():
            raise FileNotFoundError(f"{self.environment_dir} has no Dockerfile")

    async def start(self, force_build: bool) -> None:
        await asyncio.to_thread(BuildKitManager.get().build, str(self.environment_dir), "Dockerfile", _IMAGE)
        self._box = Sandbox(SandboxConfig(image=_IMAGE), name=uuid.uuid4().hex[:12])
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        if self._box:
            await self._box.adelete()

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None) -> ExecResult:
        variables = [f"{name}={value}" for name, value in (self._merge_env(env) or {}).items()]
        script = f"cd {shlex.quote(cwd)} && {command}" if cwd else command
        output, code = await self._box.arun(["env", *variables, "bash", "-c", script], timeout=timeout_sec)
        return ExecResult(stdout=output, return_code=code)

    async def upload_file(self, source_path, target_path) -> None:
        self._box.copy_to(str(source_path), target_path)

    async def upload_dir(self, source_dir, target_dir) -> None:
        self._box.copy_to(str(source_dir), target_dir)

    async def download_file(self, source_path, target_path) -> None:
        self._box.copy_from(source_path, str(target_path))

    async def download_dir(self, source_dir, target_dir) -> None:
        self._box.copy_from(source_dir, str(target_dir))
