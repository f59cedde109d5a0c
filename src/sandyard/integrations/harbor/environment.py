"""Runs a Harbor trial in a sandbox or a stack, as Harbor's Docker environment runs it in containers."""

import asyncio
import os
import posixpath
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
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

from sandyard import AsyncClient, AsyncSandbox, AsyncStack, SandyardError
from sandyard.compose.translating import plan_stack
from sandyard.integrations.building import Build, Builder, image_name
from sandyard.integrations.common import CANNOT_RUN, exit_status, why_ended, why_unrunnable
from sandyard.integrations.containers import (
    HARBOR_KEEP_ALIVE,
    RENEWED_TTL,
    give_head_start,
    like_docker,
    raise_if_not_its_doing,
)
from sandyard.integrations.harbor.commands import output_of
from sandyard.integrations.harbor.compose import MAIN, MainService
from sandyard.integrations.harbor.failures import TrialFailure, explained, is_path_mistake
from sandyard.integrations.harbor.options import SandyardOptions
from sandyard.integrations.stacks import build_images, give_head_starts, start_stack
from sandyard.model.base import printable
from sandyard.model.catalog import BuildOptions
from sandyard.model.errors import invalid
from sandyard.model.sandbox import Cleanup
from sandyard.model.units import MIB

_ROOT = 0  # `docker cp` acts as root, also in an image that has no such name
_MAX_OUTPUT = 256 * MIB  # what can wait for its reader; one that is attached gets every byte

_builder = Builder(watch=True)


