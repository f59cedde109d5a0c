"""Compiles a sandbox into the steps that the launcher carries out.

All of the isolation policy is here, and for a stack's service also in `service_plan.py`.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path, PurePosixPath

from sandyard.backends import masks, redirect, watches, wiring
from sandyard.backends.linux import ids, service_plan
from sandyard.backends.linux.cgroups import SWAP_FILES
from sandyard.backends.linux.ids import IdMode
from sandyard.backends.linux.seccomp import compile_filter
from sandyard.backends.linux.spec import Facts, RootFs, SandboxSpec, facts_of
from sandyard.backends.linux.steps import INERT, NO_DEV, NO_EXEC, NO_SUID, READ_ONLY, Plan
from sandyard.images.archives import APT_AS_ROOT
from sandyard.images.owners import ALL_IDS, HIGH_OFFSET, LOW_IDS, SPARE_GROUP, SPARE_USER, on_disk
from sandyard.model import privileges, secrets
from sandyard.model.request import SandboxRequest
from sandyard.model.units import MIB

_NEW_USER, _NEW_CGROUP = 0x10000000, 0x02000000
NAMESPACES = _NEW_USER | 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000 | 0x40000000  # mount, UTS, IPC, PID, network

_NO_ATIME, _STRICT_ATIME, _NO_DIR_ATIME = 0x10, 0x20, 0x80

_SYS_ADMIN = 1 << 21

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

_CONSOLE = "/proc/1/fd"

GUEST_SOCKET, CONTROL_SOCKET, GUEST_LOG, FILES = "guest.sock", "control.sock", "guest.log", "fs"
DISK = f"{FILES}/disk"
DISK_DESCRIPTOR = 6  # in the guest, of the tmpfs that holds its writable layers
_FILES_DESCRIPTOR = 7  # in the guest, of the folder FILES
RESULTS = "results"  # what the guest writes down as it ends
KEEP = "keep"  # while there is such a file, the sandbox's end leaves its files


def _subordinate_map(kind: ids.Subordinate, wanted: int, spare: int) -> list[int]:
    """Return rows of (inside, outside, count). If `wanted` is beyond the range, it takes the place of `spare`."""
    if not LOW_IDS <= wanted < ALL_IDS:
        return [0, kind.own, 1, 1, kind.first, LOW_IDS - 1]
    below, above = (1, kind.first, spare - 1), (spare + 1, kind.first + spare, LOW_IDS - 1 - spare)
    return [0, kind.own, 1, *below, wanted, kind.first + spare - 1, 1, *above]


def _map_ids(plan: Plan, mode: IdMode, facts: Facts, base: int = 0, user_ids: tuple[int, int] = (0, 0)) -> None:
    if mode == IdMode.SUBORDINATE:
        for kind, wanted, spare in zip(facts.subordinates, user_ids, (SPARE_USER, SPARE_GROUP), strict=False):
            plan.outside("map-with", kind.helper, "PID", *_subordinate_map(kind, wanted, spare))
    elif mode == IdMode.SINGLE:
        plan.outside("map", "setgroups", "deny")
        plan.outside("map", "uid_map", f"{user_ids[0]} {facts.uid} 1")
        plan.outside("map", "gid_map", f"{user_ids[1]} {facts.gid} 1")
    else:
        for file in ("uid_map", "gid_map"):
            plan.outside("map", file, f"0 {base} {LOW_IDS}\n{LOW_IDS} {HIGH_OFFSET + LOW_IDS} {ALL_IDS - LOW_IDS}")


def _clean_up(plan: Plan, mode: IdMode, cgroups: Sequence[Path | str], paths: Sequence[str] = (FILES,)) -> None:
    for folder in cgroups:
        plan.after("remove-cgroup", folder)
    plan.after("keep-if", KEEP)
    if mode == IdMode.SUBORDINATE:
        plan.after("?join-user-namespace")
    for path in paths:
        plan.after("remove", path)


def _limit(plan: Plan, spec: SandboxSpec) -> None:
    for hierarchy in spec.setup.cgroups:
        folder = hierarchy.folder(spec.sandbox_id)
        plan.before("mkdir", folder)
        for file, value in hierarchy.settings(spec.limits).items():
            plan.before("?write" if file in SWAP_FILES else "write", folder / file, value)
        if "memory" in hierarchy.controllers:
            plan.before("open", "oom", folder / hierarchy.oom_file)
        plan.inside("write", folder / hierarchy.join_file, 0)
    plan.inside("unshare", _NEW_CGROUP)


def _folder_map(spec: SandboxSpec, owner: int, user: int) -> str:
    """Map the owner of a folder of the host to the image's user. A service's other users get IDs that nobody has."""
    base, first = spec.base_id, ids.SERVICES_BASE
    rows = [(owner, on_disk(user, base, ALL_IDS), 1)]
    if spec.service and first <= owner < first + LOW_IDS:  # an earlier service has given the folder to one of them
        rows = [(first, base, LOW_IDS)]
    elif spec.service:
        rows += [(first, base, min(user, LOW_IDS)), (first + user + 1, base + user + 1, LOW_IDS - user - 1)]
    return "\n".join(f"{outside} {inside} {size}" for outside, inside, size in rows if size > 0)


def _take_from_host(plan: Plan, spec: SandboxSpec) -> None:
    """Take each tree as a detached mount while the host's paths can still be walked."""
    setup, root = spec.setup, spec.root

    def take(slot: str, path: Path, attributes: int, idmap: str | None, *how: str) -> None:
        if setup.ids != IdMode.PRIVATE:
            plan.inside("tree", slot, path, attributes, *how)
            return
        plan.before("tree", slot, path, attributes, *how)
        if idmap:
            plan.outside(idmap, slot)

    plan.inside("private")
    take("store", root.store, READ_ONLY | NO_DEV, "idmap")
    # Through a read-only mount, so that /proc/self/exe is no way to change the host's copy.
    take("program", spec.guest, READ_ONLY | NO_DEV, None)
    plan.before("mkdir", FILES)
    if not setup.in_memory:
        if setup.ids == IdMode.SHARED:
            plan.before("chown", FILES, spec.base_id)
        take("own", spec.folder / FILES, NO_DEV, "idmap")
    if spec.device:
        plan.before("filesystem", "disk", "ext4", NO_DEV, f"source={spec.device}")
        if setup.ids == IdMode.PRIVATE:
            plan.outside("idmap", "disk")
    if root.saved:
        take("saved", root.saved[0].parent.parent, READ_ONLY | NO_DEV, "idmap")
    for index, (source, folder) in enumerate(spec.mounts):
        take(f"mount{index}", source, NO_SUID | NO_DEV | (0 if folder.writable else READ_ONLY), "idmap")
    for slot, source, attributes in service_plan.volume_trees(plan, spec, spec.service) if spec.service else ():
        take(slot, source, attributes, "idmap")
    for index, each in enumerate(spec.host_folders):
        slot, attributes = f"folder{index}", NO_SUID | NO_DEV | (0 if each.writable else READ_ONLY)
        if setup.ids == IdMode.PRIVATE:
            plan.before("tree-with-no-link", slot, each.source, attributes)
            plan.before("idmap-only", slot, *map(partial(_folder_map, spec), each.owner, root.user_ids))
        else:
            plan.inside("tree-with-no-link", slot, each.source, attributes)
    for index, tree in enumerate(root.host_trees):
        how = [] if tree.layer else ["recursive"]
        take(f"host{index}", tree.path, READ_ONLY | NO_DEV, "?idmap" if tree.as_owner else None, *how)
    for name in _DEVICES:
        plan.inside("tree", f"dev-{name}", f"/dev/{name}", NO_SUID | NO_EXEC)
    for index, cgroup in enumerate(spec.cgroups):
        plan.inside("tree", f"cgroup{index}", cgroup, READ_ONLY | INERT)


