"""Inspect AI's `sandbox="sandyard"`. Inspect finds it by its entry point."""

import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload
from uuid import uuid4

import anyio
from pydantic import BaseModel

from sandyard import AsyncClient, AsyncSandbox, ProcessStatus, SandboxInfo, SandyardError
from sandyard.integrations.building import Build, Builder, image_name
from sandyard.integrations.common import CANNOT_RUN, exit_status, needs_extra, why_ended, why_unrunnable
from sandyard.integrations.containers import (
    INSPECT_KEEP_ALIVE,
    RENEWED_TTL,
    forbids_open_network,
    give_head_start,
    like_docker,
    raise_if_not_its_doing,
)
from sandyard.integrations.inspect_compose import Composed
from sandyard.integrations.inspect_config import (
    OWN_FILES,
    Plan,
    SandyardConfig,
    current_origin,
    eval_frames,
    is_for_docker,
    load,
    plan_for,
)
from sandyard.integrations.stacks import give_head_starts
from sandyard.model.base import printable
from sandyard.model.errors import ErrorCode, FileError, file_error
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

    from sandyard.integrations.inspect_commands import Command

__all__ = ["SandyardConfig", "SandyardEnvironment"]

_NOT_IN_REQUEST = {"user", "build_network", "build_allow", "build_cpus", "build_memory"}
_WRITE_TIMEOUT = 600  # seconds, as on Docker; a write to a pipe can wait for ever
# The user may be root, so `cat` must not come from the image's PATH.
_OVERWRITE = ["/bin/sh", "-c", 'PATH=/usr/sbin:/usr/bin:/sbin:/bin; cat > "$1"', "sh"]

_log = logging.getLogger(__name__)


def _owner_label() -> dict[str, str]:
    """Return the label that keeps `inspect sandbox cleanup` away from other people's evals on a shared server."""
    return {"inspect.by": f"{os.getuid()}@{socket.gethostname()}"[:255]}


def _is_asleep_on_request(error: SandyardError) -> bool:
    """Return whether someone stopped or paused the sandbox, as opposed to a restart of its machine."""
    return error.subtype in ("sandbox_stopped", "sandbox_paused") and "failure" not in error.details


def _is_sandyards_failure(error: SandyardError) -> bool:
    """Return whether the fault lies with Sandyard or its host, and not with what the caller asked for."""
    if isinstance(error, OSError):
        return error.subtype in ("disk_full", "file_error")
    return error.code != ErrorCode.INVALID_ARGUMENT


class _ClosedScores(dict[str, Any]):
    """The scores of a sample that has failed. Adding one raises the failure."""

    def __init__(self, earlier: dict[str, Any], failure: SandyardError) -> None:
        super().__init__(earlier)
        self._failure = failure

    def __setitem__(self, name: str, score: Any) -> None:
        raise self._failure

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy is filled item by item


class _SampleFailure:
    """Holds Sandyard's first failure in a sample, and makes it the sample's error even if a tool or scorer catches it.

    Inspect's only way for a provider to fail a sample is to raise from `sample_cleanup`. That keeps the scores, and
    `--no-sandbox-cleanup` skips it. So this also reaches into the call that runs the sample, if it knows that call.
    """

    def __init__(self) -> None:
        self.error: SandyardError | None = None
        needed = {"state", "sandbox_cleanup", "record_error"}
        self._attempt = next((frame for frame in eval_frames() if needed <= set(frame.f_locals)), None)

    def record(self, error: SandyardError) -> None:
        if self.error:
            return
        self.error = error
        if self._attempt and "state" in (names := self._attempt.f_locals):  # a call that has returned has no names
            names["state"].scores = _ClosedScores(names["state"].scores or {}, error)
            if not names["sandbox_cleanup"]:
                names["record_error"](error)


async def _build(builder: Builder, task_name: str, dockerfile: Path, settings: SandyardConfig) -> str:
    """Build as Inspect's Docker sandbox does: in the Dockerfile's folder, and with the network."""
    options, build = settings.build_options, Build(dockerfile.parent, dockerfile, on_log=_log.info)
    name = image_name("inspect", task_name, (dockerfile, options))
    try:
        async with AsyncClient() as client:
            return await builder.image(client, name, build, confirm=settings.confirm, **options)
    except SandyardError as error:
        message = f"{dockerfile} could not be built: {error.message}"
        if forbids_open_network(error):
            message += "; to build with less network, set build_allow or build_network in sandyard.yaml"
        raise SandyardError(error.code, error.subtype, message, details=error.details) from error


