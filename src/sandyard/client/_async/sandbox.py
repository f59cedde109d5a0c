"""A sandbox."""

import builtins
import time
import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, Self, Unpack

from sandyard.client.arguments import CommandLike, RemotePath, body_of, build_command, given, sandbox_request, selection
from sandyard.client.endpoint import request_id_or_new, segment
from sandyard.client.sending import Data
from sandyard.model.base import Input
from sandyard.model.capabilities import Report
from sandyard.model.catalog import SnapshotInfo, SnapshotRequest
from sandyard.model.code import Cell, CodeContext, CodeError, CodeResult, Display, Printed
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.process import Command, ProcessInfo, ProcessResult
from sandyard.model.request import Extension, RequestOptions, Resumption
from sandyard.model.sandbox import Cleanup, Event, Outcome, SandboxInfo
from sandyard.model.units import MIB, DurationLike, SizeLike
from sandyard.model.validation import parse

from . import handle, runtime
from .canaries import both_canaries
from .catalog import AsyncStorage
from .code import AsyncContexts, CellRun, id_of
from .files import AsyncFiles
from .history import history
from .network import AsyncNetwork, AsyncPorts
from .process import AsyncProcess
from .transport import AsyncTransport

_POLL_INTERVAL = 0.2  # seconds between looks at a sandbox whose start someone is watching


@asynccontextmanager
async def own_transport() -> AsyncIterator[AsyncTransport]:
    """Yield a transport to the default server, which goes on to serve a sandbox unless the block fails."""
    transport = AsyncTransport()
    try:
        yield transport
    except BaseException:
        await transport.aclose()
        raise


