"""Builds QEMU's command line, and the plan that confines it on the host."""

import math
import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandyard.backends.linux.plan import CONTROL_SOCKET, FILES, GUEST_LOG, GUEST_SOCKET, KEEP, NAMESPACES
from sandyard.backends.linux.steps import Plan
from sandyard.model.sandbox import Limits
from sandyard.model.units import GIB, MIB

# In a sandbox's folder. The server holds the port behind GUEST_SOCKET, and uses the other for a moment at a time.
REQUESTS_SOCKET, MONITOR_SOCKET = "errands.sock", "monitor.sock"
DISK, LOGS, KVM, NOTE = f"{FILES}/disk", f"{FILES}/logs", f"{FILES}/kvm", "note"
LOGS_SIZE = 3 * GIB // 2

_READ_ONLY, _NO_SUID, _NO_DEV, _NO_EXEC = 1, 2, 4, 8
_SYSTEM = "/usr", "/lib", "/lib64", "/nix/store", "/etc/ld.so.cache"
_OF_ITS_PREFIX = "lib", "lib64", "share/qemu", "share/seabios"
_PORTS = GUEST_SOCKET, REQUESTS_SOCKET
_FIRST_PORT, _STATE, _MONITOR = 3, 5, 6  # descriptors
_SECCOMP = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"


@dataclass(frozen=True)
class MachineSize:
    cpus: int
    mebibytes: int

    @classmethod
    def of(cls, limits: Limits) -> "MachineSize":
        """Add room for the kernel, so that a cgroup in the machine meets the limit before the machine does."""
        assert limits.cpus and limits.memory
        cpus = math.ceil(limits.cpus)
        return cls(cpus, math.ceil(limits.memory * 1.06 / MIB / 2) * 2 + 144 + 2 * cpus)


@dataclass(frozen=True)
class BootAssets:
    """Machines are started with these. `folder` holds the kernel, the initramfs and saved states."""

    qemu: Path
    folder: Path
    tsc_khz: int | None  # of the host, for an emulated machine; None means KVM

    def state(self, size: MachineSize) -> Path:
        return self.folder / f"state-{size.cpus}-{size.mebibytes}"


@dataclass(frozen=True)
class Machine:
    assets: BootAssets
    size: MachineSize
    image: Path
    disk_size: int
    state: Path | None = None  # a saved one, to start from
    is_trial: bool = False  # it has a console and a monitor, since nothing of a tenant's runs in it


def _options(machine: Machine) -> Iterator[tuple[str, str]]:
    assets, line = machine.assets, "console=ttyS0 quiet panic=-1 reboot=t"
    yield "-machine", "microvm,rtc=on"
    if assets.tsc_khz is None:
        yield from (("-accel", "kvm"), ("-cpu", "host"))
    else:
        # The richest CPU is the slowest to emulate. This one is enough for programs built for x86-64-v2.
        yield from (("-accel", "tcg,tb-size=128"), ("-cpu", "Nehalem-v1,+rdrand"))
        line += f" tsc=reliable tsc_early_khz={assets.tsc_khz} no_timer_check mitigations=off"
    yield from (("-smp", str(machine.size.cpus)), ("-m", f"{machine.size.mebibytes}M"))
    yield from (("-kernel", "/vm/kernel"), ("-initrd", "/vm/initramfs"), ("-append", line))
    yield from (("-display", "none"), ("-nic", "none"), ("-sandbox", _SECCOMP))
    yield "-serial", "stdio" if machine.is_trial else "null"
    sparse = "discard=unmap,detect-zeroes=unmap,werror=report"
    drives = {"image": "readonly=on", "disk": sparse, "logs": f"{sparse},cache=unsafe", "note": "cache=unsafe"}
    for name, how in drives.items():
        yield "-drive", f"id={name},file=/vm/{name},format=raw,if=none,file.locking=off,{how}"
        yield "-device", f"virtio-blk-device,drive={name},serial={name}"
    yield "-device", f"virtio-serial-device,max_ports={len(_PORTS) + 1}"
    for index in range(len(_PORTS)):
        yield "-chardev", f"socket,id=port{index},fd={_FIRST_PORT + index},server=on,wait=off"
        yield "-device", f"virtserialport,chardev=port{index},nr={index + 1}"
    if machine.state:
        yield "-incoming", f"fd:{_STATE}"
    if machine.is_trial:
        yield from (("-chardev", f"socket,id=qmp,fd={_MONITOR},server=on,wait=off"), ("-mon", "qmp,mode=control"))


