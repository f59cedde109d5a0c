"""Where this process may make cgroups, on either version, and the files that set a limit there."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandyard.backends.local.mountinfo import Mount, mounts
from sandyard.model.sandbox import Limits

CONTROLLERS = ("memory", "pids", "cpu")
_PERIOD = 100_000
_SERVER_LEAF = "sandyard-server"


@dataclass(frozen=True)
class Setting:
    file: str
    value: str
    optional: bool = False


@dataclass(frozen=True)
class Hierarchy:
    """A folder in which a sandbox gets a cgroup with these controllers."""

    version: int
    parent: Path
    controllers: tuple[str, ...]

    def folder(self, sandbox_id: str) -> Path:
        return self.parent / f"sandyard-{sandbox_id}"

    @property
    def join_file(self) -> str:
        # A thread that moves only itself skips a global lock that takes milliseconds.
        return "tasks" if self.version == 1 else "cgroup.procs"

    @property
    def oom_file(self) -> str:
        return "memory.oom_control" if self.version == 1 else "memory.events"

    def settings(self, limits: Limits) -> list[Setting]:
        settings = []
        if "pids" in self.controllers:
            settings.append(Setting("pids.max", str(limits.max_processes)))
        if "cpu" in self.controllers and limits.cpus:
            quota = round(limits.cpus * _PERIOD)
            v1, v2 = Setting("cpu.cfs_quota_us", str(quota)), Setting("cpu.max", f"{quota} {_PERIOD}")
            settings.append(v1 if self.version == 1 else v2)
        # Swap would turn the limit into slowness for the whole host. Its files exist only where it is counted.
        if "memory" in self.controllers and self.version == 1:
            settings += [
                Setting("memory.limit_in_bytes", str(limits.memory)),
                Setting("memory.memsw.limit_in_bytes", str(limits.memory), optional=True),
                Setting("memory.swappiness", "0", optional=True),
            ]
        elif "memory" in self.controllers:
            settings += [Setting("memory.max", str(limits.memory)), Setting("memory.swap.max", "0", optional=True)]
        return settings


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _own_folder(mount: Mount, controller: str) -> Path | None:
    for line in os.fsdecode(Path("/proc/self/cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") and Path(path).is_relative_to(mount.root) and ".." not in path:
            return mount.point / Path(path).relative_to(mount.root)
    return None


def _hand_down(folder: Path) -> tuple[str, ...]:
    """Enables our controllers for a v2 cgroup's children where it can, and returns those that are on."""
    control = folder / "cgroup.subtree_control"
    # Below a cgroup that has processes, cpu and pids would make it a thread root, and memory is refused.
    is_root = not (folder / "cgroup.type").exists()
    if is_root or not _words(folder / "cgroup.procs"):
        for controller in set(CONTROLLERS) - set(_words(control)):
            with suppress(OSError):
                control.write_text(f"+{controller}")
    return tuple(controller for controller in CONTROLLERS if controller in _words(control))


def _is_undelegated_unit(folder: Path) -> bool:
    for mark in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(folder, mark) != b"1"
    return folder.suffix in (".service", ".scope")


def _settle_below(folder: Path, top: Path) -> Hierarchy | None:
    # systemd turns on only what its own units ask for, which seldom includes cpu.
    for above in reversed(folder.parents):
        if above.is_relative_to(top):
            _hand_down(above)
    if not _hand_down(folder):
        return None
    # It also turns the rest off again when it reloads. The kernel refuses that while a child hands them down.
    ours = folder / f"sandyard-uid-{os.geteuid()}"
    with suppress(OSError):
        ours.mkdir(exist_ok=True)
    return Hierarchy(2, ours, on) if (on := _hand_down(ours)) else None


def _unified(mount: Mount) -> Hierarchy | None:
    """Below the nearest cgroup that we may write and that has no process of its own, as version 2 demands."""
    own = _own_folder(mount, "")
    if own is None or not set(CONTROLLERS) & set(_words(mount.point / "cgroup.controllers")):
        return None
    alone = own.name != _SERVER_LEAF and _words(own / "cgroup.procs") == [str(os.getpid())]
    # systemd stops a unit that is not delegated at the first OOM kill below it, so sandboxes go beside such a unit.
    if alone and not (_is_undelegated_unit(own) and os.access(own.parent, os.W_OK)):
        with suppress(OSError):
            (own / _SERVER_LEAF).mkdir(exist_ok=True)
            (own / _SERVER_LEAF / "cgroup.procs").write_text("0")
    for folder in (own, *own.parents):
        if not folder.is_relative_to(mount.point):
            break
        writable = os.access(folder, os.W_OK) and os.access(folder / "cgroup.procs", os.W_OK)
        if writable and (hierarchy := _settle_below(folder, mount.point)):
            return hierarchy
    return None


def discover() -> list[Hierarchy]:
    """On version 1 sandboxes go below the server's own cgroups, so the server's limits cover them too."""
    found: list[Hierarchy] = []
    for mount in mounts():
        missing = [name for name in CONTROLLERS if not any(name in known.controllers for known in found)]
        if mount.type == "cgroup2" and missing and not any(known.version == 2 for known in found):
            found += filter(None, [_unified(mount)])
        elif mount.type == "cgroup" and (controllers := tuple(name for name in missing if name in mount.options)):
            own = _own_folder(mount, controllers[0])
            if own and os.access(own, os.W_OK):
                found.append(Hierarchy(1, own, controllers))
    return found


def most(hierarchies: list[Hierarchy]) -> Limits:
    """The highest limits that can be both enforced and had. None where there is no controller."""
    cpus = float(len(os.sched_getaffinity(0)))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    processes = int(Path("/proc/sys/kernel/pid_max").read_text())
    for folder in (folder for hierarchy in hierarchies for folder in (hierarchy.parent, *hierarchy.parent.parents)):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cpus = min(cpus, int(quota[0]) * 100 // int(quota[1]) / 100)
        sizes = _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes")
        memory = min([memory, *map(int, filter(str.isdigit, sizes))])
        processes = min([processes, *map(int, filter(str.isdigit, _words(folder / "pids.max")))])
    have = {name for hierarchy in hierarchies for name in hierarchy.controllers}
    return Limits(
        cpus=cpus if "cpu" in have else None,
        memory=memory if "memory" in have else None,
        max_processes=processes if "pids" in have else None,
    )
