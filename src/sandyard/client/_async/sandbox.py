"""A sandbox."""

import builtins
import time
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Self, Unpack

from sandyard.client.commands import CommandLike, build_command
from sandyard.client.endpoint import request_id_or_new, segment, token_headers
from sandyard.client.sending import Data
from sandyard.model.capabilities import Report
from sandyard.model.catalog import SnapshotInfo, SnapshotRequest
from sandyard.model.code import Cell, CodeContext, CodeError, CodeResult, Display, Printed
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.process import Command, ProcessInfo, ProcessResult, ProcessStatus
from sandyard.model.request import Extension, RequestOptions, Resumption, SandboxRequest
from sandyard.model.sandbox import Cleanup, Event, Outcome, Receipt, SandboxInfo
from sandyard.model.units import MIB, DurationLike, SizeLike
from sandyard.model.validation import parse

from . import runtime
from .canaries import both_canaries
from .catalog import AsyncStorage
from .code import AsyncContexts, id_of, run_cell
from .files import AsyncFiles, RemotePath
from .history import history
from .network import AsyncNetwork, AsyncPorts
from .process import AsyncProcess, run, start
from .transport import AsyncTransport

if TYPE_CHECKING:
    from .client import AsyncClient

_GLANCE = 0.2  # seconds between looks at a sandbox whose start someone is watching


def _own_client() -> "AsyncClient":
    from .client import AsyncClient

    return AsyncClient()


@asynccontextmanager
async def _lent_client() -> AsyncIterator["AsyncClient"]:
    """A client whose connection goes on to serve the sandbox that it opens."""
    client = _own_client()
    try:
        yield client
    except BaseException:
        await client.aclose()
        raise


