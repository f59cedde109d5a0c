"""Inspect AI's `sandbox="sandyard"`. Inspect finds it by its entry point."""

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
from pydantic import BaseModel, SerializerFunctionWrapHandler, model_serializer

from sandyard import AsyncClient, AsyncSandbox, ProcessResult, ProcessStatus, SandboxInfo, SandyardError
from sandyard.documents.document import Document
from sandyard.integrations.common import CANNOT_RUN, exit_status, needs_extra, why_ended, why_unrunnable
from sandyard.model.base import printable
from sandyard.model.errors import file_error, invalid
from sandyard.model.process import MAX_OUTPUT
from sandyard.model.request import SandboxRequest
from sandyard.model.sandbox import Cleanup
from sandyard.model.validation import User, parse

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

DEFAULT_TTL = "1h"  # from its last call; a model can think, or wait for its turn, for longer than the usual default


class SandyardConfig(SandboxRequest):
    """The request for each sample's sandbox. `user` is the user to act as when Inspect names none."""

    user: User | None = None
    confirm: bool = False
    confirm_inherit_auth: bool = False
    dataset_token_env: str | list[str] | None = None

    @model_serializer(mode="wrap")
    def _only_what_was_stated(self, everything: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit defaults, which a retry would read back from the log as stated, overriding the template's."""
        return {name: value for name, value in everything(self).items() if name in self.model_fields_set}

    def __hash__(self) -> int:
        """Hash only some fields, since Inspect keeps configs in sets and this one holds lists."""
        return hash((self.template, self.image, self.snapshot))


def _load(config: BaseModel | str | None) -> SandyardConfig:
    if isinstance(config, SandyardConfig):
        return config
    if isinstance(config, SandboxRequest):
        return parse(SandyardConfig, config.model_dump(exclude_unset=True))
    if not config:
        return SandyardConfig()
    if not isinstance(config, str):
        raise invalid(f"sandyard cannot use a {type(config).__name__}; give a SandyardConfig, or the path of a file")
    try:
        document = Document.read(Path(config), "bad_config")
    except OSError as error:
        raise invalid(f"the sandbox config {config!r} cannot be read: {error.strerror}", "bad_config") from None
    return document.validate(SandyardConfig, document.value or {})


def _owner_label() -> dict[str, str]:
    """Return the label that keeps `inspect sandbox cleanup` away from other people's evals on a shared server."""
    return {"inspect.by": f"{os.getuid()}@{socket.gethostname()}"[:255]}


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Translate the errors that Inspect shows to the model. Any other, as of an unknown outcome, fails the sample."""
    try:
        yield
    except SandyardError as error:
        if error.effect == "none" and error.subtype in ("no_such_user", "user_unavailable"):
            raise SandboxUserUnsupportedError(error.message) from error
        if error.effect == "none" and ("state" in error.details or error.subtype == "sandbox_exhausted"):
            raise SandboxUnavailableError(error.message) from error
        raise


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

    def __init__(self, box: AsyncSandbox, user: str | int | None = None) -> None:
        super().__init__()
        self.box = box
        self._user = user

    @classmethod
    def config_files(cls) -> list[str]:
        return ["sandyard.yaml", "sandyard.toml", "sandyard.json"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return parse(SandyardConfig, config)

    @classmethod
    async def task_init(cls, task_name: str, config: BaseModel | str | None) -> None:
        _load(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: BaseModel | str | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        settings = _load(config)
        request = settings.model_dump(exclude={"user"})
        if "ttl" not in request:
            request |= {"ttl": DEFAULT_TTL, "renew_ttl": True}
        about = {"inspect.task": task_name, "inspect.sample": str(metadata.get("__sample_id__", ""))}
        labels = {key: printable(text)[:255] for key, text in about.items() if text}
        request["labels"] = settings.labels | labels | _owner_label() | {"inspect.run": SandyardEnvironment._run}
        return {"default": cls(await AsyncSandbox.create(**request), settings.user)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: BaseModel | str | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        with anyio.CancelScope(shield=True):
            for environment in environments.values():
                async with environment.as_type(SandyardEnvironment).box:
                    pass  # leaving deletes it

    @classmethod
    async def task_cleanup(cls, task_name: str, config: BaseModel | str | None, cleanup: bool) -> None:
        """Find by label what no sample cleaned up, even a sandbox whose create was never answered."""
        labels, SandyardEnvironment._run = {"inspect.run": SandyardEnvironment._run}, uuid4().hex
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
        with _translate_errors():
            result = await self.box.exec(
                list(cmd),
                stdin=input,
                cwd=cwd or None,
                env=env,
                user=user or self._user,
                timeout=timeout or None,
                max_output=min(2 * limit, MAX_OUTPUT),
            )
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
        with _translate_errors():
            await self.box.files.write(file, contents, user=user or self._user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        try:
            with _translate_errors():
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