class AsyncSandbox:
    """A sandbox, from `create` or `connect`. `latest` is the state that the server last reported.

    `main` is the main process of its latest boot, such as its image's ENTRYPOINT, or None if that had none.
    """

    def __init__(self, transport: AsyncTransport, info: SandboxInfo, *, delete_on_exit: bool) -> None:
        self._transport = transport
        self._path = f"/sandboxes/{segment(info.id)}"
        self._delete_on_exit = delete_on_exit
        self._owns_transport = False
        self.id = info.id
        self.latest = info
        self.main: AsyncProcess | None = None
        self.files = AsyncFiles(transport, f"{self._path}/files")
        self.network = AsyncNetwork(transport, f"{self._path}/network")
        self.storage = AsyncStorage(transport, f"{self._path}/storage")
        self.ports = AsyncPorts(transport, self._path)

    @property
    def contexts(self) -> AsyncContexts:
        """The code contexts in which `run_code` keeps state."""
        return AsyncContexts(self._transport, f"{self._path}/contexts")

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @staticmethod
    @runtime.opener
    async def create(
        *,
        wait: bool = True,
        confirm: bool = False,
        on_wait: Callable[[SandboxInfo], object] | None = None,
        request_id: str | None = None,
        **request: Unpack[RequestOptions],
    ) -> "AsyncSandbox":
        """Create a sandbox, ready on return. Leaving its `with` block deletes it; its ttl ends it in any case."""
        async with own_transport() as transport:
            box = await create_at(
                transport, "/sandboxes", sandbox_request(request), request_id, on_wait, wait=wait, confirm=confirm
            )
        box._owns_transport = True
        return box

    @staticmethod
    @runtime.opener
    async def connect(sandbox: str) -> "AsyncSandbox":
        """Find a sandbox by ID or name. Leaving its `with` block does not delete it."""
        async with own_transport() as transport:
            box = await connect_at(transport, sandbox)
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
        """List sandboxes, newest first. With no `state`, list only live ones unless `include_ended` is set."""
        query = selection(labels, state, task_id, owner) | {"include_ended": include_ended}
        async with runtime.closing(AsyncTransport()) as transport:
            return await transport.pages(SandboxInfo, "/sandboxes", **query)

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
        """Close this object's connections. The sandbox keeps running, and a later call connects again."""
        if self._owns_transport:
            await self._transport.aclose()

    async def _take_in(self, info: SandboxInfo) -> SandboxInfo:
        self.latest = info
        if info.main_process_id != (self.main and self.main.id):
            self.main = await self.process(info.main_process_id) if info.main_process_id else None
        return info

    async def _describe(self, wait: float) -> SandboxInfo:
        info = await self._transport.call(SandboxInfo, "GET", self._path, query={"wait": wait or None})
        return await self._take_in(info)

    async def info(self) -> SandboxInfo:
        """Fetch the sandbox's current state."""
        return await self._describe(0)

    async def wait_ready(self, *, on_wait: Callable[[SandboxInfo], object] | None = None) -> SandboxInfo:
        """Wait until the sandbox is ready, and raise if it ends. `on_wait` gets its state several times a second."""
        while (await self._describe(_POLL_INTERVAL if on_wait else self._transport.long_poll)).state.starting:
            if on_wait:
                on_wait(self.latest)
        if not self.latest.usable:
            raise self.latest.unusable()
        return self.latest

    async def extend(self, ttl: DurationLike, *, confirm: bool = False, request_id: str | None = None) -> SandboxInfo:
        """Let the sandbox live for at least `ttl` from now. `confirm` accepts what that costs on a billable backend."""
        return await self._change("extend", parse(Extension, {"ttl": ttl}), request_id, confirm=confirm)

    async def _change(
        self, route: str, body: Input | None, request_id: str | None, *, confirm: bool = False
    ) -> SandboxInfo:
        fields = body.model_dump(exclude_defaults=True) if body else None  # an older server refuses newer fields
        options = {"body": fields, "query": {"wait": 300, "confirm": confirm or None}, "no_timeout": True}
        info = await self._transport.change(SandboxInfo, "POST", f"{self._path}/{route}", request_id, **options)
        return await self._take_in(info)

    async def stop(self, *, request_id: str | None = None) -> SandboxInfo:
        """End the sandbox's processes, and keep its files for `retain`. Its ttl does not run while it is stopped."""
        return await self._change("stop", None, request_id)

    async def pause(self, *, request_id: str | None = None) -> SandboxInfo:
        """Freeze the sandbox's processes. Its ttl keeps running, and their timeouts do not."""
        return await self._change("pause", None, request_id)

    async def resume(
        self, ttl: DurationLike | None = None, *, confirm: bool = False, request_id: str | None = None
    ) -> SandboxInfo:
        """Resume the sandbox after `stop` or `pause`. With `ttl`, it then lives for at least that long.

        On a billable backend, `confirm` accepts more time than it had left, or a higher price.
        """
        return await self._change("resume", parse(Resumption, {"ttl": ttl}), request_id, confirm=confirm)

    async def cancel(self, *, wait: bool = True, request_id: str | None = None) -> SandboxInfo:
        """Delete the sandbox, even while it is starting, with `cancelled` as its final state."""
        return await self.delete(wait=wait, outcome="cancelled", request_id=request_id)

    async def snapshot(
        self, name: str | None = None, *, confirm: bool = False, request_id: str | None = None
    ) -> SnapshotInfo:
        """Save the sandbox's files, for `create(snapshot=)`. Its processes, secrets and mounts are not saved.

        `confirm` accepts what a billable backend may charge for that.
        """
        body = parse(SnapshotRequest, {"name": name})
        path = f"{self._path}/snapshots"
        return await self._transport.change(
            SnapshotInfo, "POST", path, request_id, query={"confirm": confirm or None}, body=body, no_timeout=True
        )

    @runtime.opener
    async def fork(
        self,
        *,
        wait: bool = True,
        confirm: bool = False,
        request_id: str | None = None,
        **changes: Unpack[RequestOptions],
    ) -> "AsyncSandbox":
        """Copy the sandbox's files and settings, with `changes`, but not its name, processes, secrets or mounts."""
        path = f"{self._path}/fork"
        return await create_at(
            self._transport, path, sandbox_request(changes), request_id, None, wait=wait, confirm=confirm
        )

    async def report(self, *, canaries: bool = True) -> Report:
        """Describe how the sandbox was provisioned. If it is usable, also try a file and a command in it."""
        report = await self._transport.call(Report, "GET", f"{self._path}/report")
        self.latest = report.sandbox
        checks = await both_canaries(self) if canaries and self.latest.usable else []
        return report.model_copy(update={"canaries": checks})

    async def delete(
        self,
        *,
        wait: bool = True,
        outcome: Outcome = "deleted",
        commit: bool = False,
        discard: bool = False,
        decide_later: bool = False,
        timed_out: bool = False,
        request_id: str | None = None,
    ) -> SandboxInfo:
        """End the sandbox, with `outcome` as its final state. Nothing is left once `cleanup` is `confirmed`.

        A writable dataset needs `commit`, which gives `produced_version`, or `discard`. With `decide_later`, the work
        is kept until the recovery deadline, and a later call can still commit or discard it.

        With the outcome `failed`, `timed_out` records the failure category `execution_timeout`.
        """
        chosen = [name for name, asked in (("commit", commit), ("discard", discard), ("later", decide_later)) if asked]
        if len(chosen) > 1:
            raise invalid("the work can be committed or discarded, but not both")
        query: dict[str, object] = {
            "outcome": outcome,
            "work": chosen,
            "wait": self._transport.long_poll / 2 if wait else 0,
        }
        query["timed_out"] = timed_out or None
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
        return await self._transport.pages(Event, "/events", sandbox=self.id)

    def history(self, *, follow: bool = False, commands: bool = True) -> AsyncGenerator[Event]:
        """Yield the sandbox's events and commands, oldest first. `follow` continues until its cleanup is confirmed."""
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
        """Run a command and wait for its end. A list is argv, and a string goes to the shell.

        A command that fails, or whose output is lost, gives a result that is not `ok`; with `check`, it raises
        `CommandError`. Interrupting or cancelling this call kills the command. Each of `secrets` becomes a variable of
        this command alone.
        """
        request_id = request_id_or_new(request_id)
        options = given(env=env, secrets=secrets, user=user, timeout=timeout, max_output=max_output)
        body, rest = build_command(command, cwd, stdin, **options)
        try:
            if rest is None:
                fields = await handle.run(self._transport, self.id, body_of(body), request_id, body.max_output)
                result = ProcessResult.model_validate(fields)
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
        """Run Python, bash or JavaScript as a notebook's cell: what it defines is there for the next one.

        Its `timeout`, or cancelling this call, interrupts it and keeps that state.
        """
        context = context and id_of(context)
        fields = given(
            code=code, language=language, context=context, env=env, user=user, timeout=timeout, max_output=max_output
        )
        return await CellRun(self._transport, self.id, parse(Cell, fields), request_id).result(on_output)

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
        """Start a command in the background. Its stdin stays open for `write`, unless `stdin` gives all of it.

        With `pty` it runs on a terminal, and all its output is stdout.
        """
        options = given(env=env, secrets=secrets, user=user, timeout=timeout, max_output=max_output)
        terminal = {"rows": rows, "cols": cols} if pty else None
        body, rest = build_command(command, cwd, stdin, open_stdin=stdin is None, terminal=terminal, **options)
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
        """Open a terminal, by default with bash or `sh`. It keeps running unread, and `stream` replays its output."""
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
        started = await handle.start(self._transport, self.id, body_of(command), request_id)
        process = AsyncProcess(self._transport, started)
        if stdin is not None:
            try:
                await process.feed(stdin)
            except BaseException as error:
                if isinstance(error, SandyardError) and error.subtype == "request_id_reused":
                    raise  # the process is the first caller's
                with runtime.shielded(), suppress(SandyardError):
                    await process.kill()  # it must not go on with half of its input
                if isinstance(error, SandyardError):
                    error.after_acting().about(sandbox_id=self.id, process_id=process.id)
                raise
        return process

    async def kill_request(self, request_id: str) -> bool:
        """Kill the command of an interrupted call, even if its request is in flight. Return whether it was killed."""
        return await handle.kill_request(self._transport, request_id)

    async def process(self, process_id: str) -> AsyncProcess:
        """Find a process by ID, whichever client started it."""
        return AsyncProcess(self._transport, await handle.find(self._transport, self.id, process_id))

    async def processes(self, *, running: bool = False) -> builtins.list[ProcessInfo]:
        """List the sandbox's processes, oldest first."""
        return await self._transport.pages(ProcessInfo, f"{self._path}/processes", running=running)