class AsyncSandbox:
    """Get one from `create` or `connect`. `latest` is what the server last said of it."""

    def __init__(self, transport: AsyncTransport, info: SandboxInfo, *, delete_on_exit: bool) -> None:
        self._transport = transport
        self._path = f"/sandboxes/{segment(info.id)}"
        self._delete_on_exit = delete_on_exit
        self._owns_transport = False
        self.id = info.id
        self.latest = info
        self.files = AsyncFiles(transport, self._path)
        self.network = AsyncNetwork(transport, self._path)
        self.storage = AsyncStorage(transport, self._path)
        self.ports = AsyncPorts(transport, self._path)

    @property
    def contexts(self) -> AsyncContexts:
        """For `run_code`."""
        return AsyncContexts(self)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @staticmethod
    @runtime.opener
    async def create(
        *, wait: bool = True, confirm: bool = False, request_id: str | None = None, **request: Unpack[RequestOptions]
    ) -> "AsyncSandbox":
        """Makes a sandbox, ready on return. Leaving its `with` block deletes it; its ttl ends it in any case."""
        async with _lent_client() as client:
            box = await client.create(wait=wait, confirm=confirm, request_id=request_id, **request)
        box._owns_transport = True
        return box

    @staticmethod
    @runtime.opener
    async def connect(sandbox: str) -> "AsyncSandbox":
        """Finds a sandbox by ID or name. Leaving its `with` block deletes nothing."""
        async with _lent_client() as client:
            box = await client.connect(sandbox)
        box._owns_transport = True
        return box

    @staticmethod
    async def list(
        *,
        labels: Mapping[str, str] | None = None,
        state: str | Sequence[str] | None = None,
        task_id: str | None = None,
        owner: str | None = None,
        include_ended: bool = False,
    ) -> builtins.list[SandboxInfo]:
        """Newest first. With no `state`, only live ones unless `include_ended` is set."""
        async with _own_client() as client:
            return await client.list(
                labels=labels, state=state, task_id=task_id, owner=owner, include_ended=include_ended
            )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with runtime.shielded():
            try:
                if self._delete_on_exit:
                    await self._end()
            except SandyardError as error:
                if kind is None:
                    raise
                warnings.warn(f"{self.id} is left to its ttl: {error}", RuntimeWarning, stacklevel=2)
            finally:
                await self.aclose()

    async def _end(self) -> None:
        info = await self.delete(decide_later=any(mount.work for mount in self.latest.mounts))
        if info.cleanup != Cleanup.CONFIRMED:
            warnings.warn(f"the cleanup of {self.id} is not confirmed yet", RuntimeWarning, stacklevel=3)
        if undecided := info.undecided():
            warnings.warn(undecided, RuntimeWarning, stacklevel=3)

    async def aclose(self) -> None:
        """Closes the connections that it opened. The sandbox lives on, and a later call connects again."""
        if self._owns_transport:
            await self._transport.aclose()

    async def _describe(self, wait: float) -> SandboxInfo:
        self.latest = await self._transport.call(SandboxInfo, "GET", self._path, query={"wait": wait or None})
        return self.latest

    async def info(self) -> SandboxInfo:
        return await self._describe(0)

    async def wait_ready(self, *, on_wait: Callable[[SandboxInfo], object] | None = None) -> SandboxInfo:
        """Raises if the sandbox ends instead. `on_wait` gets its state several times a second until then."""
        while (await self._describe(_GLANCE if on_wait else self._transport.long_poll)).state.starting:
            if on_wait:
                on_wait(self.latest)
        if not self.latest.usable:
            raise self.latest.unusable()
        return self.latest

    async def extend(self, ttl: DurationLike, *, request_id: str | None = None) -> SandboxInfo:
        """Lets it live at least `ttl` from now."""
        return await self._change("extend", parse(Extension, {"ttl": ttl}), request_id)

    async def _change(self, route: str, body: object, request_id: str | None) -> SandboxInfo:
        options = {"body": body, "request_id": request_id_or_new(request_id), "query": {"wait": 300}, "patient": True}
        self.latest = await self._transport.call(SandboxInfo, "POST", f"{self._path}/{route}", **options)
        return self.latest

    async def stop(self, *, request_id: str | None = None) -> SandboxInfo:
        """Ends its processes, and keeps its files for `retain`. Its ttl stands still."""
        return await self._change("stop", None, request_id)

    async def pause(self, *, request_id: str | None = None) -> SandboxInfo:
        """Holds its processes still. Its ttl runs on, and so do their timeouts."""
        return await self._change("pause", None, request_id)

    async def resume(self, ttl: DurationLike | None = None, *, request_id: str | None = None) -> SandboxInfo:
        """After `stop` or `pause`. With `ttl`, it then lives at least that long."""
        return await self._change("resume", parse(Resumption, {"ttl": ttl}), request_id)

    async def cancel(self, *, wait: bool = True, request_id: str | None = None) -> SandboxInfo:
        """Like `delete`, at any point of its start or later, and its final state is `cancelled`."""
        return await self.delete(wait=wait, outcome="cancelled", request_id=request_id)

    async def snapshot(self, name: str | None = None, *, request_id: str | None = None) -> SnapshotInfo:
        """Saves its files, for `create(snapshot=)`. Its processes, secrets and mounts are not kept."""
        how = {
            "body": parse(SnapshotRequest, {"name": name}),
            "request_id": request_id_or_new(request_id),
            "patient": True,
        }
        return await self._transport.call(SnapshotInfo, "POST", f"{self._path}/snapshots", **how)

    @runtime.opener
    async def fork(
        self,
        *,
        wait: bool = True,
        confirm: bool = False,
        request_id: str | None = None,
        **changes: Unpack[RequestOptions],
    ) -> "AsyncSandbox":
        """A sandbox with its files and settings, but for `changes`; not its name, processes, secrets or mounts."""
        return await create_at(
            self._transport, f"{self._path}/fork", changes, request_id, None, wait=wait, confirm=confirm
        )

    async def report(self, *, canaries: bool = True) -> Report:
        """Its provisioning record. If it is usable, this runs a file canary and a command canary in it."""
        report = await self._transport.call(Report, "GET", f"{self._path}/report")
        self.latest = report.sandbox
        return report.model_copy(
            update={"canaries": await both_canaries(self) if canaries and self.latest.usable else []}
        )

    async def delete(
        self,
        *,
        wait: bool = True,
        outcome: Outcome = "deleted",
        commit: bool = False,
        discard: bool = False,
        decide_later: bool = False,
        request_id: str | None = None,
    ) -> SandboxInfo:
        """Ends it, with `outcome` as its final state. Nothing is left once `cleanup` is `confirmed`.

        A writable dataset needs `commit`, which gives `produced_version`, or `discard`. Both also work after its end,
        until the recovery deadline, for which `decide_later` leaves it.
        """
        chosen = [name for name, given in (("commit", commit), ("discard", discard), ("later", decide_later)) if given]
        if len(chosen) > 1:
            raise invalid("the work can be committed or discarded, but not both")
        query = {
            "outcome": outcome,
            "work": next(iter(chosen), None),
            "wait": self._transport.long_poll / 2 if wait else 0,
        }
        request_id = request_id_or_new(request_id)
        self.latest = await self._transport.call(SandboxInfo, "DELETE", self._path, query=query, request_id=request_id)
        try:
            while wait and self.latest.is_ending:
                await self._describe(self._transport.long_poll / 2)
            if commit and wait and not self.latest.produced_version:
                raise self.latest.not_committed()
        except SandyardError as error:
            raise error.after_acting().about(request_id=request_id, sandbox_id=self.id) from None
        return self.latest

    async def events(self) -> builtins.list[Event]:
        return await self._transport.pages(Event, "/events", {"sandbox": self.id})

    def history(self, *, follow: bool = False, commands: bool = True) -> AsyncGenerator[Event]:
        """Its events and commands, oldest first. With `follow`, until its cleanup is confirmed."""
        return history(self._transport, self.id, None, commands=commands, follow=follow)

    async def exec(
        self,
        command: CommandLike,
        *,
        cwd: RemotePath | None = None,
        env: Mapping[str, str] | None = None,
        secrets: str | Sequence[str] | None = None,
        user: str | int | None = None,
        stdin: Data | None = None,
        timeout: DurationLike | None = None,
        max_output: SizeLike | None = None,
        check: bool = False,
        request_id: str | None = None,
    ) -> ProcessResult:
        """Runs a command to its end. A list is argv, and a string goes to the shell.

        A command that fails is a result; with `check`, it raises `CommandError`. Interrupting or cancelling this
        call kills the command. Each of `secrets` becomes a variable of this command alone.
        """
        request_id = request_id_or_new(request_id)
        body, rest = build_command(
            command, cwd, env, user, stdin, timeout, max_output, open_stdin=False, secrets=secrets
        )
        try:
            if rest is None:
                result = await run(self._transport, self._path, body, request_id)
            else:
                result = await (await self._start(body, rest, request_id)).wait()
        except BaseException as error:
            if not isinstance(error, SandyardError):
                await self.kill_request(request_id)
            raise
        return result.check() if check else result

    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        context: CodeContext | str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | int | None = None,
        timeout: DurationLike | None = None,
        max_output: SizeLike | None = None,
        on_output: Callable[[Printed | Display | CodeError], object] | None = None,
        request_id: str | None = None,
    ) -> CodeResult:
        """Runs Python, bash or JavaScript as a notebook's cell: what it defines is there for the next one.

        Its `timeout`, or cancelling this call, interrupts it and keeps that state.
        """
        fields = {"code": code, "language": language, "context": context and id_of(context), "env": env}
        cell = {**fields, "timeout": timeout, "max_output": max_output}
        given = parse(Cell, {name: value for name, value in cell.items() if value is not None})
        return await run_cell(self, given, user, on_output, request_id)

    async def spawn(
        self,
        command: CommandLike,
        *,
        cwd: RemotePath | None = None,
        env: Mapping[str, str] | None = None,
        secrets: str | Sequence[str] | None = None,
        user: str | int | None = None,
        stdin: Data | None = None,
        timeout: DurationLike | None = None,
        max_output: SizeLike | None = None,
        pty: bool = False,
        rows: int = 24,
        cols: int = 80,
        request_id: str | None = None,
    ) -> AsyncProcess:
        """Starts a command in the background. Its stdin stays open for `write`, unless `stdin` gives all of it.

        With `pty` it runs on a terminal, and all its output is stdout.
        """
        size = (rows, cols) if pty else None
        body, rest = build_command(
            command,
            cwd,
            env,
            user,
            stdin,
            timeout,
            max_output,
            open_stdin=stdin is None,
            secrets=secrets,
            terminal=size,
        )
        request_id = request_id_or_new(request_id)
        try:
            return await self._start(body, rest, request_id)
        except BaseException as error:
            if runtime.is_cancellation(error):  # nobody has the process, so nobody else could end it
                await self.kill_request(request_id)
            raise

    async def shell(
        self,
        command: CommandLike | None = None,
        *,
        cwd: RemotePath | None = None,
        env: Mapping[str, str] | None = None,
        secrets: str | Sequence[str] | None = None,
        user: str | int | None = None,
        rows: int = 24,
        cols: int = 80,
        request_id: str | None = None,
    ) -> AsyncProcess:
        """Opens a terminal, by default with bash or `sh`. It lives on unread, and `stream` replays it."""
        return await self.spawn(
            command or 'exec "$0"  # the shell',
            cwd=cwd,
            env=env,
            secrets=secrets,
            user=user,
            max_output=2 * MIB,
            pty=True,
            rows=rows,
            cols=cols,
            request_id=request_id,
        )

    async def _start(self, command: Command, stdin: Data | None, request_id: str) -> AsyncProcess:
        process = await start(self._transport, self._path, command, request_id)
        if stdin is not None:
            try:
                await process.feed(stdin)
            except BaseException as error:
                with runtime.shielded(), suppress(SandyardError):
                    await process.kill()  # it must not go on with half of its input
                if isinstance(error, SandyardError):
                    error.after_acting().about(sandbox_id=self.id, process_id=process.id)
                raise
        return process

    async def kill_request(self, request_id: str) -> bool:
        """Kills the command of an interrupted call, whose request may still be on its way. Says whether it did."""
        with runtime.shielded():
            for delay in (0, 0.1, 0.4):
                await runtime.sleep(delay)
                try:
                    receipt = await self._transport.call(Receipt, "GET", f"/requests/{segment(request_id)}")
                    if not receipt.process:
                        break
                    ended = await AsyncProcess(self._transport, receipt.process).kill()
                    return ended.status == ProcessStatus.CANCELLED
                except SandyardError as error:
                    if error.subtype != "request_not_found":
                        break
        return False

    async def process(self, process_id: str) -> AsyncProcess:
        """Finds a process, whichever client started it."""
        info = await self._transport.call(ProcessInfo, "GET", f"{self._path}/processes/{segment(process_id)}")
        return AsyncProcess(self._transport, info)

    async def processes(self, *, running: bool = False) -> builtins.list[ProcessInfo]:
        """Oldest first."""
        return await self._transport.pages(ProcessInfo, f"{self._path}/processes", {"running": running})