def _was_denied(result: ExecResult[str], program: str) -> bool:
    """Return whether the program could not be executed, as opposed to having run and exited 126."""
    message = f"sandyard: {program}: permission denied"
    return bool(result.returncode == CANNOT_RUN and result.stderr.startswith(message))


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
        self._failure = _SampleFailure()
        self._to_close = AsyncExitStack()  # what ends with its sample; a stack is on its default service's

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
            if _is_sandyards_failure(error):
                self._failure.record(error)
            raise

    @classmethod
    def config_files(cls) -> list[str]:
        """Leave Docker's files to `plan_for`: one that Inspect found would look like one that `--sandbox` names."""
        return list(OWN_FILES)

    @classmethod
    def is_docker_compatible(cls) -> bool:
        return True

    @classmethod
    def default_concurrency(cls) -> int:
        """Return Docker's, twice the CPUs, since a task's timeouts assume no more neighbours than that."""
        try:
            from inspect_ai._util.cpu import effective_cpu_count  # it heeds a cgroup's quota, but is private
        except ImportError:
            return 2 * (os.cpu_count() or 1)
        return 2 * int(effective_cpu_count())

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
        request = plan.settings.model_dump(exclude=_NOT_IN_REQUEST)
        if "ttl" not in request:
            request |= RENEWED_TTL
        about = {"inspect.task": task_name, "inspect.sample": str(metadata.get("__sample_id__", ""))}
        labels = {key: printable(text)[:255] for key, text in about.items() if text}
        request["labels"] = plan.settings.labels | labels | _owner_label() | {"inspect.run": SandyardEnvironment._run}
        to_close = AsyncExitStack()
        try:
            if plan.compose:
                composed = await Composed.read(plan.compose, metadata)
                environments = await cls._start_stack(task_name, composed, plan.settings, request, to_close)
            else:
                environments = {"default": await cls._start_sandbox(task_name, plan, request, to_close)}
        except BaseException:
            with anyio.CancelScope(shield=True):
                await to_close.aclose()
            raise
        next(iter(environments.values()))._to_close = to_close
        return dict(environments)

    @classmethod
    async def _start_sandbox(
        cls, task_name: str, plan: Plan, request: dict[str, Any], to_close: AsyncExitStack
    ) -> "SandyardEnvironment":
        settings = plan.settings
        if plan.image:
            request["image"] = plan.image
        if plan.for_docker:
            request = like_docker(INSPECT_KEEP_ALIVE) | request
            if settings.model_fields_set & {"cpus", "memory", "max_processes", "disk"}:
                request["limits"] = settings.limits
        elif settings.image:
            request.setdefault("default_workdir", "/")
        if plan.dockerfile:
            builder = SandyardEnvironment._builder
            build = partial(_build, builder, task_name, plan.dockerfile, settings)
            box = await builder.start(build, lambda image: AsyncSandbox.create(image=image, **request))
        else:
            box = await AsyncSandbox.create(**request)
        environment = cls(await to_close.enter_async_context(box), settings.user)
        if plan.for_docker:
            environment._memory_advice = None if settings.memory else "state `memory` in sandyard.yaml"
            await give_head_start(box)
        return environment

    @classmethod
    async def _start_stack(
        cls,
        task_name: str,
        composed: Composed,
        settings: SandyardConfig,
        request: dict[str, Any],
        to_close: AsyncExitStack,
    ) -> dict[str, "SandyardEnvironment"]:
        """Return an environment for each service, with the default one first."""
        client = await to_close.enter_async_context(AsyncClient())
        stack = await composed.start(SandyardEnvironment._builder, client, task_name, settings, request)
        await give_head_starts(await to_close.enter_async_context(stack))
        environments = {composed.default: cls(stack[composed.default], settings.user)}
        environments |= {name: cls(box) for name, box in stack.items() if name != composed.default}
        for name, service in composed.plan.services.items():
            if "memory" not in service.fields:
                environments[name]._memory_advice = f"give the service {name} a mem_limit"
        return environments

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
                await environment._to_close.aclose()
        for environment in ours:
            if environment._failure.error and not interrupted:
                raise environment._failure.error  # a tool or a scorer may have caught it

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
            if not id:
                ended = await client.delete_all(labels=_owner_label())
            elif stack_id := (box := await client.connect(id)).latest.stack_id:
                stack = await (await client.stacks.connect(stack_id)).down()
                ended = [service.sandbox for service in stack.services.values()]
            else:
                ended = [await box.delete()]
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
        command = Command(self.box, user or self._user, timeout or None)
        try:
            with self._translate_errors():
                ended = await command.run(list(cmd), input, cwd or None, env)
                await raise_if_not_its_doing(self.box, ended, memory_advice=self._memory_advice)
                status = exit_status(ended)
        except FileError as error:
            if isinstance(error, PermissionError) or _is_sandyards_failure(error):
                raise
            return ExecResult(False, CANNOT_RUN, f"sandyard: {error.message}\n", "")  # runc, too, says it on stdout
        if command.timed_out or ended.status == ProcessStatus.TIMED_OUT:
            message = f"the command timed out after {timeout} seconds"
            raise SandboxTimeoutError(message, command.text("stdout") + command.text("stderr"), reason="command")
        command.append("stderr", why_ended(ended).encode())
        result = ExecResult(ended.ok, status, command.text("stdout"), command.text("stderr"))
        if _was_denied(result, cmd[0]):
            raise file_error("EACCES", cmd[0], "in the sandbox")
        return result

    async def _overwrite(self, file: str, contents: str | bytes, user: str | None) -> bool:
        """Write into a file that exists, as Docker's `tee` does, and return whether that worked."""
        try:
            with self._translate_errors():
                await self.box.files.stat(file, user=user or self._user)
        except FileError:
            return False
        cwd = "/" if file.startswith("/") else None  # the user may be unable to enter the working folder
        result = await self.exec([*_OVERWRITE, file], contents, cwd, user=user, timeout=_WRITE_TIMEOUT)
        return bool(result.success)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        if await self._overwrite(file, contents, user):
            return
        with self._translate_errors():  # this needs no shell, and its errors are typed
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