def _saved_at(root: RootFs, path: Path) -> Iterator[str]:
    for layer in root.saved:
        if (folder := layer / path.relative_to("/")).is_dir() and folder.resolve() == folder:
            yield f"saved/{folder.relative_to(layer.parent.parent)}"


def _overlay(plan: Plan, slot: str, upper: str, lowers: list[str], numbers: Iterator[int], spec: SandboxSpec) -> None:
    work, layers = f"{upper}.work", [f"{next(numbers):x}" for _ in lowers]
    for lower, short in zip(lowers, layers, strict=True):  # since a mount's option holds only 255 bytes
        plan.inside("symlink", lower, short)
    plan.inside("mkdir-like", upper, *layers)
    plan.inside("remove", work)  # an earlier boot may have marked it as volatile, and then it would be refused
    plan.inside("mkdir", work)
    options = [f"lowerdir={':'.join(layers)}", f"upperdir={upper}", f"workdir={work}", "userxattr"]
    if not spec.durable:
        options.append("volatile")  # unmounting any other overlay syncs the host's whole disk
    # Without this, a program whose file capabilities the sandbox lacks would not start at all.
    attributes = NO_DEV if spec.like_docker else NO_DEV | NO_SUID
    plan.inside("filesystem", slot, "overlay", attributes, *options)


