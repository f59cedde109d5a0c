"""Compiles a sandbox into the steps that the launcher carries out. All of the isolation policy is here."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from sandyard.backends import diversion
from sandyard.backends.local import ids
from sandyard.backends.local.cgroups import Hierarchy
from sandyard.backends.local.disks import Kind
from sandyard.backends.local.facts import Facts, facts_of
from sandyard.backends.local.ids import IdMode
from sandyard.backends.local.rootfs import RootFs
from sandyard.backends.local.seccomp import compile_filter
from sandyard.model import secrets
from sandyard.model.plane import Folder
from sandyard.model.sandbox import Limits
from sandyard.model.units import MIB

_NEW_USER, _NEW_CGROUP = 0x10000000, 0x02000000
_NEW_OTHERS = 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000 | 0x40000000  # mount, UTS, IPC, PID, network

_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC = 1, 2, 4, 8
_INERT = _NO_SUID | _NO_DEV | _NO_EXEC

# chown, dac_override, fowner, fsetid, kill, setgid, setuid, net_bind_service, sys_chroot
_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 5, 6, 7, 10, 18))

# Linux's numbers, which the server's own system may not share.
_CPU, _FILE_SIZE, _DATA, _STACK, _PROCESSES, _OPEN_FILES, _ADDRESS_SPACE = 0, 1, 2, 3, 6, 7, 9

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_READ_ONLY_PROC = ("sys", "sysrq-trigger", "irq", "bus", "fs", "1")
_BLANKED_PROC = ("cmdline", "kcore", "keys", "key-users", "timer_list", "sched_debug")

GUEST_SOCKET, CONTROL_SOCKET, GUEST_LOG, FILES = "guest.sock", "control.sock", "guest.log", "fs"
DISK = f"{FILES}/disk"
DISK_DESCRIPTOR = 6  # in the guest, of the tmpfs that holds its writable layers
KEEP = "keep"  # while there is such a file, the sandbox's end leaves its files


@dataclass(frozen=True)
class Setup:
    """How sandboxes are made on a host."""

    ids: IdMode
    in_memory: bool  # the state folder's file system cannot be an overlay's upper layer
    cgroups: list[Hierarchy]
    disks: Kind | None = None  # with none, a `disk` is a tmpfs
    facts: Facts = field(default_factory=facts_of)


@dataclass(frozen=True)
class Blueprint:
    sandbox_id: str
    folder: Path
    setup: Setup
    root: RootFs
    guest: Path
    base_id: int  # the host's ID for the sandbox's root, when started by root
    limits: Limits
    process_rlimit: int | None = None  # a weak stand-in where no cgroup counts processes
    startup_timeout: float = 30
    ttl: float = 30
    holds_secrets: bool = False
    shm_size: int | None = None
    device: str | None = None  # that of its disk
    mounts: Sequence[tuple[Path, Folder]] = ()

    @property
    def in_memory(self) -> bool:
        return not self.setup.disks if self.limits.disk else self.setup.in_memory


class Plan:
    """native/launcher/plan.h says when each phase runs, and the *_steps.c files what each verb does."""

    def __init__(self) -> None:
        self._words: list[str] = []
        self.first = partial(self._add, "f")
        self.before = partial(self._add, "b")
        self.outside = partial(self._add, "o")
        self.inside = partial(self._add, "i")
        self.divert = partial(self._add, "d")
        self.after = partial(self._add, "a")

    def _add(self, *words: str | int | Path) -> None:
        self._words += map(str, (len(words), *words))

    def encode(self) -> bytes:
        return os.fsencode("\0".join([*self._words, "0", ""]))


def _map_ids(plan: Plan, mode: IdMode, facts: Facts, base: int = 0, only_user: tuple[int, int] = (0, 0)) -> None:
    if mode == IdMode.SUBORDINATE:
        for kind in facts.subordinates:
            plan.outside("map-with", kind.helper, "PID", 0, kind.own, 1, 1, kind.first, ids.RANGE - 1)
    elif mode == IdMode.SINGLE:
        plan.outside("map", "setgroups", "deny")
        plan.outside("map", "uid_map", f"{only_user[0]} {facts.uid} 1")
        plan.outside("map", "gid_map", f"{only_user[1]} {facts.gid} 1")
    else:
        for file in ("uid_map", "gid_map"):
            plan.outside("map", file, f"0 {base} {ids.RANGE}")


def _clean_up(plan: Plan, mode: IdMode, cgroups: list[Path], paths: Sequence[str] = (FILES,)) -> None:
    for folder in cgroups:
        plan.after("remove-cgroup", folder)
    plan.after("keep-if", KEEP)
    if mode == IdMode.SUBORDINATE:
        plan.after("?join-user-namespace")
    for path in paths:
        plan.after("remove", path)


def _limit(plan: Plan, blueprint: Blueprint) -> None:
    for hierarchy in blueprint.setup.cgroups:
        folder = hierarchy.folder(blueprint.sandbox_id)
        plan.before("mkdir", folder)
        for setting in hierarchy.settings(blueprint.limits):
            plan.before("?write" if setting.optional else "write", folder / setting.file, setting.value)
        if "memory" in hierarchy.controllers:
            plan.before("open", "oom", folder / hierarchy.oom_file)
        plan.inside("write", folder / hierarchy.join_file, 0)
    plan.inside("unshare", _NEW_CGROUP)


def _take_from_host(plan: Plan, blueprint: Blueprint) -> None:
    """Takes each tree as a detached mount while the host's paths can still be walked."""
    setup, root = blueprint.setup, blueprint.root

    def take(slot: str, path: Path, attributes: int, idmap: str | None, *how: str) -> None:
        if setup.ids != IdMode.PRIVATE:
            plan.inside("tree", slot, path, attributes, *how)
            return
        plan.before("tree", slot, path, attributes, *how)
        if idmap:
            plan.outside(idmap, slot)

    plan.inside("private")
    take("store", root.store, _READ_ONLY | _NO_DEV, "idmap")
    # Through a read-only mount, so that /proc/self/exe is no way to change the host's copy.
    take("program", blueprint.guest, _READ_ONLY | _NO_DEV, None)
    plan.before("mkdir", FILES)
    if not setup.in_memory:
        if setup.ids == IdMode.SHARED:
            plan.before("chown", FILES, blueprint.base_id)
        take("own", blueprint.folder / FILES, _NO_DEV, "idmap")
    if blueprint.device:
        plan.before("filesystem", "disk", "ext4", _NO_DEV, f"source={blueprint.device}")
        if setup.ids == IdMode.PRIVATE:
            plan.outside("idmap", "disk")
    if root.saved:
        take("saved", root.saved[0].parent.parent, _READ_ONLY | _NO_DEV, "idmap")
    for index, (source, folder) in enumerate(blueprint.mounts):
        take(f"mount{index}", source, _NO_SUID | _NO_DEV | _READ_ONLY * (not folder.writable), "idmap")
    for index, tree in enumerate(root.host_trees):
        how = [] if tree.layer else ["recursive"]
        take(f"host{index}", tree.path, _READ_ONLY | _NO_DEV, "?idmap" if tree.as_owner else None, *how)
    for name in _DEVICES:
        plan.inside("tree", f"dev-{name}", f"/dev/{name}", _NO_SUID | _NO_EXEC)
    for index, hierarchy in enumerate(setup.cgroups):
        plan.inside("tree", f"cgroup{index}", hierarchy.folder(blueprint.sandbox_id), _READ_ONLY | _INERT)


