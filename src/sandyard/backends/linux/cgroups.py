"""Finds where a launcher may make cgroups, on either version, and the files that set a limit there."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandyard.backends.linux.system import HERE, Mount, System
from sandyard.model.sandbox import Limits

CONTROLLERS = ("memory", "pids", "cpu")
_PERIOD = 100_000
_SERVER_LEAF = "sandyard-server"
_LIMIT_FILES = "cpu.max cpu.cfs_quota_us cpu.cfs_period_us memory.max memory.limit_in_bytes pids.max"

# Swap would turn the limit into slowness for the whole host. Its files exist only where it is counted.
SWAP_FILES = "memory.memsw.limit_in_bytes", "memory.swappiness", "memory.swap.max"


@dataclass(frozen=True)
class Hierarchy:
    """Names a folder in which a sandbox gets a cgroup with these controllers."""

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

    def settings(self, limits: Limits) -> dict[str, str]:
        """Map each file that sets a limit to its value, in the order of writing."""
        quota, memory = round((limits.cpus or 0) * _PERIOD), str(limits.memory)
        files = {"pids.max": str(limits.max_processes)}
        if limits.cpus:
            files |= {"cpu.cfs_quota_us": str(quota)} if self.version == 1 else {"cpu.max": f"{quota} {_PERIOD}"}
        if self.version == 1:
            files |= {"memory.limit_in_bytes": memory, "memory.memsw.limit_in_bytes": memory, "memory.swappiness": "0"}
        else:
            files |= {"memory.max": memory, "memory.swap.max": "0"}
        return {file: value for file, value in files.items() if file.partition(".")[0] in self.controllers}


def _words(system: System, path: Path) -> list[str]:
    return system.text_of(path).split()


def _own_folder(system: System, mount: Mount, controller: str) -> Path | None:
    for line in system.read("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") and Path(path).is_relative_to(mount.root) and ".." not in path:
            return mount.point / Path(path).relative_to(mount.root)
    return None


def _enable_controllers(system: System, folder: Path) -> tuple[str, ...]:
    """Enable our controllers for a v2 cgroup's children where possible, and return those that are on."""
    control = folder / "cgroup.subtree_control"
    system.expect([control, folder / "cgroup.type", folder / "cgroup.procs"])
    # Below a cgroup that has processes, cpu and pids would make it a thread root, and memory is refused.
    is_root = not system.exists(folder / "cgroup.type")
    if is_root or not _words(system, folder / "cgroup.procs"):
        for controller in set(CONTROLLERS) - set(_words(system, control)):
            with suppress(OSError):
                system.write(control, f"+{controller}")
    return tuple(controller for controller in CONTROLLERS if controller in _words(system, control))


def _is_undelegated_unit(system: System, folder: Path) -> bool:
    for name in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return system.attribute(folder, name) != b"1"
    return folder.suffix in (".service", ".scope")


def _settle_below(system: System, folder: Path, top: Path) -> Hierarchy | None:
    # systemd turns on only what its own units ask for, which seldom includes cpu.
    for above in reversed(folder.parents):
        if above.is_relative_to(top):
            _enable_controllers(system, above)
    if not _enable_controllers(system, folder):
        return None
    # It also turns the rest off again when it reloads. The kernel refuses that while a child hands them down.
    ours = folder / f"sandyard-uid-{system.ids()[0]}"
    with suppress(OSError):
        system.make_folder(ours)
    return Hierarchy(2, ours, on) if (on := _enable_controllers(system, ours)) else None


def _unified(system: System, mount: Mount) -> Hierarchy | None:
    """Settle below the nearest cgroup that we may write and that has no process of its own, as version 2 demands."""
    own = _own_folder(system, mount, "")
    if own is None or not set(CONTROLLERS) & set(_words(system, mount.point / "cgroup.controllers")):
        return None
    alone = own.name != _SERVER_LEAF and _words(system, own / "cgroup.procs") == [str(system.pid())]
    # systemd stops a unit that is not delegated at the first OOM kill below it, so sandboxes go beside such a unit.
    if alone and not (_is_undelegated_unit(system, own) and system.is_writable(own.parent)):
        with suppress(OSError):
            system.make_folder(own / _SERVER_LEAF)
            system.write(own / _SERVER_LEAF / "cgroup.procs", "0")
    for folder in (own, *own.parents):
        if not folder.is_relative_to(mount.point):
            break
        writable = system.is_writable(folder) and system.is_writable(folder / "cgroup.procs")
        if writable and (hierarchy := _settle_below(system, folder, mount.point)):
            return hierarchy
    return None


def discover(system: System = HERE) -> list[Hierarchy]:
    """Find the usable hierarchies. On version 1, sandboxes go below the server's cgroups, and so within its limits."""
    found: list[Hierarchy] = []
    for mount in system.mounts():
        missing = [name for name in CONTROLLERS if not any(name in known.controllers for known in found)]
        if mount.type == "cgroup2" and missing and not any(known.version == 2 for known in found):
            found += filter(None, [_unified(system, mount)])
        elif mount.type == "cgroup" and (controllers := tuple(name for name in missing if name in mount.options)):
            own = _own_folder(system, mount, controllers[0])
            if own and system.is_writable(own):
                found.append(Hierarchy(1, own, controllers))
    return found


def maximum(hierarchies: list[Hierarchy], system: System = HERE) -> Limits:
    """Return the highest limits that can be both enforced and had. A limit with no controller is None."""
    cpus = float(system.cpus())
    memory = system.memory()
    words = partial(_words, system)
    processes = int(system.read("/proc/sys/kernel/pid_max"))
    folders = {folder for hierarchy in hierarchies for folder in (hierarchy.parent, *hierarchy.parent.parents)}
    system.expect(folder / name for folder in folders for name in _LIMIT_FILES.split())
    for folder in folders:
        quota = words(folder / "cpu.max") or words(folder / "cpu.cfs_quota_us") + words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cpus = min(cpus, int(quota[0]) * 100 // int(quota[1]) / 100)
        sizes = words(folder / "memory.max") + words(folder / "memory.limit_in_bytes")
        memory = min([memory, *map(int, filter(str.isdigit, sizes))])
        processes = min([processes, *map(int, filter(str.isdigit, words(folder / "pids.max")))])
    have = {name for hierarchy in hierarchies for name in hierarchy.controllers}
    return Limits(
        cpus=cpus if "cpu" in have else None,
        memory=memory if "memory" in have else None,
        max_processes=processes if "pids" in have else None,
    )