def _access_times(spec: SandboxSpec, path: str) -> int:
    """Return the host's atime flags for /proc or /sys, since a user namespace may mount them only with those."""
    options = spec.setup.facts.mount_flags.get(path, frozenset(["relatime"]))
    flags = _NO_DIR_ATIME if "nodiratime" in options else 0
    if "noatime" in options:
        return flags | _NO_ATIME
    return flags if "relatime" in options else flags | _STRICT_ATIME


def _build_root(plan: Plan, spec: SandboxSpec) -> None:
    root = spec.root
    # A place to put the layers together. Any folder would do; every host has /dev.
    plan.mount("/dev", "tmpfs", INERT, "mode=755")
    plan.inside("chdir", "/dev")
    plan.inside("attach", "store", "store")
    if spec.setup.in_memory:
        plan.mount("own", "tmpfs", NO_DEV, "mode=755")
    else:
        plan.inside("attach", "own", "own")
        plan.inside("open", "files", "own")
    plan.inside("mkdir", "own/logs", "700")
    plan.inside("open", "logs", "own/logs")
    holder, numbers = "disk" if spec.limits.disk else "own", count()  # a full disk must not stop the logs
    if spec.device:
        plan.inside("attach", "disk", "disk")
        plan.inside("remove", "disk/spare")
    elif size := spec.limits.disk:
        plan.mount("disk", "tmpfs", NO_DEV, "mode=755", f"size={size}", f"nr_inodes={size // 4096}")
    if spec.in_memory:
        plan.inside("open", "holder", holder)
    if root.saved:
        plan.inside("attach", "saved", "saved")
    lowers = [*_saved_at(root, Path("/")), *(f"store/{layer}" for layer in root.layers)]
    _overlay(plan, "root", f"{holder}/root", lowers, numbers, spec)
    for index, tree in enumerate(root.host_trees):
        if tree.layer:
            plan.inside("attach", f"host{index}", f"host{index}")
            if tree.as_owner and spec.setup.ids == IdMode.PRIVATE:
                # Reading the ID-mapped tree through an overlay of a user with no rights keeps root-only files closed.
                plan.inside("mkdir", "empty")
                plan.inside("public", f"host{index}", "empty")
            lowers = [*_saved_at(root, tree.path), f"store/{tree.layer}", f"host{index}"]
            _overlay(plan, f"host{index}", f"{holder}/{tree.layer}", lowers, numbers, spec)
    if spec.device:  # the next boot needs a few files of its own, even if this one fills the disk
        plan.inside("?mkdir", "disk/spare" + "/-" * 32)
    # The kernel gives out these two only while the host's are in view. Some containers cover parts of /sys.
    plan.inside("filesystem", "proc", "proc", INERT | _access_times(spec, "/proc"))
    plan.inside("?filesystem", "sys", "sysfs", READ_ONLY | INERT | _access_times(spec, "/sys"))
    plan.inside("attach", "root", "root")
    plan.inside("pivot", "root")
    plan.inside("writable", "/")
    for path, text in root.files.items():
        plan.inside("?replace", path, text)
    if spec.only_root:  # only where there is an apt, since this makes no folder
        plan.inside("?create", "apt", APT_AS_ROOT)
        plan.inside("?write", APT_AS_ROOT, 'APT::Sandbox::User "root";\n')


