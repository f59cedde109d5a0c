"""Inspect AI's `sandbox="sandyard"`. Inspect finds it by its entry point."""

import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, overload
from uuid import uuid4

import anyio
from pydantic import BaseModel

from sandyard import AsyncClient, AsyncSandbox, ProcessResult, ProcessStatus, SandboxInfo, SandyardError
from sandyard.integrations.building import Build, Builder, image_name
from sandyard.integrations.common import CANNOT_RUN, exit_status, needs_extra, why_ended, why_unrunnable
from sandyard.integrations.containers import RENEWED_TTL, forbids_open_network, like_docker, raise_if_not_its_doing
from sandyard.integrations.inspect_config import (
    DOCKER_FILES,
    OWN_FILES,
    SandyardConfig,
    current_origin,
    is_for_docker,
    load,
    plan_for,
)
from sandyard.model.base import printable
from sandyard.model.errors import ErrorCode, file_error
from sandyard.model.process import MAX_OUTPUT
from sandyard.model.sandbox import Cleanup
from sandyard.model.validation import parse

with needs_extra("inspect"):
    from inspect_ai.util import (
        ExecResult,
        OutputLimitExceededError,
        SandboxConnection,
        SandboxEnvironment,
        SandboxEnvironmentLimits,
        SandboxTimeoutError,
        SandboxUnavailableError,
        SandboxUserUnsupportedError,
        sandboxenv,
    )

__all__ = ["SandyardConfig", "SandyardEnvironment"]

_KEEP_ALIVE = ["tail", "-f", "/dev/null"]  # the command that Inspect gives a container of Docker's
_NOT_IN_REQUEST = {"user", "build_network", "build_allow", "build_cpus", "build_memory"}

_log = logging.getLogger(__name__)


def _owner_label() -> dict[str, str]:
    """Return the label that keeps `inspect sandbox cleanup` away from other people's evals on a shared server."""
    return {"inspect.by": f"{os.getuid()}@{socket.gethostname()}"[:255]}


def _is_asleep_on_request(error: SandyardError) -> bool:
    """Return whether someone stopped or paused the sandbox, as opposed to a restart of its machine or a clock."""
    return error.subtype in ("sandbox_stopped", "sandbox_paused") and "failure" not in error.details


async def _build(builder: Builder, task_name: str, dockerfile: Path, settings: SandyardConfig) -> str:
    """Build as Inspect's Docker sandbox does: in the Dockerfile's folder, and with the network."""
    network = settings.build_network or ("restricted" if settings.build_allow else "open")
    name = image_name("inspect", task_name, (dockerfile, network, settings.build_allow, settings.backend))
    try:
        async with AsyncClient() as client:
            return await builder.image(
                client,
                name,
                Build(dockerfile.parent, dockerfile, on_log=_log.info),
                confirm=settings.confirm,
                backend=settings.backend,
                network=network,
                allow=settings.build_allow,
                cpus=settings.build_cpus,
                memory=settings.build_memory,
            )
    except SandyardError as error:
        message = f"{dockerfile} could not be built: {error.message}"
        if forbids_open_network(error):
            message += "; to build with less network, set build_allow or build_network in sandyard.yaml"
        raise SandyardError(error.code, error.subtype, message, details=error.details) from error


def _was_denied(result: ProcessResult, program: str) -> bool:
    """Return whether the program could not be executed, as opposed to having run and exited 126."""
    return result.exit_code == CANNOT_RUN and result.stderr.startswith(f"sandyard: {program}: permission denied")


def _report_unconfirmed(ended: list[SandboxInfo]) -> None:
    for info in ended:
        if info.cleanup != Cleanup.CONFIRMED:
            print(f"The cleanup of {info.id} is not confirmed; see: sandyard describe {info.id}", file=sys.stderr)


