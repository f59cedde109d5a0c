"""Starting commands at most once, and reading, feeding and killing the processes that they become."""

import asyncio
import base64
import hashlib
import posixpath
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import Connection

from sandyard.concurrency import Tasks
from sandyard.execution.changes import Changes
from sandyard.execution.follower import UNSENT_GRACE, Follower, lost
from sandyard.execution.transcript import SHORT_OUTPUT, Transcript
from sandyard.execution.vault import Vault
from sandyard.lifecycle import transitions
from sandyard.lifecycle.planes import Live
from sandyard.lifecycle.requests import Change, new_id
from sandyard.lifecycle.service import Lifecycle, require_feature
from sandyard.model.access import Caller
from sandyard.model.base import Page
from sandyard.model.errors import ErrorCode, Hint, SandyardError, file_error, invalid, outcome_unknown
from sandyard.model.plane import Context, Launch, PlaneLostError, UnknownProcessError
from sandyard.model.process import SIGKILL, Chunk, Command, ProcessInfo, ProcessStatus, TerminalSize
from sandyard.model.sandbox import State
from sandyard.store import events, output, processes, sandboxes
from sandyard.store.database import Database
from sandyard.store.processes import ProcessRecord

_KEPT_CHARACTERS = 4096


def _shortened(command: str | list[str]) -> str | list[str]:
    if isinstance(command, str):
        return command if len(command) <= _KEPT_CHARACTERS else command[:_KEPT_CHARACTERS] + "…"
    kept: list[str] = []
    room = _KEPT_CHARACTERS
    for word in command:
        if len(word) > room:
            return [*kept, word[: max(room, 0)] + "…"]
        kept.append(word)
        room -= len(word) + 1
    return kept


def _launch(command: Command, live: Live, secrets: dict[str, str]) -> Launch:
    instance = live.instance
    cwd = posixpath.join(instance.workdir, command.cwd) if command.cwd else instance.workdir
    return Launch(
        command=command.command,
        context=Context(user=instance.user_for(command.user), cwd=cwd),
        env=({"TERM": "xterm-256color"} if command.terminal else {})
        | instance.env
        | live.network_env
        | live.env
        | live.record.request.env
        | command.env
        | secrets,
        timeout=command.timeout,
        max_output=command.max_output,
        stdin=base64.b64decode(command.stdin_base64),
        keep_stdin_open=command.keep_stdin_open,
        terminal=command.terminal,
    )


def _find(db: Connection, tenant: str, reference: str, process_id: str) -> ProcessRecord:
    sandbox = transitions.resolve(db, tenant, reference)
    if (record := processes.get(db, process_id)) and record.sandbox_id == sandbox.id:
        return record
    raise SandyardError(
        ErrorCode.NOT_FOUND,
        "process_not_found",
        f"sandbox {sandbox.id} has no process {process_id[:80]!r}",
        sandbox_id=sandbox.id,
        hint=Hint(action="list", command=f"sandyard process list {sandbox.id}"),
    )


def _never_sent(record: ProcessRecord) -> SandyardError:
    message = (
        "the server stopped before it sent this command; "
        f"repeat it with request ID {record.request_id} within {UNSENT_GRACE} seconds to run it"
    )
    return SandyardError(ErrorCode.UNAVAILABLE, "never_sent", message, retryable=True)


def _gone(record: ProcessRecord) -> SandyardError:
    message = f"{record.id} ended when sandbox {record.sandbox_id} was stopped"
    return SandyardError(ErrorCode.CONFLICT, "sandbox_stopped", message, details={"state": State.STOPPED.value})


def _cut_short(record: ProcessRecord) -> SandyardError:
    why = record.result.message if record.result else None
    error = outcome_unknown("process_lost", f"the result of {record.id} is lost: {why}", record.request_id)
    if record.status == ProcessStatus.CANCELLED:
        error = _gone(record).after_acting()
    return error.about(request_id=record.request_id, sandbox_id=record.sandbox_id, process_id=record.id)