def _mount_console(plan: Plan) -> None:
    """Put pipes where programs expect the output of process 1. The guest reads them into the main process's log."""
    plan.mount(_CONSOLE, "tmpfs", INERT, "mode=555", "size=4k", "nr_inodes=4")
    for descriptor in (1, 2):
        plan.inside("fifo", f"{_CONSOLE}/{descriptor}", "622")
    plan.inside("cover", _CONSOLE, _CONSOLE, READ_ONLY)


def _mount_the_rest(plan: Plan, spec: SandboxSpec) -> None:
    root = spec.root
    plan.mount("/dev", "tmpfs", NO_SUID | NO_EXEC, "mode=755", "size=1m", "nr_inodes=1024")
    for name in _DEVICES:
        plan.inside("attach", f"dev-{name}", f"/dev/{name}")
    for name, target in _DEVICE_LINKS.items():
        plan.inside("symlink", target, f"/dev/{name}")
    plan.mount("/dev/pts", "devpts", NO_SUID | NO_EXEC, "ptmxmode=666", "mode=620", "max=256")
    # What is in here cannot be reclaimed, so it must never be able to fill the sandbox's memory.
    memory = spec.limits.memory or spec.limits.watched_memory
    half = memory // 2 if memory else 512 * MIB
    shared = spec.request.shm_size or half
    plan.mount("/dev/shm", "tmpfs", NO_SUID | NO_DEV, "mode=1777", f"size={shared}", "nr_inodes=4096")
    if spec.like_docker:
        plan.inside("?filesystem", "queues", "mqueue", INERT)
        plan.inside("?attach", "queues", "/dev/mqueue")

    def show_host_trees(*, under_hidden: bool) -> None:
        for index, tree in enumerate(root.host_trees):
            if any(map(tree.path.is_relative_to, root.hidden)) == under_hidden:
                plan.inside("attach", f"host{index}", tree.path)

    show_host_trees(under_hidden=False)
    for hidden, is_folder in root.hidden.items():
        if is_folder:
            plan.mount(hidden, "tmpfs", NO_SUID | NO_DEV, "mode=755", "size=25%")
        else:
            plan.inside("cover", hidden, "/dev/null", READ_ONLY)
    show_host_trees(under_hidden=True)
    mounts = [(folder.path, f"mount{index}") for index, (_, folder) in enumerate(spec.mounts)]
    mounts += [(each.path, f"folder{index}") for index, each in enumerate(spec.host_folders)]
    mounts += service_plan.mounts(plan, spec, spec.service, half) if spec.service else ()
    for path, slot in sorted(mounts, key=lambda mount: len(PurePosixPath(mount[0]).parts)):  # outer ones first
        plan.inside("attach", slot, path)
    if spec.request.holds_secrets:
        plan.mount(secrets.FOLDER, "tmpfs", INERT, "mode=1777", "size=4m", "nr_inodes=128")

    plan.inside("attach", "proc", "/proc")
    plan.inside("?write", "/proc/sys/net/ipv4/ip_unprivileged_port_start", 0)
    # The kernel takes only groups that exist, in the host's order, so the widest range that it accepts is left.
    for groups in ((root.user_ids[1],) * 2, (0, spec.setup.ids.id_count - 1)):
        plan.inside("?write", "/proc/sys/net/ipv4/ping_group_range", "{} {}".format(*groups))
    if spec.service:
        service_plan.set_up_network(plan, spec.service)
    # A sandbox's watches also count against the user who started it, so one must not be able to take them all.
    for setting, maximum in spec.setup.facts.inotify_limits.items():
        plan.inside("write", setting, max(maximum // 4, 1))
    plan.inside("?attach", "sys", "/sys")
    for read_only in (*masks.READ_ONLY, "/proc/1"):
        plan.inside("cover", read_only, read_only, READ_ONLY)
    _mount_console(plan)
    for masked in masks.MASKED:
        plan.inside("mask", masked)
    plan.inside("mask-each", masks.CPUS, masks.MASKED_FOR_EACH_CPU)
    # Runtimes such as Java's and Go's size themselves by what they read here.
    for index, hierarchy in enumerate(spec.setup.cgroups):
        if hierarchy.version == 1 and index == 0:
            plan.mount("/sys/fs/cgroup", "tmpfs", INERT, "mode=755", "size=4k", "nr_inodes=16")
        v2_name = "" if index == 0 else "unified"
        name = hierarchy.controllers[0] if hierarchy.version == 1 else v2_name
        plan.inside("?attach", f"cgroup{index}", f"/sys/fs/cgroup/{name}")
    plan.inside("hostname", spec.service.member.hostname if spec.service else "sandbox")
    plan.inside("loopback")


def _confine(plan: Plan, spec: SandboxSpec) -> None:
    limits = {
        _OPEN_FILES: (65536, 65536),
        _STACK: (8 * MIB, -1),
        _PROCESSES: (spec.process_rlimit or -1,) * 2,
        **dict.fromkeys((_CPU, _FILE_SIZE, _DATA, _ADDRESS_SPACE), (-1, -1)),
    }
    for number, values in limits.items():
        plan.inside("rlimit", number, *values)
    may_gain = spec.like_docker and spec.has_root
    if not may_gain:
        plan.inside("no-new-privileges")
    rules = compile_filter(spec.setup.facts.arch, like_docker=spec.like_docker, id_count=spec.ids_for_chown)
    plan.inside("seccomp", rules.hex())
    # With no "no-new-privileges", the guest needs one more capability to install its own filter. It then drops that.
    kept = spec.capabilities
    if spec.service:  # the guest keeps its own, and needs SETPCAP to withhold those that the service drops
        kept = privileges.changed(kept, ["SETPCAP", *spec.service.member.container.cap_add], ())
    plan.inside("capabilities", privileges.mask(kept), _SYS_ADMIN if may_gain else 0)


def _begin(namespaces: int, request: SandboxRequest) -> Plan:
    plan, timeouts = Plan(), (request.startup_timeout, request.ttl)
    plan.before("sandbox", namespaces, *(max(round(seconds * 1000), 1) for seconds in timeouts))
    plan.before("create", "stderr", GUEST_LOG)
    plan.before("create", "results", RESULTS)
    plan.before("listen", "control", CONTROL_SOCKET)
    plan.before("listen", "guest", GUEST_SOCKET)
    return plan


def _run_guest(plan: Plan, *arguments: str | int) -> None:
    descriptors = "null", "null", "stderr", "guest", "logs", "oom", "holder", "files", "results"
    arguments = "--listen", 3, "--logs", 4, "--results", descriptors.index("results"), *arguments
    plan.inside("exec", "program", len(descriptors), *descriptors, "sandyard-guest", *arguments)


def _watch_arguments(spec: SandboxSpec) -> list[str]:
    in_memory: list[str | int] = ["/dev/shm", *(str(path) for path, is_folder in spec.root.hidden.items() if is_folder)]
    if spec.in_memory:
        in_memory.append(DISK_DESCRIPTOR)
    in_memory += [each.path for each in spec.service.member.tmpfs] if spec.service else []
    arguments = watches.memory_arguments(spec.limits.watched_memory, in_memory)
    if spec.min_free_disk is not None:
        on_disk: list[str | int] = [] if spec.setup.in_memory else [_FILES_DESCRIPTOR]
        on_disk += [folder.path for _, folder in spec.mounts if folder.writable]
        on_disk += [folder.path for folder in spec.host_folders if folder.writable]
        on_disk += [each.path for each in spec.service.volumes if each.mode == "write"] if spec.service else []
        arguments += watches.disk_arguments(spec.min_free_disk, on_disk)
        if spec.device and not spec.setup.in_memory:
            arguments += ["--backing-file", Path(DISK).name]
    return arguments


def launch_plan(spec: SandboxSpec) -> Plan:
    """Compile the plan that starts a sandbox. The launcher runs it in the sandbox's folder."""
    setup, root = spec.setup, spec.root
    plan = _begin(NAMESPACES, spec.request)
    _map_ids(plan, setup.ids, setup.facts, spec.base_id, root.user_ids)
    _limit(plan, spec)
    _take_from_host(plan, spec)
    if spec.has_root:
        plan.inside("become-root")
    _build_root(plan, spec)
    if service := spec.service:
        service_plan.connect(plan, service)
        service_plan.fill_volumes(plan, spec, service)
    _mount_the_rest(plan, spec)
    if service and service.member.container.read_only:
        service_plan.make_read_only(plan, spec)
    plan.inside("open", "null", "/dev/null")
    _confine(plan, spec)
    oom_counter = 5 if spec.limits.memory else -1
    arguments = "--oom-counter", oom_counter, "--workdir", root.workdir, "--owner", root.user, "--relay", 1
    of_service = wiring.guest_arguments(service.member, spec.capabilities) if service else []
    _run_guest(plan, *arguments, "--console", _CONSOLE, "--borrowed", 1, *_watch_arguments(spec), *of_service)
    plan.redirect("join-user-namespace")
    plan.redirect("join-network-namespace")
    for step in redirect.steps(service.member.subnets if service else ()):
        plan.redirect("netlink", *step)
    _clean_up(plan, setup.ids, spec.cgroups)
    return plan


def bare_plan(guest: Path, folders: Sequence[Path], request: SandboxRequest) -> Plan:
    """Compile the plan for a guest with a deadline, and no isolation at all."""
    plan = _begin(0, request)
    for folder in (Path(FILES, "logs"), *folders):
        plan.before("mkdir", folder)
    for slot, path in (("logs", f"{FILES}/logs"), ("null", "/dev/null"), ("program", str(guest))):
        plan.inside("open", slot, path)
    _run_guest(plan)
    _clean_up(plan, IdMode.SINGLE, [])
    return plan


def cleanup_plan(mode: IdMode, cgroups: list[str], paths: Sequence[str] = (FILES,), facts: Facts | None = None) -> Plan:
    """Compile the last phase alone, for a sandbox whose launcher died first, or for other files of its users."""
    plan = Plan()
    if mode == IdMode.SUBORDINATE:
        plan.before("sandbox", _NEW_USER, 10_000, 0)
        _map_ids(plan, mode, facts or facts_of())
    _clean_up(plan, mode, cgroups, paths)
    return plan


def owner_plan(mode: IdMode, facts: Facts) -> Plan:
    """Begin a plan whose last phase has power over the files of a sandbox's users."""
    plan = Plan()
    if mode in (IdMode.SUBORDINATE, IdMode.SINGLE):
        plan.before("sandbox", _NEW_USER, 10_000, 0)
        _map_ids(plan, mode, facts)
        plan.after("join-user-namespace")
    return plan
