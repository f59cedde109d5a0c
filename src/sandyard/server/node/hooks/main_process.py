"""Starts each boot's main process, such as its image's ENTRYPOINT, and holds the start until `ready_when` passes."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

from sandyard.backends.contract import Driver
from sandyard.model.errors import SandyardError
from sandyard.model.image import Image
from sandyard.model.plane import PlaneLostError, ProcessLostError
from sandyard.model.startup import Startup
from sandyard.model.units import format_duration
from sandyard.retrying import Backoff
from sandyard.server.control import transitions
from sandyard.server.control.leases import Lease
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.base import CreateSpec, Hook, Owner, not_ready
from sandyard.server.node.main_process import MainProcess, main_command
from sandyard.server.node.readiness import Probe, last_output, probe_for
from sandyard.server.store.database import Database
from sandyard.server.store.processes import ProcessRecord

_BETWEEN_PROBES = Backoff(first=0.01, longest=0.5)


async def _account_of(connection: SandboxConnection, main: ProcessRecord | None) -> str:
    """Describe the main process, as the end of a sentence about why the sandbox is not ready."""
    if not main:
        return "it has no main process, so give it one with `start` if it needs that"
    denials = "".join(f"{denial.message}; " for denial in [*connection.denials][-1:])
    info = main.info()
    state = "is running" if main.running else f"has ended ({info.message or f'exit code {info.exit_code}'})"
    said = await last_output(connection, main)
    return f"{denials}its main process {state}, and " + (f"wrote:\n{said}" if said else "wrote nothing")


class MainProcessHook(Hook):
    def __init__(self, owner: Owner, database: Database) -> None:
        self._new_main = partial(MainProcess, database, owner.followers, owner.tasks)
        self._of_image: Startup | None = None
        self._main: MainProcess | None = None
        self._holdup: str | None = None
        self._waiting: asyncio.Timeout | None = None

    async def before_create(self, spec: CreateSpec) -> None:
        self._of_image = spec.image.startup if isinstance(spec.image, Image) else spec.search.startup

    def holdup(self) -> str | None:
        holdup, self._holdup = self._holdup, None
        return holdup

    def on_release(self) -> None:
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)
        self._replace_main(None)

    def _replace_main(self, main: MainProcess | None) -> None:
        if self._main:
            self._main.stop_restarting()
        self._main = main

    async def on_reconnect(self, connection: SandboxConnection, driver: Driver) -> None:
        if connection.record.member and (command := main_command(connection)):
            self._replace_main(main := self._new_main(connection, command))
            main.take_up()

    async def before_stop(self, connection: SandboxConnection) -> None:
        if connection.record.member and (command := main_command(connection)):
            self._replace_main(None)
            await self._new_main(connection, command).ask_to_end()

    @asynccontextmanager
    async def _until_released(self) -> AsyncIterator[None]:
        """End the block as soon as the sandbox is deleted, since nothing can remove it meanwhile."""
        try:
            async with asyncio.timeout(None) as self._waiting:
                yield
        except TimeoutError:
            raise not_ready("it was ended first") from None
        finally:
            self._waiting = None

    async def after_connect(self, connection: SandboxConnection, lease: Lease, ttl: float) -> None:
        record = connection.record
        if record.grant.supplies.serves == "build":
            return
        startup = record.instance.startup if record.instance else self._of_image or connection.instance.startup
        if record.member:
            startup = record.member.container.startup_over(startup or Startup())
        connection.instance = connection.instance.model_copy(update={"startup": startup, "restarts": 0})
        try:
            command = main_command(connection)
        except SandyardError as error:
            raise not_ready(f"its ENTRYPOINT and `start` make no valid command: {error.message}") from None
        self._replace_main(main := self._new_main(connection, command) if command else None)
        connection.instance = connection.instance.model_copy(update={"main_process_id": main and main.record.id})
        if (probe := probe_for(record.request.ready_when, startup or Startup(), connection)) or main:
            async with self._until_released():
                begun = await lease.run(transitions.begin_main, connection.instance, ttl, main.record if main else None)
                await self._run(connection, main, begun, probe, ttl)

    async def _run(
        self,
        connection: SandboxConnection,
        main: MainProcess | None,
        begun: ProcessRecord | None,
        probe: Probe | None,
        ttl: float,
    ) -> None:
        await connection.wait_for_network()
        try:
            if main and begun:
                await main.start(begun)
            if probe:
                await self._wait(connection, probe, main)
            if main and connection.record.member and (main.has_failed if probe else main.could_not_run):
                raise not_ready(await _account_of(connection, main.record))
        except (SandyardError, ProcessLostError) as error:
            raise not_ready(f"a command could not be run in it: {error}") from None
        except PlaneLostError:
            if time.time() < connection.instance.expires_at:
                raise
            raise not_ready(f"its ttl of {format_duration(ttl)} ran out first, while {self.holdup()}") from None

    async def _wait(self, connection: SandboxConnection, probe: Probe, main: MainProcess | None) -> None:
        """A main process that has exited with 0 may have left a daemon behind, so only its failure ends the wait."""
        began = time.monotonic()
        self._holdup = "its first check had not ended"
        for attempt in count(1):
            if not (why := await probe.run()):
                break
            has_failed = main and main.has_failed
            self._holdup = f"{why}; {await _account_of(connection, main.record if main else None)}"
            if has_failed or time.monotonic() - began > probe.fails_after:
                raise not_ready(str(self.holdup()))
            await asyncio.sleep(_BETWEEN_PROBES.pause(attempt))
        self._holdup = None