async def connect_at(transport: AsyncTransport, sandbox: str) -> AsyncSandbox:
    info = await transport.call(SandboxInfo, "GET", f"/sandboxes/{segment(sandbox)}")
    box = AsyncSandbox(transport, info, delete_on_exit=False)
    await box._take_in(info)
    return box


async def create_at(
    transport: AsyncTransport,
    path: str,
    request: dict[str, Any],
    request_id: str | None,
    on_wait: Callable[[SandboxInfo], object] | None,
    *,
    wait: bool,
    confirm: bool,
) -> AsyncSandbox:
    """Create, fork or attach a sandbox, depending on `path`. `request` has the call's body, headers and query."""
    options: dict[str, Any] = request | {"no_timeout": path != "/sandboxes"}
    confirmed = {"confirm": confirm or None, **options.pop("query", {})}
    may_be_repeat = request_id is not None
    request_id = request_id_or_new(request_id)
    began = time.time()
    box = None

    async def post(seconds: float) -> AsyncSandbox:
        query = {"wait": seconds, **confirmed}
        info = await transport.call(SandboxInfo, "POST", path, query=query, request_id=request_id, **options)
        return AsyncSandbox(transport, info, delete_on_exit=True)

    try:
        box = await post((_POLL_INTERVAL if on_wait else transport.long_poll) if wait else 0)
        await box._take_in(box.latest)
        if wait and box.latest.state.starting:
            await box.wait_ready(on_wait=on_wait)
    except SandyardError as error:
        raise (error.after_acting().about(request_id=request_id, sandbox_id=box.id) if box else error) from None
    except BaseException:
        # The request may or may not have arrived. Repeating it settles that, and gives the ID.
        with runtime.shielded(), suppress(SandyardError):
            box = await post(0)
            if not may_be_repeat or box.latest.created_at.timestamp() >= began:  # or else an earlier call made it
                await box.delete(outcome="cancelled")
        raise
    return box
