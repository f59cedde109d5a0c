"""One sandbox, as the Agents SDK drives it."""

import codecs
import io
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit
from uuid import uuid4

import anyio
import anyio.to_thread
from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState, pty_types
from agents.sandbox.session.pty_types import PtyExecUpdate, truncate_text_by_tokens
from agents.sandbox.session.tar_workspace import shell_tar_exclude_args
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from agents.sandbox.util.tar_utils import UnsafeTarMemberError, prepare_tar_bytes_for_hydration, validate_tar_bytes

from sandyard import AsyncProcess, AsyncSandbox, ProcessStatus, SandyardError
from sandyard.integrations.common import CANNOT_RUN, exit_status, why_ended, why_unrunnable
from sandyard.model.sandbox import Cleanup
from sandyard.model.units import MIB

from .archives import MAX_ARCHIVE, only_files_changed, restorable

_MAX_UPDATE = MIB  # of one poll's output; the latest is kept


class SandyardSessionState(SandboxSessionState):
    type: Literal["sandyard"] = "sandyard"
    sandbox_id: str
    request: dict[str, Any] = {}


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


def _bytes_of(data: io.IOBase, path: Path) -> bytes:
    contents = data.read()
    if not isinstance(contents, str | bytes | bytearray):
        raise errors.WorkspaceWriteTypeError(path=path, actual_type=type(contents).__name__)
    return contents.encode() if isinstance(contents, str) else bytes(contents)


def _about(error: SandyardError) -> dict[str, Any]:
    context = {"code": error.code.value, "subtype": error.subtype, "effect": error.effect, "detail": error.message}
    return {"context": context, "cause": error, "retryable": error.retryable and error.effect == "none"}


@contextmanager
def _running(command: Sequence[str | Path]) -> Iterator[None]:
    """Translate a command's errors. The context omits `retry_safe`, which would make the SDK run it again."""
    try:
        yield
    except SandyardError as error:
        raise errors.ExecTransportError(command=command, message=error.message, **_about(error)) from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
    except SandyardError as error:
        raise errors.WorkspaceArchiveReadError(path=path, **_about(error)) from error


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except SandyardError as error:
        raise errors.WorkspaceArchiveWriteError(path=path, message=error.message, **_about(error)) from error


class _RunningCommand:
    """A running command whose output the model polls."""

    def __init__(self, process: AsyncProcess) -> None:
        self.process = process
        self._cursor = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._lock = anyio.Lock()

    async def poll(self, number: int, milliseconds: int, max_tokens: int | None) -> PtyExecUpdate:
        """Return the output until the command ends or the time is up. The update has `number` only if it runs on."""
        async with self._lock:
            output, missed, ended, cursor = bytearray(), 0, False, self._cursor
            with anyio.move_on_after(milliseconds / 1000):
                async with aclosing(self.process.stream(cursor, allow_gaps=True)) as chunks:
                    async for chunk in chunks:
                        output += chunk.data
                        missed += chunk.skipped + max(len(output) - _MAX_UPDATE, 0)
                        del output[:-_MAX_UPDATE]
                        cursor = chunk.cursor
                ended = True
                missed += max(self.process.latest.output_size - cursor, 0)
            self._cursor = cursor
            text = self._decoder.decode(output, final=ended)
        if missed:
            text = f"[sandyard: {missed:,} bytes left out]\n{text}"
        info = self.process.latest
        text, tokens = truncate_text_by_tokens(text + (why_ended(info) if ended else ""), max_tokens)
        return PtyExecUpdate(None if ended else number, text.encode(), exit_status(info) if ended else None, tokens)


