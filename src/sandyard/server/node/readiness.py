"""The checks of `ready_when`, and the words for why a sandbox is not ready yet."""

import math
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial

from sandyard.model.plane import Reading
from sandyard.model.process import Chunk, Command
from sandyard.model.startup import ReadyWhen, Startup
from sandyard.model.units import KIB, MAX_DURATION
from sandyard.server.control.idempotency import new_id
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.follower import current_state
from sandyard.server.node.launching import launch_of, new_process
from sandyard.server.store.processes import ProcessRecord

_QUOTED_BYTES = 2000
_COMMAND_TIMEOUT = 30  # as a HEALTHCHECK has by default


@dataclass(frozen=True)
class Probe:
    run: Callable[[], Awaitable[str | None]]  # returns why it failed, or None if it passed
    fails_after: float = math.inf  # seconds


async def last_output(connection: SandboxConnection, process: ProcessRecord) -> str:
    """Return the end of what a process has written so far, with secrets masked."""
    size = (await current_state(connection, process.id)).output_size
    text = b""
    async with aclosing(connection.output(process, max(size - _QUOTED_BYTES, 0), Reading(follow=False))) as items:
        async for item in items:
            if isinstance(item, Chunk):
                text = (text + item.data)[-_QUOTED_BYTES:]
    return text.decode(errors="replace").strip()


async def _try_port(connection: SandboxConnection, port: int) -> str | None:
    try:
        (await connection.dial(port)).close()
    except ConnectionError:
        return f"nothing listens on port {port}"
    return None


async def _try_command(connection: SandboxConnection, name: str, line: str | list[str], timeout: float) -> str | None:
    command = Command(command=line, timeout=min(max(timeout, 0.001), MAX_DURATION), max_output=8 * KIB)
    process = new_process(new_id("proc_"), "", command, connection)  # it is on no record
    *_, final = [state async for state in connection.plane.follow(process.id, launch_of(command, connection, {}))]
    if final.exit_code == 0:
        return None
    ending = f"ended as {final.status}" if final.exit_code is None else f"exited with code {final.exit_code}"
    said = await last_output(connection, process)
    return f"{name} {ending}" + (f" ({said[-300:]})" if said else "")


def probe_for(wanted: ReadyWhen | None, startup: Startup, connection: SandboxConnection) -> Probe | None:
    if not wanted:
        return None
    if wanted.port:
        return Probe(partial(_try_port, connection, wanted.port))
    if wanted.command:
        return Probe(partial(_try_command, connection, "its ready_when command", wanted.command, _COMMAND_TIMEOUT))
    if not (command := startup.health_command()):
        return None
    check = startup.healthcheck
    run = partial(_try_command, connection, "its HEALTHCHECK", command, check.timeout_seconds)
    return Probe(run, check.unhealthy_after)
