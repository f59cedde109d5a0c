"""Runs commands on Boat, which cannot deduplicate them.

Each is claimed in the sandbox before its one attempt. One whose start was not heard of is looked for in Boat's history.
"""

import asyncio
import base64
import secrets
import time
from contextlib import suppress

from boat_sdk.models.command_record import CommandRecord
from boat_sdk.models.command_request import CommandRequest
from boat_sdk.models.command_started_response import CommandStartedResponse
from boat_sdk.models.command_status_response import CommandStatusResponse

from sandyard.backends.boat.api import Api
from sandyard.backends.boat.files import BoatFiles, untrusted
from sandyard.backends.boat.shell import errno_of, library, quoted
from sandyard.backends.hosted.calls import CallError
from sandyard.backends.hosted.remote import START, Finished, Piece, Span
from sandyard.model.errors import ErrorCode, SandyardError, file_error, invalid
from sandyard.model.plane import Launch, PlaneLostError, ProcessLostError, UnknownProcessError
from sandyard.model.process import SIGKILL, Kill, ProcessStatus, Stream

READY = {"ready", "idle", "running"}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 2.0
_MAX_SCRIPT = 5 << 20  # that Boat's file API takes


def _script(folder: str, *call: object) -> str:
    return f"{library('process.sh')}DIR={quoted(folder)}\n{quoted(*call)}\n"


def _command_line(folder: str) -> str:
    """Return all that Boat's history will see. Arguments and variables may be secret, so they are in a file."""
    return f"exec bash {quoted(folder)}/run"


def _launcher(folder: str, launch: Launch) -> bytes:
    argv = ["/bin/bash", "-c", launch.command] if isinstance(launch.command, str) else launch.command
    if "=" in argv[0]:  # env would take it for a variable
        argv = ["/bin/bash", "-pc", 'exec -- "$@"', "bash", *argv]
    variables = (f"{name}={value}" for name, value in launch.env.items())
    timeout = f"{max(launch.timeout, 0.001):.3f}" if launch.timeout else ""
    call = "launch", timeout, launch.max_output, launch.context.cwd, *variables, *argv
    source = f"base64 -d <<<'{base64.b64encode(launch.stdin).decode()}'" if launch.stdin else ":"
    stdin = f"{source} >{quoted(folder)}/stdin\n"
    script = (stdin + _script(folder, *call)).encode()
    if len(script) > _MAX_SCRIPT:
        raise invalid("the command and its variables take more than 5 MiB once quoted; upload a script")
    return script


def _signal(name: str | None) -> int | None:
    with suppress(ValueError):
        return Kill.model_validate({"signal": name}).signal
    return None