class SandyardSession(BaseSandboxSession):
    state: SandyardSessionState

    def __init__(self, state: SandyardSessionState, box: AsyncSandbox, *, preserved: bool = False) -> None:
        self.state = state
        self.box = box
        self._commands: dict[int, _RunningCommand] = {}
        self._set_start_state_preserved(preserved)

    async def _prepare_backend_workspace(self) -> None:
        with _writing(self._workspace_root_path()):
            await self.box.files.mkdir(self.state.manifest.root)

    async def _after_start_failed(self) -> None:
        """Delete a new sandbox, which `async with` would not. A resumed one holds work, and is left to its ttl."""
        if not self._workspace_state_preserved_on_start():
            with suppress(SandyardError):
                await self._shutdown_backend()

    async def _shutdown_backend(self) -> None:
        with anyio.CancelScope(shield=True):
            try:
                if self.box.latest.cleanup != Cleanup.CONFIRMED:
                    info = await self.box.delete(decide_later=any(mount.work for mount in self.box.latest.mounts))
                    if info.cleanup != Cleanup.CONFIRMED:
                        warnings.warn(f"the cleanup of {info.id} is not confirmed yet", RuntimeWarning, stacklevel=1)
                    if undecided := info.undecided():
                        warnings.warn(undecided, RuntimeWarning, stacklevel=1)
            finally:
                await self.box.aclose()

    async def running(self) -> bool:
        return (await self.box.info()).usable

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """Resolve links, so that none leads a file tool out of the workspace."""
        return Path(await self._validate_remote_path_access(path, for_write=for_write))

    async def _exec_options(self, user: str | User | None) -> dict[str, Any]:
        manifest = self.state.manifest
        return {"cwd": manifest.root, "env": await manifest.environment.resolve(), "user": _name(user)}

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """Run a command, switching users without the SDK's `sudo`, which fails where no program gains privileges."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        if problem := why_unrunnable(argv):
            return ExecResult(stdout=b"", stderr=problem.encode(), exit_code=CANNOT_RUN)
        with _running(argv):
            result = await self.box.exec(argv, timeout=timeout, **await self._exec_options(user))
            status = exit_status(result)
        if result.status == ProcessStatus.TIMED_OUT:
            raise errors.ExecTimeoutError(command=argv, timeout_s=timeout)
        stdout = result.stdout.encode() if "stdout" in result.gap_at else result.stdout_bytes  # text marks its gap
        stderr = result.stderr.encode() if "stderr" in result.gap_at else result.stderr_bytes
        return ExecResult(stdout=stdout, stderr=stderr + why_ended(result).encode(), exit_code=status)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    def supports_pty(self) -> bool:
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        if problem := why_unrunnable(argv):
            return PtyExecUpdate(None, problem.encode(), CANNOT_RUN, None)
        how = {"pty": True} if tty else {"stdin": b""}
        with _running(argv):
            process = await self.box.spawn(argv, timeout=timeout, **await self._exec_options(user) | how)
        number = pty_types.allocate_pty_process_id(set(self._commands))
        self._commands[number] = _RunningCommand(process)
        wait = pty_types.clamp_pty_yield_time_ms(int(1000 * (10 if yield_time_s is None else yield_time_s)))
        try:
            return await self._poll(number, wait, max_output_tokens)
        except anyio.get_cancelled_exc_class():
            await self._kill(number)  # nobody was told its number
            raise

    async def pty_write_stdin(
        self, *, session_id: int, chars: str, yield_time_s: float | None = None, max_output_tokens: int | None = None
    ) -> PtyExecUpdate:
        process = self._resolve_pty_session_entry(pty_processes=self._commands, session_id=session_id).process
        if chars and not process.latest.terminal:
            raise RuntimeError("stdin is not available for this process")  # the SDK's tool looks for these words
        if chars:
            with _running([process.latest.command_line]), suppress(BrokenPipeError):  # the poll says how it ended
                await process.write(chars)
        asked = int(1000 * (yield_time_s or 0))
        wait = pty_types.resolve_pty_write_yield_time_ms(yield_time_ms=asked, input_empty=not chars)
        return await self._poll(session_id, wait, max_output_tokens)

    async def _poll(self, number: int, milliseconds: int, max_tokens: int | None) -> PtyExecUpdate:
        command = self._resolve_pty_session_entry(pty_processes=self._commands, session_id=number)
        with _running([command.process.latest.command_line]):
            update = await command.poll(number, milliseconds, max_tokens)
        if update.process_id is None:
            self._commands.pop(number, None)
        return update

    async def _kill(self, number: int) -> None:
        if command := self._commands.pop(number, None):
            with anyio.CancelScope(shield=True), suppress(SandyardError):  # it ends with the sandbox in any case
                await command.process.kill()

    async def pty_terminate_all(self) -> None:
        for number in list(self._commands):
            await self._kill(number)

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        try:
            # Exposing it again would revoke the address that an earlier caller holds.
            found = [preview for preview in await self.box.ports.list() if preview.port == port]
            preview = found[0] if found else await self.box.ports.expose(port)
        except SandyardError as error:
            raise errors.ExposedPortUnavailableError(
                port=port, exposed_ports=self.state.exposed_ports, reason="backend_unavailable", **_about(error)
            ) from error
        url = urlsplit(preview.url or "")
        tls = url.scheme == "https"
        return ExposedPortEndpoint(url.hostname or "", url.port or (443 if tls else 80), tls, url.query)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        target = await self._validate_path_access(path)
        with _reading(path):
            return io.BytesIO(await self.box.files.read(target, user=_name(user)))

    async def _read_bounded(self, path: Path, *, max_bytes: int) -> bytes:
        target, start = await self._validate_path_access(path), bytearray()
        with _reading(path):
            async with aclosing(self.box.files.stream(target)) as pieces:
                async for piece in pieces:
                    start += piece
                    if len(start) >= max_bytes:
                        break
        return bytes(start[:max_bytes])

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        target = await self._validate_path_access(path, for_write=True)
        with _writing(path):
            await self.box.files.write(target, _bytes_of(data, path), user=_name(user))

    async def persist_workspace(self) -> io.IOBase:
        """Archive the workspace through a file, since a command's output is capped."""
        root, archive = self._workspace_root_path(), f"/tmp/sandyard-{uuid4().hex}.tar"
        skipped = shlex.split(" ".join(shell_tar_exclude_args(self._persist_workspace_skip_relpaths())))
        with _reading(root):
            try:
                made = await self.box.exec(["tar", *skipped, "-C", root, "-cf", archive, "."], env={"LC_ALL": "C"})
                if not only_files_changed(made):
                    made.check()
                contents = await self.box.files.read(archive, max_size=MAX_ARCHIVE)
                return await anyio.to_thread.run_sync(restorable, contents)
            finally:
                with suppress(SandyardError):
                    await self.box.files.remove(archive)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        root = self._workspace_root_path()
        archive = _bytes_of(data, root)
        try:
            validate_tar_bytes(archive)
        except UnsafeTarMemberError as error:
            context = {"reason": "unsafe_or_invalid_tar", "member": error.member}
            raise errors.WorkspaceArchiveWriteError(path=root, context=context, cause=error) from error
        with _writing(root):
            await self.box.files.mkdir(root)
            await self.box.exec(
                ["tar", "-C", root, "-xf", "-"], stdin=prepare_tar_bytes_for_hydration(archive), check=True
            )