def _saved_at(root: RootFs, path: Path) -> Iterator[str]:
    for layer in root.saved:
        if (folder := layer / path.relative_to("/")).is_dir() and folder.resolve() == folder:
            yield f"saved/{folder.relative_to(layer.parent.parent)}"


def _overlay(plan: Plan, slot: str, upper: str, lowers: list[str], numbers: Iterator[int]) -> None:
    work, layers = f"{upper}.work", [f"{next(numbers):x}" for _ in lowers]
    for lower, short in zip(lowers, layers, strict=True):  # since a mount's option holds only 255 bytes
        plan.inside("symlink", lower, short)
    plan.inside("mkdir", upper)
    plan.inside("remove", work)  # an earlier boot's is marked as volatile, and would not be taken
    plan.inside("mkdir", work)
    # Without `volatile`, ending a sandbox would wait for the host's whole file system to be synced.
    options = f"lowerdir={':'.join(layers)}", f"upperdir={upper}", f"workdir={work}", "userxattr", "volatile"
    plan.inside("filesystem", slot, "overlay", _NO_DEV, *options)


def _mount(plan: Plan, path: str | Path, kind: str, attributes: int, *options: str) -> None:
    plan.inside("filesystem", "new", kind, attributes, *options)
    plan.inside("attach", "new", path)