class Processes:
    def __init__(self, database: Database, lifecycle: Lifecycle, changes: Changes, vault: Vault) -> None:
        self._vault = vault
        self._database = database
        self._lifecycle = lifecycle
        self._changes = changes
        self._tasks = Tasks()
        self._followers: dict[str, tuple[Follower, asyncio.Task[None]]] = {}

    def _follow(
        self, live: Live, record: ProcessRecord, launch: Launch | None = None, *, new: bool = False
    ) -> Follower:
        if record.id in self._followers:
            current, task = self._followers[record.id]
            if current.live is live and (current.launch or not launch):
                return current
            task.cancel()
        follower = Follower(self._database, self._tasks, live, record, launch, new=new)
        task = self._tasks.spawn(follower.run())
        entry = self._followers[record.id] = follower, task
        task.add_done_callback(lambda _: self._followers.get(record.id) is entry and self._followers.pop(record.id))
        return follower

    async def resume(self, live: Live) -> None:
        """Picks up the processes of a sandbox that was out of reach."""
        for record in await self._database.run(processes.running_in, live.record.id):
            if record.boot_id == live.plane.boot_id:
                self._follow(live, record)
            else:
                await self._database.run(transitions.advance_process, lost(record, "its sandbox has restarted since"))

    async def drain(self, live: Live) -> None:
        """Saves all that is known of the processes of a sandbox that is about to end."""

        def open_ones() -> list[Follower]:
            return [each for each, _ in self._followers.values() if each.live is live and not each.done.is_set()]

        due = open_ones()
        while due:
            await asyncio.gather(*(follower.settle() for follower in due))
            due = [follower for follower in open_ones() if follower.ending]

    async def _attach(self, caller: Caller, record: ProcessRecord) -> Live:
        """To the boot that started it."""
        live = await self._lifecycle.attach(caller, record.sandbox_id)
        if live.plane.boot_id != record.boot_id:
            raise _gone(record)
        return live

    async def _explain(self, record: ProcessRecord, error: Exception) -> SandyardError:
        """Why a process's result cannot be had."""
        if isinstance(error, UnknownProcessError):
            error = _never_sent(record)
        elif not isinstance(error, SandyardError):
            error = await self._lifecycle.explain_loss(record.sandbox_id, str(error))
        if error.details.get("state") == State.FAILED:
            message = f"{error.message}; how far the command got is not known"
            error = outcome_unknown("process_lost", message, record.request_id)
        elif "state" in error.details or error.subtype == "sandbox_unreachable":
            error.effect = "applied" if record.start_confirmed else "unknown"
        return error.about(request_id=record.request_id, sandbox_id=record.sandbox_id, process_id=record.id)

    async def start(self, change: Change, reference: str, command: Command) -> tuple[ProcessRecord, bool]:
        """Returns once the start is confirmed, and says whether this is a replay."""
        # How much output is kept does not make it another command.
        intent = change.intent("exec", reference, command.model_dump(exclude_defaults=True, exclude={"max_output"}))
        attached: Live | SandyardError
        try:
            attached = await self._lifecycle.attach(change.caller, reference)
            await attached.prepared()
            secrets = self._vault.variables(change.caller.tenant, command.secrets)
        except SandyardError as refusal:
            attached = refusal  # a replay gets its process, even from a sandbox that has ended

        def record_start(db: Connection) -> tuple[ProcessRecord, bool]:
            if (earlier := intent.earlier(db)) and (known := processes.get(db, earlier.process_id or "")):
                return known, True
            if isinstance(attached, SandyardError):
                raise attached
            if command.terminal:
                require_feature(attached.record, "terminals")
            sandbox_id = attached.record.id
            if not sandboxes.is_ready(db, sandbox_id):
                raise transitions.load(db, sandbox_id).info().unusable()
            new = ProcessRecord(
                id=new_id("proc_"),
                sandbox_id=sandbox_id,
                tenant=change.caller.tenant,
                task_id=attached.record.request.task_id,
                boot_id=attached.plane.boot_id,
                request_id=change.request_id,
                command=_shortened(command.command),
                user=attached.instance.user_for(command.user),
                secrets=command.secrets,
                terminal=bool(command.terminal),
                timeout=command.timeout,
                max_output=command.max_output,
                created_at=time.time(),
            )
            processes.add(db, new)
            events.add_command(db, new)
            intent.record(db, sandbox_id, "done", process_id=new.id)
            return new, False

        record, replayed = await self._database.run_brief(record_start)
        if not record.running or record.start_confirmed:
            return record, replayed
        if isinstance(attached, SandyardError):
            raise await self._explain(record, attached)
        if record.boot_id != attached.plane.boot_id:
            return await self._database.run(
                transitions.advance_process, lost(record, "its sandbox has restarted since")
            ), True
        follower = self._follow(attached, record, _launch(command, attached, secrets), new=not replayed)
        await follower.answered.wait()
        if isinstance(follower.error, SandyardError) and follower.error.subtype != "database":
            raise follower.error.about(sandbox_id=record.sandbox_id)
        if follower.error and not follower.record.start_confirmed:
            raise await self._explain(follower.record, follower.error)
        return follower.record, replayed

    async def linger(self, record: ProcessRecord, seconds: float) -> ProcessRecord:
        """Gives a process that has just started a moment to end."""
        if record.id not in self._followers:
            return record
        if not (follower := self._followers[record.id][0]).done.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await follower.done.wait()
        return follower.record

    async def _result(self, live: Live, record: ProcessRecord) -> ProcessRecord:
        """Waits until the end is on record."""
        while record.running:
            if record.id not in self._followers:
                record = await self._database.run(processes.refreshed, record)
                if not record.running:
                    break
            follower = self._follow(live, record)
            await follower.answered.wait()
            if not follower.error:
                await follower.done.wait()
            if follower.error:
                raise follower.error
            record = follower.record
        return record

    async def find(self, caller: Caller, reference: str, process_id: str) -> ProcessRecord:
        record = await self._database.run(_find, caller.tenant, reference, process_id)
        return replace(record, **self._unsaved(process_id)) if record.running else record

    def _unsaved(self, process_id: str) -> dict[str, Any]:
        """What is known of its start a moment before that is on record."""
        latest = self._followers[process_id][0].record if process_id in self._followers else None
        return {"start_confirmed": True, "pid": latest.pid} if latest and latest.start_confirmed else {}

    async def describe(self, caller: Caller, reference: str, process_id: str, wait: float) -> ProcessInfo:
        record = await self.find(caller, reference, process_id)
        if not record.running:
            return record.info()
        # Attaching also catches up on what happened while no server was there.
        with suppress(SandyardError, PlaneLostError, UnknownProcessError, TimeoutError):
            live = await self._attach(caller, record)
            await asyncio.wait_for(self._follow(live, record).answered.wait(), 5)
            async with asyncio.timeout(wait), self._lifecycle.using(live):
                await self._result(live, record)
        return (await self.find(caller, reference, process_id)).info()

    async def search(
        self, caller: Caller, reference: str, *, running: bool, after: int, limit: int, newest_first: bool = False
    ) -> Page[ProcessInfo]:
        sandbox = await self._lifecycle.describe(caller, reference, 0)
        page = await self._database.run(
            processes.search, sandbox.id, running=running, after=after, limit=limit, newest_first=newest_first
        )
        items = [info.model_copy(update=self._unsaved(info.id)) for info in page.items]
        return page.model_copy(update={"items": items})

    async def read(
        self, caller: Caller, record: ProcessRecord, cursor: int, *, follow: bool
    ) -> AsyncGenerator[Chunk | ProcessInfo]:
        """Yields the output from `cursor`, and last the process, which has ended unless `follow` is false."""
        if record.output_size is not None and record.output_size <= SHORT_OUTPUT:
            runs = await self._database.run_brief(output.load, record)
            if sum(run.end - run.start for run in runs) == record.output_size and not record.info().truncated:
                for chunk in output.chunks(runs, cursor):
                    yield chunk
                yield record.info()
                return
        follower = self._followers[record.id][0] if record.id in self._followers else None
        error = transcript = None
        relayed = output.Run(cursor, cursor)  # what a caller has seen must outlive the sandbox
        try:
            if record.status != ProcessStatus.LOST:
                live = await self._attach(caller, record)
                transcript = follower.transcript if follower else Transcript(self._database, live, record, new=False)
                async with aclosing(live.output(record, cursor, follow=follow)) as items:
                    async for item in items:
                        if isinstance(item, Chunk):
                            cursor = item.cursor
                            relayed.extend_head(item)
                            yield item
                        elif item.status != ProcessStatus.RUNNING:
                            record = await self._result(live, follower.record if follower else record)
                            if record.output_size is None:  # the sandbox's end was recorded first
                                raise await self._lifecycle.explain_loss(record.sandbox_id, "it has ended")
                            if record.output_size and not transcript.has_all(item):  # its copy may be short
                                await transcript.keep(relayed)
                                await Transcript(self._database, live, record, new=False).catch_up()
                            yield record.info().model_copy(update={"truncated": item.truncated})
                        else:
                            yield replace(record, start_confirmed=True).info()
                return
        except (SandyardError, PlaneLostError, UnknownProcessError) as problem:
            if transcript:
                await transcript.keep(relayed)
            error = await self._explain(record, problem)
        record, runs = await self._database.run(lambda db: (processes.refreshed(db, record), output.load(db, record)))
        if error and error.retryable and record.running:
            raise error
        for chunk in output.chunks(runs, cursor):
            yield chunk
        if record.output_size is None and (follow or record.running):
            if (
                error
                and not error.retryable
                and (error.subtype != "sandbox_stopped" or record.status == ProcessStatus.LOST)
            ):
                raise error
            raise _cut_short(record)
        missing = sum(run.end - run.start for run in runs) < (record.output_size or 0)
        yield record.info().model_copy(update={"truncated": missing})

    async def write(
        self, change: Change, reference: str, process_id: str, data: bytes, *, offset: int | None, close: bool
    ) -> bool:
        """Returns whether this is a replay."""
        record = await self.find(change.caller, reference, process_id)

        async def effect(live: Live) -> None:
            if live.plane.boot_id != record.boot_id:
                raise file_error("EPIPE", "stdin", "of the process")
            try:
                await live.plane.write_stdin(record.id, data, offset=offset, close=close)
            except UnknownProcessError:
                raise _never_sent(record).about(process_id=record.id) from None

        if offset is not None:  # then it is safe to repeat, and needs no record
            live = await self._lifecycle.attach(change.caller, record.sandbox_id)
            async with self._lifecycle.using(live):
                await effect(live)
            return False
        # The hash of a keystroke would give a password away.
        body = len(data) if record.terminal else hashlib.sha256(data).hexdigest(), close
        return (await self._changes.apply(change, reference, "stdin write", body, effect, process_id=record.id))[1]

    async def resize(self, change: Change, reference: str, process_id: str, size: TerminalSize) -> bool:
        """Returns whether this is a replay."""
        record = await self.find(change.caller, reference, process_id)
        if not record.terminal:
            raise invalid(f"{record.id} has no terminal; start it with pty=True", "no_terminal")

        async def effect(live: Live) -> None:
            with suppress(UnknownProcessError):  # like one that has ended, it has no size
                await live.plane.resize(record.id, size)

        return (await self._changes.apply(change, reference, "resize", size, effect, process_id=record.id))[1]

    async def kill(self, change: Change, reference: str, process_id: str, signal: int) -> ProcessInfo:
        record = await self.find(change.caller, reference, process_id)

        async def effect(live: Live) -> None:
            if live.plane.boot_id != record.boot_id:
                raise _gone(record)
            try:
                state = await live.plane.signal(record.id, signal)
                if signal == SIGKILL or state.status != ProcessStatus.RUNNING:
                    await self._result(live, record)
            except UnknownProcessError:
                raise _never_sent(record) from None

        replayed = False
        try:
            _, replayed = await self._changes.apply(change, reference, "kill", signal, effect, process_id=record.id)
        except SandyardError as error:
            if "state" not in error.details:  # an ended sandbox has nothing left to kill
                raise
        return (await self.find(change.caller, reference, process_id)).info(replayed=replayed)

    async def close(self) -> None:
        await self._tasks.close()