class SandyardEnvironment(BaseEnvironment):
    """Harbor's view of a sandbox. Once it has started, `box` gives an agent the whole SDK.

    A task with a Compose file has a `stack`, and `box` is its service `main`.
    """

    options_model = SandyardOptions
    options: SandyardOptions
    _box: AsyncSandbox | None = None
    _client: AsyncClient | None = None
    stack: AsyncStack | None = None
    _with_stated_memory: frozenset[str] = frozenset()  # the names of services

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

    @property
    def _image_options(self) -> BuildOptions:
        options = self.options
        network = options.network_for(NetworkPolicy())  # on Docker a build is public, whatever the task declares
        limits: BuildOptions = {"cpus": options.build_cpus, "memory": options.build_memory}
        return limits | {"backend": options.backend, "network": network["network"], "allow": network["allow"]}

    def _image_name(self, identity: object) -> str:
        """Return a name for each thing that can differ between two trials of one folder."""
        options = self.options.model_dump(include={"allow", "network", "backend"})
        return image_name("harbor", self.environment_name, (identity, self._folder, options))

    @contextmanager
    def _as_build_failure(self, words: str = "") -> Iterator[None]:
        try:
            yield
        except SandyardError as error:
            raise SandboxBuildFailedError(words + explained(error)) from error

    def _common_request(self) -> dict[str, Any]:
        """Return the fields that are the same for a sandbox and a stack."""
        options = self.options
        request: dict[str, Any] = {"ttl": options.ttl} if options.ttl else dict(RENEWED_TTL)
        modes = self._cpu_resource_mode, self._memory_resource_mode
        if ResourceMode.LIMIT in modes or options.request.keys() & {"disk", "max_processes"}:
            request["limits"] = "required"
        request |= options.request
        networks = [options.network_for(policy) for policy in (self.network_policy, *self._phase_network_policies)]
        needs = [needs] if isinstance(needs := request.get("needs") or [], str) else list(needs)
        needs += ["gateway"] * any(each != networks[0] for each in networks) + ["stop"] * options.keep
        about = {"harbor.task": self.environment_name, "harbor.session": self.session_id}
        labels = (request.get("labels") or {}) | {key: printable(text)[:255] for key, text in about.items()}
        return request | {"backend": options.backend, "needs": needs, "labels": labels, **networks[0]}

    async def _create_sandbox(self, client: AsyncClient, prebuilt: str | None) -> AsyncSandbox:
        async def get_image() -> str:
            build = Build(self._folder, self._folder / "Dockerfile", on_log=self.logger.debug)
            with self._as_build_failure(f"the image of {self.environment_name} could not be built: "):
                name, options = self._image_name(MAIN), self._image_options
                return prebuilt or await _builder.image(client, name, build, confirm=confirm, **options)

        memory, confirm = self._effective_memory_mb, self.options.confirm
        self._with_stated_memory = frozenset([MAIN] if memory else [])
        request: dict[str, Any] = like_docker(HARBOR_KEEP_ALIVE) | {
            "cpus": self._effective_cpus,
            "memory": memory and memory * MIB,
            "gpus": self._effective_gpus or None,
            "mounts": [
                {"source": each["source"], "path": each["target"], "mode": "read" if each.get("read_only") else "write"}
                for each in self._host_mounts
            ],
            "env": self._startup_env(),
            **self._common_request(),
        }
        return await _builder.start(get_image, lambda image: client.create(image=image, confirm=confirm, **request))

    async def _create_stack(self, client: AsyncClient, prebuilt: str | None) -> AsyncStack:
        resources = self._effective_cpus, self._effective_memory_mb, self._effective_gpus
        main = MainService(self._folder, prebuilt, *resources, self._startup_env(), self._mounts, self._host_mounts)
        with self._as_build_failure():
            project = await asyncio.to_thread(main.project, self._compose_files)
            plan = await asyncio.to_thread(plan_stack, project, "copy")
        self._with_stated_memory = frozenset(name for name, each in plan.services.items() if "memory" in each.fields)
        confirm, log = self.options.confirm, self.logger.debug

        async def get_images() -> dict[str, str]:
            with self._as_build_failure():
                options = self._image_options
                return await build_images(_builder, client, plan, self._image_name, log, confirm=confirm, **options)

        request: dict[str, Any] = self._common_request() | {"confirm": confirm, "on_warning": log}
        return await _builder.start(get_images, lambda images: start_stack(client, project, images, **request))

    async def start(self, force_build: bool) -> None:
        """Build the image and start the sandbox. As on Docker, `force_build` only passes over a prebuilt image."""
        prebuilt = self.task_env_config.docker_image
        if not should_use_prebuilt_docker_image(self._folder, docker_image=prebuilt, force_build=force_build):
            prebuilt = None
        for mount in (each for each in self._host_mounts if each["type"] != "bind"):
            raise SandboxBuildFailedError(f"Sandyard cannot mount the {mount['type']} {mount['source']}; bind a folder")
        with self._failure.watch():
            self._client = AsyncClient()
            if self._compose_files:
                self.stack = await self._create_stack(self._client, prebuilt)
            self._box = self.stack[MAIN] if self.stack else await self._create_sandbox(self._client, prebuilt)
            self.logger.debug(f"The sandbox is {self._box.id}")
            await self._make_log_folders()
            await (give_head_starts(self.stack) if self.stack else give_head_start(self._box))
        await self._upload_environment_dir_after_start()

    async def _make_log_folders(self) -> None:
        mounted = {mount["target"] for mount in self._host_mounts}  # the mode of a user's folder stays as it is
        if folders := [target for target in self._mount_targets() if target not in mounted]:
            made = await self.box.exec(["bash", "-c", self._ensure_dirs_command(folders)], cwd="/", user=_ROOT)
            if not made.ok:
                why = made.stderr.strip() or made.ending
                raise invalid(f"Harbor's log folders could not be made ({why}); its images need bash, mkdir and chmod")

    async def stop(self, delete: bool) -> None:
        """End the sandbox. As on Docker, `delete` does not decide that. The image stays for the next trial."""
        box, stack, client = self._box, self.stack, self._client
        self._box = self.stack = self._client = None
        try:
            if (whole := stack or box) and self.options.keep:
                await whole.stop()
                command = "compose start --name" if stack else "resume"
                self.logger.info(f"{whole.id} is kept; to look into it: sandyard {command} {whole.id}")
            elif box and (await (stack.down() if stack else box.delete())).cleanup != Cleanup.CONFIRMED:
                self.logger.warning(f"The cleanup of {box.id} is not confirmed; see: sandyard describe {box.id}")
        except SandyardError as error:  # the trial's work is done, and its score stands
            self.logger.warning(f"{self.session_id} is left to its ttl: {error}")
        finally:
            if client:
                await client.aclose()
        self._failure.check()  # Harbor records this, even if it has passed over the failure itself

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        with self._failure.watch():
            if (fields := self.options.network_for(network_policy)) == self.options.network_for(self.network_policy):
                return
            deny = self.options.request.get("deny") or ()
            services = self.stack.latest.services if self.stack else {}
            for name in [name for name, each in services.items() if each.has_way_out] if self.stack else [MAIN]:
                await self._box_of(name).network.set(fields["network"], fields["allow"] or (), deny=deny)

    def _box_of(self, service: str | None) -> AsyncSandbox:
        if service in (None, MAIN):
            return self.box
        if not self.stack or service not in self.stack:
            raise RuntimeError(f"the task {self.environment_name} has no service {service!r}")
        return self.stack[service]

    async def _run(self, service: str, argv: list[str], timeout: int | None, **options: Any) -> ExecResult:
        """As on Docker, `stdout` holds both of a command's streams."""
        box, callback = self._box_of(service), self._output_callback()
        with self._failure.watch():
            if problem := why_unrunnable(argv):
                return ExecResult(stdout=problem, return_code=CANNOT_RUN)
            try:
                process = await box.spawn(argv, stdin=b"", max_output=_MAX_OUTPUT, **options)
                output = await output_of(process, timeout, callback and (lambda line: callback(line, "stdout")))
            except SandyardError as error:
                if error.subtype != "no_such_user" and not is_path_mistake(error):
                    raise
                return ExecResult(stdout=f"sandyard: {error.message}\n", return_code=CANNOT_RUN)
            advice = "pass --override-memory-mb" if service == MAIN else f"give the service {service} a mem_limit"
            is_stated = service in self._with_stated_memory
            await raise_if_not_its_doing(box, ended := process.latest, memory_advice=None if is_stated else advice)
            for note in filter(None, [ended.hint, *(denial.without_advice for denial in ended.denials)]):
                self.logger.debug(note)
            return ExecResult(stdout=output + why_ended(ended) or None, return_code=exit_status(ended))

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a script with bash."""
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await self._run(MAIN, ["bash", "-c", command], timeout_sec, cwd=cwd, env=env, user=user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a script in a service. Any other than `main` runs it with sh, and has none of the task's settings."""
        if not service or service == MAIN:
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, ["sh", "-c", command], timeout_sec, cwd=cwd, env=env, user=user)

    async def stop_service(self, service: str) -> None:
        with self._failure.watch():
            await self._box_of(service).stop()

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

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        with self._failure.watch():
            files = self._box_of(service).files
            manifest = await files.download(posixpath.join("/", source_dir), target_dir, user=_ROOT)
        for path, why in manifest.left_out.items():
            self.logger.debug(f"The download of {source_dir} left out {path}: {why}")

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        """Copy a file to `target_path`, or into it if that is a folder."""
        is_folder = os.path.isdir(target_path) and not os.path.islink(target_path)  # noqa: ASYNC240
        target = Path(target_path, posixpath.basename(source_path.rstrip("/"))) if is_folder else target_path
        await self.service_download_dir(source_path, target, service=service)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def attach(self) -> NoReturn:
        """Replace this process with a shell in the sandbox, which is deleted when the shell ends."""
        sandyard, box = shlex.join([sys.executable, "-m", "sandyard"]), self.box.id
        end = f"compose down --name {self.stack.id}" if self.stack else f"delete {box}"
        os.execvp("sh", ["sh", "-c", f"{sandyard} shell {box}; {sandyard} {end} --yes"])