async def create_at(
    transport: AsyncTransport,
    path: str,
    request: RequestOptions,
    request_id: str | None,
    on_wait: Callable[[SandboxInfo], object] | None,
    *,
    wait: bool,
    confirm: bool,
) -> AsyncSandbox:
    """A create or a fork."""
    headers = token_headers(request.pop("dataset_token_env", None))
    body, named, began = (
        parse(SandboxRequest, request).model_dump(exclude_unset=True),
        request_id is not None,
        time.time(),
    )
    request_id, box = request_id_or_new(request_id), None

    async def post(seconds: float) -> AsyncSandbox:
        query = {"wait": seconds, "confirm": confirm or None}
        how = {"body": body, "request_id": request_id, "headers": headers, "patient": path.endswith("/fork")}
        return AsyncSandbox(
            transport, await transport.call(SandboxInfo, "POST", path, query=query, **how), delete_on_exit=True
        )

    try:
        box = await post((_GLANCE if on_wait else transport.long_poll) if wait else 0)
        if wait and box.latest.state.starting:
            await box.wait_ready(on_wait=on_wait)
    except SandyardError as error:
        raise (error.after_acting().about(request_id=request_id, sandbox_id=box.id) if box else error) from None
    except BaseException:
        # The request may or may not have arrived. Repeating it settles that, and gives the ID.
        with runtime.shielded(), suppress(SandyardError):
            box = await post(0)
            if not named or box.latest.created_at.timestamp() >= began:  # or else an earlier call made it
                await box.delete(outcome="cancelled")
        raise
    return box