def _build_root(plan: Plan, blueprint: Blueprint) -> None:
    root = blueprint.root
    # A place to put the layers together. Any folder would do; every host has /dev.
    _mount(plan, "/dev", "tmpfs", _INERT, "mode=755")
    plan.inside("chdir", "/dev")
    plan.inside("attach", "store", "store")
    if blueprint.setup.in_memory:
        _mount(plan, "own", "tmpfs", _NO_DEV, "mode=755")
    else:
        plan.inside("attach", "own", "own")
    plan.inside("mkdir", "own/logs", "700")
    plan.inside("open", "logs", "own/logs")
    holder, numbers = "disk" if blueprint.limits.disk else "own", count()  # a full disk must not stop the logs
    if blueprint.device:
        plan.inside("attach", "disk", "disk")
        plan.inside("remove", "disk/spare")
    elif size := blueprint.limits.disk:
        _mount(plan, "disk", "tmpfs", _NO_DEV, "mode=755", f"size={size}", f"nr_inodes={size // 4096}")
    if blueprint.in_memory:
        plan.inside("open", "holder", holder)
    if root.saved:
        plan.inside("attach", "saved", "saved")
    lowers = [*_saved_at(root, Path("/")), *(f"store/{layer}" for layer in root.layers)]
    _overlay(plan, "root", f"{holder}/root", lowers, numbers)
    for index, tree in enumerate(root.host_trees):
        if tree.layer:
            plan.inside("attach", f"host{index}", f"host{index}")
            lowers = [*_saved_at(root, tree.path), f"store/{tree.layer}", f"host{index}"]
            _overlay(plan, f"host{index}", f"{holder}/{tree.layer}", lowers, numbers)
    if blueprint.device:  # the next boot needs a few files of its own, even if this one fills the disk
        plan.inside("?mkdir", "disk/spare" + "/-" * 32)
    # The kernel gives out these two only while the host's are in view. Some containers cover parts of /sys.
    plan.inside("filesystem", "proc", "proc", _INERT)
    plan.inside("?filesystem", "sys", "sysfs", _READ_ONLY | _INERT)
    plan.inside("attach", "root", "root")
    plan.inside("pivot", "root")
    plan.inside("writable", "/")
    for path, text in root.files.items():
        plan.inside("?replace", path, text)


