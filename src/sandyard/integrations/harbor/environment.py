"""Runs a Harbor trial in a sandbox, as Harbor's Docker environment runs it in a container."""

import asyncio
import os
import posixpath
import shlex
import sys
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.models.task.config import NetworkPolicy
from harbor.models.trial.config import ResourceMode

from sandyard import AsyncClient, AsyncSandbox, SandyardError
from sandyard.integrations.building import Build, Builder, image_name
from sandyard.integrations.common import CANNOT_RUN, exit_status, why_ended, why_unrunnable
from sandyard.integrations.containers import RENEWED_TTL, like_docker, raise_if_not_its_doing
from sandyard.integrations.harbor.commands import output_of
from sandyard.integrations.harbor.compose import ComposeError, Service, read_service
from sandyard.integrations.harbor.failures import TrialFailure, explained, is_path_mistake
from sandyard.integrations.harbor.options import NetworkFields, SandyardOptions
from sandyard.model.base import printable
from sandyard.model.errors import invalid
from sandyard.model.sandbox import Cleanup
from sandyard.model.units import MIB

_ROOT = 0  # `docker cp` acts as root, also in an image that has no such name
_MAX_OUTPUT = 256 * MIB  # what can wait for its reader; one that is attached gets every byte

_builder = Builder(watch=True)