def _shown(machine: Machine, as_root: bool) -> dict[str, tuple[Path, int]]:
    """Return all that QEMU can see: each path, with its source and its mount's attributes."""
    assets, data = machine.assets, _NO_SUID | _NO_DEV | _NO_EXEC
    programs = [Path(path) for path in _SYSTEM]
    if not any(map(assets.qemu.is_relative_to, programs)):
        programs += [assets.qemu, *(assets.qemu.parent.parent / name for name in _OF_ITS_PREFIX)]
    shown = {str(path): (path, _READ_ONLY | _NO_SUID | _NO_DEV) for path in programs if path.exists()}
    shown |= {f"/vm/{name}": (assets.folder / name, _READ_ONLY | data) for name in ("kernel", "initramfs")}
    shown["/vm/image"] = machine.image, _READ_ONLY | data
    shown |= {f"/vm/{Path(name).name}": (Path(name), data) for name in (DISK, LOGS, NOTE)}
    shown |= {path: (Path(path), _NO_SUID | _NO_EXEC) for path in ("/dev/null", "/dev/urandom")}
    if assets.tsc_khz is None:
        shown["/dev/kvm"] = Path(KVM if as_root else "/dev/kvm"), _NO_SUID | _NO_EXEC
    return shown


def plan_for(machine: Machine, own_id: int | None, lifetime: float) -> Plan:
    """Compile the plan, which runs in the sandbox's folder. Only root can give QEMU an ID of its own."""
    plan, shown = Plan(), _shown(machine, own_id is not None)
    plan.before("sandbox", NAMESPACES, 30_000, round(lifetime * 1000))
    plan.before("create", "log", GUEST_LOG)
    plan.before("listen", "control", CONTROL_SOCKET)
    for name in (*_PORTS, MONITOR_SOCKET) if machine.is_trial else _PORTS:
        plan.before("listen", name, name)
    plan.before("open", "null", "/dev/null")
    if machine.state:
        plan.before("open", "state", machine.state)
    if own_id is None:
        plan.outside("map", "setgroups", "deny")
    else:
        for name in (DISK, LOGS, NOTE, KVM) if machine.assets.tsc_khz is None else (DISK, LOGS, NOTE):
            plan.before("chown", name, own_id)
    plan.outside("map", "uid_map", f"0 {own_id or os.geteuid()} 1")
    plan.outside("map", "gid_map", f"0 {own_id or os.getegid()} 1")

    plan.inside("private")
    for path, (source, attributes) in shown.items():
        plan.inside("tree", path, source, attributes, "recursive")
    plan.inside("become-root")
    plan.inside("filesystem", "root", "tmpfs", _NO_SUID | _NO_DEV | _NO_EXEC, "mode=755", "size=64k", "nr_inodes=256")
    plan.inside("attach", "root", "/dev")  # any folder would do
    plan.inside("pivot", "/dev")
    for path in shown:
        plan.inside("attach", path, path)
    plan.inside("open", "qemu", machine.assets.qemu)
    largest_file = max(machine.disk_size, LOGS_SIZE, machine.size.mebibytes * MIB)
    for number, maximum in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, largest_file)):
        plan.inside("rlimit", number, maximum, maximum)
    plan.inside("no-new-privileges")
    plan.inside("capabilities", 0)
    descriptors = "null", "log", "log", *_PORTS, "state", MONITOR_SOCKET
    flags = "-nodefaults", "-no-user-config", "-no-reboot"
    arguments = (word for pair in _options(machine) for word in pair)
    plan.inside("exec", "qemu", len(descriptors), *descriptors, machine.assets.qemu, *flags, *arguments)

    for name in (LOGS, KVM):
        plan.after("remove", name)
    plan.after("keep-if", KEEP)
    plan.after("remove", FILES)
    return plan
