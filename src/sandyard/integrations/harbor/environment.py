"""Runs a Harbor trial in a sandbox, as Harbor's Docker environment runs it in a container."""

import posixpath
from pathlib import Path
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition, should_use_prebuilt_docker_image
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy

from sandyard import AsyncClient, AsyncSandbox
from sandyard.integrations.building import Build, Builder, image_name
from sandyard.integrations.common import exit_status
from sandyard.model.network import Allow

_builder = Builder()


class SandyardOptions(EnvironmentOptions):
    """What `--ek` can set."""

    allow: Allow = []


class SandyardEnvironment(BaseEnvironment):
    """Harbor's view of a sandbox."""

    options_model = SandyardOptions
    options: SandyardOptions
    box: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "sandyard"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(self.environment_dir, docker_image=self.task_env_config.docker_image)

    def _network(self, policy: NetworkPolicy) -> Any:
        allow = self.options.allow if policy.network_mode == NetworkMode.PUBLIC else policy.allowed_hosts
        if allow:
            return {"network": "restricted", "allow": allow}
        return {"network": "open" if policy.network_mode == NetworkMode.PUBLIC else "none", "allow": None}

    async def start(self, force_build: bool) -> None:
        folder, image = self.environment_dir.resolve(), self.task_env_config.docker_image
        if (folder / "docker-compose.yaml").exists():
            raise SandboxBuildFailedError(f"{folder} has a Compose file, which Sandyard cannot run")
        self._client = AsyncClient()
        if not should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            name, build = image_name("harbor", self.environment_name, folder), Build(folder, folder / "Dockerfile")
            network = self._network(NetworkPolicy())
            image = await _builder.image(self._client, name, build, on_log=self.logger.debug, **network)
        memory = self._effective_memory_mb
        self.box = await self._client.create(
            image=image,
            cpus=self._effective_cpus,
            memory=f"{memory}M" if memory else None,
            max_processes=32768,
            limits="best_effort",
            env=self._startup_env(),
            ttl="1h",
            renew_ttl=True,
            **self._network(self.network_policy),
        )
        await self._upload_environment_dir_after_start()
        await self.ensure_dirs(self._mount_targets(writable_only=True))

    async def stop(self, delete: bool) -> None:
        if self.box:
            await self.box.delete()
            await self._client.aclose()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        assert self.box
        network = self._network(network_policy)
        await self.box.network.set(network["network"], network["allow"] or ())

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        assert self.box
        result = await self.box.exec(
            ["bash", "-c", command],
            cwd=cwd or self.task_env_config.workdir,
            env=self._merge_env(env),
            user=self._resolve_user(user),
            timeout=timeout_sec or None,
        )
        if result.status == "timed_out":
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=result.stdout + result.stderr or None, return_code=exit_status(result))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self.upload_dir(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        assert self.box
        await self.box.files.upload(source_dir, posixpath.join("/", target_dir), user=0)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.download_dir(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        assert self.box
        await self.box.files.download(posixpath.join("/", source_dir), target_dir, user=0)
