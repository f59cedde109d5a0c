"""The checks of `ready_when`, and the words for why a sandbox is not ready yet."""

import math
import re
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from sandyard.model.errors import SandyardError
from sandyard.model.plane import Reading
from sandyard.model.process import Chunk, Command
from sandyard.model.startup import ReadyWhen, Startup
from sandyard.model.units import KIB, MAX_DURATION, MIB
from sandyard.server.control.idempotency import new_id
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.follower import current_state
from sandyard.server.node.launching import launch_of, new_process
from sandyard.server.node.unrecorded import read_file
from sandyard.server.store.processes import ProcessRecord

_QUOTED_BYTES = 2000
_LOOPBACK = re.compile("(0{16}FFFF0000)?[0-9A-F]{6}7F|0{24}01000000")  # as /proc/net writes addresses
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


async def _listens_for_others(connection: SandboxConnection, exposed: list[str]) -> bool:
    """Return whether an exposed port listens beyond the loopback. To connect to it could use up a one-shot server."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with suppress(SandyardError, ValueError):
            rows = (await read_file(connection, "/", table, MIB)).decode(errors="replace")
            for address, port in re.findall(r"(?m)^ *\d+: (\w+):([0-9A-F]{4}) \S+ 0A ", rows):
                if f"{int(port, 16)}/tcp" in exposed and not _LOOPBACK.fullmatch(address):
                    return True
    return False


async def _try_health(connection: SandboxConnection, startup: Startup, command: list[str], began: float) -> str | None:
    """Check much earlier than Docker does, without being misled by that.

    The images of PostgreSQL, MySQL and MongoDB set up their data with a first server that no other container can
    reach, and that passes the usual checks. Docker's first check comes too late to see it.
    """
    exposed = [port if "/" in port else f"{port}/tcp" for port in startup.exposed_ports if not port.endswith("/udp")]
    is_early = time.monotonic() - began < startup.healthcheck.first_check_after
    if is_early and exposed and not await _listens_for_others(connection, exposed):
        return "none of its exposed ports is open yet"
    return await _try_command(connection, "its HEALTHCHECK", command, startup.healthcheck.timeout_seconds)


def probe_for(wanted: ReadyWhen | None, startup: Startup, connection: SandboxConnection) -> Probe | None:
    if not wanted:
        return None
    if wanted.port:
        return Probe(partial(_try_port, connection, wanted.port))
    if wanted.command:
        return Probe(partial(_try_command, connection, "its ready_when command", wanted.command, _COMMAND_TIMEOUT))
    if not (command := startup.health_command()):
        return None
    run = partial(_try_health, connection, startup, command, time.monotonic())
    return Probe(run, startup.healthcheck.unhealthy_after)