class SandyardEnvironment(BaseEnvironment):
    """Harbor's view of a sandbox. Once it has started, `box` gives an agent the whole SDK."""

    options_model = SandyardOptions
    options: SandyardOptions
    _box: AsyncSandbox | None = None
    _client: AsyncClient | None = None
    _service = Service()

    @staticmethod
    def type() -> str:
        return "sandyard"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """Claim GPUs and Compose, and refuse in `start` what cannot be had. A refusal here would end the whole job."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            gpus=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True, fractional_cpus=True)

    @property
    def box(self) -> AsyncSandbox:
        if not self._box:
            raise RuntimeError(f"the environment {self.session_id} is not running; start it first")
        return self._box

    @cached_property
    def _failure(self) -> TrialFailure:
        return TrialFailure.of(self.trial_paths.trial_dir, self.context_id)

    @cached_property
    def _folder(self) -> Path:
        return Path(self.environment_dir).resolve()

    @cached_property
    def _compose_files(self) -> list[Path]:
        own = self._folder / COMPOSE_FILE_NAME
        return [*([own] if own.exists() else []), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _read_service(self) -> Service:
        if not self._compose_files:
            return Service()
        memory = self._effective_memory_mb
        harbors = {
            "CONTEXT_DIR": str(self._folder),
            "MAIN_IMAGE_NAME": "",  # Harbor's name for the image that it builds
            "PREBUILT_IMAGE_NAME": self.task_env_config.docker_image or "",
            "CPUS": str(self._effective_cpus or ""),
            "MEMORY": f"{memory}M" if memory else "",
        }
        return read_service(self._compose_files, self._folder, {**os.environ, **self._startup_env(), **harbors})

    def _network(self, policy: NetworkPolicy) -> NetworkFields:
        if self._service.network_mode == "none":
            return {"network": "none", "allow": None}
        return self.options.network_for(policy)

    def _image_name(self, purpose: str) -> str:
        """Return a name for each thing that can differ between two trials of one folder."""
        stated = self._service.model_dump(include={"build", "image"}), self._service.instructions()
        options = self.options.model_dump(include={"allow", "network", "backend"})
        return image_name("harbor", self.environment_name, (purpose, self._folder, stated, options))

    async def _image(self, client: AsyncClient, force_build: bool) -> str:
        service, options, prebuilt = self._service, self.options, self.task_env_config.docker_image
        if should_use_prebuilt_docker_image(self._folder, docker_image=prebuilt, force_build=force_build):
            image = service.image or prebuilt
        elif service.image and not service.build and not (self._folder / "Dockerfile").exists():
            image = service.image
        else:
            stated, log = service.build, self.logger.debug
            context = self._folder / (stated.context if stated else "")
            build = Build(context, context / "Dockerfile", on_log=log)
            if stated:
                build = Build(context, context / stated.dockerfile, stated.args, stated.target, log)
            image = await _builder.image(
                client,
                self._image_name("built"),
                build,
                confirm=options.confirm,
                backend=options.backend,
                cpus=options.build_cpus,
                memory=options.build_memory,
                **options.network_for(NetworkPolicy()),  # on Docker a build is public, whatever the task declares
            )
        if instructions := service.instructions():
            image = await _builder.configured(client, self._image_name("configured"), image, instructions)
        return str(image)

    def _request(self) -> dict[str, Any]:
        options, memory = self.options, self._effective_memory_mb
        request = like_docker(self._service.command)
        request.update({"ttl": options.ttl} if options.ttl else RENEWED_TTL)
        if ResourceMode.LIMIT in (self._cpu_resource_mode, self._memory_resource_mode):
            request["limits"] = "required"
        request |= {
            "cpus": self._effective_cpus,
            "memory": memory and memory * MIB,
            "gpus": self._effective_gpus or None,
        }
        request |= self._service.request() | options.request
        networks = [self._network(policy) for policy in (self.network_policy, *self._phase_network_policies)]
        needs = [needs] if isinstance(needs := request.get("needs") or [], str) else list(needs)
        needs += ["gateway"] * any(each != networks[0] for each in networks) + ["stop"] * options.keep
        about = {"harbor.task": self.environment_name, "harbor.session": self.session_id}
        return request | {
            "backend": options.backend,
            "needs": needs,
            "env": self._service.environment | self._startup_env(),
            "labels": (request.get("labels") or {}) | {key: printable(text)[:255] for key, text in about.items()},
            **networks[0],
        }

    async def _create(self, client: AsyncClient, force_build: bool, *, may_rebuild: bool = True) -> AsyncSandbox:
        request = self._request()
        try:
            image = await self._image(client, force_build)
        except SandyardError as error:
            message = f"the image of {self.environment_name} could not be built: {explained(error)}"
            raise SandboxBuildFailedError(message) from error
        try:
            return await client.create(image=image, confirm=self.options.confirm, **request)
        except SandyardError as error:
            # Someone may have deleted the image, or built another under its name.
            names = self._image_name("built"), self._image_name("configured")
            if not (may_rebuild and error.subtype == "image_failure" and _builder.forget(*names)):
                raise
        return await self._create(client, force_build, may_rebuild=False)

    async def start(self, force_build: bool) -> None:
        """Build the image and start the sandbox. As on Docker, `force_build` only passes over a prebuilt image."""
        try:
            self._service = await asyncio.to_thread(self._read_service) if self._compose_files else Service()
        except ComposeError as error:
            raise SandboxBuildFailedError(str(error)) from None
        if self._host_mounts:
            targets = ", ".join(mount["target"] for mount in self._host_mounts)
            raise SandboxBuildFailedError(f"Sandyard's environment cannot mount {targets}; leave --mounts out")
        with self._failure.watch():
            self._client = AsyncClient()
            self._box = await self._create(self._client, force_build)
            self.logger.debug(f"The sandbox is {self._box.id}")
            await self._make_log_folders()
        await self._upload_environment_dir_after_start()

    async def _make_log_folders(self) -> None:
        if folders := self._mount_targets(writable_only=True):
            made = await self.box.exec(["bash", "-c", self._ensure_dirs_command(folders)], cwd="/", user=_ROOT)
            if not made.ok:
                why = made.stderr.strip() or made.ending
                raise invalid(f"Harbor's log folders could not be made ({why}); its images need bash, mkdir and chmod")

    async def stop(self, delete: bool) -> None:
        """End the sandbox. As on Docker, `delete` does not decide that. The image stays for the next trial."""
        box, client, self._box, self._client = self._box, self._client, None, None
        try:
            if box and self.options.keep:
                await box.stop()
                self.logger.info(f"{box.id} is kept; to look into it: sandyard resume {box.id}")
            elif box and (await box.delete()).cleanup != Cleanup.CONFIRMED:
                self.logger.warning(f"The cleanup of {box.id} is not confirmed; see: sandyard describe {box.id}")
        except SandyardError as error:  # the trial's work is done, and its score stands
            self.logger.warning(f"{self.session_id} is left to its ttl: {error}")
        finally:
            if client:
                await client.aclose()
        self._failure.check()  # Harbor records this, even if it has passed over the failure itself

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._failure.watch():
            if (fields := self._network(network_policy)) != self._network(self.network_policy):
                deny = self.options.request.get("deny") or ()
                await self.box.network.set(fields["network"], fields["allow"] or (), deny=deny)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a script with bash. As on Docker, `stdout` holds both of its streams."""
        argv, callback = ["bash", "-c", command], self._output_callback()
        with self._failure.watch():
            if problem := why_unrunnable(argv):
                return ExecResult(stdout=problem, return_code=CANNOT_RUN)
            try:
                process = await self.box.spawn(
                    argv,
                    cwd=cwd or self.task_env_config.workdir,
                    env=self._merge_env(env),
                    user=self._resolve_user(user),
                    stdin=b"",
                    max_output=_MAX_OUTPUT,
                )
                output = await output_of(process, timeout_sec, callback and (lambda line: callback(line, "stdout")))
            except SandyardError as error:
                if error.subtype != "no_such_user" and not is_path_mistake(error):
                    raise
                return ExecResult(stdout=f"sandyard: {error.message}\n", return_code=CANNOT_RUN)
            is_stated = self._effective_memory_mb or "memory" in self._service.request()
            advice = None if is_stated else "pass --override-memory-mb"
            await raise_if_not_its_doing(self.box, ended := process.latest, memory_advice=advice)
            for denial in ended.denials:
                self.logger.debug(denial.without_advice)
            return ExecResult(stdout=output + why_ended(ended) or None, return_code=exit_status(ended))

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file to `target_path`, or into it if that is a folder."""
        target = posixpath.join("/", target_path)
        with self._failure.watch():
            if not target.endswith("/"):
                try:
                    await self.box.files.upload(source_path, target, user=_ROOT)
                    return
                except IsADirectoryError:
                    pass
            await self.box.files.upload(source_path, posixpath.join(target, Path(source_path).name), user=_ROOT)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        with self._failure.watch():
            await self.box.files.upload(source_dir, posixpath.join("/", target_dir), user=_ROOT)

    async def _download(self, source: str, target: Path | str) -> None:
        with self._failure.watch():
            manifest = await self.box.files.download(posixpath.join("/", source), target, user=_ROOT)
        for path, why in manifest.left_out.items():
            self.logger.debug(f"The download of {source} left out {path}: {why}")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file to `target_path`, or into it if that is a folder."""
        is_folder = os.path.isdir(target_path) and not os.path.islink(target_path)  # noqa: ASYNC240
        name = posixpath.basename(source_path.rstrip("/"))
        await self._download(source_path, Path(target_path, name) if is_folder else target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(source_dir, target_dir)

    async def attach(self) -> NoReturn:
        """Replace this process with a shell in the sandbox, which is deleted when the shell ends."""
        sandyard, box = shlex.join([sys.executable, "-m", "sandyard"]), self.box.id
        os.execvp("sh", ["sh", "-c", f"{sandyard} shell {box}; {sandyard} delete {box} --yes"])
