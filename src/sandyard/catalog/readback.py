"""Reads a sandbox's settings back from within it."""

from contextlib import aclosing, suppress

from pydantic import JsonValue

from sandyard.backends.contract import Measures
from sandyard.lifecycle.planes import Live
from sandyard.model.catalog import Defaults
from sandyard.model.errors import SandyardError
from sandyard.model.plane import Context, Space
from sandyard.model.tree import TreeDecoder

_PAGE = 65536  # the largest; a size is rounded to whole ones


async def space_of(live: Live, path: str) -> Space | None:
    """The capacity leaves out what is held back from it."""
    with suppress(SandyardError):
        if isinstance(live.plane, Measures):
            found = await live.plane.space(Context(live.instance.user, "/"), path)
            return Space(found.used + found.free, found.used, found.free, found.free_files)
    return None


async def _numbers(live: Live, *choices: str) -> list[int]:
    """Those in the first choice of cgroup files that is there."""
    for choice in choices:
        words: list[bytes] = []
        with suppress(SandyardError, ValueError):
            for name in choice.split():
                pieces = live.plane.get(Context(live.instance.user, "/sys/fs/cgroup"), name, file_only=True)
                decoder = TreeDecoder()
                async with aclosing(pieces):
                    async for piece in pieces:
                        words += b"".join(item for item in decoder.feed(piece) if isinstance(item, bytes)).split()
                        if len(words) > 2:
                            raise ValueError
            return [*map(int, words)]
    return []


async def read_back(live: Live, wanted: Defaults) -> tuple[dict[str, JsonValue], list[str]]:
    """What was found of each setting that is `wanted`, and the names of those that are not as wanted."""
    cpu = await _numbers(live, "cpu.max", "cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us")
    shm, root = await space_of(live, "/dev/shm"), await space_of(live, "/") if live.instance.limits.disk else None
    found: dict[str, float | None] = {
        "cpus": cpu[0] / cpu[1] if len(cpu) == 2 and min(cpu) > 0 else None,
        "memory": next(iter(await _numbers(live, "memory.max", "memory/memory.limit_in_bytes")), None),
        "max_processes": next(iter(await _numbers(live, "pids.max", "pids/pids.max")), None),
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
