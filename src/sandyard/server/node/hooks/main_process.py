"""Starts each boot's main process, such as its image's ENTRYPOINT, and holds the start until `ready_when` passes."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count

from sandyard.model.errors import SandyardError
from sandyard.model.image import Image
from sandyard.model.plane import PlaneLostError, ProcessLostError
from sandyard.model.process import DEFAULT_MAX_OUTPUT, Command
from sandyard.model.sandbox import FailureCategory
from sandyard.model.startup import Startup
from sandyard.model.units import format_duration
from sandyard.model.validation import parse
from sandyard.retrying import Backoff
from sandyard.server.control import transitions
from sandyard.server.control.leases import Lease
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.follower import Follower
from sandyard.server.node.hooks.base import CreateSpec, Hook, Owner, SetupError
from sandyard.server.node.launching import launch_of, new_process
from sandyard.server.node.readiness import Probe, last_output, probe_for
from sandyard.server.store.processes import ProcessRecord

_BETWEEN_PROBES = Backoff(first=0.01, longest=0.5)


def _not_ready(why: str) -> SetupError:
    return SetupError(f"it did not become ready: {why}", category=FailureCategory.START_FAILURE)


def _record_of(command: Command, connection: SandboxConnection) -> ProcessRecord:
    """The ID follows from the boot, which starts an ID only once. So a server that takes up a start runs no second."""
    record = connection.record
    digest = hashlib.sha256(f"{record.id} {connection.plane.boot_id}".encode()).hexdigest()
    request_id = (record.desired_state and record.desired_state.request_id) or record.request_id
    return replace(new_process(f"proc_{digest[:16]}", request_id, command, connection), main=True)


async def _account_of(connection: SandboxConnection, main: ProcessRecord | None) -> str:
    """Describe the main process, as the end of a sentence about why the sandbox is not ready."""
    if not main:
        return "; it has no main process, so give it one with `start` if it needs that"
    denials = "".join(f"; {denial.message}" for denial in [*connection.denials][-1:])
    info = main.info()
    state = "is running" if main.running else f"has ended ({info.message or f'exit code {info.exit_code}'})"
    said = await last_output(connection, main)
    return f"{denials}; its main process {state}, and " + (f"wrote:\n{said}" if said else "wrote nothing")


class MainProcessHook(Hook):
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._of_image: Startup | None = None
        self._holdup: str | None = None
        self._waiting: asyncio.Timeout | None = None

    async def before_create(self, spec: CreateSpec) -> None:
        self._of_image = spec.image.startup if isinstance(spec.image, Image) else None

    def holdup(self) -> str | None:
        holdup, self._holdup = self._holdup, None
        return holdup

    def on_release(self) -> None:
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    @asynccontextmanager
    async def _until_released(self) -> AsyncIterator[None]:
        """End the block as soon as the sandbox is deleted, since nothing can remove it meanwhile."""
        try:
            async with asyncio.timeout(None) as self._waiting:
                yield
        except TimeoutError:
            raise _not_ready("it was ended first") from None
        finally:
            self._waiting = None

    async def after_connect(self, connection: SandboxConnection, lease: Lease, ttl: float) -> None:
        record = connection.record
        if record.grant.supplies.serves == "build":
            return
        startup = record.instance.startup if record.instance else self._of_image or connection.instance.startup
        line = (startup or Startup()).main_command(record.request.start)
        probe = probe_for(record.request.ready_when, startup or Startup(), connection)
        try:
            command = parse(Command, {"command": line, "max_output": DEFAULT_MAX_OUTPUT}) if line else None
        except SandyardError as error:
            raise _not_ready(f"its ENTRYPOINT and `start` make no valid command: {error.message}") from None
        main = _record_of(command, connection) if command else None
        changes = {"startup": startup, "main_process_id": main and main.id}
        connection.instance = connection.instance.model_copy(update=changes)
        if main or probe:
            async with self._until_released():
                main = await lease.run(transitions.begin_main, connection.instance, ttl, main)
                await self._run(connection, main, command, probe, ttl)

    async def _run(
        self,
        connection: SandboxConnection,
        main: ProcessRecord | None,
        command: Command | None,
        probe: Probe | None,
        ttl: float,
    ) -> None:
        await connection.wait_for_network()
        try:
            follower = await self._start(connection, main, command) if main and command else None
            if probe:
                await self._wait(connection, probe, follower)
        except (SandyardError, ProcessLostError) as error:
            raise _not_ready(f"a command could not be run in it: {error}") from None
        except PlaneLostError:
            if time.time() < connection.instance.expires_at:
                raise
            raise _not_ready(f"its ttl of {format_duration(ttl)} ran out first, while {self.holdup()}") from None

    async def _start(self, connection: SandboxConnection, main: ProcessRecord, command: Command) -> Follower:
        launch = replace(launch_of(command, connection, {}), main=True)
        follower = self._owner.followers.follow(connection, main, launch)
        await follower.answered.wait()
        if follower.error and not follower.record.start_confirmed:
            raise follower.error
        return follower

    async def _wait(self, connection: SandboxConnection, probe: Probe, follower: Follower | None) -> None:
        """A main process that has exited with 0 may have left a daemon behind, so only its failure ends the wait."""
        began = time.monotonic()
        self._holdup = "its first check had not ended"
        for attempt in count(1):
            if not (why := await probe.run()):
                break
            main = follower.record if follower else None
            self._holdup = why + await _account_of(connection, main)
            has_failed = main and not main.running and not main.info().ok
            if has_failed or time.monotonic() - began > probe.fails_after:
                raise _not_ready(str(self.holdup()))
            await asyncio.sleep(_BETWEEN_PROBES.pause(attempt))
        self._holdup = None