def _furnish(plan: Plan, blueprint: Blueprint) -> None:
    root = blueprint.root
    _mount(plan, "/dev", "tmpfs", _NO_SUID | _NO_EXEC, "mode=755", "size=1m", "nr_inodes=1024")
    for name in _DEVICES:
        plan.inside("attach", f"dev-{name}", f"/dev/{name}")
    for name, target in _DEVICE_LINKS.items():
        plan.inside("symlink", target, f"/dev/{name}")
    _mount(plan, "/dev/pts", "devpts", _NO_SUID | _NO_EXEC, "ptmxmode=666", "mode=620", "max=256")
    # What is in here cannot be reclaimed, so it must never be able to fill the sandbox's memory.
    shared = blueprint.shm_size or (blueprint.limits.memory // 2 if blueprint.limits.memory else 512 * MIB)
    _mount(plan, "/dev/shm", "tmpfs", _NO_SUID | _NO_DEV, "mode=1777", f"size={shared}", "nr_inodes=4096")
    if blueprint.holds_secrets:
        _mount(plan, secrets.FOLDER, "tmpfs", _INERT, "mode=1777", "size=4m", "nr_inodes=128")

    def show_host_trees(*, under_hidden: bool) -> None:
        for index, tree in enumerate(root.host_trees):
            if any(map(tree.path.is_relative_to, root.hidden)) == under_hidden:
                plan.inside("attach", f"host{index}", tree.path)

    show_host_trees(under_hidden=False)
    for path in root.hidden:
        if path not in root.hidden_files:
            _mount(plan, path, "tmpfs", _NO_SUID | _NO_DEV, "mode=755", "size=25%")
        else:
            plan.inside("cover", path, "/dev/null", _READ_ONLY)
    show_host_trees(under_hidden=True)
    for index, (_, folder) in enumerate(blueprint.mounts):
        plan.inside("attach", f"mount{index}", folder.path)

    plan.inside("attach", "proc", "/proc")
    plan.inside("?write", "/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
    plan.inside("?write", "/proc/sys/net/ipv4/ping_group_range", "0 0")
    # A sandbox's watches also count against the user who started it, so one must not be able to take them all.
    for setting, most in blueprint.setup.facts.inotify_limits.items():
        plan.inside("write", setting, max(most // 4, 1))
    for name in _READ_ONLY_PROC:
        plan.inside("cover", f"/proc/{name}", f"/proc/{name}", _READ_ONLY)
    for name in _BLANKED_PROC:
        plan.inside("cover", f"/proc/{name}", "/dev/null", _READ_ONLY)
    plan.inside("?attach", "sys", "/sys")
    # Runtimes such as Java's and Go's size themselves by what they read here.
    for index, hierarchy in enumerate(blueprint.setup.cgroups):
        if hierarchy.version == 1 and index == 0:
            _mount(plan, "/sys/fs/cgroup", "tmpfs", _INERT, "mode=755", "size=4k", "nr_inodes=16")
        name = hierarchy.controllers[0] if hierarchy.version == 1 else "" if index == 0 else "unified"
        plan.inside("?attach", f"cgroup{index}", f"/sys/fs/cgroup/{name}")
    plan.inside("hostname", "sandbox")
    plan.inside("loopback")


def _confine(plan: Plan, blueprint: Blueprint) -> None:
    limits = {
        _OPEN_FILES: (65536, 65536),
        _STACK: (8 * MIB, -1),
        _PROCESSES: (blueprint.process_rlimit or -1,) * 2,
        **dict.fromkeys((_CPU, _FILE_SIZE, _DATA, _ADDRESS_SPACE), (-1, -1)),
    }
    for number, values in limits.items():
        plan.inside("rlimit", number, *values)
    plan.inside("no-new-privileges")
    plan.inside("seccomp", compile_filter(blueprint.setup.facts.arch).hex())
    plan.inside("capabilities", _CAPABILITIES)


def _begin(namespaces: int, startup_timeout: float, ttl: float) -> Plan:
    plan = Plan()
    plan.before("sandbox", namespaces, *(max(round(seconds * 1000), 1) for seconds in (startup_timeout, ttl)))
    plan.before("create", "stderr", GUEST_LOG)
    plan.before("listen", "control", CONTROL_SOCKET)
    plan.before("listen", "guest", GUEST_SOCKET)
    return plan


def _run_guest(plan: Plan, *arguments: str | int) -> None:
    descriptors = "null", "null", "stderr", "guest", "logs", "oom", "holder"
    plan.inside(
        "exec", "program", len(descriptors), *descriptors, "sandyard-guest", "--listen", 3, "--logs", 4, *arguments
    )


def launch_plan(blueprint: Blueprint) -> Plan:
    """The launcher runs it in the sandbox's folder."""
    setup, root = blueprint.setup, blueprint.root
    plan = _begin(_NEW_USER | _NEW_OTHERS, blueprint.startup_timeout, blueprint.ttl)
    _map_ids(plan, setup.ids, setup.facts, blueprint.base_id, root.only_user)
    _limit(plan, blueprint)
    _take_from_host(plan, blueprint)
    if root.only_user == (0, 0):
        plan.inside("become-root")
    _build_root(plan, blueprint)
    _furnish(plan, blueprint)
    plan.inside("open", "null", "/dev/null")
    _confine(plan, blueprint)
    oom_counter = 5 if blueprint.limits.memory else -1
    _run_guest(plan, "--oom-counter", oom_counter, "--workdir", root.workdir, "--owner", root.user, "--relay", 1)
    plan.divert("join-user-namespace")
    plan.divert("join-network-namespace")
    for step in diversion.steps():
        plan.divert("netlink", *step)
    _clean_up(plan, setup.ids, [hierarchy.folder(blueprint.sandbox_id) for hierarchy in setup.cgroups])
    return plan


def bare_plan(guest: Path, folders: Sequence[Path], startup_timeout: float, ttl: float) -> Plan:
    """A guest with a deadline, and no isolation at all."""
    plan = _begin(0, startup_timeout, ttl)
    for folder in (Path(FILES, "logs"), *folders):
        plan.before("mkdir", folder)
    for slot, path in (("logs", f"{FILES}/logs"), ("null", "/dev/null"), ("program", str(guest))):
        plan.inside("open", slot, path)
    _run_guest(plan)
    _clean_up(plan, IdMode.SINGLE, [])
    return plan


def cleanup_plan(
    mode: IdMode, cgroups: list[Path], paths: Sequence[str] = (FILES,), facts: Facts | None = None
) -> Plan:
    """The last phase alone: for a sandbox whose launcher did not live to run it, or for other files of its users."""
    plan = Plan()
    if mode == IdMode.SUBORDINATE:
        plan.before("sandbox", _NEW_USER, 10_000, 0)
        _map_ids(plan, mode, facts or facts_of())
    _clean_up(plan, mode, cgroups, paths)
    return plan


def owner_plan(mode: IdMode, facts: Facts) -> Plan:
    """The steps that are added to its last phase have power over the files of a sandbox's users."""
    plan = Plan()
    if mode in (IdMode.SUBORDINATE, IdMode.SINGLE):
        plan.before("sandbox", _NEW_USER, 10_000, 0)
        _map_ids(plan, mode, facts)
        plan.after("join-user-namespace")
    return plan


def program_plan(mode: IdMode, *program: str) -> Plan:
    """Runs a program of this machine with that power."""
    plan = owner_plan(mode, facts_of())
    plan.after("become", *program)
    return plan