@sandboxenv(name="sandyard")
class SandyardEnvironment(SandboxEnvironment):
    """Inspect's view of a sandbox. `sandbox().as_type(SandyardEnvironment).box` gives a solver the whole SDK."""

    _run = uuid4().hex  # labels the sandboxes of the current eval; Inspect runs one at a time in a process
    # It does not watch, since an eval's logs often lie in the build's context, and all its samples must be alike.
    _builder = Builder(watch=False)

    def __init__(self, box: AsyncSandbox, user: str | int | None = None) -> None:
        super().__init__()
        self.box = box
        self._user = user
        self._memory_advice: str | None = None
        self._failure: SandyardError | None = None

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Translate the errors that Inspect shows to the model. Any other, as of a lost sandbox, fails the sample."""
        try:
            yield
        except SandyardError as error:
            if error.effect == "none" and error.subtype in ("no_such_user", "user_unavailable"):
                raise SandboxUserUnsupportedError(error.message) from error
            if error.effect == "none" and (_is_asleep_on_request(error) or error.subtype == "sandbox_exhausted"):
                raise SandboxUnavailableError(error.message) from error
            if not isinstance(error, OSError) and error.code != ErrorCode.INVALID_ARGUMENT:
                self._failure = self._failure or error
            raise

    @classmethod
    def config_files(cls) -> list[str]:
        return [*OWN_FILES, *DOCKER_FILES]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return parse(SandyardConfig, config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        if not is_for_docker(config):
            load(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        plan = plan_for(config, current_origin())
        settings = plan.settings
        request = settings.model_dump(exclude=_NOT_IN_REQUEST)
        if "ttl" not in request:
            request |= RENEWED_TTL
        if plan.dockerfile:
            request["image"] = await _build(SandyardEnvironment._builder, task_name, plan.dockerfile, settings)
        elif plan.image:
            request["image"] = plan.image
        if plan.for_docker:
            request = like_docker(_KEEP_ALIVE) | request
            if settings.model_fields_set & {"cpus", "memory", "max_processes", "disk"}:
                request["limits"] = settings.limits
        about = {"inspect.task": task_name, "inspect.sample": str(metadata.get("__sample_id__", ""))}
        labels = {key: printable(text)[:255] for key, text in about.items() if text}
        request["labels"] = settings.labels | labels | _owner_label() | {"inspect.run": SandyardEnvironment._run}
        environment = cls(await AsyncSandbox.create(**request), settings.user)
        if plan.for_docker and not settings.memory:
            environment._memory_advice = "state `memory` in sandyard.yaml"
        return {"default": environment}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        ours = [environment.as_type(SandyardEnvironment) for environment in environments.values()]
        with anyio.CancelScope(shield=True):
            for environment in ours:
                async with environment.box:
                    pass  # leaving deletes it
        for environment in ours:
            if environment._failure and not interrupted:
                raise environment._failure  # a tool or a scorer may have caught it, and made a score of it

    @classmethod
    async def task_cleanup(cls, task_name: str, config: BaseModel | str | None, cleanup: bool) -> None:
        """Find by label what no sample cleaned up, even a sandbox whose create was never answered."""
        labels, SandyardEnvironment._run = {"inspect.run": SandyardEnvironment._run}, uuid4().hex
        SandyardEnvironment._builder = Builder(watch=False)
        async with AsyncClient() as client:
            if cleanup:
                _report_unconfirmed(await client.delete_all(labels=labels))
                return
            for info in await client.list(labels=labels):
                print(f"{info.id} is kept until its ttl ends, or: inspect sandbox cleanup sandyard {info.id}")

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:  # noqa: A002 - Inspect's name
        async with AsyncClient() as client:
            ended = (
                [await (await client.connect(id)).delete()] if id else await client.delete_all(labels=_owner_label())
            )
        for info in ended:
            print(f"Deleted {info.id}")
        _report_unconfirmed(ended)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,  # noqa: A002 - Inspect's name
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a command. One that timed out is never run again, whatever `timeout_retry` says."""
        if problem := why_unrunnable(list(cmd)):
            return ExecResult(False, CANNOT_RUN, "", problem)
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE  # for each of the two streams
        with self._translate_errors():
            result = await self.box.exec(
                list(cmd),
                stdin=input,
                cwd=cwd or None,
                env=env,
                user=user or self._user,
                timeout=timeout or None,
                max_output=min(2 * limit, MAX_OUTPUT),
            )
            await raise_if_not_its_doing(self.box, result, memory_advice=self._memory_advice)
            status = exit_status(result)
        if result.status == ProcessStatus.TIMED_OUT:
            message = f"the command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, result.stdout + result.stderr, reason="command")
        if result.truncated or max(len(result.stdout_bytes), len(result.stderr_bytes)) > limit:
            limit_text = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit_text, (result.stdout + result.stderr)[-limit:])
        if _was_denied(result, cmd[0]):
            raise file_error("EACCES", cmd[0], "in the sandbox")
        return ExecResult(result.ok, status, result.stdout, result.stderr + why_ended(result))

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        with self._translate_errors():
            await self.box.files.write(file, contents, user=user or self._user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with self._translate_errors():
                contents = await self.box.files.read(file, user=user or self._user, max_size=limit)
        except SandyardError as error:
            if error.subtype == "too_large":
                raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None) from None
            raise
        return contents.decode() if text else contents

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        if not (info := await self.box.info()).usable:
            raise ConnectionError(info.unusable().message)
        who = user or self._user
        command = ["sandyard", "shell", info.id, *(["--user", str(who)] if who else [])]
        return SandboxConnection(type="sandyard", command=shlex.join(command), container=info.id)
