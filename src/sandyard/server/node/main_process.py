"""The main process of one boot. That of a stack's service is also restarted, and asked to end, as Compose would."""

import asyncio
import hashlib
from contextlib import aclosing, suppress
from dataclasses import replace
from itertools import count
from typing import cast

from sandyard.concurrency import Tasks
from sandyard.guest.client import GuestPlane
from sandyard.model.container import Container
from sandyard.model.errors import SandyardError
from sandyard.model.process import DEFAULT_MAX_OUTPUT, SIGKILL, Command, ProcessStatus
from sandyard.model.startup import Startup
from sandyard.model.validation import parse
from sandyard.retrying import Backoff
from sandyard.server.control import transitions
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.follower import OUT_OF_REACH, Follower
from sandyard.server.node.followers import Followers
from sandyard.server.node.launching import launch_of, new_process
from sandyard.server.store import processes
from sandyard.server.store.database import Database
from sandyard.server.store.processes import ProcessRecord

_BETWEEN_RESTARTS = Backoff(first=0.1, longest=60)
_STABLE_AFTER = 10  # seconds, after which the next restart is a quick one again
_CANNOT_RUN = 126, 127


def _container_of(connection: SandboxConnection) -> Container:
    return connection.record.member.container if connection.record.member else Container()


def main_command(connection: SandboxConnection) -> Command | None:
    if not (line := (connection.instance.startup or Startup()).main_command(connection.record.request.start)):
        return None
    container = _container_of(connection)
    streams: dict[str, object] = {
        "terminal": {} if container.tty else None,
        "keep_stdin_open": container.stdin_open or container.tty,
    }
    return parse(Command, {"command": line, "max_output": DEFAULT_MAX_OUTPUT, **streams})


class MainProcess:
    def __init__(
        self, database: Database, followers: Followers, tasks: Tasks, connection: SandboxConnection, command: Command
    ) -> None:
        self._database, self._followers, self._tasks = database, followers, tasks
        self._connection, self._command = connection, command
        self._container = _container_of(connection)
        self._next = self._new_record()
        self._follower: Follower | None = None
        self._restarting: asyncio.Task[None] | None = None

    def _new_record(self) -> ProcessRecord:
        """The ID follows from the boot, which starts an ID only once. So a server that takes it up runs no second."""
        record, restarts = self._connection.record, self._connection.instance.restarts
        seed = f"{record.id} {self._connection.plane.boot_id}" + (f" {restarts}" if restarts else "")
        request_id = (record.desired_state and record.desired_state.request_id) or record.request_id
        process_id = f"proc_{hashlib.sha256(seed.encode()).hexdigest()[:16]}"
        return replace(new_process(process_id, request_id, self._command, self._connection), main=True)

    @property
    def record(self) -> ProcessRecord:
        return self._follower.record if self._follower else self._next

    @property
    def _is_to_restart(self) -> bool:
        """As on Docker, one that was killed on request stays down."""
        wanted, ended = self._container, self.record
        if ended.running or ended.status in (ProcessStatus.CANCELLED, ProcessStatus.LOST):
            return False
        has_tries = not wanted.max_restarts or self._connection.instance.restarts < wanted.max_restarts
        return has_tries and (wanted.restart == "always" or (wanted.restart == "on-failure" and not ended.info().ok))

    @property
    def has_failed(self) -> bool:
        return not (self.record.running or self.record.info().ok or self._is_to_restart)

    @property
    def could_not_run(self) -> bool:
        return self.record.info().exit_code in _CANNOT_RUN

    async def _follow(self, record: ProcessRecord) -> Follower:
        launch = replace(launch_of(self._command, self._connection, {}), main=True)
        follower = self._followers.follow(self._connection, record, launch if record.running else None)
        await follower.answered.wait()
        if follower.error and not follower.record.start_confirmed:
            raise follower.error
        self._follower = follower
        return follower

    async def start(self, record: ProcessRecord) -> None:
        await self._follow(record)
        self.take_up()

    def take_up(self) -> None:
        """Whenever a service's ends, end what it has left behind, and restart it if asked. This needs a server."""
        if self._connection.record.member:
            self._restarting = self._tasks.spawn(self._keep_running())

    def stop_restarting(self) -> None:
        if self._restarting:
            self._restarting.cancel()

    async def _follow_once_thawed(self, record: ProcessRecord) -> Follower:
        while True:
            try:
                return await self._follow(record)
            except SandyardError:
                if self._connection.plane.closed:
                    raise
                await asyncio.sleep(1)  # it is paused, or has no room for another process

    async def _keep_running(self) -> None:
        with suppress(*OUT_OF_REACH):  # a new connection takes it up again
            await self._restart_at_each_end()

    async def _restart_at_each_end(self) -> None:
        connection, quick_restarts = self._connection, count(1)
        record = None if self._follower else await self._database.run(processes.get, self._next.id)
        follower = self._follower or (record and await self._follow_once_thawed(record))
        while follower:
            await follower.done.wait()
            if follower.error:
                return
            ended = follower.record
            await connection.plane.signal(ended.id, SIGKILL)  # on Docker, that ends with the container
            if not self._is_to_restart:
                return
            if (ended.ended_at or 0) - ended.created_at > _STABLE_AFTER:
                quick_restarts = count(1)
            await asyncio.sleep(_BETWEEN_RESTARTS.pause(next(quick_restarts)))
            connection.instance = connection.instance.model_copy(update={"restarts": connection.instance.restarts + 1})
            record = self._new_record()
            connection.instance = connection.instance.model_copy(update={"main_process_id": record.id})
            if not await self._database.run(
                transitions.restart_main, connection.record.id, connection.instance, record
            ):
                return
            follower = await self._follow_once_thawed(record)

    async def ask_to_end(self) -> None:
        """Send its stop signal to it alone, and wait for its end for as long as its service allows."""
        connection, process_id = self._connection, self._next.id
        number = self._container.stop_signal or (connection.instance.startup or Startup()).stop_signal_number
        with suppress(TimeoutError, *OUT_OF_REACH):
            async with asyncio.timeout(self._container.stop_grace_period):
                await cast(GuestPlane, connection.plane).signal_leader(process_id, number)
                async with aclosing(connection.plane.follow(process_id, None)) as states:
                    async for _ in states:
                        pass