class Machine(BoatFiles):
    """Implements `sandyard.backends.hosted.remote.Remote`."""

    def __init__(self, api: Api, machine: str, state: str, history_delay: float) -> None:
        super().__init__(api, machine, state)
        self._history_delay = history_delay
        self._started: dict[str, int | CommandRecord] = {}  # Boat's number for it, or its final record
        self._wakeups: dict[str, asyncio.Event] = {}

    def _folder(self, process_id: str) -> str:
        return f"{self.state}/{process_id}"

    async def look(self) -> None:
        if (await self.ask(self.api.sdk.get)).sandbox.state not in READY:
            self.gone.set()

    async def end(self) -> None:
        await self.ask(self.api.sdk.delete_sandbox, self.machine)

    async def _recorded(self, process_id: str) -> CommandRecord | None:
        cursor, line = None, _command_line(self._folder(process_id))
        while True:
            page = await self.ask(self.api.sdk.command_history, mode="detached", q=process_id, cursor=cursor)
            record = next((each for each in page.commands if each.command == line), None)
            if record or page.next_cursor in (None, cursor):
                return record
            cursor = page.next_cursor

    async def _reconcile(self, process_id: str) -> CommandRecord:
        """Look in Boat's history for a command that may have been sent."""
        until, pause = time.monotonic() + self._history_delay, 0.1
        while True:
            try:
                record = await self._recorded(process_id)
            except SandyardError as error:  # which is no refusal of the command
                raise PlaneLostError(str(error)) from None
            if record and (record.process_id or record.status != "running"):
                return record
            if time.monotonic() > until:
                raise ProcessLostError("Boat did not confirm its start, and its history does not say; it may have run")
            await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))

    async def _claim(self, process_id: str, launch: Launch) -> bool:
        await self.write(f"{self._folder(process_id)}/run", _launcher(self._folder(process_id), launch))
        done = await self.run(_script(self._folder(process_id), "claim", secrets.token_hex(8), launch.context.cwd))
        if done.exit_code:
            raise file_error(errno_of(done), launch.context.cwd, "cannot be the working folder")
        return done.stdout.strip() == "yours"

    async def _send(self, process_id: str) -> int | None:
        request = CommandRequest(command=_command_line(self._folder(process_id)), detached=True)
        try:
            answer = await self.api.call(self.api.sdk.command, self.machine, request, repeatable=False)
        except CallError as error:
            if error.in_doubt:
                return None
            with suppress(PlaneLostError, SandyardError):
                await self.run(quoted("rm", "-rf", self._folder(process_id)))
            raise self.explain(error) from None
        started = answer.actual_instance
        return started.process_id if isinstance(started, CommandStartedResponse) else None

    async def start(self, process_id: str, launch: Launch | None) -> None:
        if not (record := await self._recorded(process_id)):
            if not launch:
                if (await self.run(quoted("test", "-L", f"{self._folder(process_id)}/claim"))).exit_code:
                    raise UnknownProcessError
            elif await self._claim(process_id, launch) and (number := await self._send(process_id)):
                self._started[process_id] = number
                return
        if not record or not record.process_id:
            record = await self._reconcile(process_id)
        if record.status in ("failed", "lost"):
            raise ProcessLostError(f"Boat's history has it as {record.status}, with no result")
        self._started[process_id] = record.process_id if record.process_id and record.status == "running" else record

    async def _ending(self, process_id: str, number: int) -> CommandStatusResponse | CommandRecord:
        wakeup, pause = self._wakeups.setdefault(process_id, asyncio.Event()), _FIRST_PAUSE
        while True:
            try:
                status = await self.api.call(self.api.sdk.command_status, self.machine, number, tail_bytes=1)
            except CallError as error:
                if error.status != 404:
                    raise self.explain(error) from None
                return await self._reconcile(process_id)
            if not status.running:
                return status if status.status == "exited" else await self._reconcile(process_id)
            with suppress(TimeoutError):
                await asyncio.wait_for(wakeup.wait(), pause)
            pause = _FIRST_PAUSE if wakeup.is_set() else min(pause * 1.5, _LONGEST_PAUSE)
            wakeup.clear()

    async def wait(self, process_id: str) -> Finished:
        ending = self._started.pop(process_id)
        try:
            end = await self._ending(process_id, ending) if isinstance(ending, int) else ending
        finally:
            self._wakeups.pop(process_id, None)
        signal = _signal(end.signal)
        if end.status not in ("exited", "killed") or (end.exit_code is None and not signal):
            await self.look()
            if self.gone.is_set():
                raise PlaneLostError("its sandbox has ended")
            raise ProcessLostError("Boat lost track of it, and has no result")
        killed = signal == SIGKILL or end.exit_code == 128 + SIGKILL
        done = await self.run(_script(self._folder(process_id), "collect", START, "yes" if killed else ""))
        try:
            with untrusted():
                why, limit, out, err, *heads = done.stdout.split("\n")
                sizes: dict[Stream, int] = {"stdout": abs(int(out[:18])), "stderr": abs(int(err[:18]))}
                starts = {stream: base64.b64decode(heads[at])[:START] for at, stream in enumerate(sizes)}
                max_output = abs(int(limit[:18]))
        except PlaneLostError:
            raise ProcessLostError(f"its output was removed from {self.state} in the sandbox") from None
        status = ProcessStatus.SIGNALLED if signal else ProcessStatus.EXITED
        if why in (ProcessStatus.TIMED_OUT, ProcessStatus.CANCELLED):
            status, signal = ProcessStatus(why), SIGKILL
        elif killed and isinstance(end, CommandStatusResponse) and end.oom_killed:
            status, signal = ProcessStatus.OUT_OF_MEMORY, SIGKILL
        ended_at = end.finished_at.timestamp() if end.finished_at else time.time()
        return Finished(status, None if signal else end.exit_code, signal, ended_at, max_output, sizes, starts)

    async def kill(self, process_id: str) -> None:
        done = await self.run(_script(self._folder(process_id), "end_all", ProcessStatus.CANCELLED))
        if wakeup := self._wakeups.get(process_id):
            wakeup.set()
        if done.exit_code:
            message = "some of its processes cannot be killed by its user; delete the sandbox to end them"
            raise SandyardError(ErrorCode.PARTIAL_FAILURE, "not_killed", message, effect="applied")

    async def output(self, process_id: str, span: Span) -> bytes:
        return (await self.read([Piece(f"{self._folder(process_id)}/{span.stream}", span.offset, span.length)]))[0]
