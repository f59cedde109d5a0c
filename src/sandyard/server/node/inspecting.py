"""Describes a running sandbox from within: its settings, its boot, its load and its disk."""

import asyncio
import re
import time
from contextlib import suppress

from pydantic import JsonValue

from sandyard.backends.contract import Inspects, Measures
from sandyard.model.access import Caller
from sandyard.model.catalog import Defaults, Storage
from sandyard.model.errors import ErrorCode, SandyardError
from sandyard.model.plane import Context, Space
from sandyard.model.request import Isolation
from sandyard.model.sandbox import BootInfo, SandboxLoad, State, moment
from sandyard.server.control import transitions
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.runners import Runners
from sandyard.server.node.unrecorded import RUN_ERRORS, read_file, run_unrecorded

_MAX_SETTING_SIZE = 64  # bytes; a cgroup's limit is one number or two
_PAGE = 65536  # the largest; a size is rounded to whole ones
_CPU_WINDOW = 0.2  # seconds, over which CPU time is counted
_DF_LINE = re.compile(rb" [0-9]+ +([0-9]{1,15}) +([0-9]{1,15}) +[0-9]+% +/$", re.MULTILINE)  # the used and the free


async def space_of(connection: SandboxConnection, path: str) -> Space | None:
    """Measure the file system at `path`. The capacity leaves out the space that is held back from the sandbox."""
    with suppress(SandyardError):
        if isinstance(connection.plane, Measures):
            found = await connection.plane.space(Context(connection.instance.user, "/"), path)
            return Space(found.used + found.free, found.used, found.free, found.free_files)
    return None


async def _numbers(connection: SandboxConnection, *choices: str) -> list[int]:
    """Return the numbers in the first choice of cgroup files that exists."""
    for choice in choices:
        with suppress(SandyardError, ValueError):
            files = [await read_file(connection, "/sys/fs/cgroup", name, _MAX_SETTING_SIZE) for name in choice.split()]
            return [int(word) for contents in files for word in contents.split()]
    return []


async def read_back(connection: SandboxConnection, wanted: Defaults) -> tuple[dict[str, JsonValue], list[str]]:
    """Return what was found of each `wanted` setting, and the names of those that are not as wanted."""
    cpu = await _numbers(connection, "cpu.max", "cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us")
    shm = await space_of(connection, "/dev/shm")
    root = await space_of(connection, "/") if connection.instance.limits.disk else None
    found: dict[str, float | None] = {
        "cpus": cpu[0] / cpu[1] if len(cpu) == 2 and min(cpu) > 0 else None,
        "memory": next(iter(await _numbers(connection, "memory.max", "memory/memory.limit_in_bytes")), None),
        "max_processes": next(iter(await _numbers(connection, "pids.max", "pids/pids.max")), None),
        "shm_size": shm.capacity if shm else None,
        "disk": root.capacity if root else None,
    }
    slack = {"cpus": 0.005, "max_processes": 0, "disk": (wanted.disk or 0) / 2}  # a file system needs room of its own
    applied: dict[str, JsonValue] = {key: value for key, value in found.items() if getattr(wanted, key)}
    uncertain = [
        key
        for key in applied
        if (value := found[key]) is None
        or abs(value - getattr(wanted, key)) > slack.get(key, _PAGE)
        or (key == "disk" and value > getattr(wanted, key) + _PAGE)
    ]
    return applied, uncertain


async def describe_boot(runners: Runners, caller: Caller, reference: str) -> BootInfo:
    connection = await runners.connect(caller, reference)
    return BootInfo(
        boot_id=connection.plane.boot_id,
        user=connection.instance.user,
        workdir=connection.instance.workdir,
        other_users=connection.instance.other_users,
        extended_attributes=connection.inspecting_plane is not None,
    )


async def measure_load(runners: Runners, caller: Caller, reference: str) -> SandboxLoad:
    connection = await runners.connect(caller, reference)
    plane = connection.plane
    limits = connection.instance.limits
    measured_at = time.time()
    async with runners.using(connection):
        if not (isinstance(plane, Inspects) and isinstance(plane, Measures)):
            raise SandyardError(ErrorCode.UNSUPPORTED, "no_capability", "its backend cannot measure its load")
        before = await plane.load()
        began = time.monotonic()
        await asyncio.sleep(_CPU_WINDOW)
        after = await plane.load()
        seconds = time.monotonic() - began
        space = await plane.space(Context(connection.instance.user, "/"), "/")
    cpus = limits.cpus or after.cpus or 1
    cpu_share = max(after.cpu_seconds - before.cpu_seconds, 0) / seconds / cpus
    return SandboxLoad(
        measured_at=moment(measured_at),
        cpus=cpus,
        cpu_percent=round(100 * min(cpu_share, 1), 2),
        memory_used=after.memory_used,
        memory_mapped=after.memory_mapped,
        memory_total=limits.memory or after.memory,
        disk_used=space.used,
        disk_total=space.capacity,
    )


async def _space_by_df(connection: SandboxConnection) -> Space | None:
    """Measure the root file system of a sandbox that has no guest."""
    with suppress(*RUN_ERRORS):
        _, text = await run_unrecorded(connection, ["df", "-Pk", "/"])
        if found := _DF_LINE.search(text):
            used, free = (1024 * int(kibibytes) for kibibytes in found.groups())
            return Space(used + free, used, free, None)
    return None


async def measure_storage(runners: Runners, caller: Caller, reference: str) -> Storage:
    connection = await runners.connect(caller, reference)
    has_guest = isinstance(connection.plane, Measures)
    async with runners.using(connection):
        space = await space_of(connection, "/") if has_guest else await _space_by_df(connection)
    record = await runners.database.run(transitions.load, connection.record.id)
    limit = record.instance.limits.disk if record.instance else None
    used = space.used if space else None
    if space:
        why = None
    elif record.state == State.PAUSED:
        why = "the sandbox is paused; resume it"
    else:
        why = (
            "the sandbox can start no process just now"
            if has_guest
            else "its backend has no guest, and `df` failed there"
        )
    is_machine = not has_guest and record.placement and record.placement.isolation == Isolation.VM
    if not (limit or is_machine):
        why = why or "it has no disk of its own, so the capacity and the free room are shared with others"
        runner = runners.of(record.id)
        async with runner.leased() as leased:
            used = await leased.changes_size()
    return Storage(
        sandbox_id=record.id,
        limit=limit,
        capacity_bytes=space.capacity if space else None,
        used_bytes=used,
        free_bytes=space.free if space else None,
        free_files=space.free_files if space else None,
        complete=not why,
        why_incomplete=why,
        can_grow=record.offers("resize"),
        status="pending" if limit and record.placement and (record.placement.size.disk or 0) > limit else "ready",
    )
